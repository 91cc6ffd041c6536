"""The commands' results as text for a terminal, and the handler that prints the log."""

from __future__ import annotations

import logging
import re
import shlex
import textwrap
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal

from ..recipes.fields import JsonDict
from ..recipes.tasks import TASKS
from ..storage.formats.benchmark import PackedBenchmark
from ..storage.formats.jsonl_log import sample_text
from ..storage.run.attempts import ExecutionConfig
from ..tasks import progress
from ..tasks.data.benchmarks import report as benchmark_report
from ..tasks.progress import console, format_duration

if TYPE_CHECKING:  # every command imports this module, and some of these load torch
    from ..deployments.deploy import DeployResult
    from ..flows.results import ForkResult, PrepareResult
    from ..modeling.distributed.estimate import Estimate
    from ..tasks.data.prepare import JobStatus
    from ..tasks.manage.gc import GcReport
    from ..tasks.manage.repair import RepairReport
    from ..tasks.runs.inspect_batch import BatchReport
    from ..tasks.runs.plan import ExampleReport, PlanReport
    from ..tasks.runs.status import LastRefresh, RunStatus

log = logging.getLogger("lmkiln")

_PREFIX_AND_STYLE = {logging.WARNING: ("warning: ", "yellow"), logging.ERROR: ("error: ", "red")}


def printable(text: str) -> str:
    """Return the text with its control characters escaped, so that a corpus or a model cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class _ConsoleHandler(logging.Handler):
    """Prints log records on standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = _PREFIX_AND_STYLE.get(record.levelno, ("", None))
        try:
            console.print(printable(prefix + record.getMessage()).rstrip(), style=style, soft_wrap=True)
        except OSError:  # the terminal is gone, and the run goes on
            return


def log_to_terminal() -> None:
    """Send lmkiln's log, from INFO up, to standard error and not to the root logger."""
    handler = _ConsoleHandler()
    handler.addFilter(progress.is_shown)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Return the rows in aligned columns. `right` has the indexes of the right-aligned ones."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def new_recipe(path: Path, text: str, findings: list[str]) -> str:
    """Return the recipe that `init` wrote, what it found, and the commands to run next."""
    quoted = shlex.quote(str(path))
    next_steps = f"Wrote {path}. Next: lmkiln plan {quoted}, then lmkiln run {quoted}"
    return "\n\n".join(filter(None, [text.rstrip(), "\n".join(findings), next_steps]))


def _example(example: ExampleReport) -> str:
    """Return a rendered conversation, with a line for each stretch. A long one loses its middle."""
    lines = [f"example, from {example['file']}:{example['line']}"]
    for span in example["spans"]:
        text = span["text"].replace("\n", "\\n")
        shown = f"{text[:300]} … {text[-300:]}" if len(text) > 700 else text
        lines.append(f"  {'learnt ' if span['learnt'] else 'context'}  {shown}")
    return "\n".join(lines)


def _job_table(jobs: list[JobStatus]) -> str:
    """Return a line for each stage and source: how many of its jobs are to do, and the commonest reason."""
    groups: dict[tuple[str, str], list[JobStatus]] = {}
    for job in jobs:
        groups.setdefault((job["stage"], job["source"] or "all sources"), []).append(job)
    rows = []
    for (stage, source), group in groups.items():
        reasons = Counter(job["reason"] for job in group if not job["cached"])
        if reasons:
            state = "to do" if len(group) == 1 else f"{reasons.total():,} of {len(group):,} to do"
            reason = reasons.most_common(1)[0][0] + (", among other reasons" if len(reasons) > 1 else "")
        else:
            state = "cached"
            reason = group[0]["reason"].removesuffix("unchanged")
        rows.append([stage, source, state, reason])
    return table(rows)


def _model_summary(report: PlanReport) -> str:
    """Return a line with the parameter counts and the exported architecture."""
    counts = report["parameters"]
    if not counts:
        return "known once its base is found"
    subsets = {"active": counts["active"], "trainable": counts["trainable"]}
    details = "".join(f", {count:,} {name}" for name, count in subsets.items() if count != counts["total"])
    return f"{counts['total']:,} parameters{details}; exports as {report['exports_as']}"


