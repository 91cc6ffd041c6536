"""The command of a flow run's container: `python -m lmkiln.deployments.container`. Deployments store this name.

A container ends with its first process. Prefect's own command would end on SIGTERM, or 30 seconds after it, while a
checkpoint is still being saved and uploaded. This one passes the signal on to the flow, and waits.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ..storage.timing import TIMING
from ..tasks.environment import NO_TELEMETRY
from . import credentials
from .flow_processes import FlowProcesses


def _run_flow(env: dict[str, str]) -> int:
    """Run the flow run that the environment names, and return the exit status of Prefect's runner."""
    runner = subprocess.Popen([sys.executable, "-P", "-m", "prefect", "flow-run", "execute"], env=env)
    processes = FlowProcesses()

    def stop(*_: object) -> None:
        """Signal the flow's process if there is one yet. The runner then stays, to report how the flow ended."""
        if not processes.stop_flows():
            runner.terminate()

    signal.signal(signal.SIGTERM, stop)
    # After a cancel, the ranks finish their save without the flow.
    while processes.has_ranks() or runner.poll() is None:
        time.sleep(TIMING.rank_beat)
    return runner.returncode if runner.returncode >= 0 else 128 - runner.returncode


def main() -> None:
    # Prefect's Docker worker passes on a variable that it lacks as an empty one.
    env = {name: value for name, value in os.environ.items() if value or name in NO_TELEMETRY}
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(_run_flow(credentials.with_files_restored(env, Path(folder))))


if __name__ == "__main__":
    main()
