"""Damage to a working copy, and to the bucket's own objects. Set LMKILN_ALL_DAMAGE to try every kind on each file."""

import os
import random
import re
import shutil

import pytest

from lmkiln.errors import KilnError
from lmkiln.storage.bucket import store as bucket_store
from lmkiln.storage.formats import manifest
from lmkiln.storage.store import Unreachable
from lmkiln.storage.timing import TIMING
from lmkiln.storage.workspace import Workspace
from support import clouds, journal, s3, wait_for
from support.buckets import DAMAGES, Shared
from support.training import train
from support.web import serving

OUTPUT = "cache/pack/a-1"
KINDS = [*DAMAGES, "deleted"]


@pytest.fixture
def azure(monkeypatch):
    """A bucket in this process's memory, whose objects are quickly put back."""
    for name in ("bucket_patience", "bucket_last_upload", "bucket_fresh"):
        monkeypatch.setattr(TIMING, name, 0)
    monkeypatch.setattr(TIMING, "bucket_poll", 0.05)
    with serving(clouds.Azure(deletes_folders=True)) as mock:
        for name, value in mock.environment().items():
            monkeypatch.setenv(name, value)
        yield mock


def damage(path, kind):
    """A flipped bit leaves the file's time as it was, as rot does."""
    stat = path.stat()
    data = path.read_bytes()
    path.unlink()  # it may be a link
    if kind != "deleted":
        path.write_bytes(DAMAGES[kind](data))
    if kind == "flipped":
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def run_objects(azure):
    """Return a run's objects, without the lease and the attempts that `begin_attempt` adds."""
    return {key: own.data for key, own in azure.objects.items() if not re.search("^ws/(?!runs)|holder|/000[34]/", key)}


def publish_output(shared):
    with shared.machine().store.publish(OUTPUT) as folder:
        (folder / "shard").write_bytes(b"tokens")
        manifest.write(folder, manifest.Manifest())


def begin_attempt(run):
    with run.lease.hold():
        run.new_attempt()


@pytest.mark.slow
def test_no_damage_to_a_working_copy_reaches_the_bucket_or_a_reader(azure, tmp_path, monkeypatch):
    shared = Shared(tmp_path, "az://kiln/ws")
    run = shared.new_run(machine="a", checkpoint={"keep": 1, "every": 99}, eval={"every": 999})
    with pytest.raises(Unreachable), run.lease.hold():
        train(run, stop_at=7)
        attempt = run.new_attempt()
        wait_for(lambda: all(map(run.store.has_copy, [shard.path for shard in run.dataset().shards()])))
        azure.is_down = True
        run.record("note.json").write({"written": "during the outage"})
        train(run, attempt=attempt, stop_at=12)
    azure.is_down = False
    losses = journal(run, "train/loss")
    root = run.store.root
    shutil.copytree(root, tmp_path / "saved")
    stored = dict(azure.objects)
    before = run_objects(azure)

    def resume_after(name=None, kind=None):
        """Damage a file, upload what is left as the same command would, and return the step that the bucket has."""
        shutil.rmtree(root)
        shutil.copytree(tmp_path / "saved", root)
        azure.objects = {key: own._replace(modified=0) for key, own in stored.items()}  # so that the lease is stale
        if name:
            damage(root / name, kind)
        monkeypatch.setattr(bucket_store, "_opened", {})
        own = shared.machine("a").run("tiny")
        try:
            begin_attempt(own)
        except KilnError as error:
            assert name in str(error)
            begin_attempt(own)
        step = max(step for step in own.checkpoints.steps() if not own.checkpoints.find_corruption(step))
        assert f"ws/runs/tiny/checkpoints/step-{step:08d}/manifest.json" in azure.objects
        assert journal(own, "train/loss").items() >= {(at, loss) for at, loss in losses.items() if at <= step}
        return step

    assert resume_after() == 12
    after = run_objects(azure)
    paths = (path.relative_to(tmp_path / "saved") for path in (tmp_path / "saved").rglob("*") if path.is_file())
    dice = random.Random(0)
    steps = []
    for name in sorted(str(path) for path in paths if not {"cache", ".locks"} & set(path.parts)):
        for kind in KINDS if os.environ.get("LMKILN_ALL_DAMAGE") else [dice.choice(KINDS)]:
            print(name, kind)
            steps.append(resume_after(name, kind))
            now = run_objects(azure)
            assert all(data in (before.get(key), after.get(key)) for key, data in now.items())
            assert now.keys() >= before.keys() & after.keys()
            for key in (key for key in now if key.endswith((".json", ".jsonl", ".yaml"))):
                assert (root / key.removeprefix("ws/")).read_bytes() == now[key], key
    assert set(steps) == {7, 12}


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_marker_does_not_make_a_working_copy_a_workspace_of_its_own(azure, tmp_path, kind):
    shared = Shared(tmp_path, "az://kiln/ws")
    shared.machine("a").run("tiny").exists()
    root = shared.machine("a").root
    damage(root / ".bucket.json", kind)
    problem = "missing" if kind == "deleted" else "damaged"
    with pytest.raises(KilnError, match=rf"\.bucket\.json is {problem}\. Give the bucket's URL"):
        Workspace(root)
    shared.machine("a")
    assert Workspace(root).location == shared.url


@pytest.mark.parametrize("kind", KINDS)
def test_a_cached_file_that_is_damaged_here_comes_down_again(azure, tmp_path, monkeypatch, kind):
    shared = Shared(tmp_path, "az://kiln/ws")
    publish_output(shared)
    root = shared.machine("a").store.fetch(OUTPUT)
    for name in ("manifest.json", ".version", "shard"):
        damage(root / name, kind)
        monkeypatch.setattr(bucket_store, "_opened", {})
        store = shared.machine("a").store
        store.prefetch_manifests([OUTPUT])
        assert manifest.verify(store, OUTPUT) is None
        assert (root / "shard").read_bytes() == b"tokens"


def test_the_objects_that_only_probe_the_server_may_hold_anything(cloud):
    for key in (".clock", ".conditional-writes"):
        cloud.put(key, b"\xff")
    lease = cloud.machine().flow_lease("tiny")
    with lease.hold():
        assert cloud.machine().flow_lease("tiny").holder()["token"] == lease.holder()["token"]


@pytest.mark.parametrize("lost", ["", "@000000000003"])
def test_a_journal_that_has_lost_a_segment_in_the_bucket_is_named(cloud, caplog, lost):
    for suffix in ("", "@000000000003", "@000000000006"):
        cloud.put(f"runs/tiny/logs/a.log{suffix}", b"ab\n")
    assert cloud.machine().store.read("runs/tiny/logs/a.log") == b"ab\n" * 3
    assert not caplog.text
    cloud.client.delete_object(Bucket=s3.BUCKET, Key=f"{cloud.prefix}/runs/tiny/logs/a.log{lost}")
    cloud.machine().store.read("runs/tiny/logs/a.log")
    assert f"runs/tiny/logs/a.log lacks its bytes {'3 to 6' if lost else '0 to 3'}" in caplog.text


@pytest.mark.parametrize("kind", DAMAGES)
def test_an_output_whose_manifest_is_damaged_in_the_bucket_is_named_and_can_be_made_again(cloud, kind):
    publish_output(cloud)
    cloud.put(f"{OUTPUT}/manifest.json", DAMAGES[kind](cloud.get(f"{OUTPUT}/manifest.json")))
    assert "manifest.json" in cloud.machine().find_corruption(OUTPUT)
    publish_output(cloud)
    assert manifest.verify(cloud.machine().store, OUTPUT) is None
