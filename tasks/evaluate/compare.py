"""`lmkiln compare`: what differs between models, and which is better on the same text and questions."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, compress
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from ...errors import InputError
from ...modeling.inference import TrainedModel
from ...modeling.objectives.benchmark import Answers
from ...modeling.objectives.translation import bleu_chrf
from ...recipes.tasks import TASKS
from ...recipes.training import EvalConfig
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..data.task_formats.registry import TASK_FORMATS
from ..runs.restore import restore_shards
from . import held_out, intervals
from .benchmarks import BenchmarkOptions, answer_all, find_benchmarks, overlap_warnings
from .differences import differences
from .held_out import Document, History
from .intervals import Difference
from .models import plain_text_task, run_of
from .paired_bleu import paired_test
from .text_scores import DocumentBits, PairedText, document_bits

log = logging.getLogger(__name__)

SEED_NOTE = (
    "The intervals cover the choice of documents and questions. They do not cover the seed: "
    "another run of the same recipe may differ by more."
)


class Comparison(TypedDict):
    """Model `a`'s score less `b`'s, with the 95% interval. There is none from a single document."""

    a: str
    b: str
    metric: str
    difference: float
    low: float | None
    high: float | None
    better: str | None
    """None if the interval holds zero."""
    p_value: NotRequired[float]
    """For a translation: that of sacrebleu's paired test."""


class Verdict(TypedDict):
    """What all the comparisons of two models come to, allowing for their number."""

    a: str
    b: str
    better: str | None
    verdict: str


class ComparedText(TypedDict):
    """The text that was scored."""

    documents: int
    bytes: int
    left_out: int
    """Further documents, which some model has or may have learnt."""


class CompareReport(TypedDict):
    """What `lmkiln compare --json` prints."""

    models: list[str]
    differs: dict[str, list[Any]]
    """By key: each model's value."""
    text: ComparedText | None
    metrics: dict[str, dict[str, float]]
    """By model."""
    comparisons: list[Comparison]
    verdicts: list[Verdict]
    notes: list[str]


class _Tested(NamedTuple):
    """One metric of two models."""

    metric: str
    difference: Difference
    p_value: float | None = None

    def winner(self, one: str, other: str, comparisons: int = 1) -> str | None:
        sign = self.difference.sign(comparisons) * (-1 if self.metric.endswith("bits_per_byte") else 1)
        passes = self.p_value is None or self.p_value * comparisons < 1 - intervals.LEVEL
        return {1: one, -1: other}.get(sign) if passes else None


