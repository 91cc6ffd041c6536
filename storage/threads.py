"""Threads for work that mostly waits: beside a block of code, or side by side."""

import contextvars
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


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


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int = 32) -> list[R]:
    """Return the function's result for each item. After Ctrl-C, it does not wait for the calls that are under way."""
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, items))
    finally:
        was_interrupted = not isinstance(sys.exception(), Exception | None)
        pool.shutdown(wait=not was_interrupted, cancel_futures=True)
