"""The one check of whatever leaves a run: how much of what the model has learnt is still there once it is loaded.

It compares the log-probabilities of held-out tokens. Closeness alone would prove little, since a base that has learnt
nothing is close too. So the export's distance from the trained model is set against the distance that training went.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import KilnError
from ...modeling.inference import TrainedModel
from ...modeling.models.pretrained import HFCausalLM
from ...storage.formats.export import Fidelity
from ..data.task_formats import TASK_FORMATS
from ..data.task_formats.base import Dropped, EncodeStats, StructuredFormat

log = logging.getLogger(__name__)

Logits = Callable[[list[int], list[int] | None], Tensor]
"""A loaded model: from ids, and an encoder's ids or None, to the logits (T, V)."""

ODD_TEXT = "It's a test:  naïve x² = 3.14, مرحبا\n\n    return 你好"
"""A text on which tokenizers that differ are likely to disagree."""
_BUILT_IN_TEXT = (
    "The kiln is loaded in the evening, with the large jars at the back. Why there? Because the flame reaches them "
    "last, and a thick wall that is heated too quickly will crack. By morning the cones have bent, the potter closes "
    "the dampers, and nobody may open the door for three days."
)
_DOCUMENTS = 32  # are looked at
_ROW_TOKENS = 128
_ENOUGH_TARGETS = 160
_MAX_TOKENS = 640  # with the prompts; each costs a pass through the model, three or four times over
_ENOUGH = 0.98
"""The share that a type must keep, to be chosen in place of a wider one."""
_WARN_BELOW = 0.95
_ROUNDING_NATS = {"fp32": 2e-3, "fp16": 0.2, "bf16": 1.0, "q8_0": 2.0}
"""What rounding can explain, at all but the worst twentieth of the tokens. At those it may tip a router's choice."""


class Row(NamedTuple):
    """An example's tokens. Those from `first_target` on are compared."""

    tokens: list[int]
    first_target: int = 1
    source: list[int] | None = None


def _plain_row(model: TrainedModel, text: str) -> Row:
    length = min(model.config.context, _ROW_TOKENS)
    ids = model.encode(text[: model.tokenizer.max_chars(length)])[:length]
    return Row([model.metadata.start_token, *ids], source=ids if model.metadata.task == "translation" else None)


def _held_out_rows(model: TrainedModel, documents: Sequence[str]) -> Iterator[Row]:
    """Yield the documents as the run's task encodes them."""
    task_format = TASK_FORMATS[model.metadata.task]
    if not (model.run and isinstance(task_format, StructuredFormat)):
        yield from (_plain_row(model, text) for text in documents)
        return
    recipe = model.run.recipe()
    settings = task_format.cache_settings("pack", recipe.data.sources[0], recipe)
    encode = task_format.example_encoder(model.tokenizer, settings, EncodeStats())
    for stored in documents:
        with suppress(Dropped):
            row = encode(stored, "train")
            if "source" in row:
                yield Row([model.metadata.start_token, *row["tokens"]], source=row["source"])
            else:
                first_target = row["spans"][0]
                yield Row(row["tokens"][: first_target + _ROW_TOKENS], first_target)


