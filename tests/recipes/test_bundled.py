import json
import re
from itertools import chain

import pytest
import yaml

import support
from lmkiln import Recipe
from lmkiln.modeling.hf.convert import hf_config
from lmkiln.modeling.models import build_model
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks import init_recipe
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.runs.check import check_stages
from lmkiln.tasks.runs.create import create_run
from lmkiln.tasks.runs.spec import later_stages, resolve
from support import COLUMNS, ROWS, command, command_json, journal, pairs, prose, quiz, write_jsonl, write_recipe
from support.families import write_base
from support.pages import article, page, record
from support.ways_out import finish
from support.web import commit_id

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
    "assistant": DECODER,
    "demo": DECODER,
    "gpt-1b": DECODER,
    "gpt-1b-qlora": [],
    "german-moe": [*DECODER, "tokenizer={vocab_size: 300}", "model.vocab_size=null"],
    "coder-moe-tiny": [*DECODER, "model.moe.expert_width=16"],
    "coder-moe-small": [*DECODER, "model.moe.expert_width=16"],
    "cognet-350m": COGNET,
    "cognet-1b": COGNET,
    "nmt-low-resource": SMALL,
    "multi30k": SMALL,
    "web": DECODER,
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


def shrunk_stage(folder, stage, prefix):
    """Return the overrides that give a recipe or a later stage a few steps on local text."""
    path = write_jsonl(folder / f"{stage.name}.jsonl", ROWS[stage.task](60))
    sources = json.dumps([{"name": "s", "files": str(path), **COLUMNS[stage.task]}])
    settings = [f"data.sources={sources}", "train.steps=3", "eval.sampling.max_new_tokens=2"]
    if stage.task != "translation":
        settings += ["train.batch_size=2", "data.decontaminate=[]", "eval.benchmarks=[]"]
    return [prefix + setting for setting in settings]


def test_each_recipe_trains_through_all_its_stages_when_shrunk_and_pointed_at_local_text(tmp_path):
    assert set(SHRUNK) == set(init_recipe.bundled_names())
    workspace = Workspace(tmp_path / "workspace")
    for name, overrides in SHRUNK.items():
        whole = bundled(name)
        prefixes = ["", *(f"then.{stage.name}." for stage in whole.then)]
        small = [own for pair in zip(whole.stages(), prefixes, strict=True) for own in shrunk_stage(tmp_path, *pair)]
        recipe = whole.with_overrides([*small, "model.context=96", "compute.threads=1", *overrides])
        first = resolve(recipe, workspace)
        check_stages(first)
        for stage in chain([first], later_stages(first)):
            run = finish(create_run(stage, prepare(stage.recipe, workspace).dataset))
            assert 0 < journal(run, "val/loss")[3] < 7, run.name
    assert workspace.run("assistant.polite").is_finished()


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def publish_inputs(site, recipe):
    """Give the Hub each data set and benchmark that a recipe names. A data set's listing claims 60 GB."""
    for stage in recipe.stages():
        for source in stage.input_sources:
            if not (hub := source.hub):
                continue
            is_source = source in stage.data.sources
            rows = ROWS[stage.task](20_000) if is_source else quiz(8)
            texts = [{source.text: row} if isinstance(row, str) else row for row in rows]
            files = site.repos.setdefault(hub.path, [{}])[0]
            config = hub.config or "default"
            name = f"{config}/{'text' if is_source else 'questions'}.jsonl"
            files[name] = as_jsonl(texts)
            site.sizes[name] = 60 * 10**9 if is_source else len(files[name])
            data_files = {own.partition("/")[0]: own for own in files if own != "README.md"}
            configs = [
                {"config_name": own, "data_files": [{"split": hub.split or "train", "path": path}]}
                for own, path in data_files.items()
            ]
            files["README.md"] = f"---\n{json.dumps({'configs': configs})}\n---\n".encode()
            if hub.revision:
                site.aliases[hub.revision] = commit_id(files)


def write_local_inputs(folder):
    """Write the files that the recipes expect beside them, and a `gpt-1b` that has all but its weights."""
    for side, column in (("de", "from"), ("en", "to"), ("src", "from"), ("tgt", "to")):
        for seed, stem in enumerate(("multi30k/train", "multi30k/val", "multi30k/test2016", "train", "valid", "test")):
            (folder / stem).parent.mkdir(exist_ok=True)
            (folder / f"{stem}.{side}").write_text("".join(f"{pair[column]}\n" for pair in pairs(200, seed)))
    (folder / "crawl").mkdir()
    (folder / "crawl/a.warc").write_bytes(b"".join(record(page(article(seed)).encode()) for seed in range(20)))
    write_jsonl(folder / "good/a.jsonl", prose(50))
    base = write_base(folder / "gpt-1b")
    (base / "config.json").write_text(json.dumps(hf_config(bundled("gpt-1b").model.resolved(32000))))
    return {path.name: path.read_bytes() for path in base.glob("tokenizer*")}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(SHRUNK) - {"demo"}))
def test_each_recipe_is_planned_whole_for_the_machines_that_it_names_with_no_warning(tmp_path, site, name):
    (machines,) = re.findall(r"`lmkiln plan --on (\w+)`", init_recipe.bundled(name))
    publish_inputs(site, bundled(name))
    site.repos["meta-llama/Llama-3.2-1B"] = [write_local_inputs(tmp_path)]
    command(tmp_path, "init", "--recipe", name)
    env = {"HF_ENDPOINT": site.url, "HF_HOME": str(tmp_path / "hf")}
    first = command_json(tmp_path, "plan", "--on", machines, env=env)
    reports = [first, *first.get("then", [])]
    assert len(reports) == len(bundled(name).stages())
    assert [(own["problems"], own["warnings"], own["estimate"]["fits"]) for own in reports] == [([], [], True)] * len(
        reports
    )


def test_a_later_stage_does_not_inherit_a_key_of_another_task(tmp_path):
    model = {"mask_documents": True, "moe": {"experts": 2, "capacity": 1.5}}
    recipe = Recipe.load(write_recipe(tmp_path, model=model, then=support.later_stages(tmp_path)))
    _, chat, _ = check_stages(resolve(recipe, Workspace(tmp_path / "workspace")))
    assert (chat.recipe.model.mask_documents, chat.recipe.model.moe.capacity) == (False, None)
