"""Refreshes: continued pretraining of a model's champion on the files that its corpus has gained.

Each source is split in two, its old text and its new. The run reads the new text once, and replays some of the old
against forgetting. `evaluate/judge.py` then decides whether it becomes the champion.
"""

import logging
import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

from ...errors import BadFile, InputError
from ...modeling.optim import defaults
from ...recipes.fields import JsonDict
from ...recipes.model import PretrainedConfig
from ...recipes.schema import Recipe
from ...recipes.source import SourceConfig
from ...storage.cache import StageManifest
from ...storage.files import digest
from ...storage.formats import manifest
from ...storage.formats.dataset import CleanUnit, Dataset, InputFile, PreparedSource, Refinement
from ...storage.run.folder import Provenance, Run
from ...storage.workspace import Workspace
from ..data import clean
from ..data.read.listing import list_source
from ..data.refine import stage as refine
from ..data.sources import FileSubset, SourceSelection
from .check import Part, check, check_stages
from .create import create_run, with_data_of
from .lineage import RefreshOutcome, recording_failure
from .spec import RunSpec, later_stages, resolve, resolve_new

log = logging.getLogger(__name__)

NEW_SUFFIX = " new"
"""Ends the name of the source that holds another one's new files."""


@dataclass
class RefreshPlan:
    """What a refresh would train on: the sources' files today, against those that the champion has seen."""

    champion: Run
    given: Recipe
    sources: list[SourceConfig] = field(default_factory=list)
    """The old and the new part of each training source."""
    selections: dict[str, SourceSelection] = field(default_factory=dict)
    """What to read of each of those parts."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """For each new file to train on: a hash of its content, and of the settings under which it is read."""
    declined_files: list[str] = field(default_factory=list)
    """New files that are left out, since a declined refresh had the same content."""
    unreadable_files: dict[str, str] = field(default_factory=dict)
    """New files that are left out, each with the reason why an earlier refresh could not read it."""

    @property
    def new_files(self) -> list[str]:
        return list(self.fingerprints)

    @cached_property
    def recipe(self) -> Recipe:
        """The recipe to prepare. All old parts come before the new, so that dedup keeps the earlier copy of a text."""
        parts = sorted(self.sources, key=lambda source: source.name.endswith(NEW_SUFFIX))
        held_out = [source for source in self.given.data.sources if source.split != "train"]  # read as they are today
        return with_data_of(self.champion, self.given, parts + held_out)

    def skipped(self) -> RefreshOutcome:
        """Return the outcome of a refresh that had nothing to train on, and so made no run."""
        return RefreshOutcome(
            outcome="skipped",
            reason="the new files hold no new text to train on" if self.new_files else "there is nothing new",
            new_files=self.new_files,
            declined_files=self.declined_files,
            unreadable_files=self.unreadable_files,
        )


def check_refreshable(recipe: Recipe) -> None:
    """Refuse a task or a model that a refresh cannot continue."""
    if recipe.task != "lm" or isinstance(recipe.model, PretrainedConfig):
        raise InputError(
            "a refresh, which is also what a schedule runs, is for `task: lm` on a model that lmkiln builds"
        )


def resolve_and_check_refresh(recipe: Recipe, workspace: Workspace, parts: Part = Part.ALL) -> RunSpec:
    """Return the spec for a refresh, or store why it failed. Without a champion, it is checked as any run is."""
    check_refreshable(recipe)
    with recording_failure(recipe.name, workspace):
        champion = workspace.champion(recipe.name)
        if champion is None:
            return check_stages(resolve(recipe, workspace), parts)[0]
        # The challenger is resolved once its data is known. Until then only the packages can be checked: the model is
        # the champion's, and a new file that cannot be read is set aside.
        spec = RunSpec(recipe, recipe, workspace.run(recipe.name), workspace, is_new=True)
        check(spec, parts & (Part.DATA_PACKAGES | Part.TRAINING_PACKAGES))
        for stage in later_stages(spec, champion):
            check(stage, parts)
        return spec


def _trained_parts(champion: Run, source_name: str) -> list[PreparedSource]:
    """Return the champion's data from one source: its old part and, if it was a refresh itself, its new part."""
    sources = champion.dataset().sources
    return [sources[name] for name in (source_name, source_name + NEW_SUFFIX) if name in sources]


def _comparable_settings(settings: JsonDict, source: SourceConfig) -> JsonDict:
    """Return the clean stage's settings without those that differ from unit to unit, or come from the Hub."""
    ignored = ("max_documents", "format", "documents") if source.hub else ("max_documents", "format")
    return {key: value for key, value in settings.items() if key not in ignored}


