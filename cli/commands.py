"""A function for each command. Each imports what it needs, since torch and Prefect take seconds to load.

A command takes the parsed arguments and `show`, which prints its result. It may return an exit status. What it puts
in `args.context` is printed beside the error, if it fails under `--json`.
"""

import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError, Interrupted, KilnError
from ..recipes.fields import JsonDict
from ..recipes.schema import Recipe
from ..recipes.training import SamplingConfig
from ..storage.formats import messages
from ..storage.workspace import Workspace
from . import render, render_scores, render_studies
from .parser import build_parser

if TYPE_CHECKING:
    from ..modeling.inference import TrainedModel
    from ..tasks.evaluate.benchmarks import BenchmarkOptions

Show = Callable[[Mapping[str, object], str], None]
"""Takes a result as JSON and as text, and prints the one that the user asked for."""


def _load_recipe(args: Namespace) -> Recipe:
    """Return the recipe that RECIPE names, with `--set` applied: a file, or a run's stored recipe by name or path."""
    path = Path(args.recipe)
    workspace = Workspace(args.workspace)
    run = workspace.run(path.resolve().parent.name if path.is_file() else str(args.recipe))
    if run.exists() and (not path.is_file() or path.resolve() == run.recipe_file.resolve()):
        from ..tasks.runs.resume import require_not_renamed

        require_not_renamed(run)
        return run.located_recipe().with_overrides(args.set)
    return Recipe.load(path, args.set)


def _load_model(args: Namespace, device: str | None = None) -> "TrainedModel":
    """Return the model that RUN names: a run, or an exported folder."""
    from ..modeling.inference import load

    options = {"checkpoint": args.checkpoint, "base": args.base, "precision": getattr(args, "precision", None)}
    return load(args.run, args.workspace, device=device or args.device, **options)


def demo(args: Namespace, show: Show) -> None:
    """Write the demo's text and recipe into the workspace, and run it."""
    from ..tasks.init_recipe import write_demo

    args.recipe = write_demo(Workspace(args.workspace).demo_dir)
    run(args, show)


