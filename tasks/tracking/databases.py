"""The SQLite files of a workspace's own MLflow and Prefect: creating one, finding damage, and setting one aside."""

import os
import secrets
import shlex
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from ...errors import KilnError
from ...storage import files

_SMALLEST_DATABASE = 512  # bytes: one page
_SHARED_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "fuse.", "9p")
# Each library's own command that makes `new.db` in the current folder.
_MIGRATE = {"prefect": ["server", "database", "upgrade", "--yes"], "mlflow": ["db", "upgrade", "sqlite:///new.db"]}


def create(database: Path, library: str) -> None:
    """Create an empty database for `prefect` or `mlflow`. It appears whole, so a kill leaves nothing half made.

    Migrations take seconds, so their result is kept as a template in the user's cache, for each version of a library.
    """
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().resolve()
    template = user_cache / "lmkiln" / "templates" / f"{library}-{version(library)}.db"
    content = b""
    with suppress(OSError):  # the cache may be missing, or be deleted at any moment
        content = template.read_bytes()
    if not content or is_damaged(template):
        content = _run_migrations(library)
        with suppress(OSError):  # without a cache, each workspace runs the migrations
            template.parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(template, content)
    set_aside(database)  # the journal of one that was moved or deleted, which SQLite would apply to the new one
    files.write_bytes(database, content)


def _run_migrations(library: str) -> bytes:
    """Return the content of the empty database that the library's migrations make."""
    command = [sys.executable, "-P", "-m", library, *_MIGRATE[library]]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"PREFECT_HOME": folder, "PREFECT_SERVER_DATABASE_CONNECTION_URL": "sqlite+aiosqlite:///new.db"}
        result = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
        if result.returncode:
            raise KilnError(f"{library} could not create its database: {(result.stdout + result.stderr)[-1000:]}")
        with closing(sqlite3.connect(Path(folder, "new.db"))) as connection:
            return connection.serialize()


def _open_existing(database: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{database.as_uri()}?mode=rw", uri=True)


def is_damaged(database: Path, *, schema_only: bool = False) -> bool:
    """Whether the file is corrupt or emptied. One that is missing or locked is not. A full check reads all of it."""
    with suppress(FileNotFoundError):
        if database.stat().st_size < _SMALLEST_DATABASE:  # SQLite would take it for a new one, and delete its journal
            return True
    check = "SELECT 'ok' FROM sqlite_schema" if schema_only else "PRAGMA integrity_check(1)"
    try:
        with closing(_open_existing(database)) as connection:
            return any(answer != "ok" for (answer,) in connection.execute(check))
    except UnicodeDecodeError:  # of SQLite's message, which quotes the damaged schema
        return True
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")  # there is none for text that is not UTF-8
        return code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or "unsupported file format" in str(error)


def require_intact(database: Path, *, schema_only: bool = False) -> None:
    """Raise an error that gives the command to mend the database, if it is damaged."""
    if is_damaged(database, schema_only=schema_only):
        root = database.parent if database.name == "mlflow.db" else database.parent.parent
        loss = "" if database.name == "mlflow.db" else "Its schedules come back with `lmkiln deploy`. "
        raise KilnError(
            f"{database} is damaged; the runs are not. {loss}To set it aside and fill a new one from the runs: "
            f"lmkiln repair --workspace {shlex.quote(str(root))}"
        )


def mlflow_run_ids(database: Path) -> set[str]:
    """Return the ids of the runs in MLflow's database, deleted ones too; none if it is missing or cannot be read.

    Asking MLflow itself would take seconds of imports.
    """
    if not is_damaged(database, schema_only=True):
        with suppress(sqlite3.DatabaseError), closing(_open_existing(database)) as connection:
            return {run_id for (run_id,) in connection.execute("SELECT run_uuid FROM runs")}
    return set()


def set_aside(database: Path) -> Path:
    """Rename what there is of a database and its journal files, and return its new path."""
    prefix = f"damaged-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}-"
    for name in (database.name + suffix for suffix in ("-wal", "-shm", "-journal", "")):
        with suppress(FileNotFoundError):
            database.with_name(name).rename(database.with_name(prefix + name))
    return database.with_name(prefix + database.name)


def shared_file_system(path: Path) -> str | None:
    """Return the type of the network file system that holds a path, on which SQLite's locks are not safe; or None."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    kind = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    return kind if kind.startswith(_SHARED_FILE_SYSTEMS) else None
