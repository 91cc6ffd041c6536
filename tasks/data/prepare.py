"""The data stage from end to end: clean, dedup, tokenizer and pack, and the Dataset that their outputs add up to."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple, TypedDict

from ...errors import InputError
from ...recipes.fields import JsonDict
from ...recipes.schema import Recipe
from ...recipes.source import SourceConfig
from ...storage.cache import CLEAN_STAGES, Cache, Counts, Job, Output
from ...storage.formats.benchmark import PackedBenchmark
from ...storage.formats.dataset import CleanUnit, Dataset, DroppedExample, PreparedSource, Split
from ...storage.workspace import Workspace
from . import clean_output, pack, report, tokenizer
from .benchmarks.stage import BenchmarkStage
from .clean_output import CleanOutput
from .dedup import minhash
from .dedup import stage as dedup
from .dedup.stage import DedupCounts
from .dedup.units import DedupedUnit, DedupInput
from .filters.registry import filter_names
from .pack import PackOutput
from .sources import CleanedSource, SourceSelection, clean_sources, existing_outputs, format_counts, require_documents
from .task_formats.base import EXAMPLES_PER_REASON, REFUSED, DropCounts, DropExample, add_up
from .task_formats.registry import TASK_FORMATS
from .tokenizer import TokenizerOutput
from .workers import Workers

_MAX_ARCHIVE_NOTES = 10
_THIS_PROCESS = Workers()


class JobStatus(TypedDict):
    """Whether a job's output was cached and, if not, why."""

    stage: str
    name: str
    source: str | None
    """None for a job over all sources."""
    cached: bool
    reason: str


class TextSize(NamedTuple):
    """An amount of clean text: its bytes, and the documents, conversations or pairs that they make."""

    bytes: float
    rows: float


def total_size(sizes: Iterable[TextSize]) -> TextSize:
    sizes = list(sizes)
    return TextSize(sum(size.bytes for size in sizes), sum(size.rows for size in sizes))


@dataclass(frozen=True)
class Prepared:
    """The result of the data stage, or of a dry run of it."""

    stages: list[JobStatus]
    dataset: Dataset | None
    """None from a dry run that found work to do."""
    vocab_size: int | None
    """None from a dry run that found the tokenizer still to be made."""
    input_bytes: dict[str, int]
    """By source: the size of the input that is still to be cleaned."""
    notes: list[str] = field(default_factory=list)
    """Sentences on the files that are left out of the sources' folders."""
    cleaned: dict[str, dict[str, TextSize]] = field(default_factory=dict)
    """By source and job: the text that is cleaned."""
    grouped_bytes: int = 0
    """How much of `input_bytes` is in groups of small files, which are cleaned whatever `max_documents` says."""


def prepare(
    recipe: Recipe,
    workspace: Workspace,
    workers: Workers | None = _THIS_PROCESS,
    *,
    rebuild: bool = False,
    selections: dict[str, SourceSelection] | None = None,
    packed: Sequence[PackedBenchmark] = (),
) -> Prepared:
    """Run the stages, building only what the cache lacks. With no `workers` it is a dry run, and writes nothing.

    `selections` replaces the files of some sources, for a refresh, a fork or a repair. Those may turn out empty;
    any other source that does is an InputError. The `packed` benchmarks are not read again.
    """
    selections = selections or {}
    stages = _Stages(recipe, workspace, workers, Cache(workspace, rebuild=rebuild))
    try:
        benchmarks = BenchmarkStage(recipe, workspace, stages.run_jobs, packed)
        sources = clean_sources(recipe, workspace, selections, stages.run_jobs)
        dataset = stages.after_clean(sources, benchmarks, required=[name for name in sources if name not in selections])
    finally:
        if workers:
            workspace.stat_cache.save()
    input_bytes = {
        name: sum(output.job.size for output in source.unrefined if not output.cached)
        for name, source in sources.items()
    }
    notes = [note for source in sources.values() for note in source.notes]
    cleaned = {name: _cleaned_text(source) for name, source in sources.items()}
    units = (unit for source in sources.values() for unit in zip(source.unrefined, source.file_indexes, strict=True))
    grouped_bytes = sum(output.job.size for output, files in units if len(files) > 1 and not output.cached)
    return Prepared(stages.statuses, dataset, stages.vocab_size, input_bytes, notes, cleaned, grouped_bytes)


