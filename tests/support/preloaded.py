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
_READ_AFTER_IMPORT = ("PYTEST_", "LMKILN_", "PREFECT_", "AWS_", "MLFLOW_TRACKING_")
"""The variables that may differ between the server and a fork, since none of those libraries reads them at import."""
_in_use = threading.Lock()


def _read_at_import(environment):
    return {name: value for name, value in environment.items() if not name.startswith(_READ_AFTER_IMPORT)}


@cache
def _server():
    """Return the process that forks, and its environment. It ends when this process closes its standard input."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", __file__], text=True, **pipes), _read_at_import(os.environ)


def run(folder, arguments, environment):
    """Return the command's CompletedProcess; or None, if the server is busy or has other settings than it needs."""
    if not _in_use.acquire(blocking=False):
        return None
    try:
        server, imported_under = _server()
        return (
            _request(server, folder, arguments, environment) if imported_under == _read_at_import(environment) else None
        )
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
    from lmkiln.tasks.environment import set_defaults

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
