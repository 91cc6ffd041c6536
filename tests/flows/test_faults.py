"""Faults of the machine and of the last steps, and every way to stop, through the installed command."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

from lmkiln.storage import files
from lmkiln.storage.run.attempts import Ending
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.launch import slurm
from lmkiln.tasks.runs import status
from lmkiln.tasks.tracking import mlflow_store
from support import (
    LMKILN,
    alive,
    command,
    command_json,
    finish,
    new_run,
    prose,
    ranks_in_training,
    sabotage,
    start,
    wait_for,
    write_jsonl,
    write_recipe,
)
from support.faults import ENDLESS, crawling, poll_quickly, story, the_run
from support.training import train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect")]

ONE_FAULT_EACH = """
import pathlib
from lmkiln.modeling.nn import layers
number, is_job = int(sys.orig_argv[-1 - (":" in sys.orig_argv[-1])]), ":" in sys.orig_argv[-1]
def ecc(*_):
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
if number == 1:
    layers.FeedForward.forward = (lambda *_: os.kill(os.getpid(), 9)) if is_job else ecc
if number == 2 and is_job:
    from lmkiln.modeling.hf import convert
    convert.save = lambda *_: 1 / 0
if number == 2 and not is_job:
    import time
    from lmkiln.storage.formats import manifest
    shard = next(pathlib.Path(os.environ["LMKILN_RUN_FOLDER"]).parents[1].glob("cache/pack/*/train.arrow"))
    shard.write_bytes(bytes(shard.stat().st_size))
    manifest.amend(shard.parent, created=time.time())  # so that no timestamp shows it
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    poll_quickly(monkeypatch)


def lose_lease(run, pid):
    """Have a rival take the run's lease, and wait until that has ended a process."""
    rival = {"host": "elsewhere", "pid": 7, "token": "x", "beat": time.time()}
    wait_for(lambda: files.write_json(run.folder / "holder.json", rival) or not alive(pid), 30, every=0.1)


def test_faults_are_overcome_but_a_bug_in_the_export_fails_the_run_and_the_same_command_trains_nothing_again(tmp_path):
    write_recipe(tmp_path)
    run = the_run(tmp_path)
    for name in ("workspace", "elsewhere/deep"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "workspace/runs").symlink_to(tmp_path / "elsewhere/deep")
    failed = command_json(tmp_path, "run", status=1, env=sabotage(tmp_path / "site", ONE_FAULT_EACH))
    assert [attempt["ended"] for attempt in failed["attempts"]] == ["hardware fault", "storage fault", "finished"]
    assert "train.arrow cannot be read" in failed["attempts"][1]["message"]
    assert failed["state"] == "failed"
    assert failed["message"] == "the export ended as error: ZeroDivisionError: division by zero"
    client = mlflow_store.connect(Workspace(tmp_path / "workspace"))
    assert client.get_run(failed["mlflow_run_id"]).info.status == "FAILED"

    slurm.script_file(run).touch()  # as if it had trained on a cluster
    result = command_json(tmp_path, "run", env={"PATH": str(tmp_path)})
    assert [job.read().ended for job in run.jobs()] == ["killed", "error", "finished"]
    assert (result["state"], result["model_version"], len(result["attempts"])) == ("finished", 1, 3)


def test_a_damaged_last_checkpoint_is_trained_again_and_a_holder_that_loses_its_lease_writes_no_export(tmp_path):
    run = new_run(tmp_path)
    train(run)
    run.attempt(1).update(ending=Ending("finished"), to_step=20)
    assert run.is_trained()
    (run.checkpoints.fetch(20) / "rank-00000.safetensors").write_text("x")
    slow_export = sabotage(tmp_path / "site", "import time\nif ':' in sys.orig_argv[-1]:\n    time.sleep(60)")
    process = start(tmp_path, "run", env=slow_export)
    lose_lease(run, wait_for(lambda: run.job(1).read().agent))
    assert "the export of tiny was stopped" in finish(process, 75).stderr
    assert (story(run), status.describe(run).attempts[1].from_step) == (["finished", "finished"], 15)
    assert (run.is_trained(), run.is_finished()) == (True, False)


