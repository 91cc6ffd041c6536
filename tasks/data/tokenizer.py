"""The tokenizer stage: train one on a sample of the training text, or take an existing one."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from ...errors import InputError
from ...recipes import data
from ...recipes.schema import Recipe
from ...storage import files, tokenizer
from ...storage.cache import Counts, Job
from ...storage.workspace import Workspace
from . import hub
from .dedup import TRAIN, Sorted
from .streams import is_transient, patiently

VERSION = 1
SPECIALS = {role: f"<{role}>" for role in tokenizer.ROLES}

# Qwen 3.5's way to split text before merging. GPT-2's would part Arabic and Indic letters from their vowel signs.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SAMPLED_UNITS = 64
_PRETRAINED_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json")
_END_TOKENS = ("<eos>", "</s>", "<|endoftext|>", "<|end_of_text|>", "[SEP]")


def training_job(recipe: Recipe, units: list[Sorted]) -> Job:
    samples = []
    for source in recipe.data.sources:
        own = [unit for unit in units if unit.cleaned.job.source == source.name and unit.counts["train"]]
        samples.append(sorted(own, key=lambda unit: unit.cleaned.job.key)[:_SAMPLED_UNITS])
    inputs = {
        unit.cleaned.job.label: files.digest([number, unit.cleaned.job.key, unit.counts["digest"]])
        for number, sample in enumerate(samples)
        for unit in sample
    }
    settings = recipe.tokenizer.model_dump(include={"kind", "vocab_size", "sample_bytes"})
    return Job(
        "tokenizer",
        VERSION,
        recipe.tokenizer.kind,
        "tokenizer",
        inputs,
        settings,
        partial(_train, recipe.tokenizer, samples),
    )


def sample(units: list[Sorted], size: int) -> Iterator[str]:
    """About `size` bytes of training text, picked by bits of the hash that the hold-out does not look at."""
    share = size / max(1, sum(u.cleaned.counts["bytes"] * u.counts["train"] / u.cleaned.counts["kept"] for u in units))
    for unit in units:
        for batch, fates in unit.batches("text", "hash"):
            picked = (batch["hash"].to_numpy() & np.uint64(2**24 - 1)) < share * 2**24
            yield from batch["text"].filter(picked & (fates == TRAIN)).to_pylist()


def _train(settings: data.Tokenizer, samples: list[list[Sorted]], out: Path) -> Counts:
    texts = (text for units in samples for text in sample(units, settings.sample_bytes))
    engine = {"bpe": _train_bpe, "char": _train_characters}[settings.kind](texts, settings.vocab_size)
    return _save(out, engine, SPECIALS)


def _train_bpe(texts: Iterator[str], size: int) -> Tokenizer:
    engine = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    engine.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), to_bytes])
    engine.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(SPECIALS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=128,
        show_progress=False,
    )
    engine.train_from_iterator(texts, trainer)
    return engine


def _train_characters(texts: Iterator[str], size: int) -> Tokenizer:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    commonest = sorted(counts, key=lambda character: (-counts[character], character))
    symbols = list(dict.fromkeys([*SPECIALS.values(), "\n", "\t", *commonest]))[:size]
    engine = Tokenizer(
        models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [], unk_token=SPECIALS["unk"])
    )
    engine.decoder = decoders.Fuse()
    engine.add_special_tokens(list(SPECIALS.values()))
    return engine


def _save(out: Path, engine: Tokenizer, specials: dict[str, str]) -> Counts:
    tokenizer.save(out, engine, specials)
    return {"vocab_size": tokenizer.TextCodec(out).size}


def pretrained_job(recipe: Recipe, workspace: Workspace) -> Job:
    settings = recipe.tokenizer
    assert settings.path is not None
    run = workspace.run(settings.path)
    found = _pretrained_files(
        str(run.tokenizer) if "/" not in settings.path and run.exists() else settings.path, recipe
    )
    inputs = {name: files.sha256(path) for name, path in found.items()}
    return Job(
        "tokenizer",
        VERSION,
        "pretrained",
        "tokenizer",
        inputs,
        {"kind": settings.kind, "eos": settings.eos},
        partial(_adopt, settings, found),
    )


def _pretrained_files(path: str, recipe: Recipe) -> dict[str, Path]:
    place = recipe.locate(path)
    if place.is_file() and place.name != _PRETRAINED_FILES[0]:
        return {_PRETRAINED_FILES[0]: place}
    if not place.exists():
        if (
            path.count("/") > 1
            or path.startswith((".", "/", "~"))
            or path.endswith(".json")
            or ("/" in path and place.parent.exists())
        ):
            raise InputError(f"tokenizer.path: there is no {place}")
        place = patiently(path, partial(_download, path))
    folder = place.parent if place.is_file() else place
    if not (folder / _PRETRAINED_FILES[0]).is_file():
        raise InputError(f"tokenizer.path: {path} has no tokenizer.json")
    return {name: folder / name for name in _PRETRAINED_FILES if (folder / name).is_file()}


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = Path(hf_hub_download(name, _PRETRAINED_FILES[0]))
        for other in _PRETRAINED_FILES[1:]:
            try:
                hf_hub_download(name, other, revision=path.parent.name)  # the folder is named after the commit
            except EntryNotFoundError:
                continue
    except Exception as error:
        if is_transient(error):
            raise
        raise hub.refusal("tokenizer", name, error) from None
    return path


def _adopt(settings: data.Tokenizer, found: dict[str, Path], out: Path) -> Counts:
    try:
        engine = Tokenizer.from_file(str(found[_PRETRAINED_FILES[0]]))
    except Exception as error:  # tokenizers raises nothing more particular
        raise InputError(f"tokenizer.path: {settings.path} is not a tokenizer: {error}") from None
    engine.no_truncation()
    engine.no_padding()
    config: dict[str, Any] = {}
    for name in reversed(_PRETRAINED_FILES[1:]):
        config |= files.read_json(found[name], {}) if name in found else {}
    specials = {}
    for role in tokenizer.ROLES:
        token, number = config.get(f"{role}_token"), config.get(f"{role}_token_id")
        token = token["content"] if isinstance(token, dict) else token
        token = token or (engine.id_to_token(number) if isinstance(number, int) and number >= 0 else None)
        if engine.token_to_id(token or SPECIALS[role]) is not None:
            specials[role] = token or SPECIALS[role]
    ends = [settings.eos] if settings.eos else [specials.get("eos"), *_END_TOKENS]
    end = next((token for token in ends if token and engine.token_to_id(token) is not None), None)
    if end is None:
        raise InputError(
            f"tokenizer.eos: name the token of {settings.path} that ends a document; it must be in its vocabulary"
        )
    specials["eos"] = end
    engine.add_special_tokens(list(specials.values()))
    return _save(out, engine, specials)
