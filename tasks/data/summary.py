"""Each source's PreparedSource: the counts of its clean, dedup and pack outputs, added up."""

from collections import Counter
from collections.abc import Iterable, Mapping
from operator import itemgetter

from ...recipes.source import SourceConfig
from ...storage.formats.dataset import CleanUnit, DroppedExample, PreparedSource, Shard, Split
from . import clean_output, report
from .dedup.units import DedupedUnit
from .filters.registry import filter_names
from .pack import PackOutput
from .sources import CleanedSource
from .task_formats.base import EXAMPLES_PER_REASON, DropCounts, DropExample, TaskFormat, add_up

_MAX_ARCHIVE_NOTES = 10


def summarise(
    config: SourceConfig,
    task_format: TaskFormat,
    source: CleanedSource,
    units: list[DedupedUnit],
    packs: list[PackOutput],
) -> PreparedSource:
    """Return one source's record. `units` and `packs` are those of all sources."""
    deduped = [unit.counts for unit in units if unit.source == config.name]
    packs = [output for output in packs if output.job.source == config.name]
    cleaned = [output.counts for output in source.outputs]
    packed = [output.counts for output in packs]
    files = {file.id: file for file in reversed(source.files)}  # of files with the same content, the first

    def located(example: DropExample, score: float | None = None) -> DroppedExample:
        member_lists = (output.fetch(clean_output.MEMBERS_FILE) for output in source.outputs)
        name, line = clean_output.locate(files[example["file"]], example["line"], member_lists)
        return DroppedExample(file=name, line=line, text=example["text"], address=example.get("address"), score=score)

    def examples(counts: DropCounts) -> dict[str, list[DroppedExample]]:
        return {reason: [located(example) for example in rows] for reason, rows in counts["examples"].items()}

    def split(name: str) -> Split:
        having = (output for output in packs if name in output.counts)
        shards = [Shard(path=f"{output.location}/{name}.arrow", **output.manifest.counts[name]) for output in having]
        return Split(shards=shards, further_chunks=sum(counts["further_chunks"][name] for counts in deduped))

    unused_columns = _total(counts["unused_columns"] for counts in cleaned)
    row_warnings = _total(counts["warnings"] for counts in cleaned) + _total(counts["warnings"] for counts in packed)
    archive_notes = [note for counts in cleaned for note in counts["notes"]]
    if len(archive_notes) > _MAX_ARCHIVE_NOTES:
        archive_notes[_MAX_ARCHIVE_NOTES:] = [f"and {len(archive_notes) - _MAX_ARCHIVE_NOTES:,} more such notes"]
    warnings = [*source.notes, *archive_notes, *report.row_warnings(unused_columns, row_warnings)]

    refinement = source.refinement.model_copy(deep=True)  # it may belong to an earlier run's record
    if classifier := refinement.classifier:
        warnings += [f"classifier.like: {text}" for text in report.row_warnings({}, classifier.warnings)]
        scored = sorted((pair for counts in cleaned for pair in counts["near_the_cut"]), key=itemgetter(0))
        cut = sum(score < classifier.threshold for score, _ in scored)
        nearest = scored[max(0, cut - EXAMPLES_PER_REASON) : cut + EXAMPLES_PER_REASON]
        classifier.near_the_cut = [located(example, score) for score, example in nearest]

    drops = add_up([*cleaned, *deduped, *packed])
    edits = add_up(counts["edits"] for counts in cleaned)
    dropped_by_clean = sum(sum(counts["dropped"].values()) for counts in cleaned)
    dropped_chunks = _total(counts["dropped_chunks"] for stage in (cleaned, deduped) for counts in stage)
    reached_limit = sum(counts["passed_filters"] for counts in cleaned) >= (config.max_documents or 0)
    clean_units = zip(source.outputs, source.file_indexes, strict=True)
    is_filtered = config.split == "train" or not task_format.holds_out_unfiltered
    return PreparedSource(
        files=source.files,
        units=[CleanUnit(folder=output.location, files=indexes) for output, indexes in clean_units],
        commit=source.commit,
        read=dropped_by_clean + sum(counts["documents"] for counts in deduped),
        filters=task_format.filter_names(config) + filter_names(config) if is_filtered else [],
        stopped_at=config.max_documents if reached_limit else None,
        dropped_chunks=dropped_chunks,
        held_out_chunks=[chunk for counts in deduped for chunk in counts["held_out_chunks"]],
        rules_version=task_format.rules_version,
        dropped=drops["dropped"],
        examples=examples(drops),
        edits=edits["dropped"],
        edit_examples=examples(edits),
        hosts=dict(_total(counts["hosts"] for counts in cleaned).most_common(clean_output.TOP_HOSTS)),
        refinement=refinement,
        unused_columns=unused_columns,
        warnings=warnings,
        unknown_tokens=sum(counts["unknown_tokens"] for counts in packed),
        truncated=sum(counts["truncated"] for counts in packed),
        train=split("train"),
        validation=split("validation"),
        test=split("test"),
    )


def _total(all_counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for counts in all_counts:
        total.update(counts)
    return total
