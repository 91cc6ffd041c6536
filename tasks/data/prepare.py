"""The data stage from end to end: clean, dedup, tokenizer and pack, and the Dataset that their outputs add up to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pydantic import BaseModel

from ...errors import InputError
from ...recipes.fields import JsonDict
from ...recipes.schema import Recipe
from ...storage.cache import Job, Output, all_built
from ...storage.formats.benchmark import PackedBenchmark
from ...storage.formats.dataset import RULES_VERSION, Dataset, DroppedExample, PreparedSource
from ...storage.workspace import Workspace
from . import pack, report, report_page, tokenizer
from .ancestry import Ancestry
from .benchmarks.stage import BenchmarkSet
from .dedup import minhash
from .dedup import stage as dedup
from .dedup.stage import DedupCounts
from .dedup.units import DedupedUnit, DedupInput
from .jobs import JobRunner, JobStatus
from .pack import PackOutput
from .sources import CleanedSource, SourceSelection, clean_sources, existing_outputs, format_counts, require_documents
from .summary import summarise
from .task_formats import TASK_FORMATS
from .task_formats.base import REFUSED, TaskFormat, add_up
from .tokenizer import TokenizerCounts, TokenizerOutput
from .workers import Workers

_THIS_PROCESS = Workers()


@dataclass(frozen=True)
class Prepared:
    """What the data stage made, or what a dry run of it found."""

    stages: list[JobStatus]
    dataset: Dataset | None
    """None from a dry run that found work to do."""
    vocab_size: int | None
    """None from a dry run that found the tokenizer still to be made."""
    sources: dict[str, CleanedSource]
    outputs: list[str] = field(default_factory=list)
    """The locations of all the cached outputs that the dataset was made from."""

    @property
    def built_dataset(self) -> Dataset:
        """The dataset, where this was no dry run."""
        assert self.dataset is not None
        return self.dataset

    @property
    def notes(self) -> list[str]:
        """Sentences on the files that are left out of the sources' folders."""
        return [note for source in self.sources.values() for note in source.notes]


class PrepareResult(BaseModel):
    """What `lmkiln prepare --json` prints: the Dataset with local paths, and which of its jobs were cached."""

    stages: list[JobStatus]
    dataset: str
    """The Dataset's id, for `Workspace.load_dataset` and the `train` flow."""
    report: str
    """The path of the report's page."""
    tokenizer: str
    vocab_size: int
    validation_share: float
    overlap: dict[str, int]
    sources: dict[str, JsonDict]
    benchmarks: dict[str, PackedBenchmark]
    """The scored and the decontaminated benchmarks."""


def prepare_result(stages: list[JobStatus], dataset: Dataset, task: str, workspace: Workspace) -> PrepareResult:
    """Save the dataset's record and the page of its report, and return the result that names them."""
    return PrepareResult(
        stages=stages,
        dataset=workspace.save_dataset(dataset),
        report=str(report_page.save(dataset, task, workspace)),
        tokenizer=str(workspace.store.fetch(dataset.tokenizer)),
        sources={name: report.source_as_json(source, workspace.store) for name, source in dataset.sources.items()},
        benchmarks=dataset.decontaminated | dataset.benchmarks,
        **dataset.model_dump(include={"vocab_size", "validation_share", "overlap"}),
    )


def prepare(
    recipe: Recipe,
    workspace: Workspace,
    workers: Workers | None = _THIS_PROCESS,
    *,
    rebuild: bool = False,
    selections: dict[str, SourceSelection] | None = None,
    packed: Sequence[PackedBenchmark] = (),
    ancestry: Ancestry | None = None,
) -> Prepared:
    """Run the stages, building only what the cache lacks. With no `workers` it is a dry run, and writes nothing.

    `selections` replaces the files of some sources, for a refresh, a fork or a repair. Those may turn out empty;
    any other source that does is an InputError. The `packed` benchmarks are not read again. The `ancestry` is by
    default that of the model which the recipe starts from.
    """
    ancestry = ancestry or Ancestry.of(recipe, workspace)
    try:
        return _run_stages(recipe, JobRunner(workspace, workers, rebuild=rebuild), selections or {}, packed, ancestry)
    finally:
        if workers:
            workspace.stat_cache.save()


