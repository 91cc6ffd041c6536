"""What is stored once, and what `gc` and `delete` offer."""

import json
import shutil
import subprocess
import sys

import pytest

from lmkiln import load
from lmkiln.storage.formats import manifest
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.manage import gc
from lmkiln.tasks.manage.delete import delete_run
from lmkiln.tasks.manage.verify import find_damage
from lmkiln.tasks.refresh.retention import thin_checkpoints
from lmkiln.tasks.runs import status
from lmkiln.tasks.tracking import mlflow_store
from lmkiln.tasks.tracking.tracker import Tracker
from support import new_run
from support.families import ADAMW, PRETRAINED, write_base
from support.training import train


def registered(folder, **sections):
    run = new_run(folder, **sections)
    train(run)
    export_final_model(run)
    assert Tracker(run, Workspace(run.store)).try_to_send()
    thin_checkpoints(run)
    return run


def disk_bytes(*folders):
    stats = (path.stat() for folder in folders for path in folder.rglob("*") if path.is_file())
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_adapters_add_little_to_a_workspace_with_their_base_and_load_without_lmkiln(tmp_path, quantize):
    write_base(tmp_path / "base", hidden_size=256, num_hidden_layers=4)
    model = PRETRAINED | {"lora": {"rank": 32}, "quantize": quantize}
    sections = {"task": "sft", "model": model, "train": ADAMW | {"steps": 12, "batch_size": 2}}
    first = registered(tmp_path, name="first", **sections)
    root = first.store.root
    folders = [root / name for name in ("runs", "cache", "bases", "mlflow-artifacts")]
    before = disk_bytes(*folders)
    run = registered(tmp_path, seed=1, **sections)
    assert disk_bytes(*folders) - before < 5 * (run.export_path / "adapter_model.safetensors").stat().st_size

    workspace = Workspace(root)
    expected = load("tiny", root).generate("The potter", temperature=0, max_new_tokens=8)
    for own in (first, run):
        delete_run(own, workspace, delete=True)
    assert any(item.reason == "no run has this base" for item in gc.collect(workspace, delete=True).items)
    shutil.rmtree(tmp_path / "base")
    code = f"""
import sys; sys.modules["lmkiln"] = None
import json, mlflow
mlflow.set_tracking_uri({mlflow_store.local_uri(workspace)!r})
model = mlflow.pyfunc.load_model("models:/tiny@champion")
print(json.dumps(model.predict(["The potter"], params={{"temperature": 0.0, "max_new_tokens": 8}})))
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)) == [expected]


def test_gc_offers_a_finished_runs_checkpoints_and_mlflows_copies(tmp_path):
    run = registered(tmp_path, checkpoint={"keep_every": 15})
    assert (run.export_path / "model.safetensors").stat().st_nlink == 2
    workspace = Workspace(shutil.copytree(run.store.root, tmp_path / "copied"))  # which makes a copy of each link
    run = workspace.run("tiny")
    assert all(
        "checkpoints" not in item.path for item in gc.collect(workspace, delete=False, keep_checkpoints=True).items
    )
    before = disk_bytes(workspace.root)
    report = gc.collect(workspace, delete=True)
    assert before - disk_bytes(workspace.root) == pytest.approx(report.bytes, rel=0.05)
    assert (run.checkpoints.steps(), (run.export_path / "model.safetensors").stat().st_nlink) == ([15], 2)
    assert (status.describe(run).step, find_damage(workspace)) == (20, {})
    assert gc.collect(workspace, delete=False).items == []


def test_the_status_of_many_runs_reads_each_manifest_a_few_times(tmp_path, monkeypatch):
    run = new_run(tmp_path, train={"steps": 1})
    train(run)
    export_final_model(run)
    workspace = Workspace(run.store)
    for number in range(2, 31):
        folder = shutil.copytree(run.folder, run.folder.with_name(f"tiny-{number}"))
        manifest.amend(folder, model_name="tiny", generation=number, uid=str(number))
    reads = []
    real = manifest.read
    monkeypatch.setattr(manifest, "read", lambda *arguments: reads.append(1) or real(*arguments))
    assert [own.name for own in status.describe_all(workspace.runs()) if own.champion] == ["tiny-30"]
    delete_run(workspace.run("tiny-7"), workspace, delete=False)
    assert len(reads) < 30 * 20
