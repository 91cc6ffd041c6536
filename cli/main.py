"""The entry point: arguments in; one result, or one message, and an exit status out."""

import atexit
import gc
import json
import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NoReturn

from ..errors import Interrupted, KilnError, Stopped
from ..modeling.common import share_cores
from .parser import build_parser

# What the slow commands say first. Their imports alone take seconds.
_FIRST_WORDS = {
    "demo": "writing the demo's text and recipe",
    "init": "looking at the files",
    **dict.fromkeys(("plan", "prepare", "run", "refresh", "deploy", "sweep", "forecast"), "checking the recipe"),
    **dict.fromkeys(("generate", "chat", "translate", "eval", "export"), "loading the model"),
    **dict.fromkeys(("batch", "fork"), "opening the run"),
    **dict.fromkeys(("ui", "worker", "repair"), "opening the workspace"),
}


def run_command(args: Namespace, show: Callable[[object, str], None]) -> int:
    """Import the module of the parsed command, run the command, and return its exit status."""
    module = import_module(f".commands.{args.module}", __package__)
    return getattr(module, args.command)(args, show) or 0


def _record_fields(record: Any) -> Any:
    """Return a pydantic record in a result as plain JSON values."""
    return record.model_dump(mode="json")


def _raise_interrupted(number: int, _: object) -> NoReturn:
    raise Interrupted(signal.Signals(number).name)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run one command and exit. An expected failure is shown as a message, with no traceback."""
    args = build_parser().parse_args(argv)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, _raise_interrupted)
    share_cores()
    gc.set_threshold(50_000)  # at the usual 700, collections take a fifth of the time of the imports
    atexit.register(gc.freeze)  # or the interpreter spends half a second collecting the libraries' objects

    # Standard output is for the result alone, whatever a library, a user's filter or a child process prints.
    stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    args.stdout = stdout  # for a result that streams

    def show(result: object, text: str) -> None:
        shown = json.dumps(result, default=_record_fields) if args.json else output.printable(text)
        print(shown, file=stdout, flush=True)

    try:
        if args.command in _FIRST_WORDS:
            print(_FIRST_WORDS[args.command], file=sys.stderr, flush=True)
        from . import output  # only after the first words: it loads pydantic and rich

        output.log_to_terminal()
        sys.exit(run_command(args, show))
    except Stopped as error:
        message = f"{error}. The same command goes on from here"
        exit_status = error.exit_status
    except KilnError as error:
        message = str(error)
        exit_status = error.exit_status
    except Interrupted as error:
        message = f"stopped by {error}. The same command goes on from here"
        exit_status = Stopped.exit_status
    except BrokenPipeError:
        os._exit(1)
    except OSError as error:
        from ..storage import files

        message = str(files.disk_full(error.filename or "the workspace") if files.is_disk_full(error) else error)
        exit_status = 1
    logging.getLogger("lmkiln").log(logging.INFO if exit_status == Stopped.exit_status else logging.ERROR, message)
    if args.json:
        try:
            show({**args.context, "error": message}, "")
        except OSError:  # nobody is reading any more
            os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())
    sys.exit(exit_status)
