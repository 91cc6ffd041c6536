"""A lease has one holder: whatever the machines' clocks say, however long one is frozen, and if its record rots."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from lmkiln.storage import files, timing
from lmkiln.storage.lease import UNKNOWN, Lease, LeaseHeld, LeaseLost, decode_holder
from lmkiln.storage.timing import TIMING
from lmkiln.storage.workspace import Workspace
from support import failing, wait_for
from support.buckets import DAMAGES

KEY = "flows/tiny"
RECORD = f"{KEY}/holder.json"
QUICK = {"lease_beat": 0.1, "bucket_poll": 0.05, "folder_lease_watch": 1, "lease_turn": 1}
STALE = {"folder_lease_stale": 1.5, "bucket_lease_stale": 1.5}

HOLDER = f"""
import socket, sys, time
host, clock_error = sys.argv[1:]
real_time = time.time
time.time = lambda: real_time() + float(clock_error)
if host:
    socket.gethostname = lambda: host
from lmkiln.storage import files, lease, workspace
write = files.write_bytes
files.write_bytes = lambda *given, **options: time.sleep(0.1) or write(*given, **options)  # a slow file server
own = workspace.Workspace().store.lease({KEY!r})
input("ready")
try:
    with own.hold():
        input("holds")
        own.confirm()
except lease.LeaseHeld:
    sys.exit(3)
except lease.LeaseLost:
    sys.exit(4)
