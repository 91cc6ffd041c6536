"""`lmkiln plan`: the findings of a recipe's check, and estimates of what its run would need. It changes nothing."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, Field

from ...errors import KilnError
from ...modeling.common import host_memory
from ...modeling.data.budget import Budget
from ...modeling.distributed.estimate import Estimate, Workload
from ...modeling.distributed.machines import Machines, named_machines
from ...modeling.hf import convert
from ...modeling.models.base import ParameterCounts, TrainableModel
from ...modeling.models.pretrained import HFCausalLM
from ...modeling.optim import defaults
from ...recipes.fields import JsonDict
from ...recipes.model import PretrainedConfig
from ...recipes.schema import Recipe
from ...recipes.training import CheckpointConfig
from ...storage.formats import shards
from ...storage.formats.dataset import Dataset
from ...storage.formats.export import NATIVE
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.run.attempts import ExecutionConfig
from ...storage.workspace import Workspace
from ..data.jobs import JobStatus
from ..data.needs import DataNeeds, TextSize, bytes_per_token, data_needs, text_to_clean, total_size, whole_text
from ..data.prepare import Prepared
from ..data.sample import SampleEncoder, take_sample
from . import comparability, status
from .check import CHECKPOINT_BYTES, EXPORT_BYTES, Check, free_disk
from .create import REPEATS_ADVICE, data_warnings, is_repeated_often
from .inspect_batch import SpanReport, describe_spans, locate
from .resume import changed_inputs
from .spec import RunSpec, later_stages, resolve

_SAMPLE_SCALE = 0.2  # 200 rows of each source
_EXPORT_COPIES = 3  # the export, and two copies of it while it is being registered

T = TypeVar("T")
IfKnown = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
"""A field that the JSON lacks if it does not apply, or if a problem kept it from being found."""


class OptimizerSummary(BaseModel):
    """The optimizer and its peak learning rate, with `auto` resolved."""

    kind: str
    lr: float


class ByteEstimate(BaseModel):
    """The estimated bytes of memory or disk that a run needs, and those that there are."""

    needed: int
    available: int


class ExampleReport(BaseModel):
    """A conversation as the chat template renders it, in spans that are learnt or not."""

    source: str
    file: str
    line: int
    spans: list[SpanReport]


class PlanReport(BaseModel):
    """The result of `lmkiln plan`."""

    name: str
    state: status.RunState | Literal["new"]
    stages: list[JobStatus]
    problems: list[str]
    """The errors that would stop the run."""
    warnings: list[str]
    steps: int | None
    minutes: float | None
    """`train.minutes`, until the run has turned them into steps."""
    passes: dict[str, float] | None
    """The epochs over each source. None until the data is prepared."""
    optimizer: OptimizerSummary
    parameters: ParameterCounts | None = None
    assumed_vocab_size: IfKnown[int] = None
    """What the sizes suppose, while the tokenizer is not made yet."""
    exports_as: IfKnown[str] = None
    hardware: IfKnown[ExecutionConfig] = None
    """It, `memory` and `estimate` are absent under Slurm, unless machines are named."""
    memory: IfKnown[ByteEstimate] = None
    estimate: IfKnown[Estimate] = None
    data_stage: IfKnown[DataNeeds] = None
    """What the data stage needs, if it has work to do. Its disk is a part of `disk`."""
    disk: IfKnown[ByteEstimate] = None
    example: IfKnown[ExampleReport] = None
    then: IfKnown[list["PlanReport"]] = None
    """The later stages. Their problems are among this report's too."""


def plan(recipe: Recipe, workspace: Workspace, on: str | None = None) -> PlanReport:
    """Return the plan of a recipe's run and its later stages. `on` names machines, such as `8xH100`, to plan for."""
    first = resolve(recipe, workspace)
    report, *later = [
        _plan_run(spec, None if on is None else named_machines(on, spec.recipe.compute.nodes))
        for spec in (first, *later_stages(first))
    ]
    report.then = later or None
    for stage in later:
        report.problems += [f"{stage.name}: {text}" for text in stage.problems if text not in report.problems]
    return report


