"""The cache of the data stage: immutable folders at `cache/STAGE/SOURCE-KEY`, where the key hashes what made them."""

import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

from filelock import FileLock

from ..errors import KilnError
from ..recipes.fields import JsonDict
from ..recipes.syntax import flatten
from . import files
from .formats import manifest
from .formats.manifest import Manifest
from .store import Store
from .workspace import Workspace

CLEAN_STAGES = ("clean", "boilerplate", "select")
"""The stages whose outputs hold a source's documents."""
STAGES = (
    *CLEAN_STAGES,
    "lines",
    "classifier",
    "score",
    "dedup",
    "tokenizer",
    "pack",
    "benchmark",
    "overlap",
    "reference",
)

Counts = TypeVar("Counts")
"""What a stage reports of one output, as JSON."""


class StageManifest(Manifest):
    """The manifest of a cached output. `kind` is the stage; `counts` is what its job returned."""

    version: int
    label: str
    inputs: dict[str, str]
    settings: JsonDict
    counts: Any


@dataclass(frozen=True)
class Job(Generic[Counts]):
    """One piece of a stage's work, and the unit of caching."""

    stage: str
    version: int
    """Raised whenever the stage would make something else of the same inputs."""
    source: str
    """The start of the output folder's name."""
    label: str
    """The job's name in messages. The last output with the same label explains why there is work to do."""
    inputs: dict[str, str]
    """The digest of each input, in order. The names serve only in messages, so renaming a file changes no key."""
    settings: JsonDict
    make: Callable[[Path], Counts]
    """Does the work: fills an empty folder, and returns the counts."""
    size: int = 0
    """The bytes of input, for scheduling and the progress bar."""
    reads_local_files: bool = False
    """Whether it needs files of this machine that lie outside the workspace."""

    @cached_property
    def key(self) -> str:
        return files.digest([self.stage, self.version, list(self.inputs.values()), self.settings])[:12]


@dataclass(frozen=True)
class Output(Generic[Counts]):
    """A job's output folder, which may still have to be built."""

    job: Job[Counts]
    store: Store
    location: str
    """The folder's key in the store."""
    made: StageManifest | None
    """The output's manifest; None until it is built."""
    reason: str
    """Why it must be built, or `unchanged`."""
    rebuild: bool = False

    def fetch(self, name: str) -> Path:
        """Return one of the folder's files, downloading it if need be. Open it at once: it may be evicted later."""
        return self.store.fetch(f"{self.location}/{name}")

    def fetcher(self, name: str = "") -> Callable[[], Path]:
        """Return a function that fetches a file, or the folder. A worker is sent this, and not the whole job."""
        return partial(self.store.fetch, f"{self.location}/{name}" if name else self.location)

    @property
    def cached(self) -> bool:
        return self.made is not None

    @property
    def manifest(self) -> StageManifest:
        assert self.made is not None
        return self.made

    @property
    def counts(self) -> Counts:
        counts: Counts = self.manifest.counts
        return counts

    def build(self) -> bool:
        """Run the job. Return False if the output was there, or another process built it while this one waited."""
        if self.cached:
            return False
        job = self.job
        with FileLock(self.store.path(f"cache/{job.stage}/.locks/{job.key}")):
            if not self.rebuild and manifest.check(self.store, self.location) is None:
                return False
            with self.store.publish(self.location) as staging_dir:
                made = StageManifest(
                    kind=job.stage,
                    version=job.version,
                    label=job.label,
                    inputs=job.inputs,
                    settings=job.settings,
                    counts=job.make(staging_dir),
                )
                manifest.write(staging_dir, made)
        return True


def all_built(outputs: Iterable[Output[Any]]) -> bool:
    """Whether all of these outputs exist. Only a dry run leaves any unbuilt."""
    return all(output.cached for output in outputs)


def cache_key_of(location: str) -> str:
    """Return the cache key in an output's location."""
    return location.rpartition("-")[2]


