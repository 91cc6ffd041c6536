"""Export to GGUF, the one file that llama.cpp loads. It is converted from a checked export for transformers."""

import json
import logging
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...errors import InputError
from ...modeling.hf import base_model, convert
from ...modeling.inference import TrainedModel
from ...modeling.models.pretrained import HFCausalLM
from ...recipes.fields import JsonDict
from ...storage import files
from ..data.tokenizer import SPLIT_PATTERN
from . import huggingface, model_card

log = logging.getLogger(__name__)

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
_TYPES = {
    "fp32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "fp16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_EXPERT = re.compile(r"(.*)\.(?:block_sparse_moe|mlp)\.experts\.(\d+)\.(\w+)\.weight")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_QWEN2 = SPLIT_PATTERN.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    (SPLIT_PATTERN, "bytes"): "qwen35",
    (_QWEN2, "bytes"): "qwen2",
    (_QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "bytes"): "llama-bpe",
    ("digits", "words and bytes"): "smollm",
    ("words and bytes",): "gpt-2",
}
"""llama.cpp's name for each pre-tokenizer, by its steps. It reads no pattern from a file, so no other can be used."""


def export(model: TrainedModel, folder: Path, dtype: str) -> list[Path]:
    """Write `NAME.TYPE.gguf` and a model card into the folder, and return their paths. Other files there stay."""
    config = _checked_config(model)
    pre_tokenizer = _checked_pre_tokenizer(model)
    if folder.is_file():
        raise InputError(f"{folder} is a file; give a folder, and the GGUF file goes into it")
    path = folder / f"{files.slug(model.metadata.run.name)}.{_TYPES[dtype][0].name}.gguf"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".gguf-") as scratch:
        source = Path(scratch, "export")
        huggingface.export(model, source, merge=model.metadata.has_adapters, dtype="fp32")
        writer = gguf.GGUFWriter(Path(scratch, path.name), gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config.model_type]])
        writer.add_name(model.metadata.run.name)
        _add_sizes(writer, config, model.config.context)
        _add_vocabulary(writer, model, pre_tokenizer, config.vocab_size)
        _add_tensors(writer, _tensors(source, config), dtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        Path(scratch, path.name).replace(path)
        card = (source / model_card.NAME).read_text(encoding="utf-8")
    card_file = folder / model_card.NAME
    if card_file.exists() and model_card.GGUF_TAGS.encode() not in card_file.read_bytes():
        log.warning("%s is not the card of a GGUF file, so it stays, and this one gets none", card_file)
        return [path]
    files.write_text(card_file, model_card.for_gguf(card, path.name, is_chat=not model.objective.continues_prompt))
    return [path, card_file]


def _checked_config(model: TrainedModel) -> Any:
    """Return transformers' configuration of the model. Refuse one that llama.cpp would not compute alike."""
    module = model.parallel.model
    refusal = f"{model.metadata.run.name} cannot be written as GGUF"
    fields = module.base.config.to_dict() if isinstance(module, HFCausalLM) else convert.hf_config(model.config)
    if fields["model_type"] not in _ARCHITECTURES:
        what = fields["model_type"] if isinstance(module, HFCausalLM) else model.config.kind
        raise InputError(
            f"{refusal}: it is a {what} that has no counterpart among the Llama and Qwen models. Of lmkiln's own, it "
            "takes a `gpt` with `norm: rms`, `activation: swiglu`, and experts in every layer or in none"
        )
    config = transformers.AutoConfig.for_model(**fields)
    if reason := _why_not(model, config):
        raise InputError(f"{refusal}: {reason}")
    return config


def _why_not(model: TrainedModel, config: Any) -> str | None:
    """Return why a model of a known architecture cannot be written as GGUF, or None if it can."""
    rope_type = config.rope_parameters["rope_type"]
    if getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) > 1:
        return "llama.cpp wants experts in every layer or in none, as with `moe.every: 1`"
    if not getattr(config, "norm_topk_prob", True):
        return "llama.cpp would normalise its experts' weights"
    if rope_type != "default" and (config.model_type, rope_type) != ("llama", "llama3"):
        return f"its rotary positions are scaled as `{rope_type}`"
    if (window := getattr(config, "sliding_window", None)) and window < model.config.context:
        return "it has a sliding window"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if not model.metadata.run.uid:
        return "lmkiln did not train it, so llama.cpp's own converter is the tool for it"
    return None


def _describe_step(step: JsonDict) -> str:
    """Describe one step of a pre-tokenizer in `tokenizer.json`."""
    match step:
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words and bytes" if step["use_regex"] else "bytes"
    return "other"


