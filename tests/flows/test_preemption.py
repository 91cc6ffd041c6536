"""Real processes and real signals, through the installed command."""

import json
import os
import signal
import threading

import psutil
import pytest

from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs import status
from lmkiln.tasks.tracking import mlflow_store
from support import (
    alive,
    command,
    command_json,
    finish,
    journal,
    new_run,
    ranks_in_training,
    start,
    wait_for,
    write_recipe,
)
from support.training import same_weights, train, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect")]

LONG = {"train": {"steps": 500}, "checkpoint": {"every": 25}, "eval": {"every": 100}}


def the_run(folder):
    return Workspace(folder / "workspace").run("tiny")


def story(result):
    return [attempt["ended"] for attempt in result["attempts"]]


def assert_nothing_left(result):
    assert not [pid for attempt in result["attempts"] for pid in (*attempt["pids"], attempt["agent_pid"]) if alive(pid)]


def test_sigkill_of_anything_ends_with_the_weights_of_an_unbroken_run(tmp_path):
    sections = LONG | {"model": {"dropout": 0.1}, "compute": {"micro_batch_size": 3}, "checkpoint": {"every": 1}}
    unbroken = new_run(tmp_path / "unbroken", **sections)
    train(unbroken)
    write_recipe(tmp_path, **sections)
    run, process = the_run(tmp_path), start(tmp_path, "run")

    (rank,) = ranks_in_training(run, 1)
    assert f"already running, as process {process.pid}" in command(tmp_path, "run", status=1).stderr

    def frozen_in_a_save():
        os.kill(rank.pid, signal.SIGSTOP)
        wait_for(lambda: psutil.Process(rank.pid).status() == psutil.STATUS_STOPPED)
        return list(run.checkpoints.folder.glob(".partial*")) or os.kill(rank.pid, signal.SIGCONT)

    wait_for(frozen_in_a_save)
    os.kill(rank.pid, signal.SIGKILL)
    ranks_in_training(run, 2)
    os.kill(run.attempt(2).read().agent, signal.SIGKILL)
    (rank,) = ranks_in_training(run, 3)
    process.kill()
    finish(process, -signal.SIGKILL)
    wait_for(lambda: not alive(rank.pid))
    orphan = status.describe(run)
    assert (orphan["state"], orphan["attempts"][-1]["steps_lost"]) == ("stopped", 0)
    assert "supervisor was gone" in orphan["attempts"][-1]["message"]

    result = command_json(tmp_path, "run")
    assert story(result) == ["killed", "preempted", "preempted", "finished"]
    assert same_weights(weights(run), weights(unbroken))
    assert_nothing_left(result)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_stop_signals_lose_no_step_and_the_run_ends_on_another_rank_count(tmp_path, strategy):
    # At the usual rate, a difference in rounding grows past the tolerance within 100 steps. At this one it never grows.
    sections = LONG | {"train": {"steps": 500, "optimizer": {"lr": 0.003}}}
    alone = new_run(tmp_path / "alone", **sections)
    train(alone)
    write_recipe(tmp_path, compute={"devices": 2, "strategy": strategy, "max_retries": 0}, **sections)
    run, process = the_run(tmp_path), start(tmp_path, "run", "--json")
    ranks = ranks_in_training(run, 1)
    family = psutil.Process(process.pid).children(recursive=True)
    assert {c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    os.kill(ranks[1].pid, signal.SIGUSR1)
    ranks_in_training(run, 2)
    os.kill(run.attempt(2).read().agent, signal.SIGTERM)
    os.kill(ranks_in_training(run, 3, steps=30)[0].pid, signal.SIGKILL)
    ranks_in_training(run, 4)
    os.killpg(process.pid, signal.SIGTERM if strategy == "ddp" else signal.SIGUSR1)
    stopped = json.loads(finish(process, 75).stdout)
    assert (stopped["state"], story(stopped)) == ("stopped", ["preempted", "preempted", "killed", "preempted"])
    for number in (1, 2, 4):
        assert {(rank.step, rank.saved_step) for rank in run.attempt(number).ranks()} == {
            (run.attempt(number).read().to_step,) * 2
        }
    assert_nothing_left(stopped)
    client = mlflow_store.connect(Workspace(run.store.root))
    assert client.get_run(stopped["mlflow_run_id"]).info.status == "KILLED"

    result = command_json(tmp_path, "run", "--set", "compute.devices=1")
    assert result["mlflow_run_id"] == stopped["mlflow_run_id"]
    history = client.get_metric_history(result["mlflow_run_id"], "train/loss")
    assert sorted(metric.step for metric in history) == list(range(1, 501))
    assert client.get_run(result["mlflow_run_id"]).info.status == "FINISHED"
    assert journal(run, "train/loss") == pytest.approx(journal(alone, "train/loss"), abs=1e-4)


def test_a_stop_at_start_up_and_a_stop_in_an_evaluation(tmp_path):
    write_recipe(tmp_path, eval={"every": 3, "prompts": ["a"] * 3000}, compute={"devices": 2})
    run, process = the_run(tmp_path), start(tmp_path, "run")
    wait_for(lambda: run.attempt(1).read().agent)
    process.terminate()
    finish(process, 75)
    process = start(tmp_path, "run", "--json")
    ranks_in_training(run, 2, steps=3)
    process.send_signal(signal.SIGINT)
    result = json.loads(finish(process, 75).stdout)
    assert (story(result), result["checkpoints"]) == (["preempted", "cancelled"], [3])
    assert_nothing_left(result)


def test_a_save_may_take_longer_than_torchruns_patience(tmp_path):
    write_recipe(tmp_path, compute={"devices": 2}, **LONG | {"train": {"steps": 10**6}})
    run, process = the_run(tmp_path), start(tmp_path, "run", "--json")
    slow = ranks_in_training(run, 1)[1].pid
    os.kill(slow, signal.SIGSTOP)
    for member in (process, *psutil.Process(process.pid).children(recursive=True)):
        member.terminate()
    threading.Timer(35, os.kill, (slow, signal.SIGCONT)).start()
    (attempt,) = json.loads(finish(process, 75).stdout)["attempts"]
    assert (attempt["ended"], attempt["steps_lost"]) == ("preempted", 0)


def test_a_frozen_rank_is_named_and_attempts_without_progress_use_up_the_budget(tmp_path):
    compute = {"devices": 2, "stall_minutes": 0.1, "max_retries": 1}
    write_recipe(tmp_path, compute=compute, train={"steps": 10**6}, checkpoint={"every": 10**6}, eval={"every": 10**6})
    run, process = the_run(tmp_path), start(tmp_path, "run", "--json")
    os.kill(ranks_in_training(run, 1)[1].pid, signal.SIGSTOP)
    os.kill(ranks_in_training(run, 2)[1].pid, signal.SIGKILL)
    result = json.loads(finish(process, 1).stdout)
    assert (result["state"], story(result)) == ("failed", ["stalled", "killed"])
    assert "rank 1 fell silent" in result["attempts"][0]["message"]
    assert "compute.max_retries" in result["error"]
    assert_nothing_left(result)


BUG = """
import os, sys
if "lmkiln.modeling.rank" in sys.orig_argv and os.environ["RANK"] == "1":
    import torch
    from lmkiln.modeling.nn import layers
    layers.FeedForward.forward = lambda *_: {}
"""


@pytest.mark.parametrize(
    ("fault", "cause", "said"),
    [
        ("1 / 0", "error", "rank 1: ZeroDivisionError"),
        ("_[1] * torch.nan + sum(p.sum() for p in _[0].parameters())", "diverged", "train.optimizer.lr"),
    ],
)
def test_a_sure_failure_of_one_rank_happens_once_and_is_what_the_user_sees(tmp_path, fault, cause, said):
    (tmp_path / "sitecustomize.py").write_text(BUG.format(fault))
    write_recipe(tmp_path, compute={"devices": 2})
    result = command_json(tmp_path, "run", status=1, env={"PYTHONPATH": str(tmp_path)})
    assert (result["state"], story(result)) == ("failed", [cause])
    assert said in result["error"]
    assert (
        mlflow_store.connect(Workspace(tmp_path / "workspace")).get_run(result["mlflow_run_id"]).info.status == "FAILED"
    )
    assert_nothing_left(result)