"""


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    for name, seconds in QUICK.items():
        monkeypatch.setattr(TIMING, name, seconds)


def shorten_staleness(monkeypatch):
    for name, seconds in STALE.items():
        monkeypatch.setattr(TIMING, name, seconds)


@pytest.fixture
def start_process():
    """A function that starts a process which, at each line of input, takes the lease and then releases it."""
    with ExitStack() as stack:

        def start(shared, host="elsewhere", clock_error=0):
            times = json.dumps({name: getattr(TIMING, name) for name in QUICK | STALE})
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", HOLDER, host, str(clock_error)],
                env=os.environ | shared.env() | {timing.VARIABLE: times},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout.read(5) == b"ready"
            return process

        yield start


def holding(process):
    process.stdin.write(b"\n")
    assert process.stdout.read(5) == b"holds"
    return process


def lease_of(shared):
    return shared.machine().store.lease(KEY)


in_a_folder = pytest.mark.parametrize("shared", ["folder"], indirect=True)


@in_a_folder
def test_a_live_holder_on_this_machine_is_named_and_a_dead_one_replaced_at_once(shared, start_process, caplog):
    caplog.set_level("INFO", "lmkiln")
    other = holding(start_process(shared, host=""))
    with pytest.raises(LeaseHeld, match=f"process {other.pid}"), lease_of(shared).hold():
        pass
    other.kill()
    other.wait()
    with lease_of(shared).hold():
        assert lease_of(shared).holder()["pid"] == os.getpid()
    assert lease_of(shared).holder() is None
    assert "waiting" not in caplog.text


@pytest.mark.parametrize("clock_error", [-600, 600])
def test_a_holder_with_a_wrong_clock_counts_while_it_lives_and_no_longer(
    shared, start_process, monkeypatch, clock_error
):
    other = holding(start_process(shared, clock_error=clock_error))
    assert lease_of(shared).holder()["pid"] == other.pid
    with pytest.raises(LeaseHeld, match="on elsewhere"), lease_of(shared).hold():
        pass
    other.kill()
    shorten_staleness(monkeypatch)
    wait_for(lambda: lease_of(shared).holder() is None, 20, every=0.2)
    with lease_of(shared).hold():
        assert lease_of(shared).holder()["pid"] == os.getpid()


def test_a_frozen_holder_that_wakes_after_another_has_come_and_gone_has_lost(shared, start_process, monkeypatch):
    shorten_staleness(monkeypatch)
    frozen = holding(start_process(shared))
    frozen.send_signal(signal.SIGSTOP)
    time.sleep(STALE["folder_lease_stale"])
    with lease_of(shared).hold():
        pass
    left = shared.get(RECORD)
    frozen.send_signal(signal.SIGCONT)
    time.sleep(5 * TIMING.lease_beat)
    frozen.communicate(b"\n")
    assert (frozen.returncode, shared.get(RECORD)) == (4, left)


def test_a_frozen_holder_that_nobody_has_replaced_goes_on(shared, start_process, monkeypatch):
    shorten_staleness(monkeypatch)
    frozen = holding(start_process(shared))
    frozen.send_signal(signal.SIGSTOP)
    wait_for(lambda: lease_of(shared).holder() is None, 20, every=0.2)
    frozen.send_signal(signal.SIGCONT)
    wait_for(lease_of(shared).holder, 20)
    frozen.communicate(b"\n")
    assert frozen.returncode == 0


@in_a_folder
def test_of_two_hosts_that_take_a_free_lease_at_once_one_gets_it(shared, start_process):
    racers = [start_process(shared, host) for host in "ab"]
    for racer in racers:
        racer.stdin.write(b"\n")
    wait_for(lambda: any(racer.poll() is not None for racer in racers), 20)
    for racer in racers:
        racer.communicate(b"\n")
    assert sorted(racer.returncode for racer in racers) == [0, 3]


def test_a_process_that_died_while_taking_a_lease_holds_up_the_next_only_briefly(tmp_path):
    (tmp_path / ".taking").mkdir()
    (tmp_path / ".taking/token").touch()
    with Lease(tmp_path).hold():
        assert not list(tmp_path.glob(".taking*"))


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_record_is_not_taken_for_a_free_lease_and_its_holder_repairs_it(shared, monkeypatch, damage):
    monkeypatch.setattr(TIMING, "lease_beat", 0.5)
    monkeypatch.setattr(TIMING, "folder_lease_watch", 15)
    own = lease_of(shared)
    with own.hold():
        token = own.holder()["token"]
        shared.put(RECORD, DAMAGES[damage](shared.get(RECORD)))
        assert lease_of(shared).holder() is not None
        with pytest.raises(LeaseHeld):
            lease_of(shared).require_free()
        wait_for(lambda: decode_holder(shared.get(RECORD))["token"] == token, 10)
        own.confirm()


def test_the_damaged_record_of_a_dead_holder_is_replaced(shared, monkeypatch):
    with lease_of(shared).hold():
        record = shared.get(RECORD)
    shared.put(RECORD, DAMAGES["cut"](record))
    shorten_staleness(monkeypatch)
    with lease_of(shared).hold():
        assert lease_of(shared).holder()["pid"] == os.getpid()


def test_no_flipped_bit_makes_a_record_another(tmp_path):
    with Lease(tmp_path).hold():
        record = (tmp_path / "holder.json").read_bytes()
    whole = decode_holder(record)
    assert whole["pid"] == os.getpid()
    for bit in range(8 * len(record)):
        flipped = bytearray(record)
        flipped[bit // 8] ^= 1 << bit % 8
        assert decode_holder(bytes(flipped)) in (UNKNOWN, whole)


def test_a_lease_is_renewed_after_a_storage_error_and_its_loss_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(TIMING, "lease_beat", 0.01)
    monkeypatch.setattr(TIMING, "folder_lease_watch", 15)
    own = Lease(tmp_path)
    rival = {"host": "elsewhere", "pid": 7, "token": "x", "beat": time.time()}
    with own.hold():
        with failing(Path, "open", times=3):
            pass
        since = time.time()
        wait_for(lambda: own.holder()["beat"] > since, 10)
        assert not own.lost()
        files.write_json(tmp_path / "holder.json", rival)
        assert own.lost()
        (tmp_path / "holder.json").unlink()  # the rival is done, and takes the lease again
        assert own.lost()
        files.write_json(tmp_path / "holder.json", rival)
    assert own.holder() == rival


def test_a_holder_that_was_replaced_writes_no_record_of_its_model(cloud):
    workspace = cloud.machine()
    own = workspace.flow_lease("tiny")
    rival = json.dumps({"host": "elsewhere", "pid": 7, "token": "x", "beat": time.time()})
    with pytest.raises(LeaseLost), own.hold():
        cloud.put(RECORD, rival)
        wait_for(own.lost, 10)
        workspace.last_refresh("tiny").write({"outcome": "late"})
    assert list(cloud.objects(KEY)) == [RECORD]


def test_in_a_folder_too_a_holder_that_was_replaced_changes_no_record(tmp_path):
    workspace = Workspace(tmp_path)
    record = workspace.last_refresh("tiny")
    with workspace.flow_lease("tiny").hold():
        record.write({"outcome": "in time"})
        files.write_json(tmp_path / RECORD, {"host": "elsewhere", "pid": 7, "token": "x", "beat": time.time()})
        for change in (lambda: record.write({"outcome": "late"}), record.delete):
            with pytest.raises(LeaseLost):
                change()
    assert record.read() == {"outcome": "in time"}
