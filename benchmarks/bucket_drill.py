"""Seeded faults against one run in a bucket, through the installed command: `bucket_drill.py [FAULTS] [SEED]`.

Each machine has a scratch folder and a proxy of its own, which all along fails 2% of the requests and logs who wrote.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import drill
import psutil
from common import LMKILN, last_json, write_recipe
from safetensors.numpy import load_file

from lmkiln.flows.server import processes
from lmkiln.storage.run.folder import Run
from lmkiln.storage.store import Store
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs import status
from lmkiln.tasks.tracking import mlflow_store
from support import s3

URL = f"s3://{s3.BUCKET}/drill"
STEPS_PER_FAULT = 30
# Slow steps, for as long as a file is there, keep the run from ending before the faults do.
SITECUSTOMIZE = f"""{drill.SITECUSTOMIZE}
    import time
    from lmkiln.modeling.train.heartbeat import Heartbeat
    mark = Heartbeat.mark_progress
    Heartbeat.mark_progress = lambda self: mark(self) or time.sleep(0.1 * os.path.exists(os.environ["SLOW"]))
"""
SHARES = {  # of a hundred
    **{f"a storm: {kind}": 4 for kind in s3.FAULTS},
    "an outage": 6,
    "a signal": 24,
    "a failing GPU": 3,
    "a truncated shard": 3,
    "a lost machine": 14,
    "a kill in mid-upload": 12,
    "a wipe under a live run": 4,
    "a race": 5,
    "a freeze and a rival": 5,
}


def recipe(steps):
    """Its checkpoints are large enough to go up in parts."""
    tree = drill.recipe("fixed")
    tree["model"] |= {"width": 128, "layers": 4}
    tree["train"] |= {"steps": steps, "batch_size": 2}
    tree["compute"]["max_retries"] = 100
    return tree


class Machine:
    def __init__(self, world):
        self.world = world
        self.number = len(world.machines)
        self.scratch = world.folder / f"scratch-{self.number}"
        self.proxy = world.stack.enter_context(s3.Proxy(world.server))
        world.machines.append(self)
        self.calm()
        self.start()

    def calm(self):
        self.proxy.break_some(0.02, self.world.dice.random(), [kind for kind in s3.FAULTS if kind != "stall"])

    def start(self):
        folder = self.world.folder
        env = s3.environment(self.proxy.url) | {"LMKILN_SCRATCH": str(self.scratch), "LMKILN_WORKSPACE": URL}
        env |= {"PYTHONPATH": str(folder / "site"), "SLOW": str(folder / "slow")}
        with (folder / f"machine-{self.number}.log").open("ab") as log:
            command = [LMKILN, "run"]
            self.process = subprocess.Popen(
                command, cwd=folder / "drilled", env=os.environ | env, stdout=log, stderr=log
            )

    def processes(self):
        """Those that this drill started on it, orphans too."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("LMKILN_SCRATCH") == str(self.scratch):
                    yield process

    def signal_all(self, *signs):
        for sign in signs:
            for process in list(self.processes()):
                with suppress(psutil.Error):
                    process.send_signal(sign)

    def kill(self, *, wipe):
        self.signal_all(signal.SIGSTOP, signal.SIGKILL)
        self.process.wait()
        if wipe:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def training(self):
        """Its attempt, if that is making steps."""
        for folder in self.scratch.glob("*/runs/drill"):
            with suppress(OSError):
                attempt = Run(Store(folder.parent.parent), "runs/drill").last_attempt()
                for rank in attempt.ranks() if attempt and attempt.number > self.world.struck else ():
                    is_here = rank.pid in (process.pid for process in self.processes())
                    if is_here and rank.layout and rank.step > rank.resumed_from + 2 and not rank.ending:
                        return attempt
        return None

    def writes(self):
        """When the bucket accepted each of its writes to the run, but for the lease's."""
        accepted = (
            entry for entry in self.proxy.log if entry[2] in (200, 204) and entry[1].startswith(("PUT", "POST"))
        )
        is_part = ("partNumber=", "?uploads")  # which no reader sees
        return [
            at
            for at, line, _ in accepted
            if "/runs/" in line and not any(word in line for word in ("holder.json", *is_part))
        ]


