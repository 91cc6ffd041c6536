"""The log-probabilities of chosen tokens, with the output layer run only where they are predicted."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .loss import chunk_rows


class TokenScores(NamedTuple):
    """For each of N targets: its log-probability, and whether it is the likeliest token."""

    log_probs: Tensor
    is_greedy: Tensor


class Scoring(NamedTuple):
    """Which tokens to score in a batch (B, T): N targets, each predicted at one of M places.

    A row may be a prefix tree in depth-first order, so that continuations share the work on their context. Then each
    token has its depth as its position, and attends to its ancestors alone.
    """

    places: Tensor
    """(M,), indexes into the flattened batch."""
    picks: Tensor
    """(N,), each target's index into `places`."""
    targets: Tensor
    """(N,), the token ids."""
    positions: Tensor | None = None
    """(B, T), each token's depth; None unless some row branches."""
    subtree_ends: Tensor | None = None
    """(B, T), the index after each token's last descendant; None unless some row branches."""

    def attention_mask(self) -> Tensor | None:
        """Return (B, 1, T, T), true where a query may attend to a key; None if the rows are plain sequences."""
        if self.subtree_ends is None:
            return None
        queries = torch.arange(self.subtree_ends.shape[1], device=self.subtree_ends.device)[:, None]
        return (queries < self.subtree_ends[:, None, None, :]).tril()

    def scores(self, hidden: Tensor, head: Callable[[Tensor], Tensor], vocab_size: int) -> TokenScores:
        """Score the targets from `hidden` (B, T, D). `head` turns some of its rows (C, D) into logits (C, V)."""
        hidden = hidden.flatten(0, 1)
        log_probs = torch.zeros(len(self.targets), device=hidden.device)
        likeliest = torch.empty_like(self.places)
        chunk_size = chunk_rows(vocab_size, hidden.device.type)
        score_chunk = self._score_chunk
        if torch.is_grad_enabled() and len(self.places) > chunk_size:  # or all chunks' logits would be kept
            score_chunk = partial(checkpoint, score_chunk, use_reentrant=False)
        for index, x in enumerate(hidden[self.places].split(chunk_size)):
            start = index * chunk_size
            picked, likeliest[start : start + len(x)] = score_chunk(x, head, start)
            log_probs = torch.where(self.picks >= start, picked, log_probs)  # later chunks overwrite their own
        return TokenScores(log_probs, likeliest[self.picks] == self.targets)

    def _score_chunk(self, x: Tensor, head: Callable[[Tensor], Tensor], start: int) -> tuple[Tensor, Tensor]:
        """Return the targets' log-probabilities (N,), and the argmax (C,), given `x` (C, D) from place `start` on."""
        logits = head(x).float()
        likeliest = logits.argmax(-1)
        log_probs = logits.log_softmax(-1) if logits.requires_grad else torch.log_softmax(logits, -1, out=logits)
        return log_probs[(self.picks - start).clamp(0, len(x) - 1), self.targets], likeliest
