"""The charts of the studies, as PNG files."""

import io
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ...storage.run.study import ForecastReport, Ranked

_MAX_SETTINGS = 40


def describe(setting: Mapping[str, object]) -> str:
    """Return a sweep's setting as `lr=0.01 width=64`. A key is cut to its last part, unless two would then be alike."""
    ends = [key.rpartition(".")[2] for key in setting]
    names = ends if len(set(ends)) == len(ends) else list(setting)
    values = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in setting.values())
    return " ".join(f"{name}={value}" for name, value in zip(names, values, strict=True))


def _axes(title: str, height: float) -> Any:
    from matplotlib.figure import Figure  # late: MLflow's thread loads this module for every run

    axes = Figure(figsize=(8, height), dpi=110, layout="constrained").subplots()
    axes.set_title(title, parse_math=False, wrap=True)
    axes.grid(alpha=0.3)
    return axes


def _png(axes: Any) -> bytes:
    axes.legend(fontsize="small")
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        axes.figure.savefig(buffer, format="png")
    return buffer.getvalue()


def ranking(title: str, ranked: Sequence[Ranked]) -> bytes:
    """Draw each setting's seeds and mean, and the interval of its distance from the best."""
    ranked = ranked[:_MAX_SETTINGS]
    axes = _axes(title, 1.8 + 0.35 * len(ranked))
    best = ranked[0].bits_per_byte or 0
    axes.axvline(best, color="grey", linewidth=1)
    scored = [(row, entry) for row, entry in enumerate(ranked) if entry.by_seed]
    seeds = [(value, row) for row, entry in scored for value in entry.by_seed]
    spans = [
        (row, best + entry.low, best + entry.high)
        for row, entry in scored
        if entry.low is not None and entry.high is not None
    ]
    if spans:
        axes.hlines(*zip(*spans, strict=True), linewidth=6, alpha=0.3, label="97.5% interval, to the best")
    axes.plot(*zip(*seeds, strict=True), "|", color="black", markersize=10, label="one seed")
    axes.plot([entry.bits_per_byte for _, entry in scored], [row for row, _ in scored], "o", label="mean")
    labels = [describe(entry.setting)[:60] + (f" ({entry.outcome})" if entry.failure else "") for entry in ranked]
    axes.set_yticks(range(len(ranked)), labels, parse_math=False)
    axes.set(ylim=(len(ranked) - 0.5, -0.5), xlabel="bits per byte on the common text; lower is better")
    return _png(axes)


def forecast(report: ForecastReport, real: float | None = None) -> bytes:
    """Draw the ladder, the fitted law and the forecast against compute; and the `real` run's result, if it is known."""
    axes = _axes(f"{report.name}: forecast", 5)
    rungs = [rung for rung in report.ladder if rung.bits_per_byte is not None]
    axes.plot([rung.flops for rung in rungs], [rung.bits_per_byte for rung in rungs], "o", label="the ladder")
    for rung in rungs:
        place = (rung.flops, rung.bits_per_byte)
        shape = f"{rung.width}×{rung.layers}"
        axes.annotate(shape, place, xytext=(5, 3), textcoords="offset points", fontsize="x-small")
    if report.curve:
        axes.plot(*zip(*report.curve, strict=True), color="grey", label="the law, in the recipe's proportions")
    if predicted := report.bits_per_byte:
        margins = [[predicted.value - predicted.low], [predicted.high - predicted.value]]
        axes.errorbar(report.flops, predicted.value, margins, fmt="s", capsize=5, label="the forecast")
    if real is not None:
        axes.plot(report.flops, real, "*", color="black", markersize=14, zorder=3, label="the real run")
    axes.set(xscale="log", xlabel="training FLOPs", ylabel="validation bits per byte")
    return _png(axes)
