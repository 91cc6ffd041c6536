"""When a refresh is promoted."""

import itertools

import numpy as np
import pytest

from lmkiln import Recipe
from lmkiln.modeling.objectives.scorer import Losses, Scorer
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.evaluate import judge
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.runs import lineage, refresh
from lmkiln.tasks.runs.spec import resolve_stored
from support import change, new_run, prose, quiz, write_jsonl
from support.training import train


@pytest.fixture(scope="module")
def challenger(tmp_path_factory):
    """A refresh of a model whose only held-out text is a yardstick. One of its documents is among the new ones."""
    tmp_path = tmp_path_factory.mktemp("judge")
    write_jsonl(tmp_path / "corpus/a.jsonl", prose(100))
    write_jsonl(tmp_path / "yardstick.jsonl", prose(40, seed=1))
    write_jsonl(tmp_path / "quiz.jsonl", quiz(8))
    sources = [{"name": "s", "files": "corpus"}, {"name": "y", "files": "yardstick.jsonl", "split": "validation"}]
    evaluation = {"max_tokens": 100_000, "every": 1000, "benchmarks": "quiz.jsonl"}
    first = new_run(tmp_path, sources, data={"validation": "auto"}, train={"steps": 4}, eval=evaluation)
    train(first)
    export_final_model(first)
    write_jsonl(tmp_path / "corpus/b.jsonl", prose(10, seed=2) + prose(1, seed=1))
    workspace = Workspace(first.store)
    plan = refresh.plan_refresh(Recipe.load(tmp_path / "recipe.yaml"), workspace)
    run = refresh.create_refresh(plan, prepare(plan.recipe, workspace, selections=plan.selections).dataset, workspace)
    train(run)
    return run


def test_a_clear_gain_on_the_yardstick_is_promoted_and_it_says_that_no_new_text_was_held_out(challenger):
    assert challenger.dataset().sources["s new"].dropped == {"overlap with validation or test": 1}
    judge.judge(challenger)
    outcome = lineage.RefreshOutcome.of(challenger).model_dump()
    assert (outcome["outcome"], "no new text was held out" in outcome["reason"]) == ("promoted", True)
    metrics = challenger.latest_metrics()
    assert outcome["scores"]["challenger"]["all"] == pytest.approx(metrics["val/loss"], abs=1e-5)
    assert 0 < outcome["gain"]["low"] < outcome["gain"]["difference"] < outcome["gain"]["high"]
    assert metrics["bench/quiz/questions"] == 8


def test_a_gain_within_the_noise_is_declined_but_by_the_rule_of_a_stored_refresh(challenger, monkeypatch):
    is_challenger = itertools.cycle([False, True])  # the judge scores the champion first

    def noisy_losses(scorer, eval_set):
        noise = np.random.default_rng(0).normal(size=eval_set.targets)
        nats = 3 + (noise - noise.mean() - 1e-4 if next(is_challenger) else np.zeros(eval_set.targets))
        return Losses(nats, nats.sum(), 0)

    def is_promoted():
        judge.judge(challenger)
        return not challenger.is_declined()

    monkeypatch.setattr(Scorer, "losses", noisy_losses)
    assert not is_promoted()
    assert "that may be chance" in challenger.verdict.read()["reason"]
    change(challenger, "refresh.promote=lower")
    assert is_promoted()

    silent = Recipe.load(challenger.located_recipe().folder / "recipe.yaml")
    challenger.write_recipe(resolve_stored(challenger, silent).recipe)  # as a resume does
    assert is_promoted()
