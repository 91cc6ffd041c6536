"""Machines and servers that go away under a deployed run."""

import os
import signal
import socket
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs import status
from lmkiln.tasks.tracking import mlflow_store
from support import alive, command, command_json, finish, ranks_in_training, start, wait_for, write_recipe
from support.stack import kill_tree
from support.web import serving

pytestmark = pytest.mark.slow

ENDLESS = {
    "train": {"steps": 10**6},
    "eval": {"every": 10**6},
    "checkpoint": {"every": 100},
    "tracking": {"log_every": 50},
}


def deploy(folder, name, **sections):
    write_recipe(folder, name=name, **sections)
    return command_json(folder, "deploy", "--pool", name)["deployments"], Workspace(folder / "workspace").run(name)


def story(run):
    return [attempt["ended"] for attempt in status.describe(run)["attempts"]]


@pytest.fixture(scope="module")
def cancelled(servers):
    """Flow runs that must stay cancelled for longer than any automation waits. The other tests run meanwhile."""
    times = {}
    yield times
    for flow_run, since in times.items():
        time.sleep(max(0, since + 110 - time.monotonic()))
        states = servers.states(flow_run)
        assert (states[-1], "Scheduled" in states[states.index("Cancelled") :]) == ("Cancelled", False)


def test_a_vanished_machine_and_a_killed_flow_come_back_and_a_cancel_does_not(tmp_path, stack, worker, cancelled):
    deployed, run = deploy(tmp_path, "vanishing", **ENDLESS)
    flow_run, first = stack.trigger(deployed["pipeline"]), worker("vanishing")
    ranks_in_training(run, 1, steps=150)
    time.sleep(3)  # for the flow's first heartbeat to reach the server
    kill_tree(first.pid)
    vanished = time.monotonic()
    worker("vanishing")
    (rank,) = ranks_in_training(run, 2, seconds=400)
    print(f"training again after {time.monotonic() - vanished:.0f} s")
    assert rank.resumed_from >= 100

    os.kill(run.lease.holder()["pid"], signal.SIGKILL)
    wait_for(lambda: not alive(rank.pid))
    assert run.saved_step() == run.attempt(2).ranks()[0].step
    (rank,) = ranks_in_training(run, 3, seconds=400)

    stack.cancel(flow_run)
    stack.wait_for_state(flow_run, "Cancelled")
    wait_for(lambda: not alive(rank.pid) and not run.lease.holder())
    assert run.saved_step() == run.attempt(3).ranks()[0].step
    assert story(run) == ["killed", "preempted", "cancelled"]
    cancelled[flow_run] = time.monotonic()


def test_ten_preemptions_in_a_row_each_after_progress_still_finish(tmp_path, stack, worker):
    deployed, run = deploy(
        tmp_path,
        "ten",
        train={"steps": 2500},
        eval={"every": 10**6},
        checkpoint={"every": 500},
        compute={"max_retries": 0},
    )
    flow_run = stack.trigger(deployed["pipeline"])
    worker("ten")
    for attempt in range(1, 11):
        os.kill(ranks_in_training(run, attempt, steps=1)[0].pid, signal.SIGTERM)
    stack.wait_for_state(flow_run, "Completed")
    assert story(run) == ["preempted"] * 10 + ["finished"]


def test_a_sure_bug_fails_once_with_its_cause(tmp_path, stack, worker):
    deployed, run = deploy(tmp_path, "greedy", model={"width": 2**19, "heads": 1, "kv_heads": 1})
    flow_run = stack.trigger(deployed["pipeline"])
    worker("greedy")
    stack.wait_for_state(flow_run, "Failed")
    assert "compute.micro_batch_size" in stack.api(f"flow_runs/{flow_run}", method="GET")["state"]["message"]
    assert story(run) == ["out of memory"]


class Unwell(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(503)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def test_training_waits_for_neither_server_and_each_metric_arrives_once(tmp_path, stack):
    write_recipe(tmp_path, name="outage", **ENDLESS)
    run, address = Workspace(tmp_path / "workspace").run("outage"), ("127.0.0.1", stack.mlflow.port)

    def advances():
        step = run.attempt(1).ranks()[0].step
        time.sleep(7)  # more than the time between two sends
        assert run.attempt(1).ranks()[0].step > step + 20

    stack.mlflow.kill()
    process = start(tmp_path, "run")
    try:
        ranks_in_training(run, 1)
        with serving(ThreadingHTTPServer(address, Unwell)):
            advances()
        with socket.create_server(address):  # accepts, and never answers
            stack.prefect.kill()
            advances()
    finally:
        for service in (stack.prefect, stack.mlflow):
            if service.process.poll() is not None:
                service.start()
        stack.prefect.wait()
        stack.mlflow.wait()
    wait_for(lambda: status.tracking_record(run).get("metrics"))
    psutil.Process(process.pid).terminate()
    assert "MLflow is not up to date" in finish(process, 75).stderr
    assert story(run) == ["preempted"]
    client = mlflow_store.connect(Workspace(run.store.root))
    history = client.get_metric_history(status.describe(run)["mlflow_run_id"], "train/loss")
    assert sorted(metric.step for metric in history) == [1, *range(50, run.saved_step() + 1, 50)]
    assert "stopped" in command(tmp_path, "status").stdout