def test_stop_saves_and_logs_follow_until_then_and_a_lost_lease_stops_too(tmp_path, monkeypatch):
    write_recipe(tmp_path, **ENDLESS)
    monkeypatch.setenv("PYTHONPATH", sabotage(tmp_path / "site", crawling(2))["PYTHONPATH"])
    run = the_run(tmp_path)
    process = start(tmp_path, "run")
    wait_for(Workspace(run.store).flow_lease("tiny").holder)
    follower = start(tmp_path, "logs", "tiny", "--follow")
    (rank,) = ranks_in_training(run, 1)
    assert psutil.Process(rank.pid).environ()["OMP_WAIT_POLICY"] == "PASSIVE"
    assert f"already running, as process {process.pid}" in command(tmp_path, "run", status=1).stderr
    assert follower.stdout.readline().startswith("== attempt 1, begun")
    stopped = command_json(tmp_path, "stop", "tiny")
    assert [(attempt["ended"], attempt["steps_lost"]) for attempt in stopped["attempts"]] == [("cancelled", 0)]
    assert (stopped["state"], stopped["checkpoints"]) == ("stopped", [stopped["step"]])
    finish(process, 75)
    assert follower.stdout.read().splitlines()[-1].startswith("== attempt 1 ended as cancelled: `lmkiln stop`")
    finish(follower)

    process = start(tmp_path, "run")
    (rank,) = ranks_in_training(run, 2)
    lose_lease(run, rank.pid)
    assert "another process has taken over" in finish(process, 75).stderr


@pytest.mark.parametrize("way", ["pipe", "terminal"])
def test_when_nobody_reads_any_more_it_saves_and_exits_75(tmp_path, monkeypatch, way):
    write_recipe(tmp_path, **ENDLESS)
    monkeypatch.setenv("PYTHONPATH", sabotage(tmp_path / "site", crawling(2))["PYTHONPATH"])
    run = the_run(tmp_path)
    ours, theirs = os.pipe() if way == "pipe" else pty.openpty()
    streams = {"stdout": theirs, "stderr": theirs, "stdin": theirs if way == "terminal" else None}
    # Under nohup the tests would hand down an ignored SIGHUP.
    session = ["env", "--default-signal=HUP", "setsid", "--ctty"] if way == "terminal" else []
    process = subprocess.Popen([*session, LMKILN, "run", "--json"], cwd=tmp_path, **streams)
    os.close(theirs)
    while not any(rank.step for rank in run.attempt(1).ranks()):
        assert os.read(ours, 65536)
    os.close(ours)
    try:
        assert process.wait(120) == 75
    finally:
        process.terminate()
    assert [(own.ended, own.steps_lost) for own in status.describe(run).attempts] == [("preempted", 0)]


SUICIDAL = """
import os, pathlib, time
def rule(text):
    marker = pathlib.Path(__file__).with_name("died")
    if text == "slow":
        marker.touch()
        time.sleep(600)
    if text == "always" or (text == "once" and not marker.exists()):
        marker.touch()
        os.kill(os.getpid(), 9)
"""


def test_a_data_worker_that_dies_is_replaced_once_and_a_signal_ends_the_stage_with_75(tmp_path):
    (tmp_path / "mine.py").write_text(SUICIDAL)
    write_jsonl(tmp_path / "corpus/a.jsonl", prose(60))
    write_jsonl(tmp_path / "corpus/b.jsonl", ["once"])
    write_recipe(tmp_path, [{"name": "s", "files": "corpus", "filters": "mine:rule"}], compute={"workers": 2})
    result = command(tmp_path, "prepare", "--json")
    assert (json.loads(result.stdout)["sources"]["s"]["read"], "its worker died" in result.stderr) == (61, True)

    messages = []
    for text, exit_status in (("always", 1), ("slow", 75)):
        (tmp_path / "died").unlink()
        write_jsonl(tmp_path / "corpus/a.jsonl", prose(60, text))
        write_jsonl(tmp_path / "corpus/b.jsonl", [text])
        process = start(tmp_path, "prepare")
        wait_for((tmp_path / "died").exists)
        family = psutil.Process(process.pid).children(recursive=True)
        if text == "slow":
            os.killpg(process.pid, signal.SIGTERM)
        messages.append(finish(process, exit_status).stderr)
        wait_for(lambda family=family: not any(alive(member.pid) for member in family), 30)
    assert "clean s: corpus/b.jsonl: its worker died each time" in messages[0]
    assert "Traceback" not in "".join(messages)


SCRIPT = """
import asyncio, warnings, yaml, lmkiln
warnings.simplefilter("error", RuntimeWarning)
recipe = yaml.safe_load(open("recipe.yaml"))
print("once")
async def main():
    return lmkiln.run(recipe, overrides=["compute.workers=2"])
print(asyncio.run(main())["state"])
"""


def test_a_script_without_a_main_guard_runs_a_dict_of_thousands_of_paths_inside_an_event_loop(tmp_path):
    folder = tmp_path / ("long" * 40)
    paths = [str(write_jsonl(folder / f"{number}.jsonl", prose(40, number))) for number in range(3)]
    write_recipe(tmp_path, [{"name": "s", "files": paths * 1500}])
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr) == ("once\nfinished\n", "")