def _within_budget(rows: list[Row]) -> list[Row]:
    """Return the first rows, short ones before long ones, until they have enough targets or too many tokens."""
    chosen: list[Row] = []
    for row in sorted(rows, key=lambda row: len(row.tokens) > _MAX_TOKENS // 2):
        targets = sum(len(own.tokens) - own.first_target for own in chosen)
        if targets < _ENOUGH_TARGETS and sum(len(own.tokens) for own in chosen) < _MAX_TOKENS:
            chosen.append(row)
    return chosen


class FidelityCheck:
    """The trained model's scores of a few examples, with which each of its exports is compared."""

    def __init__(self, model: TrainedModel) -> None:
        self._name = model.metadata.run.name
        self._vocab_size = model.tokenizer.vocab_size
        held_out = model.run.held_out.read() if model.run else None
        documents = [document.text for document in (held_out or [])[:_DOCUMENTS]]
        held_out_rows = _within_budget(list(_held_out_rows(model, documents)))
        self._is_held_out = bool(held_out_rows)
        self._rows = held_out_rows or [_plain_row(model, _BUILT_IN_TEXT)]
        plain_texts = TASK_FORMATS[model.metadata.task].plain_texts
        self.texts = [ODD_TEXT, _BUILT_IN_TEXT, *(text[:2000] for own in documents for text in plain_texts(own))]
        """Texts on which to compare tokenizers."""
        self._trained = self._log_probs(model.logits)
        earlier = model.metadata.fidelity  # of a model that is an export already
        # Without its run, a whole model has nothing to compare with, and only its record says what it has learnt.
        self._is_recorded = earlier is not None and not (model.run or model.metadata.has_adapters)
        is_known = earlier is not None and (self._is_recorded or (earlier.is_held_out and self._is_held_out))
        self._learnt = earlier.learnt if earlier and is_known else self._measure_learning(model)
        self._earlier_deviation = earlier.deviation if earlier else 0.0
        self._too_narrow: dict[str, float] = {}

    @torch.no_grad()
    def _log_probs(self, logits_of: Logits) -> Tensor:
        """Return the log-probabilities (N,) that a model gives to the rows' targets."""
        parts = []
        for tokens, first_target, source in self._rows:
            logits = logits_of(tokens[:-1], source)[first_target - 1 :, : self._vocab_size].float().cpu()
            parts.append(logits.log_softmax(-1).gather(1, torch.tensor(tokens[first_target:])[:, None]).flatten())
        return torch.cat(parts)

    def _measure_learning(self, model: TrainedModel) -> float | None:
        """Return how far the run has moved the log-probabilities from its starting model's, or from an even guess."""
        module = model.parallel.model
        if isinstance(module, HFCausalLM) and module.config.lora:
            with module.inner.disable_adapter():
                start = self._log_probs(model.logits)
        elif model.run and model.run.has_init_model():
            start = self._log_probs(TrainedModel.from_init_model(model.run, "cpu").logits)
        elif isinstance(module, HFCausalLM):
            return None
        else:
            start = torch.tensor(-math.log(self._vocab_size))
        return float((self._trained - start).abs().mean())

    def measure(self, dtype: str, ways: Iterable[Logits]) -> Fidelity:
        """Compare an export, loaded in each of these ways. Raise if it is further off than rounding explains."""
        deviation = 0.0
        for log_probs in map(self._log_probs, ways):
            differences = (log_probs - self._trained).abs()
            require_rounding(differences, dtype, f"the export of {self._name}")
            deviation = max(deviation, float(differences.mean()))
            if dtype != "fp32" and self._learnt and deviation > (1 - _ENOUGH) * self._learnt:
                break  # the type is too narrow, however it is loaded
        return Fidelity(
            dtype=dtype,
            tokens=len(self._trained),
            is_held_out=self._is_held_out,
            learnt=self._learnt,
            is_estimate=self._is_recorded,
            deviation=deviation + self._earlier_deviation,
            too_narrow=dict(self._too_narrow),
        )

    def narrowest(self, dtypes: Sequence[str], attempt: Callable[[str], Fidelity]) -> Fidelity:
        """Export in each type until one keeps what was learnt. The last stays, if need be with a warning."""
        for dtype, wider in zip(dtypes, [*dtypes[1:], None], strict=True):
            try:
                fidelity = attempt(dtype)
                kept = 1.0 if fidelity.kept is None else fidelity.kept
            except KilnError:  # the weights may overflow this type. Any other fault comes again in the last
                if wider is None:
                    raise
                kept = 0.0
            if kept >= _ENOUGH or wider is None:
                break
            log.info("%s would keep %.0f%% of what %s has learnt, so it is in %s", dtype, 100 * kept, self._name, wider)
            self._too_narrow[dtype] = kept
        if kept < _WARN_BELOW and dtype != "fp32":
            log.warning(
                "in %s, the export keeps only %.0f%% of what %s has learnt; a wider --dtype may keep more",
                *(dtype, 100 * kept, self._name),
            )
        self._too_narrow = {}
        return fidelity


def require_rounding(differences: Tensor, dtype: str, what: str) -> None:
    """Raise a KilnError unless rounding to `dtype` explains these differences (N,) of log-probabilities."""
    typical = float(differences.quantile(0.95))
    if not typical <= _ROUNDING_NATS[dtype]:  # NaN fails too
        raise KilnError(f"{what} is {typical:.2g} nats a token from the model, which is more than rounding explains")
