"""A batch on the host, and the interface of the datasets that make batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..common import IGNORE_INDEX, even_slice
from .pools import Pool, PoolOrder

Array = NDArray[Any]


@dataclass(frozen=True)
class Batch:
    """A global batch, or one rank's rows of it."""

    tokens: Array
    """The model's input, (B, T)."""
    targets: Array
    """The next token at each position, (B, T), or IGNORE_INDEX."""
    global_rows: int
    global_targets: int
    """The number of targets on all ranks, by which the loss is divided."""
    extras: dict[str, Array] = field(default_factory=dict)
    """Further inputs of the objective's loss, each (B, ...), such as `documents` or `source`."""
    row_length: int | None = None
    """During length warm-up: the loader cuts the rows into pieces of this length."""
    lengths: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """The number of input tokens in each row of the global batch, without padding. It is for measuring speed."""
    source_lengths: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """The same for `source`, if the batch has one."""

    def for_rank(self, rank: int, world_size: int) -> "Batch":
        """Return one rank's rows of this global batch."""
        rows = even_slice(len(self.tokens), rank, world_size)
        extras = {name: array[rows] for name, array in self.extras.items()}
        return replace(self, tokens=self.tokens[rows], targets=self.targets[rows], extras=extras)


class TracedPiece(NamedTuple):
    """The tokens that one document gave to a row of a batch, and where that document came from."""

    source: str
    file: int
    line: int
    tokens: list[int]
    loss_mask: list[bool]
    """For each token, whether it is a target."""


class PooledSource(Protocol):
    """A source's pools, and the order in which they are read."""

    pools: list[Pool]
    order: PoolOrder


class BatchDataset(Protocol):
    """A run's batches, as a pure function of the step. Steps count from 1."""

    @property
    def sources(self) -> Mapping[int, PooledSource]:
        """By the `id` of the MixtureSource."""

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        """Return one rank's rows of the step's global batch."""

    def trace(self, step: int) -> list[list[TracedPiece]]:
        """Return the pieces that make up each row of the step's global batch."""


def pad_rows(rows: Sequence[Sequence[int] | Array], padding: int) -> Array:
    """Stack rows of different lengths into (B, longest), padded on the right."""
    array = np.full((len(rows), max(map(len, rows))), padding, np.int64)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array


def cut_rows(arrays: dict[str, Array], length: int) -> dict[str, Array]:
    """Cut each (B, T) input of the model into rows of `length`. The last piece of a row is padded, without targets."""

    def cut(array: Array, padding: int) -> Array:
        return np.pad(array, ((0, 0), (0, -array.shape[1] % length)), constant_values=padding).reshape(-1, length)

    return {name: cut(array, IGNORE_INDEX if name == "targets" else 0) for name, array in arrays.items()}
