"""Running lmkiln's `main` in a fork of a process that has already imported the heavy libraries.

Those imports are most of a short command's time. The fork has its own folder, environment and output, imports lmkiln
and Prefect itself, and starts real ranks. Tests of the installed script, and of signals to it, use `support.start`.
"""

import atexit
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from functools import cache
from importlib import import_module
from pathlib import Path

from lmkiln.tasks.environment import NO_TELEMETRY, set_defaults

_LIBRARIES = (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "peft",
    "mlflow.store.tracking.sqlalchemy_store",
    "pyarrow.compute",
    "pandas",
    "httpx",
    "rich.progress",
)
_READ_AT_IMPORT = ("PYTHON", "HF_", "TRANSFORMERS_", "OMP_", "CUDA_", "XDG_", "HOME", "TMPDIR")
"""How the variables begin that Python or those libraries read only once, so that a fork cannot have other values."""
_SERVERS_ENVIRONMENT = dict(os.environ)
_in_use = threading.Lock()


@cache
def _server():
    """Return the process that forks. It ends when this process closes its standard input."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", __file__], env=_SERVERS_ENVIRONMENT, text=True, **pipes)


def run(folder, arguments, environment):
    """Return the command's CompletedProcess; or None, if the server is busy or has other settings than it needs."""
    changed = {name for name, _ in environment.items() ^ _SERVERS_ENVIRONMENT.items()} - NO_TELEMETRY.keys()
    if any(name.startswith(_READ_AT_IMPORT) for name in changed) or not _in_use.acquire(blocking=False):
        return None
    try:
        return _request(_server(), folder, arguments, environment)
    finally:
        _in_use.release()


def _request(server, folder, arguments, environment):
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [f"{scratch}/stdout", f"{scratch}/stderr"]
        print(json.dumps([str(folder), arguments, environment, outputs]), file=server.stdin, flush=True)
        pid = int(server.stdout.readline())
        try:
            status = int(server.stdout.readline())
        except BaseException:  # the test has timed out
            os.kill(pid, signal.SIGKILL)
            server.stdout.readline()
            raise
        return subprocess.CompletedProcess(arguments, status, *(Path(output).read_text() for output in outputs))


def _serve():
    """Fork for each request. It returns, with the request, only in the fork."""
    set_defaults()
    gc.disable()
    for name in _LIBRARIES:
        import_module(name)
    for name in [name for name in sys.modules if name.startswith("lmkiln")]:
        del sys.modules[name]
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        if not (pid := os.fork()):
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def _become_command(folder, arguments, environment, outputs):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), descriptor)
    from lmkiln.cli.main import main

    try:
        main(arguments)
    except SystemExit as ending:  # to take the libraries' objects apart would cost more than the command did
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(ending.code or 0)


if __name__ == "__main__":
    _become_command(*_serve())
