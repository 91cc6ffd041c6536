"""Tracing, forking, the guard against spikes, and gc."""

import random

import pytest

from lmkiln.errors import InputError
from lmkiln.modeling.data.packed import PackedDataset
from lmkiln.modeling.data.sampler import samples_at
from lmkiln.modeling.inference import TrainedModel
from lmkiln.storage import files
from lmkiln.storage.formats import manifest
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.export.huggingface import export
from lmkiln.tasks.manage import gc
from lmkiln.tasks.runs import fork, status
from lmkiln.tasks.runs.inspect_batch import inspect_batch
from lmkiln.tasks.tracking import mlflow_store
from lmkiln.tasks.tracking.tracker import Tracker
from support import Prepared, command, command_json, journal, new_run, prose, write_jsonl
from support.training import same_weights, train, trainer, weights


def forked(parent, name, step, *overrides, skip=None):
    home, plan = Workspace(parent.store.root), fork.plan_fork(parent, name, step, overrides, skip)
    prepared = prepare(plan.data_recipe(), home, selections=parent.dataset().sources) if plan.new_sources else None
    return fork.create_fork(plan, prepared and prepared.dataset, home), prepared


def pieces(run, step):
    return [piece for row in inspect_batch(run, step).model_dump()["rows"] for piece in row["pieces"]]


@pytest.mark.parametrize("task", ["lm", "sft", "translation"])
def test_a_trace_is_the_batch_and_each_piece_stands_at_its_line(tmp_path, task):
    run = new_run(tmp_path, task=task)
    batch, lines = trainer(run).data.batches.batch(3), (tmp_path / "prose.jsonl").read_text().splitlines()
    learnt = [
        token for piece in pieces(run, 3) for token, on in zip(piece["tokens"], piece["loss_mask"], strict=True) if on
    ]
    assert learnt == batch.targets[batch.targets >= 0].tolist()
    for piece in pieces(run, 3):
        assert (piece["source"], piece["file"]) == ("prose", "prose.jsonl")
        assert piece["spans"][-1]["text"].removesuffix("<eos>") in lines[piece["line"] - 1]


def clean_run(folder, steps, **checkpoint):
    """It has a source of poison, with no share of the mix."""
    dice = random.Random(0)
    write_jsonl(folder / "clean.jsonl", prose(400))
    write_jsonl(folder / "poison.jsonl", ["".join(dice.choices("aeiou t", k=200)) for _ in range(40)])
    sources = [{"name": name, "files": f"{name}.jsonl", "weight": w} for name, w in (("clean", 1), ("poison", 1e-9))]
    run = new_run(
        folder, sources, train={"steps": steps}, eval={"every": 999, "max_tokens": 4000}, checkpoint=checkpoint
    )
    train(run)
    return run


def poisoned(clean, name, step, steps, *overrides):
    """A fork in which a phase of the mixture draws those steps from the poison."""
    run, _ = forked(clean, name, step, *overrides)
    (usual,) = plan = run.mixture()
    plan = fork.continue_mixture(
        plan, steps.start, usual.model_copy(update={"sources": usual.sources[1:]}), steps.start
    )
    plan = fork.continue_mixture(plan, steps.stop, usual, steps.stop)
    files.write_json(run.folder / "plan.json", [phase.model_dump() for phase in plan])
    return run


@pytest.mark.slow
def test_the_guard_keeps_poisoned_steps_from_doing_harm_and_batch_names_their_file(tmp_path):
    start, steps = clean_run(tmp_path, 500, every=500), range(561, 601)
    steady = ["train.steps=600", "train.optimizer.lr=0.004", "train.schedule.floor=1", "train.guard.patience=50"]
    clean, guarded = forked(start, "clean", 500, *steady)[0], poisoned(start, "guarded", 500, steps, *steady)
    open_ = poisoned(start, "open", 500, steps, *steady, "train.guard.enabled=false")
    train(guarded, stop_at=585)
    for run in (clean, guarded, open_):
        train(run)
    usual, kept, harmed = (journal(run, "val/clean/loss")[600] for run in (clean, guarded, open_))
    assert abs(kept / usual - 1) < 0.02 < harmed / usual - 1
    assert (sorted(journal(guarded, "guard/spike")), journal(clean, "guard/spike")) == (list(steps), {})
    assert "poison  poison.jsonl:" in command(tmp_path, "batch", "guarded", 561).stdout


