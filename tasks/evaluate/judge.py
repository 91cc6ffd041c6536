"""Judging a refresh: whether the challenger that it trained replaces the champion."""

from collections.abc import Callable

from ...modeling.inference import TrainedModel
from ...storage.formats.dataset import file_id
from ...storage.run.documents import Document
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..runs import held_out
from ..runs.lineage import Gain, Scores, Verdict
from .exam import Comparison, Exam, Losses, compare
from .harm import FileScreen


def _held_out_texts(run: Run, champion: Run) -> tuple[list[Document], list[Document]]:
    """Return the old and the new held-out text. The old is the champion's, and any source with `split: validation`."""
    kept = held_out.kept_by(run)
    sources = run.dataset().sources
    fixed = [sources[source.name] for source in run.recipe().data.sources if source.split == "validation"]
    fixed_files = {file.id for source in fixed for file in source.files}
    old = held_out.distinct([*held_out.kept_by(champion), *(own for own in kept if own.file in fixed_files)])
    old_hashes = {document.hash for document in old}
    new_files = set(map(file_id, run.manifest.new.values()))
    return old, [document for document in kept if document.file in new_files and document.hash not in old_hashes]


def judge(run: Run, load_challenger: Callable[[str], TrainedModel]) -> Verdict:
    """Score a run's final model, which is loaded on the given device, and its champion on the same held-out text."""
    assert run.manifest.champion is not None
    champion = Workspace(run.store).existing_run(run.manifest.champion)
    recipe = run.recipe()
    old, new = _held_out_texts(run, champion)
    exam = Exam(run, {"old": old, "new": new}, keep_cut=recipe.model.context == champion.recipe().model.context)
    screen = FileScreen(run, old, new) if recipe.refresh.screen else None

    model = TrainedModel.from_export(champion.fetch_export(), exam.device)
    before = {name: exam.losses(model, name) for name in ("old", "new")}
    if screen:
        screen.score_champion(model)
    del model
    model = load_challenger(exam.device)
    after = {name: exam.losses(model, name) for name in before}
    if screen:
        screen.score_challenger(model)

    on_old = compare(before["old"], after["old"])
    if on_old is None:
        return Verdict(promoted=False, reason="none of the champion's held-out text could be scored")
    on_all = compare(Losses.joined([*before.values()]), Losses.joined([*after.values()]))
    groups = {"all": on_all, "old": on_old, "new": compare(before["new"], after["new"])}
    follows_new_stage = len({own.manifest.after.uid for own in (run, champion) if own.manifest.after}) > 1
    return _decide(run, {name: own for name, own in groups.items() if own}, screen, follows_new_stage)


def _decide(run: Run, groups: dict[str, Comparison], screen: FileScreen | None, follows_new_stage: bool) -> Verdict:
    """Promote a challenger that has gained on all the text, has not forgotten the old, and has learnt no harmful file.

    A stage that follows a new champion of the stage before brings that one's gain, so it need only be no worse.
    """
    rules = run.recipe().refresh
    gain = groups["all"].difference
    old = groups["old"]
    improved = gain.sign() > 0 if rules.promote == "significant" else gain.value > 0
    forgot = old.second > old.first * (1 + rules.tolerance)
    surely_forgot = forgot and old.difference.sign() < 0
    harmful = screen.mismatched() if screen else {}
    if screen and surely_forgot and not harmful:
        harmful = screen.blamed_for(old)
    is_better = gain.sign() >= 0 and not surely_forgot if follows_new_stage else improved and not forgot

    low, high = gain.interval()
    changes = ", ".join(f"{name} {own.first:.4f} -> {own.second:.4f}" for name, own in groups.items())
    bounds = "too little text for an interval" if low is None else f"95% interval {low:.4f} to {high:.4f}"
    clauses = [f"validation loss: {changes}", f"a gain of {gain.value:.4f} ({bounds})"]
    if harmful:
        clauses.append("it has learnt files that do harm")
    elif is_better and follows_new_stage:
        clauses.append("it follows the new champion of the stage before, and is no worse")
    elif gain.value > 0 and forgot:
        clauses.append(f"that on the old text rose by more than refresh.tolerance, {rules.tolerance:g} of it")
    elif gain.value > 0 and not improved:
        clauses.append("that may be chance, and `refresh.promote: lower` would accept it")
    if run.manifest.new and "new" not in groups:
        clauses.append("no new text was held out, so only the old was scored")
    return Verdict(
        promoted=is_better and not harmful,
        reason="; ".join(clauses),
        scores=Scores(
            champion={name: own.first for name, own in groups.items()},
            challenger={name: own.second for name, own in groups.items()},
        ),
        gain=Gain(difference=gain.value, low=low, high=high),
        harmful_files=harmful,
    )
