"""Waits for an embedded Prefect server to record a flow's task runs.

The server records them a moment late, so one that stopped with the flow would lose the last of them.
"""

import functools
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar
from uuid import UUID

import httpx
from prefect import get_client
from prefect.context import TaskRunContext
from prefect.events.worker import EventsWorker
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import APILogHandler

from ...storage.timing import TIMING

P = ParamSpec("P")
T = TypeVar("T")

_last_task_run: deque[UUID] = deque(maxlen=1)


def remembered(body: Callable[P, T]) -> Callable[P, T]:
    """Decorate a task's body, to note the task run that ended last. The server records them in order.

    A hook would do too, but Prefect logs two lines for each call of one.
    """

    @functools.wraps(body)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return body(*args, **kwargs)
        finally:
            if context := TaskRunContext.get():
                _last_task_run.append(context.task_run.id)

    return wrapped


def wait_until_recorded() -> None:
    """Send the queued logs and events, and wait until the server has the last task run's final state."""
    deadline = time.monotonic() + TIMING.server_flush
    APILogHandler().flush()
    EventsWorker.drain_all(timeout=TIMING.server_grace)
    with get_client(sync_client=True) as client, suppress(httpx.HTTPError):
        while _last_task_run and time.monotonic() < deadline:
            with suppress(ObjectNotFound):
                if (state := client.read_task_run(_last_task_run[0]).state) and state.is_final():
                    break
            time.sleep(TIMING.poll)
    _last_task_run.clear()
