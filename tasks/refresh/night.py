"""One night's refresh of a recipe: for its model and each later stage, train what is due, and record the outcome."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from ...errors import BadFile, FileChanged, InputError, KilnError
from ...recipes.model import PretrainedConfig
from ...recipes.schema import Recipe
from ...storage.formats.dataset import NEW_SUFFIX, Dataset
from ...storage.run.folder import Run
from ...storage.run.provenance import Challenge, Provenance
from ...storage.workspace import Workspace
from ..data.ancestry import Ancestry
from ..data.prepare import Prepared, prepare
from ..data.sources import SourceSelection
from ..runs import held_out, lineage
from ..runs.check import Part, check, check_stages
from ..runs.create import create_run
from ..runs.lineage import RefreshOutcome, Verdict, WorkIsDue
from ..runs.restore import restore_shards
from ..runs.spec import RunSpec, resolve, resolve_new, resolve_stored
from . import challenger, retention
from .new_files import NewFiles, find_new_files
from .new_text import NewText
from .noise import find_noise
from .pool import Pool, least_tokens, untried_tokens

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    """The parts of a refresh that take a server or a GPU. This class only looks, and raises WorkIsDue for them."""

    workspace: Workspace

    def prepare(self, recipe: Recipe, selections: dict[str, SourceSelection], ancestry: Ancestry) -> Prepared:
        """Run the data stage."""
        dry_run = prepare(recipe, self.workspace, None, selections=selections, ancestry=ancestry)
        if dry_run.dataset is None:
            raise WorkIsDue
        return dry_run

    def check(self, spec: RunSpec) -> None:
        """Refuse a new run that could not be trained."""
        raise WorkIsDue

    def train(self, spec: RunSpec) -> None:
        """Take a run to its end. If it is new, prepare its data and create it first."""
        raise WorkIsDue


def check_refresh(recipe: Recipe, workspace: Workspace, parts: Part = Part.ALL) -> RunSpec:
    """Return the spec for a refresh, or store why it cannot start. Without a champion, it is checked as any run is.

    The caller holds the recipe's `flow_lease`.
    """
    with lineage.recording_failure(recipe.name, workspace):
        for source in (source for stage in recipe.stages() for source in stage.data.sources):
            if source.name.endswith(NEW_SUFFIX):
                raise InputError(f"source {source.name!r}: a refresh keeps names that end in {NEW_SUFFIX!r} for itself")
        if workspace.champion(recipe.name) is None:
            return check_stages(resolve(recipe, workspace), parts)[0]
        # A challenger is checked once it is due. Until then a new file that cannot be read is only set aside.
        specs = [RunSpec(stage, stage, workspace.run(stage.name), workspace, is_new=True) for stage in recipe.stages()]
        for spec in specs:
            check(spec, parts & (Part.DATA_PACKAGES | Part.TRAINING_PACKAGES))
        return specs[0]


def retry_files(recipe: Recipe, workspace: Workspace) -> None:
    """Have the next refresh look again at the files that were set aside, and at the text that was tried in vain."""
    for stage in recipe.stages():
        Pool(stage.name, workspace).retry()


def refresh_stages(recipe: Recipe, work: Work) -> Iterator[tuple[Run, RefreshOutcome]]:
    """Refresh each stage in turn. Yield its outcome, with its new run or else its champion.

    The caller holds the recipe's `flow_lease`.
    """
    workspace = work.workspace
    earlier: Run | None = None
    done = ""
    for stage, stage_name in zip(recipe.stages(), [None, *(stage.name for stage in recipe.then)], strict=True):
        with lineage.recording_failure(recipe.name, workspace, done and f"{done}then {stage.name}: "):
            run, outcome = _ModelRefresh(stage, stage_name, earlier, work).run()
        lineage.record_outcome(stage.name, workspace, outcome)
        yield run, outcome
        earlier = workspace.champion(stage.name)
        done += f"{stage.name}: {outcome.outcome}; "


def outcome_of(run: Run, verdict: Verdict, recipe: Recipe) -> RefreshOutcome:
    """Return a challenger's verdict as an outcome. The text of one that is declined goes on waiting."""
    outcome = RefreshOutcome(
        outcome="promoted" if verdict.promoted else "declined",
        new_files=list(run.manifest.new),
        **verdict.model_dump(include={"reason", "scores", "gain"}),
    )
    challenge = run.manifest.challenge
    if challenge and challenge.changes:
        outcome.reason = f"it was trained anew, since {', '.join(challenge.changes)} changed; {outcome.reason}"
    if challenge and run.manifest.champion and not verdict.promoted:
        learnt_tokens = challenger.pace_of(Workspace(run.store).run(run.manifest.champion)).tokens
        outcome.note_waiting(challenge.new_tokens, least_tokens(recipe, learnt_tokens))
    return outcome


