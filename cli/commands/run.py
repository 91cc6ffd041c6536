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
from .status import benchmark_lines, describe_export, main_metrics


def demo(args: Namespace, show: Show) -> None:
    """Write the demo's text and recipe into the workspace, and run it."""
    from ...tasks.init_recipe import write_demo  # `run` itself needs none of its imports

    args.recipe = write_demo(Workspace(args.workspace).demo_dir)
    run(args, show)


def run(args: Namespace, show: Show) -> None:
    """Run the pipeline, or resume it. Under `--json`, a failure prints the run's status too."""
    recipe = load_recipe(args.recipe, args.set, Workspace(args.workspace))
    try:
        result = RunResult(**api.run(args.recipe, args.workspace, args.set))
    except BaseException:
        runs = (Workspace(args.workspace).run(stage.name) for stage in recipe.stages())
        if args.json and (begun := [run for run in runs if run.exists()]):
            args.context = dict(RunResult.of(begun))
        raise
    if result.export:
        show(result, _format_finished([*result.earlier, result], args.workspace))
    else:
        show(result, f"{result.name} was {result.message}")


def refresh(args: Namespace, show: Show) -> None:
    """Train on the new files, and show how each stage's refresh ended, and any new model."""
    recipe = load_recipe(args.recipe, args.set, Workspace(args.workspace))
    result = RefreshResult(**api.refresh(recipe, Workspace(args.workspace), retry=args.retry))
    stages = [result, *result.then]
    lines = [f"refresh of {own.name}: {stage.refresh}" for own, stage in zip(recipe.stages(), stages, strict=True)]
    if promoted := [stage for stage in stages if stage.refresh.outcome in ("first", "promoted")]:
        lines += ["", _format_finished(promoted, args.workspace)]
    show(result, "\n".join(lines))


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


def _ending_lines(status: RunStatus) -> list[str]:
    """Return where a run ended and, if there is more to say of them, which weights it exported."""
    ending = "finished" if status.step == status.steps else "stopped early, since it only got worse,"
    lines = [f"{status.name} {ending} at step {status.step:,}: {main_metrics(status.metrics)}"]
    exported = status.exported
    if exported and (exported.reason or exported.step != status.step):
        lines.append(f"exported {describe_export(exported)}")
    if exported and exported.caveat:
        lines.append(f"{exported.caveat}, so these scores are rough")
    return lines


def _format_finished(stages: Sequence[RunStatus], workspace: str | None) -> str:
    """Return each stage's metrics; then the last one's samples, where its model is, and how to try it."""
    status = stages[-1]
    flag = _workspace_flag(workspace)
    lines = [line for stage in stages for line in _ending_lines(stage)]
    lines += benchmark_lines(status)
    lines += [f"\n{sample_text(sample)}" for sample in status.samples]
    rows = [
        ["export", status.export or ""],
        ["registered", f"version {status.model_version} in MLflow" if status.model_version else "not yet"],
        ["try it", TASKS[status.task].try_it.format(shlex.quote(status.name)) + flag],
        ["open the UIs", f"lmkiln ui{flag}"],
    ]
    return "\n".join([*lines, "", table(rows)])
