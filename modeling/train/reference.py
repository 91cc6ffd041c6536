"""The reference stage: the starting model's scores of each example, for a loss that compares with that model.

The run's own ranks compute it before their first step, so training holds one model. It is cached in pieces, by the
weights and the shards, so that a preemption loses one piece and a sweep or a fork computes none again.
"""

from pathlib import Path

import numpy as np

from ...recipes.model import FRESH_START_KEYS, REGULARISATION_KEYS
from ...recipes.schema import Recipe
from ...recipes.syntax import flatten
from ...recipes.training import Precision
from ...storage.cache import Cache, Job, Output, cache_key_of
from ...storage.formats import manifest, shards
from ...storage.formats.dataset import Shard
from ...storage.formats.export import ExportManifest
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..data.batch import Array
from ..distributed.context import DistContext
from ..distributed.parallel_model import ParallelModel
from ..objectives.base import FrozenModel
from ..objectives.scorer import Scorer
from .heartbeat import Heartbeat

VERSION = 1
_PIECE_ROWS = 4096
_FILE = "scores.npz"


def _model_settings(run: Run, recipe: Recipe, precision: Precision) -> dict[str, object]:
    """Return what decides the starting model's outputs. New adapters add nothing, but they round their base."""
    if base := run.manifest.base:
        settings = {"weights": base.fingerprint, "held in": precision if run.has_adapters() else "fp32"}
        return settings | recipe.model.model_dump(include={"quantize", "vocab_size"})
    stored = manifest.require(run.fetch_init_model(), ExportManifest).files
    weights = [entry.sha256 for name, entry in sorted(stored.items()) if name.endswith(".safetensors")]
    free_keys = FRESH_START_KEYS | REGULARISATION_KEYS
    sizes = {key: value for key, value in flatten(recipe.model.model_dump()).items() if key not in free_keys}
    return {"weights": weights} | sizes


class Reference:
    """A run's reference stage. All ranks must make the same calls, and rank 0 alone uses the cache."""

    def __init__(self, run: Run, recipe: Recipe, precision: Precision, dist: DistContext) -> None:
        self._store = run.store
        self._dist = dist
        self._pieces = [  # the source's name, a shard, and the first of its rows
            (name, shard, start)
            for name, source in run.dataset().sources.items()
            for shard in (*source.train.shards, *source.validation.shards)
            for start in range(0, shard.documents, _PIECE_ROWS)
        ]
        self._computed: dict[str, Array] = {}  # for the output that is being built
        self._outputs: list[Output[None]] = []
        if dist.rank == 0:
            settings = {"task": recipe.task, "precision": precision, **_model_settings(run, recipe, precision)}
            cache = Cache(Workspace(run.store))
            self._outputs = [cache.lookup(self._job(*piece, settings)) for piece in self._pieces]
        self.lacking = dist.from_rank_0([number for number, output in enumerate(self._outputs) if not output.cached])
        """The numbers of the pieces that the cache lacks. If there are any, `fill` needs the starting weights."""

    def _job(self, source: str, shard: Shard, start: int, settings: dict[str, object]) -> Job[None]:
        folder, _, file = shard.path.rpartition("/")
        inputs = {"its shard": cache_key_of(folder)}
        piece_settings = settings | {"file": file, "rows": [start, _PIECE_ROWS]}
        return Job("reference", VERSION, source, f"{source}: {file}", inputs, piece_settings, self._save)

    def _save(self, folder: Path) -> None:
        np.savez(folder / _FILE, allow_pickle=False, **self._computed)

    def fill(self, frozen: FrozenModel, model: ParallelModel, micro_batch_size: int, heartbeat: Heartbeat) -> None:
        """Compute the pieces that the cache lacks, and give `frozen` the scores of all pieces."""

        def keep_going() -> bool:  # there is nothing to save yet, so a stop simply ends the process
            heartbeat.mark_progress()
            return True

        scorer = Scorer(model, micro_batch_size, keep_going)
        if self.lacking:
            heartbeat.add_note("scoring the examples with the starting model, as the reference")
        for number in self.lacking:
            _, shard, start = self._pieces[number]
            rows = shards.read(self._store.fetch(shard.path)).slice(start, _PIECE_ROWS)
            with model.evaluating():
                self._computed = {"hashes": rows["hash"].to_numpy(), "scores": frozen.score_rows(scorer, rows)}
            if self._dist.rank == 0:
                self._outputs[number].build()
        for number in range(len(self._pieces)):
            stored = self._dist.from_rank_0(dict(np.load(self._outputs[number].fetch(_FILE))) if self._outputs else {})
            frozen.scores.update(zip(stored["hashes"].tolist(), stored["scores"], strict=True))