class _ModelRefresh:
    """The refresh of one model. A later stage starts from `earlier`, the champion of the stage before."""

    def __init__(self, recipe: Recipe, stage: str | None, earlier: Run | None, work: Work) -> None:
        self._name = recipe.name
        self._stage = stage
        self._earlier = earlier
        self._workspace = work.workspace
        self._work = work
        start_key = "model.path" if isinstance(recipe.model, PretrainedConfig) else "model.init_from"
        self._recipe = recipe.with_values({start_key: earlier.name}) if earlier else recipe
        self._pool = Pool(recipe.name, work.workspace)
        self._failed_tonight: set[str] = set()
        self._present: set[str] | None = None  # the names of the sources' files, once they are listed
        self._outcome = RefreshOutcome(outcome="skipped", reason="there is nothing new")

    def run(self) -> tuple[Run, RefreshOutcome]:
        """Finish any run that has work left, or else start one if it is due."""
        self._pool.follow(self._recipe)
        self._pool.take_verdicts()
        last = self._train_first() if self._workspace.champion(self._name) is None else self._challenge()
        retention.clear_away(self._name, self._recipe.refresh.keep, self._pool, self._workspace)
        run = last or self._workspace.champion(self._name)
        assert run is not None
        return run, self._with_set_aside_files()

    def _origin(self) -> Provenance:
        """Return the place of the model's next run. A stage takes the number of the run that it follows, if it can."""
        generation = self._workspace.next_generation(self._name)
        origin = Provenance(model_name=self._name, generation=generation)
        if self._earlier:
            origin.generation = max(generation, self._earlier.manifest.generation)
            origin.stage = self._stage
            origin.after = self._earlier.as_parent()
        return origin

    def _resumable(self) -> Run | None:
        """Return the model's unfinished run. One that cannot go on as it began is abandoned, and its text waits."""
        run = lineage.unfinished(self._name, self._workspace)
        if run is None:
            return None
        if changes := challenger.recipe_changes(self._recipe, run):
            lineage.abandon(run, f"{', '.join(changes)} changed")
            return None
        try:
            restore_shards(run, self._workspace)
        except InputError:
            lineage.abandon(run, "its data was lost")
            return None
        return run

    def _train_first(self) -> Run:
        """Train the run that makes the first champion."""
        if self._earlier is None:
            spec = resolve(self._recipe, self._workspace)
        elif run := self._resumable():
            spec = resolve_stored(run, self._recipe)
        else:
            origin = self._origin()
            name = challenger.next_name(self._name, origin.generation, self._workspace)
            spec = resolve_new(self._recipe.with_values({"name": name}), self._workspace, origin)
            self._work.check(spec)
        self._work.train(spec)
        self._outcome = RefreshOutcome(outcome="first", reason="there was no model yet")
        return spec.run

    def _challenge(self) -> Run | None:
        """Train a challenger if one is due, and again without any files that prove harmful. Return the last."""
        last = None
        run = self._resumable()
        while run := run or self._create_if_due():
            verdict = self._train(run)
            self._pool.take_verdicts()
            self._outcome = outcome_of(run, verdict, self._recipe)
            if verdict.promoted:
                self._pool.hold([])
            if not verdict.harmful_files:
                return run
            last, run = run, None
        return last

    def _train(self, run: Run) -> Verdict:
        try:
            self._work.train(resolve_stored(run, self._recipe))
        except KilnError:
            attempt = run.last_attempt()
            if attempt is None or attempt.read().ended != "diverged":
                raise
            # Decline it, or every later refresh would resume it and diverge on the same files.
            with run.lease.hold():
                Verdict(promoted=False, reason=f"it diverged: {attempt.ending().message}").write(run)
        verdict = Verdict.read(run)
        assert verdict is not None
        return verdict

    def _files_gone_unlearnt(self) -> list[str]:
        """Return the files that were waiting at the last refresh, and that the sources no longer have."""
        were_waiting = self._workspace.last_refresh(self._name).read({}).get("waiting_files", [])
        return [] if self._present is None else [name for name in were_waiting if name not in self._present]

    def _with_set_aside_files(self) -> RefreshOutcome:
        """Complete the outcome. A night that has found harmful files, and trained nothing, has declined them."""
        outcome = self._outcome
        files = self._pool.record.set_aside
        if gone := self._files_gone_unlearnt():
            outcome.reason += f"; {len(gone):,} waiting file(s), such as {gone[0]}, went before they could be learnt"
        outcome.unreadable_files = {file.name: file.evidence for file in files if file.is_unreadable}
        outcome.evidence = {file.name: file.evidence for file in files if not file.is_unreadable}
        outcome.declined_files = list(outcome.evidence)
        if outcome.outcome == "skipped" and any(not (file.is_reported or file.is_unreadable) for file in files):
            outcome.outcome = "declined"
            outcome.reason = "some of the new files do harm"
        self._pool.update(set_aside=[file.model_copy(update={"is_reported": True}) for file in files])
        return outcome

    def _create_if_due(self) -> Run | None:
        """Create a challenger if the recipe has changed, or enough text has come that was not tried before."""
        champion = self._workspace.champion(self._name)
        assert champion is not None
        _require_judgeable(self._recipe, champion)
        with self._workspace.using_cache():
            found, dataset, text = self._prepare_new_text(champion)
            changes = challenger.recipe_changes(self._recipe, champion)
            tried = self._pool.tried_in_vain(champion, challenger.rules_of(self._recipe))
            least = least_tokens(self._recipe, challenger.pace_of(champion).tokens)
            needed = least - untried_tokens(text, found.contents, tried)
            goes_on = not changes and challenger.can_go_on(self._recipe, champion)
            obstacle = None if goes_on else _obstacle_to_training_anew(found)
            if needed > 0 and (tried or not changes):
                obstacle = _why_waiting(found, text, tried, changes)
            if obstacle:
                self._outcome.note_waiting(text.tokens, max(0, needed))
                if self._outcome.outcome == "skipped":
                    self._outcome.reason = obstacle
                return None
            try:
                return self._create(found, dataset if goes_on else None, text, changes)
            except FileChanged as error:
                self._outcome.reason = f"{error.name} is still being written"
                return None

    def _is_left_out(self, name: str, content: str) -> bool:
        return name in self._failed_tonight or self._pool.is_set_aside(name, content)

    def _prepare_new_text(self, champion: Run) -> tuple[NewFiles, Dataset | None, NewText]:
        """Prepare the old and the new part of each source, again and again until no new file must be set aside."""
        while True:
            found = find_new_files(self._recipe, champion, self._is_left_out, self._workspace)
            self._present = found.names
            self._pool.keep_only(found.left_out)
            if not found.contents:
                self._pool.hold([])
                return found, None, NewText({}, {})
            try:
                dataset = self._prepare(resolve_new(found.recipe, self._workspace).recipe, found.selections, champion)
            except BadFile as error:
                if error.name not in found.contents:
                    raise
                self._failed_tonight.add(error.name)  # by name, since a file that grows has a new hash each time
                if isinstance(error, FileChanged):
                    log.warning("%s is still being written, and waits for the next refresh", error.name)
                else:
                    self._pool.set_aside({error.name: str(error)}, found.contents, is_unreadable=True)
                continue
            text = NewText.of(dataset, self._workspace)
            is_screened = self._recipe.task == "lm" and self._recipe.refresh.screen
            if not (noise := is_screened and find_noise(text.samples, held_out.kept_by(champion))):
                return found, dataset, text
            self._pool.set_aside(noise, found.contents)

    def _prepare(self, recipe: Recipe, selections: dict[str, SourceSelection], champion: Run) -> Dataset:
        prepared = self._work.prepare(recipe, selections, Ancestry.of(self._recipe, self._workspace, champion))
        self._pool.hold(prepared.outputs)
        return prepared.built_dataset

    def _create(self, found: NewFiles, parts: Dataset | None, text: NewText, changes: list[str]) -> Run:
        """Create the run that goes on from the champion on these prepared `parts` or, without them, trains anew."""
        recipe = self._recipe
        origin = self._origin()
        origin.champion = found.champion.name
        origin.new = found.contents
        origin.challenge = Challenge(
            given=recipe.experiment(),
            written=list(recipe.experiment(only_written=True)),
            changes=changes,
            rules=challenger.rules_of(recipe),
            new_tokens=text.tokens,
        )
        name = challenger.next_name(self._name, max(2, origin.generation), self._workspace)
        if parts:
            spec, dataset = challenger.going_on(found, parts, name, origin)
            self._work.check(spec)
        else:
            sources = [own for own in recipe.data.sources if own.name in found.whole_sources or own.split != "train"]
            spec = resolve_new(recipe.with_values({"name": name, "data.sources": sources}), self._workspace, origin)
            self._work.check(spec)
            dataset = self._prepare(spec.recipe, found.whole_sources, found.champion)
        return create_run(spec, dataset, new_text=text.for_the_judge())


