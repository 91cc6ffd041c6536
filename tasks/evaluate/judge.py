"""Judging a refresh: whether the challenger that it trained replaces the champion that it started from."""

from ...storage.run.folder import Run
from ..runs.refresh import NEW_SUFFIX, record_verdict


def judge(run: Run) -> None:
    """Score the run and its champion on the same validation text, and record the verdict.

    The run is promoted if its loss on all the text is lower, and its loss on the old text is no more than
    `refresh.tolerance` higher. The first is not enough: any model learns to predict garbage better than one that
    never saw it.
    """
    from ...modeling.inference import TrainedModel, default_device  # these import torch

    recipe = run.recipe()
    device = default_device(recipe.compute)
    splits = run.dataset().validation()
    tokens = {name: split.tokens for name, split in splits.items() if split.tokens}
    groups = {
        "all": list(tokens),
        "old": [name for name in tokens if not name.endswith(NEW_SUFFIX)],
        "new": [name for name in tokens if name.endswith(NEW_SUFFIX)],
    }

    def group_losses(model: TrainedModel) -> dict[str, float]:
        """Return the loss on each group that has text: the mean over its sources, weighted by their tokens."""
        metrics = model.evaluate(splits, run.store, recipe.eval.max_tokens)
        losses = {}
        for group, names in groups.items():
            if names:
                total_loss = sum(metrics[f"val/{name}/loss"] * tokens[name] for name in names)
                losses[group] = total_loss / sum(tokens[name] for name in names)
        return losses

    champion = group_losses(TrainedModel.from_export(run.init_model_dir, device))
    challenger = group_losses(TrainedModel.from_run(run, device=device))
    improved = challenger.get("all", 0) < champion.get("all", 0)
    forgot = challenger.get("old", 0) > champion.get("old", 0) * (1 + recipe.refresh.tolerance)
    changes = ", ".join(f"{group} {champion[group]:.4f} -> {challenger[group]:.4f}" for group in champion)
    reason = f"validation loss: {changes or 'there is none'}"
    if improved and forgot:
        reason += f"; that on the old text rose by more than refresh.tolerance, {recipe.refresh.tolerance:g} of it"
    record_verdict(run, improved and not forgot, reason, {"champion": champion, "challenger": challenger})
