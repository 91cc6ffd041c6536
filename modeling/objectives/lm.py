"""Language modelling (`task: lm`): next-token prediction on packed documents."""

from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...recipes.model import masks_documents
from ...recipes.schema import Recipe
from ...recipes.training import SamplingConfig
from ...storage.formats import shards
from ...storage.formats.dataset import MixturePhase
from ...storage.store import Store
from ..data.batch import Batch
from ..data.packed import PackedDataset
from ..distributed.parallel_model import ParallelModel
from ..generate.sampling import Decoder
from .base import ExportSettings, Objective, ShouldContinue
from .scorer import EvalSet


class LMObjective(Objective):
    """Every token is a target, and a response continues its prompt."""

    continues_prompt = True

    @property
    def _starts_with_bos(self) -> bool:
        """Whether every document began with a start token of its own, so that every prompt must too."""
        return self.start_token == self.tokenizer.bos != self.tokenizer.eos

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

    def respond(
        self, model: ParallelModel, prompt: Any, sampling: SamplingConfig, should_continue: ShouldContinue
    ) -> str:
        if not isinstance(prompt, str):
            raise InputError("this model was not trained on conversations; give it a text to continue")
        tokenizer = self.tokenizer
        ids = tokenizer.encode(prompt)
        if not ids or self._starts_with_bos:
            ids = [self.start_token, *ids]
        new_ids = list(Decoder(model).sample(ids, sampling, tokenizer.vocab_size, self.stop_ids, should_continue))
        # Some decoders drop a text's first space, so decode prompt and output together, and cut off the prompt.
        return tokenizer.decode(ids + new_ids)[len(tokenizer.decode(ids)) :]

    def export_settings(self) -> ExportSettings:
        return ExportSettings(prefix_ids=[self.start_token] if self._starts_with_bos else [])
