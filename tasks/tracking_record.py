"""A run's `tracking.json`: how much of the run each MLflow store has. Reading it needs no MLflow."""

from typing import Any

from filelock import FileLock
from pydantic import Field

from ..storage.formats.manifest import Record
from ..storage.json_record import JsonRecord
from ..storage.lease import is_locked
from ..storage.run.folder import Run
from ..storage.workspace import DashboardFiles, Workspace
from .environment import external_mlflow_uri, mlflow_store_name


class TrackingRecord(Record):
    """What has been sent of a run to the MLflow store that is in use."""

    run_id: str | None = None
    experiment_id: str | None = None
    described: bool = False
    """Whether the datasets and the first artifacts are there."""
    state: str | None = None
    metrics: int | None = None
    """The byte offset in the metrics log up to which entries are there."""
    samples: int = 0
    """The same offset in the samples log."""
    attempts: str | None = None
    """The summary of the attempts, as it was last sent."""
    has_verdict: bool = False
    translations: bool = False
    scores: str | None = None
    """For a sweep's run, the digest of the common text whose score is there."""
    forecast: str | None = None
    """The digest of the forecast that the run is shown against."""
    version: int | None = None
    """The registered model's version."""
    promoted_at: float | None = None
    """The time of the last `lmkiln promote` of the run that the registry has followed."""
    links_copies: bool = False
    """Whether the workspace's own store has had its copies of the run's files replaced by links."""
    behind: list[str] = Field(default_factory=list)
    """The parts that could not be sent at the last try."""
    failure: str | None = None
    """Why the model could not be registered, if that was no outage."""
    prefect_url: str | None = None
    """The link to the flow run, as it was last sent."""

    @classmethod
    def read(cls, run: Run) -> "TrackingRecord":
        """Return the run's record, which is empty if nothing has been sent."""
        return cls(**_file(run).read({}).get(mlflow_store_name(), {}))

    @classmethod
    def update(cls, run: Run, **fields: Any) -> None:
        """Change some fields of the run's record. It is written only if they differ."""
        record = cls.read(run)
        if any(getattr(record, name) != value for name, value in fields.items()):
            cls(**record.model_dump(exclude_unset=True) | fields).write(run)

    def write(self, run: Run) -> None:
        """Store the record beside those for other MLflow stores. The caller holds the `tracking_lock`."""
        file = _file(run)
        file.write(file.read({}) | {mlflow_store_name(): self.model_dump(exclude_unset=True)})


def promoted_at(run: Run) -> float | None:
    """Return when `lmkiln promote` chose this run, if that was the last that it chose of the model."""
    promotion = Workspace(run.store).promotion(run.model_name).read({})
    return promotion["at"] if promotion.get("uid") == run.manifest.uid else None


def tracking_lock(run: Run, timeout: float) -> FileLock:
    """Return the lock that a process holds while it sends the run to MLflow."""
    return FileLock(run.store.path(f"{run.key}/.tracking.lock"), timeout=timeout)


def is_being_sent(run: Run) -> bool:
    return is_locked(tracking_lock(run, timeout=0))


def is_store_shared(run: Run) -> bool:
    """Whether all machines send the run to one MLflow store. A bucket's working copies each have their own."""
    return bool(external_mlflow_uri()) or run.store.is_shared(DashboardFiles(run.store.root).mlflow_database)


def _file(run: Run) -> JsonRecord:
    """Return the run's record file. One whose name starts with a dot stays on this machine."""
    return run.record("tracking.json" if is_store_shared(run) else ".tracking.json")
