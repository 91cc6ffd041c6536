"""A recipe's later stages, as plain functions."""

import pytest

from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.modeling.inference import TrainedModel
from lmkiln.recipes.data import ROLE_TOKENS
from lmkiln.storage.formats.tokenizer import TextTokenizer
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs.plan import plan
from support import journal, later_stages, resumed, write_recipe
from support.families import ADAMW, PRETRAINED, write_base
from support.ways_out import finish_chain


def train_all(folder, **sections):
    return finish_chain(folder, then=later_stages(folder), **sections)


def test_a_stage_inherits_the_machines_and_the_model_and_not_the_training(tmp_path):
    stages = later_stages(tmp_path)
    path = write_recipe(tmp_path, seed=7, train={"clip": 3}, then=stages)
    chat, polite = Recipe.load(path, ["then.chat.train.epochs=2", "then.chat.compute.threads=2"]).later_stages()
    assert (chat.name, chat.model.init_from, polite.model.init_from) == ("tiny.chat", "tiny", "tiny.chat")
    assert (chat.train.epochs, chat.train.steps, chat.train.clip, chat.eval.max_tokens) == (2, None, 1, 250_000)
    assert (polite.seed, polite.compute.threads, polite.compute.device, polite.checkpoint.every) == (7, 2, "cpu", 5)
    with pytest.raises(InputError, match=r"then\.polite: train\.step"):
        Recipe.load(path, ["then.polite.train.step=2"])
    with pytest.raises(InputError, match=r"then\.chat: model\.width comes with the weights"):
        Recipe.load(path, ["then.chat.model.width=64"])
    with pytest.raises(InputError, match="two stages are called 'chat'"):
        Recipe.load(path, ["then.polite.name=chat"])


def test_nested_sections_are_merged_and_merged_weights_are_not_quantised_again(tmp_path):
    model = PRETRAINED | {"lora": {"rank": 4, "alpha": 8}, "quantize": "nf4"}
    path = write_recipe(tmp_path, model=model, compute={"slurm": {"gpus": "8"}}, then=later_stages(tmp_path))
    _, polite = Recipe.load(path, ["then.chat.model.lora.rank=2", "then.polite.compute.slurm.time=5"]).later_stages()
    assert (polite.model.lora.rank, polite.model.lora.alpha, polite.model.quantize) == (2, 8, None)
    assert (polite.compute.slurm.gpus, polite.compute.slurm.time) == ("8", "5")


def test_a_stage_cannot_take_the_name_that_a_refresh_gives_another(tmp_path):
    with pytest.raises(InputError, match="a refresh gives a stage the name 'chat-2'"):
        Recipe.load(write_recipe(tmp_path, then=later_stages(tmp_path)), ["then.polite.name=chat-2"])


def test_plan_checks_every_stage_before_the_first_begins(tmp_path):
    path = write_recipe(tmp_path, then=later_stages(tmp_path))
    workspace = Workspace(tmp_path / "workspace")
    report = plan(Recipe.load(path), workspace)
    assert report.problems == []
    assert [(own.name, own.optimizer.kind) for own in report.then] == [
        ("tiny.chat", "adamw"),
        ("tiny.polite", "adamw"),
    ]
    assert [own.parameters for own in report.then] == [report.parameters] * 2
    problems = plan(Recipe.load(path, ["then.polite.data.sources.0.files=chats.jsonl"]), workspace).problems
    assert [problem[:12] for problem in problems] == ["tiny.polite:"]
    assert "no `chosen` and `rejected`" in problems[0]


def test_the_chat_tokens_are_there_from_the_start_and_a_changed_stage_leaves_the_others_alone(tmp_path):
    first, chat, polite = train_all(tmp_path)
    tokenizers = [TextTokenizer(run.fetch_tokenizer()) for run in (first, chat, polite)]
    assert all(own.backend.get_vocab() == tokenizers[0].backend.get_vocab() for own in tokenizers)
    assert set(ROLE_TOKENS) <= tokenizers[0].backend.get_vocab().keys()
    assert (polite.manifest.after.uid, polite.recipe().model.context) == (chat.manifest.uid, 240)

    workspace = Workspace(first.store)
    changed = Recipe.load(tmp_path / "recipe.yaml", ["then.polite.train.beta=0.5"])
    (problem,) = plan(changed, workspace).problems
    assert "train.beta: 0.1 -> 0.5" in problem
    assert "then.polite.name=NEW" in problem
    assert resumed(first, changed.with_overrides(["then=[]"])).tokenizer == first.recipe().tokenizer
    chat.delete()
    assert "did not start from the run that is now" in plan(changed, workspace).problems[-1]


def test_a_stage_after_adapters_starts_from_them_merged(tmp_path):
    write_base(tmp_path / "base")
    model = PRETRAINED | {"lora": {"rank": 2}, "context": 240}
    _, chat, polite = train_all(tmp_path, model=model, train=ADAMW | {"steps": 2})
    assert polite.has_adapters()
    assert (polite.manifest.base.name, polite.store.leftovers("bases")) == (str(polite.fetch_init_model()), [])
    merged, adapted = (TrainedModel.from_transformers(polite.fetch_init_model()), TrainedModel.from_run(chat))
    assert (merged.logits([5, 6, 7]) - adapted.logits([5, 6, 7])).abs().max() < 1e-4
    assert journal(polite, "val/reward_margin")[0] == pytest.approx(0, abs=1e-4)
