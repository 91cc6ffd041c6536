"""The MLflow store that a workspace reports to: the one that the environment names, or SQLite in the workspace.

All SQL on MLflow's tables is in this file.
"""

import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from filelock import FileLock

from ...storage import files
from ...storage.workspace import Workspace
from .. import environment
from ..data.read.streams import is_transient
from . import databases

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_SLOWEST_UPLOAD = 2**20  # bytes a second
_CLIENT_SETTINGS = {
    # By default one call to a server that is down blocks for four minutes. The run's logs are the retry queue.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    _TIMEOUT: "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # or it logs a traceback for each error that it raises too
}
_ARTIFACT_URI_COLUMNS = (  # (table, column)
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
    ("logged_models", "artifact_location"),
)


def local_uri(workspace: Workspace) -> str:
    """Return the tracking URI of the workspace's SQLite database."""
    return f"sqlite:///{quote(str(workspace.dashboards.mlflow_database))}"


def artifact_root(workspace: Workspace) -> str:
    """Return the URI of the workspace's folder for MLflow artifacts."""
    return workspace.dashboards.mlflow_artifacts.as_uri()


def connect(workspace: Workspace) -> "MlflowClient":
    """Return a client of the store in use. The workspace's database is created if need be, and mended after a move."""
    environment.set_defaults(environment.NO_TELEMETRY | _CLIENT_SETTINGS)
    from mlflow import MlflowClient

    logging.getLogger("alembic").setLevel(logging.ERROR)
    if uri := environment.external_mlflow_uri():
        return MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)
    dashboards = workspace.dashboards
    database = dashboards.mlflow_database
    workspace.root.mkdir(parents=True, exist_ok=True)
    with FileLock(dashboards.mlflow_lock):  # two processes that create one store both crash
        recorded_root = files.read_json(dashboards.mlflow_artifacts_record)
        current_root = artifact_root(workspace)
        if _is_no_database(database):  # MLflow would retry for minutes
            databases.require_intact(database)
        if recorded_root is None and (kind := databases.shared_file_system(workspace.root)):
            log.warning(
                "%s is on %s, where SQLite is not safe if several machines write to it. For those, set "
                "MLFLOW_TRACKING_URI and PREFECT_API_URL to servers",
                database,
                kind,
            )
        if recorded_root is None:  # a kill may have cut the database's creation short, and MLflow cannot finish it
            for leftover in database.parent.glob(f"{database.name}*"):
                if not _holds_runs(database):
                    leftover.unlink()
        try:
            client = MlflowClient(local_uri(workspace), local_uri(workspace))
        except Exception:
            databases.require_intact(database)
            raise
        if recorded_root != current_root:
            if recorded_root:
                _relocate_artifacts(database, recorded_root, current_root)
            files.write_json(dashboards.mlflow_artifacts_record, current_root)
    return client


@contextmanager
def uploading(folder: Path) -> Iterator[None]:
    """Lengthen the timeout of requests for the block, by what the folder may take to upload and to be stored."""
    usual = os.environ.get(_TIMEOUT, _CLIENT_SETTINGS[_TIMEOUT])
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    os.environ[_TIMEOUT] = str(int(usual) + 60 + size // _SLOWEST_UPLOAD)
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = usual


def is_outage(error: BaseException) -> bool:
    """Whether an error says that the store cannot be reached or is busy, so that a later try may well succeed."""
    status = re.search(r"(?:error code|too many) (\d{3})", str(error))
    busy = re.search("database is locked|TEMPORARILY_UNAVAILABLE|INTERNAL_ERROR: |OperationalError", str(error))
    return is_transient(error) or bool(busy) or bool(status and (int(status[1]) >= 500 or status[1] == "429"))


def _is_no_database(database: Path) -> bool:
    """Whether the file's very schema cannot be read. Unlike a full check, this is quick."""
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", uri=True)) as connection:
            connection.execute("SELECT count(*) FROM sqlite_schema").fetchone()
    except sqlite3.DatabaseError:
        return True
    return False


def _holds_runs(database: Path) -> bool:
    """Whether the database has a run. One that cannot be read just now, as when it is locked, is taken to have some."""
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", uri=True)) as connection:
            return connection.execute("SELECT 1 FROM runs LIMIT 1").fetchone() is not None
    except sqlite3.OperationalError as error:
        return "no such table" not in str(error) and "unable to open" not in str(error)


def _relocate_artifacts(database: Path, old_root: str, new_root: str) -> None:
    """Rewrite the artifact URIs after the workspace has moved. MLflow stores absolute ones, and has no API for this."""
    from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

    _artifact_repos_cache.clear()  # this process may have used the old root
    with closing(sqlite3.connect(database)) as connection, connection:
        for table, column in _ARTIFACT_URI_COLUMNS:
            connection.execute(
                f"UPDATE {table} SET {column} = :new_root || substr({column}, length(:old_root) + 1) "
                f"WHERE instr({column}, :old_root) = 1",
                {"new_root": new_root, "old_root": old_root},
            )
