"""A model test: the real leases, mirror, records and uploader, under seeded orders of faults on simulated machines.

Supervisors and their ranks train one run, while requests fail and machines are killed, frozen, cut off and wiped. The
bucket is checked after each write. A failure names its seed; set LMKILN_MODEL_SEED to play that one alone.
"""

import gc
import hashlib
import json
import logging
import os
import shutil
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

from lmkiln.errors import KilnError
from lmkiln.storage import files
from lmkiln.storage.bucket import records, sealed
from lmkiln.storage.bucket.lease import BucketLease
from lmkiln.storage.bucket.store import BucketStore
from lmkiln.storage.bucket.uploader import Uploader
from lmkiln.storage.formats import manifest
from lmkiln.storage.formats.jsonl_log import JsonlLog
from lmkiln.storage.timing import TIMING
from support import simulation

URL = "az://kiln"
RUN = "runs/a"
METRICS = f"{RUN}/metrics.jsonl"
HOLDER = f"{RUN}/holder.json"
SEEDS = 2000
WIPED = [".", ".", ".mirrors", f"{RUN}/checkpoints", METRICS]


def checkpoint(step):
    return f"{RUN}/checkpoints/step-{step:08d}"


def local_steps(store):
    return [int(key[-8:]) for key in store.list(f"{RUN}/checkpoints", "step-*")]