def test_a_loss_that_stays_high_is_rolled_back_a_bounded_number_of_times_even_across_stops(tmp_path):
    clean, guard = clean_run(tmp_path, 120, every=60, keep=9), "train.guard={patience: 5, rollbacks: 1}"
    run, stopped = (poisoned(clean, name, 60, range(81, 116), guard) for name in "ab")
    train(run)
    assert (journal(run, "guard/rolled_back_to"), journal(run, "guard/accepted")) == ({90: 60}, {100: 1})
    train(stopped, stop_at=84)
    train(stopped, stop_at=93)
    assert same_weights(weights(stopped, 93), weights(stopped, 60))
    train(stopped)
    assert same_weights(weights(stopped), weights(run))


@pytest.mark.parametrize("keep", [1, 9])
def test_a_stop_shortly_before_a_spike_does_not_move_the_rollback(tmp_path, keep):
    clean, guard = clean_run(tmp_path, 120, every=60, keep=9), "train.guard={patience: 5, rollbacks: 1}"
    run, stopped = (poisoned(clean, name, 60, range(81, 116), guard, f"checkpoint.keep={keep}") for name in "ab")
    train(run)
    for step in (71, 74, 77):
        train(stopped, stop_at=step)
    train(stopped)
    assert journal(stopped, "guard/rolled_back_to") == journal(run, "guard/rolled_back_to") == {90: 60}
    assert same_weights(weights(stopped), weights(run))


@pytest.fixture
def parent(tmp_path):
    sources = [{"name": name, "files": f"{name}.jsonl", "weight": weight} for name, weight in (("a", 80), ("b", 20))]
    for seed, name in enumerate("abc"):
        write_jsonl(tmp_path / f"{name}.jsonl", prose(100, seed))
    run = new_run(tmp_path, sources, model={"dropout": 0.1}, train={"steps": 40}, checkpoint={"keep_every": 20})
    train(run)
    return run


REMIX = ["data.sources.a.weight=40", "data.sources.c={files: c.jsonl, weight: 40}"]


def test_a_fork_to_a_new_mix_repeats_no_window_and_prepares_only_the_new_source(parent):
    before = {path: files.sha256(path) for path in parent.folder.rglob("*") if path.is_file()}
    run, prepared = forked(parent, "remixed", 20, *REMIX, "train.steps=60")
    made = {stage.name for stage in prepared.stages if stage.stage in ("clean", "pack") and not stage.cached}
    assert made == {"c: c.jsonl"}
    train(run)
    plan = run.mixture()
    own = PackedDataset(plan, run.store, run.recipe())
    windows = [
        (sample.source.name, own.locate(sample)[1]) for step in range(1, 61) for sample in samples_at(plan, step)
    ]
    assert len(set(windows)) == len(windows)
    assert [sum(name == wanted for name, _ in windows[160:]) for wanted in "abc"] == [128, 64, 128]
    assert inspect_batch(run, 20).model_dump()["rows"] == inspect_batch(parent, 20).model_dump()["rows"]
    assert (min(journal(run, "train/loss")), 60 in journal(run, "val/c/loss")) == (21, True)
    assert {path: files.sha256(path) for path in parent.folder.rglob("*") if path.is_file()} == before


def test_a_fork_with_no_change_equals_its_parent_and_mlflow_links_them(parent):
    run, _ = forked(parent, "same", 20)
    train(run)
    trained_at = run.manifest.created + 3600
    run.attempt(1).update(started=trained_at)
    assert same_weights(weights(run), weights(parent))
    home = Workspace(run.store.root)
    assert all(Tracker(own, home).try_to_send() for own in (parent, run))
    first, second = (status.describe(own).mlflow_run_id for own in (parent, run))
    client = mlflow_store.connect(home)
    fork_run = client.get_run(second)
    assert "mlflow.parentRunId" not in fork_run.data.tags  # which would fold it away
    assert f"/runs/{first}" in fork_run.data.tags["mlflow.note.content"]
    assert fork_run.info.start_time == int(trained_at * 1000)
    start = min(client.get_metric_history(second, "train/loss"), key=lambda metric: metric.step)
    assert (start.step, start.value) == (20, journal(parent, "train/loss")[20])


