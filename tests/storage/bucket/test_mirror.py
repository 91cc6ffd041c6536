"""A run between its working copy and its bucket, while either fails."""

import json
import random
import shutil
import subprocess
import sys
import threading
import time

import pytest

from lmkiln import load
from lmkiln.errors import KilnError
from lmkiln.modeling.train.metrics import trace_file
from lmkiln.storage.lease import LeaseHeld, LeaseLost
from lmkiln.storage.run.attempts import Ending, RankRecord
from lmkiln.storage.store import Unreachable
from lmkiln.storage.timing import TIMING
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.launch import supervisor
from lmkiln.tasks.manage import gc
from lmkiln.tasks.manage.verify import find_damage
from lmkiln.tasks.runs import status
from support import command, journal, new_run, s3, wait_for
from support.training import Crash, same_weights, train, trainer, weights


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    for name in ("bucket_patience", "bucket_last_upload", "bucket_fresh"):
        monkeypatch.setattr(TIMING, name, 0)
    monkeypatch.setattr(TIMING, "bucket_sync", 0.2)
    monkeypatch.setattr(TIMING, "lease_beat", 0.3)
    monkeypatch.setattr(TIMING, "bucket_poll", 0.1)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = new_run(tmp_path_factory.mktemp("unbroken"))
    train(run)
    return run


def steps_in(cloud):
    return cloud.machine().run("tiny").checkpoints.steps()


def finish_on(run):
    with run.lease.hold():
        return train(run).heartbeat.record.resumed_from


def cut_off_at_step_12(cloud):
    """Return the run on a machine that saved step 7 in the bucket, and step 12 only in its own copy."""
    run = cloud.new_run(machine="a", checkpoint={"every": 1, "keep": 1}, eval={"every": 999})
    with (
        pytest.raises(Unreachable, match=r"bucket has the checkpoint of step 7\. The same command here"),
        run.lease.hold(),
    ):
        train(run, stop_at=7)
        attempt = run.new_attempt()
        wait_for(lambda: all(map(run.store.has_copy, [shard.path for shard in run.dataset().shards()])))
        cloud.go_down()
        with pytest.raises(Unreachable):
            train(run, attempt=attempt, stop_at=12)
        assert run.checkpoints.steps() == [12]
        assert [entry["step"] for entry, _ in run.metrics.read_stored()][-1] == 7  # which is all that MLflow gets
    cloud.come_back()
    return run


def test_steps_go_on_without_the_bucket_and_the_same_machine_uploads_them_later(cloud, unbroken):
    run = cut_off_at_step_12(cloud)
    assert (steps_in(cloud), run.checkpoints.steps()) == ([7], [12])
    assert finish_on(run) == 12
    other = cloud.machine().run("tiny")
    assert (other.checkpoints.steps(), journal(other, "train/loss")) == ([20], journal(unbroken, "train/loss"))


def test_a_save_in_the_middle_of_an_append_does_not_take_the_journal_for_wiped(cloud):
    run = cloud.new_run()
    with run.lease.hold():
        mirror, _ = run.store._in_run(run.key + "/metrics.jsonl")

        class SavingAtEachChange(dict):
            def __setitem__(self, name, size):
                super().__setitem__(name, size)
                mirror.require_earlier_writes()

        mirror._journal_bytes = SavingAtEachChange()
        run.metrics.append(1, 1, {"x": 1})
    assert journal(cloud.machine().run("tiny"), "x") == {1: 1}


def test_what_a_machine_has_not_uploaded_is_void_once_another_has_taken_over(cloud, unbroken, monkeypatch):
    first = cut_off_at_step_12(cloud)
    monkeypatch.setattr(TIMING, "bucket_lease_stale", 1.5)
    second = cloud.machine().run("tiny")
    with second.lease.hold():
        assert train(second, stop_at=9).heartbeat.record.resumed_from == 7
    assert finish_on(first) == 9
    steps = [entry["step"] for entry, _ in cloud.machine().run("tiny").metrics.read() if "train/loss" in entry]
    assert (steps, same_weights(weights(first), weights(unbroken))) == (list(range(1, 21)), True)


def test_a_run_whose_only_checkpoint_was_lost_with_its_machine_starts_again(cloud):
    run = cloud.new_run()
    with run.lease.hold():
        run.new_attempt().update(ending=Ending("killed"), to_step=5)
    other = cloud.machine().run("tiny")
    with other.lease.hold():
        assert "has reached the bucket" in trainer(other).heartbeat.record.notes[0]


