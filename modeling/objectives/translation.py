"""Translation (`task: translation`): an encoder-decoder on sentence pairs, scored by BLEU and chrF."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ...errors import InputError
from ...recipes.schema import Recipe
from ...recipes.training import SamplingConfig
from ...storage.formats.dataset import MixturePhase
from ...storage.formats.interface import Interface
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.run.translations import ScoredTranslations
from ...storage.store import Store
from ..common import SOURCE_PAD, UNSPACED_SCRIPTS
from ..data.batch import pad_rows
from ..data.translation import TranslationDataset, batch_boundaries, collate
from ..distributed.parallel_model import ParallelModel
from ..generate.beam_search import beam_search
from ..models.base import TrainableModel
from .base import Objective, Response, ShouldContinue
from .scorer import EvalSet, Scorer

SEARCH_BATCH_SIZE = 64
_EVAL_BATCH_TOKENS = 4096
_MAX_MEAN_WORD_CHARS = 20  # beyond it, something other than spaces divides the words, as in Ethiopic


def _bleu_tokenizer(references: list[str]) -> str:
    """Choose sacrebleu's tokenizer by the script. Its default would take a sentence without spaces for one word."""
    import regex  # it comes with sacrebleu

    text = "".join(references)
    han = len(regex.findall(r"\p{Han}", text))
    unspaced = len(regex.findall(f"[{UNSPACED_SCRIPTS}]", text))
    if unspaced > 0.3 * len(text):
        return "zh" if unspaced < 1.1 * han else "char"
    words = sum(len(reference.split()) for reference in references)
    return "char" if len(text) > _MAX_MEAN_WORD_CHARS * words else "13a"


def scorers_for(references: list[str]) -> dict[str, Any]:
    """Return sacrebleu's metrics, under `bleu` and `chrf`."""
    from sacrebleu import BLEU, CHRF

    return {"bleu": BLEU(tokenize=_bleu_tokenizer(references), force=True), "chrf": CHRF()}


def bleu_chrf(translations: list[str], references: list[str]) -> ScoredTranslations:
    scorers = scorers_for(references)
    scores = {name: scorer.corpus_score(translations, [references]).score for name, scorer in scorers.items()}
    signatures = {name: str(scorer.get_signature()) for name, scorer in scorers.items()}
    return ScoredTranslations(translations=translations, references=references, scores=scores, signatures=signatures)


class TranslationObjective(Objective):
    """The targets are the translation's tokens, and a response is the result of a beam search."""

    reports_accuracy = True

    @classmethod
    def find_start_token(cls, recipe: Recipe, tokenizer: TextTokenizer) -> int:
        """Return the decoder's first input."""
        return tokenizer.eos if tokenizer.bos is None else tokenizer.bos

    @property
    def interface(self) -> Interface:
        eos = self.tokenizer.eos
        search = {"num_beams": self.beam, "max_length": self.config.context + 1}
        token_ids = {"decoder_start_token_id": self.start_token, "forced_eos_token_id": eos}
        return Interface(self.config.context, suffix_ids=[eos], stop_ids=[eos], generation=token_ids | search)

    def configure(self, model: TrainableModel, recipe: Recipe) -> None:
        model.label_smoothing = recipe.train.label_smoothing

    def dataset(self, mixture: list[MixturePhase], store: Store, recipe: Recipe) -> TranslationDataset:
        return TranslationDataset(mixture, store, recipe.seed, recipe.train.batch_tokens, self.start_token)

    def make_eval_set(self, rows: pa.Table, max_tokens: int) -> EvalSet:
        """The loss counts only as much of a long pair as the model has positions for. BLEU sees all of it."""
        pairs = rows.to_pylist()
        max_length = self.config.context + 1
        lengths = np.array([min(max_length, max(len(pair["source"]), len(pair["tokens"]))) for pair in pairs])
        order = lengths.argsort(kind="stable")
        by_length = [pairs[index] for index in order]
        ranges = pairwise(batch_boundaries(lengths, _EVAL_BATCH_TOKENS))
        batches = [collate(by_length[start:stop], self.start_token, max_length) for start, stop in ranges]
        target_rows = order.repeat(np.concatenate([batch.lengths for batch in batches]))
        return EvalSet(rows, batches, target_rows, sum(pair["bytes"] for pair in pairs))

    @torch.no_grad()
    def translate(
        self, scorer: Scorer, sources: list[list[int]], beam: int, batch_size: int = SEARCH_BATCH_SIZE
    ) -> list[str]:
        """Return one line for each source. A source longer than the context is translated chunk by chunk.

        Under DDP the ranks share the work. Under FSDP every forward pass needs them all, so each does everything.
        """
        context = self.config.context
        tokenizer = self.tokenizer
        model = scorer.model
        dist = model.dist
        chunks = {  # by line and offset
            (line, offset): [*ids[offset : offset + context], tokenizer.eos]
            for line, ids in enumerate(sources)
            for offset in range(0, len(ids), context)
        }
        by_length = sorted(chunks, key=lambda key: len(chunks[key]))
        rank, workers = (dist.rank, dist.world_size) if model.shard_count == 1 else (0, 1)
        results: dict[tuple[int, int], list[int]] = {}
        for first in range(0, len(by_length), batch_size * workers):
            scorer.check_stop()
            if keys := by_length[first + rank * batch_size :][:batch_size]:
                source = torch.from_numpy(pad_rows([chunks[key] for key in keys], SOURCE_PAD)).to(dist.device)
                best = beam_search(model, source, beam, self.start_token, tokenizer.eos, tokenizer.vocab_size)
                results |= zip(keys, best, strict=True)
        results = {key: ids for rank_results in dist.all_gather_object(results) for key, ids in rank_results.items()}
        lines: list[list[str]] = [[] for _ in sources]
        for line, offset in chunks:
            lines[line] += tokenizer.backend.decode(results[line, offset]).splitlines()
        return [" ".join(parts).strip() for parts in lines]

    def translate_and_score(self, scorer: Scorer, sets: dict[str, EvalSet]) -> ScoredTranslations:
        """Translate the sentences of all sets, and score them as one corpus."""
        pairs = [pair for eval_set in sets.values() for pair in eval_set.examples.to_pylist()]
        sources = [pair["source"][:-1] for pair in pairs]  # without the end token
        return bleu_chrf(self.translate(scorer, sources, self.beam), [pair["reference"] for pair in pairs])

    def evaluate(self, scorer: Scorer, sets: dict[str, EvalSet]) -> dict[str, float]:
        """Add `val/bleu` and `val/chrf` to the metrics of the loss."""
        if not sets:
            return {}
        return self.evaluate_loss(scorer, sets) | self.translate_and_score(scorer, sets).metrics("val")

    def checkpoint_score(self, metrics: dict[str, float]) -> float | None:
        """Return the negated BLEU. While that is still zero, the loss breaks the tie."""
        return 1e-6 * metrics["val/loss"] - metrics["val/bleu"] if metrics else None

    def respond(
        self, model: ParallelModel, prompt: Any, sampling: SamplingConfig, should_continue: ShouldContinue
    ) -> Response:
        if not isinstance(prompt, str):
            raise InputError("this model translates; give it a text")
        source = self.tokenizer.encode(prompt.strip())
        return Response(self.translate(Scorer(model, 1, should_continue), [source], self.beam, batch_size=1)[0])
