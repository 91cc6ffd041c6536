"""The commands that create and train runs: `demo`, `run`, `refresh` and `fork`."""

import shlex
from argparse import Namespace
from collections.abc import Sequence

from ...flows import api
from ...recipes.tasks import TASKS
from ...storage.formats.jsonl_log import sample_text
from ...storage.workspace import Workspace
from ...tasks.runs.fork import plan_fork
from ...tasks.runs.spec import load_recipe
from ...tasks.runs.status import RefreshResult, RunResult, RunStatus, describe
from ..output import Show, table
from .status import benchmark_lines, main_metrics


def demo(args: Namespace, show: Show) -> None:
    """Write the demo's text and recipe into the workspace, and run it."""
    from ...tasks.init_recipe import write_demo  # `run` itself needs none of its imports

    args.recipe = write_demo(Workspace(args.workspace).demo_dir)
    run(args, show)


def run(args: Namespace, show: Show) -> None:
    """Run the pipeline, or resume it. Under `--json`, a failure prints the run's status too."""
    recipe = load_recipe(args.recipe, args.set, Workspace(args.workspace))
    try:
        result = RunResult(**api.run(recipe, args.workspace))
    except BaseException:
        runs = (Workspace(args.workspace).run(stage.name) for stage in recipe.stages())
        if args.json and (begun := [run for run in runs if run.exists()]):
            args.context = dict(RunResult.of(begun))
        raise
    show(result, _format_finished([*result.earlier, result], args.workspace))


def refresh(args: Namespace, show: Show) -> None:
    """Continue training on new files, and show the new model, or why there is none."""
    recipe = load_recipe(args.recipe, args.set, Workspace(args.workspace))
    result = RefreshResult(**api.refresh(recipe, Workspace(args.workspace)))
    if result.refresh.outcome in ("first", "promoted"):
        show(result, _format_finished([result, *result.then], args.workspace))
    else:
        stages = [f"{stage.name} has {stage.state}" for stage in result.then]
        show(result, "\n".join([f"the refresh of {recipe.name} was {result.refresh}", *stages]))


def fork(args: Namespace, show: Show) -> None:
    """Create a run that branches from a checkpoint of another, and show the command that trains it."""
    workspace = Workspace(args.workspace)
    plan = plan_fork(workspace.existing_run(args.run), args.name, args.step, args.set, args.skip)
    run = api.fork(plan, workspace)
    command = f"lmkiln run {shlex.quote(run.name)}{_workspace_flag(args.workspace)}"
    text = f"{run.name} branches from {plan.parent.name} at step {plan.step:,}. Train it: {command}"
    show(dict(describe(run), recipe=str(run.recipe_file)), text)


def _workspace_flag(workspace: str | None) -> str:
    """Return the `--workspace` option for a suggested command, if the user gave one."""
    return f" --workspace {shlex.quote(workspace)}" if workspace else ""


def _format_finished(stages: Sequence[RunStatus], workspace: str | None) -> str:
    """Return each stage's metrics; then the last one's samples, where its model is, and how to try it."""
    status = stages[-1]
    flag = _workspace_flag(workspace)
    lines = [f"{stage.name} finished at step {stage.step:,}: {main_metrics(stage.metrics)}" for stage in stages]
    lines += benchmark_lines(status)
    lines += [f"\n{sample_text(sample)}" for sample in status.samples]
    rows = [
        ["export", status.export or ""],
        ["registered", f"version {status.model_version} in MLflow" if status.model_version else "not yet"],
        ["try it", TASKS[status.task].try_it.format(shlex.quote(status.name)) + flag],
        ["open the UIs", f"lmkiln ui{flag}"],
    ]
    return "\n".join([*lines, "", table(rows)])
