"""The commands that create and train runs: `demo`, `run`, `refresh` and `fork`."""

import shlex
from argparse import Namespace
from collections.abc import Sequence

from ...flows.results import ForkResult
from ...recipes.tasks import TASKS
from ...storage.formats.jsonl_log import sample_text
from ...storage.workspace import Workspace
from ...tasks.runs.status import RunStatus
from ..arguments import load_recipe
from ..output import Show, table
from .status import benchmark_lines, main_metrics


def demo(args: Namespace, show: Show) -> None:
    """Write the demo's text and recipe into the workspace, and run it."""
    from ...tasks.init_recipe import write_demo

    args.recipe = write_demo(Workspace(args.workspace).demo_dir)
    run(args, show)


def run(args: Namespace, show: Show) -> None:
    """Run the pipeline, or resume it. Under `--json`, a failure prints the run's status too."""
    recipe = load_recipe(args)
    from ...flows import api
    from ...flows.results import run_result

    try:
        result = api.run(recipe, args.workspace)
    except BaseException:
        runs = (Workspace(args.workspace).run(stage.name) for stage in recipe.stages())
        if args.json and (begun := [run for run in runs if run.exists()]):
            args.context = run_result(begun)
        raise
    show(result, format_finished_run(result, args.workspace, result["earlier"]))


def refresh(args: Namespace, show: Show) -> None:
    """Continue training on new files, and show the new model, or why there is none."""
    recipe = load_recipe(args)
    from ...flows import api
    from ...tasks.runs.lineage import format_outcome

    result = api.refresh(recipe, args.workspace)
    if result["refresh"]["outcome"] in ("first", "promoted"):
        *earlier, last = [result, *result["then"]]
        show(result, format_finished_run(last, args.workspace, earlier))
    else:
        stages = "".join(f"\n{stage['name']} has {stage['state']}" for stage in result["then"])
        show(result, f"the refresh of {recipe.name} was {format_outcome(result['refresh'])}{stages}")


def fork(args: Namespace, show: Show) -> None:
    """Create a run that branches from a checkpoint of another."""
    from ...flows import api

    result = api.fork(args.run, args.name, args.workspace, step=args.step, overrides=args.set, skip=args.skip)
    show(result, format_new_fork(result, args.workspace))


def _workspace_flag(workspace: str | None) -> str:
    """Return the `--workspace` option for a suggested command, if the user gave one."""
    return f" --workspace {shlex.quote(workspace)}" if workspace else ""


def format_finished_run(status: RunStatus, workspace: str | None, earlier: Sequence[RunStatus] = ()) -> str:
    """Return a finished run's metrics and samples, where its model is, and how to try it."""
    flag = _workspace_flag(workspace)
    lines = [
        f"{stage['name']} finished at step {stage['step']:,}: {main_metrics(stage['metrics'])}"
        for stage in (*earlier, status)
    ]
    lines += benchmark_lines(status)
    lines += [f"\n{sample_text(sample)}" for sample in status["samples"]]
    rows = [
        ["export", status["export"] or ""],
        ["registered", f"version {status['model_version']} in MLflow" if status["model_version"] else "not yet"],
        ["try it", TASKS[status["task"]].try_it.format(shlex.quote(status["name"])) + flag],
        ["open the UIs", f"lmkiln ui{flag}"],
    ]
    return "\n".join([*lines, "", table(rows)])


def format_new_fork(result: ForkResult, workspace: str | None) -> str:
    """Return where a fork branches from, and the command that trains it."""
    parent = result["parent"]
    assert parent is not None
    command = f"lmkiln run {shlex.quote(result['name'])}{_workspace_flag(workspace)}"
    return f"{result['name']} branches from {parent['name']} at step {result['step']:,}. Train it: {command}"
