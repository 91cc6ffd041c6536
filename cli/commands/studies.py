"""The commands that train many small runs: `sweep` and `forecast`."""

import shlex
import textwrap
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from ...errors import InputError, KilnError
from ...flows import api
from ...flows.server.connection import configure_prefect
from ...recipes.schema import Recipe
from ...storage.run.study import ForecastReport, Ranked, SweepReport
from ...storage.workspace import Workspace
from ...tasks.runs.check import Part, check
from ...tasks.runs.fork import plan_sibling
from ...tasks.runs.spec import fork_named_by, load_recipe, resolve_new
from ...tasks.studies.ladder import check_forecastable
from ...tasks.studies.sweep import best_recipe_file, grid
from ...tasks.tracking.charts import describe
from ..output import Show, table


def _check(recipe: Recipe, workspace: Workspace) -> None:
    """Leave out the memory and the disk: the trials have other sizes, and may train on other machines."""
    check(resolve_new(recipe, workspace), Part.NEW_RUN | Part.TRAINING_PACKAGES | Part.MODEL)


def _study_pool(args: Namespace, recipe: Recipe, workspace: Workspace) -> str | None:
    """Deploy `train` on `--pool`, if that is given, and return the deployment's name."""
    if args.pool is None:
        if args.image or args.pool_type or args.job_variable:
            raise InputError("--image, --pool-type and --job-variable go with --pool")
        return None
    configure_prefect(workspace)  # Prefect reads its settings when it is imported
    from ...deployments.deploy import DeployOptions, deploy_for_study

    options = DeployOptions(args.pool, image=args.image, pool_type=args.pool_type, job_variable=args.job_variable)
    return deploy_for_study(recipe, workspace, options)


def sweep(args: Namespace, show: Show) -> None:
    """Run a sweep, or resume it, and show the ranking."""
    workspace = Workspace(args.workspace)
    recipe = load_recipe(args.recipe, args.set, workspace)
    settings = grid(recipe, args.over, args.seeds)
    output = best_recipe_file(recipe, args.output or f"{Path(args.recipe).name.removesuffix('.yaml')}-best.yaml")
    fork = fork_named_by(recipe, workspace)
    if fork and args.seeds > 1:
        raise InputError(f"--seeds: {fork.name} is a fork, so all of its runs have its parent's seed")
    for setting in settings:
        if fork:
            plan_sibling(fork, setting.recipe)
        else:
            _check(setting.recipe, workspace)
    options = {"over": args.over, "seeds": args.seeds, "output": str(output)}
    pool = _study_pool(args, recipe, workspace)
    report = SweepReport(**api.call_flow("studies.sweep", recipe, workspace, **options, train_deployment=pool))
    show(report, format_sweep(report))


def forecast(args: Namespace, show: Show) -> int:
    """Train a ladder, or resume it, and show its forecast. The exit status says whether it supports one."""
    workspace = Workspace(args.workspace)
    recipe = load_recipe(args.recipe, args.set, workspace)
    check_forecastable(recipe)
    if fork_named_by(recipe, workspace):
        raise InputError(f"{recipe.name} is a fork, and a forecast is for a run that starts from scratch")
    _check(recipe, workspace)
    options = {"share": args.share, "train_deployment": _study_pool(args, recipe, workspace)}
    report = ForecastReport(**api.call_flow("studies.forecast", recipe, workspace, **options))
    show(report, format_forecast(report))
    return 0 if report.bits_per_byte else KilnError.exit_status


def _paragraphs(texts: Sequence[str]) -> str:
    return "\n".join(textwrap.fill(text, 120, subsequent_indent="  ", break_on_hyphens=False) for text in texts)


def _ranking_row(entry: Ranked) -> list[str]:
    if entry.failure:
        return [describe(entry.setting), entry.outcome, "", "", ""]
    return [
        describe(entry.setting),
        f"{entry.bits_per_byte:.4f}",
        f"{entry.difference:+.4f}",
        "" if entry.low is None else f"{entry.low:+.4f} to {entry.high:+.4f}",
        " ".join(f"{value:.4f}" for value in entry.by_seed),
    ]


def format_sweep(report: SweepReport) -> str:
    """Return the ranking, the verdict, the warnings and failures, and where the files are."""
    rows = [["setting", "bits/byte", "to the best", "97.5% interval", "by seed"], *map(_ranking_row, report.ranking)]
    text = f"Scored on {decimal(report.text['bytes'])} that no run trained on."
    failures = [entry.failure for entry in report.ranking if entry.failure]
    places = [["best recipe", f"lmkiln run {shlex.quote(report.recipe)}"], ["chart", report.chart]]
    notes = _paragraphs([f"Verdict: {report.verdict}.", text, *report.warnings, *failures])
    return "\n\n".join([table(rows, right=(1, 2)), notes, table(places)])


def format_forecast(report: ForecastReport) -> str:
    """Return the ladder, the forecast, the best size and the warnings."""
    rows = [["width", "layers", "parameters", "tokens", "of the FLOPs", "bits/byte", "the law"]]
    for rung in report.ladder:
        sizes = [f"{size:,}" for size in (rung.width, rung.layers, rung.parameters, rung.tokens)]
        scores = ["-" if value is None else f"{value:.4f}" for value in (rung.bits_per_byte, rung.fitted)]
        rows.append([*sizes, f"{rung.flops / report.flops:.2%}", *scores])
    advice = [report.best_size.verdict] if report.best_size else []
    notes = _paragraphs([report.verdict, *advice, *report.warnings])
    return "\n\n".join([table(rows, right=range(7)), notes, f"chart  {report.chart}"])
