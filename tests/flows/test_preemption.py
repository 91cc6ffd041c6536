"""Real processes and real signals, through the installed command."""

import json
import os
import signal
import time

import psutil
import pytest

from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs import status
from lmkiln.tasks.tracking import mlflow_store
from support import (
    alive,
    command_json,
    finish,
    journal,
    new_run,
    ranks_in_training,
    sabotage,
    start,
    wait_for,
    write_recipe,
)
from support.faults import assert_nothing_left, crawling, poll_quickly, story, the_run
from support.training import same_weights, train, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect")]

KILLED_IN_A_SAVE = """
if sys.orig_argv[-1] == "1":
    from lmkiln.modeling.distributed import checkpoint
    saves = []
    def save_file(*arguments, real=checkpoint.save_file, **options):
        saves.append(real(*arguments, **options))
        if len(saves) == 4:
            os.kill(os.getpid(), 9)
    checkpoint.save_file = save_file
"""
BUG_ON_ONE_RANK = """
if os.environ["RANK"] == "1":
    from lmkiln.modeling.nn import layers
    layers.FeedForward.forward = lambda *_: 1 / 0
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    poll_quickly(monkeypatch)


def test_sigkill_of_anything_ends_with_the_weights_of_an_unbroken_run(tmp_path):
    sections = {
        "model": {"dropout": 0.1},
        "train": {"steps": 40},
        "compute": {"micro_batch_size": 3},
        "checkpoint": {"every": 1},
    }
    unbroken = new_run(tmp_path / "unbroken", **sections)
    train(unbroken)
    write_recipe(tmp_path, **sections)
    run = the_run(tmp_path)
    process = start(tmp_path, "run", env=sabotage(tmp_path / "site", KILLED_IN_A_SAVE + crawling(3)))

    ranks_in_training(run, 2)
    os.kill(run.attempt(2).read().agent, signal.SIGKILL)
    (rank,) = ranks_in_training(run, 3)
    process.kill()
    finish(process, -signal.SIGKILL)
    wait_for(lambda: not alive(rank.pid))
    orphan = status.describe(run)
    assert (orphan.state, orphan.attempts[-1].steps_lost) == ("stopped", 0)
    assert "supervisor was gone" in orphan.attempts[-1].message

    command_json(tmp_path, "run")
    assert story(run) == ["killed", "preempted", "preempted", "finished"]
    assert same_weights(weights(run), weights(unbroken))
    assert_nothing_left(run)


def test_stop_signals_lose_no_step_under_either_strategy_and_the_run_ends_on_another_rank_count(tmp_path):
    # At the usual rate, a difference in rounding grows past the tolerance within 100 steps. At this one it never grows.
    sections = {"train": {"steps": 100, "optimizer": {"lr": 0.003}}, "checkpoint": {"every": 4}, "eval": {"every": 50}}
    alone = new_run(tmp_path / "alone", **sections)
    train(alone)
    write_recipe(tmp_path, compute={"devices": 2, "max_retries": 0}, **sections)
    run = the_run(tmp_path)
    env = sabotage(tmp_path / "site", crawling(6)) | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"}

    def start_run(strategy):
        return start(tmp_path, "run", "--json", "--set", f"compute.strategy={strategy}", env=env)

    def listening_addresses():
        family = psutil.Process(process.pid).children(recursive=True)
        return {c.laddr.ip for member in family for c in member.net_connections() if c.status == psutil.CONN_LISTEN}

    process = start_run("ddp")
    wait_for(lambda: run.attempt(1).read().agent)
    process.send_signal(signal.SIGINT)  # before the ranks have started
    finish(process, 75)

    process = start_run("ddp")
    ranks = ranks_in_training(run, 2)
    assert listening_addresses() == {"127.0.0.1"}
    os.kill(ranks[1].pid, signal.SIGUSR1)
    slow_rank = ranks_in_training(run, 3)[1].pid
    os.kill(slow_rank, signal.SIGSTOP)
    for member in (process, *psutil.Process(process.pid).children(recursive=True)):
        member.terminate()
    time.sleep(3)  # so the save takes longer than torchrun would wait for it
    os.kill(slow_rank, signal.SIGCONT)
    finish(process, 75)

    process = start_run("fsdp")
    ranks_in_training(run, 4)
    assert listening_addresses() == {"127.0.0.1"}
    os.kill(run.attempt(4).read().agent, signal.SIGTERM)
    ranks = ranks_in_training(run, 5)
    wait_for(lambda: run.saved_step() > ranks[0].resumed_from)
    os.kill(ranks[0].pid, signal.SIGKILL)
    ranks_in_training(run, 6)
    os.killpg(process.pid, signal.SIGUSR1)
    stopped = json.loads(finish(process, 75).stdout)
    assert (stopped["state"], story(run)) == ("stopped", ["cancelled", *["preempted"] * 3, "killed", "preempted"])
    for attempt in map(run.attempt, (2, 3, 4, 6)):
        assert {(rank.step, rank.saved_step) for rank in attempt.ranks()} == {(attempt.read().to_step,) * 2}
    assert_nothing_left(run)
    client = mlflow_store.connect(Workspace(run.store.root))
    assert client.get_run(stopped["mlflow_run_id"]).info.status == "KILLED"

    result = command_json(tmp_path, "run", "--set", "compute.devices=1")
    assert result["mlflow_run_id"] == stopped["mlflow_run_id"]
    history = client.get_metric_history(result["mlflow_run_id"], "train/loss")
    assert sorted(metric.step for metric in history) == list(range(1, 101))
    assert client.get_run(result["mlflow_run_id"]).info.status == "FINISHED"
    assert journal(run, "train/loss") == pytest.approx(journal(alone, "train/loss"), abs=1e-4)


def test_a_bug_on_one_rank_happens_once_and_is_what_the_user_sees(tmp_path):
    write_recipe(tmp_path, compute={"devices": 2})
    result = command_json(tmp_path, "run", status=1, env=sabotage(tmp_path / "site", BUG_ON_ONE_RANK))
    assert (result["state"], story(the_run(tmp_path))) == ("failed", ["error"])
    assert "rank 1: ZeroDivisionError" in result["error"]
    client = mlflow_store.connect(Workspace(tmp_path / "workspace"))
    assert client.get_run(result["mlflow_run_id"]).info.status == "FAILED"
    assert_nothing_left(the_run(tmp_path))
