"""Batched beam search for the encoder-decoder. In the shapes, N is the number of unfinished sentences, K the beams."""

import torch
from torch import Tensor

from ..common import SOURCE_PAD
from ..distributed.parallel_model import ParallelModel
from ..models.seq2seq import Seq2SeqKVCache


def beam_search(
    model: ParallelModel, source: Tensor, beams: int, start_token: int, eos: int, vocab_size: int
) -> list[list[int]]:
    """Return the best translation of each row of `source` (B, S), without its end token. One beam is greedy.

    Hypotheses are ranked by log-probability over length, and end at twice the source's length plus ten.
    A sentence leaves the batch when no live hypothesis scores above its K best finished ones.
    """
    device = source.device
    cache = Seq2SeqKVCache()
    best: list[list[int]] = [[] for _ in source]
    sentence_ids = torch.arange(len(source), device=device)  # (N,), indexes into `best`
    max_lengths = (2 * (source != SOURCE_PAD).sum(1) + 10).clamp(max=model.model.config.context + 1)  # (N,)
    finished_scores = torch.full((len(source), beams), -torch.inf, device=device)  # (N, K), best first
    scores = torch.zeros(len(source), 1, device=device)  # (N, K) summed log-probabilities; at first K is 1
    hypotheses = source.new_full((len(source), 1, 1), start_token)  # (N, K, length)
    while len(sentence_ids):
        length = hypotheses.shape[2]
        logits = model(hypotheses[..., -1].reshape(-1, 1), source=None if cache.length else source, cache=cache)
        log_probs = logits[:, 0, :vocab_size].log_softmax(-1).unflatten(0, scores.shape)  # (N, K, V)
        must_end = max_lengths <= length
        if must_end.any():
            not_eos = torch.arange(vocab_size, device=device) != eos
            log_probs[must_end] = log_probs[must_end].masked_fill(not_eos, -torch.inf)

        # 2K candidates, so that K go on: at most one for each hypothesis is the end token.
        top_scores, top_indexes = (log_probs + scores[..., None]).flatten(1).topk(min(2 * beams, log_probs[0].numel()))
        parents = top_indexes // vocab_size
        tokens = top_indexes % vocab_size

        # The first K candidates that end here join the finished ones.
        ending_scores = (top_scores / length).masked_fill(tokens != eos, -torch.inf)[:, :beams]
        best_ending_score, best_ending = ending_scores.max(1)
        for row in (best_ending_score > finished_scores[:, 0]).nonzero()[:, 0].tolist():
            best[int(sentence_ids[row])] = hypotheses[row, parents[row, best_ending[row]], 1:].tolist()
        finished_scores = torch.cat((finished_scores, ending_scores), dim=1).topk(beams).values

        # The best K that do not end go on, in the sentences that can still improve.
        scores, live_indexes = top_scores.masked_fill(tokens == eos, -torch.inf).topk(min(beams, top_scores.shape[1]))
        unfinished = ((scores[:, 0] / length > finished_scores[:, -1]) & ~must_end).nonzero()[:, 0]
        survivors = (parents.gather(1, live_indexes)[unfinished] + unfinished[:, None] * hypotheses.shape[1]).flatten()
        cache.reorder(unfinished, survivors)
        hypotheses = hypotheses.flatten(0, 1)[survivors].view(len(unfinished), scores.shape[1], length)
        hypotheses = torch.cat((hypotheses, tokens.gather(1, live_indexes)[unfinished, :, None]), dim=2)
        sentence_ids = sentence_ids[unfinished]
        max_lengths = max_lengths[unfinished]
        finished_scores = finished_scores[unfinished]
        scores = scores[unfinished]
    return best