def init(args: Namespace, show: Show) -> None:
    """Write a recipe file: a bundled one, or one for the given files."""
    from ..tasks import init_recipe

    output = Path(args.output)
    if output.exists():
        raise InputError(f"{output} exists; remove it, or give another --output")
    if bool(args.paths) == bool(args.recipe) or (
        args.recipe and (args.name or args.encoding or args.format or args.base or args.minutes or args.on)
    ):
        names = ", ".join(init_recipe.bundled_names())
        raise InputError(f"give either files to train on, or --recipe with one of {names}")
    if (args.lora or args.quantize) and not args.base:
        raise InputError("--lora and --quantize need a model to fine-tune: give --base")
    if args.recipe:
        recipe = init_recipe.NewRecipe(init_recipe.bundled(args.recipe), [])
    else:
        base = init_recipe.base_section(args.base, lora=args.lora, quantize=args.quantize) if args.base else None
        source_keys = {key: value for key in ("encoding", "format") if (value := getattr(args, key))}
        recipe = init_recipe.for_files(
            args.paths,
            output.parent,
            Workspace(args.workspace),
            name=args.name,
            task=args.task,
            base=base,
            minutes=args.minutes,
            on=args.on,
            **source_keys,
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(recipe.text, encoding="utf-8")
    result = {"recipe": str(output.resolve()), "findings": recipe.findings}
    show(result, render.new_recipe(output, recipe.text, recipe.findings))


def plan(args: Namespace, show: Show) -> int:
    """Show what `run` would do and need. The exit status says whether there are problems."""
    args.context = {"stages": [], "parameters": None}
    try:
        recipe = _load_recipe(args)
    except InputError as error:
        args.context["problems"] = [str(error)]
        raise
    from ..tasks.runs.plan import plan

    report = plan(recipe, Workspace(args.workspace), args.on)
    show(report, render.plan(report))
    for problem in report["problems"]:
        render.log.error(problem)
    return InputError.exit_status if report["problems"] else 0


def prepare(args: Namespace, show: Show) -> None:
    """Run the data stage, and show its report."""
    recipe = _load_recipe(args)
    from ..flows import api

    result = api.prepare(recipe, args.workspace, rebuild=args.rebuild)
    show(result, render.data_report(result))


def run(args: Namespace, show: Show) -> None:
    """Run the pipeline, or resume it. Under `--json`, a failure prints the run's status too."""
    recipe = _load_recipe(args)
    from ..flows import api
    from ..flows.results import run_result

    try:
        result = api.run(recipe, args.workspace)
    except BaseException:
        runs = (Workspace(args.workspace).run(stage.name) for stage in recipe.stages())
        if args.json and (begun := [run for run in runs if run.exists()]):
            args.context = run_result(begun)
        raise
    show(result, render.finished_run(result, args.workspace, result["earlier"]))


def refresh(args: Namespace, show: Show) -> None:
    """Continue training on new files, and show the new model, or why there is none."""
    recipe = _load_recipe(args)
    from ..flows import api
    from ..tasks.runs.lineage import format_outcome

    result = api.refresh(recipe, args.workspace)
    if result["refresh"]["outcome"] in ("first", "promoted"):
        *earlier, last = [result, *result["then"]]
        show(result, render.finished_run(last, args.workspace, earlier))
    else:
        stages = "".join(f"\n{stage['name']} has {stage['state']}" for stage in result["then"])
        show(result, f"the refresh of {recipe.name} was {format_outcome(result['refresh'])}{stages}")


def _study_pool(args: Namespace, recipe: Recipe, workspace: Workspace) -> str | None:
    """Deploy `train` on `--pool`, if that is given, and return the deployment's name."""
    if args.pool is None:
        if args.image or args.pool_type or args.job_variable:
            raise InputError("--image, --pool-type and --job-variable go with --pool")
        return None
    from ..deployments.deploy import DeployOptions, deploy_for_study

    options = DeployOptions(args.pool, image=args.image, pool_type=args.pool_type, job_variable=args.job_variable)
    return deploy_for_study(recipe, workspace, options)


def sweep(args: Namespace, show: Show) -> None:
    """Run a sweep, or resume it, and show the ranking."""
    recipe = _load_recipe(args)
    output = args.output or f"{Path(args.recipe).name.removesuffix('.yaml')}-best.yaml"
    from ..flows import api

    workspace = Workspace(args.workspace)
    report = api.sweep(recipe, workspace, args.over, args.seeds, output, partial(_study_pool, args, recipe, workspace))
    show(report, render_studies.sweep(report))


def forecast(args: Namespace, show: Show) -> int:
    """Train a ladder, or resume it, and show its forecast. The exit status says whether it supports one."""
    recipe = _load_recipe(args)
    from ..flows import api

    workspace = Workspace(args.workspace)
    report = api.forecast(recipe, workspace, args.share, partial(_study_pool, args, recipe, workspace))
    show(report, render_studies.forecast(report))
    return 0 if report["bits_per_byte"] else KilnError.exit_status


def deploy(args: Namespace, show: Show) -> None:
    """Register the recipe's flows as Prefect deployments."""
    from ..deployments.deploy import DeployOptions, deploy

    options = DeployOptions(**{field.name: getattr(args, field.name) for field in fields(DeployOptions)})
    result = deploy(Path(args.recipe), Workspace(args.workspace), args.set, options)
    show(result, render.deployments(result))


def worker(args: Namespace, show: Show) -> None:
    """Replace this process with a Prefect worker."""
    from ..deployments.worker import become_worker

    become_worker(Workspace(args.workspace), args.pool, args.limit)


def status(args: Namespace, show: Show) -> None:
    """Show one run with its attempts, or a line for each run."""
    from ..tasks.runs.status import describe

    workspace = Workspace(args.workspace)
    if args.run:
        result = describe(workspace.existing_run(args.run))
        show(result, render.run_status(result))
    else:
        statuses = [describe(run) for run in workspace.runs()]
        refreshes = {
            name: last for name in workspace.refreshed_names() if (last := workspace.last_refresh(name).read())
        }
        show({"runs": statuses, "refreshes": refreshes}, render.run_table(statuses, refreshes, workspace.location))


def logs(args: Namespace, show: Show) -> None:
    """Show a run's logs. As text, each line is shown as it comes."""
    from ..tasks.manage.logs import read_logs, wait_for_creation

    workspace = Workspace(args.workspace)
    if args.follow:
        wait_for_creation(args.run, workspace)
    lines = read_logs(workspace.existing_run(args.run), follow=args.follow)
    if args.json:
        show({"lines": list(lines)}, "")
    for line in lines:
        show({}, line)


def stop(args: Namespace, show: Show) -> None:
    """Have a run save and stop, and show where it stands."""
    from ..tasks.manage.stop import run_to_stop, stop_run
    from ..tasks.runs.status import describe

    run = run_to_stop(args.run, Workspace(args.workspace))
    stop_run(run)
    result = describe(run)
    show(result, f"{run.name}: {result['state']} at step {result['step']:,}")


def delete(args: Namespace, show: Show) -> None:
    """List a run's files; with `--yes`, delete them."""
    from ..tasks.manage.delete import delete_run

    workspace = Workspace(args.workspace)
    report = delete_run(workspace.existing_run(args.run), workspace, delete=args.yes)
    show(report, render.gc_report(report))


def _read_input(name: str) -> str:
    """Return the text of a UTF-8 file or, for `-`, of standard input."""
    try:
        return (sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()).decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        problem = getattr(error, "strerror", "not UTF-8 text; save it as UTF-8")
        raise InputError(f"{'standard input' if name == '-' else name}: {problem}") from None


def _read_tools(argument: str) -> list[JsonDict]:
    """Return the tools in a JSON file, or in the argument itself."""
    try:
        return messages.read_tools(argument if argument.lstrip().startswith(("[", "{")) else _read_input(argument))
    except messages.Malformed as error:
        raise InputError(f"--tools: give a JSON list of functions; {error}") from None


def _sampling(args: Namespace) -> JsonDict:
    return {key: value for key in SamplingConfig.model_fields if (value := getattr(args, key)) is not None}


def chat(args: Namespace, show: Show) -> None:
    """Hold a conversation. Under `--json`, the replies stream to standard error, and the turns are shown at the end."""
    from ..modeling.chat import ChatSession
    from .chat import converse

    session = ChatSession(_load_model(args), args.system, _sampling(args))
    converse(session, sys.stderr if args.json else args.stdout)
    if args.json:
        show({"turns": [turn.message() for turn in session.turns]}, "")


def generate(args: Namespace, show: Show) -> None:
    """Show a model's continuation of the prompt, or its reply."""
    if args.prompt == "-" and not sys.stdin.isatty():  # with nothing there, the dash itself is the prompt
        args.prompt = _read_input("-").replace("\r\n", "\n").removesuffix("\n") or "-"
    turns = [{"role": "system", "content": args.system}, {"role": "user", "content": args.prompt}]
    tools = _read_tools(args.tools) if args.tools else None
    model = _load_model(args)
    completion = model.generate(args.prompt if args.system is None else turns, tools=tools, **_sampling(args))
    text = args.prompt + completion if model.objective.continues_prompt else completion
    calls = [{"name": call.name, "arguments": call.arguments} for call in messages.find_calls(completion) if tools]
    show({"prompt": args.prompt, "completion": completion, "text": text, "tool_calls": calls}, text)


def translate(args: Namespace, show: Show) -> None:
    """Show a translation for each line of a file, or of standard input."""
    text = _read_input(args.file)
    lines = text.removesuffix("\n").split("\n") if text else []
    translations = _load_model(args).translate(lines, beam=args.beam, batch_size=args.batch_size)
    if lines or args.json:
        show({"translations": translations}, "\n".join(translations))


def _benchmark_options(args: Namespace) -> "BenchmarkOptions":
    from ..tasks.evaluate.benchmarks import BenchmarkOptions

    return BenchmarkOptions(args.benchmark, args.shots, args.seed, args.limit)


def eval(args: Namespace, show: Show) -> None:
    """Score a model on its validation split, or on the given files and benchmarks."""
    from ..tasks.evaluate.models import load_model
    from ..tasks.evaluate.score import score

    workspace = Workspace(args.workspace)
    options = {key: getattr(args, key) for key in ("checkpoint", "base", "device", "precision")}
    model = load_model(args.run, workspace, **options)
    answers_file = Path(args.answers) if args.answers else None
    report = score(model, workspace, args.data, args.max_tokens, _benchmark_options(args), answers_file)
    show(report, render_scores.scores(report))


def compare(args: Namespace, show: Show) -> None:
    """Show what differs between models, and which is better."""
    from ..tasks.evaluate.compare import compare
    from ..tasks.evaluate.models import load_model

    workspace = Workspace(args.workspace)
    load = partial(load_model, workspace=workspace, device=args.device, precision=args.precision)
    report = compare(args.models, load, workspace, args.data, _benchmark_options(args), args.max_tokens)
    show(report, render_scores.comparison(report))


def export(args: Namespace, show: Show) -> None:
    """Write a model as a folder that transformers loads, or as GGUF, and upload it if asked."""
    if "://" in args.folder:
        raise InputError("export writes a folder of this machine, and not a URL; upload that folder afterwards")
    if args.public and not args.push:
        raise InputError("--public goes with --push")
    if args.dtype == "q8_0" and args.format != "gguf":
        raise InputError("--dtype q8_0 goes with --format gguf")
    folder = Path(args.folder).resolve()
    if folder.is_relative_to(Workspace(args.workspace).runs_dir.resolve()):
        raise InputError(f"{folder} is among the runs' own folders; give another")
    from ..tasks.export import huggingface, push

    repo = push.Repo(args.push, public=args.public) if args.push else None
    model = _load_model(args, "cpu")
    if args.format == "gguf":
        from ..tasks.export import gguf

        paths = gguf.export(model, folder, args.dtype or "fp16")
    else:
        huggingface.export(model, folder, merge=args.merge, dtype=args.dtype)
        paths = sorted(folder.iterdir())
    weights = model.metadata.run
    args.context = {"export": str(folder), "files": list(map(str, paths)), **weights.model_dump(exclude_unset=True)}
    text = f"{weights.name} at step {weights.step:,} is in {paths[0] if args.format == 'gguf' else folder}"
    url = repo.upload(paths, f"{weights.name} at step {weights.step}") if repo else None
    show(args.context | {"url": url}, f"{text}, and at {url}" if url else text)


def batch(args: Namespace, show: Show) -> None:
    """Show the text of one training step, and where each piece comes from."""
    from ..tasks.runs.inspect_batch import inspect_batch

    report = inspect_batch(Workspace(args.workspace).existing_run(args.run), args.step)
    show(report, render.batch(report))


def fork(args: Namespace, show: Show) -> None:
    """Create a run that branches from a checkpoint of another."""
    from ..flows import api

    result = api.fork(args.run, args.name, args.workspace, step=args.step, overrides=args.set, skip=args.skip)
    show(result, render.new_fork(result, args.workspace))


def gc(args: Namespace, show: Show) -> int:
    """List what no run needs; with `--yes`, delete it. The exit status says whether damage is left."""
    from ..tasks.manage.gc import collect

    report = collect(Workspace(args.workspace), delete=args.yes, verify=args.verify, keep_days=args.keep_days)
    show(report, render.gc_report(report))
    removed = {item["path"] for item in report["items"]} if args.yes else set()
    return KilnError.exit_status if report["damaged"].keys() - removed else 0


def repair(args: Namespace, show: Show) -> int:
    """Replace damaged databases, and fill MLflow from the runs."""
    from ..flows.server.processes import running_uis
    from ..tasks.manage.repair import repair

    workspace = Workspace(args.workspace)
    if running_uis(workspace):
        raise InputError("`lmkiln ui` has the databases open; end it first")
    report = repair(workspace)
    show(report, render.repair_report(report))
    return KilnError.exit_status if report["unsent"] else 0


def completion(args: Namespace, show: Show) -> None:
    """Show the script that completes commands and options in a shell."""
    import shtab

    script = shtab.complete(build_parser(), args.shell)
    show({"script": script}, script)


def ui(args: Namespace, show: Show) -> None:
    """Serve the Prefect and MLflow UIs until interrupted."""
    from ..flows.server.ui import serve

    def show_urls(urls: dict[str, str]) -> None:
        show(urls, f"Prefect  {urls['prefect']}\nMLflow   {urls['runs']}")

    try:
        serve(Workspace(args.workspace), args.host, args.prefect_port, args.mlflow_port, show_urls)
    except Interrupted:  # the usual way to end it
        return


def join(args: Namespace, show: Show) -> None:
    """Run one further node's ranks for a multi-node run, until the run ends."""
    from ..tasks.launch import signals, supervisor
    from ..tasks.runs.status import describe

    workspace = Workspace(args.workspace)
    run = workspace.run(args.run)
    render.log.info("waiting for %s in %s", args.run, workspace.location)
    with signals.deferred() as request:
        supervisor.join(run, args.node, lambda: request.received is not None)
    result = describe(run)
    if result["state"] != "finished":
        raise KilnError(f"{args.run} has {result['state']}; `lmkiln status` says why")
    show(result, render.run_status(result))
