"""The results of `sweep` and `forecast` as text for a terminal."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.filesize import decimal

from ..tasks.tracking.charts import describe
from .render import table

if TYPE_CHECKING:
    from ..tasks.studies.forecast import ForecastReport
    from ..tasks.studies.ranking import Ranked
    from ..tasks.studies.sweep import SweepReport


def _paragraphs(sentences: Sequence[str]) -> str:
    return "\n".join(
        textwrap.fill(sentence, 120, subsequent_indent="  ", break_on_hyphens=False) for sentence in sentences
    )


def _ranking_row(entry: Ranked) -> list[str]:
    if entry["failure"]:
        return [describe(entry["setting"]), "diverged" if entry["diverged"] else "failed", "", "", ""]
    return [
        describe(entry["setting"]),
        f"{entry['bits_per_byte']:.4f}",
        f"{entry['difference']:+.4f}",
        "" if entry["low"] is None else f"{entry['low']:+.4f} to {entry['high']:+.4f}",
        " ".join(f"{value:.4f}" for value in entry["by_seed"]),
    ]


def sweep(report: SweepReport) -> str:
    """Return the ranking, the verdict, the warnings and failures, and where the files are."""
    rows = [["setting", "bits/byte", "to the best", "97.5% interval", "by seed"], *map(_ranking_row, report["ranking"])]
    text = f"Scored on {decimal(report['text']['bytes'])} that no run trained on."
    failures = [entry["failure"] for entry in report["ranking"] if entry["failure"]]
    places = [["best recipe", f"lmkiln run {shlex.quote(report['recipe'])}"], ["chart", report["chart"]]]
    notes = _paragraphs([f"Verdict: {report['verdict']}.", text, *report["warnings"], *failures])
    return "\n\n".join([table(rows, right=(1, 2)), notes, table(places)])


def forecast(report: ForecastReport) -> str:
    """Return the ladder, the forecast, the best size and the warnings."""
    rows = [["width", "layers", "parameters", "tokens", "of the FLOPs", "bits/byte", "the law"]]
    for rung in report["ladder"]:
        sizes = [f"{size:,}" for size in (rung["width"], rung["layers"], rung["parameters"], rung["tokens"])]
        scores = ["-" if value is None else f"{value:.4f}" for value in (rung["bits_per_byte"], rung["fitted"])]
        rows.append([*sizes, f"{rung['flops'] / report['flops']:.2%}", *scores])
    advice = [report["best_size"]["verdict"]] if report["best_size"] else []
    notes = _paragraphs([report["verdict"], *advice, *report["warnings"]])
    return "\n\n".join([table(rows, right=range(7)), notes, f"chart  {report['chart']}"])
