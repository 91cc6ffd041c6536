"""Which files of a folder or an archive are data: not a dataset's card, its metadata, or its other splits."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ....recipes import limited_yaml
from ....recipes.source import SourceConfig
from .streams import WEB_FORMATS, describe_ending

CARD = "README.md"
UNKNOWN_ENDING = "with no known ending (set `format` to read them)"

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


class _SplitWord(NamedTuple):
    """A word such as `train` or `dev` in a path."""

    split: str
    place: tuple[str, str]
    """The path before the word and, for plain text, the letters after it. The splits of a dataset share these."""


def _split_words(path: str) -> list[_SplitWord]:
    """Return the words in a data file's path that name a split. Documentation, as `testing/intro.md`, has none."""
    ending = describe_ending(path)
    if not ending.is_known or ending.suffix in (".md", ".rst") or ending.format == "html":
        return []
    path = path.lower().removesuffix(ending.suffix)
    words = []
    for word in _SPLIT_WORD.finditer(path):
        after = _SHARD_NUMBER.sub("", path[word.end() :].partition("/")[0]) if ending.format == "text" else ""
        words.append(_SplitWord(_SPLIT_BY_WORD[word[1]], (path[: word.start()], after)))
    return words


def _other_splits(paths: Collection[str], split: str) -> dict[str, str]:
    """Return the files that belong to other splits, each with its split.

    A name counts only beside a like name of `split`. So `test.txt` is a split beside `train.txt`, but `test-match.txt`
    is none beside `train-journey.txt`.
    """
    words = [(path, word) for path in paths for word in _split_words(path)]
    own_places = {word.place for _, word in words if word.split == split}
    return {path: word.split for path, word in words if word.split != split and word.place in own_places}


def _is_metadata(path: str) -> bool:
    """Whether a file is documentation, or one that `datasets` saves beside the data."""
    name = PurePosixPath(path).name.lower()
    return bool(_DOCUMENTATION.fullmatch(name) or _DATASETS_FILE.fullmatch(name)) or name == "state.json"


def _may_be_stray_page(path: str, source: SourceConfig) -> bool:
    return source.format == source.extractor == "auto" and describe_ending(path).format == "html"


def depends_on_others(path: str, source: SourceConfig) -> bool:
    """Whether the other files' names decide if this file is left out."""
    is_other_split = any(word.split != source.split for word in _split_words(path))
    return _is_metadata(path) or is_other_split or _may_be_stray_page(path, source)


def has_readable_ending(path: str, source: SourceConfig) -> bool:
    return source.format != "auto" or describe_ending(path).is_known


class Card:
    """A dataset's card: the YAML header of its README.md. Any other README gives an empty header."""

    def __init__(self, readme: str, split: str, folder: str = "") -> None:
        """`folder` is where the README is, as a prefix of paths."""
        match = _CARD_HEADER.match(readme)
        try:
            header = limited_yaml.load(match[1], f"the header of {folder}{CARD}") if match else None
        except limited_yaml.InvalidYAML:
            header = None
        self.readme = readme
        self.header: dict[str, Any] = header if isinstance(header, dict) and header.keys() & _CARD_KEYS else {}
        self.globs = self._read_globs(split)
        self._folder = folder

    def _read_globs(self, split: str) -> list[str]:
        """Return the globs of a split's files: those of the default configuration, or else of all."""
        globs = []
        try:
            configs = self.header.get("configs") or []
            defaults = [config for config in configs if config.get("default") or config.get("config_name") == "default"]
            for config in defaults or configs:
                entries = config.get("data_files", [])
                for entry in entries if isinstance(entries, list) else [entries]:
                    entry = {"split": "train", "path": entry} if isinstance(entry, str) else entry
                    paths = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
                    if _SPLIT_BY_WORD.get(re.split("[_.-]", entry["split"])[0]) == split:
                        globs += [str(PurePosixPath(config.get("data_dir", ""), path)) for path in paths]
        except (AttributeError, KeyError, TypeError):  # a card that `datasets` could not read either
            return []
        return [glob.replace("**/", "*") for glob in globs]

    def excludes(self, path: str) -> bool:
        """Whether the card lists the files of the split, and this is not one of them."""
        path = path.removeprefix(self._folder)
        return bool(self.globs) and not any(fnmatchcase(path, glob) for glob in self.globs)


def choose_left_out(paths: Collection[str], source: SourceConfig, card: Card) -> dict[str, str]:
    """Return each path that is no data of the source's split, with the reason. The paths are relative to the folder.

    A README is kept among plain text, unless something shows that the folder is a dataset.
    HTML is kept where it is at least half of the files, and none is a table.
    """
    left_out = {path: UNKNOWN_ENDING for path in paths if not has_readable_ending(path, source)}
    data = [path for path in paths if path not in left_out and not _is_metadata(path)]
    if card.globs and not all(map(card.excludes, data)):
        other_splits = dict.fromkeys(filter(card.excludes, data), f"as not in the card's {source.split} split")
    else:
        other_splits = {path: f"as the {split} split" for path, split in _other_splits(data, source.split).items()}
    formats = {describe_ending(path).format for path in data}
    has_tables = source.format != "text" and not formats <= {None, "text", *WEB_FORMATS}
    pages = [path for path in data if _may_be_stray_page(path, source)]
    if has_tables or len(pages) < len(data) / 2:
        left_out |= dict.fromkeys(pages, "as HTML beside other data (set `extractor` to read them)")
    if card.header or other_splits or has_tables:
        left_out |= dict.fromkeys(filter(_is_metadata, paths), "as a dataset's card or metadata")
    return left_out | other_splits


def describe_left_out(where: str, reasons: dict[str, str]) -> list[str]:
    """Return a sentence for each reason to leave files out of a folder or an archive."""
    by_reason: dict[str, list[str]] = {}
    for path, reason in sorted(reasons.items()):
        by_reason.setdefault(reason, []).append(path)
    sentences = []
    for reason, paths in by_reason.items():
        more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
        sentences.append(f"{where}: left out {', '.join(paths[:3])}{more}, {reason}")
    return sentences


class HeldOutNameWarning(str):
    """A note that matters only where the files are trained on, and not where they are scored."""


def describe_held_out_names(names: Collection[str], split: str) -> list[str]:
    """Return a warning if some of the training files, but not all, are named like a held-out split."""
    if split != "train":
        return []
    plainly_named = [name for name in names if _HELD_OUT_NAME.search(name.lower())]
    held_out = sorted({*_other_splits(names, split), *plainly_named})
    if 0 < len(held_out) < len(names):
        return [HeldOutNameWarning(f"{held_out[0]} is named like a held-out split, and is trained on")]
    return []
