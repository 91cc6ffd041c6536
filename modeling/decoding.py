"""Generating text, a token at a time, with a key-value cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..recipes.training import Sampling
from ..storage.tokenizer import TextCodec
from .parallel import Replica


def candidates(logits: Tensor, seen: list[int], sampling: Sampling) -> Tensor:
    """The scores to draw from, with -inf for each token that is ruled out."""
    logits = logits.clone()
    repeated = logits[seen]
    penalty = sampling.repetition_penalty
    logits[seen] = torch.where(repeated > 0, repeated / penalty, repeated * penalty)
    if sampling.temperature == 0:
        return logits.masked_fill(torch.arange(len(logits)) != logits.argmax(), -torch.inf)
    logits = (logits - logits.max()) / sampling.temperature
    if 0 < sampling.top_k < len(logits):
        logits[logits < logits.topk(sampling.top_k).values[-1]] = -torch.inf
    if sampling.top_p < 1:
        ranked, order = logits.softmax(-1).sort(descending=True)
        logits[order[1:][ranked.cumsum(-1)[:-1] >= sampling.top_p]] = -torch.inf
    return logits


def continue_ids(
    replica: Replica, prompt: list[int], sampling: Sampling, codec: TextCodec, go_on: Callable[[], bool]
) -> list[int]:
    """The new tokens, without the end token. It draws from its own generator, so training's is left alone."""
    context = replica.model.spec.context
    generator = torch.Generator().manual_seed(sampling.seed)
    ids, fresh, caches = list(prompt), prompt[-context:], replica.model.new_caches()
    while len(ids) - len(prompt) < sampling.max_new_tokens and go_on():
        if caches[0].length + len(fresh) > context:  # the model never saw later positions: slide the window on
            fresh, caches = ids[-max(1, context * 3 // 4) :], replica.model.new_caches()
        logits = replica(torch.tensor([fresh], device=replica.world.device), caches=caches)[0, -1, : codec.size]
        chances = candidates(logits.cpu(), ids, sampling).softmax(-1)
        token = int(torch.multinomial(chances, 1, generator=generator))
        if token == codec.eos:
            break
        ids.append(token)
        fresh = [token]
    return ids[len(prompt) :]


def continue_text(
    replica: Replica, codec: TextCodec, prompt: str, sampling: Sampling, start: int, go_on: Callable[[], bool]
) -> str:
    """What follows the prompt. `start` is the token that precedes a document in training."""
    ids = codec.encode(prompt)
    if not ids or (start == codec.bos and start != codec.eos):
        ids = [start, *ids]
    new = continue_ids(replica, ids, sampling, codec, go_on)
    # Some decoders drop a text's first space, so the new tokens are decoded in their place.
    return codec.decode(ids + new)[len(codec.decode(ids)) :]
