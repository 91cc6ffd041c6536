"""Workspaces that several machines share: in a bucket, or for comparison in a folder."""

import itertools
import os
import secrets
from pathlib import Path
from unittest import mock

from lmkiln import Recipe
from lmkiln.storage import files
from lmkiln.storage.workspace import Workspace
from support import created, s3, write_recipe


def _flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :] if data else data


DAMAGES = {"emptied": lambda data: b"", "cut": lambda data: data[: len(data) // 2], "flipped": _flip}


class Shared:
    """A workspace in `folder`, which has the recipe too. Each call of `machine` gives another machine's view of it."""

    def __init__(self, folder, url=None):
        self.folder = folder
        self.url = url or str(folder / "workspace")
        self._numbers = itertools.count()

    def env(self, name=None):
        """The variables of a machine: a new one, unless its name has been used."""
        scratch = self.folder / "machines" / str(name or next(self._numbers))
        return {"LMKILN_WORKSPACE": self.url, "LMKILN_SCRATCH": str(scratch)}

    def machine(self, name=None):
        with mock.patch.dict(os.environ, self.env(name)):
            return Workspace()

    def put(self, key, data):
        Path(self.url, key).write_bytes(data)

    def get(self, key):
        return files.read_bytes(Path(self.url, key))

    def new_run(self, sources=None, machine=None, **sections):
        return created(Recipe.load(write_recipe(self.folder, sources, **sections)), self.machine(machine))


class InBucket(Shared):
    """The machines reach the server through `proxy`; `objects` and `client` go round it."""

    def __init__(self, folder, server, proxy):
        super().__init__(folder)
        self.prefix = f"{secrets.token_hex(4)}/ws"
        self.url = f"s3://{s3.BUCKET}/{self.prefix}"
        self.server = server
        self.proxy = proxy
        self.client = s3.client(server)

    def objects(self, under=""):
        return {name: size for name, size in s3.objects(self.server, self.prefix).items() if name.startswith(under)}

    def put(self, key, data):
        self.client.put_object(Bucket=s3.BUCKET, Key=f"{self.prefix}/{key}", Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=s3.BUCKET, Key=f"{self.prefix}/{key}")["Body"].read()

    def go_down(self):
        self.proxy.fault = lambda line: "503"

    def come_back(self):
        self.proxy.fault = lambda line: None
