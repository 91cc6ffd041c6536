"""Saving lmkiln's models as transformers' Llama, Qwen3, Mixtral or Pegasus, and back. It needs no transformers."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ...recipes.fields import JsonDict
from ...recipes.model import GPTConfig, ModelConfig, Seq2SeqConfig
from ...storage import files
from ...storage.formats.export import NATIVE
from ..distributed.parallel_model import ParallelModel
from ..models.base import TrainableModel
from ..models.seq2seq import sinusoidal_positions

WEIGHTS_FILE = "model.safetensors"
# The MoE routers' noise weights, which transformers lacks. vLLM would take them for the model's under the usual ending.
_TRAINING_ONLY_FILE = "training.tensors"
_MODEL_TYPES = {"Llama": "llama", "Qwen3": "qwen3", "Mixtral": "mixtral", "Qwen3Moe": "qwen3_moe"}
_DENSE_NAMES = {
    "embedding": ["model.embed_tokens"],
    "norm.gain": ["model.norm"],
    "head": ["lm_head"],
    "attention_norm.gain": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.q_norm.gain": ["self_attn.q_norm"],
    "attention.k_norm.gain": ["self_attn.k_norm"],
    "attention.out": ["self_attn.o_proj"],
    "ffn_norm.gain": ["post_attention_layernorm"],
    "ffn.up": ["mlp.gate_proj", "mlp.up_proj"],
    "ffn.out": ["mlp.down_proj"],
}
# For each sparse architecture: the name of its MoE module, and of each expert's linear layers.
_SPARSE_NAMES = {
    "MixtralForCausalLM": ("block_sparse_moe", {"ffn.up": ["w1", "w3"], "ffn.out": ["w2"]}),
    "Qwen3MoeForCausalLM": ("mlp", {"ffn.up": ["gate_proj", "up_proj"], "ffn.out": ["down_proj"]}),
}
_PEGASUS_LINEARS = {
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.out_proj"],
    "cross.q": ["encoder_attn.q_proj"],
    "cross.kv": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "cross.out": ["encoder_attn.out_proj"],
    "ffn.up": ["fc1"],
    "ffn.out": ["fc2"],
}
_PEGASUS_NORMS = {
    "attention_norm": "self_attn_layer_norm",
    "cross_norm": "encoder_attn_layer_norm",
    "ffn_norm": "final_layer_norm",
}


def architecture(config: ModelConfig) -> str:
    """Return the transformers class that computes the same as this model, or NATIVE."""
    if isinstance(config, Seq2SeqConfig):
        return "PegasusForConditionalGeneration"
    if not isinstance(config, GPTConfig) or (config.norm, config.activation) != ("rms", "swiglu"):
        return NATIVE
    if config.qk_norm:
        return "Qwen3MoeForCausalLM" if config.moe else "Qwen3ForCausalLM"
    if not config.moe:
        return "LlamaForCausalLM"
    return "MixtralForCausalLM" if config.moe.every == 1 else NATIVE  # Mixtral has no dense layers


def _hf_names(name: str, config: ModelConfig) -> list[str]:
    """Return the names of the stored weights that, stacked by rows, make one of lmkiln's parameters."""
    hf_class = architecture(config)
    if hf_class == NATIVE or name.endswith(".noise"):
        return [name]
    if not isinstance(config, GPTConfig):
        return _pegasus_names(name)
    if not name.startswith("blocks."):
        return [f"{module}.weight" for module in _DENSE_NAMES[name]]
    _, layer, name = name.split(".", 2)
    if config.moe and config.is_sparse(int(layer)) and name.startswith("ffn."):
        moe, linears = _SPARSE_NAMES[hf_class]
        if name == "ffn.router":
            modules = [f"{moe}.gate"]
        else:
            modules = [f"{moe}.experts.{e}.{linear}" for e in range(config.moe.experts) for linear in linears[name]]
    else:
        modules = _DENSE_NAMES[name]
    return [f"model.layers.{layer}.{module}.weight" for module in modules]


def hf_config(config: ModelConfig) -> JsonDict:
    """Return the content of `config.json`."""
    hf_class = architecture(config)
    if hf_class == NATIVE:
        return {"model_type": NATIVE, "model": config.model_dump()}
    if isinstance(config, Seq2SeqConfig):
        return _pegasus_config(config)
    assert isinstance(config, GPTConfig)
    fields: JsonDict = {
        "architectures": [hf_class],
        "model_type": _MODEL_TYPES[hf_class.removesuffix("ForCausalLM")],
        "dtype": "float32",
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.expert_width if hf_class == "MixtralForCausalLM" else config.hidden_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.n_kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": config.context,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_base,  # transformers 4 reads this key, and 5 the next
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_base},
        "tie_word_embeddings": config.tie_embeddings,
        "attention_bias": False,
    }
    if config.moe:
        fields["num_experts" if config.qk_norm else "num_local_experts"] = config.moe.experts
        fields["num_experts_per_tok"] = config.moe.top_k
    if hf_class == "Qwen3MoeForCausalLM":
        dense = [layer for layer in range(config.layers) if not config.is_sparse(layer)]
        fields |= {"moe_intermediate_size": config.expert_width, "mlp_only_layers": dense, "norm_topk_prob": True}
    return fields