def _reusable_outputs(
    parts: list[PreparedSource],
    present_files: list[InputFile] | None,
    source: SourceConfig,
    recipe: Recipe,
    workspace: Workspace,
) -> PreparedSource:
    """Merge the champion's clean outputs, less those that are damaged, were filtered otherwise, or hold a deleted file.

    A changed file keeps its old output too, so after dedup only the lines that were appended to it are new.
    If `present_files` is None, the source was not listed, and no file counts as deleted.
    """
    names_and_hashes = {key for file in present_files or () for key in (file.name, file.content)}
    settings = _comparable_settings(clean.cache_settings(source, recipe) | refine.cache_settings(source), source)

    def is_present(file: InputFile) -> bool:
        return present_files is None or file.name in names_and_hashes or file.content in names_and_hashes

    def is_valid(location: str) -> bool:
        if workspace.find_corruption(location):
            return False
        stored_settings = manifest.require(manifest.fetch(workspace.store, location), StageManifest).settings
        return _comparable_settings(stored_settings, source) == settings

    files: list[InputFile] = []
    units: list[CleanUnit] = []
    for part in parts:
        kept_units = [
            unit
            for unit in part.units
            if all(is_present(part.files[index]) for index in unit.files) and is_valid(unit.folder)
        ]
        kept_indexes = sorted({index for unit in kept_units for index in unit.files})
        new_index = {index: position for position, index in enumerate(kept_indexes, len(files))}
        files += [part.files[index] for index in kept_indexes]
        units += [
            CleanUnit(folder=unit.folder, files=[new_index[index] for index in unit.files]) for unit in kept_units
        ]
    held_out = [chunk for part in parts for chunk in part.held_out_chunks]
    refinement = parts[-1].refinement if units else Refinement()  # which may have had other settings
    update = {"files": files, "units": units, "held_out_chunks": held_out, "refinement": refinement}
    return parts[-1].model_copy(update=update)


def _documents_left(source: SourceConfig, parts: list[PreparedSource]) -> int | None:
    """Return how many more documents `max_documents` allows, or None if there is no limit."""
    duplicates = sum(part.dropped.get(reason, 0) for part in parts for reason in ("duplicate", "near duplicate"))
    refined_away = sum(n for part in parts for reason, n in part.dropped.items() if refine.is_own_reason(reason))
    used = duplicates + refined_away + sum(part.train.documents + part.validation.documents for part in parts)
    return source.max_documents and max(0, source.max_documents - used)


@dataclass(frozen=True)
class _SourceChanges:
    """One source today, against what the champion has seen of it."""

    replay: SourceSelection | None
    """The old text, if any is left: cached clean outputs, and files that must be cleaned again."""
    unseen_files: list[InputFile]
    commit: str | None
    documents_left: int | None
    refinement: Refinement | None


def _compare_source(source: SourceConfig, champion: Run, recipe: Recipe, workspace: Workspace) -> _SourceChanges:
    """Split a source into its old text and its unseen files."""
    parts = _trained_parts(champion, source.name)
    documents_left = _documents_left(source, parts)
    is_full = documents_left == 0
    trained_hashes = {file.content for part in parts for file in part.files}

    def hashes_lost_from(reusable: PreparedSource) -> set[str]:
        return trained_hashes - {file.content for file in reusable.files}

    present_files = None
    commit = None
    # A source that has reached `max_documents` is listed only if some of its old text must be read again.
    if not is_full or hashes_lost_from(_reusable_outputs(parts, None, source, recipe, workspace)):
        listing = list_source(source, recipe.folder, workspace)
        present_files = [InputFile(name=file.name, content=file.content) for file in listing.files(workspace)]
        commit = listing.commit

    replay: SourceSelection | None = None
    refinement = None
    if parts:
        reusable = _reusable_outputs(parts, present_files, source, recipe, workspace)
        refinement = reusable.refinement
        lost_hashes = hashes_lost_from(reusable)
        if names_to_reread := frozenset(file.name for file in present_files or () if file.content in lost_hashes):
            replay = FileSubset(names_to_reread, commit, reusable, refinement)
        elif reusable.units:
            replay = reusable
    unseen_files = [] if is_full else [file for file in present_files or () if file.content not in trained_hashes]
    return _SourceChanges(replay, unseen_files, commit, documents_left, refinement)


