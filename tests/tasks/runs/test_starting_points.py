"""Runs that start from trained weights, and what `plan` and `run` say of them."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln
from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.modeling.inference import TrainedModel
from lmkiln.modeling.optim import defaults
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.evaluate.evaluate import evaluate
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.runs.plan import plan
from support import created, journal, new_run, prose, resumed, write_jsonl, write_recipe
from support.families import PRETRAINED, write_base
from support.training import train


def finished(folder, **sections):
    run = new_run(folder, **sections)
    train(run)
    export_final_model(run)
    return run


def bare(folder, **model):
    """A recipe with nothing but new text and a model to start from."""
    write_jsonl(folder / "more.jsonl", prose(60, 9))
    sources = [{"name": "more", "files": "more.jsonl"}]
    tree = {"name": "next", "data": {"sources": sources}, "model": model, "train": {"steps": 5, "batch_size": 4}}
    return Recipe.checked(tree, (), folder, origin="test")


@pytest.mark.parametrize("model", [{}, {"moe": {"experts": 4}}, {"kind": "cognet"}])
def test_init_from_alone_inherits_shape_and_tokenizer_and_is_scored_before_its_first_step(tmp_path, model):
    base = finished(tmp_path, model=model)
    home = Workspace(base.store.root)
    recipe = bare(tmp_path, init_from="tiny@champion")
    report = plan(recipe, home)
    assert report.problems == []
    assert report.parameters == plan(Recipe.load(tmp_path / "recipe.yaml"), home).parameters
    run = created(recipe, home)
    run.write_recipe(resumed(run, recipe))
    train(run)
    expected = TrainedModel.from_run(base).evaluate(run.dataset().validation(), home.store, 250_000)["val/loss"]
    assert journal(run, "val/loss")[0] == pytest.approx(expected, abs=1e-5)
    assert 0 not in journal(base, "val/loss")


def test_plan_and_run_refuse_the_same_starting_points_and_before_any_data_is_prepared(tmp_path):
    home = Workspace(finished(tmp_path).store.root)
    cleaned = list(home.root.glob("cache/clean/*"))
    for recipe, said in (
        (bare(tmp_path, init_from="tiny", layers=3), "model.layers is 2 there and 3 here"),
        (bare(tmp_path, init_from="tiny", heads=128), "must be a multiple of twice `heads`"),
        (bare(tmp_path, init_from="tiny", kind="cognet"), "model.kind is gpt there"),
        (bare(tmp_path, init_from="tiny").with_overrides(["tokenizer.add_tokens=[<x>]"]), "less than the tokenizer's"),
    ):
        with pytest.raises(InputError, match=said) as refusal:
            lmkiln.run(recipe, home.root)
        assert str(refusal.value) in plan(recipe, home).problems
    assert list(home.root.glob("cache/clean/*")) == cleaned


def test_a_pretrained_model_gives_its_shorter_context_and_muon_gets_a_rate_of_its_own(tmp_path):
    write_base(tmp_path / "base", gpt2=True, n_positions=48)
    recipe = bare(tmp_path, **PRETRAINED).with_overrides(["train.optimizer.kind=muon"])
    stored = created(recipe, Workspace(tmp_path / "workspace")).recipe()
    assert (stored.model.context, stored.train.optimizer.lr) == (48, 10 * 3e-3)


@pytest.mark.parametrize("chat", [False, True])
def test_a_plain_transformers_folder_generates_as_transformers_does(tmp_path, chat):
    folder = write_base(tmp_path / "base")
    if chat:
        (folder / "chat_template.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    inputs = AutoTokenizer.from_pretrained(folder)("[The]" if chat else "The", return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=5, do_sample=False)
    model = lmkiln.load(folder)
    expected = model.decode(output[0, inputs["input_ids"].shape[1] :].tolist())
    assert model.generate(["The", "The"], max_new_tokens=5, temperature=0) == [expected] * 2


def test_scoring_on_training_text_is_reported(tmp_path, caplog):
    run = finished(tmp_path)
    home = Workspace(run.store.root)
    trained_on = run.dataset().sources["prose"].train.documents
    mixed = write_jsonl(tmp_path / "mixed.jsonl", prose(120) + prose(30, 5))
    fresh = write_jsonl(tmp_path / "fresh.jsonl", prose(30, 5))
    model = lmkiln.load(run.fetch_export())
    assert evaluate(model, home, [str(fresh)], None).overlap.model_dump() == {"documents": 0, "of": 30, "files": []}
    assert "flatters" not in caplog.text
    assert evaluate(model, home, [str(mixed)], None).overlap.documents == trained_on
    assert f"tiny was trained on {trained_on} of these 150 documents" in caplog.text


def test_other_validation_text_is_warned_of_by_plan_and_at_the_start_but_another_rate_is_not(tmp_path, caplog):
    home = Workspace(new_run(tmp_path).store.root)
    path = write_recipe(tmp_path, name="other")

    def warned(*overrides):
        return [text for text in plan(Recipe.load(path, overrides), home).warnings if "not be comparable" in text]

    assert warned("train.optimizer.lr=0.1") == warned("tokenizer.vocab_size=280") == []
    assert "If that changes the validation text" in warned("data.sources.0.min_chars=290")[0]
    created(Recipe.load(path, ["data.sources.0.min_chars=290"]), home)
    assert "differs from that of tiny" in caplog.text
    assert "lmkiln compare tiny other" in caplog.text


def test_a_small_base_gets_a_rate_by_its_size_at_which_it_learns(tmp_path):
    finished(tmp_path, model={"context": 160})
    as_base = {"task": "sft", "model": PRETRAINED | {"path": "tiny"}}
    runs = [
        new_run(tmp_path, name=name, train={"optimizer": {"lr": lr}}, **as_base)
        for name, lr in (("auto", "auto"), ("large", 2e-5))
    ]
    for run in runs:
        train(run)
    auto, large = (journal(run, "val/loss")[0] - journal(run, "val/loss")[20] for run in runs)
    assert (runs[0].recipe().train.optimizer.lr, auto > 10 * large > 0) == (3e-3, True)

    recipe = Recipe.load(write_recipe(tmp_path, **as_base))
    sizes = [(256, 4), (512, 6), (768, 6), (768, 12), (576, 30)]
    assert [defaults.lr_for_small_base(recipe, *size) for size in sizes] == [2e-3, 3e-4, 5.8e-5, None, None]
