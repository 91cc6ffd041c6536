"""MinHash signatures of word 5-grams, in 14 bands of 8 hashes.

Two documents share a band with probability 1 - (1 - J^8)^14 for a Jaccard similarity J: 5% at 0.5, 77% at 0.75
and over 99.9% at 0.9.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import regex
from numpy.typing import NDArray

from ....modeling.common import UNSPACED_SCRIPTS
from ....storage import files
from ....storage.cache import Job
from ....storage.formats.dataset import PreparedSource
from .. import clean_output
from ..clean_output import CleanOutput
from .table import Column, Table

VERSION = 2
BANDS = 14
LABEL_SUFFIX = " (signatures)"

_FILE = "bands.npy"
_CHARS_AT_ONCE = 2**14  # so that all hashes of all their shingles stay in the CPU's cache
_HASHES_PER_BAND = 8
_SHINGLE_WORDS = 5
# A word is a run of letters, digits and marks; or one character of a script that is written without spaces; or a
# symbol. Punctuation is ignored, but for the signs of arithmetic that Unicode counts as such.
_WORD = regex.compile(
    rf"[\w--[{UNSPACED_SCRIPTS}]]+|[{UNSPACED_SCRIPTS}\p{{S}}*%]|[-/](?<!\p{{L}}.(?=\p{{L}}))|!(?==)", regex.VERSION1
)
# Version 1 ignored marks and signs. It makes the lost shards of a run with that `dedup_version` again.
_UNSPACED_1 = "\u0e00-\u0eff\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD_BY_VERSION = {1: re.compile(f"[{_UNSPACED_1}]|[^\\W{_UNSPACED_1}]+"), VERSION: _WORD}
# Random odd multipliers, from RandomState because its numbers are promised never to change. The first row is the
# hash functions. The second combines words into a shingle, and hashes into a band.
_RANDOM = np.random.RandomState(0).randint(0, 2**63, size=(2, BANDS * _HASHES_PER_BAND), dtype=np.uint64)
_PERMUTATIONS, _MIXERS = _RANDOM * np.uint64(2) + np.uint64(1)


def signatures(texts: list[str], version: int = VERSION) -> NDArray[np.uint64]:
    """Return the texts' signatures, (BANDS, texts): one hash of each band's minimum hashes."""
    find_words = _WORD_BY_VERSION[version].findall
    words = [find_words(text.lower()) or [text] for text in texts]
    word_counts = np.fromiter(map(len, words), np.intp)
    word_hashes = np.fromiter(map(zlib.crc32, map(str.encode, chain.from_iterable(words))), np.uint64)
    # Zeros behind each text keep its shingles apart from the next one's, and fill the one shingle of a short text.
    gap = _SHINGLE_WORDS - 1
    padded = np.insert(word_hashes, word_counts.cumsum().repeat(gap), 0)
    text_starts = (word_counts + gap).cumsum() - (word_counts + gap)
    shingle_counts = np.maximum(1, word_counts - gap)
    first_shingles = shingle_counts.cumsum() - shingle_counts
    starts = np.arange(shingle_counts.sum()) + (text_starts - first_shingles).repeat(shingle_counts)
    shingles = np.zeros(len(starts), np.uint64)
    for offset in range(_SHINGLE_WORDS):
        shingles += padded[starts + offset] * _MIXERS[offset]
    shingles ^= shingles >> np.uint64(32)
    minima = np.minimum.reduceat(np.multiply.outer(_PERMUTATIONS, shingles), first_shingles, axis=1)  # (hashes, texts)
    mixed = (minima >> np.uint64(7)) * _MIXERS[:, None]
    bands: NDArray[np.uint64] = mixed.reshape(BANDS, _HASHES_PER_BAND, len(texts)).sum(axis=1)
    return bands


def version_for(source_names: list[str], earlier: dict[str, PreparedSource]) -> int:
    """Return the version of the signatures to use: 1 only to split again a run's sources that version 1 split."""
    is_all_version_1 = all(name in earlier and earlier[name].dedup_version == 1 for name in source_names)
    return 1 if is_all_version_1 else VERSION


def job(cleaned: CleanOutput, version: int) -> Job[dict[str, int]]:
    """Return the job that computes a clean output's signatures. It has no counts to report."""
    label = cleaned.job.label + LABEL_SUFFIX
    make = partial(_make, cleaned, version)
    return Job("dedup", version, cleaned.job.source, label, {"its text": cleaned.job.key}, {}, make, cleaned.job.size)


def _make(cleaned: CleanOutput, version: int, out: Path) -> dict[str, int]:
    """Write the signatures as (BANDS, documents), so that deduplication can read one band at a time."""
    documents = cleaned.counts["kept"]
    with (out / _FILE).open("wb") as file:
        files.write_array_header(file, np.uint64, (BANDS, documents))
        offset = file.tell()
        for batch in clean_output.read_batches(cleaned, "text"):
            bands = np.hstack([signatures(texts, version) for texts in _in_groups(batch["text"].to_pylist())])
            for number, band in enumerate(bands):
                file.seek(offset + number * documents * band.itemsize)
                file.write(band.tobytes())
            offset += len(batch) * bands.itemsize
    return {}


def _in_groups(texts: list[str]) -> Iterator[list[str]]:
    """Yield the texts in groups of about _CHARS_AT_ONCE."""
    groups = np.cumsum([len(text) + 1 for text in texts]) // _CHARS_AT_ONCE
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(groups)) + 1, len(texts)]):
        yield texts[start:stop]


def band_reader(table: Table, block: range) -> Callable[[int], NDArray[np.uint64]]:
    """Return a function that reads one band of the signatures of a block's rows. It is small, to go to a worker."""
    fetchers: dict[int, Callable[[], Path]] = {}
    for unit_number in np.unique(table.units.read(block)).tolist():
        output = table.inputs[unit_number].signatures
        assert output is not None
        fetchers[unit_number] = output.fetcher(_FILE)
    return partial(_read_band, fetchers, table.units, table.rows_in_unit, block)


def _read_band(
    fetchers: dict[int, Callable[[], Path]], units: Column, rows_in_unit: Column, block: range, band: int
) -> NDArray[np.uint64]:
    unit_numbers = units.read(block)
    rows = rows_in_unit.read(block)
    order = unit_numbers.argsort(kind="stable")
    keys = np.empty(len(block), np.uint64)
    unit_starts = np.flatnonzero(np.diff(unit_numbers[order])) + 1
    for indexes in np.split(order, unit_starts):  # one unit at a time, since a memory map holds its file open
        keys[indexes] = np.load(fetchers[unit_numbers[indexes[0]]](), mmap_mode="r")[band, rows[indexes]]
    return keys
