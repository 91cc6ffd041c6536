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


def _descendants_running(*modules: str) -> set[psutil.Process]:
    """Return the processes under this one that run one of these modules."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(module in process.cmdline() for module in modules):
                found.add(process)
    return found


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    # Prefect's Docker worker passes on a variable that it lacks as an empty one.
    env = {name: value for name, value in os.environ.items() if value or name in NO_TELEMETRY}
    runner = subprocess.Popen([sys.executable, "-P", "-m", "prefect", "flow-run", "execute"], env=env)

    def stop_flow(number: int, _: object) -> None:
        """Signal the flow's process if there is one yet. The runner then stays, to report how the flow ended."""
        for process in _descendants_running("prefect.engine", "prefect.flow_engine") or {psutil.Process(runner.pid)}:
            with suppress(psutil.Error):
                process.send_signal(number)

    signal.signal(signal.SIGTERM, stop_flow)
    ranks: set[psutil.Process] = set()
    while runner.poll() is None or ranks:  # after a cancel, the ranks finish their save without the flow
        ranks = set(filter(_is_alive, ranks | _descendants_running("lmkiln.modeling.rank")))
        time.sleep(TIMING.rank_beat)
    sys.exit(runner.returncode if runner.returncode >= 0 else 128 - runner.returncode)


if __name__ == "__main__":
    main()