def _checked_pre_tokenizer(model: TrainedModel) -> str:
    """Return llama.cpp's name for the model's pre-tokenizer. Refuse any tokenizer but a known byte-level BPE."""
    stored = json.loads(model.tokenizer.backend.to_str())
    pre_tokenizer = stored["pre_tokenizer"] or {}
    steps = tuple(map(_describe_step, pre_tokenizer.get("pretokenizers", [pre_tokenizer])))
    # llama.cpp normalises nothing, which for Qwen's NFC matters only on text that is not composed.
    is_plain = stored["model"]["type"] == "BPE" and stored["normalizer"] in (None, {"type": "NFC"})
    if not is_plain or steps not in _PRE_TOKENIZERS:
        raise InputError(
            f"{model.metadata.run.name} cannot be written as GGUF: its tokenizer is not a byte-level BPE that cuts "
            "text as those of lmkiln, Llama 3, Qwen, SmolLM or GPT-2 do, so llama.cpp would give other tokens"
        )
    return _PRE_TOKENIZERS[steps]


def _add_vocabulary(writer: gguf.GGUFWriter, model: TrainedModel, pre_tokenizer: str, rows: int) -> None:
    """Add the tokenizer and its chat template. An embedding's `rows` beyond the tokenizer's get placeholders."""
    tokenizer = model.tokenizer
    stored = json.loads(tokenizer.backend.to_str())
    tokens = [f"[PAD{token_id}]" for token_id in range(rows)]
    types = [gguf.TokenType.UNUSED] * rows
    for token, token_id in stored["model"]["vocab"].items():
        tokens[token_id] = token
        types[token_id] = gguf.TokenType.NORMAL
    for added in stored["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in stored["model"]["merges"]])

    objective = model.objective
    writer.add_add_bos_token(bool(objective.export_settings().prefix_ids))
    writer.add_bos_token_id(tokenizer.eos if tokenizer.bos is None else tokenizer.bos)
    writer.add_eos_token_id(tokenizer.eos)
    writer.add_pad_token_id(tokenizer.pad)
    other_stops = (token_id for token_id in objective.stop_ids if token_id != tokenizer.eos)
    for add, token_id in zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False):
        add(token_id)
    if tokenizer.chat_template and not objective.continues_prompt:
        writer.add_chat_template(tokenizer.chat_template)


def _head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _add_sizes(writer: gguf.GGUFWriter, config: Any, context: int) -> None:
    writer.add_context_length(max(context, config.max_position_embeddings))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    writer.add_rope_dimension_count(_head_dim(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if top_k := getattr(config, "num_experts_per_tok", None):
        writer.add_expert_count(getattr(config, "num_local_experts", None) or config.num_experts)
        writer.add_expert_used_count(top_k)
        writer.add_expert_feed_forward_length(getattr(config, "moe_intermediate_size", config.intermediate_size))


def _interleaved(weight: Tensor, head_dim: int) -> Tensor:
    """Reorder each head's rows of (H · head_dim, ...): llama.cpp's Llama rotates neighbours, and not the two halves."""
    return torch.unflatten(weight, 0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _tensors(folder: Path, config: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield an export's weights under llama.cpp's names. Each layer's experts are stacked, (E, rows, columns)."""
    architecture = _ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    experts: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)

    def renamed(name: str) -> str:
        if new_name := names.get_name(name, try_suffixes=(".weight", ".bias")):
            return new_name
        raise InputError(f"GGUF has no place for the model's {name}")

    for path in sorted(folder.glob(base_model.WEIGHTS)):
        with safe_open(path, framework="pt") as file:
            for name in list(file.keys()):
                weight = file.get_tensor(name)
                if match := _EXPERT.fullmatch(name):
                    stack = f"{match[1]}.mlp.experts.{_MIXTRAL_NAMES.get(match[3], match[3])}.weight"
                    experts[stack][int(match[2])] = weight
                elif architecture == gguf.MODEL_ARCH.LLAMA and name.split(".")[-2] in ("q_proj", "k_proj"):
                    yield renamed(name), _interleaved(weight, _head_dim(config))
                else:
                    yield renamed(name), weight
    for name, by_number in experts.items():
        yield renamed(name), torch.stack([by_number[number] for number in sorted(by_number)])
    if config.rope_parameters["rope_type"] != "default":  # llama.cpp divides each frequency by its factor
        scaled, _ = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        yield "rope_freqs.weight", plain / scaled


def _add_tensors(writer: gguf.GGUFWriter, tensors: Iterator[tuple[str, Tensor]], dtype: str) -> None:
    """Add the weights. Vectors and routers stay in F32, as llama.cpp expects. Q8_0 needs rows of whole blocks."""
    wanted, file_type = _TYPES[dtype]
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    unquantised = 0
    for name, weight in tensors:
        own_type = wanted
        if weight.dim() == 1 or "ffn_gate_inp" in name:
            own_type = gguf.GGMLQuantizationType.F32
        elif weight.shape[-1] % block_size:
            own_type = gguf.GGMLQuantizationType.F16
            unquantised += 1
        if own_type == gguf.GGMLQuantizationType.F16:
            huggingface.require_fits_fp16(weight)
        writer.add_tensor(name, gguf.quantize(weight.contiguous().numpy(), own_type), raw_dtype=own_type)
    if unquantised:
        log.warning("%d matrices are in F16, since their rows are no multiple of %d", unquantised, block_size)
