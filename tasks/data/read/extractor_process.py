"""The process that extracts pages' text. It takes the arguments `EXTRACTOR SECONDS`, and talks over stdin and stdout.

Both libraries parse in native code, which nothing interrupts. So a page that takes too long ends this process.
They belong to the extra `web`, and each is imported only when it is needed.
"""

import os
import resource
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from ....modeling import lifeline
from .inline_markup import flattened

_MAX_MEMORY_BYTES = 2**31


def load(extractor: str) -> Callable[[str], str | None]:
    """Return the function from a page to its main text."""
    if extractor == "precise":
        from trafilatura import extract

        return lambda html: extract(flattened(html), include_comments=False, fast=True)
    from resiliparse.extract.html2text import extract_plain_text

    return lambda html: extract_plain_text(
        flattened(html), main_content=True, alt_texts=False, comments=False, list_bullets=False
    )


def main(extractor: str, seconds: str) -> None:
    lifeline.on_parent_death(lambda: os._exit(1))
    requests = Connection(os.dup(0), writable=False)
    replies = Connection(os.dup(1), readable=False)
    os.dup2(2, 1)  # whatever a library prints is no reply
    warnings.simplefilter("ignore")
    extract = load(extractor)
    for limit, value in ((resource.RLIMIT_DATA, _MAX_MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # a lower limit stands
            resource.setrlimit(limit, (value, value))
    with suppress(EOFError, BrokenPipeError):
        replies.send("ready")
        while True:
            page = requests.recv()
            signal.setitimer(signal.ITIMER_PROF, float(seconds))  # of CPU time, so a busy machine loses no page
            replies.send(extract(page.decode()) or "")
            signal.setitimer(signal.ITIMER_PROF, 0)  # the lifeline's polling must not run it down while idle


if __name__ == "__main__":
    main(*sys.argv[1:])
