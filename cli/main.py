"""The entry point: arguments in; one result, or one message, and an exit status out."""

import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from ..errors import KilnError, Stopped
from .parser import build_parser


class Interrupted(BaseException):
    """A signal asked the command to stop. No `except Exception` on the way out may swallow that."""


def _interrupt(number: int, _: object) -> NoReturn:
    raise Interrupted(signal.Signals(number).name)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    args = build_parser().parse_args(argv)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, _interrupt)

    # Standard output is for the result alone, whatever a library, a user's filter or a child process prints.
    results = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)

    def show(result: dict[str, Any], text: str) -> None:
        print(json.dumps(result) if args.json else render.printable(text), file=results, flush=True)

    try:
        from . import commands, render

        render.log_to_terminal()
        sys.exit(getattr(commands, args.command)(args, show) or 0)
    except KilnError as error:
        message, status = str(error), error.exit_status
    except Interrupted as error:
        message, status = f"stopped by {error}. The same command goes on from here", Stopped.exit_status
    except BrokenPipeError:
        os._exit(1)
    except OSError as error:
        message, status = str(error), 1
    logging.getLogger("lmkiln").error(message)
    if args.json:
        print(json.dumps({**args.context, "error": message}), file=results, flush=True)
    sys.exit(status)
