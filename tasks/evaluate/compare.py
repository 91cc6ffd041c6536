"""`lmkiln compare`: what differs between models, and which is better on the same text and questions."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, combinations
from typing import Any

from pydantic import BaseModel, Field

from ...errors import InputError
from ...modeling.data.batch import Array
from ...modeling.inference import TrainedModel
from ...modeling.objectives.benchmark import Answers
from ...recipes.training import EvalConfig
from ...storage.run.documents import Document
from ...storage.run.folder import Run
from ...storage.run.translations import ScoredTranslations
from ...storage.workspace import Workspace
from ..runs import held_out
from ..runs.restore import restore_shards
from . import intervals, text_scores
from .benchmarks import BenchmarkOptions, answer_all, find_benchmarks, overlap_warnings
from .given_text import read_given_text
from .intervals import Difference
from .models import History, differences, history, run_of
from .text_scores import ScoredText

log = logging.getLogger(__name__)

SEED_NOTE = (
    "The intervals cover the choice of documents and questions. They do not cover the seed: "
    "another run of the same recipe may differ by more."
)


class Comparison(BaseModel):
    """Model `a`'s score less `b`'s, with the 95% interval. A single document gives no interval."""

    a: str
    b: str
    metric: str
    difference: float
    low: float | None
    high: float | None
    better: str | None
    """None if the interval holds zero."""
    p_value: float | None = Field(exclude_if=lambda value: value is None)
    """For translations: that of sacrebleu's paired test."""


class Verdict(BaseModel):
    """The sum of all the comparisons of two models, allowing for their number."""

    a: str
    b: str
    better: str | None
    verdict: str


class ComparedText(BaseModel):
    documents: int
    bytes: int
    left_out: int
    """How many further documents some model has learnt, or may have."""


class CompareReport(BaseModel):
    """What `lmkiln compare --json` prints."""

    models: list[str]
    differs: dict[str, list[Any]]
    """For each key of the recipe that differs, each model's value."""
    text: ComparedText | None
    metrics: dict[str, dict[str, float]]
    """By model."""
    comparisons: list[Comparison]
    verdicts: list[Verdict]
    notes: list[str]


@dataclass
class _Entrant:
    """A model, and its results on the text and the questions."""

    name: str
    model: TrainedModel
    history: History
    metrics: dict[str, float] = field(default_factory=dict)
    bits: Array | None = None
    """On each document."""
    document_bytes: Array | None = None
    translations: ScoredTranslations | None = None
    answers: dict[str, Answers] = field(default_factory=dict)

    @property
    def run(self) -> Run | None:
        return next(iter(self.history.runs), None)


def compare(
    names: Sequence[str],
    load: Callable[[str], TrainedModel],
    workspace: Workspace,
    paths: Sequence[str] = (),
    options: BenchmarkOptions | None = None,
    max_tokens: int | None = None,
) -> CompareReport:
    """Compare the models on the files in `paths` or else their runs' held-out text, and on the benchmarks.

    By default the benchmarks are those that all of the runs scored.
    """
    if len(set(names)) < max(2, len(names)):
        raise InputError("give two or more models, each once")
    entrants = []
    for name, model in [(name, load(name)) for name in names]:
        if not paths and (run := run_of(model.metadata.run.uid, workspace)):
            restore_shards(run, workspace)
        entrants.append(_Entrant(name, model, history(model.metadata.run.uid, workspace)))
    task = _common_task({entrant.model.metadata.task for entrant in entrants})
    runs = [entrant.run for entrant in entrants if entrant.run]
    options = options or BenchmarkOptions()
    if not options.benchmark and runs:
        options = replace(options, benchmark=_shared_benchmarks(runs))
    benchmarks = find_benchmarks(options, runs, workspace)

    notes: list[str] = []
    text = _compare_on_text(entrants, task, paths, max_tokens or EvalConfig().max_tokens, notes)
    if not (text or benchmarks):
        raise InputError(f"{notes[-1]} Give --data with other text, or --benchmark")
    for entrant in entrants:
        entrant.answers = answer_all(entrant.model, benchmarks, options.limit)
        for name, answers in entrant.answers.items():
            entrant.metrics |= answers.metrics(name)
        notes += _benchmark_notes(entrant)

    pairs = [_Pair(a.name, b.name, dict(_differences(a, b))) for a, b in combinations(entrants, 2)]
    return CompareReport(
        models=list(names),
        differs=differences([(entrant.model.metadata, entrant.run) for entrant in entrants]),
        text=text,
        metrics={entrant.name: entrant.metrics for entrant in entrants},
        comparisons=[pair.comparison(metric) for pair in pairs for metric in pair.differences],
        verdicts=[pair.verdict() for pair in pairs],
        notes=[*notes, SEED_NOTE],
    )


