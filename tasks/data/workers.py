"""Where the data stage's work runs: in this process, or on a pool of others.

The pool's processes come from loky, which unlike `multiprocessing` does not import the caller's main module again, so
they import no Prefect. Each has an executor of its own, so that a job that kills its process is known, and disturbs no
other job.
"""

import logging
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import loky

from ...errors import KilnError, Stopped
from ...modeling import lifeline
from ...modeling.common import cpu_count
from ...recipes.training import ComputeConfig
from ...storage.cache import Output

log = logging.getLogger(__name__)

T = TypeVar("T")

MIN_POOL_BYTES = 24e6
"""The input that one process cleans and packs in about the time that a pool takes to start."""

_TRIES = 2


class Workers:
    """Does the data stage's work, one piece after the other in this process. A subclass spreads it."""

    def build(self, outputs: list[Output[Any]]) -> None:
        """Build those of one stage's outputs that are not cached, in any order."""
        for output in outputs:
            output.build()

    def run_parts(self, parts: Sequence[Callable[[], None]]) -> None:
        """Run parts of one job, in any order. They can be pickled, and run again after a fault."""
        for part in parts:
            part()


def worker_count(compute: ComputeConfig) -> int:
    return cpu_count() if compute.workers == "auto" else compute.workers


def _init_worker() -> None:
    """Leave the stop signals to the parent, and exit when that dies, however it does."""
    for number in lifeline.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    lifeline.on_parent_death(lambda: os._exit(1))


def died_too_often(name: str) -> KilnError:
    return KilnError(
        f"{name}: its worker died each time, as it does when memory runs out. "
        "Lower compute.workers, or look at that input and at any filters of your own"
    )


class WorkerPool:
    """Up to `count` processes, started on first use. That many threads may use `call` at once."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._closed = False
        self._executors: list[Any] = []
        self._idle: SimpleQueue[Any] = SimpleQueue()
        for _ in range(count):
            self._idle.put(self._new_executor())

    def _new_executor(self) -> Any:
        env = {"TOKENIZERS_PARALLELISM": "false"} | lifeline.environment()
        self._executors.append(loky.ProcessPoolExecutor(1, initializer=_init_worker, env=env))
        return self._executors[-1]

    def call(self, name: str, function: Callable[[], T]) -> T:
        """Call a function in a worker. If that process dies, try once more in a new one. `name` is for messages."""
        executor = self._idle.get()
        try:
            for tries_left in reversed(range(_TRIES)):
                if self._closed:
                    raise Stopped("the data stage was stopped")
                try:
                    result: T = executor.submit(function).result()
                    return result
                except loky.BrokenProcessPool:
                    executor = self._new_executor()
                    if tries_left and not self._closed:
                        log.warning("%s: its worker died; trying again", name)
            raise died_too_often(name)
        finally:
            self._idle.put(executor)

    def call_all(self, name: str, functions: Sequence[Callable[[], None]]) -> None:
        """Call the functions on all workers at once. The first fault is raised without waiting for the others."""
        threads = ThreadPoolExecutor(self._count)
        try:
            list(threads.map(partial(self.call, name), functions))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        """Kill the processes. After a failure or a stop, waiting for their jobs might take minutes."""
        self._closed = True
        for executor in self._executors:
            executor.shutdown(kill_workers=True)
