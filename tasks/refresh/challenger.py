"""Creating a challenger: a run that goes on from the champion, or one that trains anew on all the data."""

import logging
import math
import re
from itertools import count
from typing import NamedTuple

from ...modeling.data.budget import mean_epochs
from ...recipes.fields import JsonDict
from ...recipes.model import PretrainedConfig
from ...recipes.schema import Recipe
from ...storage.files import digest
from ...storage.formats.dataset import NEW_SUFFIX, Dataset
from ...storage.run.folder import Run
from ...storage.run.provenance import Pace, Provenance
from ...storage.workspace import Workspace
from ..runs.resume import changed_keys
from ..runs.spec import RunSpec, resolve_new
from .new_files import NewFiles

log = logging.getLogger(__name__)

_LR_SHARE_OF_EQUAL_LENGTH = 0.5
"""The `auto` rate of a refresh that reads as much text as the champion has. It goes with the root of that share."""
_NAMES_FILES = re.compile(r"files|hub(\..*)?|max_documents")


def _keys_of_method(keys: JsonDict, recipe: Recipe, earlier: JsonDict) -> list[str]:
    """Return the changed keys that say how text is learnt, as against which files there are.

    Sources are numbered, so once one is added or removed, their keys cannot be compared.
    """
    names = [earlier.get(f"data.sources.{index}.name") for index in range(len(recipe.data.sources) + 1)]
    has_same_sources = names == [*(source.name for source in recipe.data.sources), None]

    def is_of_method(key: str) -> bool:
        if not key.startswith("data.sources."):
            return True
        _, _, index, own_key = key.split(".", 3)
        if not has_same_sources or _NAMES_FILES.fullmatch(own_key):
            return False
        return not (own_key in ("source", "target") and recipe.data.sources[int(index)].is_aligned_files)

    return list(filter(is_of_method, keys))


def recipe_changes(recipe: Recipe, run: Run) -> list[str]:
    """Return the keys in which a model's recipe differs from the one that a run of it was made for."""
    pinned = run.manifest
    if pinned.champion and not pinned.challenge:  # such a refresh has not recorded the user's recipe, so ask the first
        first = Workspace(run.store).runs_of(run.model_name)[0]
        return [] if first.manifest.champion else recipe_changes(recipe, first)
    asked = pinned.challenge or pinned
    resolved = {} if pinned.challenge and pinned.challenge.pace else run.recipe().experiment()
    return _keys_of_method(changed_keys(recipe, asked.given, asked.written, resolved), recipe, asked.given)


def rules_of(recipe: Recipe) -> str:
    """Return a hash of how a challenger would be trained and judged."""
    experiment = recipe.experiment(only_written=True)
    method = {key: experiment[key] for key in _keys_of_method(experiment, recipe, experiment)}
    return digest([method, recipe.refresh.model_dump(exclude={"min_new", "keep"})])[:16]


def pace_of(champion: Run) -> Pace:
    """Return how much a champion has learnt, how often it has read that, and at what rate it began."""
    challenge = champion.manifest.challenge
    if challenge and challenge.pace:
        return challenge.pace
    recipe = champion.recipe()
    dataset = champion.dataset()
    tokens = sum(shard.tokens for shard in dataset.training_shards())
    if champion.manifest.champion and not challenge:  # a refresh that has recorded no pace read one epoch
        first = Workspace(champion.store).runs_of(champion.model_name)[0]
        return Pace(tokens=tokens, epochs=1, lr=float(first.recipe().train.optimizer.lr))
    epochs = mean_epochs(recipe, dataset, champion.as_parent().step)
    return Pace(tokens=math.ceil(tokens * min(1, epochs)), epochs=max(1, epochs), lr=float(recipe.train.optimizer.lr))


def can_go_on(recipe: Recipe, champion: Run) -> bool:
    """Whether a challenger goes on from the champion. Fine-tuning is short, and does better from the start."""
    return recipe.task == "lm" and (not isinstance(recipe.model, PretrainedConfig) or _has_checkpoint(champion))


