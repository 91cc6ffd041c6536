"""The loop on one rank, in this process."""

import math
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from transformers import get_cosine_schedule_with_warmup

from lmkiln.errors import KilnError
from lmkiln.modeling.distributed.checkpoint import Superseded
from lmkiln.modeling.inference import TrainedModel
from lmkiln.modeling.models.gpt import GPT
from lmkiln.modeling.optim import lr_schedule
from lmkiln.modeling.train.trainer import Diverged
from lmkiln.recipes.training import ScheduleConfig
from lmkiln.storage.formats import manifest
from lmkiln.storage.run.checkpoints import CheckpointManifest
from lmkiln.storage.run.folder import Run
from support import Prepared, change, journal, new_run, no_room_beyond, prose, write_jsonl
from support.training import Crash, same_weights, train, trainer, weights


def test_the_loop_equals_a_plain_pytorch_one(tmp_path):
    settings = {"optimizer": {"kind": "adamw", "lr": 0.01}, "clip": 0.5, "schedule": {"kind": "cosine", "warmup": 3}}
    run = new_run(tmp_path, train=settings, compute={"micro_batch_size": 3})
    ours = trainer(run)
    model = GPT(run.recipe().model)
    model.load_state_dict(ours.model.model.state_dict())
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), foreach=False)
    ours.train()
    for step in range(1, 21):
        batch = ours.data.batches.batch(step)
        loss = F.cross_entropy(model(torch.tensor(batch.tokens)).flatten(0, 1), torch.tensor(batch.targets).flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in groups:
            group["lr"] = journal(run, "train/lr")[step]
        optimizer.step()
        optimizer.zero_grad()
        assert journal(run, "train/loss")[step] == pytest.approx(loss.item(), abs=1e-4)
        assert journal(run, "train/grad_norm")[step] == pytest.approx(norm.item(), rel=1e-3)
    torch.testing.assert_close(weights(run), model.state_dict(), atol=1e-3, rtol=0)
    assert journal(run, "val/loss")[20] < journal(run, "train/loss")[1] - 1


def test_schedules():
    reference = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 10, 100).lr_lambdas[0]
    cosine = [lr_schedule.lr_factor(ScheduleConfig(kind="cosine", warmup=10), step, 100) for step in range(1, 101)]
    assert cosine == pytest.approx([reference(step) for step in (*range(1, 11), *range(10, 100))])
    wsd = [lr_schedule.lr_factor(ScheduleConfig(warmup=2, decay=0.4, floor=0.2), step, 10) for step in range(1, 11)]
    assert wsd == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4])


