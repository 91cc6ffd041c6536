"""A model's tokenizer and its interface, as GGUF holds them."""

import json
import logging
import re

import gguf

from ....errors import InputError
from ....modeling.chat.conversation import Conversation, Turn
from ....modeling.inference import TrainedModel
from ....modeling.objectives.causal import CausalObjective
from ....recipes.fields import JsonDict
from ...data.tokenizer import SPLIT_PATTERN

log = logging.getLogger(__name__)

_SPACE = "▁"  # as SentencePiece spells it
# Without tools, transformers gives a template `none`, and llama.cpp nothing. The empty text keeps a first line end.
_TOOLS_AS_IN_TRANSFORMERS = "{% if tools is not defined %}{% set tools = none %}{% endif %}{{ '' }}"
_QWEN2 = SPLIT_PATTERN.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    (SPLIT_PATTERN, "bytes"): "qwen35",
    (_QWEN2, "bytes"): "qwen2",
    (_QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "bytes"): "llama-bpe",
    ("digits", "words and bytes"): "smollm",
    ("words and bytes",): "gpt-2",
}
"""llama.cpp's name for each pre-tokenizer, by its steps. It reads no pattern from a file, so no other can be used."""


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


def _pre_tokenizer_name(stored: JsonDict) -> str | None:
    """Return llama.cpp's name for the pre-tokenizer of a byte-level BPE; None if it is no such tokenizer."""
    pre_tokenizer = stored["pre_tokenizer"] or {}
    steps = tuple(map(_describe_step, pre_tokenizer.get("pretokenizers", [pre_tokenizer])))
    # llama.cpp normalises nothing, which for Qwen's NFC matters only on text that is not composed.
    return _PRE_TOKENIZERS.get(steps) if stored["normalizer"] in (None, {"type": "NFC"}) else None


def _prepend_scheme(stored: JsonDict) -> str | None:
    """Return where a SentencePiece BPE puts a space before text: `always`, `first` or `never`. None for any other."""
    normalizer = stored["normalizer"] or {"normalizers": []}
    steps = normalizer.get("normalizers", [normalizer])
    marks_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    match stored["pre_tokenizer"]:
        case {"type": "Metaspace", "split": False, "prepend_scheme": str(scheme)} if not steps:
            return scheme
        case None | {"type": "Split", "pattern": {"String": " "}}:  # the normalizer has left no space to split at
            if steps == [{"type": "Prepend", "prepend": _SPACE}, marks_spaces]:
                return "always"
            return "never" if steps == [marks_spaces] else None
    return None


class Vocabulary:
    """A tokenizer that llama.cpp reproduces: a known byte-level BPE, or SentencePiece's BPE with byte fallback."""

    def __init__(self, model: TrainedModel, architecture: str) -> None:
        """Raise an InputError if llama.cpp would give other tokens."""
        self._model = model
        self._stored = stored = json.loads(model.tokenizer.backend.to_str())
        is_bpe = stored["model"]["type"] == "BPE"
        self._pre_tokenizer = _pre_tokenizer_name(stored) if is_bpe else None
        self._prepend_scheme = _prepend_scheme(stored) if is_bpe and stored["model"]["byte_fallback"] else None
        if not (self._pre_tokenizer or self._prepend_scheme):
            raise InputError(
                "its tokenizer is not a byte-level BPE that cuts text as those of lmkiln, Llama 3, Qwen, SmolLM or "
                "GPT-2 do, and not SentencePiece's BPE, so llama.cpp would give other tokens"
            )
        # llama.cpp puts a space after every added token or after none. A conversation begins with such a token.
        schemes = ("always", "first") if model.objective.continues_prompt else ("always",)
        self._adds_spaces = self._prepend_scheme in schemes
        for added in stored["added_tokens"] if self._adds_spaces else ():
            if not added["special"] and (added["normalized"] or self._prepend_scheme == "first"):
                raise InputError(f"llama.cpp would put a space after its added token {added['content']!r}")
        self._strips_as_phi3 = architecture == "phi3" and any(token["rstrip"] for token in stored["added_tokens"])

    def model_name(self, name: str) -> str:
        """Return `general.name`. By that alone llama.cpp tells whether special tokens take in the space after them."""
        return f"{name} (phi3)" if self._strips_as_phi3 else re.sub(r"(?i)(phi)-?(3)", r"\1 \2", name)

    def add_to(self, writer: gguf.GGUFWriter, rows: int) -> None:
        """Add the tokens and the interface. An embedding's `rows` beyond the tokenizer's get placeholders."""
        tokens, types = self._tokens(rows)
        merges = self._stored["model"]["merges"]
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        if self._pre_tokenizer:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._pre_tokenizer)
            writer.add_token_merges([" ".join(pair) for pair in merges])
        else:
            writer.add_tokenizer_model("llama")
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(self._adds_spaces)
        self._add_interface(writer)

    def _tokens(self, rows: int) -> tuple[list[str], list[gguf.TokenType]]:
        tokens = [f"[PAD{token_id}]" for token_id in range(rows)]
        types = [gguf.TokenType.UNUSED] * rows
        for token, token_id in self._stored["model"]["vocab"].items():
            tokens[token_id] = token
            is_byte = self._prepend_scheme and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
            types[token_id] = gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
        for added in self._stored["added_tokens"]:
            tokens[added["id"]] = added["content"]
            if added["special"]:
                types[added["id"]] = gguf.TokenType.CONTROL
            elif not (self._prepend_scheme and _SPACE in added["content"]):  # Gemma's runs of spaces come from merges
                types[added["id"]] = gguf.TokenType.USER_DEFINED
        return tokens, types

    def _add_interface(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self._model.tokenizer
        interface = self._model.interface
        objective = self._model.objective
        assert isinstance(objective, CausalObjective)
        start_ids = interface.prefix_ids
        if not objective.continues_prompt:  # the template decides, and llama.cpp must not add what that leaves out
            start_ids = objective.encode_prompt(Conversation([Turn("user", "a")]))[:1]
        writer.add_add_bos_token(tokenizer.bos != tokenizer.eos and start_ids == [tokenizer.bos])
        writer.add_bos_token_id(tokenizer.eos if tokenizer.bos is None else tokenizer.bos)
        writer.add_pad_token_id(tokenizer.pad)
        add_stops = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token_id in zip(add_stops, interface.stop_ids, strict=False):
            add(token_id)
        if others := interface.stop_ids[len(add_stops) :]:
            log.warning(
                "GGUF has room for three stop tokens, so llama.cpp may not stop at %s", tokenizer.decode(others)
            )
        if interface.chat_template:
            writer.add_chat_template(_TOOLS_AS_IN_TRANSFORMERS + interface.chat_template)
        advised = interface.generation | interface.sampling
        add_settings = {
            "temperature": writer.add_sampling_temp,
            "top_k": writer.add_sampling_top_k,
            "top_p": writer.add_sampling_top_p,
            "min_p": writer.add_sampling_min_p,
            "repetition_penalty": writer.add_sampling_penalty_repeat,
        }
        for key, add_setting in add_settings.items():
            if key in advised:
                add_setting(advised[key])
        if "repetition_penalty" in advised:  # transformers looks at the whole text
            writer.add_sampling_penalty_last_n(-1)
