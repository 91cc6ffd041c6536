"""Mirroring a run's folder to MLflow. Sending may fail, stop or repeat at any point, and training never waits.

MLflow is imported only once there is something to send.
"""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from ...errors import KilnError, how_to_install
from ...storage import threads
from ...storage.damage import skipping_damaged
from ...storage.run.folder import Run
from ...storage.timing import TIMING
from ...storage.workspace import Workspace
from .. import environment, progress
from ..data.read.retries import is_transient
from ..runs import status
from ..tracking_record import TrackingRecord, is_store_shared, promoted_at, tracking_lock
from . import databases, links

if TYPE_CHECKING:
    from .sender import Sender

log = logging.getLogger(__name__)

_BUSY_CODES = ("TEMPORARILY_UNAVAILABLE", "RESOURCE_EXHAUSTED", "REQUEST_LIMIT_EXCEEDED")  # MLflow's for 503 and 429
_WRONG_SCHEMA = re.compile(r"(no such (column|table):|has no column named) [\w.]+")  # in SQLite's words
_LARGE_BACKLOG = 10**6  # bytes of a run's logs; MLflow takes some seconds for these


def is_sent(run: Run) -> bool:
    """Whether MLflow has all of the run, and its present state."""
    sent = TrackingRecord.read(run)
    has_alias = promoted_at(run) in (None, sent.promoted_at)
    return sent.metrics == run.metrics.size() and sent.state == status.state(run) and has_alias and not sent.behind


def catch_up(runs: list[Run], workspace: Workspace) -> None:
    """Send what MLflow lacks of the started runs that nobody else is sending. Oldest first, so versions count up."""
    is_own_store = not environment.external_mlflow_uri()
    stored_ids = databases.mlflow_run_ids(workspace.dashboards.mlflow_database) if is_own_store else set()
    for run in sorted(runs, key=lambda run: run.manifest.created):
        with skipping_damaged():
            if run.attempts() and not (is_store_shared(run) and run.lease.holder()):
                was_lost = is_own_store and TrackingRecord.read(run).run_id not in stored_ids  # with the database
                if was_lost or not is_sent(run):
                    Tracker(run, workspace).try_to_send()


def relink(runs: list[Run], workspace: Workspace, prefect_url: str) -> None:
    """Point the runs' links at the workspace's own Prefect server, which may be on another port each time."""
    for run in runs:
        link = TrackingRecord.read(run).prefect_url or ""
        wanted = links.prefect_flow_run(prefect_url, links.flow_run_id(link))
        if link.startswith("http://127.0.0.1:") and link != wanted:
            Tracker(run, workspace, wanted).try_to_send()


def is_outage(error: BaseException) -> bool:
    """Whether the store could not be reached or was busy, so that a later try may well succeed.

    MLflow wraps two such errors: requests' RetryError for a 5xx, and a database driver's OperationalError.
    """
    if _WRONG_SCHEMA.search(str(error)):
        return False
    kinds = {type(cause).__name__ for cause in (error, error.__context__)}
    code = getattr(error, "error_code", None)
    server_failed = code in _BUSY_CODES or (code == "INTERNAL_ERROR" and "RestException" in kinds)
    if re.search(r"failed with error code 5\d\d", str(error)):  # a proxy's status, for which MLflow keeps no field
        return True
    return server_failed or is_transient(error) or not kinds.isdisjoint({"RetryError", "OperationalError"})


def _unsent_bytes(run: Run) -> int:
    """Return how much of the run's metrics and samples logs MLflow lacks."""
    sent = TrackingRecord.read(run)
    return max(0, run.metrics.size() - (sent.metrics or 0)) + max(0, run.samples.size() - sent.samples)


@contextmanager
def _showing_backlog(run: Run, is_waited_for: bool) -> Iterator[Callable[[], None]]:
    """Show the progress of a large backlog that the user waits for. Call what this yields after each piece of it."""
    total = _unsent_bytes(run)
    if total < _LARGE_BACKLOG or not is_waited_for:
        yield lambda: None
        return
    log.info("sending MLflow the %.1f MB of %s's logs that it lacks", total / 1e6, run.name)
    with progress.bar(f"{run.name} to MLflow", total, log_every_seconds=TIMING.loss_line) as update_bar:

        def show() -> None:
            done = total - _unsent_bytes(run)
            update_bar(done, f"{done / 1e6:.1f} of {total / 1e6:.1f} MB")

        yield show