class World:
    def __init__(self, folder, server, stack, seed):
        self.folder, self.server, self.stack = folder, server, stack
        self.dice = random.Random(seed)
        self.machines = []
        self.struck = 0  # the last attempt that a fault has ended
        self.exits = Counter()
        self.machine = Machine(self)

    def wait_for_training(self, *rivals):
        """Return the attempt. A command that has ended is given again, as a user or a worker would."""
        deadline = time.monotonic() + 400
        while time.monotonic() < deadline:
            for machine in rivals or [self.machine]:
                if attempt := machine.training():
                    self.machine = machine
                    return attempt
            if not rivals and self.machine.process.poll() is not None:
                self.exits[self.machine.process.returncode] += 1
                self.machine.start()
            time.sleep(0.3)
        sys.exit(f"no training after 400 s; see {self.folder}")

    def strike(self, fault):
        attempt = self.wait_for_training()
        machine, dice = self.machine, self.dice
        time.sleep(dice.uniform(0, 3))
        if fault.startswith("a storm") or fault == "an outage":
            kind = fault.partition(": ")[2]
            before = machine.proxy.faults[kind or "503"]
            machine.proxy.break_some(0.5 if kind else 1, dice.random(), [kind or "503"])
            time.sleep(4 if kind else dice.uniform(10, 25))
            while machine.proxy.faults[kind or "503"] == before:
                time.sleep(0.2)
            machine.calm()
            return
        self.struck = attempt.number
        rank = attempt.ranks()[0].pid
        if fault == "a signal":
            os.kill(
                dice.choice([rank, attempt.read().agent, machine.process.pid]),
                dice.choice([signal.SIGTERM, signal.SIGKILL]),
            )
        elif fault == "a failing GPU":
            os.kill(rank, signal.SIGUSR2)
        elif fault == "a truncated shard":
            os.truncate(next(machine.scratch.glob("*/cache/pack/*/train.arrow")), 0)
        elif fault == "a wipe under a live run":
            shutil.rmtree(machine.scratch, ignore_errors=True)
        elif fault == "a kill in mid-upload":
            seen = threading.Event()
            moment = dice.choice(["partNumber=2", "?uploadId=", "manifest.json"])
            machine.proxy.fault = lambda line: "stall" if line[0] == "P" and moment in line and not seen.set() else None
            assert seen.wait(120)
            machine.kill(wipe=(wipe := dice.random() < 0.5))
            machine.calm()
            self.machine = Machine(self) if wipe else machine
        elif fault == "a lost machine":
            machine.kill(wipe=True)
            self.machine = Machine(self)
        elif fault == "a race":
            machine.process.terminate()
            machine.process.wait()
            rivals = [Machine(self), Machine(self)]
            self.wait_for_training(*rivals)
            assert [rival.process.wait(120) for rival in rivals if rival is not self.machine] == [1]
        elif fault == "a freeze and a rival":
            machine.signal_all(signal.SIGSTOP)
            self.machine = Machine(self)
            self.wait_for_training()
            machine.signal_all(signal.SIGCONT)
            assert machine.process.wait(120)


def unneeded(server, run):
    """The bucket's objects and uploads that are neither a record of the run nor in a manifest that it needs."""
    dataset = run.dataset()
    folders = [dataset.tokenizer, *dataset.shard_folders(), *(unit.folder for unit in dataset.sources["plays"].units)]
    folders += [*run.store.list("cache/dedup"), "runs/drill/export"]
    folders += [f"runs/drill/checkpoints/step-{step:08d}" for step in run.checkpoints.steps()]
    listed = ((folder, json.loads(run.store.read(f"{folder}/manifest.json"))["files"]) for folder in folders)
    needed = {f"{folder}/{name}" for folder, names in listed for name in (*names, "manifest.json")}
    large = ("cache/", "runs/drill/checkpoints/", "runs/drill/export/")
    names = [name for name in s3.objects(server, "drill") if name.startswith(large) and name not in needed]
    return names + [
        upload["Key"] for upload in s3.client(server).list_multipart_uploads(Bucket=s3.BUCKET).get("Uploads", [])
    ]


