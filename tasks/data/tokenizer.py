"""The tokenizer stage: train one on a sample of the training text, or take an existing one."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from ...errors import InputError
from ...modeling.chat import template as chat_template
from ...recipes.data import ROLE_TOKENS, TokenizerConfig
from ...recipes.fields import JsonDict
from ...recipes.schema import Recipe
from ...storage import files
from ...storage.cache import Job, Output, labelled_inputs
from ...storage.formats import pretrained_tokenizer, tokenizer
from ...storage.formats.tokenizer import MODEL_FILE, SPECIAL_TOKENS
from ...storage.workspace import Workspace
from .dedup.units import TRAIN, DedupedUnit
from .read import hub
from .read.formats.plain_text import chunks
from .task_formats import TASK_FORMATS

VERSION = 2

# Qwen 3.5's pre-tokenizer pattern. GPT-2's would part Arabic and Indic letters from their vowel signs.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MAX_SAMPLED_UNITS = 64
# A long run of letters, of signs or of spaces is one word to the trainer, and costs it a hundred bytes a character.
_LONG_RUN = re.compile(r"[^\W\d_]{257,}|(?:[^\w\s]|_){257,}+|\s{257,}")
_MAX_WORD_CHARS = 256
_MAX_CUT_WORDS = 2048

TokenizerCounts = dict[str, int]
"""The one count, `vocab_size`."""
TokenizerOutput = Output[TokenizerCounts]


def training_job(recipe: Recipe, units: list[DedupedUnit]) -> Job[TokenizerCounts]:
    """Return the job that trains a tokenizer, on a sample from up to 64 units of each source."""
    units_by_source = []
    for source in recipe.data.sources:
        with_training_text = [unit for unit in units if unit.source == source.name and unit.counts["train"]]
        units_by_source.append(sorted(with_training_text, key=lambda unit: unit.cleaned.job.key)[:_MAX_SAMPLED_UNITS])
    inputs = labelled_inputs(
        (unit.cleaned.job.label, files.digest([number, unit.cleaned.job.key, unit.counts["digest"]]))
        for number, source_units in enumerate(units_by_source)
        for unit in source_units
    )
    config = _training_config(recipe)
    settings = _cache_settings(config, "vocab_size", "sample_bytes")
    make = partial(_train_on_units, recipe, units_by_source)
    return Job("tokenizer", VERSION, config.kind, "tokenizer", inputs, settings, make)


def _training_config(recipe: Recipe) -> TokenizerConfig:
    config = recipe.tokenizer_in_use
    if recipe.task_spec.is_chat:
        return _with_chat_template(config, config.chat_template, bos=recipe.data.bos is True)
    return config.replace(chat_template=None) if config.chat_template == chat_template.BUILTIN else config


def _with_chat_template(
    config: TokenizerConfig, template: str | None, *, bos: bool, add_roles: bool = True
) -> TokenizerConfig:
    """Return the config with this chat template, or with lmkiln's own if none is given.

    With `add_roles`, lmkiln's own template brings its role tokens. With `bos`, a template gets a start token.
    """
    roles = []
    if not template or template == chat_template.BUILTIN:
        template = chat_template.BUILTIN_TEMPLATE
        roles = ROLE_TOKENS if add_roles else []
    if bos and "bos_token" not in template:
        template = "{{ bos_token }}" + template
    return config.replace(chat_template=template, add_tokens=roles + config.add_tokens)


def _cache_settings(config: TokenizerConfig, *keys: str) -> JsonDict:
    """Return `kind` and these keys, with `add_tokens` and `chat_template` where they are set."""
    added = config.model_dump(include={"add_tokens", "chat_template"}, exclude_defaults=True)
    words = {"words": config.words} if config.words else {}
    return config.model_dump(include={"kind", *keys}) | added | words


def sample(units: list[DedupedUnit], size: int) -> Iterator[str]:
    """Yield about `size` bytes of training documents, picked by their hashes' low bits, which no split looks at."""
    in_training = (unit.cleaned.counts["bytes"] * unit.counts["train"] / unit.cleaned.counts["kept"] for unit in units)
    share = size / max(1, sum(in_training))
    for unit in units:
        for batch, assignments in unit.batches("text", "hash"):
            picked = (batch["hash"].to_numpy() & np.uint64(2**24 - 1)) < share * 2**24
            yield from batch["text"].filter(picked & (assignments == TRAIN)).to_pylist()


def _train_on_units(recipe: Recipe, units_by_source: list[list[DedupedUnit]], out: Path) -> TokenizerCounts:
    size = recipe.tokenizer.sample_bytes
    return train(recipe, (document for units in units_by_source for document in sample(units, size)), out)


