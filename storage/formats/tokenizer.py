"""A tokenizer folder: `tokenizer.json`, and a `tokenizer_config.json` that names the special tokens."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers

from ...errors import InputError
from ...recipes.fields import JsonDict
from .. import files

MODEL_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
FILES = (MODEL_FILE, CONFIG_FILE)
SPECIAL_TOKENS = {role: f"<{role}>" for role in ("pad", "bos", "eos", "unk")}
"""The special tokens by role, as the tokenizers that lmkiln trains spell them."""


class TextTokenizer:
    """A `tokenizers.Tokenizer` with its special ids. Text that spells a special token is encoded as plain text."""

    def __init__(self, folder: Path) -> None:
        self.backend = Tokenizer.from_file(str(folder / MODEL_FILE))
        # True means that `<eos>` in a text is tokenized as ordinary characters. tokenizer.json does not store it.
        self.backend.encode_special_tokens = True
        config = files.read_json(folder / CONFIG_FILE)
        self.chat_template: str | None = config.get("chat_template")
        self.special_tokens: dict[str, str] = {
            role: config[f"{role}_token"] for role in SPECIAL_TOKENS if f"{role}_token" in config
        }
        ids: dict[str, Any] = {role: self.backend.token_to_id(token) for role, token in self.special_tokens.items()}
        self.eos: int = ids["eos"]
        self.bos: int | None = ids.get("bos")
        # Where `unk` is another special token too, as GPT-2's end token is, that token stands for no unknown text.
        self.unk: int | None = ids.get("unk") if list(ids.values()).count(ids.get("unk")) == 1 else None
        self.pad: int = ids.get("pad", self.eos)
        self.vocab_size: int = max(self.backend.get_vocab().values()) + 1

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    @cached_property
    def special_spellings(self) -> list[str]:
        return [token.content for token in self.backend.get_added_tokens_decoder().values() if token.special]

    def max_chars(self, tokens: int) -> int:
        """Return how many characters this many tokens can cover at most."""
        return tokens * self._longest_token

    def start_ids(self, bos: bool | Literal["auto"]) -> list[int]:
        """Return what goes before a text under `data.bos`: the start token, or nothing."""
        if bos is True and self.bos is None:
            raise InputError("data.bos: the tokenizer has no start token")
        wanted = adds_token(self.backend, self.special_tokens.get("bos")) if bos == "auto" else bos
        return [self.bos] if wanted and self.bos is not None else []

    def encode(self, text: str) -> list[int]:
        """Return the text's ids, with no start or end token added."""
        ids: list[int] = self.backend.encode(text, add_special_tokens=False).ids
        return ids

    def decode(self, ids: list[int]) -> str:
        """Return the text, with special tokens spelt out."""
        text: str = self.backend.decode(ids, skip_special_tokens=False)
        return text


def adds_token(backend: Tokenizer, token: str | None) -> bool:
    """Whether the tokenizer's post-processor puts this token before a text."""
    return token is not None and backend.encode("a").tokens[:1] == [token]


def _round_trips(backend: Tokenizer, text: str) -> bool:
    return bool(backend.decode(backend.encode(text, add_special_tokens=False).ids, False) == text)


def add_words(backend: Tokenizer, words: list[str]) -> None:
    """Give each of these texts an ordinary token. One that has a token keeps it."""
    # Llama 2's normalizer puts a space before every stretch of text, and so after each token that is cut out before
    # it runs. There a word is looked for afterwards, with the space that the normalizer gives it.
    adds_spaces = backend.normalizer is not None and backend.normalizer.normalize_str("a") == "▁a"
    for word in words:
        content = word.removeprefix(" ") if adds_spaces else word
        known_id = backend.token_to_id(content)
        if len(backend.encode(content, add_special_tokens=False)) == 1 and (adds_spaces or known_id is None):
            continue
        if known_id is not None and (adds_spaces or backend.decode([known_id], False) != word):
            raise InputError(f"tokenizer.add_tokens: the vocabulary already spells another token as {content!r}")
        probe = f"a {word.strip()}s ({word}) a"
        did_round_trip = _round_trips(backend, probe)
        backend.add_tokens([AddedToken(content, normalized=adds_spaces)])
        if backend.decoder and backend.decoder.decode([word]).strip() != word.strip():
            # A byte-level decoder takes a letter such as `ä` for one byte, so the word is first spelt in its bytes.
            ((in_bytes, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(word)
            whole_token = Regex(rf"\A{re.escape(word)}\z")
            backend.decoder = decoders.Sequence([decoders.Replace(whole_token, in_bytes), backend.decoder])
        if did_round_trip and not _round_trips(backend, probe):
            raise InputError(f"tokenizer.add_tokens: this tokenizer would change the spaces around {word!r}")


def save(
    folder: Path,
    backend: Tokenizer,
    special_tokens: dict[str, str],
    chat_template: str | None = None,
    settings: JsonDict | None = None,
) -> None:
    """Write a tokenizer folder that both TextTokenizer and transformers load. `settings` are for transformers."""
    backend.save(str(folder / MODEL_FILE))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        # With a chat template, transformers must recognise the special tokens in the rendered text.
        "split_special_tokens": chat_template is None,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **(settings or {}),
    }
    if chat_template:
        config["chat_template"] = chat_template
    files.write_json(folder / CONFIG_FILE, config | {f"{role}_token": token for role, token in special_tokens.items()})