def pack_benchmarks(
    recipe: Recipe, dataset: Dataset, packed: Sequence[PackedBenchmark], workspace: Workspace, workers: Workers
) -> dict[str, PackedBenchmark]:
    """Prepare `eval.benchmarks` for a dataset that is there. The `packed` ones are not read again."""
    run_jobs = _JobRunner(recipe, workers, Cache(workspace)).run_jobs
    sources = {name: source for name, source in dataset.sources.items() if source.train.shards}
    scored_only = recipe.model_copy(update={"data": recipe.data.model_copy(update={"decontaminate": []})})
    stage = BenchmarkStage(scored_only, workspace, run_jobs, packed)
    workspace.survey(*CLEAN_STAGES)
    units = None
    if not any(workspace.find_corruption(unit.folder) for source in sources.values() for unit in source.units):
        units = [
            unit for name, source in sources.items() for unit in existing_outputs(source, name, workspace, run_jobs)
        ]
    records = stage.scored_records(dataset, units)
    assert records is not None
    return records


def _cleaned_text(source: CleanedSource) -> dict[str, TextSize]:
    built = (output for output in (*source.unrefined, *source.outputs) if output.cached)  # the later one stands
    return {output.job.label: TextSize(output.counts["bytes"], output.counts["kept"]) for output in built}


class _JobRunner:
    """Runs jobs, and records the status of each. With no `workers` it is a dry run, and outputs may stay unbuilt."""

    def __init__(self, recipe: Recipe, workers: Workers | None, cache: Cache) -> None:
        self._recipe = recipe
        self._workers = workers
        self._cache = cache
        self.statuses: list[JobStatus] = []

    def _record(self, stage: str, name: str, cached: bool, reason: str) -> None:
        sources = (source.name for source in self._recipe.data.sources if name.startswith(f"{source.name}: "))
        source = max(sources, key=len, default=None)
        self.statuses.append({"stage": stage, "name": name, "source": source, "cached": cached, "reason": reason})

    def run_jobs(self, jobs: list[Job[Counts]]) -> list[Output[Counts]]:
        """Look the jobs up and, unless this is a dry run, build those that are missing."""
        outputs = [self._cache.lookup(job) for job in jobs]
        for output in outputs:
            self._record(output.job.stage, output.job.label, output.cached, output.reason)
        if self._workers and outputs:
            self._workers.build(outputs)
            return self._cache.built(outputs)
        return outputs


