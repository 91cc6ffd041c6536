"""How a child process learns that its parent has died, however it died.

The parent adds `environment()` to the child's, and the child calls `on_parent_death`. A program that cannot do that,
such as a server, is started through this module: `python -m lmkiln.modeling.lifeline COMMAND...`.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ..storage.timing import TIMING

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
"""The signals that ask any of lmkiln's processes to save and stop."""
_PARENT_VARIABLE = "LMKILN_PARENT_PID"


def environment() -> dict[str, str]:
    """Return the variable that names this process to a child, which may be an orphan before it first looks."""
    return {_PARENT_VARIABLE: str(os.getpid())}


def _ancestors() -> Iterator[int]:
    """Yield the ids of this process's parent, of its parent, and so on, as far as `/proc` tells them."""
    pid = os.getppid()
    with suppress(OSError):
        while pid:
            yield pid
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def on_parent_death(callback: Callable[[], object]) -> None:
    """Call a function from a thread once the parent is gone, and again for as long as it raises an OSError."""
    parent = int(os.environ.pop(_PARENT_VARIABLE, os.getppid()))
    if parent in _ancestors():  # there may be a wrapper in between, such as a profiler
        parent = os.getppid()

    def watch() -> None:
        while True:
            if os.getppid() != parent:
                with suppress(OSError):
                    callback()
                    return
            time.sleep(TIMING.poll)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    """Run a command until it exits, SIGTERM comes or the parent dies. Then end the process group, which this leads."""
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    on_parent_death(over.set)
    program = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    while program.poll() is None and not over.is_set():
        time.sleep(TIMING.poll)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        program.wait(TIMING.server_grace)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
