"""Language modelling (`task: lm`): next-token prediction on packed documents."""

import numpy as np
import pyarrow as pa

from ...recipes.model import masks_documents
from ...recipes.schema import Recipe
from ...storage.formats import shards
from ...storage.formats.dataset import MixturePhase
from ...storage.store import Store
from ..data.batch import Batch
from ..data.packed import PackedDataset
from .causal import CausalObjective
from .scorer import EvalSet


class LMObjective(CausalObjective):
    """Every token is a target, and a response continues its prompt."""

    continues_prompt = True

    def dataset(self, mixture: list[MixturePhase], store: Store, recipe: Recipe) -> PackedDataset:
        return PackedDataset(mixture, store, recipe)

    def make_eval_set(self, rows: pa.Table, max_tokens: int) -> EvalSet:
        """Pack the documents into windows. One that alone exceeds `max_tokens` is cut, and its bytes in proportion."""
        all_tokens = rows["tokens"].chunk(0).flatten().to_numpy()
        targets = all_tokens[:max_tokens].astype(np.int64)
        tokens = np.append(self.start_token, targets[:-1])
        target_rows = np.arange(len(rows)).repeat(shards.lengths(rows))[: len(targets)]
        by_token = {"documents": np.append(-1, target_rows[:-1])[None]} if masks_documents(self.config) else {}
        one_row = Batch(tokens[None], targets[None], 1, len(targets), by_token)
        size = int(rows["bytes"].to_numpy().sum()) * len(targets) / len(all_tokens)
        return EvalSet(rows, [one_row.in_pieces(self.config.context)], target_rows, size)
