"""Instruction tuning (`task: sft`): next-token prediction on conversations."""

import pyarrow as pa

from ...recipes.schema import Recipe
from ...storage.formats import shards
from ...storage.formats.dataset import MixturePhase
from ...storage.store import Store
from ..common import IGNORE_INDEX
from ..data.chat import ChatDataset, collate
from .causal import CausalObjective
from .scorer import EvalSet


class SFTObjective(CausalObjective):
    """The targets are the spans that the data stage marked, and a response is the assistant's next turn."""

    def dataset(self, mixture: list[MixturePhase], store: Store, recipe: Recipe) -> ChatDataset:
        return ChatDataset(mixture, store, recipe.seed)

    def make_eval_set(self, rows: pa.Table, max_tokens: int) -> EvalSet:
        batch = collate(rows.to_pylist())
        by_length = shards.lengths(rows).argsort(kind="stable")  # the order in which `collate` puts them
        target_rows = by_length.repeat((batch.targets != IGNORE_INDEX).sum(1))
        return EvalSet(rows, [batch], target_rows, int(rows["bytes"].to_numpy().sum()))