def main(folder, server, count, seed):
    steps = STEPS_PER_FAULT * count
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(SITECUSTOMIZE)
    (folder / "slow").touch()
    for name in ("unbroken", "drilled"):
        write_recipe(folder / name, recipe(steps))
    with (folder / "unbroken.log").open("wb") as log:
        reference = subprocess.Popen([LMKILN, "run"], cwd=folder / "unbroken", stdout=log, stderr=log)
    os.environ.update(s3.environment(server), LMKILN_SCRATCH=str(folder / "observer"))
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
    mlflow_store.connect(Workspace(folder))

    with ExitStack() as stack:
        world = World(folder, server, stack, seed)
        stack.callback(lambda: [machine.kill(wipe=False) for machine in world.machines])
        faults = [fault for fault, share in SHARES.items() for _ in range(share)]
        world.dice.shuffle(faults)
        faults = list(SHARES)[-count:] if count <= len(SHARES) else (faults * count)[:count]
        for number, fault in enumerate(faults, 1):
            print(f"{time.strftime('%T')} {number}: {fault}", file=sys.stderr, flush=True)
            world.strike(fault)
        world.wait_for_training()
        (folder / "slow").unlink()
        exit_status = world.machine.process.wait()
        left = [process.pid for machine in world.machines for process in machine.processes()]
    assert reference.wait() == 0

    collected = last_json([LMKILN, "gc", "--yes", "--verify", "--json", "--workspace", URL])
    run, unbroken = Workspace(URL).run("drill"), Workspace(folder / "unbroken/workspace").run("drill")
    result = status.describe(run)
    ours, theirs = (load_file(own.fetch_export() / "model.safetensors") for own in (run, unbroken))
    history = mlflow_store.connect(Workspace(URL)).get_metric_history(result.mlflow_run_id, "train/loss")
    spans = sorted((min(times), max(times)) for machine in world.machines if (times := machine.writes()))
    checks = {
        "the command finished": exit_status == 0,
        "weights equal bit for bit": all(ours[name].tobytes() == theirs[name].tobytes() for name in theirs),
        "every step's loss is the same": set(drill.losses(run)) == set(drill.losses(unbroken)),
        "one MLflow value a step": sorted(metric.step for metric in history) == list(range(1, steps + 1)),
        "no machine wrote after the next had begun": all(one[1] < other[0] for one, other in pairwise(spans)),
        "nothing unneeded after gc": not unneeded(server, run) and len(run.checkpoints.steps()) <= 4,
        "no process left": not left,
    }
    figures = {
        "faults": dict(sorted(Counter(faults).items())),
        "broken requests": sum((machine.proxy.faults for machine in world.machines), Counter()),
        "machines, and those that wrote": [len(world.machines), len(spans)],
        "attempts": Counter(attempt.ended for attempt in result.attempts),
        "exit statuses before a restart": world.exits,
        "gc removed": Counter(item["reason"] for item in collected["items"]),
    }
    print(json.dumps(figures | checks, indent=1))
    return all(checks.values())


if __name__ == "__main__":
    scratch = Path(tempfile.mkdtemp(prefix="drill-"))
    (scratch / "s3").mkdir()
    port = processes.claim_port(processes.LOOPBACK, None)
    with (
        s3.seaweedfs(scratch / "s3") as address,
        processes.prefect_server(Workspace(scratch), processes.LOOPBACK, port, ui=False) as prefect,
    ):
        os.environ["PREFECT_API_URL"] = f"{prefect.url}/api"
        passed = main(scratch, address, int((sys.argv[1:] or [100])[0]), int((sys.argv[2:] or [0])[0]))
    if not passed:
        sys.exit(f"the drill failed; its logs are in {scratch}")
    shutil.rmtree(scratch)
