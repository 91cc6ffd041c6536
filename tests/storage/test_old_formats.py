"""What each format version wrote must open, whole, in every later version. Never write the fixtures again."""

import json
import shutil

import pytest
import s3
import torch

import lmkiln
from lmkiln.errors import InputError
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs import restore, resume, status
from lmkiln.tasks.runs.inspect_batch import inspect_batch
from support import ROOT, journal
from support.training import train


@pytest.fixture(params=["format-1"])
def kept(request, tmp_path):
    """A run of each task, stopped at step 3 of 6 and exported there; and what that version then computed."""
    folder = shutil.copytree(ROOT / "tests/fixtures" / request.param, tmp_path / "kept")
    return Workspace(folder), json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("task", ["lm", "sft", "translation"])
def test_a_stopped_run_resumes_with_the_same_batches_and_losses(kept, task):
    home, expected = kept
    run = home.existing_run(task)
    assert (status.describe(run)["state"], status.describe(run)["step"]) == ("stopped", 3)
    assert restore.data_is_intact(run.dataset(), home)
    run.write_recipe(resume.resumed_recipe(run, lmkiln.Recipe.load(home.root / f"{task}.yaml")))
    assert train(run).heartbeat.record.resumed_from == 3
    assert [
        piece["tokens"] for row in inspect_batch(run, 6).model_dump()["rows"] for piece in row["pieces"]
    ] == expected[task]["batch"]
    assert [journal(run, "train/loss")[step] for step in (4, 5, 6)] == pytest.approx(expected[task]["losses"], abs=1e-3)


def test_copied_to_a_bucket_its_runs_resume_there(kept, cloud):
    home, expected = kept
    s3.copy_folder(home.root, cloud.server, cloud.prefix)
    for task in ("lm", "sft", "translation"):
        run = cloud.machine().existing_run(task)
        with run.lease.hold():
            assert train(run).heartbeat.record.resumed_from == 3
        losses = journal(cloud.machine().run(task), "train/loss")
        assert [losses[step] for step in (4, 5, 6)] == pytest.approx(expected[task]["losses"], abs=1e-3)


@pytest.mark.parametrize("task", ["lm", "sft", "translation"])
def test_a_key_that_is_newer_than_a_run_neither_moves_nor_blocks_it(kept, task):
    home, _ = kept
    run = home.existing_run(task)
    for path in (run.folder / "recipe.yaml", run.folder / "recipe.yaml", home.root / f"{task}.yaml"):
        run.write_recipe(resume.resumed_recipe(run, lmkiln.Recipe.load(path)))
        assert run.recipe().train.optimizer.embedding_decay == 0
    with pytest.raises(InputError, match=r"embedding_decay: 0\.0 -> 'auto'"):
        resume.resumed_recipe(run, lmkiln.Recipe.load(path, ["train.optimizer.embedding_decay=auto"]))


@pytest.mark.parametrize("task", ["lm", "sft", "translation"])
def test_an_export_gives_the_same_logits(kept, task):
    home, expected = kept
    logits = lmkiln.load(home.root / "exports" / task).logits([5, 6, 7], [8, 9] if task == "translation" else None)
    torch.testing.assert_close(logits[-1, :8], torch.tensor(expected[task]["logits"]), atol=1e-4, rtol=0)


def test_a_run_with_no_checkpoint_yet_starts_as_its_own_version_did(kept):
    run = kept[0].existing_run("translation")
    first = journal(run, "train/loss")
    for folder in (*run.checkpoints.folder.iterdir(), *(attempt.folder for attempt in run.attempts())):
        shutil.rmtree(folder)
    (run.folder / "metrics.jsonl").unlink()
    train(run, stop_at=3)
    assert journal(run, "train/loss") == pytest.approx(first, abs=1e-3)


@pytest.mark.parametrize("task", ["lm", "sft", "translation"])
def test_a_stored_runs_lost_shards_are_made_again_as_they_were(kept, task):
    home, _ = kept
    run = home.existing_run(task)
    paths = [home.root / shard.path for shard in run.dataset().shards()]
    before = [path.read_bytes() for path in paths]
    shutil.rmtree(home.root / "cache/pack")
    restore.restore_shards(run, home)
    assert [path.read_bytes() for path in paths] == before