def pack_benchmarks(
    recipe: Recipe, dataset: Dataset, packed: Sequence[PackedBenchmark], workspace: Workspace, workers: Workers
) -> dict[str, PackedBenchmark]:
    """Prepare `eval.benchmarks` for an existing dataset. The `packed` benchmarks are not read again."""
    runner = JobRunner(workspace, workers)
    scored = BenchmarkSet(recipe.eval.benchmarks, recipe, runner, packed)
    scored.require_scorable()
    sources = {name: source for name, source in dataset.sources.items() if source.train.shards}
    training_text = None
    if workspace.are_intact([unit.folder for source in sources.values() for unit in source.units]):
        training_text = [unit for name, source in sources.items() for unit in existing_outputs(source, name, runner)]
    records = scored.records_with_overlap(dataset, training_text)
    assert records is not None
    return records


def _rules_version(selections: dict[str, SourceSelection], ancestry: Ancestry) -> int:
    """Return the rules of the run whose sources are taken over, or of a refresh's champion; else the latest.

    Under other rules a row may have another hash or split, so that text which that run learnt would be held out.
    """
    taken_over = (own if isinstance(own, PreparedSource) else own.preceded_by for own in selections.values())
    if source := next(filter(None, taken_over), None):
        return source.rules_version
    if ancestry.is_refresh and ancestry.runs:
        return ancestry.runs[0].dataset().rules_version
    return RULES_VERSION


def _run_stages(
    recipe: Recipe,
    runner: JobRunner,
    selections: dict[str, SourceSelection],
    packed: Sequence[PackedBenchmark],
    ancestry: Ancestry,
) -> Prepared:
    # These come first, so that a missing tokenizer or a faulty benchmark does not cost hours of cleaning.
    pretrained_job = tokenizer.pretrained_job(recipe, runner.workspace) if recipe.tokenizer_in_use.path else None
    decontaminated = BenchmarkSet(recipe.data.decontaminate, recipe, runner, packed)
    scored = BenchmarkSet(recipe.eval.benchmarks, recipe, runner, packed)
    scored.require_scorable()

    task_format = replace(TASK_FORMATS[recipe.task], rules_version=_rules_version(selections, ancestry))
    sources = clean_sources(recipe, task_format, runner, selections)
    for name, source in sources.items():
        if name not in selections and all_built(source.outputs):
            require_documents(name, source)

    deduped, units = _dedup(recipe, task_format, runner, sources, decontaminated, ancestry)
    must_train = [source.name for source in recipe.data.training_sources if source.name not in selections]
    if units:  # checked now, before a tokenizer is trained, and again after packing
        for name in must_train:
            own = [unit.counts for unit in units if unit.source == name]
            if not any(counts["train"] for counts in own):
                raise _nothing_left(name, sum(counts["documents"] for counts in own), add_up(own)["dropped"], [])

    tokenizer_output = _tokenizer(recipe, runner, units, pretrained_job)
    vocab_size = tokenizer_output.counts["vocab_size"] if tokenizer_output else None
    packs = _pack(recipe, task_format, runner, sources, units, tokenizer_output)
    if packs is None or tokenizer_output is None or not all_built(decontaminated.outputs):
        return Prepared(runner.statuses, None, vocab_size, sources)

    prepared = {}
    for index, config in enumerate(recipe.data.sources):
        prepared[config.name] = summarise(config, task_format, sources[config.name], units, packs)
        prepared[config.name].closing_stretch = index in deduped.counts["closing_stretches"]
        if prepared[config.name].unknown_tokens and pack.load_tokenizer(tokenizer_output).unk is None:
            prepared[config.name].unknown_tokens = 0  # older shards are right, but counted end tokens as unknown
    dataset = Dataset(
        tokenizer=tokenizer_output.location,
        vocab_size=tokenizer_output.counts["vocab_size"],
        validation_share=deduped.counts["validation_share"],
        sources=prepared,
        overlap=deduped.counts["overlap"],
        decontaminated=decontaminated.records(decontaminated=True),
        ancestors=[run.name for run in ancestry.runs],
    )
    for name in must_train:
        record = prepared[name]
        if not record.train.documents:
            raise _nothing_left(name, record.read, record.dropped, record.examples.get(REFUSED, []))

    training_text = [output for source in recipe.data.training_sources for output in sources[source.name].outputs]
    benchmarks = scored.records_with_overlap(dataset, training_text)
    if benchmarks is None:
        return Prepared(runner.statuses, None, vocab_size, sources)
    dataset.benchmarks = benchmarks
    return Prepared(runner.statuses, dataset, vocab_size, sources, runner.locations)


