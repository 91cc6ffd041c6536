"""What leaves a run still has what the run learnt, and says so."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lmkiln
from lmkiln.errors import KilnError
from lmkiln.modeling import inference
from lmkiln.modeling.hf import convert
from lmkiln.modeling.inference import TrainedModel
from lmkiln.tasks.evaluate.text_scores import ScoredText, preference_margins
from lmkiln.tasks.export import gguf
from lmkiln.tasks.export.gguf.architectures import Architecture, Llama
from lmkiln.tasks.export.huggingface import export
from support import later_stages, needs, new_run
from support.bases import write_family
from support.families import PRETRAINED
from support.training import train
from support.ways_out import finish, finish_chain

LORA = PRETRAINED | {"lora": {}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A few steps of DPO on a base in bf16, at a rate whose updates bf16 cannot hold; and a stage after it."""
    folder = tmp_path_factory.mktemp("fidelity")
    write_family(folder / "base", "Qwen 3")
    settings = {"steps": 4, "optimizer": {"lr": 2e-6}}
    then = later_stages(folder, steps=1)[:1]
    return finish_chain(folder, task="dpo", model=LORA, train=settings, checkpoint={"export": "last"}, then=then)


def kept_of_the_margin(run, folder):
    """Return the share of the gain in the held-out pairs' margin that the model in this folder has."""
    text = ScoredText.of(run.held_out.read(), "dpo")
    models = (TrainedModel.from_init_model(run, "cpu"), TrainedModel.from_run(run), lmkiln.load(folder).for_task("dpo"))
    start, trained, loaded = (preference_margins(model, text, keep_cut=True) for model in models)
    return np.nanmean(loaded - start) / np.nanmean(trained - start)


def test_a_small_update_survives_a_merge_and_a_next_stage_by_default(runs, tmp_path):
    first, second = runs
    fidelity = export(lmkiln.load("tiny", first.store.root), tmp_path / "merged", merge=True).fidelity
    assert (fidelity.dtype, fidelity.is_held_out, list(fidelity.too_narrow)) == ("fp32", True, ["bf16"])
    for folder in (tmp_path / "merged", second.fetch_init_model()):
        assert kept_of_the_margin(first, folder) == pytest.approx(1, abs=0.02)
    assert f"**it keeps {fidelity.kept:.1%}**" in (tmp_path / "merged/README.md").read_text()
    paths, fidelity = gguf.export(lmkiln.load(tmp_path / "merged"), tmp_path / "gguf")
    assert (list(paths), fidelity.kept > 0.95) == (["tiny.F32.gguf", "README.md"], True)


def test_a_type_that_loses_the_update_is_written_when_asked_for_and_says_how_much(runs, tmp_path, caplog):
    fidelity = export(lmkiln.load("tiny", runs[0].store.root), tmp_path / "out", merge=True, dtype="bf16").fidelity
    assert max(fidelity.kept, kept_of_the_margin(runs[0], tmp_path / "out")) < 0.5
    assert f"keeps only {fidelity.kept:.0%} of what tiny has learnt" in caplog.text
    wider = export(lmkiln.load(tmp_path / "out", runs[0].store.root), tmp_path / "wider", dtype="fp32").fidelity
    assert wider.kept == pytest.approx(fidelity.kept, abs=0.01)  # what is lost stays lost


def test_without_its_run_an_export_is_measured_on_one_text_or_says_that_it_is_not(runs, tmp_path):
    adapters = lmkiln.load(runs[0].export_path, tmp_path / "another workspace")
    narrow = export(adapters, tmp_path / "narrow", merge=True, dtype="bf16").fidelity
    assert (narrow.is_held_out, narrow.is_estimate, narrow.kept < 0.5) == (False, False, True)
    assert narrow.learnt != adapters.metadata.fidelity.learnt
    assert export(lmkiln.load(tmp_path / "narrow"), tmp_path / "again").fidelity.is_estimate
    assert "keeps roughly" in (tmp_path / "again/README.md").read_text()


def test_weights_that_overflow_fp16_give_a_gguf_file_in_fp32(tmp_path):
    path = write_family(tmp_path / "base", "Qwen 3") / "model.safetensors"
    weights = load_file(path)
    weights["model.layers.0.self_attn.q_proj.weight"] *= 2**20  # its norm undoes that
    save_file(weights, path, {"format": "pt"})
    assert gguf.export(lmkiln.load(path.parent), tmp_path / "out")[1].dtype == "fp32"


def test_a_gpu_does_not_round_a_merge_that_needs_fp32(runs, tmp_path, monkeypatch):
    export(lmkiln.load("tiny", runs[0].store.root), tmp_path / "merged", merge=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(inference, "gpu_has_bf16", lambda: True)
    assert inference.placement(None, None, tmp_path / "merged") == ("cuda", "fp32")
    assert inference.placement(None, None, runs[0].export_path) == ("cuda", "bf16")


def test_a_merge_keeps_the_bases_type_if_that_loses_nothing(tmp_path):
    write_family(tmp_path / "base", "Qwen 3")
    run = finish(new_run(tmp_path, model=LORA | {"context": 64}, train={"steps": 40, "optimizer": {"lr": 5e-3}}))
    assert export(lmkiln.load("tiny", run.store.root), tmp_path / "out", merge=True).fidelity.kept > 0.98
    assert {tensor.dtype for tensor in load_file(tmp_path / "out/model.safetensors").values()} == {torch.bfloat16}


def test_an_export_that_computes_something_else_never_appears(tmp_path, monkeypatch):
    run = new_run(tmp_path)
    train(run)
    save = convert.save

    def with_another_rotation(folder, *arguments):
        save(folder, *arguments)
        config = json.loads((folder / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] = 2
        (folder / "config.json").write_text(json.dumps(config))

    monkeypatch.setattr(convert, "save", with_another_rotation)
    with pytest.raises(KilnError, match="more than rounding explains"):
        export(TrainedModel.from_run(run), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_llama_cpp_itself_catches_weights_in_the_wrong_layout(tmp_path, monkeypatch):
    needs(shutil.which("llama-results"), "llama.cpp is not installed")
    monkeypatch.setattr(Llama, "_laid_out", Architecture._laid_out)
    with pytest.raises(KilnError, match=r"llama\.cpp is .* more than rounding explains"):
        gguf.export(lmkiln.load(write_family(tmp_path / "base", "Llama 2")), tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_routers_noise_is_kept_where_vllm_does_not_look(tmp_path):
    run = finish(new_run(tmp_path, model={"moe": {"experts": 2, "noisy": True}}, train={"steps": 2}))
    assert [path.name for path in run.export_path.glob("*.safetensors")] == ["model.safetensors"]
    loaded, trained = (
        model.parallel.parameters for model in (lmkiln.load(run.export_path), TrainedModel.from_run(run))
    )
    assert torch.equal(loaded["blocks.0.ffn.noise"], trained["blocks.0.ffn.noise"])
