"""The data stage from end to end: which jobs there are, in what order, and the dataset that they add up to."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ...errors import InputError
from ...recipes.data import Source
from ...recipes.schema import Recipe
from ...storage.cache import Cache, Job, Output
from ...storage.dataset import Dataset, Example, InputFile, PreparedSource, Shard, Split
from ...storage.workspace import Workspace
from . import clean, dedup, filters, language, minhash, pack, tokenizer
from .dedup import Cleaned, Sorted
from .listing import Listing, list_source
from .units import Unit, units

Execute = Callable[[list[Output]], None]
"""Builds those of the outputs that are not cached, in any order or at once."""


def in_turn(outputs: list[Output]) -> None:
    for output in outputs:
        output.build()


@dataclass(frozen=True)
class Prepared:
    stages: list[dict[str, Any]]
    """The `stage`, `name`, `cached` and `reason` of each job."""
    dataset: Dataset | None
    """None from a dry run that found work to do."""
    vocab_size: int | None
    input_bytes: int


@dataclass(frozen=True)
class _Read:
    listing: Listing
    units: list[Unit]
    outputs: list[Output]


def check_sources(recipe: Recipe, workspace: Workspace) -> None:
    """The faults that show at once, without reading or fetching anything."""
    for source in recipe.data.sources:
        for name in source.filters:
            filters.users_filter(name, recipe.folder)
        if source.files and not any("://" in pattern for pattern in source.files):
            list_source(source, recipe, workspace)


def prepare(
    recipe: Recipe,
    workspace: Workspace,
    execute: Execute | None = in_turn,
    *,
    rebuild: bool = False,
    workers: int = 1,
    pinned: Dataset | None = None,
) -> Prepared:
    """With no `execute` this is a dry run, which changes nothing. With `pinned`, only that dataset's files are read."""
    walk = _Walk(recipe, workspace, execute, Cache(workspace, rebuild=rebuild), workers, pinned)
    try:
        dataset = walk.dataset()
    finally:
        if execute:
            workspace.memo.save()
    return Prepared(walk.stages, dataset, walk.vocab_size, walk.input_bytes)