def _hours(estimate: Estimate) -> str:
    """Return the range of training time, and the MFU that it supposes."""
    hours = estimate["hours"]
    if hours is None:
        return "known once the data is prepared"
    units = {"hours": 1, "minutes": 60, "seconds": 3600}
    unit = next((unit for unit, scale in units.items() if hours["high"] * scale >= 2), "seconds")
    scale = units[unit]
    low, high = (
        f"{time:,.0f}" if time >= 10 else f"{max(time, 0.1):.1f}"
        for time in (hours["low"] * scale, hours["high"] * scale)
    )
    mfu = estimate["mfu"]
    return f"an estimate: {low} to {high} {unit} on {estimate['on']}, at {mfu['low']:.0%} to {mfu['high']:.0%} MFU"


def plan(report: PlanReport) -> str:
    """Return what a run would be and need, then the data stage's jobs, then the warnings."""
    rows = [
        ["run", f"{report['name']} ({report['state']})"],
        ["model", _model_summary(report)],
        ["optimizer", "{kind}, at a peak rate of {lr:g}".format(**report["optimizer"])],
    ]
    if "hardware" in report:
        rows.append(["hardware", str(ExecutionConfig.model_validate(report["hardware"]))])
    for name, space in (("memory", report.get("memory")), ("disk", report.get("disk"))):
        if space:
            rows.append([name, f"about {max(space['needed'] / 1e9, 0.01):.2f} GB of {space['available'] / 1e9:.0f}"])
    if needs := report.get("data_stage"):
        disk = f"{max(needs['disk'] / 1e9, 0.01):.2f} GB of that disk"
        memory = f"{needs['memory'] / 1e9:.1f} GB of memory, with {needs['workers']} worker(s)"
        rows.append(["data stage", f"about {disk} and {memory}"])
    unknown = f"known once the {'run has measured its speed' if report['minutes'] else 'data is prepared'}"
    epochs = ", ".join(f"{source} {count:.2f}" for source, count in (report["passes"] or {}).items())
    rows.append(["steps", f"{report['steps']:,}" if report["steps"] else unknown])
    rows.append(["passes", epochs or unknown])
    if estimate := report.get("estimate"):
        may_run = estimate["fits"] or not report["problems"]
        duration = f"{report['minutes']:g} minute(s), as train.minutes says" if report["minutes"] else _hours(estimate)
        rows.append(["time", duration if may_run else f"it does not fit {estimate['on']}"])
    notes = "\n".join(f"note: {warning}" for warning in report["warnings"])
    jobs = _job_table(report["stages"])
    if report["state"] != "new" and not all(job["cached"] for job in report["stages"]):
        jobs = f"The run keeps the data that it has. Under a new name, the data stage would be:\n{jobs}"
    example = _example(report["example"]) if "example" in report else ""
    return "\n\n".join(filter(None, [table(rows), jobs, example, notes, *map(plan, report.get("then", []))]))


def data_report(result: PrepareResult) -> str:
    """Return each source's counts, examples of its dropped documents, and the tokenizer's size."""
    from ..tasks.data.report import HEADINGS, drop_counts, origin, remarks, table_row
    from ..tasks.data.task_formats.base import EXPLAINED_REASONS

    sources = result["sources"]
    lines = [table([HEADINGS, *(table_row(name, source) for name, source in sources.items())], right=range(1, 8))]
    lines += [remark for name, source in sources.items() for remark in remarks(name, source)]
    for name, source in sources.items():
        for reason, count in drop_counts(source).items():
            lines.append(f"\n{name}: {count} dropped as {reason}")
            for example in source["examples"].get(reason, []):
                text = example["text"] if reason in EXPLAINED_REASONS else example["text"][:70]
                lines.append(f"  {origin(example)}  {text!r}")
    if result["benchmarks"]:
        lines += ["", *_overlaps(result["benchmarks"])]
    lines += [f"\ntokenizer: {result['vocab_size']:,} tokens, in {result['tokenizer']}", f"report: {result['report']}"]
    return "\n".join(lines)


def _main_metrics(metrics: dict[str, float]) -> str:
    """Return a line with those of the losses and translation scores that are there."""
    labels = {"train/loss": "training loss", "val/loss": "validation loss", "val/bits_per_byte": "bits per byte"}
    if "final/val/bleu" in metrics:
        labels["final/val/bleu"] = "the export's validation BLEU"
    else:
        labels["val/bleu"] = "BLEU"
    labels |= {"val/preference_accuracy": "preference accuracy", "test/bleu": "test BLEU", "test/chrf": "test chrF"}
    return ", ".join(f"{label} {metrics[name]:.3f}" for name, label in labels.items() if name in metrics)


