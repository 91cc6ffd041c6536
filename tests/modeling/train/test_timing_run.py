"""`train.minutes`."""

from itertools import count

import pytest

from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.modeling.train import timing_run
from lmkiln.modeling.train.heartbeat import Heartbeat
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs import fork, plan, status
from support import journal, new_run, resumed, write_recipe
from support.families import FAMILIES, write_base
from support.training import same_weights, train, weights


@pytest.fixture
def clock(monkeypatch):
    """For the timing run, a step takes a second, and nothing else any time."""
    seconds = count()
    now = [next(seconds)]
    real_step = timing_run.Trainer.train_step

    def train_step(*arguments):
        real_step(*arguments)
        now[0] = next(seconds)

    monkeypatch.setattr(timing_run.Trainer, "train_step", train_step)
    monkeypatch.setattr(timing_run, "time", type("Clock", (), {"monotonic": lambda: now[0]}))


def with_length(sections, **length):
    return sections | {"train": sections.get("train", {}) | {"steps": None} | length}


@pytest.mark.parametrize("family", ["dense", "translation", "lora"])
def test_a_timed_run_is_the_run_of_the_steps_that_it_pinned(tmp_path, clock, family):
    sections = FAMILIES.get(family, {"model": {"dropout": 0.1}, "train": {"length_warmup": {"start": 8}}})
    for name in ("timed", "given"):
        write_base(tmp_path / name / "base")
    timed = new_run(tmp_path / "timed", **with_length(sections, minutes=0.25))
    assert (timed.total_steps, status.describe(timed).steps) == (0, 0)
    train(timed, stop_at=4)
    assert timed.total_steps == 9  # 15 s, less three steps that warm up and three that are timed
    train(timed)

    given = new_run(tmp_path / "given", **with_length(sections, steps=9))
    train(given)
    assert timed.recipe().train == given.recipe().train
    assert journal(timed, "train/loss") == journal(given, "train/loss")
    assert same_weights(weights(timed), weights(given))


def test_a_timed_run_resumes_from_either_recipe_and_forks_by_steps(tmp_path, clock):
    run = new_run(tmp_path, **with_length({}, minutes=0.25))
    given = Recipe.load(tmp_path / "recipe.yaml")
    report = plan.plan(given, Workspace(run.store))
    assert (report.steps, report.minutes, report.estimate.hours.high) == (None, 0.25, 0.25 / 60)
    train(run, stop_at=5)
    assert [resumed(run, own).train.steps for own in (given, run.recipe())] == [9, 9]
    with pytest.raises(InputError, match=r"train\.minutes: 0\.25 -> 1\.0"):
        resumed(run, given.with_values({"train.minutes": 1}))
    with pytest.raises(InputError, match=r"as train\.steps"):
        fork.plan_fork(run, "twin", 5, ["train.minutes=1"], None)


def test_a_stop_in_the_timing_run_pins_nothing(tmp_path, clock, monkeypatch):
    run = new_run(tmp_path, **with_length({}, minutes=0.25))
    with monkeypatch.context() as patch:
        patch.setattr(Heartbeat, "mark_progress", lambda self: setattr(self, "stop_reason", "asked"))
        assert train(run).heartbeat.record.ended == "preempted"
    assert (run.total_steps, run.checkpoints.steps(), journal(run, "train/loss")) == (0, [], {})
    assert train(run).step == 9


@pytest.mark.parametrize(("seconds", "steps"), [(100, 45), (109, 50), (0.5, 1), (-3, 1)])
def test_evaluations_take_their_part_of_the_time(tmp_path, seconds, steps):
    recipe = Recipe.load(write_recipe(tmp_path, eval={"every": 10}))
    assert timing_run.steps_that_fit(recipe, seconds, step_seconds=1, evaluation_seconds=11) == steps
