"""The data report as one HTML page. It has no script, and loads nothing."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined

from ...storage.cache import Cache, job_of_existing_output
from ...storage.formats.dataset import Dataset, PreparedSource
from ...storage.workspace import Workspace
from . import clean_output, report
from .benchmarks.report import overlap_sentence
from .filters import language
from .task_formats.registry import TASK_FORMATS

_TEMPLATE = Path(__file__).with_suffix(".html")
_SAMPLED_UNITS = 8
_DETECTED_DOCUMENTS = 400
_SHOWN_LANGUAGES = 10
# How the reasons to drop a document start, in the order of their steps. A task's and a user's come between the two.
_EARLY_REASONS = ("bad row", "warc:", "where:", "page ", "too ", "empty", "language", "quality:", "repetition:")
_LATE_REASONS = ("c4:", "fineweb:", "boilerplate,", "classifier", "max_documents", "duplicate", "near dup", "overlap")


class Profile(NamedTuple):
    """Of a sample of the documents that passed a source's filters: how many have each length and each language."""

    lengths: dict[str, int]
    languages: dict[str, int]


def _profile(name: str, source: PreparedSource, task: str, workspace: Workspace) -> Profile:
    """Look at the first batch of a few clean outputs from across the source, as far as they are still there."""
    sizes = []
    texts: list[str] = []
    units = source.units[:: 1 + max(0, len(source.units) - 1) // _SAMPLED_UNITS]
    for unit in units:
        if workspace.find_corruption(unit.folder):
            continue
        output = Cache(workspace).lookup(job_of_existing_output(workspace.store, unit.folder, name))
        if (batch := next(clean_output.read_batches(output, "text", "bytes"), None)) is not None:
            sizes += batch["bytes"].to_pylist()
            stride = 1 + len(batch) * len(units) // _DETECTED_DOCUMENTS
            texts += batch["text"].take(np.arange(0, len(batch), stride)).to_pylist()
    powers = Counter(size.bit_length() for size in sizes)
    span = range(min(powers, default=1), max(powers, default=0) + 1)
    detected = (language.detect(text)[0] for stored in texts for text in TASK_FORMATS[task].plain_texts(stored))
    return Profile(
        {f"{2 ** (power - 1):,} to {2**power - 1:,}": powers[power] for power in span},
        dict(Counter(code or "none" for code in detected).most_common(_SHOWN_LANGUAGES)),
    )


def _step(reason: str) -> int:
    numbered = [*enumerate(_EARLY_REASONS, -len(_EARLY_REASONS)), *enumerate(_LATE_REASONS, 1)]
    return next((number for number, start in numbered if reason.startswith(start)), 0)


def _funnel(source: PreparedSource) -> list[tuple[str, int, int]]:
    """Return each reason to leave training, its documents, and how many are left after it."""
    held_out = {"held out for validation": source.validation.documents, "held out for test": source.test.documents}
    left = source.read
    steps = []
    for reason, count in [*sorted(source.dropped.items(), key=lambda item: _step(item[0])), *held_out.items()]:
        if count:
            left -= count
            steps.append((reason, count, left))
    return steps


def _score_bins(histogram: list[int]) -> Mapping[str, int]:
    bins = len(histogram)
    return {f"{index / bins:.2f} to {(index + 1) / bins:.2f}": count for index, count in enumerate(histogram)}


def render(dataset: Dataset, task: str, workspace: Workspace) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": "{:,}".format, "origin": report.origin, "score_bins": _score_bins}
    reports = report.as_json(dataset, workspace.store)["sources"]
    sources = [
        {
            **reports[name],
            "name": name,
            "row": report.table_row(name, reports[name]),
            "remarks": report.remarks(name, reports[name]),
            "drop_counts": report.drop_counts(reports[name]),
            "funnel": _funnel(source),
            "profile": _profile(name, source, task, workspace),
        }
        for name, source in dataset.sources.items()
    ]
    overlaps = [overlap_sentence(*item) for item in (dataset.decontaminated | dataset.benchmarks).items()]
    template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
    return template.render(headings=report.HEADINGS, sources=sources, overlaps=overlaps, vocab_size=dataset.vocab_size)


def save(dataset: Dataset, task: str, workspace: Workspace) -> Path:
    """Return the page's local path. It is written unless the workspace has it."""
    key = workspace.report_page(dataset)
    if not workspace.store.exists(key):
        workspace.store.path(key).parent.mkdir(parents=True, exist_ok=True)
        workspace.store.write(key, render(dataset, task, workspace).encode())
    return workspace.store.fetch(key)


def read(dataset: Dataset, task: str, workspace: Workspace) -> str:
    """Return the saved page or, if there is none, a new one."""
    saved = workspace.store.read(workspace.report_page(dataset))
    return saved.decode() if saved else render(dataset, task, workspace)
