"""Writes that a crash cannot leave half done, and hashes."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """The hash of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def slug(name: str) -> str:
    """A user's text as part of a file name."""
    return re.sub(r"\W+", "-", name).strip("-")[:40] or "unnamed"


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    """Replace the file in one step. Without `durable` it survives the process, but maybe not the machine."""
    aside = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        aside.write_text(text, encoding="utf-8")
        if durable:
            sync(aside)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n", durable=durable)


def read_json(path: Path, default: Any = None) -> Any:
    """The file's value; `default` if it is missing or was left unreadable."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return default


def remove(folder: Path) -> None:
    """Delete a folder such that nobody sees a part of it under its name."""
    if folder.exists():
        shutil.rmtree(folder.rename(folder.with_name(f".removed-{secrets.token_hex(4)}")), ignore_errors=True)


def publish(aside: Path, folder: Path) -> None:
    """Rename a finished folder into place, over whatever stood there."""
    sync(aside)
    remove(folder)
    aside.rename(folder)
    sync(folder.parent)


@contextmanager
def built_aside(folder: Path) -> Iterator[Path]:
    """An empty folder that becomes `folder` if the block succeeds. The caller must be its only writer."""
    aside = folder.with_name(f".{folder.name}.partial")
    remove(aside)
    aside.mkdir(parents=True)
    try:
        yield aside
        publish(aside, folder)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