def _has_checkpoint(champion: Run) -> bool:
    """Whether the checkpoint of the champion's export is there, and intact."""
    step = champion.as_parent().step
    return step in champion.checkpoints.steps() and champion.checkpoints.is_usable(step)


def next_name(model_name: str, generation: int, workspace: Workspace) -> str:
    """Return the name of a model's run of this generation, or the next one that is free."""
    names = (f"{model_name}-{number}" if number > 1 else model_name for number in count(generation))
    return next(name for name in names if not workspace.run(name).exists())


class _Mixture(NamedTuple):
    """What a refresh reads for each epoch that the model's first run had."""

    weights: dict[str, float]
    """By source, for those that have training text."""
    tokens: float
    distinct_tokens: float


def _mixture(recipe: Recipe, dataset: Dataset) -> _Mixture:
    """Return the mixture of the new text, and as much old text as `refresh.replay` asks for."""
    tokens = {name: source.train.tokens for name, source in dataset.sources.items() if source.train.tokens}
    new_tokens = {name: size for name, size in tokens.items() if name.endswith(NEW_SUFFIX)}
    old_weights = {
        source.name: source.weight or tokens[source.name] * source.repeat
        for source in recipe.data.sources
        if source.name in tokens and source.name not in new_tokens
    }
    all_new = sum(new_tokens.values())
    share = recipe.refresh.replay
    wanted = all_new * share / (1 - share)
    replayed = min(wanted, sum(tokens.values()) - all_new)  # the old text is read no more often than the new
    # Where there is too little old text, a second reading of the new takes its place. A third would do harm.
    total = all_new + min(wanted, replayed + all_new)
    # A weight must be positive, and an old source stays in the run even without replay, to be evaluated.
    weights = {
        name: max(1e-12, replayed / total * own / sum(old_weights.values())) for name, own in old_weights.items()
    }
    weights |= {name: (1 - replayed / total) * size / all_new for name, size in new_tokens.items()}
    return _Mixture(weights, total, all_new + replayed)


def going_on(found: NewFiles, dataset: Dataset, name: str, origin: Provenance) -> tuple[RunSpec, Dataset]:
    """Return the spec of a run on the new text, with old text replayed, and the part of the dataset that it reads.

    It starts from the champion's checkpoint, optimizer and all. A champion that has none left gives just its weights.
    """
    champion = found.champion
    recipe = found.recipe
    stored = champion.recipe()
    pace = pace_of(champion)
    weights, tokens, distinct_tokens = _mixture(recipe, dataset)
    sources = [
        source.replace(weight=weights.get(source.name), repeat=1)
        for source in recipe.data.sources
        if source.name in weights or source.split != "train"
    ]
    lr_share = recipe.refresh.lr_share
    if lr_share == "auto":
        readings = tokens / distinct_tokens
        lr_share = min(1, _LR_SHARE_OF_EQUAL_LENGTH * math.sqrt(distinct_tokens / pace.tokens) / readings)
    has_checkpoint = _has_checkpoint(champion)
    values = {
        "name": name,
        "seed": recipe.seed + origin.generation,  # or each refresh would replay the same windows
        "data.sources": sources,
        "model": stored.model.replace(init_from=None if has_checkpoint else champion.name),
        "train.tokens": math.ceil(pace.epochs * tokens),
        "train.optimizer": stored.train.optimizer.replace(lr=pace.lr * lr_share),
        "train.schedule": {"warmup": "auto", "decay": 1},
        "train.length_warmup": None,
        "train.patience": None,  # the loss rises with the rate, and falls again only with it
    }
    assert origin.challenge is not None
    origin.challenge.pace = pace.model_copy(update={"tokens": pace.tokens + sum(origin.challenge.new_tokens.values())})
    if has_checkpoint:
        origin.continues = champion.as_parent()
    else:
        log.warning("the checkpoint of %s is gone, so %s starts with a fresh optimizer", champion.name, name)
    used = dataset.model_copy(update={"sources": {source.name: dataset.sources[source.name] for source in sources}})
    return resolve_new(recipe.with_values(values), Workspace(champion.store), origin), used