def _require_judgeable(recipe: Recipe, champion: Run) -> None:
    """Refuse a refresh whose challenger could not be compared with the champion."""
    stored = champion.recipe()
    if (recipe.task, recipe.data.reverse) != (stored.task, stored.data.reverse):
        raise InputError(
            f"{champion.name} has another task or direction, so it cannot be challenged; use --set name=NEW"
        )
    if not (any(source.split == "validation" for source in recipe.data.sources) or held_out.kept_by(champion)):
        raise InputError(
            f"{champion.name} has no held-out text, so a refresh could not be judged. "
            "Add a source with `split: validation`, of text that it has not learnt"
        )


def _why_waiting(found: NewFiles, text: NewText, tried: list[Run], changes: list[str]) -> str:
    if tried and (text.total or changes):
        differs = f"; the recipe still differs from the champion's in {', '.join(changes)}" if changes else ""
        return f"too little is new since {tried[-1].name} was tried{differs}"
    if text.total or text.is_any_held_out:
        return "there is too little new text so far"
    return "the new files hold no new text to train on" if found.contents else "there is nothing new"


def _obstacle_to_training_anew(found: NewFiles) -> str | None:
    """Say why a run on today's files would lack text that the champion has learnt, if it would."""
    learnt = {file.name for source in found.champion.dataset().sources.values() for file in source.files}
    if lacking := sorted(learnt & found.left_out.keys()):
        return f"a new run needs all of its files, and {lacking[0]} cannot be used as it is now"
    return None if found.whole_sources else "there are no files to train on"
