"""The data report as one HTML page. It has no script, and loads nothing."""

from collections import Counter
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined

from ...storage.formats.dataset import Dataset, PreparedSource
from ...storage.workspace import Workspace
from . import clean_output, report
from .filters import language
from .jobs import JobRunner
from .task_formats import TASK_FORMATS

_TEMPLATE = Path(__file__).with_suffix(".html")
_SAMPLED_UNITS = 8
_DETECTED_DOCUMENTS = 400
_SHOWN_LANGUAGES = 10
# The prefixes of the drop reasons, in the order in which a document meets their checks.
_OTHER_REASONS = "a task's or a user's own"
_CHECKS = (
    *("bad row", "warc:", "where:", "page ", "too ", "empty", "language", "quality:", "repetition:"),
    _OTHER_REASONS,
    *("c4:", "fineweb:", "boilerplate,", "classifier", "max_documents", "duplicate", "near dup", "overlap"),
)


def _profile(name: str, source: PreparedSource, task: str, workspace: Workspace) -> dict[str, dict[str, int]]:
    """Return histograms of the first batches of a few clean outputs, as far as the cache still has those."""
    units = source.units[:: 1 + max(0, len(source.units) - 1) // _SAMPLED_UNITS]
    intact = [unit.folder for unit in units if not workspace.find_corruption(unit.folder)]
    sizes = []
    texts: list[str] = []
    for output in JobRunner(workspace, None).existing(intact, name):
        batch = next(clean_output.read_batches(output, "text", "bytes"), None)
        if batch is not None:
            sizes += batch["bytes"].to_pylist()
            stride = 1 + len(batch) * len(units) // _DETECTED_DOCUMENTS
            texts += batch["text"].take(np.arange(0, len(batch), stride)).to_pylist()
    by_bits = Counter(size.bit_length() for size in sizes)
    all_bits = range(min(by_bits, default=1), max(by_bits, default=0) + 1)
    detected = (language.detect(text)[0] for stored in texts for text in TASK_FORMATS[task].plain_texts(stored))
    return {
        "lengths": {f"{2 ** (bits - 1):,} to {2**bits - 1:,}": by_bits[bits] for bits in all_bits},
        "languages": dict(Counter(code or "none" for code in detected).most_common(_SHOWN_LANGUAGES)),
    }


def _check_number(reason: str) -> int:
    return _CHECKS.index(next((prefix for prefix in _CHECKS if reason.startswith(prefix)), _OTHER_REASONS))


def _funnel(source: PreparedSource) -> list[tuple[str, int, int]]:
    """Return each reason to leave training, its documents, and how many are left after it."""
    losses = [(reason, source.dropped[reason]) for reason in sorted(source.dropped, key=_check_number)]
    losses += [("held out for validation", source.validation.documents), ("held out for test", source.test.documents)]
    left = source.read
    steps = []
    for reason, count in losses:
        if count:
            left -= count
            steps.append((reason, count, left))
    return steps


def _score_bins(histogram: list[int]) -> dict[str, int]:
    bins = len(histogram)
    return {f"{index / bins:.2f} to {(index + 1) / bins:.2f}": count for index, count in enumerate(histogram)}


def render(dataset: Dataset, task: str, workspace: Workspace) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": "{:,}".format, "funnel": _funnel, "score_bins": _score_bins}
    template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"), globals={"report": report})
    profiles = {name: _profile(name, source, task, workspace) for name, source in dataset.sources.items()}
    return template.render(dataset=dataset, profiles=profiles)


def save(dataset: Dataset, task: str, workspace: Workspace) -> Path:
    """Write the page unless the workspace has it, and return its local path."""
    key = workspace.report_page(dataset)
    if not workspace.store.exists(key):
        workspace.store.path(key).parent.mkdir(parents=True, exist_ok=True)
        workspace.store.write(key, render(dataset, task, workspace).encode())
    return workspace.store.fetch(key)


def read(dataset: Dataset, task: str, workspace: Workspace) -> str:
    """Return the saved page or, if there is none, a new one."""
    saved = workspace.store.read(workspace.report_page(dataset))
    return saved.decode() if saved else render(dataset, task, workspace)
