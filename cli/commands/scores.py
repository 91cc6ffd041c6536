"""The commands that score models: `eval` and `compare`."""

import json
import textwrap
from argparse import Namespace
from functools import partial
from pathlib import Path

from rich.filesize import decimal

from ...storage.workspace import Workspace
from ...tasks.evaluate import compare as comparing
from ...tasks.evaluate.benchmarks import BenchmarkOptions
from ...tasks.evaluate.compare import CompareReport, Comparison
from ...tasks.evaluate.evaluate import EvalReport, evaluate
from ...tasks.runs.named_model import load
from ..output import Show, benchmark_table, table


def _benchmark_options(args: Namespace) -> BenchmarkOptions:
    return BenchmarkOptions(args.benchmark, args.shots, args.seed, args.limit)


def eval(args: Namespace, show: Show) -> None:
    """Score a model on its validation split, or on the given files and benchmarks."""
    workspace = Workspace(args.workspace)
    options = {key: getattr(args, key) for key in ("checkpoint", "base", "device", "precision")}
    model = load(args.run, args.workspace, **options)
    answers_file = Path(args.answers) if args.answers else None
    report = evaluate(model, workspace, args.data, args.max_tokens, _benchmark_options(args), answers_file)
    show(report, format_scores(report))


def compare(args: Namespace, show: Show) -> None:
    """Show what differs between models, and which is better."""
    workspace = Workspace(args.workspace)
    loader = partial(load, workspace=args.workspace, device=args.device, precision=args.precision)
    report = comparing.compare(args.models, loader, workspace, args.data, _benchmark_options(args), args.max_tokens)
    show(report, format_comparison(report))


def format_scores(report: EvalReport) -> str:
    """Return each source's loss and bits per byte beside the baselines', and any other scores."""
    metrics = report.metrics
    rows = []
    for key, baselines in report.baselines.items():
        prefix = key.removesuffix("/bits_per_byte")  # `val` or `val/SOURCE`
        values = [metrics[f"{prefix}/loss"], metrics[f"{prefix}/perplexity"], metrics[key]]
        values += [baselines.xz, baselines.unigram]
        rows.append([prefix.partition("/")[2] or "all", *(f"{value:.4f}" for value in values)])
    weights = f"the mean of steps {report.averaged}" if report.averaged else f"step {report.step:,}"
    lines = [f"{report.name}, {weights}" if report.step else report.name]
    if rows:
        lines.append(table([["source", "loss", "perplexity", "bits/byte", "xz", "unigram"], *rows], right=range(1, 6)))
    if "val/bleu" in metrics:
        lines.append("BLEU {val/bleu:.2f}, chrF {val/chrf:.2f}, token accuracy {val/accuracy:.1%}".format(**metrics))
    if report.benchmarks:
        lines += ["", benchmark_table(metrics, report.benchmarks)]
    return "\n".join(lines)


def _setting(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        value = float(f"{value:.12g}")
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 44 else f"…{text[-43:]}"


def _comparison_row(comparison: Comparison, metrics: dict[str, dict[str, float]]) -> list[str]:
    """Accuracies are in per cent, and their differences in points."""
    metric, low, high = comparison.metric, comparison.low, comparison.high
    kind = metric.rpartition("/")[2]
    scale = 100 if kind.startswith("accuracy") else 1
    digits = {"bits_per_byte": 4, "bleu": 2, "chrf": 2}.get(kind, 1)
    interval = "none" if low is None or high is None else f"{scale * low:+.{digits}f} to {scale * high:+.{digits}f}"
    if comparison.p_value is not None:
        interval += f", p = {comparison.p_value:.4f}"
    scores = [f"{scale * metrics[name][metric]:.{digits}f}" for name in (comparison.a, comparison.b)]
    difference = f"{scale * comparison.difference:+.{digits}f}"
    return [metric, *scores, difference, interval, comparison.better or "cannot tell"]


def format_comparison(report: CompareReport) -> str:
    """Return what differs, then a table and a verdict for each two models, and then the notes."""
    rows = [[key, *map(_setting, values)] for key, values in report.differs.items()]
    parts = [table([["what differs", *report.models], *rows]) if rows else "No setting differs."]
    if report.text:
        parts.append(f"Held-out text: {decimal(report.text.bytes)}, from {report.text.documents:,} document(s).")
    for verdict in report.verdicts:
        pair = (verdict.a, verdict.b)
        rows = [["", *pair, "first − second", "95% interval", "better"]]
        rows += [_comparison_row(each, report.metrics) for each in report.comparisons if (each.a, each.b) == pair]
        parts.append(f"{table(rows, right=(1, 2, 3))}\nVerdict: {verdict.verdict}.")
    parts.append("\n".join(textwrap.fill(note, 120, subsequent_indent="  ") for note in report.notes))
    return "\n\n".join(parts)
