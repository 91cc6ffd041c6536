import itertools
from contextlib import ExitStack

import pytest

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
    numbers = itertools.count()
    with ExitStack() as workers:

        def start(pool, *options, env=None):
            log = tmp_path / f"worker-{next(numbers)}.log"
            return workers.enter_context(stacks.running_worker(log, pool, *options, env=env or {}))

        yield start
