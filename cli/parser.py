"""The command line. It imports nothing heavy, so that `--help` is quick."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable

from ..recipes.tasks import TASKS
from ..version import __version__

_DEVICES = ("cpu", "cuda")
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


def _dtype(text: str) -> str:
    """Take GGUF's and torch's spellings too."""
    spellings = {"f32": "fp32", "float32": "fp32", "f16": "fp16", "float16": "fp16", "bfloat16": "bf16"}
    return spellings.get(text.lower(), text.lower())


def _step_range(text: str) -> tuple[int, int]:
    """Parse `A:B` into its first and last step."""
    first, _, last = text.partition(":")
    return _positive_int(first), _positive_int(last)


def build_parser() -> ArgumentParser:
    """Return the parser. Each subcommand has a function of the same name in `commands`."""
    parser = ArgumentParser(prog="lmkiln", description="One recipe file from raw text to a trained, registered model.")
    parser.add_argument("--version", action="version", version=f"lmkiln {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, recipe: bool = False, model: bool = False) -> ArgumentParser:
        """Add a subcommand with the common options, and with those for naming a `recipe` or a `model`."""
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(context={})  # the fields that `--json` prints beside an error
        if recipe:
            sub.add_argument("recipe", nargs="?", default="recipe.yaml", metavar="RECIPE", help="default: recipe.yaml")
        if recipe or name in ("demo", "fork"):
            sub.add_argument(
                "--set", action="append", default=[], metavar="KEY=VALUE", help="override a key of the recipe"
            )
        if model:
            last_kinds = "a model's folder, or a Hub name" if name == "eval" else "or a model's folder"
            sub.add_argument("run", metavar="RUN", help=f"a run's name, NAME@champion, {last_kinds}")
            sub.add_argument("--checkpoint", metavar="WHICH", help="latest (the default), best, or a step")
            sub.add_argument("--device", choices=_DEVICES, help="default: a GPU if there is one")
            sub.add_argument("--base", metavar="DIR", help="the base of exported adapters, if it has moved")
        if model and name != "export":
            sub.add_argument("--precision", choices=_PRECISIONS, help="default: bf16 on a GPU, else fp32")
        sub.add_argument("--workspace", metavar="DIR", help=_WORKSPACE_HELP)
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        return sub

    command("demo", "train a small model on text that is already on this machine")

    init = command("init", "write recipe.yaml: fitted to some files, or a copy of a bundled recipe")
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
    init.add_argument("--output", default="recipe.yaml", metavar="FILE", help="default: recipe.yaml")

    plan = command("plan", "check the recipe and change nothing: what would run, why, and what it needs", recipe=True)
    plan.add_argument("--on", metavar="GPUS", help="plan for other machines, such as 8xH100 or 2x48GB,360TFLOPS")

    prepare = command("prepare", "run the data stage alone", recipe=True)
    prepare.add_argument("--rebuild", action="store_true", help="ignore the cache")

    command("run", "prepare, train, export and register; the same command resumes", recipe=True)

    status = command("status", "show all runs, or the story of one")
    status.add_argument("run", nargs="?", metavar="RUN")

    logs = command("logs", "print what a run's processes have said, attempt by attempt")
    logs.add_argument("run", metavar="RUN")
    logs.add_argument("--follow", "-f", action="store_true", help="go on for as long as the run does")

    stop = command("stop", "have a run save and stop, from any machine that sees the workspace")
    stop.add_argument("run", metavar="RUN")

    delete = command("delete", "list a run's files, and their size")
    delete.add_argument("run", metavar="RUN")
    delete.add_argument("--yes", action="store_true", help="delete them")

    generate = command("generate", "continue a prompt, or reply to it", model=True)
    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    generate.add_argument("--tools", metavar="FILE", help="a JSON list of the functions that it may call; or that list")
    chat = command("chat", "talk with a model; Ctrl-C ends a reply, and Ctrl-D the conversation", model=True)
    for sampling, length_help in ((generate, "default: 64"), (chat, "of a reply; default: what the context holds")):
        sampling.add_argument("--system", metavar="TEXT", help="a system message, for a model trained on conversations")
        sampling.add_argument("--max-new-tokens", "--max-tokens", type=_positive_int, metavar="N", help=length_help)
        sampling.add_argument(
            "--temperature", type=float, metavar="T", help="0 takes the likeliest token; default: 0.8"
        )
        sampling.add_argument("--top-k", type=int, metavar="K", help="0 for all; default: 50")
        sampling.add_argument("--top-p", type=float, metavar="P", help="default: 1")
        sampling.add_argument("--repetition-penalty", type=float, metavar="R", help="default: 1, which is none")
        sampling.add_argument("--seed", type=int, help="default: 0")

    translate = command("translate", "write a translation for each line of a file or of standard input", model=True)
    translate.add_argument("file", nargs="?", default="-", metavar="FILE", help="UTF-8; default: standard input")
    translate.add_argument(
        "--beam", type=_positive_int, metavar="N", help="1 is greedy; default: the recipe's eval.beam"
    )
    translate.add_argument("--batch-size", type=_positive_int, default=64, metavar="N", help="default: 64")

    evaluate = command("eval", "score a model on its validation text, on files, or on benchmarks", model=True)
    evaluate.add_argument(
        "--answers", metavar="FILE", help="write each question's log-likelihoods there, as JSON Lines"
    )

    compare = command("compare", "say what differs between models, and which is better on the same text")
    compare.add_argument("models", nargs="+", metavar="MODEL", help="runs, folders or Hub names")
    compare.add_argument("--device", choices=_DEVICES, help="default: a GPU if there is one")
    compare.add_argument("--precision", choices=_PRECISIONS, help="default: bf16 on a GPU, else fp32")

    for scoring, tokens_help in ((evaluate, "default: the recipe's eval.max_tokens"), (compare, "default: 250,000")):
        files_help = "files, folders or globs to score"
        scoring.add_argument("--data", nargs="+", action="extend", default=[], metavar="PATH", help=files_help)
        scoring.add_argument("--max-tokens", type=_positive_int, metavar="N", help=f"of text; {tokens_help}")
        scoring.add_argument(
            "--benchmark",
            nargs="+",
            action="extend",
            default=[],
            metavar="NAME[=FILE]",
            help="a built-in benchmark such as lambada or arc_easy, one of the run's, or a file",
        )
        scoring.add_argument(
            "--shots", type=_whole_number, metavar="N", help="answered questions before each; default: the run's, or 0"
        )
        scoring.add_argument("--seed", type=_whole_number, help="chooses the shots; default: 0")
        scoring.add_argument("--limit", type=_positive_int, metavar="N", help="score a fixed part of so many questions")

    sweep = command("sweep", "train a run for each setting and seed, and rank the settings", recipe=True)
    sweep.add_argument(
        "--over", nargs="+", action="extend", required=True, metavar="KEY=A,B", help="a key and its values; all combine"
    )
    sweep.add_argument("--seeds", type=_positive_int, default=1, metavar="N", help="for each setting; default: 1")
    sweep.add_argument("--output", metavar="NAME", help="the best recipe's file, beside RECIPE; default: its name-best")

    forecast = command("forecast", "train small models, and predict the recipe's bits per byte", recipe=True)
    forecast.add_argument("--share", type=_number_up_to(1), default=0.1, help="of the run's FLOPs; default: 0.1")

    export = command("export", "write a model for transformers, or for llama.cpp", model=True)
    export.add_argument("folder", metavar="DIR")
    export.add_argument("--merge", action="store_true", help="add the adapters into their base, for a whole model")
    export.add_argument("--format", choices=("transformers", "gguf"), default="transformers", help="gguf merges too")
    export.add_argument(
        "--dtype", type=_dtype, choices=(*_PRECISIONS, "q8_0"), help="default: as trained, or fp16 for gguf"
    )
    export.add_argument("--push", metavar="REPO", help="also upload it to this repository on the Hub, such as me/model")
    export.add_argument("--public", action="store_true", help="let everyone see that repository")

    batch = command("batch", "print a step's text, with the source, file and line of each piece")
    batch.add_argument("run", metavar="RUN")
    batch.add_argument("step", type=_positive_int, metavar="STEP")

    fork = command("fork", "branch a new run from a checkpoint, with the optimizer intact")
    fork.add_argument("run", metavar="RUN")
    fork.add_argument("name", metavar="NAME")
    fork.add_argument("--step", type=int, metavar="N", help="a kept checkpoint; without it, they are listed")
    fork.add_argument("--skip", type=_step_range, metavar="A:B", help="leave out the batches of steps A to B")

    collect = command("gc", "list what no run needs, and its size")
    collect.add_argument("--yes", action="store_true", help="delete it")
    collect.add_argument("--verify", action="store_true", help="also hash every stored file again, to find damage")
    collect.add_argument(
        "--keep-days", type=_whole_number, default=30, metavar="N", help="of Prefect's history; default: 30"
    )

    command("repair", "set aside a damaged MLflow or Prefect database, and fill MLflow from the runs")

    ui = command("ui", "serve the Prefect and MLflow UIs of the workspace until interrupted")
    ui.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1. Neither UI has a login")
    ui.add_argument("--prefect-port", type=_positive_int, metavar="PORT", help="default: 4200, or a free one")
    ui.add_argument("--mlflow-port", type=_positive_int, metavar="PORT", help="default: 5000, or a free one")

    command("refresh", "train on from the champion on new files, and promote the result if it is better", recipe=True)

    deploy = command("deploy", "register the recipe's flows as Prefect deployments", recipe=True)
    deploy.add_argument("--pool", required=True, help="the work pool that trains; it is created if missing")
    deploy.add_argument("--data-pool", metavar="POOL", help="prepare data on this one, so that no GPU waits for it")
    deploy.add_argument("--cron", metavar="SCHEDULE", help="when to refresh, such as '0 2 * * *'")
    deploy.add_argument("--timezone", metavar="ZONE", help="of the schedule, such as Europe/Paris; default: UTC")
    for study in (sweep, forecast):
        study.add_argument("--pool", help="train on this work pool, and not on this machine")
    for pooled in (deploy, sweep, forecast):
        pooled.add_argument("--image", help="an image with lmkiln, for a Docker or a Kubernetes pool")
        pooled.add_argument(
            "--pool-type", choices=("kubernetes", "docker"), help="of a new pool for --image; default: kubernetes"
        )
        pooled.add_argument(
            "--job-variable", action="append", default=[], metavar="NAME=VALUE", help="such as namespace=ml or gpus=8"
        )
    deploy.add_argument("--notify", metavar="BLOCK", help="tell this Prefect block of failures and refreshes")
    deploy.add_argument("--now", action="store_true", help="also start a run at once")

    worker = command("worker", "run a work pool's flows on this machine until interrupted")
    worker.add_argument("--pool", required=True)
    worker.add_argument("--limit", type=_positive_int, default=1, metavar="N", help="flow runs at once; default: 1")

    join = command("join", "lend this machine to a run on several nodes")
    join.add_argument("run", metavar="RUN")
    join.add_argument(
        "--node", type=_positive_int, default=1, metavar="N", help="from 1; the node of `lmkiln run` is 0"
    )

    completion = command("completion", "print a script that lets a shell complete lmkiln's commands")
    completion.add_argument("shell", choices=("bash", "zsh", "tcsh"))
    return parser