class _Walk:
    def __init__(
        self,
        recipe: Recipe,
        workspace: Workspace,
        execute: Execute | None,
        cache: Cache,
        workers: int,
        pinned: Dataset | None,
    ) -> None:
        self._recipe, self._workspace, self._execute, self._cache = recipe, workspace, execute, cache
        self._workers, self._pinned = workers, pinned
        self.stages: list[dict[str, Any]] = []
        self.vocab_size: int | None = None
        self.input_bytes = 0

    def _note(self, stage: str, name: str, cached: bool, reason: str) -> None:
        self.stages.append({"stage": stage, "name": name, "cached": cached, "reason": reason})

    def _run(self, jobs: list[Job]) -> list[Output]:
        outputs = [self._cache.look(job) for job in jobs]
        for output in outputs:
            self._note(output.job.stage, output.job.label, output.cached, output.reason)
        if self._execute and outputs:
            self._execute(outputs)
        return outputs

    def _there(self, *outputs: Output) -> bool:
        return self._execute is not None or all(output.cached for output in outputs)

    def dataset(self) -> Dataset | None:
        recipe = self._recipe
        # First, so that a tokenizer that cannot be had costs no hours of cleaning.
        adoption = tokenizer.pretrained_job(recipe) if recipe.tokenizer.kind == "pretrained" else None
        reads = self._clean()
        cleaned = self._ordered(reads)
        if recipe.data.dedup == "near":
            signatures = self._run([minhash.job(unit.output) for unit in cleaned])
            cleaned = [replace(unit, signatures=own) for unit, own in zip(cleaned, signatures, strict=True)]
        (fates,) = self._run([dedup.job(recipe.data, cleaned, recipe.name)])
        results = dedup.results(fates, cleaned) if self._there(fates, *(unit.output for unit in cleaned)) else None
        if results:
            self._require_training_text(results)

        vocabulary = None
        if job := adoption or (results and tokenizer.training_job(recipe, results)):
            (vocabulary,) = self._run([job])
        else:
            self._note("tokenizer", "tokenizer", False, "its training text may change")
        if vocabulary is None or not self._there(vocabulary):
            for unit in cleaned:
                self._note(
                    "pack",
                    unit.output.job.label,
                    False,
                    "the tokenizer may change" if unit.output.cached else unit.output.reason,
                )
            return None
        self.vocab_size = vocabulary.counts["vocab_size"]

        packing = {source.name: pack.settings(source, recipe.data.bos) for source in recipe.data.sources}
        if results is None:
            for unit in cleaned:
                self._foresee_pack(unit.output, vocabulary, packing[unit.output.job.source])
            return None
        packs = self._run([pack.job(unit, vocabulary, packing[unit.cleaned.job.source]) for unit in results])
        if not self._there(*packs):
            return None
        return Dataset(
            tokenizer=self._workspace.relative(vocabulary.folder),
            vocab_size=vocabulary.counts["vocab_size"],
            validation_share=fates.counts["validation_share"],
            sources={name: self._summary(read, results, packs) for name, read in reads.items()},
        )

    def _listing(self, source: Source) -> Listing:
        if source.language:
            language.check(source.language, source.name)
        if self._pinned is None:
            return list_source(source, self._recipe, self._workspace)
        pinned = self._pinned.sources[source.name]
        if source.hub:
            source = source.model_copy(update={"hub": source.hub.model_copy(update={"revision": pinned.commit})})
        return list_source(source, self._recipe, self._workspace).only({file.name for file in pinned.files})

    def _clean(self) -> dict[str, _Read]:
        reads = {source.name: _Read(self._listing(source), [], []) for source in self._recipe.data.sources}
        whole = [read for read in reads.values() if not read.listing.source.max_documents]
        for read in whole:
            read.units.extend(units(read.listing, self._workspace))
        outputs = iter(self._run([job for read in whole for job in self._clean_jobs(read, read.units)]))
        for read in whole:
            read.outputs.extend(islice(outputs, len(read.units)))
        for read in reads.values():
            if limit := read.listing.source.max_documents:
                self._clean_until(limit, read, units(read.listing, self._workspace))
            if self._there(*read.outputs):
                _require_documents(read)
            self.input_bytes += sum(output.job.size for output in read.outputs)
        return reads

    def _clean_jobs(self, read: _Read, some: list[Unit]) -> list[Job]:
        source, folder = read.listing.source, self._recipe.folder
        chosen = clean.settings(source, folder)
        return [clean.job(source, unit, chosen, folder) for unit in some]

    def _clean_until(self, limit: int, read: _Read, pending: Iterator[Unit]) -> None:
        """In waves no larger than is sure to be needed, judging by the largest unit so far."""
        kept = largest = 0
        while kept < limit:
            wave = list(islice(pending, max(1, min(self._workers, (limit - kept) // largest)) if largest else 1))
            if not wave:
                return
            for unit, output in zip(wave, self._run(self._clean_jobs(read, wave)), strict=True):
                if kept < limit:  # what a wave overshoots is left out, or the counts would depend on the workers
                    read.units.append(unit)
                    read.outputs.append(output)
                    if not self._there(output):
                        return
                    largest = max(largest, output.counts["kept"])
                    kept += 0 if unit.grouped else output.counts["kept"]

    def _ordered(self, reads: dict[str, _Read]) -> list[Cleaned]:
        cleaned: list[Cleaned] = []
        first = 0
        for read in reads.values():
            places = {name: place for place, name in enumerate(read.listing.urls, first)}
            first += len(places)
            for unit, output in zip(read.units, read.outputs, strict=True):
                cleaned.append(Cleaned(output, {part.file_id: places[part.name] for part in reversed(unit.parts)}))
        return cleaned

    def _require_training_text(self, results: list[Sorted]) -> None:
        for source in self._recipe.data.sources:
            own = [unit for unit in results if unit.cleaned.job.source == source.name]
            if not any(unit.counts["train"] for unit in own):
                dropped = sum((Counter(unit.counts["dropped"]) for unit in own), Counter[str]())
                dropped["held out by data.validation"] = (
                    sum(unit.cleaned.counts["kept"] for unit in own) - dropped.total()
                )
                raise InputError(f"source {source.name!r} has nothing left to train on: {_tally(+dropped)}")

    def _foresee_pack(self, cleaned: Output, vocabulary: Output, chosen: dict[str, Any]) -> None:
        """In a dry run, before the drop lists are known."""
        for folder, before in self._cache.earlier("pack", cleaned.job.label):
            same = before["inputs"] == pack.inputs(cleaned, before["inputs"][pack.FATES], vocabulary)
            if same and before["settings"] == chosen and not self._cache.damage(folder):
                return self._note("pack", cleaned.job.label, True, f"unchanged, unless {pack.FATES} changes")
        return self._note(
            "pack", cleaned.job.label, False, "it is not packed so yet" if cleaned.cached else cleaned.reason
        )

    def _summary(self, read: _Read, results: list[Sorted], packs: list[Output]) -> PreparedSource:
        name = read.listing.source.name
        parts = {part.name: part for unit in read.units for part in unit.parts}
        names = {part.file_id: part.name for part in parts.values()}
        dropped: Counter[str] = Counter()
        examples: dict[str, list[Example]] = {}
        own = [unit.counts for unit in results if unit.cleaned.job.source == name]
        for counts in [output.counts for output in read.outputs] + own:
            dropped.update(counts["dropped"])
            for reason, found in counts["examples"].items():
                more = [Example(**(example | {"file": names[example["file"]]})) for example in found]
                examples[reason] = (examples.get(reason, []) + more)[: clean.EXAMPLES]
        packs = [output for output in packs if output.job.source == name]
        splits = {
            side: Split(
                shards=[
                    Shard(path=self._workspace.relative(output.folder / f"{side}.arrow"), **output.counts[side])
                    for output in packs
                    if side in output.counts
                ]
            )
            for side in pack.SIDES
        }
        return PreparedSource(
            files=[InputFile(name=name, content=parts[name].content) for name in sorted(parts)],
            commit=read.listing.commit,
            read=sum(output.counts["read"] for output in read.outputs),
            dropped=dict(dropped),
            examples=examples,
            unknown_tokens=sum(output.counts["unknown_tokens"] for output in packs),
            **splits,
        )


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())


def _require_documents(read: _Read) -> None:
    if any(output.counts["kept"] for output in read.outputs):
        return
    dropped, languages = (
        sum((Counter(o.counts[key]) for o in read.outputs), Counter[str]()) for key in ("dropped", "other_languages")
    )
    names = list(read.listing.urls)
    where = ", ".join(names[:3]) + (", …" if len(names) > 3 else "")
    why = f"all were dropped ({_tally(dropped)})" if dropped else "there are none"
    found = f". The languages there: {', '.join(code for code, _ in languages.most_common(30))}" if languages else ""
    raise InputError(f"source {read.listing.source.name!r} gives no documents from {where}: {why}{found}")
