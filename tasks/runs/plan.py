"""`lmkiln plan`: a dry run, which reports what a recipe would do and need, and changes nothing."""

import shutil
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, NotRequired, TypedDict

from ...errors import InputError, KilnError
from ...modeling.common import host_memory
from ...modeling.data.budget import Budget
from ...modeling.distributed.estimate import Estimate, Fit, Workload
from ...modeling.distributed.machines import Machines, named_machines, these_machines
from ...modeling.hf import convert
from ...modeling.models.base import ParameterCounts, TrainableModel
from ...modeling.models.pretrained import HFCausalLM
from ...modeling.models.registry import build_model
from ...modeling.optim import defaults
from ...recipes.fields import JsonDict
from ...recipes.model import ModelConfig, PretrainedConfig
from ...recipes.schema import Recipe
from ...storage.bucket.store import BucketStore
from ...storage.formats import shards
from ...storage.formats.dataset import Dataset
from ...storage.formats.export import NATIVE
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.workspace import Workspace
from ..data.needs import DataNeeds, bytes_per_token, data_needs, text_to_clean, whole_text
from ..data.prepare import JobStatus, Prepared, TextSize, total_size
from ..data.sample import SampleEncoder, take_sample
from ..data.tokenizer import pretrained_vocab_size
from . import chain, comparability, create, resume, status
from .init_model import with_inherited
from .inspect_batch import SpanReport, describe_spans, locate
from .preflight import assumed_vocab_size, check_data, check_requirements, check_start

_SAMPLE_SCALE = 0.2  # 200 rows of each source


class OptimizerSummary(TypedDict):
    """The optimizer and its peak learning rate, with `auto` resolved."""

    kind: str
    lr: float


class ByteEstimate(TypedDict):
    """The estimated bytes of memory or disk that a run needs, and those that there are."""

    needed: int
    available: int


class ExampleReport(TypedDict):
    """A conversation as the chat template renders it, in stretches that are learnt or not."""

    source: str
    file: str
    line: int
    spans: list[SpanReport]


class PlanReport(TypedDict):
    """The result of `lmkiln plan --json`. The optional fields are absent if a problem kept them from being found."""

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
    parameters: ParameterCounts | None
    optimizer: OptimizerSummary
    exports_as: NotRequired[str]
    hardware: NotRequired[JsonDict]
    """The ExecutionConfig. It, `memory` and `estimate` are absent under Slurm, unless machines are named."""
    memory: NotRequired[ByteEstimate]
    estimate: NotRequired[Estimate]
    data_stage: NotRequired[DataNeeds]
    """If it has work to do. Its disk is a part of `disk`."""
    disk: NotRequired[ByteEstimate]
    example: NotRequired[ExampleReport]
    """For a task with a chat template."""
    then: NotRequired[list["PlanReport"]]
    """The later stages. Their problems are among this report's too."""


@contextmanager
def _collecting(problems: list[str]) -> Iterator[None]:
    """Add a KilnError from the block to `problems`, so that the checks after the block still run."""
    try:
        yield
    except KilnError as error:
        if str(error) not in problems:
            problems.append(str(error))


def plan(recipe: Recipe, workspace: Workspace, on: str | None = None) -> PlanReport:
    """Return the plan of the recipe's own run, with those of its later stages."""
    report = _plan_run(recipe, workspace, on)
    for stage in chain.later_stages(recipe, workspace):
        stage_plan = _plan_run(stage.recipe, workspace, on, stage.stand_in)
        with _collecting(stage_plan["problems"]):
            stage.require_current()
        report.setdefault("then", []).append(stage_plan)
        report["problems"] += [
            f"{stage_plan['name']}: {text}" for text in stage_plan["problems"] if text not in report["problems"]
        ]
    return report