@pytest.mark.parametrize("second_skip", [(21, 22), (22, 24), (30, 31)])
def test_a_fork_of_a_fork_keeps_both_skips(tmp_path, second_skip):
    parent = new_run(tmp_path, train={"steps": 40})
    train(parent, stop_at=20)
    first, _ = forked(parent, "first", 20, skip=(25, 27))
    second, _ = forked(first, "second", 20, skip=second_skip)
    kept = [step for step in range(21, 41) if not second_skip[0] <= step <= second_skip[1]]
    assert [pieces(second, step) for step in range(21, 21 + len(kept))] == [pieces(first, step) for step in kept]


def test_a_fork_can_skip_batches_and_cool_down(parent):
    run, _ = forked(
        parent, "cool", 20, "train.steps=30", "train.optimizer.lr=0.01", "train.schedule.decay=0.2", skip=(23, 27)
    )
    train(run)
    assert [inspect_batch(run, step).model_dump()["rows"] for step in (22, 23)] == [
        inspect_batch(parent, step).model_dump()["rows"] for step in (22, 28)
    ]
    assert [journal(run, "train/lr")[step] for step in (21, 30)] == pytest.approx([0.01, 0.01 / 6])


def test_of_two_forks_that_were_planned_under_one_name_the_second_is_refused(parent):
    home = Workspace(parent.store.root)
    first, second = (fork.plan_fork(parent, "twin", 20, [], skip) for skip in (None, (25, 27)))
    fork.create_fork(first, None, home)
    with pytest.raises(InputError, match="already a run"):
        fork.create_fork(second, None, home)


def test_what_a_fork_cannot_be_is_refused(parent):
    for name, step, overrides, said in (
        ("x", 19, [], "has kept: 20, "),
        ("x", 40, [], "make it longer"),
        ("tiny", 20, [], "already a run"),
        ("x", 20, ["model.width=64"], "cannot change model.width"),
        ("x", 20, ["data.sources.a.files=c.jsonl"], "cannot change data.sources.a.files"),
    ):
        with pytest.raises(InputError, match=said):
            forked(parent, name, step, *overrides)


@pytest.mark.slow
def test_fork_and_run_through_the_commands(parent, tmp_path, prefect):
    made = command_json(tmp_path, "fork", "tiny", "more", "--step", 20, *(w for own in REMIX for w in ("--set", own)))
    result = command_json(tmp_path, "run", made["recipe"])
    assert (made["step"], result["state"], result["attempts"][0]["from_step"]) == (20, "finished", 20)
    assert "nothing to do" in command(tmp_path, "run", "more").stderr


def test_gc_deletes_only_what_no_run_needs_and_nothing_while_data_is_prepared(tmp_path):
    run, home = new_run(tmp_path), Workspace(tmp_path / "workspace")
    Prepared(tmp_path, tokenizer={"vocab_size": 280}, data={"validation": 0.3})
    (run.checkpoints.folder / ".partial-5-1").mkdir()
    with home.using_cache(), run.lease.hold():
        assert gc.collect(home, delete=True).items == []
    listed = command_json(tmp_path, "gc")
    assert [item["path"].split("/")[1] for item in listed["items"]] == ["pack", "tokenizer", "tiny"]
    assert all((home.root / item["path"]).exists() for item in listed["items"])
    assert command_json(tmp_path, "gc", "--yes")["bytes"] == listed["bytes"] > 0
    assert (gc.collect(home, delete=False).items, Prepared(tmp_path).work()) == ([], {})


def test_the_model_card_tells_of_the_very_weights_that_are_exported(parent, tmp_path):
    export(TrainedModel.from_run(parent, "20"), tmp_path / "out")
    text = (tmp_path / "out/README.md").read_text()
    for said in (
        "step 20 of 40",
        f"| val/loss | {journal(parent, 'val/loss')[20]:.4f} |",
        "a: 100 read",
        "| torch | 2.",
    ):
        assert said in text
    assert ("| train.steps | 40 |" in text, manifest.find_corruption(tmp_path / "out")) == (True, None)
