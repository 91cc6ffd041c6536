"""Which files of a folder or an archive are data: not a dataset's card, its metadata, or its other splits."""

import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import yaml

from ....recipes.source import SourceConfig
from .streams import WEB_FORMATS, describe_ending

CARD = "README.md"
UNKNOWN_ENDING = "with no known ending (set `format` to read them)"
_STRAY_PAGES = "as HTML beside other data (set `extractor` to read them)"
_METADATA = "as a dataset's card or metadata"

# The words by which `datasets` tells the splits apart.
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(_SPLIT_BY_WORD)})(?:set|data)?(?![a-z])")
_SHARD_NUMBER = re.compile(r"\d+-of-\d+(-[0-9a-f]+)?|[\W\d_]")
_HELD_OUT_NAME = re.compile(r"(^|/)(test|dev|val|valid|validation)[\d_-]*\.[^/]+$")
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|notice|citation|changelog|requirements)(\.(md|txt|rst))?")
_DATASETS_FILE = re.compile(r"dataset_(infos?|dict)\.json|cache-[0-9a-f]{16}.*\.arrow")
_CARD_HEADER = re.compile(r"---\s*\n(.*?)\n---", re.S)
_CARD_KEYS = {"configs", "dataset_info", "task_categories", "size_categories", "pretty_name"}


def split_of(name: str) -> str | None:
    """Return the split that a name such as `test2016` or `wiki.valid` stands for."""
    word = _SPLIT_WORD.search(name.lower())
    return _SPLIT_BY_WORD[word[1]] if word else None


def is_hidden(path: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in PurePosixPath(path).parts if part != "..")


class _SplitName(NamedTuple):
    """A split's word in a path: the split, all before the word, and the letters after it in the same name."""

    split: str
    before: str
    after: str


def _split_names(path: str) -> list[_SplitName]:
    """Return each split's word in a data file's path. Documentation, such as `testing/intro.md`, has none."""
    ending = describe_ending(path)
    if not ending.is_known or ending.suffix in (".md", ".rst") or ending.format == "html":
        return []
    path = path.lower().removesuffix(ending.suffix)
    names = []
    for word in _SPLIT_WORD.finditer(path):
        after = _SHARD_NUMBER.sub("", path[word.end() :].partition("/")[0]) if ending.format == "text" else ""
        names.append(_SplitName(_SPLIT_BY_WORD[word[1]], path[: word.start()], after))
    return names


def _other_splits(paths: Collection[str], split: str) -> dict[str, str]:
    """Return the split of each file that is named for another, in the place where some file is named for this one.

    Of plain text the rest of the name must agree too: `test-match.txt` is no split beside `train-journey.txt`.
    """
    names = {path: _split_names(path) for path in paths}
    places = {name[1:] for path_names in names.values() for name in path_names if name.split == split}
    return {
        path: name.split
        for path, path_names in names.items()
        for name in path_names
        if name.split != split and name[1:] in places
    }


def _is_metadata(path: str) -> bool:
    """Whether it is a file that `datasets` saves beside the data, or documentation."""
    name = PurePosixPath(path).name.lower()
    return bool(_DOCUMENTATION.fullmatch(name) or _DATASETS_FILE.fullmatch(name)) or name == "state.json"


def _may_be_stray_page(path: str, source: SourceConfig) -> bool:
    return source.format == source.extractor == "auto" and describe_ending(path).format == "html"


def depends_on_others(path: str, source: SourceConfig) -> bool:
    """Whether it takes the other files' names to tell if this one is left out."""
    is_other_split = any(name.split != source.split for name in _split_names(path))
    return _is_metadata(path) or is_other_split or _may_be_stray_page(path, source)


def has_readable_ending(path: str, source: SourceConfig) -> bool:
    return source.format != "auto" or describe_ending(path).is_known