def _common_task(tasks: set[str]) -> str:
    """Return the task under which models of all these tasks can be scored."""
    if len(tasks) == 1:
        return tasks.pop()
    if "translation" in tasks:
        raise InputError("a translation model can be compared only with others")
    return "lm" if "lm" in tasks else "sft"


def _shared_benchmarks(runs: list[Run]) -> list[str]:
    """Return the names under which all of the runs score the same questions."""
    first, *others = ({(name, packed.identity) for name, packed in run.benchmarks().items()} for run in runs)
    return sorted(name for name, _ in first.intersection(*others))


def _compare_on_text(
    entrants: list[_Entrant], task: str, paths: Sequence[str], max_tokens: int, notes: list[str]
) -> ComparedText | None:
    """Score all the models on text that none of them has learnt. If there is none, the last of the notes says why."""
    if paths:
        task, sources = read_given_text(paths, task, max_tokens)
        groups = [source.documents for source in sources.values()]
    else:
        runs = [entrant.run for entrant in entrants if entrant.run and entrant.model.metadata.task == task]
        groups = [[document for run in runs for document in held_out.held_out_by(run, max_tokens)]]
    candidates = held_out.distinct(chain(*groups))
    if not candidates:
        notes.append("No run here holds out text that all of these models can score.")
        return None

    unlearnt = candidates
    for entrant in entrants:
        for run in entrant.history.runs:
            unlearnt = held_out.unlearnt(unlearnt, run.dataset(), run.store)
        if not entrant.history.is_whole:
            notes.append(f"lmkiln cannot know all that {entrant.name} was trained on, which may include this text.")
        entrant.model = entrant.model.for_task(task)
    if left_out := len(candidates) - len(unlearnt):
        share = f"{left_out:,} of {len(candidates):,} documents"
        notes.append(f"{share} are left out, since a run trained on them, or on their file.")
    if not unlearnt:
        return None

    usable = {document.hash for document in unlearnt}
    groups = [[document for document in group if document.hash in usable] for group in groups]
    documents = held_out.fair_sample(groups, max_tokens)
    if task == "translation":
        size = _translate(entrants, documents, are_given=bool(paths))
        return ComparedText(documents=len(documents), bytes=size, left_out=left_out)
    size = _score(entrants, ScoredText.of(documents, task), notes)
    return ComparedText(documents=int(held_out.numbered(documents).max()) + 1, bytes=size, left_out=left_out)


def _score(entrants: list[_Entrant], text: ScoredText, notes: list[str]) -> int:
    """Give each entrant its scores of the text, and return the bytes that all of them scored."""
    all_scores = []
    for entrant in entrants:
        log.info("%s: the held-out text", entrant.name)
        all_scores.append(text_scores.score(entrant.model, text))
    aligned = text.align(all_scores)
    notes += [*text.notes, *aligned.notes]
    for entrant, scores, bits in zip(entrants, all_scores, aligned.bits, strict=True):
        entrant.bits = bits
        entrant.document_bytes = aligned.bytes
        entrant.metrics["val/bits_per_byte"] = scores.metrics("val", aligned.is_scored)["val/bits_per_byte"]
        notes += text_scores.unknown_token_notes(entrant.name, scores)
    return int(aligned.bytes.sum())


