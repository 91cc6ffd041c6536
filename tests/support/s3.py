"""S3 servers on loopback, and a proxy that slows, breaks and counts requests."""

import asyncio
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "kiln"
KEY_ID = "test-key-id"
USER_KEY_ID = "test-user-key-id"  # on SeaweedFS, of one who is no administrator
SECRET = "test-secret-0123456789"
FAULTS = ("500", "503", "stall", "cut request", "cut answer", "lose answer")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def environment(url):
    """The variables with which lmkiln reaches a server."""
    settings = {"ENDPOINT_URL": url, "ACCESS_KEY_ID": KEY_ID, "SECRET_ACCESS_KEY": SECRET, "REGION": "us-east-1"}
    return {f"AWS_{name}": value for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items()}


def client(url):
    config = Config(retries={"max_attempts": 0}, request_checksum_calculation="when_required")
    keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": SECRET}
    return boto3.Session(region_name="us-east-1", **keys).client("s3", endpoint_url=url, config=config)


def objects(url, prefix):
    """The size of each object under a prefix, by its name there."""
    pages = client(url).get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{prefix}/")
    found = (entry for page in pages for entry in page.get("Contents", []))
    return {entry["Key"].removeprefix(f"{prefix}/"): entry["Size"] for entry in found}


def copy_folder(folder, url, prefix):
    """Upload a folder as any S3 tool would."""
    s3 = client(url)
    for path in filter(Path.is_file, folder.rglob("*")):
        s3.upload_file(str(path), BUCKET, f"{prefix}/{path.relative_to(folder)}")


@contextmanager
def _serving(command, port, folder):
    url = f"http://127.0.0.1:{port}"
    with (folder / "s3.log").open("ab") as log:
        server = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=folder)
    try:
        deadline = time.monotonic() + 90
        while True:
            with suppress(BotoCoreError, ClientError):
                client(url).create_bucket(Bucket=BUCKET)
            with suppress(BotoCoreError, ClientError):
                for _ in range(2):  # a new SeaweedFS takes one write, and holds back the next for its warm-up of 15 s
                    client(url).put_object(Bucket=BUCKET, Key="ready", Body=b"1")
                break
            assert server.poll() is None and time.monotonic() < deadline, (folder / "s3.log").read_text()[-3000:]
            time.sleep(0.2)
        yield url
    finally:
        server.kill()
        server.wait()


def moto(folder):
    (port,) = free_ports(1)
    return _serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], port, folder)


def seaweedfs(folder):
    """Unlike moto, it checks credentials. By default it would listen everywhere, and report home."""
    rights = {KEY_ID: ["Admin", "Read", "Write", "List"], USER_KEY_ID: ["Read", "Write", "List"]}
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in rights.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [shutil.which("weed"), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", f"-s3.config={folder}/s3.json", "-volume.max=100"]
    command += ["-master.volumeSizeLimitMB=1024", *(f"-{name}={port}" for name, port in ports.items())]
    return _serving(command, ports["s3.port"], folder)


async def _read_body(reader, head):
    """Return a message's body as it was sent."""
    if length := re.search(rb"(?im)^content-length: *(\d+)", head):
        return await reader.readexactly(int(length[1]))
    chunks = []
    has_more = re.search(rb"(?im)^transfer-encoding: *chunked", head)
    while has_more:
        size_line = await reader.readline()
        has_more = int(size_line, 16)
        chunks += [size_line, await reader.readexactly(has_more + 2)]
    return b"".join(chunks)


class Proxy:
    """An HTTP proxy in front of a server. Change its attributes at any time.

    `fault` takes a request's first line, and returns one of FAULTS or None. A stalled request is still delivered,
    after `stall_seconds`, when its sender has long given up. `refusal` takes a request's head as text, and returns the
    status and the error code with which it is to be refused, or None.
    """

    def __init__(self, upstream, delay=0.0):
        self.delay = delay
        self.fault = lambda line: None
        self.refusal = lambda head: None
        self.stall_seconds = 12
        self.ignores_conditions = False
        self.log = []  # (time, first line, status) of each request that reached the server
        self.faults = Counter()
        self.bytes_down = 0
        self._upstream_port = int(upstream.rpartition(":")[2])
        self._loop = asyncio.new_event_loop()
        starting = asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        self._server = self._loop.run_until_complete(starting)
        self._connections = set()
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        async def close():
            self._server.close()
            for task in (tasks := list(self._connections)):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def break_some(self, share, seed, kinds=FAULTS):
        dice = random.Random(seed)
        self.fault = lambda line: dice.choice(kinds) if dice.random() < share else None

    def requests(self, since=0.0, until=float("inf")):
        """Count them by method. A listing is priced as a write."""
        lines = (line for at, line, _ in self.log if since <= at < until)
        return Counter("LIST" if "list-type=" in line else line.split()[0] for line in lines)

    async def _serve(self, reader, writer):
        self._connections.add(task := asyncio.current_task())
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while await self._relay(reader, writer):
                pass
        writer.close()
        self._connections.discard(task)

    async def _relay(self, reader, writer):
        """Pass on one request and its answer. Return whether the connection stays open."""
        head = await reader.readuntil(b"\r\n\r\n")
        body = await _read_body(reader, head)
        line = head.partition(b"\r\n")[0].decode()
        fault = self.fault(line)
        self.faults.update([fault] if fault else [])
        await asyncio.sleep(self.stall_seconds if fault == "stall" else self.delay)
        if fault in ("500", "503"):
            writer.write(f"HTTP/1.1 {fault} Fault\r\nContent-Length: 0\r\n\r\n".encode())
            return True
        if refusal := self.refusal(head.decode()):
            status, code = refusal
            error = "" if line.startswith("HEAD") else f"<Error><Code>{code}</Code></Error>"
            if status == 200:  # a batch of deletions succeeds, and lists those that have failed
                key = re.search("<Key>.*</Key>", body.decode())[0]
                error = f"<DeleteResult><Error>{key}<Code>{code}</Code><Message /></Error></DeleteResult>"
            writer.write(f"HTTP/1.1 {status} Refused\r\nContent-Length: {len(error)}\r\n\r\n{error}".encode())
            self.faults[code] += 1
            return True
        if self.ignores_conditions:
            head = re.sub(rb"(?im)^if-(none-)?match:.*\n", b"", head)
        answers, upstream = await asyncio.open_connection("127.0.0.1", self._upstream_port)
        try:
            request = head + body
            upstream.write(request[: -1 - len(body) // 2] if fault == "cut request" else request)
            if fault == "cut request":
                return False
            answer_head = await answers.readuntil(b"\r\n\r\n")
            answer_body = b"" if line.startswith("HEAD") else await _read_body(answers, answer_head)
            self.log.append((time.time(), line, int(answer_head[9:12])))
        finally:
            upstream.close()
        answer = re.sub(rb"(?i)\r\nconnection: close", b"", answer_head) + answer_body
        self.bytes_down += len(answer_body)
        writer.write({"cut answer": answer[: -1 - len(answer_body) // 2], "lose answer": b""}.get(fault, answer))
        await writer.drain()
        return fault not in ("cut answer", "lose answer")


if __name__ == "__main__":  # for trying lmkiln by hand: s3.py FOLDER
    with seaweedfs(Path(sys.argv[1]).resolve()) as address:
        print("export", *(f"{name}={value}" for name, value in environment(address).items()), flush=True)
        os.wait()