def test_accumulating_and_resuming_change_neither_the_updates_nor_their_rates(tmp_path):
    whole, split = new_run(tmp_path / "a"), new_run(tmp_path / "b", compute={"micro_batch_size": 2})
    train(whole)
    assert train(split, stop_at=7).step == split.saved_step() == 7
    counts = [part.tensor.item() for name, part in train(split).optimizer.state().items() if name.endswith("/updates")]
    assert set(counts) == {20}
    assert journal(split, "train/lr") == journal(whole, "train/lr")
    assert journal(split, "train/loss") == pytest.approx(journal(whole, "train/loss"), abs=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_crash_anywhere_near_an_epochs_end_leaves_no_trace(tmp_path, precision):
    sections = {
        "model": {"dropout": 0.2},
        "compute": {"micro_batch_size": 3, "precision": precision},
        "checkpoint": {"every": 2},
    }
    source = [{"name": "s", "files": str(write_jsonl(tmp_path / "few.jsonl", prose(9)))}]
    unbroken, broken = (new_run(tmp_path / name, source, **sections) for name in "ab")
    train(unbroken)
    epoch_end = math.ceil(unbroken.dataset().sources["s"].train.tokens / (8 * 16))
    assert 3 < epoch_end < 18
    for step in (2, epoch_end - 1, epoch_end, epoch_end + 1, epoch_end + 2):
        with pytest.raises(Crash):
            train(broken, crash_at=step)
    train(broken)
    assert same_weights(weights(broken), weights(unbroken))
    expected = journal(unbroken, "train/loss")
    assert all(e["train/loss"] == expected[e["step"]] for e, _ in broken.metrics.read() if "train/loss" in e)


def test_validation_equals_a_plain_sum_whatever_the_micro_batch(tmp_path):
    sections = {"eval": {"max_tokens": 10**6}, "train": {"steps": 3}}
    prepared, run = Prepared(tmp_path, **sections), new_run(tmp_path, **sections)
    own = train(run)
    model, rows = TrainedModel.from_run(run), prepared.rows("validation")
    ids = [model.tokenizer.eos] + [token for row in rows for token in row["tokens"]]
    windows = [ids[start : start + 17] for start in range(0, len(ids) - 1, 16)]
    nats = sum(F.cross_entropy(model.logits(w[:-1]), torch.tensor(w[1:]), reduction="sum").item() for w in windows)
    size = sum(len(text.encode()) for text in prepared.texts("validation"))
    for micro_batch in (1, 3):
        with own.evaluating() as scorer:
            metrics = own.objective.evaluate(replace(scorer, micro_batch_size=micro_batch), own.data.eval_sets)
        assert metrics["val/loss"] == metrics["val/prose/loss"] == pytest.approx(nats / (len(ids) - 1), abs=1e-6)
        assert metrics["val/bits_per_byte"] == pytest.approx(nats / math.log(2) / size)
        assert metrics["val/perplexity"] == pytest.approx(math.exp(metrics["val/loss"]))


def test_an_evaluation_that_a_stop_cut_short_is_made_up(tmp_path):
    unbroken, broken = new_run(tmp_path / "a"), new_run(tmp_path / "b")
    train(unbroken)
    for step in (10, 20):
        assert train(broken, stop_at=step).stopping
        assert (broken.saved_step(), step in journal(broken, "val/loss")) == (step, False)
    train(broken)
    assert journal(broken, "val/loss") == journal(unbroken, "val/loss")
    assert broken.checkpoints.scores() == unbroken.checkpoints.scores()


@pytest.mark.parametrize("harm", ["flip", "remove", "manifest"])
def test_a_bad_checkpoint_is_passed_over_with_the_reason(tmp_path, harm):
    run = new_run(tmp_path)
    train(run)
    expected = weights(run)
    path = run.checkpoints.fetch(20) / ("manifest.json" if harm == "manifest" else "rank-00000.safetensors")
    data = path.read_bytes()
    path.unlink()
    if harm != "remove":
        path.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    record = train(run).heartbeat.record
    assert record.resumed_from == 15
    assert f"step 20 is not usable: {path.name} is" in record.notes[0]
    assert same_weights(weights(run), expected)


def test_with_no_good_checkpoint_it_never_starts_again(tmp_path):
    run = new_run(tmp_path)
    train(run, stop_at=12).attempt.update(to_step=12)
    for path in run.checkpoints.folder.glob("*/*.safetensors"):
        path.write_bytes(b"")
    for _ in ("damaged", "deleted"):
        with pytest.raises(KilnError, match="none of the checkpoints"):
            train(run)
        for step in run.checkpoints.steps():
            shutil.rmtree(run.checkpoints.fetch(step))


def test_a_save_that_finds_no_room_deletes_nothing(tmp_path):
    run = new_run(tmp_path, checkpoint={"keep": 1})
    train(run, stop_at=5)
    with no_room_beyond(100_000), pytest.raises(KilnError, match=r"disk is full at .*checkpoints, so .* step 10 could"):
        train(run)
    assert [path.name for path in run.checkpoints.folder.iterdir()] == ["step-00000005"]
    assert train(run).heartbeat.record.resumed_from == 5


def test_the_latest_the_best_and_milestones_stay_and_a_moved_workspace_resumes(tmp_path):
    texts = [f"{text} {'zq' * n}" for n, text in enumerate(prose(4, sentences=2))]
    source = [{"name": "s", "files": str(write_jsonl(tmp_path / "few.jsonl", texts))}]
    sections = {
        "train": {"steps": 90, "patience": None, "optimizer": {"kind": "adamw", "lr": 0.02}},
        "data": {"validation": "auto"},
    }
    run = new_run(tmp_path, source, checkpoint={"keep": 2, "keep_every": 42}, **sections)
    train(run, stop_at=33)
    moved = (tmp_path / "workspace").rename(tmp_path / "moved here")
    assert not [p for p in moved.rglob("*") if p.is_file() and str(tmp_path / "workspace").encode() in p.read_bytes()]
    run = Run.at(moved / "runs" / "tiny")
    change(run, "checkpoint.keep_every=null")
    train(run, stop_at=34)
    change(run, "checkpoint.keep_every=42")
    train(run, stop_at=50)
    change(run, "checkpoint.keep_every=null")
    train(run)
    scores = journal(run, "val/loss")
    best = min(scores, key=scores.get)
    assert best < 85, "the model should have overfitted"
    assert run.checkpoints.steps() == sorted([best, 42, 85, 90])


def test_time_alone_makes_a_checkpoint(tmp_path):
    run = new_run(tmp_path, checkpoint={"every": 999, "every_minutes": 1e-9, "keep": 99}, train={"steps": 3})
    train(run)
    assert run.checkpoints.steps() == [1, 2, 3]


def test_a_step_that_is_not_finite_changes_nothing(tmp_path):
    run = new_run(tmp_path, checkpoint={"every": 1, "keep": 99})
    train(run, poison=[4], stop_at=4)
    assert same_weights(weights(run, 3), weights(run, 4))
    train(run)
    assert list(journal(run, "train/skipped")) == [4]


def test_divergence_stops_and_keeps_the_last_healthy_checkpoint(tmp_path):
    run = new_run(tmp_path, checkpoint={"every": 2, "keep": 1}, train={"max_skipped": 6})
    with pytest.raises(Diverged, match="6 steps in a row, up to 12"):
        train(run, poison=range(7, 99))
    assert run.checkpoints.steps() == [6]


def test_an_attempt_that_was_replaced_commits_nothing(tmp_path):
    run = new_run(tmp_path)
    late = trainer(run)
    run.new_attempt()
    with pytest.raises(Superseded):
        late.train()
    assert run.checkpoints.steps() == []


def test_a_resume_chooses_each_auto_again(tmp_path, monkeypatch):
    run = new_run(tmp_path, compute={"micro_batch_size": 3})
    train(run, stop_at=4)
    change(run, "compute.micro_batch_size=auto", "compute.threads=auto")
    monkeypatch.setattr("lmkiln.modeling.distributed.hardware.cpu_count", lambda: 2)
    train(run)
    layout = manifest.require(run.checkpoints.fetch(20), CheckpointManifest).layout
    assert (layout.micro_batch_size, layout.threads) == (8, 2)