def _dedup(
    recipe: Recipe,
    task_format: TaskFormat,
    runner: JobRunner,
    sources: dict[str, CleanedSource],
    decontaminated: BenchmarkSet,
    ancestry: Ancestry,
) -> tuple[Output[DedupCounts], list[DedupedUnit]]:
    """Return the dedup stage's output, and each unit with its assignments: none if a dry run cannot know them."""
    inputs = _dedup_inputs(sources)
    cleaned = [unit.cleaned for unit in inputs]
    earlier = {name: source.earlier for name, source in sources.items() if source.earlier}
    if recipe.data.dedup == "near":
        version = minhash.version_for(list(sources), earlier)
        signatures = runner.run([minhash.job(output, version) for output in cleaned])
        inputs = [replace(unit, signatures=output) for unit, output in zip(inputs, signatures, strict=True)]
    if decontaminated.outputs:
        searches = decontaminated.search(cleaned, task_format)
        inputs = [replace(unit, search=output) for unit, output in zip(inputs, searches, strict=True)]
    benchmark_keys = [[output.job.source, output.job.key] for output in decontaminated.outputs]
    workers = runner.workers or _THIS_PROCESS
    deduped = runner.run_one(dedup.job(recipe, task_format, inputs, earlier, ancestry, benchmark_keys, workers))
    if not all_built([deduped, *cleaned]):
        return deduped, []
    return deduped, dedup.deduped_units(deduped, inputs)


def _dedup_inputs(sources: dict[str, CleanedSource]) -> list[DedupInput]:
    """Number the files of all sources in reading order. Files with the same content get the first one's number."""
    inputs: list[DedupInput] = []
    first = 0
    for source in sources.values():
        for output, indexes in zip(source.outputs, source.file_indexes, strict=True):
            inputs.append(DedupInput(output, {source.files[index].id: first + index for index in reversed(indexes)}))
        first += len(source.files)
    return inputs


def _tokenizer(
    recipe: Recipe, runner: JobRunner, units: list[DedupedUnit], pretrained_job: Job[TokenizerCounts] | None
) -> TokenizerOutput | None:
    """Return the tokenizer, or None from a dry run that found it still to be made."""
    if pretrained_job is None and not units:
        runner.record("tokenizer", "tokenizer", None, False, "its training text may change")
        return None
    output = runner.run_one(pretrained_job or tokenizer.training_job(recipe, units))
    return output if output.cached else None


def _pack(
    recipe: Recipe,
    task_format: TaskFormat,
    runner: JobRunner,
    sources: dict[str, CleanedSource],
    units: list[DedupedUnit],
    tokenizer_output: TokenizerOutput | None,
) -> list[PackOutput] | None:
    """Return each unit's shards, or None from a dry run that found any still to be made."""
    settings = {source.name: task_format.cache_settings("pack", source, recipe) for source in recipe.data.sources}
    if units and tokenizer_output:
        packs = runner.run([pack.job(unit, tokenizer_output, task_format, settings[unit.source]) for unit in units])
        return packs if all_built(packs) else None
    for name, source in sources.items():
        for cleaned in source.outputs:
            cached, reason = pack.predict(cleaned, tokenizer_output, task_format, settings[name], runner)
            runner.record("pack", cleaned.job.label, name, cached, reason)
    return None


def _nothing_left(name: str, documents: int, dropped: dict[str, int], refused: list[DroppedExample]) -> InputError:
    """Return the error that says where all of a source's documents went, and why the chat template `refused` any."""
    gone = Counter(dropped) + Counter({"held out by data.validation": documents - sum(dropped.values())})
    why = f". {refused[0].file}, line {refused[0].line}: {refused[0].text}" if refused else ""
    return InputError(f"source {name!r} has nothing left to train on: {format_counts(gone)}{why}")
