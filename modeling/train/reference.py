"""The reference stage: what the model that a run starts from makes of each example, for a loss that compares with it.

The run's own ranks compute it before their first step, so training holds one model. It is cached in pieces, by the
weights and the shards, so that a preemption loses one piece and a sweep or a fork computes none again.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...recipes.model import FRESH_START_KEYS, REGULARISATION_KEYS
from ...recipes.schema import Recipe
from ...recipes.syntax import flatten
from ...recipes.training import Precision
from ...storage.cache import Cache, Job, Output, cache_key_of
from ...storage.formats import manifest, shards
from ...storage.formats.dataset import Shard
from ...storage.formats.export import ExportManifest
from ...storage.run.attempts import ExecutionConfig
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..data.batch import Array
from ..distributed.context import DistContext
from ..distributed.parallel_model import ParallelModel
from ..objectives.base import Objective

VERSION = 1
_PIECE_ROWS = 4096
_FILE = "scores.npz"


class _Piece(NamedTuple):
    """Some rows of a shard."""

    source: str
    shard: Shard
    start: int


def _pieces(run: Run) -> Iterator[_Piece]:
    for name, source in run.dataset().sources.items():
        for shard in (*source.train.shards, *source.validation.shards):
            yield from (_Piece(name, shard, start) for start in range(0, shard.documents, _PIECE_ROWS))


def _model_settings(run: Run, recipe: Recipe, precision: Precision) -> dict[str, object]:
    """Return what decides the starting model's outputs. New adapters add nothing, but their base is held rounded."""
    if base := run.manifest.base:
        held_in = precision if run.has_adapters() else "fp32"
        return {
            "weights": base.fingerprint,
            "held in": held_in,
            **recipe.model.model_dump(include={"quantize", "vocab_size"}),
        }
    stored = manifest.require(run.fetch_init_model(), ExportManifest).files
    weights = [entry.sha256 for name, entry in sorted(stored.items()) if name.endswith(".safetensors")]
    free_keys = FRESH_START_KEYS | REGULARISATION_KEYS
    return {"weights": weights} | {
        key: value for key, value in flatten(recipe.model.model_dump()).items() if key not in free_keys
    }


class Reference:
    """A run's reference stage. All ranks must make the same calls, and rank 0 alone uses the cache."""

    def __init__(self, run: Run, recipe: Recipe, execution: ExecutionConfig, dist: DistContext) -> None:
        self._store = run.store
        self._dist = dist
        self._pieces = list(_pieces(run)) if recipe.task_spec.needs_reference else []
        self._computed: dict[str, Array] = {}  # for the output that is being built
        self._outputs: list[Output[None]] = []
        self.lacking: list[int] = []
        """The numbers of the pieces that the cache lacks. If there are any, `fill` needs the starting weights."""
        if not self._pieces:
            return
        if dist.rank == 0:
            settings = {
                "task": recipe.task,
                "precision": execution.precision,
                **_model_settings(run, recipe, execution.precision),
            }
            cache = Cache(Workspace(run.store))
            self._outputs = [cache.lookup(self._job(piece, settings)) for piece in self._pieces]
        self.lacking = dist.from_rank_0([number for number, output in enumerate(self._outputs) if not output.cached])

    def _job(self, piece: _Piece, settings: dict[str, object]) -> Job[None]:
        folder, _, file = piece.shard.path.rpartition("/")
        inputs = {"its shard": cache_key_of(folder)}
        piece_settings = settings | {"file": file, "rows": [piece.start, _PIECE_ROWS]}
        return Job("reference", VERSION, piece.source, f"{piece.source}: {file}", inputs, piece_settings, self._save)

    def _save(self, folder: Path) -> None:
        np.savez(folder / _FILE, allow_pickle=False, **self._computed)

    def fill(self, objective: Objective, model: ParallelModel, micro_batch_size: int, beat: Callable[[], None]) -> None:
        """Compute the lacking pieces, and give the objective all of them. `beat` tells the watchdog of progress."""
        score = partial(objective.score_rows, model, micro_batch_size=micro_batch_size, beat=beat)
        for number in self.lacking:
            piece = self._pieces[number]
            rows = shards.read(self._store.fetch(piece.shard.path)).slice(piece.start, _PIECE_ROWS)
            with model.evaluating():
                self._computed = {"hashes": rows["hash"].to_numpy(), "scores": score(rows)}
            if self._dist.rank == 0:
                self._outputs[number].build()
        for number in range(len(self._pieces)):
            stored = self._dist.from_rank_0(dict(np.load(self._outputs[number].file(_FILE))) if self._outputs else {})
            objective.reference.update(zip(stored["hashes"].tolist(), stored["scores"], strict=True))