def _overlaps(benchmarks: Mapping[str, JsonDict]) -> list[str]:
    return [benchmark_report.overlap_sentence(name, PackedBenchmark(**record)) for name, record in benchmarks.items()]


def benchmark_table(metrics: Mapping[str, float], totals: Mapping[str, int]) -> str:
    """Return the scores of the benchmarks among the metrics, or nothing. `totals` has their numbers of questions."""
    rows = benchmark_report.table_rows(metrics, totals)
    return f"{table([benchmark_report.HEADINGS, *rows], right=range(1, 6))}\n{benchmark_report.LEGEND}" if rows else ""


def _run_benchmarks(status: RunStatus) -> list[str]:
    """Return the lines of a run's latest scores, and of its benchmarks' overlap with the training text."""
    benchmarks = status["benchmarks"]
    scores = benchmark_table(status["metrics"], {name: record["questions"] for name, record in benchmarks.items()})
    return ["", *filter(None, [scores]), *_overlaps(benchmarks)] if benchmarks else []


def _workspace_flag(workspace: str | None) -> str:
    """Return the `--workspace` option for a suggested command, if the user gave one."""
    return f" --workspace {shlex.quote(workspace)}" if workspace else ""


def finished_run(status: RunStatus, workspace: str | None, earlier: Sequence[RunStatus] = ()) -> str:
    """Return a finished run's metrics and samples, where its model is, and how to try it."""
    flag = _workspace_flag(workspace)
    lines = [
        f"{stage['name']} finished at step {stage['step']:,}: {_main_metrics(stage['metrics'])}"
        for stage in (*earlier, status)
    ]
    lines += _run_benchmarks(status)
    lines += [f"\n{sample_text(sample)}" for sample in status["samples"]]
    rows = [
        ["export", status["export"] or ""],
        ["registered", f"version {status['model_version']} in MLflow" if status["model_version"] else "not yet"],
        ["try it", TASKS[status["task"]].try_it.format(shlex.quote(status["name"])) + flag],
        ["open the UIs", f"lmkiln ui{flag}"],
    ]
    return "\n".join([*lines, "", table(rows)])


def _local_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def _step_and_eta(status: RunStatus) -> str:
    eta = f", ETA {format_duration(status['eta_seconds'])}" if status["eta_seconds"] is not None else ""
    return f"{status['step']:,}/{status['steps']:,}{eta}" if status["steps"] else "0, not timed yet"


def _state(status: RunStatus) -> str:
    """Return the run's state. It is marked as the champion only where a model has been refreshed."""
    return f"{status['state']}, champion" if status["champion"] and status["last_refresh"] else status["state"]


def _last_refresh(last: LastRefresh) -> str:
    return f"{_local_time(last['ended_at'])}, {last['summary']}"


def run_status(status: RunStatus) -> str:
    """Return where one run stands, and how each of its attempts went."""
    checkpoints = [
        f"{step} (best)" if step == status["best_checkpoint"] else str(step) for step in status["checkpoints"]
    ]
    parent = status["parent"]
    is_in_bucket = status["export"] and "://" in status["location"]  # so the local folder may lack the weights
    fields = {
        "cause": status["message"],
        "step": _step_and_eta(status),
        "latest": _main_metrics(status["metrics"]),
        "checkpoints": ", ".join(checkpoints) or "none",
        "forked from": f"{parent['name']} at step {parent['step']:,}" if parent else None,
        "MLflow run": status["mlflow_run_id"],
        "export": f"{status['location']}/export" if is_in_bucket else status["export"],
        "last refresh": _last_refresh(status["last_refresh"]) if status["last_refresh"] else None,
    }
    lines = [f"{status['name']}: {_state(status)}", table([[label, text] for label, text in fields.items() if text])]
    lines += _run_benchmarks(status)
    for attempt in status["attempts"]:
        lines.append(f"\nattempt {attempt['number']}, begun {_local_time(attempt['started_at'])}")
        lines += [f"  {note}" for note in attempt["notes"]]
        if attempt["ended"]:
            when = f", {_local_time(attempt['ended_at'])}" if attempt["ended_at"] else ""
            why = f": {attempt['message']}" if attempt["message"] else ""
            seconds = attempt["save_seconds"]
            saved = "it saved nothing" if seconds is None else f"its last save took {seconds:.2f} s"
            lines.append(f"  {attempt['ended']} at step {attempt['to_step']:,}{when}{why}")
            lines.append(f"  {attempt['steps_lost']:,} steps lost; {saved}")
    return "\n".join(lines)


