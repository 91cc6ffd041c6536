"""The terminal of `lmkiln chat`: line editing, streaming, and Ctrl-C."""

import readline
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from ..errors import InputError, Interrupted
from ..modeling.chat_session import ChatSession
from .output import log, printable


@contextmanager
def _noting_ctrl_c() -> Iterator[threading.Event]:
    """In the block, Ctrl-C only sets the event, so that no forward pass is left half done."""
    pressed = threading.Event()
    usual = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, usual)


def _typed_lines() -> Iterator[str]:
    """Yield them until Ctrl-D. Ctrl-C drops what has been typed, and on an empty line ends too."""
    log.info("Ctrl-C ends a reply, and Ctrl-D the conversation")
    while True:
        try:
            yield input("> ")
        except (EOFError, Interrupted) as error:
            print(file=sys.stderr)
            if isinstance(error, Interrupted) and str(error) != "SIGINT":
                raise
            if isinstance(error, EOFError) or not readline.get_line_buffer().strip():
                return


def converse(session: ChatSession, output: TextIO) -> None:
    """Reply to each line of standard input. In a terminal, a message that is refused does not end the conversation."""
    is_terminal = sys.stdin.isatty()
    for line in _typed_lines() if is_terminal else sys.stdin:
        if not (message := line.removeprefix("\ufeff").strip()):
            continue
        try:
            with _noting_ctrl_c() as pressed:
                for piece in session.reply(message, lambda: not pressed.is_set()):
                    print(printable(piece), end="", file=output, flush=True)
        except InputError as error:
            if not is_terminal:
                raise
            log.error("%s", error)
            continue
        print("\n" * is_terminal, file=output, flush=True)
        for note in session.notes:
            log.warning("%s", note)
        if pressed.is_set() and not is_terminal:
            raise Interrupted("SIGINT")
