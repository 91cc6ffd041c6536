import json

import pytest
import yaml

from lmkiln import Recipe
from lmkiln.modeling.inference import TrainedModel
from lmkiln.modeling.models import build_model
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks import init_recipe
from lmkiln.tasks.export.huggingface import export
from support import COLUMNS, ROWS, created, journal, write_jsonl
from support.training import train

SIZES = {
    "assistant": (608_231_680, 608_231_680),
    "gpt-1b": (955_196_928, 955_196_928),
    "german-moe": (149_603_328, 99_271_680),
    "coder-moe-tiny": (7_977_216, 4_831_488),
    "coder-moe-small": (496_529_664, 156_791_040),
    "cognet-350m": (304_232_960, 304_232_960),
    "cognet-1b": (2_259_816_448, 2_259_816_448),
}
SMALL = ["model.width=48", "model.layers=2", "model.ffn_width=32", "tokenizer.vocab_size=300"]
DECODER = [*SMALL, "model.heads=4", "model.kv_heads=2"]
COGNET = [*SMALL, "model.channel_width=4", "model.key_width=8", "train.length_warmup.start=32"]
SHRUNK = {
    "assistant": [*DECODER, "data.decontaminate=[]", "eval.benchmarks=[]"],
    "gpt-1b": DECODER,
    "gpt-1b-qlora": [],
    "german-moe": [*DECODER, "tokenizer={vocab_size: 300}", "model.vocab_size=null"],
    "coder-moe-tiny": [*DECODER, "model.moe.expert_width=16"],
    "coder-moe-small": [*DECODER, "model.moe.expert_width=16"],
    "cognet-350m": COGNET,
    "cognet-1b": COGNET,
    "nmt-low-resource": SMALL,
    "multi30k": SMALL,
    "web": [*DECODER, "data.decontaminate=[]", "eval.benchmarks=[]"],
}


def bundled(name):
    return Recipe(**yaml.safe_load(init_recipe.bundled(name)))


@pytest.mark.parametrize("name", SIZES)
def test_parameter_counts(name):
    recipe = bundled(name)
    counts = build_model(recipe.model.resolved(recipe.tokenizer_in_use.vocab_size)).parameter_counts()
    assert (counts.total, counts.active) == SIZES[name]


def test_the_size_of_the_translation_model():
    assert 13e6 < build_model(bundled("nmt-low-resource").model.resolved(4000)).parameter_counts().total < 16e6


def test_each_recipe_trains_and_exports_when_shrunk_and_pointed_at_local_text(tmp_path):
    assert {*SHRUNK, "demo"} == set(init_recipe.bundled_names())
    workspace = Workspace(tmp_path / "workspace")
    for name, overrides in SHRUNK.items():
        task = bundled(name).task
        path = write_jsonl(tmp_path / f"{name}.jsonl", ROWS[task](60))
        sources = json.dumps([{"name": "s", "files": str(path), **COLUMNS[task]}])
        quick = ["train.steps=3", "model.context=96", "eval.sampling.max_new_tokens=2"]
        quick += ["train.batch_size=2"] * (task != "translation")
        recipe = bundled(name).with_overrides([f"data.sources={sources}", "compute.threads=1", *quick, *overrides])
        run = created(recipe, workspace)
        train(run)
        export(TrainedModel.from_run(run), run.fetch_export())
        assert 0 < journal(run, "val/loss")[3] < 7, name