def _plan_run(recipe: Recipe, workspace: Workspace, on: str | None, stand_in: Recipe | None = None) -> PlanReport:
    """Check the recipe, and report its data jobs, length, model, memory, time and disk. Faults go into `problems`.

    `on` names machines, such as `8xH100`, to plan for in place of this one. A `stand_in` is planned for a stage whose
    starting model does not exist yet.
    """
    machines = named_machines(on, recipe.compute.nodes) if on is not None else None
    problems: list[str] = []
    warnings: list[str] = []
    run = workspace.run(recipe.name)
    given = recipe
    prepared = Prepared([], None, None, {})
    to_clean: dict[str, TextSize] = {}
    with _collecting(warnings if machines else problems):  # those machines have packages of their own
        check_requirements(recipe, workspace)
    with _collecting(problems):
        recipe = with_inherited(stand_in or given, workspace)
        prepared = check_data(recipe, workspace)
        if prepared.vocab_size is None and recipe.tokenizer_in_use.path:
            prepared = replace(prepared, vocab_size=pretrained_vocab_size(recipe, workspace))
        to_clean = text_to_clean(recipe, prepared, workspace)

    if stand_in:  # whose tokenizer the real stage will not train
        prepared = replace(prepared, stages=[job for job in prepared.stages if job["stage"] != "tokenizer"])
    dataset = prepared.dataset
    state: status.RunState | Literal["new"] = "new"
    if run.exists():
        state = status.state(run)
        with _collecting(problems):
            recipe = resume.resumed_recipe(run, given)
            dataset = run.dataset()
            changes = resume.changed_inputs(run, recipe, workspace)
            warnings += [f"{change}; the run keeps to its pinned inputs" for change in changes[:5]]
    elif not stand_in and (dataset or any(job["stage"] == "dedup" and not job["cached"] for job in prepared.stages)):
        warnings += comparability.warnings(recipe, dataset, workspace)
    budget = None
    if dataset:
        budget = Budget(recipe, dataset, workspace, run.mixture() if run.exists() else [])
        warnings += create.warnings(recipe, dataset, budget)
        warnings += [f"{name}: {text}" for name, source in dataset.sources.items() for text in source.warnings]
    else:
        warnings += prepared.notes

    steps = (budget.steps or None) if budget else recipe.train.steps
    report: PlanReport = {
        "name": run.name,
        "state": state,
        "stages": prepared.stages,
        "problems": problems,
        "warnings": warnings,
        "steps": steps,
        "minutes": recipe.train.minutes,
        "passes": (budget.source_epochs or None) if budget else None,
        "parameters": None,
        "optimizer": {"kind": recipe.optimizer_kind, "lr": defaults.peak_lr(recipe, steps)},
    }
    if recipe.task_spec.is_chat and not problems:
        with _collecting(problems):
            example = _packed_example(dataset, workspace) if dataset else _sampled_example(recipe, workspace, warnings)
            if example:
                report["example"] = example
    vocab_size = dataset.vocab_size if dataset else prepared.vocab_size
    if to_clean and not dataset:
        _plan_data_stage(recipe, data_needs(recipe, prepared, to_clean), report)
    if recipe.train.minutes:
        workload = None
    elif dataset and budget:
        workload = _workload(recipe, dataset, budget)
    else:
        workload = _guessed_workload(recipe, whole_text(prepared, to_clean), bytes_per_token(recipe, prepared))
    _plan_model(recipe, workspace, vocab_size, machines, workload, report)
    return report


def _workload(recipe: Recipe, dataset: Dataset, budget: Budget) -> Workload:
    if recipe.task_spec.sample_unit == "window":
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
    if recipe.task_spec.reads_pairs:  # a row's length is that of one side
        token_bytes *= 2
    if recipe.task_spec.sample_unit != "window" and total.bytes:
        row_length = min(row_length, total.bytes / total.rows / token_bytes)
    if train.steps:
        step_rows = train.batch_tokens / row_length if recipe.task_spec.sample_unit == "batch" else train.batch_size
        return Workload(train.steps * step_rows, row_length)
    if train.tokens:
        return Workload(train.tokens / row_length, row_length)
    if not total.bytes:
        return None
    text_bytes = sum(source.repeat * text[source.name].bytes for source in recipe.data.training_sources)
    epochs = train.epochs or recipe.task_spec.defaults.epochs
    return Workload(epochs * text_bytes / token_bytes / row_length, row_length)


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
            return {"source": name, "file": file, "line": line, "spans": spans}
    return None


def _sampled_example(recipe: Recipe, workspace: Workspace, warnings: list[str]) -> ExampleReport | None:
    """Encode the sources' first rows, add what they show to `warnings`, and return the first that is kept."""
    sample = take_sample(recipe, workspace, _SAMPLE_SCALE)
    warnings += sample.warnings
    if not sample.examples:
        return None
    encoder = SampleEncoder(recipe, workspace, sample)
    example, row = encoder.encode(sample.examples, required=True)[0]
    warnings += encoder.warnings(len(sample.examples))
    spans = _spans(row, encoder.tokenizer)
    return {"source": example.source, "file": example.file, "line": example.line, "spans": spans}


