"""Every command, and `lmkiln.load`, take every kind of MODEL."""

import json
import os
import subprocess
import sys

import pytest

import lmkiln
from lmkiln.errors import InputError
from lmkiln.modeling.hf.base_model import fingerprint
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.export import merged_model
from lmkiln.tasks.export.huggingface import export, files_in
from lmkiln.tasks.runs.plan import plan
from support import command, command_json, later_stages, new_run, write_recipe
from support.bases import write_family
from support.families import PRETRAINED
from support.ways_out import finish, finish_chain

GREEDY = ["--temperature", "0", "--max-new-tokens", "4"]


def publish(site, name, folder):
    site.repos[name] = [{own: path.read_bytes() for own, path in files_in(folder).items()}]


@pytest.fixture
def env(site, tmp_path):
    return {"HF_ENDPOINT": site.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}


@pytest.mark.slow
def test_a_model_on_the_hub_serves_as_its_folder_does(tmp_path, site, env):
    home = tmp_path / "home"
    write_family(home / "base", "Qwen 3")
    *_, last = finish_chain(home, model=PRETRAINED | {"lora": {}}, train={"steps": 2}, then=later_stages(home)[:1])
    export(lmkiln.load(last.export_path), home / "adapters")
    for name in ("base", "adapters"):
        publish(site, f"us/{name}", home / name)
        expected = lmkiln.load(home / name).generate("Why?", temperature=0, max_new_tokens=4)
        assert command_json(tmp_path, "generate", f"us/{name}", "Why?", *GREEDY, env=env)["completion"] == expected
    code = "import json, lmkiln; print(json.dumps(lmkiln.load('us/adapters').generate('Why?', temperature=0)))"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | env, cwd=tmp_path)
    assert json.loads(printed).startswith(expected[:2])
    written = command_json(tmp_path, "export", "us/base", "out", "--format", "gguf", env=env)
    assert written["files"][0].endswith("out/base.F16.gguf")
    write_recipe(tmp_path, model=PRETRAINED | {"path": "us/adapters"})
    assert command_json(tmp_path, "plan", env=env)["parameters"]["total"] > 0
    refusal = command(tmp_path, "chat", "us/nothing", env=env, status=2).stderr
    assert "the Hub does not give a model called us/nothing" in refusal


def test_a_run_may_start_from_a_folder_of_exported_adapters(tmp_path):
    write_family(tmp_path / "base", "Qwen 3")
    first = finish(new_run(tmp_path, model=PRETRAINED | {"lora": {}}, train={"steps": 5, "optimizer": {"lr": 5e-3}}))
    export(lmkiln.load(first.export_path), tmp_path / "adapters")
    second = new_run(tmp_path / "other", model=PRETRAINED | {"path": "../adapters"})
    started, adapted = (
        lmkiln.load(folder).logits([5, 6, 7]) for folder in (second.fetch_init_model(), first.export_path)
    )
    learnt = lmkiln.load(tmp_path / "base").logits([5, 6, 7]) - adapted
    assert (started - adapted).abs().mean() < 0.05 * learnt.abs().mean()


def test_a_typo_is_named_and_not_sent_to_the_hub(tmp_path):
    run = new_run(tmp_path)
    for name, said in (("tyny", "no run called 'tyny'.*did you mean tiny"), ("tiny@champion", "no tiny@champion yet")):
        with pytest.raises(InputError, match=said):
            lmkiln.load(name, run.store.root)


def test_each_prompt_of_a_list_gets_its_own_sample_and_the_seed_repeats_them(tmp_path):
    model = lmkiln.load(write_family(tmp_path / "base", "Qwen 3"))
    texts, again, others = (model.generate(["Why?"] * 4, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert (texts, texts[0], len({*texts, *others})) == (again, model.generate("Why?", temperature=1, seed=1), 8)


def test_runs_that_start_from_the_same_adapters_at_once_each_get_their_merge(tmp_path):
    write_family(tmp_path / "base", "Qwen 3")
    first = finish(new_run(tmp_path, model=PRETRAINED | {"lora": {}}, train={"steps": 2}))
    workspace = Workspace(first.store)
    with merged_model(first.export_path, workspace) as held:
        second = new_run(tmp_path, name="second", model=PRETRAINED | {"path": "tiny"})
        assert fingerprint(held) == second.manifest.base.fingerprint
    assert workspace.store.leftovers("bases") == []


def test_a_recipes_base_may_be_named_like_a_run(tmp_path, monkeypatch):
    base = write_family(tmp_path / "download", "Qwen 3")
    run = new_run(tmp_path, name="distilgpt2-tuned")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"distilgpt2": base}[name])
    recipe = lmkiln.Recipe.load(write_recipe(tmp_path, model=PRETRAINED | {"path": "distilgpt2"}))
    assert plan(recipe, Workspace(run.store)).problems == []