class Tracker:
    """Keeps one run up to date in MLflow. `prefect_url` is the page of the flow run to link to.

    With `verify`, the artifacts in the workspace are hashed first, and sent again if they are damaged.
    """

    def __init__(self, run: Run, workspace: Workspace, prefect_url: str | None = None, *, verify: bool = False) -> None:
        self._run = run
        self._workspace = workspace
        self._prefect_url = prefect_url
        self._verify = verify
        self._sender: Sender | None = None
        self._warned: set[str] = set()

    def try_to_send(self, state: str | None = None, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Bring MLflow up to date, and return whether that worked. It never raises, and warns once for each part.

        `state` overrides the one that the run's folder shows. `give_up` is asked between two calls to MLflow.
        """
        if state == "running" and not self._run.total_steps:  # its params are not settled yet
            return False
        try:
            with tracking_lock(self._run, TIMING.database_lock):
                return self._send(state, give_up)
        except Exception as error:  # whatever it is, the folder has the record and a later command sends it
            self._warn("the run", error)
            return False

    def in_background(self) -> AbstractContextManager[None]:
        """Keep sending from a thread while the block runs. A call that hangs is left behind."""

        def keep_sending(block_ended: threading.Event) -> None:
            while not block_ended.is_set():
                self.try_to_send("running", block_ended.is_set)
                block_ended.wait(TIMING.mlflow_send)

        return threads.in_background(keep_sending, join_seconds=TIMING.mlflow_last_send)

    def _send(self, state: str | None, give_up: Callable[[], bool]) -> bool:
        """Send each part of the run, whether or not another fails, and then its state."""
        try:
            from .sender import Sender

            sender = self._sender = self._sender or Sender(self._run, self._workspace, self._prefect_url)
        except Exception as error:
            self._record_failure_to_register(error)
            raise
        parts = {"the metrics": sender.send_metrics, "the artifacts": sender.send_artifacts}
        if state != "running" and self._has_model():  # first, since a backlog of metrics may take minutes
            parts = {"the model": sender.send_model, **parts, "its forecast": sender.send_forecast}
        if state != "running" and self._run.has_ended():
            parts["the links to its files"] = sender.link_copies
        if self._verify:
            parts = {"its damaged artifacts": sender.restore_artifacts, **parts}
        behind = []
        with _showing_backlog(self._run, is_waited_for=state != "running") as show_progress:
            for part, send in parts.items():
                try:
                    for _ in send():
                        show_progress()
                        if give_up():
                            return False
                except Exception as error:
                    if part == "the model":
                        self._record_failure_to_register(error)
                    self._warn(part, error)
                    behind.append(part)
        TrackingRecord.update(self._run, behind=behind)
        sender.set_state(state or status.state(self._run))  # only now, since a failure to register changes the state
        return not behind

    def _has_model(self) -> bool:
        return self._run.is_finished() and not self._run.manifest.trial

    def _record_failure_to_register(self, error: Exception) -> None:
        """Fail a finished run that is not registered yet, unless the error is only an outage."""
        if self._has_model() and TrackingRecord.read(self._run).version is None and not is_outage(error):
            failure = f"{self._run.name} is exported, but could not be registered: {self._reason(error)}"
            TrackingRecord.update(self._run, failure=failure, behind=["the model"])

    def _warn(self, part: str, error: Exception) -> None:
        """Log a failure, and start afresh at the next try: the MLflow run may have been deleted meanwhile."""
        if part not in self._warned:
            comfort = ". Nothing is lost: `lmkiln run` or `lmkiln ui` sends it" if is_outage(error) else ""
            log.warning("MLflow is not up to date with %s: %s%s", part, self._reason(error), comfort)
        self._warned.add(part)
        self._sender = None

    def _reason(self, error: Exception) -> str:
        """Return what to tell the user of an error. Only the first one is worth reading the whole database for."""
        database = self._workspace.dashboards.mlflow_database
        if not environment.external_mlflow_uri() and (wrong := _WRONG_SCHEMA.search(str(error))):
            return f"{database} is damaged ({wrong[0]}). Move it away, and `lmkiln repair` fills a new one"
        if not environment.external_mlflow_uri() and not self._warned:
            try:
                databases.require_intact(database)
            except KilnError as damage:
                return str(damage)
        if isinstance(error, ModuleNotFoundError) and error.name in ("boto3", "botocore"):
            return f"its artifact store is on S3, which needs the extra `s3`: {how_to_install('s3')}"
        if getattr(error, "error_code", None) == "UNAUTHENTICATED":
            return "it wants a login: set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or a token"
        return str(error) if isinstance(error, KilnError) else links.without_password(str(error))[:300]