def _plan_run(spec: RunSpec, machines: Machines | None) -> PlanReport:
    """Check one run, and report its data jobs, length, model, memory, time and disk."""
    recipe = spec.recipe
    check = Check(spec, machines)
    parts = check.parts_that_apply()
    findings = list(check.findings(parts))
    check.measure(~parts)  # these cannot stop a run that exists, but the report shows what they measure
    dry_run = check.dry_run or Prepared([], None, None, {})

    dataset = spec.run.dataset() if spec.is_resumed else dry_run.dataset
    budget = Budget(recipe, dataset, spec.workspace, spec.run.mixture() if spec.is_resumed else []) if dataset else None
    steps = (budget.steps or None) if budget else recipe.train.steps
    report = PlanReport(
        name=spec.run.name,
        state="new" if spec.is_new else status.state(spec.run),
        # The real stage will have the earlier run's tokenizer, and train none.
        stages=[job for job in dry_run.stages if not (spec.is_placeholder and job.stage == "tokenizer")],
        problems=list(dict.fromkeys(finding.message for finding in findings if finding.error)),
        warnings=_data_warnings(spec, dry_run, dataset, budget),
        steps=steps,
        minutes=recipe.train.minutes,
        passes=(budget.source_epochs or None) if budget else None,
        optimizer=OptimizerSummary(kind=recipe.optimizer_kind, lr=defaults.peak_lr(recipe, steps)),
    )
    if recipe.task_spec.is_chat and not report.problems:
        try:
            report.example = _packed_example(dataset, spec.workspace) if dataset else _sampled_example(spec, report)
        except KilnError as error:  # the data stage would meet it too
            report.problems.append(str(error))

    workload = _workload(recipe, dataset, budget) if dataset and budget and budget.steps else None
    if check.dry_run and not dataset:
        with suppress(KilnError):  # the data stage reports an unreadable file
            to_clean = text_to_clean(recipe, dry_run, spec.workspace)
            report.data_stage = data_needs(recipe, dry_run, to_clean)
            text = whole_text(dry_run, to_clean)
            token_bytes = bytes_per_token(recipe, dry_run)
            workload = _guessed_workload(recipe, text, token_bytes)
            report.warnings += _guessed_repeats(recipe, workload, text, token_bytes)
    if not (check.vocab_size or recipe.model.vocab_size or isinstance(recipe.model, PretrainedConfig)):
        report.assumed_vocab_size = recipe.tokenizer_in_use.vocab_size
    if check.model:
        report.parameters = check.model.parameter_counts()
        report.exports_as = _exports_as(check.model, recipe)
        report.disk = _disk(report, spec, report.parameters)
    if machines is None:  # other machines have memory and disks of their own
        report.warnings += _shortages(report, spec)
    if fit := check.fit:
        report.hardware = fit.execution
        report.memory = ByteEstimate(needed=int(fit.needed), available=int(fit.available))
        report.estimate = fit.estimate(workload or _guessed_workload(recipe, {}, 1))
    report.warnings += [finding.message for finding in findings if not finding.error]
    return report


def _data_warnings(spec: RunSpec, dry_run: Prepared, dataset: Dataset | None, budget: Budget | None) -> list[str]:
    """Return the warnings that `run` gives as it prepares the data and creates the run, or resumes it."""
    warnings = []
    if spec.is_new and (dataset or any(job.stage == "dedup" and not job.cached for job in dry_run.stages)):
        warnings += comparability.warnings(spec, dataset)
    elif spec.is_resumed:
        changes = changed_inputs(spec.run, spec.recipe)
        warnings += [f"{change}; the run keeps to its pinned inputs" for change in changes[:5]]
    if not (dataset and budget):
        return warnings + dry_run.notes
    warnings += data_warnings(spec.recipe, dataset, budget)
    return warnings + [f"{name}: {text}" for name, source in dataset.sources.items() for text in source.warnings]


def _workload(recipe: Recipe, dataset: Dataset, budget: Budget) -> Workload:
    """Return the rows that the run trains on, from its prepared data."""
    if recipe.task == "lm":
        return Workload(budget.steps * recipe.train.batch_size, recipe.model.context)
    splits = [(dataset.sources[name].train, epochs) for name, epochs in budget.source_epochs.items()]
    rows = sum(split.documents * epochs for split, epochs in splits)
    row_length = sum(split.tokens * epochs for split, epochs in splits) / rows
    return Workload(rows * recipe.task_spec.texts_per_sample, row_length)


def _guessed_workload(recipe: Recipe, text: dict[str, TextSize], token_bytes: float) -> Workload | None:
    """Return the workload from the recipe's length, and from the estimated text of each source."""
    train = recipe.train
    row_length: float = recipe.model.context
    total = total_size(text.values())
    if recipe.task == "translation":  # a row's length is that of one side
        token_bytes *= 2
    if recipe.task != "lm" and total.bytes:
        row_length = min(row_length, total.bytes / total.rows / token_bytes)
    if train.steps:
        step_rows = train.batch_tokens / row_length if recipe.task == "translation" else train.batch_size
        return Workload(train.steps * step_rows, row_length)
    if train.tokens:
        return Workload(train.tokens / row_length, row_length)
    if train.minutes or not total.bytes:
        return None
    text_bytes = sum(source.repeat * text[source.name].bytes for source in recipe.data.training_sources)
    epochs = train.epochs or recipe.task_spec.defaults.epochs
    return Workload(epochs * text_bytes / token_bytes / row_length, row_length)