def _pegasus_names(name: str) -> list[str]:
    """Return the names of the Pegasus weights that, stacked by rows, make one of lmkiln's parameters."""
    if name == "embedding":
        return ["model.shared.weight"]
    stack = name.partition("_")[0]  # encoder or decoder
    top, *rest = name.replace(".gain", ".weight").split(".")
    if top.endswith("_norm"):
        return [f"model.{stack}.layer_norm.{rest[0]}"]
    layer, module, parameter = rest
    prefix = f"model.{stack}.layers.{layer}"
    if module in _PEGASUS_NORMS:
        return [f"{prefix}.{_PEGASUS_NORMS[module]}.{parameter}"]
    return [f"{prefix}.{linear}.weight" for linear in _PEGASUS_LINEARS[f"{module}.{parameter}"]]


def _pegasus_constants(config: Seq2SeqConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return what Pegasus stores and lmkiln does not learn: the position tables, and a zero for each bias."""
    linears = {name: weight for name, weight in weights.items() if ".layers." in name and weight.dim() == 2}
    biases = {name.replace(".weight", ".bias"): torch.zeros(len(weight)) for name, weight in linears.items()}
    table = sinusoidal_positions(0, config.context + 1, config.width, torch.device("cpu"))
    tables = {f"model.{stack}.embed_positions.weight": table.clone() for stack in ("encoder", "decoder")}
    return biases | tables | {"final_logits_bias": torch.zeros(1, config.vocab_size or 0)}


def _pegasus_config(config: Seq2SeqConfig) -> JsonDict:
    return {
        "architectures": [architecture(config)],
        "model_type": "pegasus",
        "dtype": "float32",
        "vocab_size": config.vocab_size,
        "d_model": config.width,
        "encoder_layers": config.layers,
        "decoder_layers": config.decoder_layers,
        "encoder_attention_heads": config.heads,
        "decoder_attention_heads": config.heads,
        "encoder_ffn_dim": config.ffn_width,
        "decoder_ffn_dim": config.ffn_width,
        "activation_function": "relu",
        "dropout": config.dropout,
        "max_position_embeddings": config.context + 1,
        "scale_embedding": True,
        "tie_word_embeddings": True,
    }


def save(folder: Path, model: TrainableModel, token_ids: Mapping[str, int | None], dtype: torch.dtype) -> None:
    """Write the weights, and `config.json` with the special `token_ids` in it.

    Fused projections and stacked experts are split into their parts: (E, 2F, D) becomes 2E matrices (F, D).
    """
    config = model.config
    tensors: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        names = _hf_names(name, config)
        weight = parameter.detach().to("cpu", dtype)
        if isinstance(config, GPTConfig) and name.endswith("qkv") and len(names) > 1:
            kv_width = config.n_kv_heads * config.head_dim
            parts = weight.split([config.width, kv_width, kv_width])
        elif len(names) > 1:
            parts = weight.flatten(0, -2).chunk(len(names))
        else:
            parts = (weight,)
        tensors |= dict(zip(names, parts, strict=True))
    if isinstance(config, Seq2SeqConfig):
        tensors |= _pegasus_constants(config, tensors)
    if noise := {name: tensors.pop(name) for name in list(tensors) if name.endswith(".noise")}:
        save_file(noise, folder / _TRAINING_ONLY_FILE)
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    dtype_name = str(dtype).removeprefix("torch.")
    files.write_json(folder / "config.json", {**hf_config(config), **token_ids, "dtype": dtype_name})


def load_weights(folder: Path, model: ParallelModel) -> None:
    """Fill this rank's shards of the model from a folder that `save` wrote."""
    for name, parameter in model.parameters.items():
        # Format 1 has `training.safetensors`.
        path = next(folder.glob("training.*tensors")) if name.endswith(".noise") else folder / WEIGHTS_FILE
        with safe_open(path, framework="pt") as file:
            parts = [file.get_tensor(stored) for stored in _hf_names(name, model.model.config)]
        model.shard(name).copy_from_full(torch.cat(parts).view(parameter.shape))
