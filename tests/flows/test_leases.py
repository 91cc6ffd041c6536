"""What belongs to a run or to a model is written only under its lease."""

import pytest

from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.flows import api, data_tasks, deployed
from lmkiln.storage.lease import LeaseHeld
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs.spec import resolve_stored
from support import new_run, nights, prose, write_jsonl, write_recipe


def test_a_refresh_that_cannot_start_leaves_the_record_of_a_running_one_alone(tmp_path):
    recipe = Recipe.load(write_recipe(tmp_path, [{"name": "s", "files": "missing/"}]))
    workspace = Workspace(tmp_path / "workspace")
    with workspace.flow_lease("tiny").hold(), pytest.raises(LeaseHeld):
        api.refresh(recipe, workspace)
    assert workspace.last_refresh("tiny").read() is None
    with pytest.raises(InputError):
        api.refresh(recipe, workspace)
    assert workspace.last_refresh("tiny").read()["outcome"] == "failed"


def test_the_flow_that_finishes_a_challenger_holds_its_models_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(deployed, "name_flow_run", lambda name: None)
    write_jsonl(tmp_path / "corpus/a.jsonl", prose(200))
    write_recipe(tmp_path, [{"name": "s", "files": "corpus/"}])
    nights.refresh(tmp_path)
    write_jsonl(tmp_path / "corpus/b.jsonl", prose(200, 1))
    run = nights.challenger(tmp_path)
    workspace = Workspace(run.store)
    with deployed.flow_guard(run.recipe(), workspace, exclusive=True):
        assert all(workspace.flow_lease(name).holder() for name in ("tiny", "tiny-2"))


def test_a_run_that_is_handed_to_a_worker_gets_its_new_recipe_only_under_its_lease(tmp_path, caplog):
    run = new_run(tmp_path)
    unchanged = resolve_stored(run, Recipe.load(tmp_path / "recipe.yaml"))
    changed = resolve_stored(run, Recipe.load(tmp_path / "recipe.yaml", ["checkpoint.every=17"]))
    with run.lease.hold():
        data_tasks.update_idle_run(unchanged)
        assert not caplog.text
        data_tasks.update_idle_run(changed)
    assert run.recipe().checkpoint.every != 17
    assert "tiny is already running" in caplog.text
    data_tasks.update_idle_run(changed)
    assert run.recipe().checkpoint.every == 17