class Model:
    """One order of faults. `history` says what happened, for the report of a failure."""

    def __init__(self, seed, folder):
        self.world = simulation.World(seed, self.check_write)
        self.dice = self.world.dice
        self.folder = folder
        self.machines = []
        self.processes = []
        self.attempts = set()
        self.history = []
        self.violations = []
        self.token = None  # of the bucket's lease
        self.journal = b""  # as the bucket has it
        self.confirmed_journal = b""  # without the lines of a request that came after its sender had given it up
        self.newest_step = 0  # of the bucket's checkpoints

    def note(self, machine, text):
        self.history.append(f"{self.world.now:6.2f} s, machine {machine.root.name}: {text}")

    def require(self, condition, promise):
        """Record a broken promise. The code under test might swallow an exception."""
        if not condition:
            self.violations.append(promise)

    # What the bucket must look like at all times

    def check_write(self, process, key):
        objects = self.world.objects
        if self.violations or not key.startswith(RUN):
            return
        self.note(process.machine, f"{'wrote' if key in objects else 'deleted'} {key}")
        if key == HOLDER:
            self.token = process.token = json.loads(objects[key].data)["token"]
        self.require(process.token == self.token, "a replaced holder writes nothing")
        if key.startswith(METRICS):
            self.check_journal()
        elif "/checkpoints/" in key:
            self.check_checkpoints()

    def stored_steps(self):
        return [json.loads(line)["step"] for line in self.journal.splitlines()]

    def check_journal(self):
        journal = b""
        for key in sorted(key for key in self.world.objects if key.startswith(METRICS)):
            self.require(int(key.partition("@")[2] or 0) == len(journal), "a journal's segments fit together")
            journal += self.world.objects[key].data
        self.require(journal.startswith(self.confirmed_journal), "a journal loses no confirmed line")
        if not self.world.is_late_request:
            self.confirmed_journal = journal
        if not self.violations:
            self.journal = journal
            steps = set(self.stored_steps())
            self.require(steps == set(range(1, len(steps) + 1)), "a journal has no gap")

    def check_checkpoints(self):
        objects = self.world.objects
        newest = 0
        for key in (key for key in objects if "/checkpoints/" in key and key.endswith(manifest.NAME)):
            saved = json.loads(objects[key].data)
            newest = max(newest, saved["step"])
            for name, entry in saved["files"].items():
                stored = objects.get(f"{checkpoint(saved['step'])}/{name}")
                is_whole = stored and hashlib.sha256(stored.data).hexdigest() == entry["sha256"]
                self.require(is_whole, "a checkpoint that the bucket lists is whole")
        self.require(newest >= self.newest_step, "a checkpoint goes only after a newer one has come")
        if newest > self.newest_step:
            self.require(newest in self.stored_steps(), "a checkpoint comes after its metrics")
        self.newest_step = newest

    # The processes

    def start(self, machine, main, token=None):
        def run(process):
            try:
                main(process, BucketStore(URL, machine.root))
            except (KilnError, TimeoutError) as error:
                self.note(machine, f"a process ended with {error!r}")
            except OSError as error:
                self.require(machine.wipes, f"no file error without a wipe, but {error!r}")

        process = self.world.start_process(machine, run)
        process.token = token
        process.is_rank = token is not None
        self.processes.append(process)
        return process

    def supervise(self, process, store):
        """What `lmkiln run` does to the store: an attempt, and another if its files were wiped."""
        machine = process.machine
        lease = store.lease(RUN)
        with lease.hold():
            for orphan in self.living(machine):
                if orphan.is_rank:
                    orphan.ended.wait()
            if not store.exists(f"{RUN}/{manifest.NAME}"):
                store.write(f"{RUN}/{manifest.NAME}", b"{}")
            for _ in range(2):
                attempt = store.begin_attempt(f"{RUN}/attempts")
                self.require(attempt not in self.attempts, "an attempt's number is given once")
                self.attempts.add(attempt)
                wipes = machine.wipes
                rank = self.start(machine, partial(self.train, process, int(attempt[-4:])), process.token)
                while not rank.ended.wait(3):
                    if lease.lost() or store.has_lost_attempt(attempt):
                        rank.end()
                if lease.lost() or machine.wipes == wipes:
                    break
                store.recover_attempt(attempt, lambda cause: None)

    def train(self, supervisor, attempt, process, store):
        """What a rank does to the store: resume, log each step, save and prune, and at its end wait for the bucket."""
        store.lease(RUN).inherit()
        metrics = JsonlLog(store, METRICS)
        step = max(local_steps(store), default=0)
        for _ in range(self.dice.randint(1, 3)):
            if not supervisor.is_alive:
                break
            self.world.sleep(self.dice.uniform(0.5, 6))
            step += 1
            metrics.append(step, attempt, {})
            staging_dir = store.path(f"{RUN}/checkpoints/.partial-{step}-{attempt}")
            staging_dir.mkdir()
            (staging_dir / "weights.bin").write_text(f"step {step} of attempt {attempt}")
            manifest.write(staging_dir, manifest.Manifest(step=step))
            os.utime(staging_dir / manifest.NAME, (0, next(self.world.numbers)))  # the real clock may not have ticked
            if store.exists(f"{RUN}/attempts/{attempt + 1:04d}"):  # a newer attempt fences this one off
                return
            store.commit(staging_dir, checkpoint(step))
            self.note(process.machine, f"saved step {step}")
            for older in local_steps(store)[:-1]:
                store.delete(checkpoint(older))
        written = files.read_bytes(store.path(METRICS)) or b""
        store.make_durable(RUN, in_haste=True)
        if not process.machine.wipes:
            self.require(self.newest_step >= step and self.journal.startswith(written), "a flush stores everything")

    def read_afresh(self, process, store):
        with store.lease(RUN).hold() if self.dice.random() < 0.25 else nullcontext():
            self.require(max(local_steps(store), default=0) == self.newest_step, "a new machine finds the last step")
            if self.newest_step:
                self.require(not manifest.verify(store, checkpoint(self.newest_step)), "a new machine can resume")
            self.require((store.read(METRICS) or b"") == self.journal, "a new machine reads the whole journal")
            process.has_read = True

    # The faults

    def living(self, machine):
        return [process for process in self.processes if process.machine is machine and process.is_alive]

    def new_machine(self):
        clock_error = self.dice.choice([0, 0, -600, 600])
        self.machines.append(simulation.Machine(self.folder / str(len(self.machines)), clock_error))
        return self.machines[-1]

    def wipe(self, machine):
        path = machine.root / self.dice.choice(WIPED)
        self.note(machine, f"lost {path.relative_to(self.folder)}")
        machine.wipes += 1
        shutil.rmtree(path, ignore_errors=True)
        path.unlink(missing_ok=True)
        if path == machine.root:
            machine.locks = {}  # their files are gone, so they keep nobody out

    def strike(self):
        """Inflict a fault on the machine that wrote the lease last, and start the command again somewhere."""
        world = self.world
        holders = (process.machine for process in reversed(self.processes) if process.token == self.token)
        machine = next(holders, self.machines[-1])
        fault = self.dice.choice(["kill", "kill the supervisor", "freeze", "outage", "wipe", "kill and wipe", "rivals"])
        self.note(machine, fault.upper())
        for process in self.living(machine):
            if fault in ("kill", "kill and wipe") or (fault == "kill the supervisor" and not process.is_rank):
                process.end()
        if fault.endswith("wipe"):
            self.wipe(machine)
        elif fault == "freeze":
            machine.frozen_until = world.now + self.dice.uniform(10, 45)
        elif fault == "outage":
            machine.offline_until = world.now + self.dice.uniform(5, 35)
        elif fault == "rivals":
            self.start(self.new_machine(), self.supervise)
        self.start(self.dice.choice([*self.machines, self.new_machine()]), self.supervise)

    def play(self):
        world = self.world
        world.fault_share = self.dice.choice([0, 0.03, 0.1])
        self.start(self.new_machine(), self.supervise)
        first = self.dice.uniform(2, 13)
        world.after(first, self.strike)
        if self.dice.random() < 0.4:
            world.after(first + self.dice.uniform(0, 35), self.strike)
        world.run_until(600, lambda: self.violations)
        self.require(self.violations or not any(process.is_alive for process in self.processes), "every process ends")
        world.fault_share = 0
        reader = self.start(self.new_machine(), self.read_afresh)
        reader.has_read = False
        world.run_until(world.now + 60, lambda: self.violations)
        self.require(reader.has_read, "a new machine gets at the run once the faults are over")