class Cache:
    """Looks up jobs' outputs. Each stage's folder is listed once, and an unchanged manifest is never read twice."""

    def __init__(self, workspace: Workspace, *, rebuild: bool = False) -> None:
        self._workspace = workspace
        self._store = workspace.store
        self._rebuild = rebuild
        self._locations: dict[str, dict[str, str]] = {}
        self._present: set[str] = set()  # so that a bucket is not asked for each output that is still to be made
        self._by_label: dict[str, dict[str, list[tuple[str, StageManifest]]]] = {}

    def locations(self, stage: str) -> list[str]:
        """Return the locations of a stage's outputs."""
        return self._store.list(f"cache/{stage}", "[!.]*")

    def leftovers(self, stage: str) -> list[str]:
        """Return the locations of the folders that a stage's interrupted jobs left behind."""
        return [key for key in self._store.leftovers(f"cache/{stage}") if not key.endswith("/.locks")]

    def manifest(self, location: str) -> StageManifest | None:
        return manifest.read(manifest.fetch(self._store, location), StageManifest, self._workspace.stat_cache)

    def _by_key(self, stage: str) -> dict[str, str]:
        if stage not in self._locations:
            self._locations[stage] = {cache_key_of(location): location for location in self.locations(stage)}
            self._present.update(self._locations[stage].values())
        return self._locations[stage]

    def with_label(self, stage: str, label: str) -> list[tuple[str, StageManifest]]:
        """Return the location and manifest of each output with this label, newest first."""
        if stage not in self._by_label:
            present = (location for location in self._by_key(stage).values() if location in self._present)
            outputs = [(location, made) for location in present if (made := self.manifest(location))]
            self._by_label[stage] = {}
            for location, made in sorted(outputs, key=lambda output: -output[1].created):
                self._by_label[stage].setdefault(made.label, []).append((location, made))
        return self._by_label[stage].get(label, [])

    def lookup(self, job: Job[Counts]) -> Output[Counts]:
        """Return the job's output: whether it is cached and, if not, why. Nothing is built or written."""
        prefix = f"cache/{job.stage}/{files.slug(job.source)}"
        location = self._by_key(job.stage).setdefault(job.key, f"{prefix}-{job.key}")
        if self._rebuild:
            return Output(job, self._store, location, None, "--rebuild was given", rebuild=True)
        if location in self._present and self._store.exists(location):
            corruption = self._workspace.find_corruption(location)
            made = None if corruption else self.manifest(location)
            return Output(job, self._store, location, made, corruption or "unchanged")
        # Only outputs with the same prefix: another recipe's dedup, or another kind of tokenizer, explains nothing.
        earlier = [made for place, made in self.with_label(job.stage, job.label) if place.rpartition("-")[0] == prefix]
        return Output(job, self._store, location, None, _describe_changes(earlier[0], job) if earlier else "new")

    def built(self, outputs: list[Output[Counts]]) -> list[Output[Counts]]:
        """Return one stage's outputs, which have just been built, with their manifests."""
        new = [output.location for output in outputs if not output.cached]
        self._store.prefetch_manifests(new)
        self._present.update(new)

        def with_manifest(output: Output[Counts]) -> Output[Counts]:
            folder = manifest.fetch(self._store, output.location)
            return replace(output, made=manifest.require(folder, StageManifest, self._workspace.stat_cache))

        return [output if output.cached else with_manifest(output) for output in outputs]


def _listed(items: list[str]) -> str:
    """Return `a`, `a and b`, or `a and 5 more`."""
    return " and ".join(items) if len(items) <= 2 else f"{items[0]} and {len(items) - 1:,} more"


def _shown(value: object) -> str:
    """Return a setting's value as a recipe would write it."""
    if isinstance(value, list):
        return _listed([_shown(item) for item in value]) or "nothing"
    if isinstance(value, str):
        return textwrap.shorten(value, 40, placeholder="…") if value.strip() else repr(value)
    return "none" if value is None else str(value).lower()


def _describe_changes(earlier: StageManifest, job: Job[Any]) -> str:
    """Say in one sentence why a job differs from an earlier one. Only the nearest cause is given."""
    if earlier.version != job.version:
        return "this version of lmkiln does this stage differently"
    old = flatten(earlier.settings)
    new = flatten(job.settings)
    if keys := [key for key in old | new if old.get(key) != new.get(key)]:
        if len(keys) > 1:
            return f"{_listed(keys)} changed"
        before, after = (_shown(settings[keys[0]]) if keys[0] in settings else "its default" for settings in (old, new))
        return f"{keys[0]} changed from {before} to {after}"
    added = [name for name in job.inputs if name not in earlier.inputs]
    gone = [name for name in earlier.inputs if name not in job.inputs]
    for names, state in ((added, "new"), (gone, "gone")):
        if names:
            return f"{_listed(names)} {'is' if len(names) == 1 else 'are'} {state}"
    changed = [name for name, digest in job.inputs.items() if earlier.inputs[name] != digest]
    return f"{_listed(changed or ['the order of its inputs'])} changed"


def labelled_inputs(digests: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Turn (label, digest) pairs into a job's inputs. A label that comes twice, as for a changed file, is numbered."""
    inputs: dict[str, str] = {}
    for label, digest in digests:
        inputs[f"{label} ({len(inputs)})" if label in inputs else label] = digest
    return inputs


def keys_of(outputs: Iterable[Output[Any]]) -> dict[str, str]:
    """Return other jobs' outputs as a job's inputs."""
    return labelled_inputs((output.job.label, output.job.key) for output in outputs)


def job_of_existing_output(store: Store, location: str, source: str) -> Job[Any]:
    """Rebuild a job from an intact output's manifest. The job finds that output, but cannot make it again."""
    folder = manifest.fetch(store, location)
    made = manifest.require(folder, StageManifest)

    def make(_: Path) -> NoReturn:
        raise KilnError(f"{folder} was damaged while it was in use; run again")

    _, colon, unit = made.label.partition(": ")
    label = f"{source}: {unit}" if colon else made.label
    return Job(made.kind, made.version, source, label, made.inputs, made.settings, make)
