"""Batches for language modelling: windows over each source's packed tokens. Memory does not grow with the corpus."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ...recipes.model import masks_documents
from ...recipes.schema import Recipe
from ...recipes.training import LengthWarmupConfig
from ...storage.formats.dataset import MixturePhase, MixtureSource
from ...storage.formats.shards import IntArray, TokenStream
from ...storage.store import Store
from ..common import ceil_div, even_slice
from .batch import Batch, TracedPiece
from .pools import PoolOrder, token_pools
from .sampler import SampleIndex, phase_at, samples_at

_MAX_OPEN_SHARDS = 4096  # the kernel allows a process about 65,000 mappings


def warmup_row_length(warmup: LengthWarmupConfig | None, step: int, context: int) -> int | None:
    """Return the length of this step's rows during length warm-up, or None once they are whole windows."""
    if warmup is None or step > (warmup.steps or 0) or warmup.start >= context:
        return None
    stages = ceil_div(context - warmup.start, warmup.increment)
    return warmup.start + warmup.increment * ((step - 1) * stages // (warmup.steps or 1))


class Window(NamedTuple):
    """A row's tokens, (context + 1,); and the number of each input's document, (context,), if they are masked apart."""

    tokens: IntArray
    documents: IntArray | None


class _Windows:
    """A source's pools, end to end. A window belongs to the pool in which it starts."""

    def __init__(self, source: MixtureSource, store: Store, context: int, seed: int) -> None:
        self.pools = token_pools(source.shards, source.pool_limits)
        max_open = min(2 * source.pool_limits.shards, _MAX_OPEN_SHARDS)
        self.stream = TokenStream([part for pool in self.pools for part in pool], store, max_open)
        ends = accumulate(sum(part.size for part in pool) for pool in self.pools)
        self._firsts = [0, *(ceil_div(end, context) for end in ends)]
        self.order = PoolOrder(source, [[stop - start] for start, stop in pairwise(self._firsts)], seed)

    def window_of(self, sample_number: int) -> int:
        position = self.order.find(sample_number)
        return self._firsts[position.pool] + self.order.shuffled_index(position)


class PackedDataset:
    """Cuts each source's documents, end to end, into windows of one context, and shuffles those within each pool.

    A window's last target is the next window's first token, and the last window wraps round to the source's start.
    So one epoch makes every token a target.
    """

    def __init__(self, mixture: list[MixturePhase], store: Store, recipe: Recipe) -> None:
        self._mixture = mixture
        self._recipe = recipe
        self._context = recipe.model.context
        sources = (source for phase in mixture for source in phase.sources)
        self._masks_documents = masks_documents(recipe.model)
        self.sources = {id(source): _Windows(source, store, self._context, recipe.seed) for source in sources}

    def locate(self, sample: SampleIndex) -> tuple[TokenStream, int]:
        """Return the sample's token stream, and the position at which its window starts."""
        windows = self.sources[id(sample.source)]
        return windows.stream, self._context * windows.window_of(sample.number)

    def _read(self, stream: TokenStream, start: int) -> Window:
        documents = None
        if self._masks_documents:
            lengths = stream.document_lengths(start, self._context)
            documents = np.arange(len(lengths)).repeat(lengths)
        return Window(stream.read(start, self._context + 1), documents)

    def readers(self, step: int, rank: int, world_size: int) -> list[Callable[[], Window]]:
        """Return a function for each of a rank's rows, which any thread may call."""
        samples = samples_at(self._mixture, step)
        rank_samples = samples[even_slice(len(samples), rank, world_size)]
        return [partial(self._read, *self.locate(sample)) for sample in rank_samples]

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        return self.collate(step, [read() for read in self.readers(step, rank, world_size)])

    def collate(self, step: int, windows: list[Window]) -> Batch:
        context = self._context
        global_rows = phase_at(self._mixture, step).batch_size
        rows = np.array([window.tokens for window in windows], np.int64).reshape(-1, context + 1)  # there may be none
        by_token = {}
        if self._masks_documents:
            by_token["documents"] = np.array([window.documents for window in windows], np.int64).reshape(-1, context)
        row_length = warmup_row_length(self._recipe.train.length_warmup, step, context)
        lengths = np.tile(np.diff([*range(0, context, row_length or context), context]), global_rows)
        return Batch(rows[:, :-1], rows[:, 1:], global_rows, global_rows * context, by_token, row_length, lengths)

    def trace(self, step: int) -> list[list[TracedPiece]]:
        rows = []
        for sample in samples_at(self._mixture, step):
            stream, start = self.locate(sample)
            pieces: list[TracedPiece] = []
            for span in stream.document_spans(start, self._context + 1):
                document = span.batch.slice(span.row, 1).to_pylist()[0]
                tokens = document["tokens"][span.start : span.start + span.length]
                loss_mask = [bool(pieces)] + [True] * (span.length - 1)  # the window's first token is no target
                pieces.append(TracedPiece(sample.source.name, document["file"], document["line"], tokens, loss_mask))
            rows.append(pieces)
        return rows
