"""Sequences that begin alike as one row of a batch: a prefix tree, in depth-first order."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..common import shared_length
from .batch import Array, pad_rows


class Request(NamedTuple):
    """A context and its continuation, which is the last `targets` of the tokens."""

    tokens: list[int]
    targets: int


@dataclass
class Tree:
    """The input tokens of some requests, a node each. A target is (its predicting node, token, request's number)."""

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    subtree_ends: list[int] = field(default_factory=list)
    targets: list[tuple[int, int, int]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def branches(self) -> bool:
        return self.depths[-1] != len(self) - 1


def grow_trees(requests: dict[int, Request], max_nodes: int) -> Iterator[Tree]:
    """Yield these numbered requests as trees of up to `max_nodes`. A longer request gets a tree to itself."""
    tree = Tree()
    path: list[int] = []  # the nodes of the previous request
    for number, request in sorted(requests.items(), key=lambda item: item[1].tokens[:-1]):
        inputs = request.tokens[:-1]
        shared = shared_length([tree.tokens[node] for node in path], inputs)
        if tree and len(tree) + len(inputs) - shared > max_nodes:
            yield tree
            tree = Tree()
            shared = 0
        path = [*path[:shared], *range(len(tree), len(tree) + len(inputs) - shared)]
        tree.tokens += inputs[shared:]
        tree.depths += range(shared, len(inputs))
        tree.subtree_ends += [0] * (len(inputs) - shared)
        for node in path:
            tree.subtree_ends[node] = len(tree)
        scored = zip(path[-request.targets :], request.tokens[-request.targets :], strict=True)
        tree.targets += [(node, token, number) for node, token in scored]
    yield tree


def into_batches(trees: list[Tree], max_tokens: int) -> list[list[Tree]]:
    """Group trees of like size into batches of up to `max_tokens`, the largest first. A larger tree is alone."""
    by_size = sorted(trees, key=len, reverse=True)
    batches = []
    start = 0
    while start < len(by_size):
        stop = start + max(1, max_tokens // len(by_size[start]))
        batches.append(by_size[start:stop])
        start = stop
    return batches


def collate(trees: list[Tree]) -> tuple[Array, dict[str, Array], Array]:
    """Return the padded tokens (B, T), the fields of a Scoring, and the request's number for each target (N,)."""
    tokens = pad_rows([tree.tokens for tree in trees], 0)
    length = tokens.shape[1]
    nodes, targets, requests = np.array([target for tree in trees for target in tree.targets]).T
    rows = np.arange(len(trees)).repeat([len(tree.targets) for tree in trees])
    places, picks = np.unique(rows * length + nodes, return_inverse=True)
    scoring = {"places": places, "picks": picks, "targets": targets}
    if any(tree.branches for tree in trees):
        scoring["positions"] = pad_rows([tree.depths for tree in trees], 0)
        # A padding token attends only to itself.
        scoring["subtree_ends"] = pad_rows([tree.subtree_ends for tree in trees], 0).clip(min=np.arange(1, length + 1))
    return tokens, scoring, requests
