"""Work that goes on in a thread for as long as a block runs."""

import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def in_background(work: Callable[[threading.Event], None], join_seconds: float | None = None) -> Iterator[None]:
    """Run `work` in a thread that has this one's context variables. Its argument is set when the block ends.

    The thread is then waited for, or left behind after `join_seconds`.
    """
    block_ended = threading.Event()
    thread = threading.Thread(target=contextvars.copy_context().run, args=(work, block_ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        block_ended.set()
        thread.join(join_seconds)
