"""The decoder in the terms of transformers' Qwen3 and Llama, which is how exports store it. Needs no transformers."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ..recipes.model import Gpt
from ..storage import files
from ..storage.tokenizer import TextCodec
from .network import Network
from .parallel import Replica

WEIGHTS = "model.safetensors"

_NAMES = {
    "embedding": ["model.embed_tokens"],
    "norm.gain": ["model.norm"],
    "head": ["lm_head"],
    "attention_norm.gain": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.q_norm.gain": ["self_attn.q_norm"],
    "attention.k_norm.gain": ["self_attn.k_norm"],
    "attention.out": ["self_attn.o_proj"],
    "ffn_norm.gain": ["post_attention_layernorm"],
    "ffn.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "ffn.out": ["mlp.down_proj"],
}


def _stock_names(name: str) -> list[str]:
    """The stock weights that, stacked by rows, make one of the decoder's."""
    prefix = ""
    if name.startswith("blocks."):
        _, index, name = name.split(".", 2)
        prefix = f"model.layers.{index}."
    return [f"{prefix}{stock}.weight" for stock in _NAMES[name]]


def architecture(spec: Gpt) -> str:
    return "Qwen3ForCausalLM" if spec.qk_norm else "LlamaForCausalLM"


def config(spec: Gpt) -> dict[str, Any]:
    return {
        "architectures": [architecture(spec)],
        "model_type": "qwen3" if spec.qk_norm else "llama",
        "dtype": "float32",
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.width,
        "intermediate_size": spec.hidden_width,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.query_heads,
        "num_key_value_heads": spec.key_heads,
        "head_dim": spec.head_width,
        "hidden_act": "silu",
        "max_position_embeddings": spec.context,
        "rms_norm_eps": spec.norm_eps,
        "rope_theta": spec.rope_base,  # transformers 4 reads this key, and 5 the next
        "rope_parameters": {"rope_type": "default", "rope_theta": spec.rope_base},
        "tie_word_embeddings": spec.tie_embeddings,
        "attention_bias": False,
    }


def save(folder: Path, model: Network, codec: TextCodec) -> None:
    spec = model.spec
    tensors: dict[str, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        names = _stock_names(name)
        rows = (
            [spec.width, *[spec.key_heads * spec.head_width] * 2]
            if name.endswith("qkv")
            else len(parameter) // len(names)
        )
        tensors |= dict(zip(names, parameter.detach().cpu().split(rows), strict=True))
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    ids = {"bos_token_id": codec.bos, "eos_token_id": codec.eos, "pad_token_id": codec.pad}
    files.write_json(folder / "config.json", config(spec) | ids)
    files.write_json(folder / "generation_config.json", ids)
    (folder / WEIGHTS).chmod((folder / "config.json").stat().st_mode)  # safetensors makes it private to its owner


def load_weights(folder: Path, replica: Replica) -> None:
    with safe_open(folder / WEIGHTS, framework="pt") as file:
        for name in replica.parameters:
            replica.part(name).fill(torch.cat([file.get_tensor(stock) for stock in _stock_names(name)]))