def _plan_data_stage(recipe: Recipe, needs: DataNeeds, report: PlanReport) -> None:
    """Add `data_stage` to the report, and warn if this machine is to do it and has too little memory."""
    report["data_stage"] = needs
    if needs["memory"] > host_memory() and recipe.compute.dask in (None, "local"):
        report["warnings"].append(
            f"the data stage needs about {needs['memory'] / 1e9:.1f} GB of memory with {needs['workers']} worker(s), "
            f"and this machine has {host_memory() / 1e9:.1f}; lower compute.workers or tokenizer.sample_bytes"
        )


def _plan_model(
    recipe: Recipe,
    workspace: Workspace,
    vocab_size: int | None,
    machines: Machines | None,
    workload: Workload | None,
    report: PlanReport,
) -> None:
    """Build the model on the meta device, and add its size, export format, memory and disk to the report."""
    problems = report["problems"]
    run = workspace.run(recipe.name)
    pretrained = isinstance(recipe.model, PretrainedConfig)
    assumed_size = assumed_vocab_size(recipe)
    if vocab_size is None and recipe.model.vocab_size is None and not pretrained:
        report["warnings"].append(f"the tokenizer is not made yet: the sizes suppose {assumed_size:,} tokens")
    config = recipe.model.resolved(vocab_size or assumed_size)

    init_dir = None
    with _collecting(problems):
        create.resolve_model(recipe, vocab_size or 0)  # only for its check of `model.vocab_size`
        init_dir = run.fetch_init_model() if run.exists() else check_start(recipe, workspace)
    if pretrained and init_dir is None:
        return
    with _collecting(problems):
        model = build_model(config, init_dir)
        counts = model.parameter_counts()
        report["parameters"] = counts
        report["exports_as"] = _exports_as(model, config)
        if machines or not recipe.compute.slurm:  # whose nodes are not this machine
            with _collecting(problems):
                _check_memory(Fit(recipe, model, machines or these_machines(recipe.compute)), workload, report)
        with _collecting(report["warnings"] if machines else problems):  # and a disk of their own
            _check_disk(recipe, workspace, counts, report)


def _exports_as(model: TrainableModel, config: ModelConfig) -> str:
    """Return the name of the transformers class that will load the export, or say that only lmkiln will."""
    if isinstance(model, HFCausalLM):
        return type(model.inner).__name__
    architecture = convert.architecture(config)
    return "a folder for lmkiln.load" if architecture == NATIVE else architecture


def _check_memory(fit: Fit, workload: Workload | None, report: PlanReport) -> None:
    """Add `hardware`, `memory` and `estimate` to the report. A rank that would not fit is an InputError."""
    report["hardware"] = fit.execution.model_dump()
    report["memory"] = {"needed": fit.needed, "available": fit.available}
    report["estimate"] = fit.estimate(workload)
    if minutes := report["minutes"]:
        report["estimate"]["hours"] = {"low": minutes / 60, "high": minutes / 60}
    report["warnings"] += fit.warnings()
    if not fit.fits:
        if fit.surely_overflows or not fit.supposes_full_rows:
            raise InputError(fit.problem())
        report["warnings"].append(f"it may run out of memory: {fit.problem()}")


def _check_disk(recipe: Recipe, workspace: Workspace, counts: ParameterCounts, report: PlanReport) -> None:
    """Add `disk` to the report. A new run that would not fit is an InputError.

    A checkpoint takes 12 bytes for each trained parameter, and each of three copies of the export 4 for each parameter.
    """
    keep_every = recipe.checkpoint.keep_every
    milestones = (report["steps"] or 0) // keep_every if keep_every else 0
    checkpoint_bytes = 12 * counts["trainable"] * (recipe.checkpoint.keep + 2 + milestones)
    data_bytes = report["data_stage"]["disk"] if "data_stage" in report else 0
    if isinstance(workspace.store, BucketStore):
        data_bytes = min(data_bytes, workspace.store.copy.limit)
    needed = checkpoint_bytes + 3 * 4 * counts["total"] + data_bytes
    nearest_folder = next(folder for folder in (workspace.root, *workspace.root.parents) if folder.exists())
    free = shutil.disk_usage(nearest_folder).free
    report["disk"] = {"needed": needed, "available": free}
    if needed > free and report["state"] == "new":
        raise InputError(
            f"the run needs about {needed / 1e9:.1f} GB of disk, and {free / 1e9:.1f} are free; lower checkpoint.keep"
        )
