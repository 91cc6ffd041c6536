"""The supervisor and real processes, without Prefect."""

import os
import signal
from functools import partial

import pytest

from lmkiln.errors import KilnError, Stopped
from lmkiln.storage.run.attempts import Attempt, Ending
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.launch import supervisor
from lmkiln.tasks.runs import status
from lmkiln.tasks.tracking import mlflow_store
from lmkiln.tasks.tracking.tracker import Tracker
from support import failing, finish, journal, new_run, ranks_in_training, sabotage, start
from support.faults import ENDLESS, assert_nothing_left, crawling, poll_quickly, story, supervise, supervising
from support.training import train

FLAKY_STORAGE = """
import itertools
from lmkiln.storage.run.attempts import Attempt
real, calls = Attempt.stop_request, itertools.count()
def flaky(attempt):
    if next(calls) < 3:
        raise OSError(116, "Stale file handle")
    return real(attempt)
Attempt.stop_request = flaky
"""
NAN_ON_ONE_RANK = """
if os.environ["RANK"] == "1":
    from lmkiln.modeling.nn import layers
    layers.FeedForward.forward = lambda self, x: x * float("nan") + sum(p.sum() for p in self.parameters())
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    poll_quickly(monkeypatch)


def shell(script):
    """Work whose agent is a shell script."""
    return partial(supervisor.run_attempt, prefix=["sh", "-c", script])


def test_an_agent_that_cannot_start_is_not_retried_and_its_last_line_is_the_reason(tmp_path):
    run = new_run(tmp_path)
    ending = supervise(run, shell("echo first; echo no such module; exit 3"), check=False)
    assert (ending, story(run)) == (Ending("error", "it could not start: no such module"), ["error"])


def test_the_input_is_restored_before_each_attempt_and_a_new_supervisor_has_a_new_budget(tmp_path):
    run = new_run(tmp_path, compute={"max_retries": 1})
    seen = []

    def restore():
        seen.append(len(run.attempts()))

    for _ in range(2):
        ending = supervisor.supervise(
            shell("kill -9 $$"), run, run.recipe().compute, lambda: None, restore, check=False
        )
        assert ending.cause == "killed"
    assert (seen, [attempt.read().gave_up for attempt in run.attempts()]) == ([0, 1, 2, 3], [False, True] * 2)


@pytest.mark.slow
def test_the_heartbeat_and_the_supervisor_outlive_storage_errors_and_still_stop_two_ranks_in_an_evaluation(
    tmp_path, monkeypatch
):
    run = new_run(tmp_path, eval={"every": 3, "prompts": ["a"] * 3000}, compute={"devices": 2})
    monkeypatch.setenv("PYTHONPATH", sabotage(tmp_path / "site", FLAKY_STORAGE)["PYTHONPATH"])

    def stop_at_step_3():
        return Ending("cancelled", "asked") if any(rank.step == 3 for rank in run.attempt(1).ranks()) else None

    with failing(Attempt, "ranks", times=3), pytest.raises(Stopped, match="tiny is saved at step 3: asked"):
        supervise(run, poll_stop=stop_at_step_3)
    assert (story(run), run.checkpoints.steps()) == (["cancelled"], [3])
    assert_nothing_left(run)


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_attempts_without_progress_use_up_the_budget(tmp_path):
    run = new_run(tmp_path, compute={"devices": 2, "stall_minutes": 0.1, "max_retries": 1}, **ENDLESS)
    with supervising(run) as training:
        os.kill(ranks_in_training(run, 1)[1].pid, signal.SIGSTOP)
        os.kill(ranks_in_training(run, 2)[1].pid, signal.SIGKILL)
        with pytest.raises(KilnError, match=r"compute\.max_retries") as caught:
            training.result(120)
    assert (caught.value.exit_status, status.state(run), story(run)) == (1, "failed", ["stalled", "killed"])
    assert "rank 1 fell silent" in run.attempt(1).ending().reason
    assert_nothing_left(run)


@pytest.mark.slow
def test_a_divergence_on_one_rank_happens_once_and_its_advice_is_kept_apart(tmp_path, monkeypatch):
    run = new_run(tmp_path, compute={"devices": 2})
    monkeypatch.setenv("PYTHONPATH", sabotage(tmp_path / "site", NAN_ON_ONE_RANK)["PYTHONPATH"])
    with pytest.raises(KilnError, match=r"ended as diverged: .*train\.optimizer\.lr"):
        supervise(run)
    assert (status.state(run), story(run)) == ("failed", ["diverged"])
    assert "train.optimizer.lr" not in run.attempt(1).ending().reason
    home = Workspace(run.store)
    assert Tracker(run, home).try_to_send()
    assert mlflow_store.connect(home).get_run(status.describe(run).mlflow_run_id).info.status == "FAILED"
    assert_nothing_left(run)


@pytest.mark.slow
def test_two_agents_shard_within_a_node_replicate_across_and_survive_a_preemption(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", sabotage(tmp_path / "site", crawling(1))["PYTHONPATH"])
    alone = new_run(tmp_path / "alone", train={"steps": 30})
    train(alone)
    compute = {"nodes": 2, "devices": 2, "strategy": "fsdp", "rendezvous": f"127.0.0.1:{supervisor.free_port()}"}
    run = new_run(tmp_path, train={"steps": 30}, compute=compute)
    with run.lease.hold(), supervising(run) as training:
        second_node = start(tmp_path, "join", "tiny")
        os.kill(ranks_in_training(run, 1, seconds=240)[3].pid, signal.SIGTERM)
        training.result(300)
        supervise(run, supervisor.EXPORT.run_attempt)
    finish(second_node)
    assert (story(run), [len(attempt.ranks()) for attempt in run.attempts()]) == (["preempted", "finished"], [4, 4])
    assert journal(run, "train/loss") == pytest.approx(journal(alone, "train/loss"), abs=1e-4)
