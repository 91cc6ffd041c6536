"""Flow runs on one work pool, whose worker these tests share."""

import json
import os
import signal

import pytest

from lmkiln.storage.workspace import Workspace
from support import command, command_json, new_run, ranks_in_training, sabotage, write_recipe
from support.stack import endings, running_worker

pytestmark = pytest.mark.slow

GREEDY_LAYERS = """
import torch
from lmkiln.modeling.nn import layers
layers.FeedForward.forward = lambda *_: torch.empty(2**50)
"""


@pytest.fixture(scope="module", autouse=True)
def shared_worker(servers, tmp_path_factory):
    """It starts before its pool exists, and waits for the first `deploy`."""
    log = tmp_path_factory.mktemp("worker") / "worker.log"
    with running_worker(log, "shared", "--limit", "2", env=servers.environment):
        yield


def deploy(folder, *options):
    return command_json(folder, "deploy", "--pool", "shared", *options)["deployments"]


def test_more_preemptions_than_retries_each_after_progress_still_finish(tmp_path, stack):
    sections = {"train": {"steps": 600}, "eval": {"every": 10**6}, "checkpoint": {"every": 500}}
    write_recipe(tmp_path, name="preempted", compute={"max_retries": 0}, **sections)
    flow_run = stack.trigger(deploy(tmp_path)["pipeline"])
    run = Workspace(tmp_path / "workspace").run("preempted")
    for attempt in (1, 2, 3):
        os.kill(ranks_in_training(run, attempt, steps=1)[0].pid, signal.SIGTERM)
    stack.wait_for_state(flow_run, "Completed")
    assert endings(run) == ["preempted"] * 3 + ["finished"]


def test_a_sure_bug_fails_once_with_its_cause(tmp_path, stack):
    write_recipe(tmp_path, name="greedy")
    env = sabotage(tmp_path / "site", GREEDY_LAYERS)
    flow_run = stack.trigger(deploy(tmp_path, "--job-variable", f"env={json.dumps(env)}")["pipeline"])
    stack.wait_for_state(flow_run, "Failed")
    assert "compute.micro_batch_size" in stack.api(f"flow_runs/{flow_run}", method="GET")["state"]["message"]
    assert endings(Workspace(tmp_path / "workspace").run("greedy")) == ["out of memory"]


def test_a_stop_reaches_a_run_that_waits_for_a_worker(tmp_path, stack):
    run = new_run(tmp_path, name="waiting")
    deployment = deploy(tmp_path)["train"]
    stack.api("work_pools/shared", {"is_paused": True}, method="PATCH")
    try:
        flow_run = stack.trigger(deployment)
        command(tmp_path, "stop", "waiting")
    finally:
        stack.api("work_pools/shared", {"is_paused": False}, method="PATCH")
    stack.wait_for_state(flow_run, "Cancelled")
    assert run.attempts() == []


def test_a_sweep_trains_on_a_pool(tmp_path, stack):
    write_recipe(tmp_path, name="pooled")
    report = command_json(tmp_path, "sweep", "--over", "train.steps=2,20", "--pool", "shared")
    query = {"work_pools": {"name": {"any_": ["shared"]}}, "deployments": {"name": {"any_": ["pooled trials"]}}}
    assert {own["name"] for own in stack.api("flow_runs/filter", query)} == {own["name"] for own in report["runs"]}
    assert (report["best"], [own["state"] for own in report["runs"]]) == ({"train.steps": 20}, ["finished"] * 2)
