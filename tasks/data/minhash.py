"""MinHash signatures of word 5-grams, in 14 bands of 8 hashes.

Two documents share a band with probability 1 - (1 - J^8)^14 for a Jaccard similarity J: 5% at 0.5, 77% at 0.75
and over 99.9% at 0.9.
"""

import re
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...storage.cache import Counts, Job, Output
from . import clean

VERSION = 1
BANDS = 14
FILE = "bands.npy"

_ROWS = 8
_SHINGLE = 5
# Each character is a word in the scripts that are written without spaces.
_UNSPACED = "\u0e00-\u0eff\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")
# RandomState, since its numbers are promised never to change.
_HALVES = np.random.RandomState(0).randint(0, 2**63, size=(2, BANDS * _ROWS), dtype=np.uint64)
_ODD = _HALVES * np.uint64(2) + np.uint64(1)


def bands(text: str) -> NDArray[np.uint64]:
    found = _WORD.findall(text.lower()) or [text]
    words = np.fromiter(map(zlib.crc32, map(str.encode, found)), np.uint64, len(found))
    size = min(_SHINGLE, len(words))
    shingles = (np.lib.stride_tricks.sliding_window_view(words, size) * _ODD[1, :size]).sum(axis=1)
    shingles ^= shingles >> np.uint64(32)
    least = np.multiply.outer(_ODD[0], shingles).min(axis=1)
    signature: NDArray[np.uint64] = ((least >> np.uint64(7)) * _ODD[1]).reshape(BANDS, _ROWS).sum(axis=1)
    return signature


def job(cleaned: Output) -> Job:
    label, size = f"{cleaned.job.label} (signatures)", cleaned.job.size
    return Job(
        "dedup", VERSION, cleaned.job.source, label, {"its text": cleaned.job.key}, {}, partial(_make, cleaned), size
    )


def _make(cleaned: Output, out: Path) -> Counts:
    """A band in each row, so that deduplication can read one band at a time."""
    table = np.lib.format.open_memmap(out / FILE, "w+", np.uint64, (BANDS, cleaned.counts["kept"]))
    texts = (text for batch in clean.batches(cleaned.folder, "text") for text in batch["text"].to_pylist())
    for column, text in enumerate(texts):
        table[:, column] = bands(text)
    table.flush()
    return {}