def run_table(statuses: list[RunStatus], refreshes: dict[str, LastRefresh], workspace: str) -> str:
    """Return a table with a line for each run; then why any has failed, and how each model's last refresh ended."""
    rows = [
        [status["name"], _state(status), _step_and_eta(status), _main_metrics(status["metrics"])] for status in statuses
    ]
    runs = table([["run", "state", "step", "latest"], *rows]) if rows else f"There are no runs in {workspace}"
    notes = [f"{status['name']} failed: {status['message']}" for status in statuses if status["state"] == "failed"]
    notes += [f"last refresh of {name}: {_last_refresh(last)}" for name, last in refreshes.items()]
    return "\n\n".join(filter(None, [runs, "\n".join(notes)]))


def deployments(result: DeployResult) -> str:
    """Return a table of the deployments, and the command that starts a worker for each work pool."""
    schedule = f"at {result['cron']} ({result['timezone'] or 'UTC'})" if result["cron"] else ""
    rows = [
        [
            deployment["name"],
            f"on {deployment['pool_type']} pool {deployment['pool']}",
            schedule if flow_name == "refresh" else "",
        ]
        for flow_name, deployment in result["deployments"].items()
    ]
    pools = sorted({deployment["pool"] for deployment in result["deployments"].values()})
    hints = [f"Start a worker: lmkiln worker --pool {shlex.quote(pool)}" for pool in pools]
    started = [f"The flow run {result['flow_run']} is waiting for a worker."] if result["flow_run"] else []
    return "\n".join([table(rows), "", *started, *hints])


def batch(report: BatchReport) -> str:
    """Return a step's text, row by row, with the source, file and line of each piece."""
    from ..tasks.data.report import origin

    lines = [f"{report['name']}, step {report['step']:,}. The loss leaves out what stands in ⟦brackets⟧."]
    for number, row in enumerate(report["rows"], 1):
        for piece in row["pieces"]:
            text = "".join(span["text"] if span["learnt"] else f"⟦{span['text']}⟧" for span in piece["spans"])
            lines.append(f"\nrow {number}  {piece['source']}  {origin(piece)}")
            lines.append(textwrap.indent(text, "  "))
    return "\n".join(lines)


def new_fork(result: ForkResult, workspace: str | None) -> str:
    """Return where a fork branches from, and the command that trains it."""
    parent = result["parent"]
    assert parent is not None
    command = f"lmkiln run {shlex.quote(result['name'])}{_workspace_flag(workspace)}"
    return f"{result['name']} branches from {parent['name']} at step {result['step']:,}. Train it: {command}"


def gc_report(report: GcReport) -> str:
    """Return what `gc` deleted or could delete, with sizes and reasons."""
    rows = [[decimal(item["bytes"]), item["path"], item["reason"]] for item in report["items"]]
    outcome = "deleted" if report["deleted"] else "can go; --yes deletes it"
    totals = [f"{decimal(report['bytes'])} {outcome}"] if rows else []
    if (old := report.get("history")) and old["flow_runs"]:
        totals.append(
            f"Prefect's history from over {old['keep_days']:,} day(s) ago, {old['flow_runs']:,} flow run(s) with "
            f"{old['task_runs']:,} task run(s), {'was ' * report['deleted']}{outcome}. "
            f"Its database takes {decimal(old['database_bytes'])}"
        )
    total = "\n".join(totals) or "There is nothing to delete"
    listed = {item["path"] for item in report["items"]}
    damage = [f"damaged: {path}: {problem}" for path, problem in report["damaged"].items() if path not in listed]
    return "\n".join(filter(None, [table(rows, right=[0]), total, *damage, *report["notes"]]))


def repair_report(report: RepairReport) -> str:
    lines = [f"A damaged database is now {path}" for path in report["set_aside"]] or ["No database is damaged"]
    lines.append(f"MLflow has {len(report['sent'])} run(s) in full")
    return "\n".join(lines + [f"It still lacks some of {name}" for name in report["unsent"]])
