"""A tiny recipe for each family and task, and bases for the pretrained ones."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers

from support import Prepared

ADAMW = {"optimizer": {"kind": "adamw", "lr": 3e-3}}
GERMAN = {"norm": "layer", "activation": "gelu", "init": "fan_in", "qk_norm": False, "tie_embeddings": True}
CAPPED = {"experts": 4, "every": 2, "capacity": 1.0, "z_weight": 0.001, "over_layers": "sum"}
PRETRAINED = {"kind": "pretrained", "path": "base"}
FAMILIES = {
    "sparse": {"model": {"moe": {"experts": 24}}},  # so many that some are idle
    "capped": {"model": GERMAN | {"moe": CAPPED}, "train": ADAMW},
    "cognet": {"model": {"kind": "cognet"}},
    "sft": {"task": "sft", "model": {"moe": {"experts": 4}}},
    "translation": {"task": "translation", "model": {"dropout": 0}},
    "pretrained": {"model": PRETRAINED, "train": ADAMW},
    "lora": {"task": "sft", "model": PRETRAINED | {"lora": {"rank": 4}}, "train": ADAMW},
    "dpo": {"task": "dpo", "model": PRETRAINED | {"lora": {"rank": 4}}, "train": ADAMW | {"sft_weight": 0.5}},
    "full dpo": {"task": "dpo", "model": PRETRAINED, "train": {"optimizer": {"lr": 3e-4}}},
    "qlora": {"model": PRETRAINED | {"lora": {"rank": 4}, "quantize": "nf4"}, "train": ADAMW},
}


@cache
def _prepared_once():
    """Return a prepared workspace, and its temporary folder, which lasts as long as the process."""
    scratch = tempfile.TemporaryDirectory()
    return Prepared(Path(scratch.name)), scratch


def write_base(folder, seed=0, *, gpt2=False, **settings):
    """A tied model with random weights, and a tokenizer that has no chat template."""
    made, _ = _prepared_once()
    shutil.copytree(
        made.workspace.root / made.dataset.tokenizer, folder, ignore=shutil.ignore_patterns("manifest.json")
    )
    sizes = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"tie_word_embeddings": True, "initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2} | settings
    config = transformers.GPT2Config(**sizes) if gpt2 else transformers.LlamaConfig(intermediate_size=128, **sizes)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def noisy(sections):
    """With all the randomness that the family has."""
    model = dict(sections["model"])
    if "dropout" in model:
        model["dropout"] = 0.1
    if "lora" in model:
        model["lora"] = model["lora"] | {"dropout": 0.1}
    if "moe" in model:
        model |= {"dropout": 0.1, "moe": model["moe"] | {"noisy": True}}
    return sections | {"model": model}
