"""The earlier runs that a run's weights descend from, or that it is judged against, and how they split their text.

What one of them held out must not be trained on, and what one of them trained on must not be held out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ...recipes.model import PretrainedConfig
from ...recipes.schema import Recipe
from ...storage import files
from ...storage.damage import skipping_damaged
from ...storage.formats import manifest, shards
from ...storage.formats.dataset import Shard
from ...storage.formats.export import ExportManifest, is_export
from ...storage.run.documents import Document
from ...storage.run.folder import Run
from ...storage.run.provenance import Parent
from ...storage.workspace import Workspace


def starting_run(recipe: Recipe, workspace: Workspace) -> Run | None:
    """Return the workspace's run that a recipe starts from, whether it names that run or an export of it."""
    name = recipe.model.path if isinstance(recipe.model, PretrainedConfig) else recipe.model.init_from
    if name is None:
        return None
    if "/" not in name and (run := workspace.run(name)).exists():
        return run
    folder = recipe.locate(name)
    return _exported_by(manifest.require(folder, ExportManifest), workspace) if is_export(folder) else None


def _exported_by(export: ExportManifest, workspace: Workspace) -> Run | None:
    return workspace.find(Parent(name=export.run.name, uid=export.run.uid, step=export.run.step))


def _with_earlier_starts(run: Run | None, workspace: Workspace) -> Iterator[Run]:
    """Yield a run, the run that it started from, and so on, as far as the workspace has them."""
    while run:
        yield run
        # The champions that it went on from may have text that it has not. The retired ones are many, and have none.
        continued = workspace.find(run.manifest.continues)
        while continued and continued.retirement.read() is None:
            with skipping_damaged():  # as if it had been deleted: its successor has kept its held-out text
                continued.dataset()
                continued.held_out.read()
                yield continued
            continued = workspace.find(continued.manifest.continues)
        if reference := run.manifest.start or run.manifest.after:
            run = workspace.find(reference)
        elif run.has_init_model() and is_export(run.init_model_path):
            run = _exported_by(manifest.require(run.init_model_path, ExportManifest), workspace)
        else:
            return


@dataclass(frozen=True)
class Ancestry:
    """The ancestors that had the same task, nearest first. Another task stores the same text under another hash."""

    runs: list[Run]
    is_refresh: bool = False
    """Whether the first is a champion, whose text decides what is old and what is new."""

    @classmethod
    def of(cls, recipe: Recipe, workspace: Workspace, champion: Run | None = None) -> "Ancestry":
        lines = (_with_earlier_starts(run, workspace) for run in (champion, starting_run(recipe, workspace)))
        runs = {run.name: run for line in lines for run in line if run.manifest.given.get("task") == recipe.task}
        return cls(list(runs.values()), champion is not None)

    @classmethod
    def pinned_by(cls, run: Run) -> "Ancestry":
        """Return what is left of the ancestry under which a run's data was prepared."""
        runs = map(Workspace(run.store).run, run.dataset().ancestors)
        return cls([ancestor for ancestor in runs if ancestor.exists()], run.manifest.champion is not None)

    def shards(self, *splits: str, champions_only: bool = False) -> list[Shard]:
        """Return the shards of these splits that the cache still has: of all ancestors, or of the first one's model."""
        by_path = {
            shard.path: shard
            for run in self.runs
            if not champions_only or run.model_name == self.runs[0].model_name
            for source in run.dataset().sources.values()
            for split in splits
            for shard in source.splits[split].shards
        }
        return shards.existing(list(by_path.values()), self.runs[0].store)

    def before_rules(self, version: int) -> "Ancestry":
        """Return the ancestors whose data was prepared by an earlier `rules_version`."""
        return Ancestry([run for run in self.runs if run.dataset().rules_version < version])

    @cached_property
    def kept_documents(self) -> list[Document]:
        """The held-out text that the runs have kept, which is there even if their shards are not."""
        return [document for run in self.runs for document in run.held_out.read() or ()]

    def digest(self) -> str:
        """Return a hash of all that decides the splits, for a cache key."""
        paths = [[shard.path for shard in self.shards(split)] for split in ("train", "validation", "test")]
        return files.digest([paths, [document.hash for document in self.kept_documents]])[:12]
