"""Tiny bases that are built as the published families are: their layers, tokenizers, templates and stop tokens."""

import json
from typing import NamedTuple

import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from lmkiln.tasks.data.tokenizer import SPLIT_PATTERN
from support import chat_templates, prose

PHI3 = r"""
{%- for turn in messages %}{{ '<|' ~ turn.role ~ '|>\n' ~ turn.content ~ '<|end|>\n' }}{% endfor %}
{{- '<|assistant|>\n' if add_generation_prompt else eos_token }}"""
_QWEN2_PATTERN = SPLIT_PATTERN.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
_LLAMA3_PATTERN = _QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEXT = [*prose(60), "What about system user assistant model Be brief."]
POSITIONS = 1024


def _byte_level(pattern):
    backend = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        _TEXT, trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet, show_progress=False)
    )
    return backend


def _sentencepiece(scheme):
    """As transformers converts one: any two pieces merge if they make a third, and a missing letter becomes bytes."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_TEXT, trainers.BpeTrainer(vocab_size=200, show_progress=False))
    pieces = sorted(learner.get_vocab(), key=learner.token_to_id)
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    splits = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [pair for pair in splits if set(pair) <= set(pieces)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if scheme == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif scheme == "always":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (scheme != "never"))
    backend.add_special_tokens(["<unk>"])
    return backend


class Family(NamedTuple):
    model_type: str
    settings: dict
    tokenizer: str
    """A byte-level BPE's pattern, or where SentencePiece puts a space before a text."""
    template: str | None
    bos: str | None
    eos: str
    markers: tuple = ()
    stops: tuple = ()
    """Those that `generation_config.json` lists."""
    sampling: dict = {}  # noqa: RUF012

    @property
    def is_sentencepiece(self):
        return self.tokenizer in ("always", "first", "never")


_CHATML = {"bos": None, "eos": "<|im_end|>", "markers": ("<|im_start|>", "<|endoftext|>")}
_CHATML |= {"stops": ("<|im_end|>", "<|endoftext|>")}
_ADVISED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 12, "tie_word_embeddings": True}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}


def long_rope(short_context):
    factors = {"short_factor": [1 + pair / 8 for pair in range(8)], "long_factor": [2.0 + pair for pair in range(8)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": POSITIONS / short_context, **factors}
    return {"original_max_position_embeddings": short_context, "rope_parameters": rope}


BASES = {
    "Llama 2": Family("llama", {}, "always", None, "<s>", "</s>"),
    "Llama 3": Family(
        "llama",
        {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True},
        _LLAMA3_PATTERN,
        chat_templates.LLAMA3,
        "<|begin_of_text|>",
        "<|end_of_text|>",
        markers=("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"),
        stops=("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"),
        sampling={"do_sample": True, "temperature": 0.6, "top_p": 0.9},
    ),
    "Mistral": Family(
        "mistral", {"sliding_window": 512}, "first", chat_templates.MISTRAL, "<s>", "</s>", ("[INST]", "[/INST]")
    ),
    "Qwen 2": Family(
        "qwen2", {}, _QWEN2_PATTERN, chat_templates.QWEN25, **_CHATML, sampling=_ADVISED | {"repetition_penalty": 1.05}
    ),
    "Qwen 3": Family(
        "qwen3", {"head_dim": 32, "tie_word_embeddings": True}, _QWEN2_PATTERN, chat_templates.QWEN3, **_CHATML
    ),
    "Qwen 3.5": Family("qwen3_5_text", _DELTA_NET, SPLIT_PATTERN, chat_templates.QWEN3, **_CHATML, sampling=_ADVISED),
    "Gemma 3": Family(
        "gemma3_text", _GEMMA, "never", chat_templates.GEMMA, "<bos>", "<eos>", ("<start_of_turn>", "<end_of_turn>")
    ),
    "Phi-3": Family(
        "phi3",
        long_rope(256),
        "always",
        PHI3,
        "<s>",
        "<|endoftext|>",
        markers=("</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
        stops=("<|endoftext|>", "<|assistant|>", "<|end|>"),
    ),
    "Qwen 3 MoE": Family(
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
        _QWEN2_PATTERN,
        chat_templates.QWEN3,
        **_CHATML,
    ),
}


def write_family(folder, name, **settings):
    """Save a family's base in bf16, with random weights. Its embedding is padded, as the published ones often are."""
    family = BASES[name]
    backend = _sentencepiece(family.tokenizer) if family.is_sentencepiece else _byte_level(family.tokenizer)
    backend.add_special_tokens([token for token in (family.bos, family.eos) if token])
    backend.add_special_tokens([AddedToken(token, rstrip=name == "Phi-3", special=True) for token in family.markers])
    if family.bos and name != "Phi-3":
        start = [(family.bos, backend.token_to_id(family.bos))]
        backend.post_processor = processors.TemplateProcessing(single=f"{family.bos} $A", special_tokens=start)
    roles = {"bos_token": family.bos, "eos_token": family.eos, "chat_template": family.template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, padding_side="left", **roles).save_pretrained(folder)

    ids = {"bos_token_id": backend.token_to_id(family.bos or family.eos), "pad_token_id": None}
    ids["eos_token_id"] = backend.token_to_id(family.eos)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": POSITIONS}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    sizes["vocab_size"] = backend.get_vocab_size() + (0 if family.is_sentencepiece else 7)
    config = transformers.AutoConfig.for_model(family.model_type, **sizes | ids | family.settings | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # gains and biases, whose starting values would hide their order
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder)
    stops = {"eos_token_id": list(map(backend.token_to_id, family.stops))} if family.stops else {}
    (folder / "generation_config.json").write_text(json.dumps(ids | stops | family.sampling))
    return folder
