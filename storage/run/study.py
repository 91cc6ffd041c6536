"""A study's folder. A study is a sweep or a forecast: some small runs, called its trials, and what they show."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from ...recipes.fields import JsonDict
from .. import files
from ..formats import manifest
from ..formats.dataset import Dataset
from ..formats.manifest import Manifest
from ..store import JsonRecord, Store

StudyKind = Literal["sweep", "forecast"]


class StudyManifest(Manifest):
    """What a study fixes when it is created."""

    kind: str = "study"
    uid: str
    title: str
    experiment: str
    """The MLflow experiment."""


def experiment_id(written: Mapping[str, object], dataset: Dataset) -> str:
    """Return a short hash of an experiment: of the settings that its recipe writes out, and of its tokens."""
    return files.digest([written, [shard.path for shard in dataset.shards()]])[:10]


def forecast_id(written: Mapping[str, object], dataset: Dataset) -> str:
    """Like `experiment_id`, but the same for all seeds."""
    return experiment_id({key: value for key, value in written.items() if key != "seed"}, dataset)


class Study:
    """The files of one study. The constructor touches none of them."""

    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self._store = store
        self._key = f"studies/{name}"
        self._manifest = JsonRecord(store, f"{self._key}/{manifest.NAME}")
        self.report = JsonRecord(store, f"{self._key}/report.json")  # what the command last printed under `--json`

    @classmethod
    def named(cls, store: Store, recipe_name: str, kind: StudyKind, identity: str) -> "Study":
        return cls(store, f"{files.slug(recipe_name)}-{kind}-{identity}")

    @classmethod
    def forecasts(cls, store: Store, identity: str) -> list["Study"]:
        """Return the forecasts of the experiment with this `forecast_id`, under any recipe's name."""
        return [cls(store, key.partition("/")[2]) for key in store.list("studies", f"*-forecast-{identity}")]

    def create(self, title: str, experiment: str) -> None:
        """Write the manifest, unless there is one."""
        self._store.path(self._key).mkdir(parents=True, exist_ok=True)
        if self._manifest.read() is None:
            new = StudyManifest(uid=uuid.uuid4().hex, title=title, experiment=experiment)
            self._store.write(self._manifest.key, manifest.encode(new))

    def manifest(self) -> StudyManifest | None:
        """Return the manifest, or None if the study's folder has been deleted."""
        content: JsonDict | None = self._manifest.read()
        return StudyManifest(**content) if content else None

    def save_chart(self, png: bytes) -> Path:
        """Store the chart, and return the path of a local copy."""
        key = f"{self._key}/chart.png"
        self._store.write(key, png)
        if self._store.is_remote:
            files.write_bytes(self._store.path(key), png)
        return self._store.path(key)

    def chart(self) -> bytes | None:
        return self._store.read(f"{self._key}/chart.png")
