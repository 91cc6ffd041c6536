"""Line-aligned files inside an archive, as OPUS has `Books.de-en.de` and `Books.de-en.en` in a zip."""

import re
from collections.abc import Collection
from typing import NamedTuple

from ....errors import InputError
from ....recipes.source import SourceConfig
from .dataset_folders import Card, choose_left_out

NOT_ALIGNED = "as not one of two aligned files"


class Side(NamedTuple):
    """A path such as `train.de` or `train.de.txt.gz`, taken apart."""

    stem: str
    language: str


def side_of(path: str) -> Side:
    name = re.sub(r"(\.txt)?(\.gz|\.bz2|\.xz|\.zst)?\Z", "", path, count=1, flags=re.I)
    language = re.split("[./]", name)[-1]
    return Side(name.removesuffix(language), language)


def is_side(path: str, source: SourceConfig) -> bool:
    """Whether a member is named for the source's `source` or `target`."""
    return source.source is not None and side_of(path).language.lower() in _languages(source)


def _languages(source: SourceConfig) -> tuple[str, str]:
    return str(source.source).lower(), str(source.target).lower()


def choose_pairs(archive: str, paths: Collection[str], source: SourceConfig) -> tuple[dict[str, str], dict[str, str]]:
    """Return each source file's translation, for the source's split, and why each other member is left out."""
    by_side = {(side.stem, side.language.lower()): path for path in paths if (side := side_of(path))}
    source_language, target_language = _languages(source)
    # The rules for a folder's splits go by the names of text files.
    pairs = {
        f"{stem}txt": (path, by_side[stem, target_language])
        for (stem, language), path in by_side.items()
        if language == source_language and (stem, target_language) in by_side
    }
    if not pairs:
        raise InputError(
            f"{archive} has no two files whose names differ only in the endings .{source.source} and "
            f".{source.target}; it has {', '.join(sorted(paths)[:10])}"
        )
    other_splits = choose_left_out(pairs, source, Card("", source.split))
    left_out = dict.fromkeys(paths, NOT_ALIGNED)
    for name, pair in pairs.items():
        for path in pair:
            if name in other_splits:
                left_out[path] = other_splits[name]
            else:
                del left_out[path]
    return dict(pair for name, pair in pairs.items() if name not in other_splits), left_out