def _translate(entrants: list[_Entrant], pairs: list[Document], *, are_given: bool) -> int:
    """Give each entrant its translations, and return the references' bytes. Given pairs ignore `data.reverse`."""
    directions = {entrant.run.recipe().data.reverse for entrant in entrants if entrant.run and not are_given}
    if len(directions) > 1:
        raise InputError("these runs differ in data.reverse. If they translate the same way, give pairs with --data")
    for entrant in entrants:
        log.info("%s: translating %s sentences", entrant.name, f"{len(pairs):,}")
        entrant.translations = translated = text_scores.translate(entrant.model, pairs, reverse=any(directions))
        entrant.metrics |= translated.metrics("val")
    return len("".join(translated.references).encode())


def _benchmark_notes(entrant: _Entrant) -> Iterator[str]:
    cut = [f"{answers.is_cut.sum():,} of {name}" for name, answers in entrant.answers.items() if answers.is_cut.any()]
    if cut:
        yield f"Questions that are cut to fit the context of {entrant.name}: {', '.join(cut)}."
    for run in entrant.history.runs:
        yield from (f"{run.name}, {warning}." for warning in overlap_warnings(entrant.answers, run))


def _differences(a: _Entrant, b: _Entrant) -> Iterator[tuple[str, Difference]]:
    """Yield each metric that can tell the two apart, with a's score less b's."""
    if a.bits is not None and b.bits is not None and a.document_bytes is not None:
        yield "val/bits_per_byte", intervals.paired(a.bits, b.bits, a.document_bytes)
    if a.translations and b.translations:
        for name, difference in intervals.paired_translations(a.translations, b.translations).items():
            yield f"val/{name}", difference
    for name, first in a.answers.items():
        second = b.answers[name]
        yield f"bench/{name}/accuracy", intervals.paired_accuracies(first.is_right, second.is_right)
        if any(len({len(choice) for _, choice in question.options}) > 1 for question in first.questions):
            yield f"bench/{name}/accuracy_norm", intervals.paired_accuracies(first.is_right_norm, second.is_right_norm)
        # The score of a sentence without a context depends on the start token, which a model may never have seen.
        if any(context for question in first.questions for context, _ in question.options):
            yield f"bench/{name}/bits_per_byte", intervals.paired(first.bits, second.bits, first.bytes)


@dataclass(frozen=True)
class _Pair:
    """Two models' names, and for each metric a's score less b's."""

    a: str
    b: str
    differences: dict[str, Difference]

    def _winner(self, metric: str, comparisons: int = 1) -> str | None:
        higher, lower = (self.b, self.a) if metric.endswith("bits_per_byte") else (self.a, self.b)
        return {1: higher, -1: lower}.get(self.differences[metric].sign(comparisons))

    def comparison(self, metric: str) -> Comparison:
        difference = self.differences[metric]
        low, high = difference.interval()
        return Comparison(
            a=self.a,
            b=self.b,
            metric=metric,
            difference=difference.value,
            low=low,
            high=high,
            better=self._winner(metric),
            p_value=difference.p_value,
        )

    def verdict(self) -> Verdict:
        """Of many intervals, some miss zero by chance. So each is widened until all hold at once (Bonferroni)."""
        a, b, count = self.a, self.b, len(self.differences)
        wins = Counter(winner for metric in self.differences if (winner := self._winner(metric, count)))
        standing_out = sum(bool(self._winner(metric)) for metric in self.differences)
        better = next(iter(wins)) if len(wins) == 1 else None
        if better:
            verdict = f"{better} is better than {b if better == a else a}"
            if count > 1:
                verdict += f", by {wins[better]} of {count} measures, and worse by none"
            if standing_out > wins[better]:
                verdict += "; among so many, the others that stand out may be chance"
        elif wins:
            verdict = f"mixed: {a} is better by {wins[a]} of {count} measures, and {b} by {wins[b]}"
        else:
            verdict = f"cannot tell {a} and {b} apart"
            if standing_out:
                verdict += f": among {count} measures, what stands out may be chance"
        return Verdict(a=a, b=b, better=better, verdict=verdict)
