"""`plan`: what a run would do and need."""

from argparse import Namespace
from collections import Counter

from ...errors import InputError
from ...modeling.distributed.estimate import Estimate
from ...storage.workspace import Workspace
from ...tasks.data.jobs import JobStatus
from ...tasks.runs.plan import ExampleReport, PlanReport
from ...tasks.runs.plan import plan as plan_recipe
from ...tasks.runs.spec import load_recipe
from ..output import Show, log, table


def plan(args: Namespace, show: Show) -> int:
    """Show what `run` would do and need. The exit status says whether there are problems."""
    args.context = {"stages": [], "parameters": None}
    try:
        recipe = load_recipe(args.recipe, args.set, Workspace(args.workspace))
    except InputError as error:
        args.context["problems"] = [str(error)]
        raise
    report = plan_recipe(recipe, Workspace(args.workspace), args.on)
    show(report, format_plan(report))
    for problem in report.problems:
        log.error(problem)
    return InputError.exit_status if report.problems else 0


def _example(example: ExampleReport) -> str:
    """Return a rendered conversation, with a line for each span. A long one loses its middle."""
    lines = [f"example, from {example.file}:{example.line}"]
    for span in example.spans:
        text = span.text.replace("\n", "\\n")
        shown = f"{text[:300]} … {text[-300:]}" if len(text) > 700 else text
        lines.append(f"  {'learnt ' if span.learnt else 'context'}  {shown}")
    return "\n".join(lines)


def _job_table(jobs: list[JobStatus]) -> str:
    """Return a line for each stage and source: how many of its jobs are to do, and the commonest reason."""
    groups: dict[tuple[str, str], list[JobStatus]] = {}
    for job in jobs:
        groups.setdefault((job.stage, job.source or "all sources"), []).append(job)
    rows = []
    for (stage, source), group in groups.items():
        reasons = Counter(job.reason for job in group if not job.cached)
        if reasons:
            state = "to do" if len(group) == 1 else f"{reasons.total():,} of {len(group):,} to do"
            reason = reasons.most_common(1)[0][0] + (", among other reasons" if len(reasons) > 1 else "")
        else:
            state = "cached"
            reason = group[0].reason.removesuffix("unchanged")
        rows.append([stage, source, state, reason])
    return table(rows)


def _model_summary(report: PlanReport) -> str:
    """Return a line with the parameter counts and the exported architecture."""
    counts = report.parameters
    if not counts:
        return "known once its base is found"
    subsets = {"active": counts.active, "trainable": counts.trainable}
    details = "".join(f", {count:,} {name}" for name, count in subsets.items() if count != counts.total)
    if report.assumed_vocab_size:
        details += f", if the tokenizer gets {report.assumed_vocab_size:,} tokens"
    return f"{counts.total:,} parameters{details}; exports as {report.exports_as}"


def _hours(estimate: Estimate) -> str:
    """Return the range of training time, and the MFU that it supposes."""
    hours = estimate.hours
    if hours is None:
        return "known once the data is prepared"
    units = {"hours": 1, "minutes": 60, "seconds": 3600}
    unit = next((unit for unit, scale in units.items() if hours.high * scale >= 2), "seconds")
    scale = units[unit]
    low, high = (
        f"{time:,.0f}" if time >= 10 else f"{max(time, 0.1):.1f}" for time in (hours.low * scale, hours.high * scale)
    )
    mfu = estimate.mfu
    return f"an estimate: {low} to {high} {unit} on {estimate.on}, at {mfu.low:.0%} to {mfu.high:.0%} MFU"


def format_plan(report: PlanReport) -> str:
    """Return what a run would be and need, then the data stage's jobs, then the warnings."""
    rows = [
        ["run", f"{report.name} ({report.state})"],
        ["model", _model_summary(report)],
        ["optimizer", f"{report.optimizer.kind}, at a peak rate of {report.optimizer.lr:g}"],
    ]
    if report.hardware:
        rows.append(["hardware", str(report.hardware)])
    for name, space in (("memory", report.memory), ("disk", report.disk)):
        if space:
            rows.append([name, f"about {max(space.needed / 1e9, 0.01):.2f} GB of {space.available / 1e9:.0f}"])
    if needs := report.data_stage:
        disk = f"{max(needs.disk / 1e9, 0.01):.2f} GB of that disk"
        memory = f"{needs.memory / 1e9:.1f} GB of memory, with {needs.workers} worker(s)"
        rows.append(["data stage", f"about {disk} and {memory}"])
    unknown = f"known once the {'run has measured its speed' if report.minutes else 'data is prepared'}"
    epochs = ", ".join(f"{source} {count:.2f}" for source, count in (report.passes or {}).items())
    rows.append(["steps", f"{report.steps:,}" if report.steps else unknown])
    rows.append(["passes", epochs or unknown])
    if estimate := report.estimate:
        may_run = estimate.fits or not report.problems
        duration = f"{report.minutes:g} minute(s), as train.minutes says" if report.minutes else _hours(estimate)
        rows.append(["time", duration if may_run else f"it does not fit {estimate.on}"])
    notes = "\n".join(f"note: {warning}" for warning in report.warnings)
    jobs = _job_table(report.stages)
    if report.state != "new" and not all(job.cached for job in report.stages):
        jobs = f"The run keeps the data that it has. Under a new name, the data stage would be:\n{jobs}"
    example = _example(report.example) if report.example else ""
    return "\n\n".join(filter(None, [table(rows), jobs, example, notes, *map(format_plan, report.then or [])]))
