"""Runs that repeat their text: the regularisation, the early stop, and which weights leave."""

import logging

import pytest

from lmkiln import Recipe, load
from lmkiln.modeling.train.evaluation_schedule import count_evaluation
from lmkiln.storage.formats import manifest
from lmkiln.storage.run.checkpoints import TrainerState
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.evaluate.evaluate import evaluate
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.runs import status
from lmkiln.tasks.runs.plan import plan
from support import ROOT, journal, new_run, quiz, write_jsonl, write_recipe
from support.training import same_weights, train, weights

UNREGULARISED = {"optimizer": {"weight_decay": 0.01, "embedding_decay": 0}}


def overfitting(folder, train=(), **sections):
    """A run on a few pages of real prose, which it learns by heart."""
    paragraphs = [text for text in (ROOT / "docs/development.md").read_text().split("\n\n") if len(text) > 100]
    source = [{"name": "s", "files": write_jsonl(folder / "few.jsonl", paragraphs[:14]).name}]
    return new_run(
        folder,
        source,
        data={"validation": 0.4},
        model={"dropout": 0, "width": 64},
        train={"steps": 400} | UNREGULARISED | dict(train),
        **{"eval": {"every": 20, "max_tokens": 10**5, "prompts": []}} | sections,
    )


def test_a_run_that_only_gets_worse_stops_and_exports_its_best_step(tmp_path):
    write_jsonl(tmp_path / "quiz.jsonl", quiz(40))
    scoring = {"every": 20, "max_tokens": 10**5, "benchmarks": "quiz.jsonl", "benchmark_questions": 4, "prompts": []}
    run = overfitting(tmp_path, eval=scoring)
    train(run)
    assert run.last_step == run.saved_step()
    export_final_model(run)
    scores = journal(run, "val/loss")
    best = min(scores, key=scores.get)
    result = status.describe(run)
    assert (result.state, result.step, result.exported.step) == ("finished", max(scores), best)
    assert best < result.step < result.steps
    assert "the last step is worse" in result.exported.reason
    assert (result.exported.metrics["val/loss"], result.exported.metrics["bench/quiz/questions"]) == (scores[best], 40)
    workspace = Workspace(run.store)
    assert evaluate(load("tiny", workspace.root), workspace).metrics["val/loss"] == pytest.approx(scores[best])

    stopped = overfitting(tmp_path, name="stopped")
    for step in (*range(result.step - 40, result.step + 1, 10), None):  # some of these cut an evaluation short
        train(stopped, stop_at=step)
    assert (stopped.last_step, same_weights(weights(stopped), weights(run))) == (result.step, True)


def test_without_patience_it_goes_on_and_last_exports_the_last(tmp_path):
    run = overfitting(tmp_path, {"patience": None, "steps": 200}, checkpoint={"export": "last"})
    train(run)
    export_final_model(run)
    assert run.checkpoints.best() < status.describe(run).exported.step == 200


def test_a_last_step_within_the_noise_of_the_best_is_exported(tmp_path):
    run = new_run(tmp_path, train={"steps": 12, "optimizer": {"lr": 1e-7}}, eval={"every": 6})
    train(run)
    manifest.amend(run.checkpoints.fetch(6), score=0)
    export_final_model(run)
    exported = status.describe(run).exported
    assert (run.checkpoints.best(), exported.step, "within the noise" in exported.reason) == (6, 12, True)


@pytest.mark.parametrize(
    ("scores", "count"),
    [
        ([2, 2.1, 2.2, 2.3], 3),
        ([2, 2.01, 2.02, 2.03], 0),
        ([2, 2.4, 2.3, 2.2], 1),
        ([2, 2.1, 2.2, 2], 0),
        ([-30, -29], 1),
    ],
)
def test_only_an_evaluation_that_is_clearly_worse_and_no_step_forward_counts(scores, count):
    state = TrainerState()
    for number, score in enumerate(scores):
        count_evaluation(state, score, min(scores[:number], default=float("inf")))
    assert state.worse_evaluations == count


def test_auto_regularises_by_the_epochs_and_leaves_one_epoch_alone(tmp_path):
    def settings(epochs, **sections):
        run = new_run(tmp_path, name=f"e{epochs}{len(sections)}", train={"steps": None, "epochs": epochs}, **sections)
        recipe = run.recipe()
        optimizer = recipe.train.optimizer
        decay_epochs = 1 / (optimizer.lr * optimizer.weight_decay) / (run.total_steps / epochs)
        return optimizer.embedding_decay, recipe.model.dropout, decay_epochs, optimizer.weight_decay

    assert settings(1)[:2] + settings(1)[3:] == (0, 0, 0.01)
    for epochs, dropout, decay_epochs in ((4, 0, 2), (16, 0.05, 1)):
        embedding_decay, *others, weight_decay = settings(epochs)
        assert (embedding_decay, others) == (weight_decay, [dropout, pytest.approx(decay_epochs, rel=0.01)])
    assert settings(16, model={"dropout": 0})[1] == 0


def test_few_held_out_examples_and_many_repeats_are_told_by_plan_and_by_run(tmp_path, caplog):
    def warnings(**sections):
        recipe = Recipe.load(write_recipe(tmp_path, **sections))
        return " ".join(plan(recipe, Workspace(tmp_path / "workspace")).warnings)

    assert "the text will be read about" in warnings(train={"steps": None, "tokens": "20B"})
    assert "the text will be read about 12 times" in warnings(train={"steps": None, "epochs": 12})
    assert "will be read" not in warnings(train={"steps": None, "epochs": 4})
    sections = {"task": "sft", "data": {"validation": "auto"}, "train": {"steps": None, "epochs": 12}}
    with caplog.at_level(logging.WARNING):
        run = new_run(tmp_path, **sections)
    count = run.dataset().sources["prose"].validation.documents
    for said in (caplog.text, warnings(**sections)):
        assert ("will be read 12.0 times" in said, f"only {count} example(s) are held out" in said) == (True, True)