class _Stages(_JobRunner):
    """The stages in their order. What depends on an unbuilt output is unknown, and is reported as such."""

    def __init__(self, recipe: Recipe, workspace: Workspace, workers: Workers | None, cache: Cache) -> None:
        super().__init__(recipe, workers, cache)
        self._workspace = workspace
        self.vocab_size: int | None = None
        # Found first, so that a tokenizer that cannot be had does not cost hours of cleaning.
        self._pretrained_job = tokenizer.pretrained_job(recipe, workspace) if recipe.tokenizer_in_use.path else None

    def after_clean(
        self, sources: dict[str, CleanedSource], benchmarks: BenchmarkStage, required: list[str]
    ) -> Dataset | None:
        """Run dedup, tokenizer and pack. The `required` sources must give documents, and training text."""
        for name in required:
            if all(output.cached for output in sources[name].outputs):
                require_documents(name, sources[name])
        trained_on = [source.name for source in self._recipe.data.training_sources if source.name in required]

        inputs = _dedup_inputs(sources)
        earlier = {name: source.earlier for name, source in sources.items() if source.earlier}
        deduped, units = self._dedup(inputs, earlier, benchmarks, trained_on)
        tokenizer_output = self._tokenizer(units)
        packs = self._pack(inputs, units, tokenizer_output)
        decontaminated = benchmarks.removed_records()
        if packs is None or tokenizer_output is None or decontaminated is None:
            return None

        task_format = TASK_FORMATS[self._recipe.task]
        prepared = {}
        for index, config in enumerate(self._recipe.data.sources):
            prepared[config.name] = source = _summarise(config, sources[config.name], units, packs)
            source.closing_stretch = index in deduped.counts["closing_stretches"]
            if config.split == "train" or not task_format.holds_out_unfiltered:
                source.filters = task_format.filter_names(config) + filter_names(config)
        for name in trained_on:
            source = prepared[name]
            why = "".join(f". {e.file}, line {e.line}: {e.text}" for e in source.examples.get(REFUSED, [])[:1])
            _require_training_text(name, source.train.documents, source.read, source.dropped, why)
        dataset = Dataset(
            tokenizer=tokenizer_output.location,
            vocab_size=tokenizer_output.counts["vocab_size"],
            validation_share=deduped.counts["validation_share"],
            sources=prepared,
            overlap=deduped.counts["overlap"],
            decontaminated=decontaminated,
        )
        training = (sources[source.name] for source in self._recipe.data.training_sources)
        scored = benchmarks.scored_records(dataset, [unit for source in training for unit in source.outputs])
        return None if scored is None else dataset.model_copy(update={"benchmarks": scored})

    def _dedup(
        self,
        inputs: list[DedupInput],
        earlier: dict[str, PreparedSource],
        benchmarks: BenchmarkStage,
        trained_on: list[str],
    ) -> tuple[Output[DedupCounts], list[DedupedUnit]]:
        """Return the stage's output, and each unit with its assignments; no units if those are still unknown."""
        if self._recipe.data.dedup == "near":
            as_version_1 = [name for name, source in earlier.items() if source.held_out_chunks is None]
            version = 1 if len(as_version_1) == len(self._recipe.data.sources) else minhash.VERSION
            signatures = self.run_jobs([minhash.job(unit.cleaned, version) for unit in inputs])
            inputs = [replace(unit, signatures=output) for unit, output in zip(inputs, signatures, strict=True)]
        if benchmarks.removed_keys:
            searches = benchmarks.search_for_removed([unit.cleaned for unit in inputs])
            inputs = [replace(unit, search=output) for unit, output in zip(inputs, searches, strict=True)]
        workers = self._workers or _THIS_PROCESS
        (output,) = self.run_jobs([dedup.job(self._recipe, inputs, earlier, benchmarks.removed_keys, workers)])
        if not (output.cached and all(unit.cleaned.cached for unit in inputs)):
            return output, []
        units = dedup.deduped_units(output, inputs)
        for name in trained_on:
            source_units = [unit for unit in units if unit.source == name]
            dropped = sum((Counter(unit.counts["dropped"]) for unit in source_units), Counter[str]())
            kept = sum(unit.counts["documents"] for unit in source_units)
            _require_training_text(name, sum(unit.counts["train"] for unit in source_units), kept, dropped)
        return output, units

    def _tokenizer(self, units: list[DedupedUnit]) -> TokenizerOutput | None:
        """Return the tokenizer, or None if it is not built."""
        job = self._pretrained_job or (tokenizer.training_job(self._recipe, units) if units else None)
        if job is None:
            self._record("tokenizer", "tokenizer", False, "its training text may change")
            return None
        (output,) = self.run_jobs([job])
        if not output.cached:
            return None
        self.vocab_size = output.counts["vocab_size"]
        return output

    def _pack(
        self, inputs: list[DedupInput], units: list[DedupedUnit], tokenizer_output: TokenizerOutput | None
    ) -> list[PackOutput] | None:
        """Return each unit's shards, or None if any are not built."""
        recipe = self._recipe
        task_format = TASK_FORMATS[recipe.task]
        settings = {source.name: task_format.cache_settings("pack", source, recipe) for source in recipe.data.sources}
        if not units or tokenizer_output is None:
            for cleaned in (unit.cleaned for unit in inputs):
                prediction = self._predict_pack(cleaned, tokenizer_output, settings[cleaned.job.source])
                self._record("pack", cleaned.job.label, *prediction)
            return None
        packs = self.run_jobs([pack.job(unit, tokenizer_output, task_format, settings[unit.source]) for unit in units])
        return packs if all(output.cached for output in packs) else None

    def _predict_pack(
        self, cleaned: CleanOutput, tokenizer_output: TokenizerOutput | None, settings: JsonDict
    ) -> tuple[bool, str]:
        """Say whether a unit's shards will be cached, and why, in a dry run that cannot yet compute their key."""
        if not cleaned.cached:
            return False, cleaned.reason
        if tokenizer_output is None:
            return False, "the tokenizer may change"
        for location, earlier in self._cache.with_label("pack", cleaned.job.label):
            inputs = pack.job_inputs(cleaned, earlier.inputs[pack.ASSIGNMENTS_INPUT], tokenizer_output)
            same_job = earlier.inputs == inputs and earlier.settings == settings
            if same_job and not self._workspace.find_corruption(location):
                return True, f"unchanged, unless {pack.ASSIGNMENTS_INPUT} changes"
        return False, "it is not yet packed in this way"


