"""Sweeps, forecasts and timed runs, through the installed command."""

import json
import os

import pytest

from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.tracking import mlflow_store
from support import command, command_json, finish, sabotage, start, wait_for, write_recipe
from support.stack import kill_tree

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect")]

WAIT_AFTER_ONE_STEP = """
    import time
    from lmkiln.modeling.train.trainer import Trainer

    should_continue = Trainer.should_continue

    def wait_for_a_stop(self):
        while self.step > self.heartbeat.record.resumed_from and not self.heartbeat.stop_reason:
            self.heartbeat.mark_progress()
            time.sleep(0.05)
        return should_continue(self)

    Trainer.should_continue = wait_for_a_stop
"""


def test_a_sweep_is_stopped_and_killed_and_goes_on_past_a_run_that_diverges(tmp_path):
    write_recipe(tmp_path, train={"steps": 30}, eval={"every": 999}, checkpoint={"every": 10})
    home = Workspace(tmp_path / "workspace")
    arguments = ["sweep", "--over", "train.optimizer.lr=0.0001,0.03,1e30", "--json"]
    held = sabotage(tmp_path / "site", WAIT_AFTER_ONE_STEP)

    def in_training(attempt):
        ranks = [rank for run in home.runs() for rank in run.attempt(attempt).ranks()]
        return len(ranks) == 2 and any(rank.layout and rank.step > rank.resumed_from for rank in ranks)

    process = start(tmp_path, *arguments, env=held)
    wait_for(lambda: in_training(1), 200, every=0.1)
    process.terminate()
    finish(process, 75)
    assert [[own.read().ended for own in run.attempts()] for run in home.runs()] == [["preempted"], ["preempted"], []]
    process = start(tmp_path, *arguments, env=held)
    wait_for(lambda: in_training(2), 200, every=0.1)
    kill_tree(process.pid)
    process.communicate()

    report = json.loads(command(tmp_path, *arguments).stdout)
    ranked = [(own["setting"]["train.optimizer.lr"], own["diverged"]) for own in report["ranking"]]
    assert (ranked, report["decisive"]) == ([(0.03, False), (0.0001, False), (1e30, True)], False)
    client = mlflow_store.connect(home)
    parent = client.get_run(report["mlflow_run_id"])
    children = client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    scores = {child.info.run_name: child.data.metrics.get("sweep/bits_per_byte") for child in children}
    assert scores == pytest.approx({own["name"]: own["bits_per_byte"] for own in report["runs"]})
    assert {own.path for own in client.list_artifacts(parent.info.run_id)} == {"chart.png", "report.json"}
    assert (parent.info.status, list(client.search_registered_models())) == ("FINISHED", [])


def test_a_sweeps_waiting_run_that_is_deleted_is_made_again(tmp_path):
    write_recipe(tmp_path, train={"steps": 4}, eval={"every": 999}, compute={"threads": os.cpu_count()})
    home = Workspace(tmp_path / "workspace")
    go_on = tmp_path / "go-on"
    held = sabotage(tmp_path / "site", f"import time\nwhile not os.path.exists({str(go_on)!r}): time.sleep(0.05)")
    process = start(tmp_path, "sweep", "--over", "train.optimizer.lr=0.01,0.02", "--seeds=1", "--json", env=held)
    wait_for(lambda: any(run.attempts() for run in home.runs()), 200, every=0.1)
    (waiting,) = (run for run in home.runs() if not run.attempts())
    command(tmp_path, "delete", waiting.name, "--yes")
    go_on.touch()
    report = json.loads(finish(process).stdout)
    assert (len(report["ranking"]), waiting.is_finished()) == (2, True)


def test_a_timed_run_on_two_ranks_gives_mlflow_its_pinned_steps(tmp_path):
    sections = {"eval": {"every": 200}, "checkpoint": {"every": 200}, "compute": {"devices": 2, "strategy": "fsdp"}}
    write_recipe(tmp_path, train={"steps": None, "minutes": 0.02}, **sections)
    result = command_json(tmp_path, "run")
    assert (result["state"], result["step"]) == ("finished", result["steps"])
    assert f"0.02 minute(s) are {result['steps']:,} steps" in result["attempts"][0]["notes"][1]
    logged = mlflow_store.connect(Workspace(tmp_path / "workspace")).get_run(result["mlflow_run_id"]).data
    assert (logged.params["train.steps"], logged.params["train.optimizer.kind"]) == (str(result["steps"]), "muon")
