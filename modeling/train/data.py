"""What a rank trains on and is evaluated on. What has to be downloaded arrives while it works.

The shards of each source's present pool and its next are downloaded, if the disk has room for them. A window
whose shard is not there, yet or at all, is read as a range of bytes, some steps ahead. So the first step waits for no
shard, and any corpus trains on any disk. Conversations and pairs need their pool's shards whole.
"""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from ...errors import KilnError
from ...recipes.schema import Recipe
from ...storage.formats.dataset import MixturePhase
from ...storage.run.folder import Run
from ...storage.store import Store
from ...storage.timing import TIMING
from ..data.batch import Batch, BatchDataset, TracedPiece
from ..data.packed import PackedDataset, Window
from ..data.sampler import phase_at, source_positions
from ..objectives.base import Objective
from ..objectives.scorer import EvalSet

_THREADS = 64
_MAX_WINDOWS_AHEAD = 4096
_FIRST_STEPS_AHEAD = 8
_SHARE_OF_LIMIT = 2 / 3  # the pool before the two may still be mapped, and so take up the disk


class ReadAhead:
    """A BatchDataset around another, for a rank that asks for the `steps` in order. Downloads begin at once."""

    def __init__(self, dataset: BatchDataset, mixture: list[MixturePhase], store: Store, steps: range) -> None:
        self.sources = dataset.sources
        self._dataset = dataset
        self._mixture = mixture
        self._store = store
        self._last_step = steps.stop - 1
        self._step = steps.start
        self._steps_served = 0
        self._has_present_pools = False
        self._windows: dict[int, list[Future[Window]]] = {}  # by step
        self._readers = ThreadPoolExecutor(_THREADS)
        self._closed = threading.Event()
        threading.Thread(target=self._keep_downloading, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._readers.shutdown(wait=False, cancel_futures=True)

    def _shards_ahead(self) -> tuple[list[str], list[str]]:
        """Return the keys of the shards of the present pools, and those of the next ones."""
        step = min(self._step, self._last_step)
        phase = phase_at(self._mixture, step)
        starts = source_positions(phase, step)
        stops = source_positions(phase, self._last_step + 1)
        turns: tuple[list[str], list[str]] = ([], [])
        for source, start, stop in zip(phase.sources, starts, stops, strict=True):
            pooled = self.sources[id(source)]
            if start < stop:
                for turn, pool in enumerate(pooled.order.pools_ahead(start, stop)):
                    turns[turn].extend(part.path for part in pooled.pools[pool])
        return turns

    def _keep_downloading(self) -> None:
        store = self._store
        measured: list[str] = []
        have_room = False
        while not self._closed.is_set():
            with suppress(KilnError, OSError):  # a step that needs the shard meets the same, and reports it
                present, following = self._shards_ahead()
                keys = list(dict.fromkeys(present + following))
                if keys != measured:
                    have_room = store.has_room_for(keys, _SHARE_OF_LIMIT)
                    measured = keys
                self._has_present_pools = all(map(store.has_copy, present))
                if have_room and not all(map(store.has_copy, keys)):
                    store.prefetch(keys)
            self._closed.wait(TIMING.poll)

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        dataset = self._dataset
        self._step = step
        if not isinstance(dataset, PackedDataset):
            return dataset.batch(step, rank, world_size)
        rows = max(1, phase_at(self._mixture, step).batch_size // world_size)
        # Read further ahead with each step, until the present pools are here. Then read only a little ahead, or the
        # next pool's windows would come twice. It cannot stop: a pool's last window ends in a shard that may not come.
        further = 0 if self._has_present_pools else self._steps_served
        depth = min(max(2, _MAX_WINDOWS_AHEAD // rows), _FIRST_STEPS_AHEAD + further)
        for ahead in range(step, max(step, min(step + depth, self._last_step)) + 1):
            if ahead not in self._windows:
                readers = dataset.readers(ahead, rank, world_size)
                self._windows[ahead] = [self._readers.submit(read) for read in readers]
        self._steps_served += 1
        return dataset.collate(step, [window.result() for window in self._windows.pop(step)])

    def trace(self, step: int) -> list[list[TracedPiece]]:
        return self._dataset.trace(step)


class RunData:
    """A run's batches from `first_step` on, and its validation sets."""

    def __init__(self, run: Run, recipe: Recipe, objective: Objective, first_step: int) -> None:
        store = run.store
        mixture = run.mixture()
        self.dataset = objective.dataset(mixture, store, recipe)
        self.batches: BatchDataset = self.dataset
        """The dataset, for asking step after step."""
        self._thread = ThreadPoolExecutor(1)
        self._eval_sets = self._thread.submit(
            objective.eval_sets, run.dataset().validation(), store, recipe.eval.max_tokens
        )
        if store.holds_whole_cache:
            self._eval_sets.result()
        else:
            self.batches = ReadAhead(self.dataset, mixture, store, range(first_step, (recipe.train.steps or 0) + 1))

    @property
    def eval_sets(self) -> dict[str, EvalSet]:
        return self._eval_sets.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        if isinstance(self.batches, ReadAhead):
            self.batches.close()
