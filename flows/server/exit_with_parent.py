"""Runs a server only as long as its parent lives: `python -m lmkiln.flows.server.exit_with_parent COMMAND...`.

The parent holds the other end of standard input, which closes however the parent dies. This process leads its own
process group, so that the server's children end with it.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

from ...storage.timing import TIMING


def main() -> None:
    """Start the server, wait until it exits or standard input closes, then end the whole process group."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # to outlive the SIGTERM below, and follow it with SIGKILL
    server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    while server.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    os.killpg(os.getpid(), signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        server.wait(TIMING.server_grace)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
