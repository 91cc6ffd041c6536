"""`status`: where the runs stand."""

import time
from argparse import Namespace
from collections.abc import Mapping

from ...storage.formats.export import describe_steps
from ...storage.workspace import Workspace
from ...tasks.data.benchmarks.report import overlap_sentences
from ...tasks.progress import format_duration
from ...tasks.runs.exported import Exported
from ...tasks.runs.lineage import LastRefresh
from ...tasks.runs.status import RunStatus, describe, describe_all
from ..output import Show, benchmark_table, table


def status(args: Namespace, show: Show) -> None:
    """Show one run with its attempts, or a line for each run."""
    workspace = Workspace(args.workspace)
    if args.run:
        result = describe(workspace.existing_run(args.run))
        show(result, format_run_status(result))
        return
    statuses = describe_all(workspace.all_runs())
    records = {name: workspace.last_refresh(name).read() for name in workspace.refreshed_names()}
    refreshes = {name: LastRefresh(**record) for name, record in records.items() if record}
    show({"runs": statuses, "refreshes": refreshes}, _format_run_table(statuses, refreshes, workspace.location))


def main_metrics(metrics: Mapping[str, float]) -> str:
    """Return a line with those of the losses and translation scores that are there."""
    labels = {"train/loss": "training loss", "val/loss": "validation loss", "val/bits_per_byte": "bits per byte"}
    if "final/val/bleu" in metrics:
        labels["final/val/bleu"] = "the export's validation BLEU"
    else:
        labels["val/bleu"] = "BLEU"
    labels |= {"val/preference_accuracy": "preference accuracy", "test/bleu": "test BLEU", "test/chrf": "test chrF"}
    return ", ".join(f"{label} {metrics[name]:.3f}" for name, label in labels.items() if name in metrics)


def describe_export(exported: Exported) -> str:
    """Return which weights a run has exported, their scores, and why those."""
    weights = describe_steps(exported.step, exported.averaged)
    scores = main_metrics(exported.metrics)
    return weights + (f" ({scores})" if scores else "") + (f": {exported.reason}" if exported.reason else "")


def benchmark_lines(status: RunStatus) -> list[str]:
    """Return the lines of a run's benchmark scores (its export's, if it has one), and of their overlap."""
    benchmarks = status.benchmarks
    scores = benchmark_table(
        status.exported.metrics if status.exported else status.metrics,
        {name: record.questions for name, record in benchmarks.items()},
    )
    return ["", *filter(None, [scores]), *overlap_sentences(benchmarks)] if benchmarks else []


def _local_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def _step_and_eta(status: RunStatus) -> str:
    if status.state == "damaged":
        return ""
    eta = f", ETA {format_duration(status.eta_seconds)}" if status.eta_seconds is not None else ""
    return f"{status.step:,}/{status.steps:,}{eta}" if status.steps else "0, not timed yet"


def _state(status: RunStatus) -> str:
    """Return the run's state. It is marked as the champion only where a model has been refreshed."""
    if status.champion and status.last_refresh:
        return f"{status.state}, champion"
    return "declined" if status.declined and not status.champion else status.state


def _last_refresh(last: LastRefresh) -> str:
    return f"{_local_time(last.ended_at)}, {last.summary}"


def format_run_status(status: RunStatus) -> str:
    """Return where one run stands, and how each of its attempts went."""
    if status.state == "damaged":
        return f"{status.name}: {status.message}"
    checkpoints = [f"{step} (best)" if step == status.best_checkpoint else str(step) for step in status.checkpoints]
    parent = status.parent
    fields = {
        "cause": status.message,
        "step": _step_and_eta(status),
        "latest": main_metrics(status.metrics),
        "checkpoints": ", ".join(checkpoints) or "none",
        "forked from": f"{parent.name} at step {parent.step:,}" if parent else None,
        "MLflow run": status.mlflow_run_id,
        "export": f"{status.location}/export" if status.export else None,
        "exported": describe_export(status.exported) if status.exported else None,
        "last refresh": _last_refresh(status.last_refresh) if status.last_refresh else None,
    }
    lines = [f"{status.name}: {_state(status)}", table([[label, text] for label, text in fields.items() if text])]
    lines += benchmark_lines(status)
    for attempt in status.attempts:
        lines.append(f"\nattempt {attempt.number}, begun {_local_time(attempt.started_at)}")
        lines += [f"  {note}" for note in attempt.notes]
        if attempt.ended:
            when = f", {_local_time(attempt.ended_at)}" if attempt.ended_at else ""
            why = f": {attempt.message}" if attempt.message else ""
            seconds = attempt.save_seconds
            saved = "it saved nothing" if seconds is None else f"its last save took {seconds:.2f} s"
            lines.append(f"  {attempt.ended} at step {attempt.to_step:,}{when}{why}")
            lines.append(f"  {attempt.steps_lost:,} steps lost; {saved}")
    return "\n".join(lines)


def _scores(status: RunStatus) -> str:
    """Return the latest scores or, if an earlier step was exported, those of that step."""
    exported = status.exported
    if exported and exported.step != status.step:
        return f"step {exported.step:,} is exported: {main_metrics(exported.metrics)}"
    return main_metrics(status.metrics)


def _format_run_table(statuses: list[RunStatus], refreshes: dict[str, LastRefresh], workspace: str) -> str:
    """Return a table with a line for each run; then what is wrong with any, and how each model's last refresh ended."""
    rows = [[status.name, _state(status), _step_and_eta(status), _scores(status)] for status in statuses]
    runs = table([["run", "state", "step", "latest"], *rows]) if rows else f"There are no runs in {workspace}"
    notes = [f"{status.name} failed: {status.message}" for status in statuses if status.state == "failed"]
    notes += [status.message for status in statuses if status.state == "damaged"]
    notes += [f"last refresh of {name}: {_last_refresh(last)}" for name, last in refreshes.items()]
    return "\n\n".join(filter(None, [runs, "\n".join(notes)]))