class Card(NamedTuple):
    """A README.md: the folder that it describes, as a prefix of paths, and its text."""

    folder: str = ""
    text: str = ""

    def gives(self, split: str) -> Callable[[str], bool] | None:
        """Return the test of whether a path belongs to the split, if this is a dataset's card that says so."""
        patterns = _card_patterns(_read_card(self.text), split)
        if not patterns:
            return None
        return lambda path: any(fnmatchcase(path.removeprefix(self.folder), pattern) for pattern in patterns)


def _read_card(card: str) -> dict[str, Any]:
    """Return the YAML header of a README, if it is a dataset's card."""
    match = _CARD_HEADER.match(card)
    try:
        header = yaml.safe_load(match[1]) if match else None
    except (yaml.YAMLError, RecursionError):
        return {}
    return header if isinstance(header, dict) and header.keys() & _CARD_KEYS else {}


def _card_patterns(header: dict[str, Any], split: str) -> list[str]:
    """Return the globs that a card gives for a split: in its default configuration, or else in all."""
    patterns = []
    try:
        configs = header.get("configs") or []
        for config in [c for c in configs if c.get("default") or c.get("config_name") == "default"] or configs:
            entries = config.get("data_files", [])
            for entry in entries if isinstance(entries, list) else [entries]:
                entry = {"split": "train", "path": entry} if isinstance(entry, str) else entry
                paths = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
                if _SPLIT_BY_WORD.get(re.split("[_.-]", entry["split"])[0]) == split:
                    patterns += [str(PurePosixPath(config.get("data_dir", ""), path)) for path in paths]
    except (AttributeError, KeyError, TypeError):  # a card that `datasets` could not read either
        return []
    return [pattern.replace("**/", "*") for pattern in patterns]


def choose_left_out(paths: Collection[str], source: SourceConfig, card: Card) -> dict[str, str]:
    """Return the reason for each path that is no data of the source's split.

    The paths are relative to the folder. A README is kept among plain text, unless something shows a dataset.
    HTML is kept where it is at least half of the files, and none is a table.
    """
    left_out = {path: UNKNOWN_ENDING for path in paths if not has_readable_ending(path, source)}
    data = [path for path in paths if path not in left_out and not _is_metadata(path)]
    is_on_card = card.gives(source.split)
    if is_on_card and (on_card := set(filter(is_on_card, data))):
        other_splits = {path: f"as not in the card's {source.split} split" for path in data if path not in on_card}
    else:
        other_splits = {path: f"as the {split} split" for path, split in _other_splits(data, source.split).items()}
    formats = {describe_ending(path).format for path in data}
    has_tables = source.format != "text" and not formats <= {None, "text", *WEB_FORMATS}
    pages = [path for path in data if _may_be_stray_page(path, source)]
    if has_tables or 2 * len(pages) < len(data):
        left_out |= dict.fromkeys(pages, _STRAY_PAGES)
    if _read_card(card.text) or other_splits or has_tables:
        left_out |= {path: _METADATA for path in paths if _is_metadata(path)}
    return left_out | other_splits


def describe_left_out(where: str, reasons: dict[str, str]) -> list[str]:
    """Return a sentence for each reason to leave files out of a folder or an archive."""
    by_reason: dict[str, list[str]] = {}
    for path, reason in sorted(reasons.items()):
        by_reason.setdefault(reason, []).append(path)
    return [
        f"{where}: left out {', '.join(paths[:3])}{f' and {len(paths) - 3:,} more' * (len(paths) > 3)}, {reason}"
        for reason, paths in by_reason.items()
    ]


class HeldOutNameWarning(str):
    """A note that matters only where the files are trained on, and not where they are scored."""


def describe_held_out_names(names: Collection[str], split: str) -> list[str]:
    """Return a warning if some of the files that are trained on are named like another split beside the others."""
    if split != "train":
        return []
    plainly_named = [name for name in names if _HELD_OUT_NAME.search(name.lower())]
    held_out = sorted({*_other_splits(names, split), *plainly_named})
    if 0 < len(held_out) < len(names):
        return [HeldOutNameWarning(f"{held_out[0]} is named like a held-out split, and is trained on")]
    return []
