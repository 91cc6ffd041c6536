import os
import subprocess
from contextlib import ExitStack

import pytest

from support import LMKILN
from support import stack as stacks

_running = ExitStack()


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    with _running:
        yield _running.enter_context(stacks.stack(tmp_path_factory.mktemp("stack")))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """End the servers after this folder's last test, since even idle ones take from the others' cores."""
    if nextitem is None or nextitem.path.parent != item.path.parent:
        _running.close()


@pytest.fixture
def stack(servers, monkeypatch):
    for name, value in servers.environment.items():
        monkeypatch.setenv(name, value)
    return servers


@pytest.fixture
def worker(stack, tmp_path):
    """Starts a worker for a pool. Whatever is left of it ends with the test."""
    started = []

    def start(pool, *options, env=None):
        with (tmp_path / f"worker-{len(started)}.log").open("wb") as log:
            command = [LMKILN, "worker", "--pool", pool, *options]
            variables = os.environ | (env or {})
            started.append(subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=log, stderr=log))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            stacks.kill_tree(process.pid)
        process.wait()
