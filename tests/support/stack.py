"""The Compose file's own server commands, run natively on loopback over a private PostgreSQL."""

import glob
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psutil
import yaml

from lmkiln.flows.server.processes import USUAL_PORTS, answers
from lmkiln.storage import timing
from lmkiln.tasks.environment import NO_TELEMETRY
from lmkiln.tasks.launch.supervisor import free_port
from lmkiln.tasks.runs import status
from support import LMKILN, ROOT, alive, needs, prose, s3, wait_for, write_jsonl

COMPOSE = yaml.safe_load((ROOT / "deployments/compose.yaml").read_text())
BIN = Path(sys.executable).parent
# Prefect takes no automation that waits less than 10 seconds. A bucket's lease must go stale before a restart asks.
QUICK = {"flow_crashed": 10, "flow_silent_on_bucket": 12, "bucket_lease_stale": 10, "lease_beat": 1, "bucket_sync": 1}
QUICK |= {"worker_poll": 1, "server_poll": 0.5, "prefect_update": 1, "mlflow_send": 1}
QUICK_SERVICES = {"PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY": "PT1S"}
QUICK_SERVICES |= {"PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2"}

SLOW_STEPS = """
import time
from lmkiln.modeling.train.heartbeat import Heartbeat
mark = Heartbeat.mark_progress
Heartbeat.mark_progress = lambda self: mark(self) or time.sleep(0.1)
"""


def texts_in_bucket(cloud, name, count, seed=0):
    path = write_jsonl(cloud.folder / "texts" / name, prose(count, seed))
    s3.copy_folder(path.parent, cloud.server, f"{cloud.prefix}-texts")
    return [{"name": "s", "files": f"{cloud.url}-texts/"}]


def quick_timing(**more):
    """The environment in which deployments, workers and flow runs wait as little as they can."""
    return {timing.VARIABLE: json.dumps(json.loads(os.environ.get(timing.VARIABLE, "{}")) | QUICK | more)}


def endings(run):
    return [attempt.ended for attempt in status.describe(run).attempts]


def kill_tree(pid):
    """A process that a test started, with all that descends from it, as if their machine had vanished."""
    with suppress(psutil.NoSuchProcess):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        for sign in (signal.SIGSTOP, signal.SIGKILL):
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(sign)
        wait_for(lambda: not any(alive(member.pid) for member in family))


@contextmanager
def running_worker(log, pool, *options, env):
    """`lmkiln worker`, in its log's folder. Whatever is left of it ends with the block."""
    command = [LMKILN, "worker", "--pool", pool, *options]
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=log.parent, env=os.environ | env, stdout=output, stderr=output)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
        process.wait()


@contextmanager
def postgres():
    found = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]  # noqa: PTH207
    needs(found[-1], "PostgreSQL is not installed")
    tools, port = Path(found[-1]).resolve().parent, free_port()
    who = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        Path(folder, "password").write_text("secret")
        run = {"cwd": folder, "stdout": subprocess.DEVNULL, **who}
        subprocess.run(
            [tools / "initdb", "-D", "data", "-U", "lmkiln", "--pwfile=password", "-A", "scram-sha-256", "-N"],
            check=True,
            **run,
        )
        options = ["-D", "data", "-p", str(port), "-h", "127.0.0.1", "-k", folder, "-F"]
        with subprocess.Popen([tools / "postgres", *options], stderr=subprocess.DEVNULL, **run) as server:
            try:
                address = ["-h", "127.0.0.1", "-p", str(port), "-U", "lmkiln", "-d", "postgres"]
                wait_for(lambda: subprocess.run([tools / "pg_isready", "-q", *address], check=False).returncode == 0)
                sql = COMPOSE["configs"]["databases"]["content"]
                subprocess.run(
                    [tools / "psql", *address], input=sql, text=True, env={"PGPASSWORD": "secret"}, check=True, **run
                )
                yield port
            finally:
                server.send_signal(signal.SIGQUIT)


