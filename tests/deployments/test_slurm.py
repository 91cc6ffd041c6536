import json
import os
import re
import shutil
import signal
import time
from datetime import datetime

import psutil
import pytest

from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.launch.supervisor import free_port
from lmkiln.tasks.runs import status
from support import alive, command, command_json, finish, ranks_in_training, sabotage, start, wait_for, write_recipe
from support import cluster as clusters
from support.faults import crawling

pytestmark = pytest.mark.slow

QUIET = {"eval": {"every": 10**6}, "checkpoint": {"every": 10**6}, "tracking": {"log_every": 50}}


@pytest.fixture(scope="module")
def cluster():
    with clusters.cluster() as running:
        yield running


@pytest.fixture
def slurm(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", cluster[1]["SLURM_CONF"])
    return cluster[0]


def end_of_job(slurm, number):
    ended = re.search(r"EndTime=(\S+)", slurm("scontrol", "show", "job", number))[1]
    return datetime.fromisoformat(ended).timestamp()


def test_a_job_outlives_its_flow_and_after_a_preemption_and_a_time_warning_finishes(
    tmp_path, slurm, prefect, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_very_secret")
    monkeypatch.setenv("PYTHONPATH", sabotage(tmp_path / "site", crawling(2))["PYTHONPATH"])
    name, folder = """it's "a" $(touch pwned) `x`""", tmp_path / "50% of $(touch pwned) 'here'"
    job = {"partition": "low", "cpus": 2, "memory": "1G", "time": "30", "options": ["--comment=$(touch pwned); a b"]}
    write_recipe(folder, name=name, train={"steps": 200}, compute={"slurm": job}, **QUIET)
    run, process = Workspace(folder / "workspace").run(name), start(folder, "run")
    ranks_in_training(run, 1)
    process.kill()
    finish(process, -signal.SIGKILL)
    number, comment = slurm("squeue", "-h", "-o", "%i %k").strip().split(" ", 1)
    assert comment == "$(touch pwned); a b"
    assert "secret" not in (script := slurm("scontrol", "write", "batch_script", number, "-"))
    assert "lmkiln" in script

    slurm("sbatch", "--partition=high", "--nodes=2", "--exclusive", "--wrap=true")
    spy = tmp_path / "bin/squeue"
    spy.parent.mkdir()
    spy.write_text(f'#!/bin/sh\necho >> "$0.calls"\nexec {shutil.which("squeue")} "$@"\n')
    spy.chmod(0o755)
    hiding = {"SQUEUE_PARTITION": "high", "SQUEUE_STATES": "CD", "PATH": f"{spy.parent}:{os.environ['PATH']}"}
    began = time.monotonic()
    process = start(folder, "run", "--json", env=hiding)
    ranks_in_training(run, 2, seconds=300)
    slurm("scancel", "--batch", "--signal=USR1", number)  # what Slurm sends before the time limit
    result = finish(process)
    assert f"found Slurm job {number}" in result.stderr
    assert len(spy.with_suffix(".calls").read_text()) < 12 + (time.monotonic() - began) / 10
    (export,) = run.jobs()
    assert json.loads(result.stdout)["model_version"] == 1
    assert export.read().ended_at < end_of_job(slurm, number) + 1  # so it ran inside the job
    attempts = json.loads(result.stdout)["attempts"]
    assert [(a["ended"], a["steps_lost"]) for a in attempts] == [("preempted", 0), ("preempted", 0), ("finished", 0)]
    assert "Restarts=2" in slurm("scontrol", "show", "job", number)
    assert not list(tmp_path.rglob("pwned"))
    assert not [
        path for path in (folder / "workspace").rglob("*") if path.is_file() and b"hf_very_secret" in path.read_bytes()
    ]


def test_a_job_on_one_node_saves_and_makes_way_as_soon_as_its_grace_time_starts(tmp_path, slurm, prefect, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", sabotage(tmp_path / "site", crawling(1))["PYTHONPATH"])
    write_recipe(tmp_path, train={"steps": 1000}, compute={"slurm": {"partition": "graceful"}}, **QUIET)
    run, process = Workspace(tmp_path / "workspace").run("tiny"), start(tmp_path, "run", "--json")
    try:
        ranks_in_training(run, 1)
        number = slurm("squeue", "-h", "-o", "%i").strip()
        urgent = slurm("sbatch", "--parsable", "--partition=high", "--nodes=2", "--exclusive", "--wrap=true").strip()
        wait_for(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", urgent), 90, every=0.5)
    except BaseException:
        process.kill()
        raise
    attempts = json.loads(finish(process).stdout)["attempts"]
    assert [(attempt["ended"], attempt["steps_lost"]) for attempt in attempts] == [("preempted", 0), ("finished", 0)]
    assert "Restarts=1" in slurm("scontrol", "show", "job", number)


def test_a_cancel_in_prefect_saves_and_ends_a_job_on_two_nodes(tmp_path, slurm, stack, worker, monkeypatch):
    compute = {"slurm": {"cpus": 2}, "nodes": 2, "rendezvous": f"127.0.0.1:{free_port()}"}
    monkeypatch.setenv("PYTHONPATH", sabotage(tmp_path / "site", crawling(1))["PYTHONPATH"])
    write_recipe(tmp_path, name="queue", train={"steps": 10**6}, compute=compute, **QUIET)
    flow_run = stack.trigger(command_json(tmp_path, "deploy", "--pool", "login")["deployments"]["pipeline"])
    worker("login")
    run = Workspace(tmp_path / "workspace").run("queue")
    ranks = ranks_in_training(run, 1)
    assert (len(ranks), slurm("squeue", "-h", "-o", "%D").strip()) == (2, "2")
    steps = slurm("scontrol", "show", "step", slurm("squeue", "-h", "-o", "%i").strip())
    assert re.search(r"Nodes=2 CPUs=4\b", steps)
    assert psutil.Process(ranks[1].pid).environ()["GLOO_SOCKET_IFNAME"] == "lo"
    stack.cancel(flow_run)
    stack.wait_for_state(flow_run, "Cancelled")
    wait_for(lambda: not slurm("squeue", "-h"), every=0.5)
    assert [(a.ended, a.steps_lost) for a in status.describe(run).attempts] == [("cancelled", 0)]
    assert not any(alive(rank.pid) for rank in ranks)


def test_what_sbatch_refuses_is_a_fault_of_the_recipe(tmp_path, slurm, prefect):
    write_recipe(tmp_path, compute={"slurm": {"partition": "nowhere"}})
    assert "compute.slurm: sbatch: error: invalid partition" in command(tmp_path, "run", status=2).stderr
