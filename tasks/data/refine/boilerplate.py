"""Boilerplate: the lines that stand in many different documents of a source."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ....errors import InputError
from ....recipes.fields import JsonDict
from ....recipes.source import SourceConfig
from ....storage.cache import Job, Output, keys_of
from .. import clean_output
from ..clean_output import CleanCounts, CleanOutput, DocumentWriter, job_on
from ..filters.registry import FilterFailed, build_filters, first_reason
from ..task_formats.base import EXAMPLE_CHARS, EXAMPLES_PER_REASON, Place
from .refiner import Refiner, rewrite

VERSION = 1
COMMON_FILE = "common.bin"
"""The hashes of the common lines, sorted, as little-endian 64-bit numbers."""
REASON_PREFIX = "boilerplate, then "
EDIT = "lines removed, boilerplate"
PARTITION_PAIRS = 2**22

_USUAL_DOCUMENTS = 10
_PAIRS_FILE = "pairs.bin"
_HASH = np.dtype("<u8")
_MAX_TALLIED_LINES = 10_000
_LETTER = re.compile(r"[^\W\d_]")

Pairs = NDArray[np.uint64]
"""(pairs, 2): the hash of a line, and the hash of a document that has the line."""


def cache_settings(source: SourceConfig) -> JsonDict:
    return {"boilerplate": source.boilerplate}


def remove_common_lines(outputs: list[CleanOutput], refiner: Refiner) -> list[CleanOutput]:
    """Hash each unit's lines, count them all in one job, and write each unit again without the common ones."""
    source = refiner.source
    settings = cache_settings(source)
    if source.boilerplate is True:
        most = _USUAL_DOCUMENTS
        documents = sum(unit.counts["documents"] for unit in outputs if unit.cached)
        needed = min(most, max(3, (documents + 1) // 2))  # in a small source, half of the documents are enough
    else:
        most = needed = source.boilerplate

    def hashing_job(unit: CleanOutput) -> Job[dict[str, int]]:
        return job_on(unit, "lines", VERSION, {}, {"boilerplate": most}, partial(_hash_lines, unit, most))

    hashed = refiner.run_steps([hashing_job(unit) for unit in outputs])
    known = refiner.existing_step(refiner.record.common_lines)
    if known and {output.job.key for output in hashed} <= set(known.job.inputs.values()):
        common = known
    else:
        inputs = keys_of([*hashed, known] if known else hashed)
        label = f"{source.name}: the common lines"
        count = partial(_count_lines, hashed, needed, known)
        (common,) = refiner.run_steps([Job("lines", VERSION, source.name, label, inputs, settings, count)])
    refiner.record.common_lines = common.location

    def removing_job(unit: CleanOutput) -> Job[CleanCounts]:
        make = partial(_remove_lines, unit, common.fetcher(COMMON_FILE), source, refiner.recipe.code_folder)
        inputs = {"the common lines": common.job.key}
        # It carries the clean job's settings too, for a refresh to compare.
        job = job_on(unit, "boilerplate", VERSION, inputs, unit.job.settings | settings, make)
        return replace(job, reads_local_files=bool(source.filters))

    return refiner.runner.run([removing_job(unit) for unit in outputs])


def _line_hashes(lines: list[str]) -> list[int]:
    """Hash each line. A line without letters, such as a rule or a closing brace, gets 0 and always stays."""
    return [xxh3_64_intdigest(line.strip().encode()) if _LETTER.search(line) else 0 for line in lines]


def _distinct(pairs: Pairs, most: int) -> tuple[Pairs, NDArray[np.intp]]:
    """Return the distinct pairs, sorted and at most `most` for each line, and each pair's rank among its line's."""
    pairs = pairs[np.lexsort((pairs[:, 1], pairs[:, 0]))]
    is_new = np.ones(len(pairs), bool)
    is_new[1:] = (pairs[1:] != pairs[:-1]).any(axis=1)
    pairs = pairs[is_new & (pairs[:, 0] != 0)]
    ranks = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
    return pairs[ranks < most], ranks[ranks < most]


def _hash_lines(cleaned: CleanOutput, most: int, out: Path) -> dict[str, int]:
    """Write a unit's Pairs. A document goes by the hash of its first chunk, so its copies count once."""
    written = 0
    document = None
    with (out / _PAIRS_FILE).open("wb") as file:
        for batch in clean_output.read_batches(cleaned, "text", "hash", "last"):
            lines: list[int] = []
            documents: list[int] = []
            for row in batch.to_pylist():
                document = document or row["hash"]
                lines += _line_hashes(row["text"].split("\n"))
                documents += [document] * (len(lines) - len(documents))
                document = None if row["last"] else document
            pairs, _ = _distinct(np.array([lines, documents], _HASH).T, most)
            file.write(pairs.tobytes())
            written += len(pairs)
    return {"pairs": written}


def _count_lines(
    hashed: list[Output[dict[str, int]]], needed: int, known: Output[Any] | None, out: Path
) -> dict[str, int]:
    """Write the lines that `needed` documents have. The lines of `known`, an earlier such output, stay common.

    Only one range of the lines' hashes is in memory at a time.
    """
    count = 1 + sum(output.counts["pairs"] for output in hashed) // PARTITION_PAIRS
    bounds = np.array([2**64 * number // count for number in range(1, count)], np.uint64)

    def split(values: NDArray[np.uint64], hashes: NDArray[np.uint64]) -> list[NDArray[np.uint64]]:
        return [values[start:stop] for start, stop in pairwise([0, *np.searchsorted(hashes, bounds), len(values)])]

    partitions = [out / f"part-{number}" for number in range(count)]
    for output in hashed:
        with output.fetch(_PAIRS_FILE).open("rb") as file:
            while len(pairs := np.fromfile(file, _HASH, 2 * PARTITION_PAIRS).reshape(-1, 2)):
                pairs, _ = _distinct(pairs, needed)
                for path, part in zip(partitions, split(pairs, pairs[:, 0]), strict=True):
                    with path.open("ab") as partition:
                        partition.write(part.tobytes())
    known_lines = _read_common(known.fetch(COMMON_FILE)) if known else np.empty(0, _HASH)
    lines = 0
    with (out / COMMON_FILE).open("wb") as common:
        for path, known_part in zip(partitions, split(known_lines, known_lines), strict=True):
            path.touch()
            pairs, ranks = _distinct(np.fromfile(path, _HASH).reshape(-1, 2), needed)
            common_lines = np.union1d(pairs[ranks == needed - 1, 0], known_part)
            common.write(common_lines.tobytes())
            lines += len(common_lines)
            path.unlink()
    return {"lines": lines}


def _read_common(path: Path) -> NDArray[np.uint64]:
    return np.asarray(np.memmap(path, _HASH, "r")) if path.stat().st_size else np.empty(0, _HASH)


def _remove_lines(
    cleaned: CleanOutput, fetch_common: Callable[[], Path], source: SourceConfig, recipe_dir: Path, out: Path
) -> CleanCounts:
    """Rewrite a unit without the common lines. A document that loses any must pass the source's filters again."""
    common = _read_common(fetch_common())
    filters = build_filters(source, recipe_dir)
    tally: Counter[str] = Counter()
    places: dict[str, Place] = {}

    def revise(writer: DocumentWriter, index: int, text: str, place: Place) -> None:
        lines = text.split("\n")
        hashes = np.array(_line_hashes(lines), np.uint64)
        is_common = np.searchsorted(common, hashes, "right") > np.searchsorted(common, hashes)
        if not is_common.any():
            writer.keep(text.encode(), place)
            return
        left = re.sub(r"\n{3,}", "\n\n", "\n".join(compress(lines, ~is_common))).strip("\n")
        reason = first_reason(left, len(left), source, filters) if _LETTER.search(left) else "nothing else"
        if reason:
            writer.drop(REASON_PREFIX + reason, place, text[:EXAMPLE_CHARS])
            return
        closing_newlines = text[len(text.rstrip("\n")) :]
        writer.keep((left + closing_newlines).encode(), place)
        writer.edits.counts[EDIT] += int(is_common.sum())
        for line in compress(lines, is_common):
            if (shown := line.strip()[:EXAMPLE_CHARS]) in places or len(places) < _MAX_TALLIED_LINES:
                places.setdefault(shown, place)
                tally[shown] += 1

    try:
        counts = rewrite(cleaned, revise, out)
    except FilterFailed as error:
        raise InputError(f"{cleaned.job.label}: {error}") from None
    if tally:  # the report shows the commonest lines, and not the first
        commonest = tally.most_common(EXAMPLES_PER_REASON)
        counts["edits"]["examples"][EDIT] = [places[line].example(line) for line, _ in commonest]
    return counts
