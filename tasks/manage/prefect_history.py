"""Trimming the history in the workspace's own Prefect database. Deployments, pools and schedules stay.

This is lmkiln's only SQL on Prefect's tables. Prefect's `db_vacuum` service cannot do the job: it needs a server,
has no dry run and no counts, keeps at least an hour, and never shrinks the file.
"""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pydantic import BaseModel

from ...errors import KilnError
from ...storage.timing import TIMING
from ..tracking import databases

_ENDED = "state_type IN ('COMPLETED', 'FAILED', 'CANCELLED', 'CRASHED')"
# A flow run that has not ended may yet ask how its child did.
_FIND_OLD = f"""
    CREATE TEMP TABLE old AS SELECT id FROM flow_run
    WHERE {_ENDED} AND coalesce(end_time, updated) < :cutoff AND NOT EXISTS (
        SELECT 1 FROM task_run WHERE id = flow_run.parent_task_run_id
        AND flow_run_id NOT IN (SELECT id FROM flow_run WHERE {_ENDED})
    )
"""
_COUNT_OLD = "SELECT count(*), (SELECT count(*) FROM task_run WHERE flow_run_id IN old) FROM old"
_DELETIONS = (
    "DELETE FROM log WHERE flow_run_id IN old",
    "DELETE FROM artifact WHERE flow_run_id IN old",
    "DELETE FROM artifact_collection WHERE flow_run_id IN old",
    "DELETE FROM flow_run WHERE id IN old",  # its task runs and all states follow, by their foreign keys
    "DELETE FROM event_resources WHERE occurred < :cutoff",
    "DELETE FROM events WHERE occurred < :cutoff",
)


class OldHistory(BaseModel):
    """The flow runs that ended more than `keep_days` ago, and their task runs."""

    keep_days: int
    flow_runs: int = 0
    task_runs: int = 0
    database_bytes: int = 0
    """The size of the whole database; after the trimming, if there was one."""


def trim(database: Path, keep_days: int, *, delete: bool) -> OldHistory:
    """Count the old history and, with `delete`, delete it with its logs, artifacts and events. A server may be up."""
    old = OldHistory(keep_days=keep_days)
    if not database.exists():
        return old
    now = datetime.now(UTC)
    age = timedelta(seconds=min(keep_days * 86_400, now.timestamp()))  # a larger age would overflow
    parameters = {"cutoff": f"{now - age:%Y-%m-%d %H:%M:%S.%f}"}
    try:
        with closing(sqlite3.connect(database, timeout=TIMING.database_lock)) as connection:
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute(_FIND_OLD, parameters)
            old.flow_runs, old.task_runs = connection.execute(_COUNT_OLD).fetchone()
            if delete and old.flow_runs:
                with connection:
                    for statement in _DELETIONS:
                        connection.execute(statement, parameters)
                connection.execute("VACUUM")
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    except sqlite3.DatabaseError as error:
        databases.require_intact(database)
        work = "trimmed and compacted" if delete else "read"
        raise KilnError(f"Prefect's history in {database} could not be {work}: {error}") from None
    old.database_bytes = database.stat().st_size
    return old