def _guessed_repeats(
    recipe: Recipe, workload: Workload | None, text: dict[str, TextSize], token_bytes: float
) -> list[str]:
    """Return a warning if the run would read its text, whose size is only estimated so far, many times over."""
    epoch = _guessed_workload(recipe.with_values({"train.epochs": 1}), text, token_bytes)
    if workload and epoch and is_repeated_often(recipe, epochs := workload.rows / epoch.rows):
        return [f"the text will be read about {epochs:,.0f} times. {REPEATS_ADVICE}"]
    return []


def _spans(row: JsonDict, tokenizer: TextTokenizer) -> list[SpanReport]:
    """Return the text of a conversation's shard row. A token is learnt if an odd number of span ends are up to it."""
    loss_mask = [bisect_right(row["spans"], position) % 2 == 1 for position in range(len(row["tokens"]))]
    return describe_spans(row["tokens"], loss_mask, tokenizer)


def _packed_example(dataset: Dataset, workspace: Workspace) -> ExampleReport | None:
    """Return the first conversation in the training shards, if they are there."""
    store = workspace.store
    for name, source in dataset.sources.items():
        if source.train.shards and store.exists(source.train.shards[0].path) and store.exists(dataset.tokenizer):
            (row,) = shards.read(store.fetch(source.train.shards[0].path)).slice(0, 1).to_pylist()
            file, line = locate(source, row["file"], row["line"], store)
            spans = _spans(row, TextTokenizer(store.fetch(dataset.tokenizer)))
            return ExampleReport(source=name, file=file, line=line, spans=spans)
    return None


def _sampled_example(spec: RunSpec, report: PlanReport) -> ExampleReport | None:
    """Encode the sources' first rows, add their warnings to the report, and return the first that is kept."""
    sample = take_sample(spec.recipe, spec.workspace, _SAMPLE_SCALE)
    report.warnings += sample.warnings
    if not sample.examples:
        return None
    encoder = SampleEncoder(spec.recipe, spec.workspace, sample)
    example, row = encoder.encode(sample.examples, required=True)[0]
    report.warnings += encoder.warnings(len(sample.examples))
    spans = _spans(row, encoder.tokenizer)
    return ExampleReport(source=example.source, file=example.file, line=example.line, spans=spans)


def model_disk(config: CheckpointConfig, steps: int | None, counts: ParameterCounts) -> int:
    """Return the bytes that a run's checkpoints and export take at most."""
    milestones = (steps or 0) // config.keep_every if config.keep_every else 0
    checkpoints = config.latest_kept + milestones + 2  # with the best, and one that is being written
    return checkpoints * CHECKPOINT_BYTES * counts.trainable + _EXPORT_COPIES * EXPORT_BYTES * counts.total


def _disk(report: PlanReport, spec: RunSpec, counts: ParameterCounts) -> ByteEstimate:
    needed = model_disk(spec.recipe.checkpoint, report.steps, counts)
    if report.data_stage:
        needed += int(min(report.data_stage.disk, spec.workspace.store.disk_limit))
    return ByteEstimate(needed=needed, available=free_disk(spec.workspace.root))


def _shortages(report: PlanReport, spec: RunSpec) -> Iterator[str]:
    """Yield a warning if this machine has too little memory for the data stage, or too little disk for a new run."""
    needs = report.data_stage
    if needs and needs.memory > host_memory() and spec.recipe.compute.dask in (None, "local"):
        yield (
            f"the data stage needs about {needs.memory / 1e9:.1f} GB of memory with {needs.workers} worker(s), "
            f"and this machine has {host_memory() / 1e9:.1f}; lower compute.workers or tokenizer.sample_bytes"
        )
    if (disk := report.disk) and disk.needed > disk.available and spec.is_new:
        yield (
            f"the run needs about {disk.needed / 1e9:.1f} GB of disk, and {disk.available / 1e9:.1f} are free; "
            "lower checkpoint.keep"
        )


def _exports_as(model: TrainableModel, recipe: Recipe) -> str:
    """Return the name of the transformers class that will load the export, or say that only lmkiln will."""
    if isinstance(model, HFCausalLM):
        return type(model.inner).__name__
    architecture = convert.architecture(recipe.model.resolved(1))
    return "a folder for lmkiln.load" if architecture == NATIVE else architecture
