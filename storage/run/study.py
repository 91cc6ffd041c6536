"""A study's folder and its records. A study is a sweep or a forecast: some small runs, which are its trials."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from ...recipes.fields import JsonDict
from .. import files
from ..formats import manifest
from ..formats.dataset import Dataset
from ..formats.manifest import Manifest
from ..json_record import JsonRecord, nothing
from ..store import Store
from .folder import Run

StudyKind = Literal["sweep", "forecast"]
TEXTS_FOLDER = "studies/texts"
"""Holds the documents on which sweeps score their runs."""


class StudyManifest(Manifest):
    """What a study fixes when it is created."""

    kind: str = "study"
    uid: str
    title: str
    experiment: str
    """The MLflow experiment."""


class Ranked(BaseModel):
    """One setting's place in a sweep. It has no numbers if one of its runs has failed."""

    setting: JsonDict
    bits_per_byte: float | None = None
    """The mean over the seeds."""
    by_seed: list[float] = []
    difference: float | None = None
    """Its distance from the best setting. `low` and `high` are the 97.5% interval, which the best itself lacks."""
    low: float | None = None
    high: float | None = None
    diverged: bool = False
    failure: str | None = None

    @property
    def outcome(self) -> str:
        """The word for its `failure`."""
        return "diverged" if self.diverged else "failed"


class SweptRun(BaseModel):
    name: str
    setting: JsonDict
    seed: int
    state: str
    bits_per_byte: float | None
    """On the sweep's common text."""


class SweepReport(BaseModel):
    name: str
    runs: list[SweptRun]
    ranking: list[Ranked]
    best: JsonDict
    decisive: bool
    verdict: str
    text: dict[str, int]
    """The `documents` and the `bytes` that were scored."""
    warnings: list[str]
    recipe: str
    """The path of the recipe with the best setting."""
    chart: str
    mlflow_run_id: str | None = None


class Prediction(BaseModel):
    value: float
    low: float
    high: float


class RungReport(BaseModel):
    """One run of a forecast's ladder. `bits_per_byte` is None if it failed, and `fitted` if there is no law."""

    name: str
    width: int
    layers: int
    parameters: int
    tokens: int
    flops: float
    bits_per_byte: float | None
    fitted: float | None = None


class BestSize(BaseModel):
    """The model that the law expects to do best with the recipe's FLOPs and batch."""

    width: int
    layers: int
    parameters: int
    steps: int
    bits_per_byte: float
    decisive: bool
    """Whether its gain over the recipe is more than the law's own error."""
    verdict: str


class ForecastReport(BaseModel):
    name: str
    bits_per_byte: Prediction | None = None
    """The run's last `val/bits_per_byte`. None if the ladder cannot support a forecast."""
    verdict: str = ""
    flops: float
    """Those that training the recipe takes."""
    share: float
    """The ladder's FLOPs, as a share of those."""
    ladder: list[RungReport]
    best_size: BestSize | None = None
    curve: list[tuple[float, float]] = []
    """FLOPs, and the law's bits per byte for a run of the recipe's proportions."""
    warnings: list[str]
    chart: str = ""
    mlflow_run_id: str | None = None


class TrialScores(BaseModel):
    """A sweep's run's bits and bytes on each document of the text whose digest is `text`."""

    text: str
    bits: list[float]
    bytes: list[int]
    unknown_tokens: int

    @classmethod
    def read(cls, run: Run) -> Self | None:
        stored = run.record("scores.json").read()
        return cls(**stored) if stored else None

    def write(self, run: Run) -> None:
        run.record("scores.json").write(self.model_dump())


def assigned_text(run: Run) -> JsonRecord:
    """Return the record of the digest of the text on which a sweep wants the run scored."""
    return run.record("common-text.json")


def lacks_scores(run: Run) -> bool:
    """Whether a sweep wants the run scored on a text, and it has not been."""
    digest = assigned_text(run).read() if run.manifest.trial else None
    return digest is not None and not ((scores := TrialScores.read(run)) and scores.text == digest)


def experiment_id(written: Mapping[str, object], dataset: Dataset) -> str:
    """Return a short hash of an experiment: of the settings that its recipe writes out, and of its tokens."""
    return files.digest([written, [shard.path for shard in dataset.shards()]])[:10]


def forecast_id(written: Mapping[str, object], dataset: Dataset) -> str:
    """Like `experiment_id`, but the same for all seeds."""
    return experiment_id({key: value for key, value in written.items() if key != "seed"}, dataset)


class _ManifestRecord(JsonRecord):
    """A study's manifest, which is the only one that lists no files."""

    def _encode(self, value: StudyManifest) -> bytes:
        return manifest.encode(value)

    def _decode(self, data: bytes) -> StudyManifest:
        return StudyManifest(**manifest.decode(data))


def text_record(store: Store, digest: str) -> JsonRecord:
    """Return the record of the documents on which a sweep scores its runs."""
    return JsonRecord(store, f"{TEXTS_FOLDER}/{digest}.json", way_out="The same `lmkiln sweep` writes it again")


def text_records(store: Store) -> list[JsonRecord]:
    return [text_record(store, Path(key).stem) for key in store.list_written(TEXTS_FOLDER, "*.json")]


class Study:
    """The files of one study. The constructor touches none of them."""

    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self._store = store
        self.key = f"studies/{name}"
        self._manifest = _ManifestRecord(store, f"{self.key}/{manifest.NAME}", derive=nothing)
        self.report = JsonRecord(store, f"{self.key}/report.json", derive=nothing)
        """Its latest SweepReport or ForecastReport."""

    def records(self) -> list[JsonRecord]:
        return [self._manifest, self.report]

    @classmethod
    def named(cls, store: Store, recipe_name: str, kind: StudyKind, identity: str) -> "Study":
        return cls(store, f"{files.slug(recipe_name)}-{kind}-{identity}")

    @classmethod
    def all(cls, store: Store) -> list["Study"]:
        return [cls(store, key.partition("/")[2]) for key in store.list("studies", "[!.]*") if key != TEXTS_FOLDER]

    def run_names(self) -> set[str]:
        """Return the runs in the latest report. Some may have been created by another study."""
        report = self.report.read({})
        return {run["name"] for run in report.get("runs") or report.get("ladder") or ()}

    @classmethod
    def forecasts(cls, store: Store, identity: str) -> list["Study"]:
        """Return the forecasts of the experiment with this `forecast_id`, under any recipe's name."""
        return [cls(store, key.partition("/")[2]) for key in store.list("studies", f"*-forecast-{identity}")]

    def create(self, title: str, experiment: str) -> None:
        """Write the manifest, unless there is one."""
        self._store.path(self.key).mkdir(parents=True, exist_ok=True)
        if self._manifest.read() is None:
            self._manifest.write(StudyManifest(uid=uuid.uuid4().hex, title=title, experiment=experiment))

    def manifest(self) -> StudyManifest | None:
        """Return the manifest, or None if the study's folder has been deleted."""
        stored: StudyManifest | None = self._manifest.read()
        return stored

    def save_chart(self, png: bytes) -> Path:
        """Store the chart, and return the path of a local copy."""
        key = f"{self.key}/chart.png"
        self._store.write(key, png)
        return self._store.fetch(key)

    def chart(self) -> bytes | None:
        return self._store.read(f"{self.key}/chart.png")
