"""The Prefect and MLflow servers of a workspace, as child processes."""

import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from ...errors import InputError, KilnError
from ...modeling import lifeline
from ...storage import files, threads
from ...storage.lease import is_locked
from ...storage.timing import TIMING
from ...storage.workspace import Workspace
from ...tasks.tracking import databases

LOOPBACK = "127.0.0.1"
USUAL_PORTS = {"prefect": 4200, "mlflow": 5000}
# Prefect's background services that only workers need. They poll the database, so an embedded server turns them off.
_SERVICES_FOR_WORKERS = (
    *("SCHEDULER", "LATE_RUNS", "FOREMAN", "TRIGGERS", "CANCELLATION_CLEANUP"),
    *("PAUSE_EXPIRATIONS", "REPOSSESSOR", "CLEANUP_RECONCILER"),
)
# At its usual threshold, the garbage collector takes a fifth of the server's start, for which every run waits.
_UVICORN = "import gc; gc.set_threshold(50_000); import uvicorn; uvicorn.main()"


def answers(url: str) -> bool:
    """Whether a GET of the URL succeeds, with no proxy in between."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=TIMING.server_probe):
            return True
    except OSError:
        return False


def claim_port(host: str, wanted: int | None, usual: int = 0) -> int:
    """Return a free port: `wanted` if it is given, else `usual` or any other. Raises InputError if there is none."""
    for port in [usual, 0] if wanted is None else [wanted]:
        try:
            with socket.create_server((host, port)) as probe:
                return int(probe.getsockname()[1])
        except (OSError, OverflowError) as error:
            problem = error
    raise InputError(f"cannot listen on {host}:{port}: {problem}")


def server_url(host: str, port: int) -> str:
    return f"http://{LOOPBACK if host == '0.0.0.0' else host}:{port}"


def usual_url(name: str) -> str:
    """Return the URL at which `lmkiln ui` serves `prefect` or `mlflow` by default."""
    return server_url(LOOPBACK, USUAL_PORTS[name])


@dataclass(frozen=True)
class Server:
    """A server process that has been started, and may not answer yet."""

    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def wait_until_up(self, health_path: str) -> None:
        """Wait for the health check to pass. Raises if the process exits first, or takes too long."""
        deadline = time.monotonic() + TIMING.server_start
        while not answers(self.url + health_path):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise KilnError(f"the server for {self.url} did not start; see {self.log}")
            time.sleep(TIMING.poll)


@contextmanager
def serving(command: list[str], env: dict[str, str], host: str, port: int, folder: Path) -> Iterator[Server]:
    """Run `python COMMAND --host HOST --port PORT` for the block. It ends with this process, however that dies."""
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "server.log"
    command = [sys.executable, "-P", *command, "--host", host, "--port", str(port)]
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", lifeline.__name__, *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=os.environ | env | lifeline.environment(),
            start_new_session=True,
        )
    try:
        yield Server(server_url(host, port), process, log)
    finally:
        process.terminate()
        process.wait()


@contextmanager
def prefect_server(workspace: Workspace, host: str, port: int, *, ui: bool, preload: str = "") -> Iterator[Server]:
    """Run the workspace's Prefect server for the block, which begins once the server answers.

    `ui` turns on the web UI and the services that workers need. `preload` names a module to import during the wait.
    """
    folder = workspace.dashboards.prefect_home
    database = workspace.dashboards.prefect_database
    env = {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{database.name}",
        "PREFECT_SERVER_DATABASE_TIMEOUT": str(TIMING.database_lock),
        "PREFECT_SERVER_UI_ENABLED": str(ui),
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(ui),
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": str(ui),  # or it imports every integration, for nothing
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": server_url(host, port),
        **{f"PREFECT_SERVER_SERVICES_{service}_ENABLED": str(ui) for service in _SERVICES_FOR_WORKERS},
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
        "PY_KEY_VALUE_DISABLE_BEARTYPE": "true",  # or a library of Prefect's rewrites its own code on import
        "PREFECT_API_URL": f"{server_url(host, port)}/api",
    }
    command = ["-c", _UVICORN, "--factory", "prefect.server.api.server:create_app", "--no-access-log"]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".starting") as startup_lock:  # two servers must not migrate the database at once
        if not database.exists():
            files.remove(folder / "memo_store.toml")  # or the new database would get no notification blocks
            databases.create(database, "prefect")
        databases.require_intact(database, schema_only=True)  # Prefect would take an emptied file for a new one
        if ui:
            files.remove(folder / "ui")  # Prefect copies its pages there, and never checks them again
        with serving(command, env, host, port, folder) as server:
            if preload:
                import_module(preload)
            try:
                server.wait_until_up("/api/health")
            except KilnError:
                databases.require_intact(database)
                raise
            startup_lock.release()
            yield server


class _UiRecord(BaseModel):
    """`ui.json`. Its host and workspace tell it from one that was shared or copied."""

    host: str
    workspace: str
    urls: dict[str, str]


def _own_record(workspace: Workspace, urls: dict[str, str]) -> _UiRecord:
    return _UiRecord(host=socket.gethostname(), workspace=files.digest(str(workspace.root)), urls=urls)


def running_uis(workspace: Workspace) -> dict[str, str]:
    """Return the `prefect` and `mlflow` URLs of a `lmkiln ui` that serves this workspace on this machine, or {}."""
    dashboards = workspace.dashboards
    deadline = time.monotonic() + TIMING.server_grace
    # If the lock is free, any record is that of a `lmkiln ui` that was killed.
    while dashboards.ui_lock.exists() and is_locked(FileLock(dashboards.ui_lock)):
        with suppress(ValidationError):  # the lock's holder is about to write the record, or to mend it
            record = _UiRecord.model_validate_json(files.read_bytes(dashboards.ui_record) or b"")
            if record.urls.keys() == USUAL_PORTS.keys():
                return record.urls if record == _own_record(workspace, record.urls) else {}
        if time.monotonic() > deadline:
            raise KilnError(f"{dashboards.ui_record} is missing or damaged: end `lmkiln ui`, and start it again")
    return {}


@contextmanager
def announced(workspace: Workspace, urls: dict[str, str]) -> Iterator[None]:
    """Keep the UIs' URLs recorded in the workspace during the block, for `running_uis` in other processes."""
    path = workspace.dashboards.ui_record
    content = files.encode_json(_own_record(workspace, urls).model_dump())

    def keep_record(block_ended: threading.Event) -> None:
        while not block_ended.wait(TIMING.poll):
            with suppress(OSError):  # the disk may be full for a while
                if files.read_bytes(path) != content:
                    files.write_bytes(path, content)

    with FileLock(workspace.dashboards.ui_lock, timeout=TIMING.server_grace):
        files.write_bytes(path, content)
        try:
            with threads.in_background(keep_record):
                yield
        finally:
            path.unlink(missing_ok=True)
