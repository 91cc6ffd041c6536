"""The command of a flow run's container: `python -m lmkiln.deployments.container`. Deployments store this name.

A container ends with its first process. Prefect's own command would end on SIGTERM, or 30 seconds after it, while a
checkpoint is still being saved and uploaded. This one passes the signal on to the flow, and waits.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from ..storage.timing import TIMING
from ..tasks.environment import NO_TELEMETRY

_ENGINES = {"prefect.engine", "prefect.flow_engine"}


def main() -> None:
    # Prefect's Docker worker passes on a variable that it lacks as an empty one.
    env = {name: value for name, value in os.environ.items() if value or name in NO_TELEMETRY}
    runner = subprocess.Popen([sys.executable, "-P", "-m", "prefect", "flow-run", "execute"], env=env)
    ranks: set[psutil.Process] = set()

    def descendants() -> dict[psutil.Process, list[str]]:
        commands = {}
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                commands[process] = process.cmdline()
        return commands

    def stop_flow(number: int, _: object) -> None:
        flows = [process for process, command in descendants().items() if _ENGINES.intersection(command)]
        for process in flows or [psutil.Process(runner.pid)]:  # the runner stays, to report how the flow ended
            with suppress(psutil.Error):
                process.send_signal(number)

    def is_alive(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    signal.signal(signal.SIGTERM, stop_flow)
    while runner.poll() is None or ranks:  # after a cancel, the ranks finish their save without the flow
        ranks |= {process for process, command in descendants().items() if "lmkiln.modeling.rank" in command}
        ranks = set(filter(is_alive, ranks))
        time.sleep(2 if runner.returncode is None else TIMING.poll)
    sys.exit(runner.returncode if runner.returncode >= 0 else 128 - runner.returncode)


if __name__ == "__main__":
    main()
