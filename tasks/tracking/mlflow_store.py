"""The MLflow store that a workspace reports to: the one that the environment names, or SQLite in the workspace.

With `databases.mlflow_run_ids`, the two functions at its end are the only use of MLflow's tables and private names.
"""

import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote, unquote, urlparse

from filelock import FileLock
from mlflow import MlflowClient

from ...storage.timing import TIMING
from ...storage.workspace import Workspace
from .. import environment
from . import databases

log = logging.getLogger(__name__)

_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_SLOWEST_UPLOAD = 2**20  # bytes a second
_CLIENT_SETTINGS = {
    # By default one call to a server that is down blocks for four minutes. The run's logs are the retry queue.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_ARTIFACT_URI_COLUMNS = (  # (table, column)
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
    ("logged_models", "artifact_location"),
)


def local_uri(workspace: Workspace) -> str:
    return f"sqlite:///{quote(str(workspace.dashboards.mlflow_database))}"


def artifact_root(workspace: Workspace) -> str:
    return workspace.dashboards.mlflow_artifacts.as_uri()


def local_artifacts(client: MlflowClient, run_id: str, workspace: Workspace) -> Path | None:
    """Return the folder of an MLflow run's artifacts, if that is in the workspace."""
    uri = str(client.get_run(run_id).info.artifact_uri)
    return Path(unquote(urlparse(uri).path)) if uri.startswith(f"{artifact_root(workspace)}/") else None


def connect(workspace: Workspace) -> MlflowClient:
    """Return a client of the store in use. The workspace's database is created if need be, and mended after a move."""
    environment.set_defaults(_CLIENT_SETTINGS | {_TIMEOUT: str(TIMING.mlflow_request)})
    environment.require_supported_mlflow()
    if uri := environment.external_mlflow_uri():
        logging.getLogger("alembic").setLevel(logging.ERROR)  # a new SQL store would log each of its migrations
        return MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)
    dashboards = workspace.dashboards
    database = dashboards.mlflow_database
    workspace.root.mkdir(parents=True, exist_ok=True)
    with FileLock(dashboards.mlflow_lock):
        if not database.exists():
            _warn_if_shared(database)
            databases.create(database, "mlflow")
        databases.require_intact(database, schema_only=True)  # MLflow would retry for minutes
        try:
            client = MlflowClient(local_uri(workspace), local_uri(workspace))
        except Exception:
            databases.require_intact(database)
            raise
        for old_root in _artifact_roots(database, dashboards.mlflow_artifacts.name) - {artifact_root(workspace)}:
            _relocate_artifacts(database, old_root, artifact_root(workspace))
    return client


@contextmanager
def uploading(folder: Path) -> Iterator[None]:
    """Lengthen the timeout of requests for the block, by what the folder may take to upload and to be stored."""
    usual = os.environ.get(_TIMEOUT, str(TIMING.mlflow_request))
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    os.environ[_TIMEOUT] = str(int(usual) + 60 + size // _SLOWEST_UPLOAD)
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = usual


def _warn_if_shared(database: Path) -> None:
    if kind := databases.shared_file_system(database):
        log.warning(
            f"{database} is on {kind}, where SQLite is not safe if several machines write to it. "
            "For those, set MLFLOW_TRACKING_URI and PREFECT_API_URL to servers"
        )


def _artifact_roots(database: Path, folder_name: str) -> set[str]:
    """Return the workspaces' artifact folders that the database names. After a move, they are not this one's."""
    with closing(sqlite3.connect(database, timeout=TIMING.database_lock)) as connection:
        locations = connection.execute("SELECT artifact_location FROM experiments").fetchall()
    # An experiment that was created in the UI has its number at the end.
    matches = (re.fullmatch(rf"(file://.*/{folder_name})(/\d+)?", location or "") for (location,) in locations)
    return {match[1] for match in matches if match}


def _relocate_artifacts(database: Path, old_root: str, new_root: str) -> None:
    """Rewrite the artifact URIs after the workspace has moved. MLflow stores absolute ones, and has no API for this."""
    from mlflow.tracking._tracking_service.utils import _artifact_repos_cache  # if this goes, only moves break

    _artifact_repos_cache.clear()  # this process may have used the old root
    with closing(sqlite3.connect(database)) as connection, connection:
        for table, column in _ARTIFACT_URI_COLUMNS:
            connection.execute(
                f"UPDATE {table} SET {column} = :new_root || substr({column}, length(:old_root) + 1) "
                f"WHERE instr({column}, :old_root) = 1",
                {"new_root": new_root, "old_root": old_root},
            )
