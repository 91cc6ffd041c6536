"""Mirroring a run's folder to MLflow. Sending may fail, stop or repeat at any point, and training never waits."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Unpack

from filelock import FileLock

from ...errors import KilnError, how_to_install
from ...recipes.fields import JsonDict
from ...storage import files, threads
from ...storage.formats.jsonl_log import STAMP_KEYS
from ...storage.run.folder import Run
from ...storage.run.study import Study
from ...storage.timing import TIMING
from ...storage.workspace import Workspace
from .. import environment
from ..runs import status
from ..runs.status import TrackingRecord
from . import databases, links, mlflow_run, mlflow_store, registry, studies

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

log = logging.getLogger(__name__)

_MLFLOW_STATUSES = {"running": "RUNNING", "finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_METRICS_PER_CALL = 900  # and the rest of a line; MLflow takes 1,000


def metric_name(name: str) -> str:
    """Return a metric's name in a form that MLflow accepts.

    In `val/SOURCE/…`, a source's name with other characters becomes a slug, and a hash keeps two such names apart.
    """
    match = re.fullmatch(r"val/(.*)/(\w+)", name, re.S)
    if match is None or re.fullmatch(r"\w[\w .:-]*", match[1]):
        return name
    source, metric = match.groups()
    return f"val/{files.slug(source)}-{files.digest(source)[:4]}/{metric}"


def is_sent(run: Run) -> bool:
    """Whether MLflow has all of the run, and its present state."""
    sent = status.tracking_record(run)
    is_current = sent.get("metrics") == run.metrics.size() and sent.get("state") == status.state(run)
    return is_current and not sent.get("behind")


def catch_up(runs: list[Run], workspace: Workspace) -> None:
    """Send what MLflow lacks of the started runs that nobody else is sending. Oldest first, so versions count up."""
    for run in sorted(runs, key=lambda run: run.manifest.created):
        is_only_sender = run.store.is_remote and not environment.external_mlflow_uri()  # to this machine's database
        if run.attempts() and (is_only_sender or not run.lease.holder()) and not is_sent(run):
            Tracker(run, workspace).try_to_send()


def relink(runs: list[Run], workspace: Workspace, prefect_url: str) -> None:
    """Point the runs' links at the workspace's own Prefect server, which may be on another port each time."""
    for run in runs:
        link = status.tracking_record(run).get("prefect_url", "")
        flow_run_id = link.rpartition("/")[2]
        wanted = links.prefect_flow_run(prefect_url, flow_run_id)
        if link.startswith("http://127.0.0.1:") and link != wanted:
            Tracker(run, workspace, (flow_run_id, wanted)).try_to_send()


class Tracker:
    """Sends one run to MLflow: its metrics, its artifacts and at last its model, each whether or not another fails.

    `run.tracking` says how far it got. `flow_run` is the id and the address of the Prefect flow run to link to.
    """

    def __init__(self, run: Run, workspace: Workspace, flow_run: tuple[str, str] | None = None) -> None:
        self._run = run
        self._workspace = workspace
        self._flow_run = flow_run
        self._client: MlflowClient | None = None
        self._run_id: str | None = None  # set once the MLflow run is there, with its params
        self._sent = TrackingRecord()
        self._seen_steps: dict[str, set[int]] = {}  # by metric, in the log up to `_metrics_offset`
        self._metrics_offset = 0
        self._warned: set[str] = set()

    def try_to_send(self, state: str | None = None, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Bring MLflow up to date, and return whether that worked. It never raises, and warns once for each part.

        `give_up` is asked between two calls to MLflow.
        """
        if state == "running" and not self._run.total_steps:  # its params are not settled yet
            return False
        try:
            with FileLock(self._run.tracking_lock, timeout=60):
                self._sent = status.tracking_record(self._run)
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

        return threads.in_background(keep_sending, join_seconds=30)

    def _reason(self, error: Exception) -> str:
        if not environment.external_mlflow_uri() and not self._warned:
            try:
                databases.require_intact(self._workspace.dashboards.mlflow_database)
            except KilnError as damage:
                return str(damage)
        if isinstance(error, ModuleNotFoundError) and error.name in ("boto3", "botocore"):
            return f"its artifact store is on S3, which needs the extra `s3`: {how_to_install('s3')}"
        return str(error) if isinstance(error, KilnError) else links.without_password(str(error))[:300]

    def _warn(self, part: str, error: Exception) -> None:
        """Log a failure, and start afresh at the next try: the MLflow run may have been deleted meanwhile."""
        if part not in self._warned:
            comfort = ". Nothing is lost: `lmkiln run` or `lmkiln ui` sends it" if mlflow_store.is_outage(error) else ""
            log.warning("MLflow is not up to date with %s: %s%s", part, self._reason(error), comfort)
        self._warned.add(part)
        self._run_id = None

    def _mark_sent(self, **fields: Unpack[TrackingRecord]) -> None:
        if any(self._sent.get(key) != value for key, value in fields.items()):
            self._sent.update(fields)
            tracking = status.tracking_file(self._run)
            tracking.write(tracking.read({}) | {environment.mlflow_store_name(): self._sent})

    def _has_model(self) -> bool:
        """Whether there is a model to register."""
        return self._run.is_finished() and not self._run.manifest.trial

    @contextmanager
    def _registering(self) -> Iterator[None]:
        """Record any error of the block but an outage as the failure of a finished run that is not yet registered."""
        try:
            yield
        except Exception as error:
            if self._has_model() and "version" not in self._sent and not mlflow_store.is_outage(error):
                failure = f"{self._run.name} is exported, but could not be registered: {self._reason(error)}"
                self._mark_sent(failure=failure, behind=["the model"])
            raise

    def _send(self, state: str | None, give_up: Callable[[], bool]) -> bool:
        """Send what the tracking record does not list yet. `state` overrides the one that the run's folder shows."""
        with self._registering():
            client = self._client = self._client or mlflow_store.connect(self._workspace)
            run_id = self._run_id = self._run_id or self._open_run(client)
        parts = {"the metrics": self._send_metrics, "the artifacts": self._send_artifacts}
        if state != "running" and self._has_model():  # first, since a backlog of metrics may take minutes
            parts = {"the model": self._send_model} | parts | {"its forecast": self._send_forecast}
        behind = []
        for part, send in parts.items():
            try:
                for _ in send(client, run_id):
                    if give_up():
                        return False
            except Exception as error:
                self._warn(part, error)
                behind.append(part)
        self._mark_sent(behind=behind)

        state = state or status.state(self._run)  # only now, since a failure to register changes it
        if state == "running" and self._sent.get("state") != state:
            client.update_run(run_id, "RUNNING")
        elif self._sent.get("state") != state:
            client.set_terminated(run_id, _MLFLOW_STATUSES[state], self._end_time())
        self._mark_sent(state=state)
        return not behind

    def _end_time(self) -> int | None:
        """Return when the run's last process ended, in milliseconds. That may be long before it is sent."""
        last = self._run.last_launch()
        ended_at = last.read().ended_at if last else None
        return int(ended_at * 1000) if ended_at else None

    def _open_run(self, client: "MlflowClient") -> str:
        """Find or create the MLflow run, send its params, and return its id."""
        run = self._run
        info = mlflow_run.find(client, run.manifest.uid, self._sent.get("run_id"))
        info = info or mlflow_run.create(client, run, self._workspace)
        if self._sent.get("run_id") != info.run_id:  # also when the store was wiped, or the run deleted there
            link = self._sent.get("prefect_url")
            self._flow_run = self._flow_run or ((link.rpartition("/")[2], link) if link else None)
            self._sent = TrackingRecord()
        self._mark_sent(run_id=info.run_id, experiment_id=info.experiment_id)
        mlflow_run.send_params(client, run, info.run_id, self._flow_run)
        if (trial := run.manifest.trial) and (
            parent_id := studies.open_study(client, Study(run.store, trial.study), self._workspace)
        ):
            client.set_tag(info.run_id, "mlflow.parentRunId", parent_id)
        if self._flow_run:
            self._mark_sent(prefect_url=self._flow_run[1])
        self._seen_steps = {}
        self._metrics_offset = 0
        return str(info.run_id)

    # Each part yields after a piece of work, which it has then recorded as sent.

    def _send_model(self, client: "MlflowClient", run_id: str) -> Iterator[None]:
        if "version" not in self._sent:
            with self._registering():
                self._mark_sent(version=registry.register(client, self._run, run_id), failure=None)
            yield

    def _send_forecast(self, client: "MlflowClient", run_id: str) -> Iterator[None]:
        if (report := studies.forecast_of(self._run)) and self._sent.get("forecast") != files.digest(report):
            studies.send_forecast(client, self._run, run_id, report)
            self._mark_sent(forecast=files.digest(report))
            yield

    def _send_artifacts(self, client: "MlflowClient", run_id: str) -> Iterator[None]:
        run = self._run
        if not self._sent.get("described"):
            mlflow_run.send_inputs(client, run, run_id)
            self._mark_sent(described=True)
        for entry, offset in run.samples.read_stored(self._sent.get("samples", 0)):
            client.log_text(run_id, mlflow_run.samples_page(entry["samples"]), f"samples/step-{entry['step']:08d}.txt")
            self._mark_sent(samples=offset)
            yield
        if run.is_finished() and run.fetch_translations().exists() and not self._sent.get("translations"):
            client.log_artifacts(run_id, str(run.fetch_translations()), "translations")
            for name, signature in run.test_signatures().items():
                client.set_tag(run_id, f"sacrebleu.{name}", signature)
            self._mark_sent(translations=True)

    def _send_metrics(self, client: "MlflowClient", run_id: str) -> Iterator[None]:
        """Send the summary of the attempts, and the metrics that lie beyond the recorded offset of the log.

        MLflow ignores an exact repeat and keeps any other. So a step that was trained twice sends only its first
        value, and the timestamps are the log's.
        """
        run = self._run
        attempts = "; ".join(
            f"{attempt.number}: {attempt.read().ended or 'running'}" for attempt in run.attempts()[-100:]
        )
        if attempts != self._sent.get("attempts"):
            client.set_tag(run_id, "lmkiln.attempts", attempts)
            self._mark_sent(attempts=attempts)

        if run.manifest.trial and (scores := run.scores.read()) and scores["text"] != self._sent.get("scores"):
            bits_per_byte = sum(scores["bits"]) / max(1, sum(scores["bytes"]))
            client.log_metric(run_id, "sweep/bits_per_byte", bits_per_byte, step=run.total_steps)
            self._mark_sent(scores=scores["text"])

        sent_offset = self._sent.get("metrics", 0)
        batch = [] if "metrics" in self._sent else self._branching_point()
        for entry, offset in run.metrics.read_stored(self._metrics_offset):
            self._metrics_offset = offset
            new_metrics = self._first_values(entry)
            batch += new_metrics if offset > sent_offset else []
            if len(batch) >= _METRICS_PER_CALL:
                client.log_batch(run_id, batch)
                self._mark_sent(metrics=offset)
                batch = []
                yield
        if batch:
            client.log_batch(run_id, batch)
        self._mark_sent(metrics=max(sent_offset, self._metrics_offset))

    def _first_values(self, entry: JsonDict) -> list["Metric"]:
        """Return an entry's metrics, without those that an earlier entry had for its step."""
        from mlflow.entities import Metric

        step = entry["step"]
        names = [name for name in entry if name not in STAMP_KEYS and step not in self._seen_steps.get(name, ())]
        for name in names:
            self._seen_steps.setdefault(name, set()).add(step)
        return [Metric(metric_name(name), entry[name], int(entry["time"] * 1000), step) for name in names]

    def _branching_point(self) -> list["Metric"]:
        """Return, for a fork, its parent's last losses up to the step where it branches: its curves start there."""
        origin = self._run.manifest.parent
        parent = self._workspace.run(origin.name) if origin else None
        if not (origin and parent and parent.exists() and parent.manifest.uid == origin.uid):
            return []
        last: dict[str, JsonDict] = {}
        for entry, _ in parent.metrics.read():
            for prefix in ("train/", "val/"):
                if entry["step"] <= origin.step and f"{prefix}loss" in entry:
                    last[prefix] = {key: value for key, value in entry.items() if key.startswith((prefix, *STAMP_KEYS))}
        return [metric for entry in last.values() for metric in self._first_values(entry)]