@pytest.fixture
def play(monkeypatch, tmp_path):
    """A function that plays the order of faults of a seed, and raises an AssertionError if it breaks a promise."""
    simulation.patch(monkeypatch)
    monkeypatch.setattr(BucketStore, "check_writable", lambda self: None)
    monkeypatch.setattr(records, "SEGMENT_BYTES", 100)
    # The lease keeps its real times. The others are stretched or cut, so that less happens in which nothing can fail.
    timing = {"lease_beat": 5, "bucket_lease_stale": 20, "bucket_poll": 4, "bucket_sync": 9, "bucket_fresh": 2}
    for name, seconds in (timing | {"bucket_patience": 15, "bucket_last_upload": 8, "bucket_first_contact": 5}).items():
        monkeypatch.setattr(TIMING, name, seconds)
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tmp_path

    def play_seed(seed):
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            model = Model(seed, Path(folder))
            try:
                model.play()
            except Exception as error:
                raise AssertionError(f"seed {seed} crashed, after:\n" + "\n".join(model.history)) from error
            finally:
                broken = model.violations[:1]
                history = "\n".join(model.history)
                model.world.close()
        assert not broken, f"seed {seed} breaks the promise that {broken[0]}:\n{history}"

    logging.disable(logging.WARNING)
    gc.freeze()  # or each collection would walk all that earlier tests have imported
    yield play_seed
    gc.unfreeze()
    logging.disable(logging.NOTSET)


def test_no_order_of_faults_breaks_a_promise(play):
    chosen = os.environ.get("LMKILN_MODEL_SEED")
    for seed in [int(chosen)] if chosen else range(SEEDS):
        play(seed)


def delete_pruned_at_once(upload):
    def broken(self, *arguments):
        self._delete_pruned(self._records.deletions())
        upload(self, *arguments)

    return broken


def delete_manifest_last(bucket, key):
    for name in sorted(bucket.list(key), reverse=True):
        bucket.delete(f"{key}/{name}")


@pytest.mark.parametrize(
    ("owner", "name", "broken", "promise"),
    [
        (BucketLease, "_seconds_since_renewal", lambda self, stored: 999, "a replaced holder writes nothing"),
        (Uploader, "upload", delete_pruned_at_once(Uploader.upload), "a checkpoint goes only after a newer one"),
        (sealed, "delete", delete_manifest_last, "a checkpoint that the bucket lists is whole"),
        (records.Records, "note_journal", lambda self, name: None, "a checkpoint comes after its metrics"),
    ],
    ids=["a live lease taken", "pruning first", "manifest last", "lost metrics unnoticed"],
)
def test_the_model_finds_a_fault_that_is_put_into_the_code(play, monkeypatch, owner, name, broken, promise):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=rf"seed \d+ breaks the promise that {promise}"):
        for seed in range(SEEDS):
            play(seed)
