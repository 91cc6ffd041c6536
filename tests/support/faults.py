"""What the tests of faults share: runs that wait to be struck, and a supervisor without Prefect."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from lmkiln.storage import timing
from lmkiln.storage.run.attempts import Ending
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.launch import supervisor
from support import alive

ENDLESS = {"train": {"steps": 10**6}, "eval": {"every": 10**6}, "checkpoint": {"every": 10**6}}


def poll_quickly(monkeypatch):
    """Have this process, and those that it starts, notice a stop or a death sooner."""
    quick = {"poll": 0.1, "rank_beat": 0.15, "lease_beat": 0.5, "loss_line": 0.2}
    for name, seconds in quick.items():
        monkeypatch.setattr(timing.TIMING, name, seconds)
    monkeypatch.setenv(timing.VARIABLE, json.dumps(json.loads(os.environ.get(timing.VARIABLE, "{}")) | quick))


def crawling(attempts):
    """Code for `sabotage`: the first attempts slow down after five steps, so that even a short run can be struck."""
    return f"""
if ":" not in sys.orig_argv[-1] and int(sys.orig_argv[-1]) <= {attempts}:
    import time
    from lmkiln.modeling.train.heartbeat import Heartbeat
    def mark_progress(self):
        self.record.ticks += 1
        if self.record.layout and self.record.step >= self.record.resumed_from + 5 and not self.stop_reason:
            time.sleep(0.3)
    Heartbeat.mark_progress = mark_progress
"""


def the_run(folder):
    return Workspace(folder / "workspace").run("tiny")


def story(run):
    return [attempt.read().ended for attempt in run.attempts()]


def assert_nothing_left(run):
    for attempt in run.attempts():
        assert not [pid for pid in (attempt.read().agent, *(rank.pid for rank in attempt.ranks())) if alive(pid)]


def supervise(run, work=supervisor.run_attempt, poll_stop=lambda: None, check=True):
    return supervisor.supervise(work, run, run.recipe().compute, poll_stop, lambda: None, check=check)


@contextmanager
def supervising(run):
    """Yield the future of the run's training. Leaving the block stops that."""
    over = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(supervise, run, poll_stop=lambda: Ending("cancelled") if over.is_set() else None)
        finally:
            over.set()