@dataclass
class _Entrant:
    """A model, and what it has made of the text and the questions."""

    name: str
    model: TrainedModel
    history: History
    metrics: dict[str, float] = field(default_factory=dict)
    bits: DocumentBits | None = None
    """By document, with the chunks of each summed."""
    translations: list[str] = field(default_factory=list)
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

    Those are by default the ones that all of them scored as runs.
    """
    if len(set(names)) < max(2, len(names)):
        raise InputError("give two or more models, each once")
    options = options or BenchmarkOptions()
    models = {name: load(name) for name in names}
    for model in models.values() if not paths else ():
        if run := run_of(model.metadata.run.uid, workspace):
            restore_shards(run, workspace)
    entrants = [
        _Entrant(name, trained, held_out.history(trained.metadata.run.uid, workspace))
        for name, trained in models.items()
    ]
    if len({TASKS[entrant.model.metadata.task].reads_pairs for entrant in entrants}) > 1:
        raise InputError("a translation model can be compared only with others")
    runs = [entrant.run for entrant in entrants if entrant.run]
    if not options.benchmark and runs:
        options = replace(options, benchmark=_shared_benchmarks(runs))
    benchmarks = find_benchmarks(options, runs, workspace)

    notes: list[str] = []
    references: list[str] = []
    documents, left_out = _common_text(entrants, paths, max_tokens or EvalConfig().max_tokens, notes)
    if not (documents or benchmarks):
        raise InputError(f"{notes[-1]} Give --data with other text, or --benchmark")
    text: ComparedText | None = None
    if documents and TASKS[entrants[0].model.metadata.task].reads_pairs:
        references = _translate(entrants, documents, reverses=not paths)
        text = {"documents": len(documents), "bytes": len("".join(references).encode()), "left_out": left_out}
    elif documents:
        count = int(held_out.numbered(documents).max()) + 1
        text = {"documents": count, "bytes": _score_text(entrants, documents, notes), "left_out": left_out}
    for entrant in entrants:
        entrant.answers = answer_all(entrant.model, benchmarks, options.limit)
        for name, answers in entrant.answers.items():
            entrant.metrics |= answers.metrics(name)
        notes += _benchmark_notes(entrant)

    comparisons: list[Comparison] = []
    verdicts = []
    for one, other in combinations(entrants, 2):
        tested = list(_test(one, other, references))
        comparisons += (_comparison(one.name, other.name, measure) for measure in tested)
        verdicts.append(_verdict(one.name, other.name, tested))
    return {
        "models": list(names),
        "differs": differences([(entrant.model.metadata, entrant.run) for entrant in entrants]),
        "text": text,
        "metrics": {entrant.name: entrant.metrics for entrant in entrants},
        "comparisons": comparisons,
        "verdicts": verdicts,
        "notes": [*notes, SEED_NOTE],
    }


def _shared_benchmarks(runs: list[Run]) -> list[str]:
    """Return the names under which all of the runs score the same questions."""
    first, *others = ({(name, packed.identity) for name, packed in run.benchmarks().items()} for run in runs)
    return sorted(name for name, _ in first.intersection(*others))


def _common_text(
    entrants: list[_Entrant], paths: Sequence[str], max_tokens: int, notes: list[str]
) -> tuple[list[Document], int]:
    """Return the documents to score and how many were left out, and put all the models under one task."""
    tasks = {entrant.model.metadata.task for entrant in entrants}
    if len(tasks) > 1 and all(TASKS[name].is_chat for name in tasks):  # the task of plain conversations suits them all
        tasks = {name for name in tasks if not TASKS[name].needs_reference}
    task = tasks.pop() if len(tasks) == 1 else plain_text_task()
    if paths:
        task, documents = held_out.from_files(paths, task, max_tokens)
    else:
        own_runs = [entrant.run for entrant in entrants if entrant.run and entrant.model.metadata.task == task]
        documents = [document for run in own_runs for document in held_out.held_out_by(run, max_tokens)]
    documents = list({document.hash: document for document in documents}.values())
    if not documents:
        notes.append("No run here holds out text that all of these models can score.")
        return [], 0

    is_unlearnt = np.ones(len(documents), bool)
    for entrant in entrants:
        for run in entrant.history.runs:
            is_unlearnt &= held_out.is_unlearnt(documents, run.dataset(), run.store)
        if not entrant.history.is_whole:
            notes.append(f"lmkiln cannot know all that {entrant.name} was trained on, which may include this text.")
        entrant.model = entrant.model.for_task(task)
    left_out = int((~is_unlearnt).sum())
    if left_out:
        notes.append(
            f"{left_out:,} of {len(documents):,} documents are left out, since a run trained on them, or on their file."
        )
    return held_out.fair_sample(list(compress(documents, is_unlearnt)), max_tokens), left_out


def _score_text(entrants: list[_Entrant], documents: list[Document], notes: list[str]) -> int:
    """Give each entrant its `bits`, and return the bytes that they are of."""
    text = PairedText.of(documents, is_plain_text=entrants[0].model.objective.continues_prompt)
    scored = []
    for entrant in entrants:
        log.info("%s: the held-out text", entrant.name)
        scored.append(document_bits(entrant.model, text.documents, are_whole=text.are_whole))
    aligned, left_out = text.align(scored)
    notes += [*text.notes, *left_out]
    for entrant, scores in zip(entrants, aligned, strict=True):
        entrant.bits = scores
        entrant.metrics["val/bits_per_byte"] = float(scores.bits.sum() / scores.bytes.sum())
        if scores.unknown_tokens:
            notes.append(
                f"{entrant.name} has no token for {scores.unknown_tokens:,} characters of the text, which flatters it."
            )
    return int(aligned[0].bytes.sum())


def _translate(entrants: list[_Entrant], documents: list[Document], *, reverses: bool) -> list[str]:
    """Give each entrant its `translations`, and return the references. With `reverses`, `data.reverse` counts."""
    directions = {entrant.run.recipe().data.reverse for entrant in entrants if entrant.run and reverses}
    if len(directions) > 1:
        raise InputError("these runs differ in data.reverse. If they translate the same way, give pairs with --data")
    task_format = TASK_FORMATS[entrants[0].model.metadata.task]
    pairs = [task_format.plain_texts(document.text)[:: -1 if any(directions) else 1] for document in documents]
    references = [target for _, target in pairs]
    for entrant in entrants:
        log.info("%s: translating %s sentences", entrant.name, f"{len(pairs):,}")
        entrant.translations = entrant.model.translate([source for source, _ in pairs])
        entrant.metrics |= bleu_chrf(entrant.translations, references).metrics("val")
    return references


def _benchmark_notes(entrant: _Entrant) -> Iterator[str]:
    if cut := [
        f"{answers.is_cut.sum():,} of {name}" for name, answers in entrant.answers.items() if answers.is_cut.any()
    ]:
        yield f"Questions that are cut to fit the context of {entrant.name}: {', '.join(cut)}."
    for run in entrant.history.runs:
        yield from (f"{run.name}, {text}." for text in overlap_warnings(entrant.answers, run, Workspace(run.store)))


def _test(one: _Entrant, other: _Entrant, references: list[str]) -> Iterator[_Tested]:
    if one.bits and other.bits:
        yield _Tested("val/bits_per_byte", intervals.of_ratios(one.bits.bits, other.bits.bits, one.bits.bytes))
    if references:
        for name, (difference, p_value) in paired_test(one.translations, other.translations, references).items():
            yield _Tested(f"val/{name}", difference, p_value)
    for name, first in one.answers.items():
        second = other.answers[name]
        yield _Tested(f"bench/{name}/accuracy", intervals.of_accuracies(first.is_right, second.is_right))
        if any(len({len(choice) for _, choice in question.options}) > 1 for question in first.questions):
            normalised = intervals.of_accuracies(first.is_right_norm, second.is_right_norm)
            yield _Tested(f"bench/{name}/accuracy_norm", normalised)
        # A sentence without a context costs what a model makes of the start token, which it may never have seen.
        if any(context for question in first.questions for context, _ in question.options):
            yield _Tested(f"bench/{name}/bits_per_byte", intervals.of_ratios(first.bits, second.bits, first.bytes))


def _comparison(one: str, other: str, tested: _Tested) -> Comparison:
    low, high = tested.difference.interval()
    comparison = Comparison(
        a=one,
        b=other,
        metric=tested.metric,
        difference=tested.difference.value,
        low=low,
        high=high,
        better=tested.winner(one, other),
    )
    if tested.p_value is not None:
        comparison["p_value"] = tested.p_value
    return comparison


def _verdict(one: str, other: str, tested: list[_Tested]) -> Verdict:
    """Of many intervals, some miss zero by chance. So each is widened until all hold at once (Bonferroni)."""
    winners = [measure.winner(one, other, len(tested)) for measure in tested]
    wins = {name: winners.count(name) for name in (one, other) if name in winners}
    if len(wins) == 1:
        ((better, count),) = wins.items()
        share = f", by {count} of {len(tested)} measures, and worse by none" if len(tested) > 1 else ""
        verdict = f"{better} is better than {other if better == one else one}{share}"
        if sum(bool(measure.winner(one, other)) for measure in tested) > count:
            verdict += "; among so many, the others that stand out may be chance"
        return {"a": one, "b": other, "better": better, "verdict": verdict}
    verdict = f"cannot tell {one} and {other} apart"
    if wins:
        verdict = f"mixed: {one} is better by {wins[one]} of {len(tested)} measures, and {other} by {wins[other]}"
    elif any(measure.winner(one, other) for measure in tested):
        verdict += f": among {len(tested)} measures, what stands out may be chance"
    return {"a": one, "b": other, "better": None, "verdict": verdict}
