"""Machines that share nothing but a bucket, through the installed command."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from lmkiln.storage import timing
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.launch.supervisor import free_port
from lmkiln.tasks.tracking import mlflow_store, tracker
from support import (
    clouds,
    command,
    command_json,
    finish,
    journal,
    new_run,
    prose,
    s3,
    start,
    wait_for,
    write_jsonl,
    write_recipe,
)
from support.buckets import InBucket
from support.stack import kill_tree
from support.training import train
from support.web import serving

pytestmark = pytest.mark.slow

STEPS = 400
LONG = {"train": {"steps": STEPS}, "eval": {"every": 200}, "checkpoint": {"every": 25}}


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    quick = {"lease_beat": 0.5, "bucket_lease_stale": 4, "bucket_poll": 0.1, "bucket_sync": 0.3, "bucket_fresh": 0.1}
    monkeypatch.setenv(timing.VARIABLE, json.dumps(json.loads(os.environ.get(timing.VARIABLE, "{}")) | quick))
    monkeypatch.setattr(timing.TIMING, "bucket_fresh", 0.1)


def exported(folder):
    return {name: array.tobytes() for name, array in load_file(folder / "model.safetensors").items()}


def test_a_run_that_is_killed_with_its_disk_and_its_inputs_ends_as_an_unbroken_local_one(cloud, tmp_path, prefect):
    alone = new_run(tmp_path / "alone", **LONG)
    train(alone)
    export_final_model(alone)

    project = write_recipe(tmp_path / "project", **LONG).parent
    first = start(project, "run", env=cloud.env("first"))
    run = cloud.machine().run("tiny")
    wait_for(run.saved_step, 200, every=0.2)
    kill_tree(first.pid)
    first.communicate()
    for folder in (project, tmp_path / "machines/first"):
        shutil.rmtree(folder)

    result = command_json(tmp_path, "run", "tiny", env=cloud.env())
    assert [attempt["ended"] for attempt in result["attempts"]] == ["killed", "finished"]
    assert 0 < result["attempts"][1]["from_step"] < STEPS
    command(tmp_path, "export", "tiny", "out", env=cloud.env())
    assert exported(tmp_path / "out") == exported(alone.fetch_export())
    assert journal(cloud.machine().run("tiny"), "train/loss") == journal(alone, "train/loss")

    assert "attempt 2 ended as finished" in command(tmp_path, "logs", "tiny", env=cloud.env()).stdout
    assert command_json(tmp_path, "generate", "tiny", "The", "--checkpoint", "best", env=cloud.env())["completion"]
    assert command_json(tmp_path, "fork", "tiny", "twin", "--step", "375", env=cloud.env())["step"] == 375

    viewer = cloud.machine()
    tracker.catch_up(viewer.runs(), viewer)  # as `lmkiln ui` does
    mlflow = mlflow_store.connect(viewer)
    (version,) = mlflow.search_model_versions()
    history = mlflow.get_metric_history(version.run_id, "train/loss")
    assert sorted(metric.step for metric in history) == list(range(1, STEPS + 1))

    stored = [cloud.get(name) for name in cloud.objects()]
    stored += [path.read_bytes() for path in (tmp_path / "machines").rglob("*") if path.is_file()]
    assert not any(secret.encode() in content for secret in (s3.SECRET, s3.KEY_ID) for content in stored)


def test_a_run_outlives_three_rotations_of_its_roles_key(moto_url, tmp_path, prefect, monkeypatch):
    write_recipe(tmp_path, train={"steps": 10**6}, eval={"every": 10**6}, checkpoint={"every": 20})
    with s3.Proxy(moto_url) as proxy, serving(clouds.Role()) as role:  # moto takes any key, and the proxy checks it
        cloud = InBucket(tmp_path, moto_url, proxy)
        proxy.refusal = role.refusal
        settings = {"AWS_ENDPOINT_URL": proxy.url, "AWS_CONFIG_FILE": "none", "AWS_SHARED_CREDENTIALS_FILE": "none"}
        for name, value in (settings | role.environment()).items():
            monkeypatch.setenv(name, value)

        def newest_checkpoint():
            names = [name for name in cloud.objects("runs/tiny/checkpoints") if name.endswith("manifest.json")]
            assert running.poll() is None, running.stderr.read()
            return max(names, default="")

        running = start(tmp_path, "run", env=cloud.env())
        try:
            wait_for(newest_checkpoint, 200, every=0.3)
            for _ in range(3):
                role.rotate()
                wait_for(lambda: role.uses[role.key], 60)
                earlier = newest_checkpoint()
                wait_for(lambda earlier=earlier: newest_checkpoint() > earlier, 60, every=0.3)
            stopped = command_json(tmp_path, "stop", "tiny", env=cloud.env())
            finish(running, 75)
        finally:
            if running.poll() is None:
                kill_tree(running.pid)
        losses = journal(cloud.machine().run("tiny"), "train/loss")
    (attempt,) = stopped["attempts"]
    assert (stopped["step"], sorted(losses)) == (attempt["to_step"], list(range(1, attempt["to_step"] + 1)))
    assert proxy.faults["ExpiredToken"] >= 3


def test_the_report_and_the_tokenizer_that_prepare_names_are_there_on_any_machine(cloud, tmp_path, prefect):
    write_recipe(tmp_path)
    for _ in range(2):  # the second finds all of it in the bucket
        result = command_json(tmp_path, "prepare", env=cloud.env())
        assert "<table" in Path(result["report"]).read_text()
        assert Path(result["tokenizer"], "tokenizer.json").exists()


def test_a_run_is_watched_and_stopped_from_elsewhere_and_its_ranks_upload_without_their_flow(cloud, tmp_path, prefect):
    write_recipe(tmp_path, train={"steps": 10**6}, eval={"every": 10**6}, checkpoint={"every": 10**6})
    run = cloud.machine().run("tiny")

    def training(number):
        running = start(tmp_path, "run", env=cloud.env())
        wait_for(
            lambda: any(rank.layout and rank.step > rank.resumed_from for rank in run.attempt(number).ranks()),
            200,
            every=0.2,
        )
        return running

    running = training(1)
    assert command_json(tmp_path, "status", "tiny", env=cloud.env())["state"] == "running"
    assert "tiny is already running" in command(tmp_path, "run", env=cloud.env(), status=1).stderr
    stopped = command_json(tmp_path, "stop", "tiny", env=cloud.env())
    finish(running, 75)
    assert (stopped["state"], stopped["step"]) == ("stopped", stopped["attempts"][0]["to_step"])

    running = training(2)
    shutil.rmtree(max((tmp_path / "machines").iterdir(), key=lambda scratch: int(scratch.name)), ignore_errors=True)
    wait_for(lambda: running.poll() is not None or any(rank.layout for rank in run.attempt(3).ranks()), 200, every=0.2)
    assert running.poll() is None, running.stderr.read()
    assert run.attempt(2).read().ending.cause == "storage fault"
    running.kill()
    running.communicate()
    (rank,) = wait_for(lambda: [rank for rank in run.attempt(3).ranks() if rank.ending], every=0.2)
    assert (rank.ending.cause, run.saved_step()) == ("preempted", rank.step)


def test_two_nodes_each_upload_their_own_part_and_survive_the_loss_of_one(cloud, tmp_path, prefect, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sections = {"train": {"steps": 160}, "eval": {"every": 80}, "checkpoint": {"every": 20}}
    alone = new_run(tmp_path / "alone", **sections)
    train(alone, stop_at=60)
    compute = {"nodes": 2, "devices": 1, "strategy": "fsdp", "rendezvous": f"127.0.0.1:{free_port()}"}
    write_recipe(tmp_path, **sections, compute=compute)
    run = cloud.machine().run("tiny")
    first = start(tmp_path, "run", "--json", env=cloud.env("first"))
    second = start(tmp_path, "join", "tiny", env=cloud.env("second"))
    try:
        wait_for(run.saved_step, 240, every=0.2)
        parts = {
            node: {path.name for path in (tmp_path / "machines" / node).rglob("rank-*.safetensors")}
            for node in ("first", "second")
        }
        assert parts == {"first": {"rank-00000.safetensors"}, "second": {"rank-00001.safetensors"}}
        kill_tree(second.pid)
        second.communicate()
        second = start(tmp_path, "join", "tiny", env=cloud.env())
        result = json.loads(finish(first).stdout)
        finish(second)
    finally:
        for process in (first, second):
            if process.poll() is None:
                kill_tree(process.pid)
    assert [(own["ended"], len(own["pids"])) for own in result["attempts"]] == [("killed", 2), ("finished", 2)]
    assert result["attempts"][1]["from_step"] >= 20
    losses = journal(cloud.machine().run("tiny"), "train/loss")
    assert sorted(losses) == list(range(1, 161))
    expected = journal(alone, "train/loss")
    assert {step: losses[step] for step in expected} == pytest.approx(expected, abs=1e-3)
    assert cloud.machine().run("tiny").checkpoints.find_corruption(160) is None


def test_dask_workers_with_disks_of_their_own_write_the_same_shards(cloud, tmp_path, prefect):
    for number in range(4):
        write_jsonl(tmp_path / f"corpus/{number}.jsonl", prose(60, number) + prose(5))
    s3.copy_folder(tmp_path / "corpus", cloud.server, f"{cloud.prefix}-texts")
    write_jsonl(tmp_path / "here.jsonl", prose(60, 9))
    sources = [{"name": "far", "files": f"{cloud.url}-texts/"}, {"name": "near", "files": "here.jsonl"}]
    write_recipe(tmp_path, sources, data={"dedup": "near"})
    command(tmp_path, "prepare", "--workspace", "local")

    address = f"127.0.0.1:{free_port()}"
    quiet = ["--no-dashboard", "--dashboard-address=127.0.0.1:0", "--host=127.0.0.1"]
    worker = ["worker", f"tcp://{address}", "--nthreads=1", "--no-nanny", *quiet]
    roles = {"scheduler": ["scheduler", f"--port={address.partition(':')[2]}", *quiet], "w1": worker, "w2": worker}
    with ExitStack() as stack:
        for name, arguments in roles.items():
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments], env=os.environ | cloud.env(name), cwd="/"
            )
            stack.callback(process.wait)
            stack.callback(process.send_signal, signal.SIGKILL)
        command(tmp_path, "prepare", "--set", f"compute.dask=tcp://{address}", env=cloud.env("flow"))

    local = {str(path.relative_to(tmp_path / "local")): path for path in tmp_path.glob("local/cache/pack/*/*.arrow")}
    assert {name: cloud.get(name) for name in cloud.objects("cache/pack") if name.endswith(".arrow")} == {
        name: path.read_bytes() for name, path in local.items()
    }
    on_workers = {
        path.parent.name.partition("-")[0] for path in tmp_path.glob("machines/w?/*/cache/pack/*/train.arrow")
    }
    assert on_workers == {"far", "near"}
    assert not list(tmp_path.glob("machines/flow/*/cache/pack/*/train.arrow"))