@pytest.mark.slow
def test_an_export_that_could_not_be_uploaded_is_by_the_same_command(cloud):
    run = cloud.new_run(machine="a")
    with pytest.raises(Unreachable), run.lease.hold():
        train(run)
        cloud.go_down()
        export_final_model(run)
    cloud.come_back()
    assert not cloud.machine().run("tiny").is_finished()
    command(cloud.folder, "run", env=cloud.env("a"))
    path = status.describe(cloud.machine().run("tiny")).export
    assert load(path).metadata.run.step == 20


def test_a_flow_that_fails_leaves_the_lease_to_ranks_that_are_still_saving(cloud):
    run = cloud.new_run()
    code = "import sys, lmkiln.storage.run.folder as f; r = f.Run.of_this_process(sys.argv[1]); input('up')\n"
    code += "r.metrics.append(9, 1, {'x': 1}); r.store.make_durable(r.key)"
    with pytest.raises(Crash), run.lease.hold():
        rank = subprocess.Popen(
            [sys.executable, "-P", "-c", code, run.folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert rank.stdout.read(2) == b"up"
        raise Crash
    rank.communicate(b"\n")
    assert journal(cloud.machine().run("tiny"), "x") == {9: 1}


def test_a_clock_that_is_ahead_takes_no_live_lease(cloud):
    record = {"host": "behind", "pid": 7, "token": "x", "beat": time.time() - 600}
    cloud.put("runs/tiny/holder.json", json.dumps(record))
    renewal = threading.Timer(
        0.5, cloud.put, ["runs/tiny/holder.json", json.dumps(record | {"beat": record["beat"] + 1})]
    )
    renewal.start()
    with pytest.raises(LeaseHeld, match="on behind"):
        cloud.machine().run("tiny").lease.require_free()


def test_a_damaged_ledger_costs_only_time(cloud):
    run = cloud.new_run()
    (run.store.root.parent / ".ledger.db").write_bytes(b"rot" * 999)
    assert finish_on(run) == 0


def test_a_shard_that_is_found_unlike_its_hash_is_not_trained_on(cloud):
    (key, *_) = [shard.path for shard in cloud.new_run().dataset().shards()]
    content = bytearray(cloud.get(key))
    content[2000] ^= 1
    cloud.put(key, bytes(content))
    run = cloud.machine().run("tiny")
    with run.lease.hold(), pytest.raises(KilnError, match="another hash"):
        own = trainer(run)
        wait_for(lambda: run.store.damaged, 20)
        own.train()


def test_an_outage_is_reported_and_so_is_its_end(cloud, caplog):
    caplog.set_level("INFO", "lmkiln")
    with cloud.new_run().lease.hold():
        cloud.go_down()
        wait_for(lambda: "does not answer (HTTP 503). Work goes on in the working copy" in caplog.text, 20)
        cloud.come_back()
        wait_for(lambda: "the bucket is up to date with the run's records again" in caplog.text, 20)


def test_a_checkpoint_counts_only_with_its_manifest_and_the_one_before_stands_until_then(cloud):
    run = cloud.new_run(checkpoint={"keep": 1}, eval={"every": 999})
    with run.lease.hold():
        train(run, stop_at=5)
        cloud.proxy.fault = lambda line: "500" if "step-00000010/manifest" in line and "PUT" in line else None
        with pytest.raises(Crash):
            train(run, crash_at=12)
        wait_for(lambda: cloud.proxy.faults)
        assert "runs/tiny/checkpoints/step-00000010/rank-00000.safetensors" in cloud.objects()
        assert (steps_in(cloud), run.checkpoints.steps()) == ([5], [10])
        cloud.come_back()
    assert steps_in(cloud) == [10]
    assert {name.split("/")[3] for name in cloud.objects("runs/tiny/checkpoints")} == {"step-00000010"}


@pytest.mark.parametrize("wiped", ["runs/tiny/checkpoints", "runs/tiny/metrics.jsonl", "runs", ".mirrors", "."])
def test_a_working_copy_that_is_wiped_under_a_live_holder_costs_the_bucket_nothing(cloud, unbroken, wiped):
    run = cloud.new_run()
    with run.lease.hold():
        train(run, stop_at=12)
        before = cloud.objects("runs/tiny/checkpoints")
        path = run.store.root / wiped
        path.unlink() if path.is_file() else shutil.rmtree(path, ignore_errors=True)
        run.store.exchange_records(run.key)
        run.store.make_durable(run.key)
        assert cloud.objects("runs/tiny/checkpoints") == before
        train(run)
    assert journal(cloud.machine().run("tiny"), "train/loss") == journal(unbroken, "train/loss")


def test_a_wipe_is_the_cause_of_an_attempts_end_whatever_error_its_rank_reports(cloud, monkeypatch):
    run = cloud.new_run()

    def fail_in_a_wipe(run, attempt, prefix):
        shutil.rmtree(run.store.root, ignore_errors=True)
        run.store.exchange_records(run.key)
        attempt.write_heartbeat(RankRecord(rank=0, host="", pid=0, ending=Ending("error", "no such file")))
        return subprocess.Popen(["false"], stdin=subprocess.PIPE)

    monkeypatch.setattr(supervisor, "_start_agent", fail_in_a_wipe)
    with run.lease.hold():
        record = supervisor.run_attempt(run, run.recipe().compute, lambda: None).read()
    assert record.ending == Ending("storage fault", "this machine's working copy was deleted")


@pytest.mark.parametrize("step", [9, 11])  # before a save, and after it
def test_no_checkpoint_goes_up_whose_metrics_were_wiped(cloud, unbroken, step):
    run = cloud.new_run(eval={"every": 999})
    with run.lease.hold():
        train(run, stop_at=5)
        own = trainer(run)

        def wipe(*_):
            if own.step == step:
                own.checkpoint_writer.wait()
                run.metrics.path.unlink()

        own.model.model.register_forward_hook(wipe)
        cloud.proxy.fault = lambda line: "503" if line.startswith("PUT") and "holder" not in line else None
        with pytest.raises(OSError, match="Stale file handle"):
            own.train()
        cloud.come_back()
    assert finish_on(cloud.machine().run("tiny")) == 5
    assert journal(cloud.machine().run("tiny"), "train/loss") == journal(unbroken, "train/loss")


def test_of_machines_that_race_for_a_run_one_gets_it(cloud):
    runs = [cloud.machine().run("tiny") for _ in range(6)]
    together = threading.Barrier(len(runs))
    losers = []

    def race(run):
        run.store.check_writable()
        together.wait()
        try:
            with run.lease.hold():
                run.metrics.append(1, run.new_attempt().number, {})
                wait_for(lambda: len(losers) == len(runs) - 1, 20)
        except LeaseHeld:
            losers.append(run)

    threads = [threading.Thread(target=race, args=(run,)) for run in runs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    seen = cloud.machine().run("tiny")
    assert (len(losers), len(seen.attempts()), len(list(seen.metrics.read()))) == (5, 1, 1)


def test_an_attempts_number_is_given_once(cloud):
    one, other = cloud.new_run(), cloud.machine().run("tiny")
    assert one.new_attempt().number == 1
    with pytest.raises(LeaseHeld, match="another machine has begun attempts/0001"):
        other.store.claim("runs/tiny/attempts/0001")


def test_a_holder_that_was_replaced_writes_nothing_more(cloud):
    run = cloud.new_run()
    with pytest.raises(LeaseLost), run.lease.hold():
        own = trainer(run)
        run.store.make_durable(run.key)
        rival = {"host": "elsewhere", "pid": 7, "token": "x", "beat": time.time()}
        wait_for(lambda: cloud.put("runs/tiny/holder.json", json.dumps(rival)) or time.sleep(0.5) or run.lease.lost())
        since = time.time()
        with pytest.raises(LeaseLost):
            own.train()
    assert not cloud.proxy.requests(since).keys() & {"PUT", "POST", "DELETE"}
    assert json.loads(cloud.get("runs/tiny/holder.json")) == rival


def test_a_damaged_working_copy_is_fetched_again_and_a_damaged_bucket_gives_the_checkpoint_before(cloud, unbroken):
    run = cloud.new_run()
    with run.lease.hold():
        train(run, stop_at=12)
    (run.checkpoints.fetch(12) / "rank-00000.safetensors").write_bytes(b"rot")
    assert run.checkpoints.find_corruption(12) is None
    key = "runs/tiny/checkpoints/step-00000012/rank-00000.safetensors"
    cloud.put(key, cloud.get(key)[:-1] + b"?")
    assert list(find_damage(cloud.machine())) == [key.rpartition("/")[0]]
    assert finish_on(cloud.machine().run("tiny")) == 10
    assert same_weights(weights(cloud.machine().run("tiny")), weights(unbroken))


def test_a_local_workspace_that_is_copied_to_a_bucket_resumes_there(cloud, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr("lmkiln.storage.bucket.records.SEGMENT_BYTES", 100)
    local = new_run(tmp_path / "local")
    with local.lease.hold(), pytest.raises(Crash):
        train(local, crash_at=13)
    local.store.append("runs/tiny/metrics.jsonl", b'{"step": 13, "att')
    (local.checkpoints.staging_dir(15, 1) / "a").mkdir(parents=True)
    (local.checkpoints.staging_dir(15, 1) / "rank-00000.safetensors").write_text("half")
    s3.copy_folder(local.store.root, cloud.server, cloud.prefix)
    for folder in ("runs/", "runs/tiny/", "runs/tiny/logs/", "cache/pack/"):  # as consoles mark them
        cloud.put(folder, b"")
    assert finish_on(cloud.machine().run("tiny")) == 10
    run = cloud.machine().run("tiny")
    assert same_weights(weights(run), weights(unbroken))
    assert [json.loads(line)["step"] for line in run.metrics.path.read_text().splitlines()][-1] == 20
    assert journal(run, "train/loss") == journal(unbroken, "train/loss")
    assert "runs/tiny/checkpoints/.partial-15-1" in [
        item.path for item in gc.collect(cloud.machine(), delete=True).items
    ]


def test_gc_ends_abandoned_uploads_but_not_a_live_runs(cloud):
    run = cloud.new_run()
    needed = cloud.objects()
    cut_short = ["cache/pack/x-1/train.arrow", "runs/tiny/export/config.json", "runs/never/origin/config.json"]
    for key in cut_short:
        cloud.put(key, b"half")
    cloud.put("runs/never/holder.json", json.dumps({"host": "a", "pid": 7, "token": "x", "beat": 0, "released": True}))
    cloud.put("runs/being copied/plan.json", b"[]")
    large = {"Bucket": s3.BUCKET, "Key": f"{cloud.prefix}/runs/tiny/checkpoints/step-00000005/rank-00000.safetensors"}
    upload = cloud.client.create_multipart_upload(**large)["UploadId"]
    cloud.client.upload_part(**large, UploadId=upload, PartNumber=1, Body=b"12345")
    with run.lease.hold():
        assert {item.path for item in gc.collect(cloud.machine(), delete=False).items} == {
            "cache/pack/x-1",
            "runs/never",
        }
    items = gc.collect(cloud.machine(), delete=True).items
    assert [item.bytes for item in items if item.reason == "an abandoned upload"] == [5]
    assert not cloud.client.list_multipart_uploads(Bucket=s3.BUCKET, Prefix=cloud.prefix).get("Uploads")
    assert cloud.objects().keys() - needed.keys() == {
        ".clock",
        "flows/.preparing/.lock/holder.json",
        "runs/being copied/plan.json",
    }


def test_a_limit_that_is_no_number_is_refused(cloud, monkeypatch):
    monkeypatch.setenv("LMKILN_SCRATCH_GB", "50GB")
    with pytest.raises(KilnError, match="LMKILN_SCRATCH_GB: '50GB' is not a number"):
        cloud.machine().store.check_writable()


def test_status_pulls_neither_a_profiler_trace_nor_the_held_out_text(cloud):
    run = cloud.new_run(machine="a")
    trace = random.Random(0).randbytes(9 * 2**20)  # too large for one request
    with run.lease.hold():
        trace_file(run, 3, 0).write_bytes(trace)
    assert cloud.get("runs/tiny/logs/trace-step-3-rank-0.json") == trace
    cloud.proxy.log.clear()
    other = cloud.machine().run("tiny")
    status.describe(other)
    assert not [line for _, line, _ in cloud.proxy.log if "trace-" in line or ".gz" in line]
    assert other.store.exists(other.held_out.key)
    assert other.held_out.read() == run.held_out.read() != []
    with run.lease.hold():
        assert trace_file(run, 3, 0).exists()
    assert not [line for _, line, _ in cloud.proxy.log if "trace-" in line and not line.startswith("HEAD")]
