"""Judging a refresh: whether the challenger that it trained replaces the champion that it started from."""

import numpy as np

from ...modeling.data.batch import Array
from ...modeling.inference import TrainedModel, default_device
from ...storage.run.folder import Run
from ..runs.lineage import Gain, Scores, Verdict
from ..runs.refresh import NEW_SUFFIX
from . import intervals
from .held_out import document_lines, document_numbers

_STRETCH_TOKENS = 256


def _score(model: TrainedModel, run: Run) -> dict[str, Array]:
    """Return for each source's validation text its documents' nats and tokens, (2, N), scaled to the whole split."""
    dataset = run.dataset()
    sets = model.objective.eval_sets(dataset.validation(), run.store, run.recipe().eval.max_tokens)
    losses = {}
    for name, eval_set in sets.items():
        rows = eval_set.examples
        documents = document_numbers(rows["file"].to_numpy(), document_lines(rows, dataset.sources[name]))
        units = documents[eval_set.rows]  # what is paired, for each target
        if intervals.too_few_documents(documents):
            units = np.arange(eval_set.targets) // _STRETCH_TOKENS
        nats = np.bincount(units, model.scorer.losses(eval_set).by_target)
        losses[name] = dataset.sources[name].validation.tokens / eval_set.targets * np.array([nats, np.bincount(units)])
    return losses


def _mean_losses(losses: dict[str, Array]) -> dict[str, float]:
    """Return the loss on `all` the text, on the `old` and on the `new`, where there is any."""
    groups = {
        "all": list(losses.values()),
        "old": [scored for name, scored in losses.items() if not name.endswith(NEW_SUFFIX)],
        "new": [scored for name, scored in losses.items() if name.endswith(NEW_SUFFIX)],
    }
    totals = {group: np.hstack(parts).sum(1) for group, parts in groups.items() if parts}
    return {group: float(nats / tokens) for group, (nats, tokens) in totals.items()}


def judge(run: Run) -> None:
    """Score the run and its champion on the same validation text, and record the verdict.

    The run is promoted if its loss on all the text is lower, as `refresh.promote` asks, and its loss on the old text
    is no more than `refresh.tolerance` higher. The first is not enough: any model learns to predict garbage better
    than one that never saw it.
    """
    recipe = run.recipe()
    device = default_device(recipe.compute)
    before = _score(TrainedModel.from_export(run.fetch_init_model(), device), run)
    after = _score(TrainedModel.from_run(run, device=device), run)
    champion = _mean_losses(before)
    challenger = _mean_losses(after)
    scores = Scores(champion=champion, challenger=challenger)
    if not before:
        Verdict(promoted=False, reason="validation loss: there is none", scores=scores).write(run)
        return

    champion_nats, tokens = np.hstack(list(before.values()))
    challenger_nats, _ = np.hstack(list(after.values()))
    gain = intervals.paired(champion_nats, challenger_nats, tokens)
    low, high = gain.interval()
    improved = gain.sign() > 0 if recipe.refresh.promote == "significant" else gain.value > 0
    forgot = challenger.get("old", 0) > champion.get("old", 0) * (1 + recipe.refresh.tolerance)
    changes = ", ".join(f"{group} {champion[group]:.4f} -> {challenger[group]:.4f}" for group in champion)
    bounds = "too little text for an interval" if low is None else f"95% interval {low:.4f} to {high:.4f}"
    clauses = [f"validation loss: {changes}", f"a gain of {gain.value:.4f} ({bounds})"]
    if gain.value > 0 and forgot:
        clauses.append(f"that on the old text rose by more than refresh.tolerance, {recipe.refresh.tolerance:g} of it")
    elif gain.value > 0 and not improved:
        clauses.append("that may be chance, and `refresh.promote: lower` would accept it")
    if "new" not in champion:
        clauses.append("no new text was held out, so only the old was scored")
    interval = Gain(difference=gain.value, low=low, high=high)
    Verdict(promoted=improved and not forgot, reason="; ".join(clauses), scores=scores, gain=interval).write(run)
