"""The Prefect and MLflow servers of a workspace, as child processes."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ...errors import InputError, KilnError
from ...modeling.common import importing_quickly
from ...storage import files
from ...storage.lease import is_locked
from ...storage.timing import TIMING
from ...storage.workspace import Workspace
from ...tasks.tracking import databases, mlflow_store
from . import prefect_database

LOOPBACK = "127.0.0.1"
USUAL_PORTS = {"prefect": 4200, "mlflow": 5000}
# Prefect's background services that only workers need. They poll the database, so an embedded server turns them off.
_SERVICES_FOR_WORKERS = (
    *("SCHEDULER", "LATE_RUNS", "FOREMAN", "TRIGGERS", "CANCELLATION_CLEANUP"),
    *("PAUSE_EXPIRATIONS", "REPOSSESSOR", "CLEANUP_RECONCILER"),
)


def answers(url: str) -> bool:
    """Whether a GET of the URL succeeds, with no proxy in between."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=3):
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


@dataclass(frozen=True)
class Server:
    """A server process that has been started, and may not answer yet."""

    url: str
    health_path: str
    process: subprocess.Popen[bytes]
    log: Path

    def wait_until_up(self) -> None:
        """Wait for the health check to pass. Raises if the process exits first, or takes too long."""
        deadline = time.monotonic() + TIMING.server_start
        while not answers(self.url + self.health_path):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise KilnError(f"the server for {self.url} did not start; see {self.log}")
            time.sleep(0.05)


@contextmanager
def _serving(command: list[str], env: dict[str, str], url: str, health_path: str, log: Path) -> Iterator[Server]:
    """Run `python -m COMMAND` for the block, in the log's folder. It ends with this process, however that dies."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.exit_with_parent", sys.executable, "-P", "-m", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            env=os.environ | env,
            start_new_session=True,
        )
    try:
        yield Server(url, health_path, process, log)
    finally:
        process.communicate()  # closes its standard input, which tells it to exit


def _url(host: str, port: int) -> str:
    return f"http://{LOOPBACK if host == '0.0.0.0' else host}:{port}"


def usual_url(name: str) -> str:
    """Return the URL at which `lmkiln ui` serves `prefect` or `mlflow` by default."""
    return _url(LOOPBACK, USUAL_PORTS[name])


@contextmanager
def prefect_server(
    workspace: Workspace, host: str, port: int, *, ui: bool, preload: Sequence[str] = ()
) -> Iterator[Server]:
    """Run the workspace's Prefect server for the block, which begins once the server answers.

    `ui` turns on the web UI and the services that workers need. `preload` has modules to import during the wait.
    """
    folder = workspace.dashboards.prefect_home
    folder.mkdir(parents=True, exist_ok=True)
    env = {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": "sqlite+aiosqlite:///prefect.db",
        "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
        "PREFECT_SERVER_UI_ENABLED": str(ui),
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(ui),
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": str(ui),  # or it imports every integration, for nothing
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": _url(host, port),
        **{f"PREFECT_SERVER_SERVICES_{service}_ENABLED": str(ui) for service in _SERVICES_FOR_WORKERS},
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
        "PY_KEY_VALUE_DISABLE_BEARTYPE": "true",  # or a library of Prefect's rewrites its own code on import
        "PREFECT_API_URL": f"{_url(host, port)}/api",
    }
    command = [
        "uvicorn",
        "--factory",
        f"{__package__}.prefect_app:create_app",
        "--host",
        host,
        "--port",
        str(port),
        "--no-access-log",
    ]
    startup_lock = FileLock(folder / ".starting")  # two servers must not migrate the database at once
    with startup_lock:
        database = workspace.dashboards.prefect_database
        if not database.exists() or not (folder / ".created").exists():  # its first start may have been killed
            prefect_database.create(database)
        with _serving(command, env, _url(host, port), "/api/health", folder / "server.log") as server:
            for module in preload:
                with importing_quickly(), suppress(ImportError):
                    __import__(module)
            try:
                server.wait_until_up()
            except KilnError:
                databases.require_intact(database)
                raise
            (folder / ".created").touch()
            startup_lock.release()
            yield server


@contextmanager
def mlflow_server(workspace: Workspace, host: str, port: int) -> Iterator[Server]:
    """Run the workspace's MLflow server for the block, which begins at once: call `wait_until_up`."""
    mlflow_store.connect(workspace)
    stores = [
        "--backend-store-uri",
        mlflow_store.local_uri(workspace),
        "--default-artifact-root",
        mlflow_store.artifact_root(workspace),
    ]
    command = [
        "mlflow",
        "server",
        *stores,
        "--no-serve-artifacts",
        "--host",
        host,
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    log = workspace.dashboards.mlflow_artifacts / "server.log"
    with _serving(command, env, _url(host, port), "/health", log) as server:
        yield server


def running_uis(workspace: Workspace) -> dict[str, str]:
    """Return the `prefect` and `mlflow` URLs of a `lmkiln ui` that serves this workspace on this machine, or {}."""
    record = files.read_json(workspace.dashboards.ui_record, {})
    if record.get("host") != socket.gethostname() or record.get("workspace") != files.digest(str(workspace.root)):
        return {}
    # If the lock is free, `lmkiln ui` was killed, and other programs may have its ports.
    return dict(record["urls"]) if is_locked(FileLock(workspace.dashboards.ui_lock)) else {}


@contextmanager
def announced(workspace: Workspace, urls: dict[str, str]) -> Iterator[None]:
    """Record the UIs' URLs in the workspace during the block, for `running_uis` in other processes."""
    path = workspace.dashboards.ui_record
    with FileLock(workspace.dashboards.ui_lock, timeout=5):
        files.write_json(
            path, {"host": socket.gethostname(), "workspace": files.digest(str(workspace.root)), "urls": urls}
        )
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
