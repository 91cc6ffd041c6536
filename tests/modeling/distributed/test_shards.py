"""Muon's owners and FSDP's reductions on four ranks, as two nodes, against one process."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import journal, new_run
from support.families import ADAMW, PRETRAINED, write_base
from support.training import on_ranks, same_weights, train, weights

pytestmark = pytest.mark.slow

# Each forward pass waits for four ranks, so there are few: two micro-batches a step, and a short evaluation.
SHORT = {
    "train": {"steps": 4, "batch_size": 12},
    "compute": {"micro_batch_size": 2},
    "eval": {"max_tokens": 100, "sampling": {"max_new_tokens": 2}},
}
MODELS = {
    "dense": {"init": "normal", "layers": 3, "ffn_width": 45},  # rows that no number of ranks divides
    "sparse": {"init": "normal", "moe": {"experts": 3}},
}
LAYOUTS = {"ddp": ["compute.strategy=ddp"], "in a node": ["compute.strategy=fsdp"], "across": ["compute.shards=4"]}
BASES = {
    "whole": {"model": PRETRAINED},
    "lora": {"model": PRETRAINED | {"lora": {"rank": 2}}},
    "new tokens": {"model": PRETRAINED, "task": "sft"},
    "lora with new tokens": {"model": PRETRAINED | {"lora": {"rank": 2}}, "task": "sft"},
    "untied": {"model": PRETRAINED | {"path": "untied", "lora": {"rank": 2}}, "task": "sft"},
    "new words": {"model": PRETRAINED, "tokenizer": {"add_tokens": ["potter", "<|marker|>", " the river"]}},
    "lora with new words": {
        "model": PRETRAINED | {"lora": {"rank": 2}},
        "tokenizer": {"add_tokens": ["potter", "jug"]},
    },
    "gpt2": {"model": PRETRAINED | {"path": "gpt2"}},
    "mixed types": {"model": PRETRAINED | {"path": "mixed"}},
}


def write_multimodal_base(folder):
    write_base(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 300, "num_key_value_heads": 2, "head_dim": 16}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def write_base_of_mixed_types(folder):
    """bf16, with norms whose fp32 values it would round."""
    write_base(folder)
    path = folder / "model.safetensors"
    stored = {name: w.bfloat16() if w.dim() > 1 else w * 5.015 for name, w in load_file(path).items()}
    save_file(stored, path, {"format": "pt"})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    write_base(folder / "base")
    write_base(folder / "untied", tie_word_embeddings=False)
    write_base(folder / "gpt2", gpt2=True, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    write_multimodal_base(folder / "gemma")
    write_base_of_mixed_types(folder / "mixed")
    fine_tuning = SHORT | {"train": SHORT["train"] | ADAMW}
    gemma = {"model": PRETRAINED | {"path": "gemma"}, "compute": {"micro_batch_size": 2, "precision": "bf16"}}
    recipes = {name: SHORT | {"model": model} for name, model in MODELS.items()}
    recipes |= {name: fine_tuning | sections for name, sections in (BASES | {"gemma": gemma}).items()}
    layouts = {
        name: [*LAYOUTS, "on three", "three shards", "resumed"] if name in MODELS else ["resumed"] for name in recipes
    }
    runs = {
        (name, layout): new_run(folder, name=f"{name} {layout}", **recipes[name])
        for name in recipes
        for layout in ["alone", *layouts[name]]
    }
    for name in recipes:
        train(runs[name, "alone"])
    cases = [(runs[name, layout], overrides, {}) for name in MODELS for layout, overrides in LAYOUTS.items()]
    cases += [(runs[name, "resumed"], LAYOUTS["across"], stop) for name in recipes for stop in ({"stop_at": 2}, {})]
    on_ranks(4, cases, folder, nodes=2)
    three = {"on three": ["compute.strategy=ddp"], "three shards": ["compute.strategy=fsdp"]}
    on_ranks(3, [(runs[name, layout], three[layout], {}) for name in MODELS for layout in three], folder)
    return runs


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("layout", "shards"), [("ddp", 1), ("in a node", 2), ("across", 4), ("on three", 1), ("three shards", 3)]
)
def test_muon_and_accumulation_match_one_process(runs, name, layout, shards):
    run = runs[name, layout]
    alone = runs[name, "alone"]
    assert run.attempt(1).ranks()[0].layout.shards == shards
    for metric in ("train/loss", "train/grad_norm"):
        assert journal(run, metric) == pytest.approx(journal(alone, metric), rel=1e-5)
    matrices = [{key: value for key, value in weights(own).items() if "blocks" in key} for own in (run, alone)]
    torch.testing.assert_close(*matrices, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_resume_across_nodes_is_exact(runs, name):
    assert same_weights(weights(runs[name, "resumed"]), weights(runs[name, "across"]))


@pytest.mark.parametrize("name", [*BASES, "gemma"])
def test_a_base_that_is_read_into_shards_trains_as_one_that_is_loaded_whole(runs, name):
    tolerance = 1e-2 if name == "gemma" else 1e-5  # which is in bf16
    for metric in ("train/loss", "val/loss"):
        expected = journal(runs[name, "alone"], metric)
        assert journal(runs[name, "resumed"], metric) == pytest.approx(expected, rel=tolerance)


LOAD = """
import json, os, re, sys
from pathlib import Path
import torch, torch.distributed.fsdp, transformers.models.llama.modeling_llama
from lmkiln.modeling.distributed import hardware
from lmkiln.modeling.distributed.context import DistContext
from lmkiln.modeling.distributed.parallel_model import ParallelModel
from lmkiln.modeling.hf.sharded_base import read_base_into_shards
from lmkiln.modeling.models.loading import Loading
from lmkiln.modeling.models import build_model
from lmkiln.recipes.model import PretrainedConfig
from lmkiln.storage.run.attempts import ExecutionConfig

def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

folder = Path(sys.argv[1])

def load(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    dist = DistContext.from_torchrun("cpu", folder / "meeting")
    hardware.configure_allocator("fsdp")
    layout = {"ranks": 4, "strategy": "fsdp", "shards": 4}
    sharded = ExecutionConfig(device="cpu", precision="fp32", micro_batch_size=1, threads=1, **layout)
    loading = Loading(dist.device, torch.float32, "shards")
    for name in ("small", "large"):  # the first loads the libraries' pages
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = kilobytes("VmRSS")
        model = build_model(PretrainedConfig(path=name, context=16), folder / name, loading)
        read_base_into_shards(model, folder / name, ParallelModel(model, dist, sharded), frozen_only=False)
    (folder / f"{dist.rank}.json").write_text(json.dumps(1024 * (kilobytes("VmHWM") - before)))

torch.multiprocessing.start_processes(load, nprocs=4, start_method="fork")
"""


def test_while_a_base_loads_each_of_four_ranks_grows_by_less_than_half_its_weights(tmp_path):
    write_base(tmp_path / "small")
    write_base(tmp_path / "large", hidden_size=1024, num_hidden_layers=16)
    subprocess.run([sys.executable, "-P", "-c", LOAD, tmp_path], check=True)
    growths = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    size = (tmp_path / "large/model.safetensors").stat().st_size
    assert all(0.2 < growth / size < 0.5 for growth in growths), [growth / size for growth in growths]
