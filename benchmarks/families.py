"""The other families on real text, each through the installed command: `families.py [moe|cognet|qlora ...]`."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import LMKILN, corpus, last_json

import lmkiln
from lmkiln.storage.formats import shards
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks import init_recipe

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def trained(folder, text, **settings):
    (folder / "recipe.yaml").write_text(text)
    overrides = [word for key, value in settings.items() for word in ("--set", f"{key.replace('__', '.')}={value}")]
    result = last_json([LMKILN, "run", "--json", *overrides], cwd=folder)
    return Workspace(folder / "workspace").run(result["name"]), result["metrics"]


def moe(folder):
    names = {"de-wikipedia": 64, "de-dialogue": 24, "de-novels": 12}
    sources = [
        {"name": n, "files": str(corpus(f"{n}.jsonl.gz")), "weight": w, "eos": w == 64} for n, w in names.items()
    ]
    run, metrics = trained(
        folder,
        init_recipe.bundled("german-moe"),
        data__sources=json.dumps(sources),
        tokenizer="{vocab_size: 2048, sample_bytes: 2M}",
        model__vocab_size="null",
        model__width=64,
        model__layers=4,
        model__heads=2,
        model__context=128,
        train__steps=300,
        train__batch_size=16,
        train__optimizer__lr=4e-3,
        train__schedule__warmup=20,
        eval="{every: 300, max_tokens: 60k}",
        compute__activation_checkpointing="false",
    )
    lines = [line for line, _ in run.metrics.read() if "train/loss" in line]
    loads = [np.mean([line[name] for line in lines[-5:]]) * 8 for name in lines[0] if name.startswith("moe/load/")]
    print(f"moe: loss {lines[0]['train/loss']:.2f}, then {metrics['val/loss']:.2f} on validation")
    print(
        f"  experts at {min(loads):.2f} to {max(loads):.2f} of their fair share; {metrics['moe/dropped']:.1%} dropped"
    )


def cognet(folder):
    tree = {
        "name": "cognet",
        "data": {"sources": [{"name": "plays", "files": str(corpus("shakespeare.txt"))}], "validation": 0.1},
        "tokenizer": {"kind": "char", "vocab_size": 136},
        "model": {"kind": "cognet", "context": 64},
        "train": {"steps": 400, "batch_size": 16},
    }
    run, metrics = trained(folder, json.dumps(tree))
    source = run.dataset().sources["plays"]
    train, held = (
        np.concatenate(shards.read(run.store.fetch(split.shards[0].path))["tokens"].to_numpy())
        for split in (source.train, source.validation)
    )
    counts = np.full((136, 136), 0.01)
    np.add.at(counts, (train[:-1], train[1:]), 1)
    bigram = -np.log(counts / counts.sum(1, keepdims=True))[held[:-1], held[1:]].mean()
    print(f"cognet: validation loss {metrics['val/loss']:.3f}, against a bigram's {bigram:.3f}")


def qlora(folder):
    from peft import AutoPeftModelForCausalLM

    tree = {
        "name": "qlora",
        "task": "sft",
        "data": {"sources": [{"name": "instructions", "files": str(corpus("instructions.jsonl"))}]},
        "model": {"kind": "pretrained", "path": BASE, "quantize": "nf4", "lora": {}},
        "train": {"steps": 12, "batch_size": 4, "optimizer": {"lr": 5e-4}},
        "eval": {"max_tokens": 2000},
        "compute": {"threads": 1},
    }
    run, metrics = trained(folder, json.dumps(tree))
    model = lmkiln.load(run.fetch_export())
    network = model.parallel.model
    with network.inner.disable_adapter():
        before = model.evaluate(run.dataset().validation(), run.store, 2000)["val/loss"]
    frozen = {own.data_ptr(): own.nbytes for name, own in network.state_dict().items() if "lora_" not in name}
    counts = network.parameter_counts()
    share = sum(frozen.values()) / (4 * (counts.total - counts.trainable))
    print(f"qlora: held-out loss {before:.3f}, then {metrics['val/loss']:.3f}; the base takes {share:.3f} of fp32")
    alone = AutoPeftModelForCausalLM.from_pretrained(run.fetch_export(), dtype=torch.float32)
    count = sum("lora_B" in name and bool(own.any()) for name, own in alone.named_parameters())
    print(f"  peft alone loads {count} trained adapters")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("moe", "cognet", "qlora"):
        with tempfile.TemporaryDirectory() as scratch:
            {"moe": moe, "cognet": cognet, "qlora": qlora}[name](Path(scratch))
