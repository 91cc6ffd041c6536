"""The process that `lmkiln worker` becomes: `python -m lmkiln.deployments.worker_process POOL TYPE LIMIT`.

Prefect's own command kills its flows on SIGTERM and exits, and a container or a service ends with it. This one runs
the same worker, but on a stop signal it takes no more flow runs, and stays until its own have saved and uploaded.
"""

import asyncio
import signal
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from prefect.workers.base import BaseWorker

from ..modeling.lifeline import STOP_SIGNALS
from ..storage.timing import TIMING
from .flow_processes import FlowProcesses
from .pools import worker_class

_say = partial(print, flush=True)


async def _work_until_stopped(worker: BaseWorker[Any, Any, Any]) -> None:
    stop = asyncio.Event()
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    processes = FlowProcesses()
    working = asyncio.create_task(worker.start(printer=_say))
    while not (stop.is_set() or working.done()):
        processes.has_ranks()
        await asyncio.sleep(TIMING.rank_beat)

    _say("Stopping, once this machine's runs have saved")
    while True:
        has_ranks = processes.has_ranks()
        if not _wind_down(worker, processes) and not has_ranks:
            break
        await asyncio.sleep(TIMING.poll)
    working.cancel()
    with suppress(asyncio.CancelledError):
        await working


def _wind_down(worker: BaseWorker[Any, Any, Any], processes: FlowProcesses) -> bool:
    """Have the worker take no more flow runs, and stop those on this machine. Return whether any has yet to end."""
    try:
        slots = worker.limiter
    except RuntimeError:  # it has not started yet
        return False
    slots.total_tokens = 0
    processes.stop_flows()
    return worker.type == "process" and slots.borrowed_tokens > 0  # a container goes on without its worker


def main() -> None:
    pool, kind, limit = sys.argv[1:]
    worker = worker_class(kind)(work_pool_name=pool, limit=int(limit), create_pool_if_not_found=False)
    asyncio.run(_work_until_stopped(worker))


if __name__ == "__main__":
    main()
