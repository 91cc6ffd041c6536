"""Machines and servers that go away under a deployed run."""

import os
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.launch.supervisor import free_port
from lmkiln.tasks.tracking import mlflow_store
from lmkiln.tasks.tracking_record import TrackingRecord
from support import alive, command, command_json, finish, ranks_in_training, start, wait_for, write_recipe
from support.stack import QUICK, endings, kill_tree, quick_timing
from support.web import serving

pytestmark = pytest.mark.slow

ENDLESS = {
    "train": {"steps": 10**6},
    "eval": {"every": 10**6},
    "checkpoint": {"every": 100},
    "tracking": {"log_every": 50},
}


# Prefect sends a heartbeat every 30 seconds at best.
SILENT = 40


@pytest.fixture(scope="module")
def cancelled(servers):
    """Flow runs that must stay cancelled for longer than the automations wait. The other test runs meanwhile."""
    times = {}
    yield times
    for flow_run, since in times.items():
        time.sleep(max(0, since + SILENT + 5 - time.monotonic()))
        states = servers.states(flow_run)
        assert (states[-1], "Scheduled" in states[states.index("Cancelled") :]) == ("Cancelled", False)


def test_a_vanished_machine_and_a_killed_flow_come_back_and_a_cancel_does_not(tmp_path, stack, worker, cancelled):
    write_recipe(tmp_path, name="vanishing", **ENDLESS)
    run = Workspace(tmp_path / "workspace").run("vanishing")
    first = worker("vanishing")
    deployed = command_json(tmp_path, "deploy", "--pool", "vanishing", env=quick_timing(flow_silent=SILENT))
    flow_run = stack.trigger(deployed["deployments"]["pipeline"])
    ranks_in_training(run, 1, steps=150)
    heartbeats = {
        "event": {"name": ["prefect.flow-run.heartbeat"]},
        "resource": {"id": [f"prefect.flow-run.{flow_run}"]},
    }
    wait_for(lambda: stack.api("events/filter", {"filter": heartbeats})["events"], every=0.5)
    kill_tree(first.pid)
    worker("vanishing")
    (rank,) = ranks_in_training(run, 2, seconds=400)
    assert rank.resumed_from >= 100

    os.kill(run.lease.holder()["pid"], signal.SIGKILL)
    wait_for(lambda: not alive(rank.pid))
    assert run.saved_step() == run.attempt(2).ranks()[0].step
    (rank,) = ranks_in_training(run, 3, seconds=400)

    stack.cancel(flow_run)
    stack.wait_for_state(flow_run, "Cancelled")
    wait_for(lambda: not alive(rank.pid) and not run.lease.holder())
    assert run.saved_step() == run.attempt(3).ranks()[0].step
    assert endings(run) == ["killed", "preempted", "cancelled"]
    cancelled[flow_run] = time.monotonic()


class Unwell(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(503)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def relaying(port, to_port):
    """A way from one port of loopback to another. When the block ends it is cut, as if that server had died."""
    connections = []

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", to_port))
                connections.extend(ends)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", port)) as listener:
        accepting = threading.Thread(target=accept, daemon=True)
        accepting.start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            accepting.join()
            for connection in connections:
                with connection, suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def test_training_waits_for_neither_server_and_each_metric_arrives_once(tmp_path, stack, monkeypatch):
    write_recipe(tmp_path, name="outage", **ENDLESS)
    run = Workspace(tmp_path / "workspace").run("outage")
    prefect_port, mlflow_port = free_port(), free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{mlflow_port}")

    def advances():
        step = run.attempt(1).ranks()[0].step
        time.sleep(3 * QUICK["mlflow_send"])
        assert run.attempt(1).ranks()[0].step > step + 20

    with relaying(prefect_port, stack.prefect.port):
        env = {"PREFECT_API_URL": f"http://127.0.0.1:{prefect_port}/api", **quick_timing(mlflow_request=5)}
        process = start(tmp_path, "run", env=env)
        ranks_in_training(run, 1)
        with serving(ThreadingHTTPServer(("127.0.0.1", mlflow_port), Unwell)):
            advances()
    with socket.create_server(("127.0.0.1", mlflow_port)):  # accepts, and never answers
        advances()

    with relaying(prefect_port, stack.prefect.port), relaying(mlflow_port, stack.mlflow.port):
        wait_for(lambda: TrackingRecord.read(run).metrics)
        process.terminate()
        assert "MLflow is not up to date" in finish(process, 75).stderr
        client = mlflow_store.connect(Workspace(run.store.root))
        history = client.get_metric_history(TrackingRecord.read(run).run_id, "train/loss")
    assert endings(run) == ["preempted"]
    assert sorted(metric.step for metric in history) == [1, *range(50, run.saved_step() + 1, 50)]
    assert "stopped" in command(tmp_path, "status").stdout
