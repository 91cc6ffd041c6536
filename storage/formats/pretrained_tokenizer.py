"""Reading a tokenizer that was made elsewhere: its special tokens and chat template may stand in several files."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ...errors import InputError
from ...recipes.data import TokenizerConfig
from ...recipes.fields import JsonDict
from .. import files
from .tokenizer import CONFIG_FILE, MODEL_FILE, SPECIAL_TOKENS, add_words

_SPECIAL_TOKEN_FILES = (CONFIG_FILE, "special_tokens_map.json", "config.json")  # an earlier one wins
_TEMPLATE_FILE = "chat_template.jinja"
_TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_USUAL_END_TOKENS = ("<eos>", "</s>", "<|endoftext|>", "<|end_of_text|>", "[SEP]")
FILES = [MODEL_FILE, *_SPECIAL_TOKEN_FILES, _TEMPLATE_FILE, _TOOL_TEMPLATE_FILE]


def files_in(folder: Path) -> dict[str, Path]:
    """Return the tokenizer's files that the folder has, by name."""
    return {name: folder / name for name in FILES if (folder / name).is_file()}


def read_chat_template(paths: dict[str, Path]) -> str | None:
    """Return the tokenizer's own template. Of several, the default one and that for tools are joined into one."""
    config = files.read_json(paths[CONFIG_FILE], {}) if CONFIG_FILE in paths else {}
    listed: Any = config.get("chat_template")
    named = {entry["name"]: entry["template"] for entry in listed} if isinstance(listed, list) else {"default": listed}
    for name, file in {"default": _TEMPLATE_FILE, "tool_use": _TOOL_TEMPLATE_FILE}.items():
        if file in paths:
            named[name] = paths[file].read_text(encoding="utf-8")
    if named.get("default") and "tool_use" in named:
        with_tools, without = (named[name].removesuffix("\n") for name in ("tool_use", "default"))  # as Jinja does
        parts = ("{% if tools is not none %}", with_tools, "{% else %}", without, "{% endif %}")
        return "{{ '' }}".join(parts)  # the empty expressions keep Jinja from trimming their white space
    return named.get("default") or None


def _declared_special_tokens(backend: Tokenizer, paths: dict[str, Path]) -> dict[str, str]:
    """Return, by role, the special tokens that the tokenizer's files name, or that have lmkiln's usual spelling."""
    declared: JsonDict = {}
    for name in reversed(_SPECIAL_TOKEN_FILES):
        if name in paths:
            declared |= files.read_json(paths[name], {})
    special_tokens = {}
    for role, usual in SPECIAL_TOKENS.items():
        token = declared.get(f"{role}_token")
        token = token["content"] if isinstance(token, dict) else token
        token_id = declared.get(f"{role}_token_id")
        if not token and isinstance(token_id, int) and token_id >= 0:
            token = backend.id_to_token(token_id)
        if backend.token_to_id(token or usual) is not None:
            special_tokens[role] = token or usual
    return special_tokens


def load(config: TokenizerConfig, paths: dict[str, Path]) -> tuple[Tokenizer, dict[str, str]]:
    """Return the tokenizer, without padding or truncation, and its special tokens by role. It needs an end token."""
    try:
        backend = Tokenizer.from_file(str(paths[MODEL_FILE]))
    except Exception as error:  # tokenizers raises nothing more particular
        raise InputError(f"tokenizer.path: {config.path} is not a tokenizer: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    special_tokens = _declared_special_tokens(backend, paths)
    ends = [config.eos] if config.eos else [special_tokens.get("eos"), *_USUAL_END_TOKENS]
    end = next((token for token in ends if token and backend.token_to_id(token) is not None), None)
    if end is None:
        raise InputError(
            f"tokenizer.eos: name the token of {config.path} that ends a document; it must be in its vocabulary"
        )
    special_tokens["eos"] = end
    # A token that is special already keeps its settings, such as the white space that it takes in.
    known = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    backend.add_special_tokens([token for token in (*special_tokens.values(), *config.markers) if token not in known])
    add_words(backend, config.words)
    return backend, special_tokens