def _dedup_inputs(sources: dict[str, CleanedSource]) -> list[DedupInput]:
    """Number the files of all sources in reading order. Files with the same content get the first one's number."""
    inputs: list[DedupInput] = []
    first = 0
    for source in sources.values():
        for output, indexes in zip(source.outputs, source.file_indexes, strict=True):
            inputs.append(DedupInput(output, {source.files[index].id: first + index for index in reversed(indexes)}))
        first += len(source.files)
    return inputs


def _summarise(
    config: SourceConfig, source: CleanedSource, units: list[DedupedUnit], packs: list[PackOutput]
) -> PreparedSource:
    """Add up one source's counts over the clean, dedup and pack stages, and list its shards."""
    packs = [output for output in packs if output.job.source == config.name]
    cleaned = [output.counts for output in source.outputs]
    deduped = [unit.counts for unit in units if unit.source == config.name]

    def split(name: str) -> Split:
        further_chunks = sum(counts["further_chunks"][name] for counts in deduped)
        return Split(shards=pack.shards_of(packs, name), further_chunks=further_chunks)

    files = {file.id: file for file in reversed(source.files)}

    def located(example: DropExample, score: float | None = None) -> DroppedExample:
        member_lists = (output.file(clean_output.MEMBERS_FILE) for output in source.outputs)
        name, line = clean_output.locate(files[example["file"]], example["line"], member_lists)
        return DroppedExample(file=name, line=line, text=example["text"], address=example.get("address"), score=score)

    def examples(counts: DropCounts) -> dict[str, list[DroppedExample]]:
        return {reason: [located(example) for example in rows] for reason, rows in counts["examples"].items()}

    all_counts: list[Any] = [*cleaned, *deduped, *(output.counts for output in packs)]

    def total(key: str) -> Counter[str]:
        counter: Counter[str] = Counter()
        for counts in all_counts:
            counter.update(counts.get(key))
        return counter

    drops = add_up(all_counts)
    edits = add_up(counts["edits"] for counts in cleaned if "edits" in counts)
    unused_columns = total("unused_columns")
    refinement = source.refinement.model_copy(deep=True)
    warnings = report.row_warnings(unused_columns, total("warnings"))
    if classifier := refinement.classifier:
        warnings += [f"classifier.like: {text}" for text in report.row_warnings({}, classifier.warnings)]
        scored = sorted((pair for counts in cleaned for pair in counts.get("near_the_cut", [])), key=itemgetter(0))
        cut = sum(score < classifier.threshold for score, _ in scored)
        nearest = scored[max(0, cut - EXAMPLES_PER_REASON) : cut + EXAMPLES_PER_REASON]
        classifier.near_the_cut = [located(example, score) for score, example in nearest]
    archive_notes = [note for counts in cleaned for note in counts.get("notes", [])]
    if len(archive_notes) > _MAX_ARCHIVE_NOTES:
        archive_notes[_MAX_ARCHIVE_NOTES:] = [f"and {len(archive_notes) - _MAX_ARCHIVE_NOTES:,} more such notes"]
    clean_outputs = zip(source.outputs, source.file_indexes, strict=True)
    passed_filters = sum(map(clean_output.passed_filters, cleaned))
    return PreparedSource(
        files=source.files,
        units=[CleanUnit(folder=output.location, files=indexes) for output, indexes in clean_outputs],
        commit=source.commit,
        read=sum(sum(counts["dropped"].values()) for counts in cleaned) + sum(unit["documents"] for unit in deduped),
        stopped_at=config.max_documents if passed_filters >= (config.max_documents or 0) else None,
        dropped_chunks=dict(total("dropped_chunks")),
        held_out_chunks=[chunk for counts in deduped for chunk in counts["held_out_chunks"]],
        dropped=drops["dropped"],
        examples=examples(drops),
        edits=edits["dropped"],
        edit_examples=examples(edits),
        hosts=dict(total("hosts").most_common(clean_output.TOP_HOSTS)),
        refinement=refinement,
        unused_columns=dict(unused_columns),
        warnings=[*source.notes, *archive_notes, *warnings],
        unknown_tokens=sum(output.counts["unknown_tokens"] for output in packs),
        truncated=sum(output.counts.get("truncated", 0) for output in packs),
        train=split("train"),
        validation=split("validation"),
        test=split("test"),
    )


def _require_training_text(name: str, in_training: int, read: int, dropped: dict[str, int], why: str = "") -> None:
    """Raise an InputError that says where the documents went, if a source has none in training."""
    if not in_training:
        gone = Counter(dropped) + Counter({"held out by data.validation": read - sum(dropped.values())})
        raise InputError(f"source {name!r} has nothing left to train on: {format_counts(gone)}{why}")
