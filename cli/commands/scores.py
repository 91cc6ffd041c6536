"""The commands that score models: `eval` and `compare`."""

import json
import textwrap
from argparse import Namespace
from functools import partial
from pathlib import Path

from rich.filesize import decimal

from ...storage.workspace import Workspace
from ...tasks.evaluate.benchmarks import BenchmarkOptions
from ...tasks.evaluate.compare import CompareReport, Comparison
from ...tasks.evaluate.score import ScoreReport
from ..output import Show, benchmark_table, table


def _benchmark_options(args: Namespace) -> BenchmarkOptions:
    from ...tasks.evaluate.benchmarks import BenchmarkOptions

    return BenchmarkOptions(args.benchmark, args.shots, args.seed, args.limit)


def eval(args: Namespace, show: Show) -> None:
    """Score a model on its validation split, or on the given files and benchmarks."""
    from ...tasks.evaluate.models import load_model
    from ...tasks.evaluate.score import score

    workspace = Workspace(args.workspace)
    options = {key: getattr(args, key) for key in ("checkpoint", "base", "device", "precision")}
    model = load_model(args.run, workspace, **options)
    answers_file = Path(args.answers) if args.answers else None
    report = score(model, workspace, args.data, args.max_tokens, _benchmark_options(args), answers_file)
    show(report, format_scores(report))


def compare(args: Namespace, show: Show) -> None:
    """Show what differs between models, and which is better."""
    from ...tasks.evaluate.compare import compare
    from ...tasks.evaluate.models import load_model

    workspace = Workspace(args.workspace)
    load = partial(load_model, workspace=workspace, device=args.device, precision=args.precision)
    report = compare(args.models, load, workspace, args.data, _benchmark_options(args), args.max_tokens)
    show(report, format_comparison(report))


def format_scores(report: ScoreReport) -> str:
    """Return each source's loss and bits per byte beside the baselines', and any other scores."""
    metrics = report["metrics"]
    rows = [["source", "loss", "perplexity", "bits/byte", "xz", "unigram"]]
    for key, baselines in report["baselines"].items():
        prefix = key.removesuffix("/bits_per_byte")  # `val` or `val/SOURCE`
        values = [metrics[f"{prefix}/{name}"] for name in ("loss", "perplexity", "bits_per_byte")]
        values += [baselines["xz"], baselines["unigram"]]
        rows.append([prefix.partition("/")[2] or "all", *(f"{value:.4f}" for value in values)])
    weights = f", the mean of steps {report['averaged']}" if report["averaged"] else f", step {report['step']:,}"
    lines = [report["name"] + weights * bool(report["step"])]
    if len(rows) > 1:
        lines.append(table(rows, right=range(1, 6)))
    if "val/bleu" in metrics:
        lines.append("BLEU {val/bleu:.2f}, chrF {val/chrf:.2f}, token accuracy {val/accuracy:.1%}".format(**metrics))
    if report["benchmarks"]:
        lines += ["", benchmark_table(metrics, report["benchmarks"])]
    return "\n".join(lines)


def _setting(value: object) -> str:
    text = "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 44 else f"…{text[-43:]}"


def _comparison_row(comparison: Comparison, metrics: dict[str, dict[str, float]]) -> list[str]:
    """Accuracies are in per cent, and their differences in points."""
    metric = comparison["metric"]
    scale, digits = (100, 1) if "accuracy" in metric.rpartition("/")[2] else (1, 4 if "bits" in metric else 2)
    low = comparison["low"]
    high = comparison["high"]
    interval = "none" if low is None or high is None else f"{scale * low:+.{digits}f} to {scale * high:+.{digits}f}"
    return [
        metric,
        *(f"{scale * metrics[name][metric]:.{digits}f}" for name in (comparison["a"], comparison["b"])),
        f"{scale * comparison['difference']:+.{digits}f}",
        interval + (f", p = {comparison['p_value']:.4f}" if "p_value" in comparison else ""),
        comparison["better"] or "cannot tell",
    ]


def format_comparison(report: CompareReport) -> str:
    """Return what differs, then a table and a verdict for each two models, and then the notes."""
    rows = [[key, *map(_setting, values)] for key, values in report["differs"].items()]
    parts = [table([["what differs", *report["models"]], *rows]) if rows else "No setting differs."]
    if text := report["text"]:
        parts.append(f"Held-out text: {decimal(text['bytes'])}, from {text['documents']:,} document(s).")
    for verdict in report["verdicts"]:
        pair = (verdict["a"], verdict["b"])
        measures = [measure for measure in report["comparisons"] if (measure["a"], measure["b"]) == pair]
        rows = [["", *pair, "first − second", "95% interval", "better"]]
        rows += [_comparison_row(measure, report["metrics"]) for measure in measures]
        parts.append(f"{table(rows, right=(1, 2, 3))}\nVerdict: {verdict['verdict']}.")
    return "\n\n".join(
        [*parts, "\n".join(textwrap.fill(note, 120, subsequent_indent="  ") for note in report["notes"])]
    )
