"""A tokenizer and its chat template, as GGUF holds them.

llama.cpp reads no pattern from the file. It has a list of pre-tokenizers by name, so only those can be exported.
"""

import json

import gguf

from ...errors import InputError
from ...modeling.inference import TrainedModel
from ...recipes.fields import JsonDict
from ..data.tokenizer import SPLIT_PATTERN

_QWEN2 = SPLIT_PATTERN.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    (SPLIT_PATTERN, "bytes"): "qwen35",
    (_QWEN2, "bytes"): "qwen2",
    (_QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "bytes"): "llama-bpe",
    ("digits", "words and bytes"): "smollm",
    ("words and bytes",): "gpt-2",
}
"""llama.cpp's name for each series of steps."""


def _step(step: JsonDict) -> str:
    """Describe one step of a pre-tokenizer in `tokenizer.json`."""
    match step:
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words and bytes" if step["use_regex"] else "bytes"
    return "other"


class Vocabulary:
    """A model's byte-level BPE. Any other tokenizer is refused."""

    def __init__(self, model: TrainedModel) -> None:
        self._model = model
        self._stored = json.loads(model.tokenizer.backend.to_str())
        pre_tokenizer = self._stored["pre_tokenizer"] or {}
        steps = tuple(map(_step, pre_tokenizer.get("pretokenizers", [pre_tokenizer])))
        # llama.cpp normalises nothing, which for Qwen's NFC matters only on text that is not composed.
        is_plain = self._stored["model"]["type"] == "BPE" and self._stored["normalizer"] in (None, {"type": "NFC"})
        if not is_plain or steps not in _PRE_TOKENIZERS:
            raise InputError(
                f"{model.metadata.run.name} cannot be written as GGUF: its tokenizer is not a byte-level BPE that cuts "
                "text as those of lmkiln, Llama 3, Qwen, SmolLM or GPT-2 do, so llama.cpp would give other tokens"
            )
        self._pre_tokenizer = _PRE_TOKENIZERS[steps]

    def add_to(self, writer: gguf.GGUFWriter, rows: int) -> None:
        """Write it for an embedding of so many rows. Those beyond the tokenizer's get placeholders."""
        tokenizer = self._model.tokenizer
        tokens = [f"[PAD{token_id}]" for token_id in range(rows)]
        types = [gguf.TokenType.UNUSED] * rows
        for token, token_id in self._stored["model"]["vocab"].items():
            tokens[token_id] = token
            types[token_id] = gguf.TokenType.NORMAL
        for added in self._stored["added_tokens"]:
            tokens[added["id"]] = added["content"]
            types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self._pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        writer.add_token_merges([" ".join(pair) for pair in self._stored["model"]["merges"]])

        objective = self._model.objective
        writer.add_add_bos_token(bool(objective.export_settings().prefix_ids))
        writer.add_bos_token_id(tokenizer.eos if tokenizer.bos is None else tokenizer.bos)
        writer.add_eos_token_id(tokenizer.eos)
        writer.add_pad_token_id(tokenizer.pad)
        other_stops = (token_id for token_id in objective.stop_ids if token_id != tokenizer.eos)
        for add, token_id in zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False):
            add(token_id)
        if tokenizer.chat_template and not objective.continues_prompt:
            writer.add_chat_template(tokenizer.chat_template)
