"""The command line. It imports nothing heavy, so that `--help` is quick."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any

from ..recipes.tasks import TASKS
from ..version import __version__

_DEFAULT = "default: %(default)s"
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
_PRECISIONS = ("fp32", "bf16", "fp16")
_WORKSPACE_HELP = "a folder, or a bucket's s3://, gs:// or az:// URL; default: $LMKILN_WORKSPACE, or ./workspace"


def _positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _number_up_to(limit: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < float(text) <= limit:
            raise ArgumentTypeError(f"{text!r} is not a number above 0 and up to {limit:,}")
        return float(text)

    return number


def _step_range(text: str) -> tuple[int, int]:
    """Parse `A:B` into its first and last step."""
    first, _, last = text.partition(":")
    return _positive_int(first), _positive_int(last)


def _add_recipe(command: ArgumentParser) -> None:
    command.add_argument("recipe", nargs="?", default="recipe.yaml", metavar="RECIPE", help=_DEFAULT)
    _add_overrides(command)


def _add_overrides(command: ArgumentParser) -> None:
    command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key of the recipe")


def _add_run(command: ArgumentParser) -> None:
    command.add_argument("run", metavar="RUN")


def _add_model(command: ArgumentParser) -> None:
    command.add_argument("run", metavar="MODEL", help="a run's name, NAME@champion, a model's folder, or a Hub name")
    command.add_argument("--checkpoint", metavar="WHICH", help="latest, best, or a step; default: the export, if any")
    command.add_argument("--base", metavar="DIR", help="the base of exported adapters, if it has moved")
    command.add_argument("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")


def _add_precision(command: ArgumentParser) -> None:
    command.add_argument("--precision", choices=_PRECISIONS, help="default: bf16 on a GPU, else fp32")


def _add_sampling(command: ArgumentParser) -> None:
    command.add_argument("--system", metavar="TEXT", help="a system message, for a model trained on conversations")
    sampling = command.add_argument_group("sampling", "The defaults are the model's own, or those of eval.sampling.")
    sampling.add_argument("--max-new-tokens", type=_positive_int, metavar="N", help="chat goes on to the context's end")
    sampling.add_argument("--temperature", type=float, metavar="T", help="0 takes the likeliest token")
    sampling.add_argument("--top-k", type=int, metavar="K", help="0 for all")
    sampling.add_argument("--top-p", type=float, metavar="P", help="1 for all")
    sampling.add_argument("--repetition-penalty", type=float, metavar="R", help="1 is none")
    sampling.add_argument("--seed", type=int)


def _add_scoring(command: ArgumentParser) -> None:
    command.add_argument("--data", metavar="PATH", help="files, folders or globs to score", **_SEVERAL)
    command.add_argument("--max-tokens", type=_positive_int, metavar="N", help="score no more text than this")
    command.add_argument("--benchmark", metavar="NAME[=FILE]", help="built in, the run's own, or a file", **_SEVERAL)
    command.add_argument("--shots", type=_whole_number, metavar="N", help="answered questions before each one")
    command.add_argument("--seed", type=_whole_number, help="chooses the shots")
    command.add_argument("--limit", type=_positive_int, metavar="N", help="score a fixed part of so many questions")


def _add_containers(command: ArgumentParser) -> None:
    command.add_argument("--image", help="an image with lmkiln, for a Docker or a Kubernetes pool")
    command.add_argument("--pool-type", choices=("kubernetes", "docker"), help="of a new pool; default: kubernetes")
    command.add_argument("--job-variable", action="append", default=[], metavar="NAME=VALUE", help="such as gpus=8")


def _add_study(command: ArgumentParser) -> None:
    _add_recipe(command)
    command.add_argument("--pool", help="train on this work pool, and not on this machine")
    _add_containers(command)


def build_parser() -> ArgumentParser:
    """Return the parser of all commands."""
    parser = ArgumentParser(prog="lmkiln", description="One recipe file from raw text to a trained, registered model.")
    parser.add_argument("--version", action="version", version=f"lmkiln {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(function: str, summary: str, *options: Callable[[ArgumentParser], None]) -> ArgumentParser:
        """Add a command. `function` is `MODULE.NAME` in `commands/`, and the command has that function's name."""
        module, name = function.split(".")
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(module=module, context={})
        for add_options in options:
            add_options(sub)
        sub.add_argument("--workspace", metavar="DIR", help=_WORKSPACE_HELP)
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        return sub

    command("run.demo", "train a small model on text that is already on this machine", _add_overrides)
    init = command("init.init", "write recipe.yaml: fitted to some files, or a copy of a bundled recipe")
    init.add_argument("paths", nargs="*", metavar="PATH", help="files, folders or globs; each becomes a source")
    init.add_argument("--recipe", metavar="NAME", help="a bundled recipe")
    init.add_argument("--task", choices=tuple(TASKS), help="default: what the files hold")
    init.add_argument("--base", metavar="MODEL", help="fine-tune this model: a Hub name, a folder or a run")
    init.add_argument("--lora", action="store_true", help="train adapters, and not the whole base")
    init.add_argument("--quantize", action="store_true", help="train adapters over a base held in four bits")
    init.add_argument("--minutes", type=_number_up_to(10**6), metavar="M", help="size the model for this much time")
    init.add_argument("--on", metavar="GPUS", help="size it for other machines, such as 8xH100")
    init.add_argument("--name", help="the run's name")
    init.add_argument("--encoding", help="of the files, if not UTF-8")
    init.add_argument("--format", help="of the files, if their endings do not tell; `text` reads source code")
    init.add_argument("--output", default="recipe.yaml", metavar="FILE", help=_DEFAULT)
    plan = command("plan.plan", "check the recipe and change nothing: what would run, and what it needs", _add_recipe)
    plan.add_argument("--on", metavar="GPUS", help="plan for other machines, such as 8xH100 or 2x48GB,360TFLOPS")
    prepare = command("prepare.prepare", "run the data stage alone", _add_recipe)
    prepare.add_argument("--rebuild", action="store_true", help="ignore the cache")
    command("run.run", "prepare, train, export and register; the same command resumes", _add_recipe)

    status = command("status.status", "show all runs, or the story of one")
    status.add_argument("run", nargs="?", metavar="RUN")
    logs = command("running.logs", "print what a run's processes have said, attempt by attempt", _add_run)
    logs.add_argument("--follow", action="store_true", help="go on for as long as the run does")
    command("running.stop", "have a run save and stop, from any machine that sees the workspace", _add_run)
    join = command("running.join", "lend this machine to a run on several nodes", _add_run)
    join.add_argument("--node", type=_positive_int, default=1, metavar="N", help="from 1; `lmkiln run` is node 0")

    generating = (_add_model, _add_precision, _add_sampling)
    generate = command("models.generate", "continue a prompt, or reply to it", *generating)
    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    generate.add_argument("--tools", metavar="FILE", help="a JSON list of the functions that it may call; or that list")
    command("models.chat", "talk with a model; Ctrl-C ends a reply, and Ctrl-D the conversation", *generating)
    translate = command("models.translate", "translate each line of a file", _add_model, _add_precision)
    translate.add_argument("file", nargs="?", default="-", metavar="FILE", help="UTF-8; default: standard input")
    translate.add_argument("--beam", type=_positive_int, metavar="N", help="1 is greedy; default: the run's eval.beam")
    translate.add_argument("--batch-size", type=_positive_int, default=64, metavar="N", help=_DEFAULT)
    export = command("models.export", "write a model for transformers, or for llama.cpp", _add_model)
    export.add_argument("folder", metavar="DIR")
    export.add_argument("--merge", action="store_true", help="add the adapters into their base, for a whole model")
    export.add_argument("--format", choices=("transformers", "gguf"), default="transformers", help="gguf merges too")
    export.add_argument(
        "--dtype", choices=(*_PRECISIONS, "q8_0"), help="default: one that keeps 98%% of what was learnt"
    )
    export.add_argument("--push", metavar="REPO", help="also upload it to this repository on the Hub, such as me/model")
    export.add_argument("--public", action="store_true", help="let everyone see that repository")

    scoring = (_add_precision, _add_scoring)
    evaluate = command("scores.eval", "score a run or a Hub model on text or on benchmarks", _add_model, *scoring)
    evaluate.add_argument("--answers", metavar="FILE", help="write each question's log-likelihoods as JSON Lines")
    compare = command("scores.compare", "say what differs between models, and which is better", *scoring)
    compare.add_argument("models", nargs="+", metavar="MODEL", help="runs, folders or Hub names")
    compare.add_argument("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")
    sweep = command("studies.sweep", "train a run for each setting and seed, and rank the settings", _add_study)
    sweep.add_argument("--over", required=True, metavar="KEY=A,B", help="a key and its values; all combine", **_SEVERAL)
    sweep.add_argument("--seeds", type=_positive_int, default=1, metavar="N", help=f"for each setting; {_DEFAULT}")
    sweep.add_argument("--output", metavar="NAME", help="the best recipe's file, beside RECIPE; default: its name-best")
    forecast = command("studies.forecast", "train small models, and predict the recipe's bits per byte", _add_study)
    forecast.add_argument("--share", type=_number_up_to(1), default=0.1, help=f"of the run's FLOPs; {_DEFAULT}")

    batch = command("batch.batch", "print a step's text, with the source, file and line of each piece", _add_run)
    batch.add_argument("step", type=_positive_int, metavar="STEP")
    fork = command("run.fork", "branch a new run from a checkpoint, with its optimizer", _add_run, _add_overrides)
    fork.add_argument("name", metavar="NAME")
    fork.add_argument("--step", type=int, metavar="N", help="a kept checkpoint; without it, they are listed")
    fork.add_argument("--skip", type=_step_range, metavar="A:B", help="leave out the batches of steps A to B")
    delete = command("cleanup.delete", "list the files of a run or a study, and their size", _add_run)
    delete.add_argument("--yes", action="store_true", help="delete them")
    gc = command("cleanup.gc", "list what no run needs, and its size")
    gc.add_argument("--yes", action="store_true", help="delete it")
    gc.add_argument("--verify", action="store_true", help="also hash every stored file again, to find damage")
    gc.add_argument("--keep-checkpoints", action="store_true", help="leave finished runs their checkpoints, to fork")
    gc.add_argument("--keep-days", type=_whole_number, default=30, help=f"of Prefect's history; {_DEFAULT}")
    command("dashboards.repair", "mend damaged records and databases, and fill MLflow from the runs")
    ui = command("dashboards.ui", "serve the Prefect and MLflow UIs of the workspace until interrupted")
    ui.add_argument("--host", default="127.0.0.1", help=f"{_DEFAULT}. Neither UI has a login")
    ui.add_argument("--prefect-port", type=_positive_int, metavar="PORT", help="default: 4200, or a free one")
    ui.add_argument("--mlflow-port", type=_positive_int, metavar="PORT", help="default: 5000, or a free one")

    refresh = command("run.refresh", "train on the new files, and promote the result if it is better", _add_recipe)
    refresh.add_argument("--retry", action="store_true", help="look again at the files that were set aside")
    command("promote.promote", "make a finished run its model's champion, here and in the registry", _add_run)
    deploy = command("deploy.deploy", "register the recipe's flows with Prefect", _add_recipe, _add_containers)
    deploy.add_argument("--pool", required=True, help="the work pool that trains; it is created if missing")
    deploy.add_argument("--data-pool", metavar="POOL", help="prepare data on this one, so that no GPU waits for it")
    deploy.add_argument("--cron", metavar="SCHEDULE", help="when to refresh, such as '0 2 * * *'")
    deploy.add_argument("--timezone", metavar="ZONE", help="of the schedule, such as Europe/Paris; default: UTC")
    deploy.add_argument("--notify", metavar="BLOCK", help="tell this Prefect block of failures and refreshes")
    deploy.add_argument("--now", action="store_true", help="also start a run at once")
    worker = command("deploy.worker", "run a work pool's flows on this machine until interrupted")
    worker.add_argument("--pool", required=True)
    worker.add_argument("--limit", type=_positive_int, default=1, metavar="N", help=f"flow runs at once; {_DEFAULT}")
    completion = command("completion.completion", "print a script that lets a shell complete lmkiln's commands")
    completion.add_argument("shell", choices=("bash", "zsh", "tcsh"))
    return parser