def train(recipe: Recipe, documents: Iterable[str], out: Path) -> TokenizerCounts:
    """Train the recipe's tokenizer on examples in their stored form, and save it in `out`."""
    config = _training_config(recipe)
    texts = (text for document in documents for text in TASK_FORMATS[recipe.task].plain_texts(document))
    special_tokens = list(dict.fromkeys([*SPECIAL_TOKENS.values(), *config.markers]))
    train_backend = _train_bpe if config.kind == "bpe" else _train_characters
    backend = train_backend(texts, config.vocab_size - len(config.words), special_tokens)
    tokenizer.add_words(backend, config.words)
    return _save(out, backend, SPECIAL_TOKENS, config.chat_template)


def _train_bpe(texts: Iterator[str], size: int, special_tokens: list[str]) -> Tokenizer:
    """Train a byte-level BPE of at most `size` tokens, which can encode any text."""
    backend = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"), to_bytes])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=128,
        show_progress=False,
    )
    backend.train_from_iterator(_in_short_words(texts), trainer)
    return backend


def _in_short_words(texts: Iterable[str]) -> Iterator[str]:
    """Yield the texts in chunks, with each long run cut into words. After _MAX_CUT_WORDS, only a run's start stays."""
    words_left = _MAX_CUT_WORDS
    for text in (chunk for whole in texts for chunk in chunks(whole)):
        start = 0
        for run in _LONG_RUN.finditer(text):
            cuts = range(run.start() + _MAX_WORD_CHARS, run.end(), _MAX_WORD_CHARS)
            for cut in cuts[: words_left + 1]:
                yield text[start:cut]
                start = cut
            if len(cuts) > words_left:
                start = run.end()
            words_left = max(0, words_left - len(cuts))
        yield text[start:]


def _train_characters(texts: Iterator[str], size: int, special_tokens: list[str]) -> Tokenizer:
    """Make a vocabulary of the commonest characters, as a BPE without merges. Other characters become `<unk>`."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    commonest = sorted(counts, key=lambda character: (-counts[character], character))
    symbols = list(dict.fromkeys([*special_tokens, "\n", "\t", *commonest]))[:size]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token=SPECIAL_TOKENS["unk"]))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(special_tokens)
    return backend


def _save(out: Path, backend: Tokenizer, special_tokens: dict[str, str], template: str | None) -> TokenizerCounts:
    tokenizer.save(out, backend, special_tokens, template)
    return {"vocab_size": tokenizer.TextTokenizer(out).vocab_size}


def pretrained_job(recipe: Recipe, workspace: Workspace) -> Job[TokenizerCounts]:
    """Return the job that imports an existing tokenizer. Its files are found, or downloaded, now."""
    config = recipe.tokenizer_in_use
    assert config.path is not None
    paths = _find_pretrained_files(config.path, recipe, workspace)
    if recipe.task_spec.is_chat:
        template = config.chat_template or pretrained_tokenizer.read_chat_template(paths)
        bos = recipe.data.bos is True
        if recipe.data.bos and template in (None, chat_template.BUILTIN):  # under `auto`, other templates decide
            backend, special_tokens = pretrained_tokenizer.load(config, paths)
            if bos and "bos" not in special_tokens:
                raise InputError("data.bos: the tokenizer has no start token")
            bos = bos or tokenizer.adds_token(backend, special_tokens.get("bos"))
        # `init_from` needs the same vocabulary, so there the roles are spelt out in ordinary tokens.
        config = _with_chat_template(config, template, bos=bos, add_roles=not recipe.model.init_from)
    elif recipe.task == "lm" and config.chat_template in (None, chat_template.BUILTIN):  # kept, for later stages too
        config = config.replace(chat_template=pretrained_tokenizer.read_chat_template(paths))
    inputs = {name: files.sha256(path) for name, path in paths.items()}
    make = partial(_import_pretrained, config, paths)
    return Job("tokenizer", VERSION, "pretrained", "tokenizer", inputs, _cache_settings(config, "eos"), make)


def _find_pretrained_files(path: str, recipe: Recipe, workspace: Workspace) -> dict[str, Path]:
    """Return a tokenizer's files by their usual names. `path` is a run's name, a folder, a file or a Hub name."""
    key = "tokenizer.path" if recipe.tokenizer.path else "model.path"
    run = workspace.run(path)
    if "/" not in path and run.exists():
        location = run.fetch_tokenizer()
    else:
        location = hub.find_or_download(key, path, recipe.folder, pretrained_tokenizer.FILES)
    if location.is_file() and location.name != MODEL_FILE:
        return {MODEL_FILE: location}
    folder = location.parent if location.is_file() else location
    if not (folder / MODEL_FILE).is_file():
        raise InputError(f"{key}: {path} has no tokenizer.json")
    return pretrained_tokenizer.files_in(folder)


def _import_pretrained(config: TokenizerConfig, paths: dict[str, Path], out: Path) -> TokenizerCounts:
    return _save(out, *pretrained_tokenizer.load(config, paths), config.chat_template)