def plan_refresh(recipe: Recipe, workspace: Workspace) -> RefreshPlan:
    """Find the new files of a model that has a champion. It lists and hashes files, and prepares nothing."""
    champion = workspace.champion(recipe.name)
    assert champion is not None
    if not (champion.dataset().validation_share or any(source.split == "validation" for source in recipe.data.sources)):
        raise InputError(f"{champion.name} held out no text, so a refresh could not be judged; set data.validation")
    if taken := [source.name for source in recipe.data.sources if source.name.endswith(NEW_SUFFIX)]:
        raise InputError(f"source {taken[0]!r}: a refresh keeps names that end in {NEW_SUFFIX!r} for itself")
    trained_sources = champion.dataset().sources.values()
    workspace.store.prefetch_manifests(unit.folder for source in trained_sources for unit in source.units)
    declined_runs = filter(Run.is_declined, workspace.runs_of(recipe.name))
    declined_hashes = {content for run in declined_runs for content in run.manifest.new.values()}
    set_aside_reasons: dict[str, str] = workspace.unreadable_files(recipe.name).read({})

    plan = RefreshPlan(champion, recipe)
    for source in recipe.data.training_sources:
        changes = _compare_source(source, champion, recipe, workspace)
        if changes.replay is not None:
            plan.sources.append(source)
            plan.selections[source.name] = changes.replay
        settings = [source.format, clean.cache_settings(source, recipe)]
        new_files = {}
        for file in changes.unseen_files:
            fingerprint = digest([file.name, file.content, settings])
            if file.content in declined_hashes:
                plan.declined_files.append(file.name)
            elif fingerprint in set_aside_reasons:
                plan.unreadable_files[file.name] = set_aside_reasons[fingerprint]
            else:
                new_files[file.name] = fingerprint
        if new_files:
            new_part = source.replace(name=source.name + NEW_SUFFIX, max_documents=changes.documents_left)
            plan.sources.append(new_part)
            plan.selections[new_part.name] = FileSubset(frozenset(new_files), changes.commit, None, changes.refinement)
            plan.fingerprints |= new_files
    workspace.stat_cache.save()
    if plan.sources and all(source.name.endswith(NEW_SUFFIX) for source in plan.sources):
        log.warning("none of the champion's text is left among the files and in the cache, so none is replayed")
    return plan


def set_aside(error: BadFile, plan: RefreshPlan, workspace: Workspace) -> None:
    """Leave a new file that cannot be read out of later plans, until it or its source's settings change."""
    log.warning("%s. That file is set aside", error)
    record = workspace.unreadable_files(plan.given.name)
    record.write(record.read({}) | {plan.fingerprints[error.name]: str(error)})


def _weights(recipe: Recipe, dataset: Dataset) -> tuple[dict[str, float], int]:
    """Return the weight of each source that has training text, and the tokens in which the new text is read once."""
    tokens = {name: source.train.tokens for name, source in dataset.sources.items() if source.train.tokens}
    new_tokens = {name: size for name, size in tokens.items() if name.endswith(NEW_SUFFIX)}
    old_weights = {
        source.name: source.weight or tokens[source.name] * source.repeat
        for source in recipe.data.sources
        if source.name in tokens and source.name not in new_tokens
    }
    replay_share = recipe.refresh.replay if old_weights else 0
    total_old_weight = sum(old_weights.values())
    total_new_tokens = sum(new_tokens.values())
    # A weight must be positive, and an old source stays in the run even without replay, to be evaluated.
    weights = {name: max(1e-12, replay_share * weight / total_old_weight) for name, weight in old_weights.items()}
    weights |= {name: (1 - replay_share) * size / total_new_tokens for name, size in new_tokens.items()}
    return weights, math.ceil(total_new_tokens / (1 - replay_share))


def create_refresh(plan: RefreshPlan, dataset: Dataset, workspace: Workspace) -> Run | None:
    """Create a run of one epoch over the new tokens, with old ones replayed. Return None if there are no new tokens."""
    recipe = plan.recipe
    weights, tokens = _weights(recipe, dataset)
    if not tokens:
        return None
    sources = [
        source.replace(weight=weights.get(source.name), repeat=1)
        for source in recipe.data.sources
        if source.name in weights or source.split != "train"
    ]
    # The learning rate depends on the width, which a recipe with `init_from` may leave out.
    shape = plan.champion.recipe().model.replace(init_from=recipe.model.init_from)
    first_lr = defaults.peak_lr(recipe.with_values({"model": shape}))
    generation = 1 + max(run.manifest.generation for run in workspace.runs_of(recipe.name))
    names = (f"{recipe.name}-{number}" for number in count(generation))
    values = {
        "name": next(name for name in names if not workspace.run(name).exists()),
        "seed": recipe.seed + generation,  # or each refresh would replay the same windows
        "data.sources": sources,
        "model.init_from": plan.champion.name,
        "train.tokens": tokens,
        "train.optimizer.kind": recipe.optimizer_kind,
        "train.optimizer.lr": first_lr * recipe.refresh.lr_share,
        "train.schedule.warmup": "auto",
        "train.length_warmup": None,
    }
    new_parts = [source for name, source in dataset.sources.items() if name.endswith(NEW_SUFFIX)]
    new_files = {file.name: file.content for part in new_parts for file in part.files}
    origin = Provenance(model_name=recipe.name, generation=generation, champion=plan.champion.name, new=new_files)
    used = dataset.model_copy(update={"sources": {source.name: dataset.sources[source.name] for source in sources}})
    return create_run(resolve_new(recipe.with_values(values), workspace, origin), used)
