"""Sampling from a causal model, one token at a time, with a KV cache where the model has one."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...recipes.training import SamplingConfig
from ...storage.formats.interface import Interface
from ..common import shared_length
from ..distributed.parallel_model import ParallelModel


def process_logits(logits: Tensor, previous_ids: list[int], sampling: SamplingConfig) -> Tensor:
    """Apply the repetition penalty, temperature, top-k and top-p to `logits` (V,). Excluded tokens get -inf."""
    logits = logits.clone()
    repeated = logits[previous_ids]
    penalty = sampling.repetition_penalty
    logits[previous_ids] = torch.where(repeated > 0, repeated / penalty, repeated * penalty)
    if sampling.temperature == 0:
        return logits.masked_fill(torch.arange(len(logits)) != logits.argmax(), -torch.inf)
    logits = (logits - logits.max()) / sampling.temperature
    if 0 < sampling.top_k < len(logits):
        logits[logits < logits.topk(sampling.top_k).values[-1]] = -torch.inf
    if sampling.top_p < 1:
        sorted_probs, order = logits.softmax(-1).sort(descending=True)
        logits[order[1:][sorted_probs.cumsum(-1)[:-1] >= sampling.top_p]] = -torch.inf
    return logits


class Decoder:
    """A model with its KV cache. It feeds only the tokens in which a text differs from the previous one."""

    def __init__(self, model: ParallelModel, interface: Interface, vocab_size: int) -> None:
        """Ids from `vocab_size` on, which only pad the embedding, are never chosen."""
        self._model = model
        self._interface = interface
        self._vocab_size = vocab_size
        self._caches: Any = model.model.new_caches()
        self._cached: list[int] = []

    def _next_logits(self, ids: list[int]) -> Tensor:
        """Return the logits (V,) of the token after `ids`, which must fit the context."""
        module = self._model.model
        kept = len(self._cached) if ids[:-1] == self._cached else shared_length(self._cached, ids[:-1])
        stale = len(self._cached) - kept
        rotates_anew = (len(ids) > module.short_context) != (len(self._cached) > module.short_context)
        if rotates_anew or (stale and not (kept and module.drop_cached(self._caches, stale))):
            self._caches = module.new_caches()
            kept = 0
        tokens = torch.tensor([ids[kept:]], device=self._model.dist.device)
        logits: Tensor = self._model(tokens, caches=self._caches) if self._caches else self._model(tokens)
        self._cached = list(ids) if self._caches else []
        return logits[0, -1]

    def sample(self, prompt: list[int], sampling: SamplingConfig, should_continue: Callable[[], bool]) -> Iterator[int]:
        """Yield the tokens that follow the prompt, without the stop token.

        It samples from a generator of its own, so that generating during training does not change the training.
        """
        context = self._interface.context
        generator = torch.Generator().manual_seed(sampling.seed)
        ids = list(prompt)
        start = max(0, len(ids) - context)
        while len(ids) - len(prompt) < sampling.max_new_tokens and should_continue():
            if len(ids) - start > context:  # slide the window; by a quarter, since each slide loses the cache
                start = len(ids) - (max(1, context * 3 // 4) if self._caches else context)
            logits = self._next_logits(ids[start:])[: self._vocab_size].cpu()
            probs = process_logits(logits, ids, sampling).softmax(-1)
            token = self._model.dist.from_rank_0(int(torch.multinomial(probs, 1, generator=generator)))
            if token in self._interface.stop_ids:
                return
            ids.append(token)
            yield token