class Service:
    """A server of a Compose file, on the loopback address on which that publishes it."""

    def __init__(self, name, service, host, folder, database_port):
        self.port, self.folder, self.name = free_port(host), folder, name
        self.url = f"http://{host}:{self.port}"
        self.usual_port = str(USUAL_PORTS[name])
        here = {"0.0.0.0": host, self.usual_port: str(self.port), "/artifacts": str(folder / "artifacts")}
        database = ("postgres:5432", f"127.0.0.1:{database_port}")
        self.command = [here.get(word, word).replace(*database) for word in service["command"]]
        self.environment = {key: self.moved(value.replace(*database)) for key, value in service["environment"].items()}
        self.environment |= NO_TELEMETRY | QUICK_SERVICES
        self.environment |= {"PGPASSWORD": "secret", "PATH": f"{BIN}:{os.environ['PATH']}"}
        self.environment["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(folder / "ui")

    def moved(self, text):
        """The text, with this server's port in place of its usual one."""
        return re.sub(rf":{self.usual_port}\b", f":{self.port}", text)

    def start(self):
        with (self.folder / f"{self.name}.log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command, env=os.environ | self.environment, cwd=self.folder, stdout=log, stderr=log
            )

    def wait(self):
        health = self.url + ("/api/health" if self.name == "prefect" else "/health")
        wait_for(lambda: self.process.poll() is not None or answers(health), 240, every=0.5)
        assert self.process.poll() is None, (self.folder / f"{self.name}.log").read_text()

    def kill(self):
        kill_tree(self.process.pid)
        self.process.wait()


class Stack:
    def __init__(self, prefect, mlflow):
        self.prefect, self.mlflow = prefect, mlflow
        self.environment = {
            "PREFECT_API_URL": f"{prefect.url}/api",
            "MLFLOW_TRACKING_URI": mlflow.url,
            **quick_timing(),
        }

    def api(self, path, body=None, method="POST"):
        login = self.environment.get("PREFECT_API_AUTH_STRING")
        auth = tuple(login.split(":")) if login else None
        answer = httpx.request(method, f"{self.prefect.url}/api/{path}", json=body, auth=auth, timeout=60)
        return answer.raise_for_status().json() if answer.content else None

    def trigger(self, deployment):
        return self.api(f"deployments/{deployment['id']}/create_flow_run", {})["id"]

    def state(self, flow_run):
        return self.api(f"flow_runs/{flow_run}", method="GET")["state_name"]

    def states(self, flow_run):
        return [state["name"] for state in self.api(f"flow_run_states/?flow_run_id={flow_run}", method="GET")]

    def runs(self, deployment):
        return self.api("flow_runs/filter", {"deployments": {"id": {"any_": [deployment["id"]]}}})

    def make_schedule_due(self, deployment):
        """Move the deployment's cron schedule to one moment, a few seconds on, at which the scheduler starts a run."""
        (schedule,) = self.api(f"deployments/{deployment['id']}/schedules", method="GET")
        for seconds in (4, 8, 16):  # a busy scheduler may look only after that moment
            due = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=seconds)
            cron = {"cron": f"{due.minute} {due.hour} {due.day} {due.month} * {due.second}", "timezone": "UTC"}
            self.api(f"deployments/{deployment['id']}/schedules/{schedule['id']}", {"schedule": cron}, method="PATCH")

            def start_times():
                return [datetime.fromisoformat(own["expected_start_time"]) for own in self.runs(deployment)]

            wait_for(lambda due=due: due in start_times() or datetime.now(UTC) > due + timedelta(seconds=2), every=0.5)
            if due in start_times():
                return
        raise AssertionError("the scheduler made no flow run")

    def cancel(self, flow_run):
        self.api(f"flow_runs/{flow_run}/set_state", {"state": {"type": "CANCELLING"}})

    def wait_for_state(self, flow_run, wanted, seconds=240):
        wait_for(lambda: self.state(flow_run) in (wanted, "Failed"), seconds, every=0.5)
        assert self.state(flow_run) == wanted, self.api(f"flow_runs/{flow_run}", method="GET")["state"]["message"]


@contextmanager
def stack(folder, compose=COMPOSE, host="127.0.0.1"):
    with postgres() as port:
        services = [Service(name, compose["services"][name], host, folder, port) for name in ("prefect", "mlflow")]
        for service in services:
            service.start()
        try:
            for service in services:
                service.wait()
            yield Stack(*services)
        finally:
            for service in services:
                service.kill()
