"""Damage to the small records of `lmkiln ui` and of deployed flows."""

from types import SimpleNamespace

import pytest
from filelock import FileLock

from lmkiln.errors import KilnError, Stopped
from lmkiln.flows.server import processes
from lmkiln.recipes.schema import Recipe
from lmkiln.storage.timing import TIMING
from lmkiln.storage.workspace import Workspace
from support import wait_for, write_recipe

URLS = {"prefect": "http://127.0.0.1:4200", "mlflow": "http://127.0.0.1:5000"}
DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:9]),
    "another shape": lambda path: path.write_bytes(b"[1]"),
    "a flipped bit": lambda path: path.write_bytes(path.read_bytes().replace(b"r", b"s")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_running_ui_is_found_whatever_happens_to_its_record(tmp_path, damage):
    workspace = Workspace(tmp_path)
    with processes.announced(workspace, URLS):
        DAMAGE[damage](workspace.dashboards.ui_record)
        assert processes.running_uis(workspace) == URLS
    assert processes.running_uis(workspace) == {}


def test_a_running_ui_mends_a_changed_address(tmp_path):
    workspace = Workspace(tmp_path)
    record = workspace.dashboards.ui_record
    with processes.announced(workspace, URLS):
        record.write_text(record.read_text().replace("4200", "4201"))
        assert wait_for(lambda: processes.running_uis(workspace) == URLS, 30)


def test_a_damaged_record_is_named_only_while_a_ui_holds_the_lock_and_does_not_mend_it(tmp_path, monkeypatch):
    workspace = Workspace(tmp_path)
    workspace.dashboards.ui_record.write_text("{")
    monkeypatch.setattr(TIMING, "server_grace", 0.2)
    with FileLock(workspace.dashboards.ui_lock), pytest.raises(KilnError, match=r"ui\.json is missing or damaged: end"):
        processes.running_uis(workspace)
    assert processes.running_uis(workspace) == {}


@pytest.mark.parametrize("damage", [name for name in DAMAGE if name not in ("deleted", "another shape")])
def test_a_damaged_count_of_restarts_starts_again_and_a_damaged_request_still_stops(tmp_path, damage):
    from lmkiln.flows import deployed

    workspace = Workspace(tmp_path / "workspace")
    recipe = Recipe.load(write_recipe(tmp_path, compute={"max_retries": 0}))
    flow_run = SimpleNamespace(id="one", run_count=1)
    deployed._check_restart(flow_run, recipe, workspace)
    DAMAGE[damage](workspace.store.path(workspace.flow_restarts("one").key))
    deployed._check_restart(flow_run, recipe, workspace)
    with pytest.raises(KilnError, match="without progress"):
        deployed._check_restart(flow_run, recipe, workspace)

    request = workspace.flow_stop_request("tiny")
    with workspace.flow_lease("tiny").hold():
        request.write({"reason": "it was asked to"})
    DAMAGE[damage](workspace.store.path(request.key))
    with pytest.raises(Stopped):
        deployed._obey(request)
