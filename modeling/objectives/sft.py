"""Instruction tuning (`task: sft`): next-token prediction on conversations."""

from typing import Any

import pyarrow as pa

from ...errors import InputError
from ...recipes.model import ModelConfig
from ...recipes.schema import Recipe
from ...recipes.training import SamplingConfig
from ...storage.formats import shards
from ...storage.formats.dataset import MixturePhase
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.store import Store
from ..chat.conversation import Conversation, Turn
from ..chat.template import ChatTemplate
from ..common import IGNORE_INDEX
from ..data.chat import ChatDataset, collate
from ..distributed.parallel_model import ParallelModel
from ..generate.sampling import Decoder
from .base import Objective, ShouldContinue
from .scorer import EvalSet


class SFTObjective(Objective):
    """The targets are the spans that the data stage marked, and a response is the assistant's next turn."""

    def __init__(self, config: ModelConfig, tokenizer: TextTokenizer, start_token: int, beam: int) -> None:
        super().__init__(config, tokenizer, start_token, beam)
        self._template = ChatTemplate(tokenizer)
        self.stop_ids = self._template.stop_ids

    def dataset(self, mixture: list[MixturePhase], store: Store, recipe: Recipe) -> ChatDataset:
        return ChatDataset(mixture, store, recipe.seed)

    def make_eval_set(self, rows: pa.Table, max_tokens: int) -> EvalSet:
        batch = collate(rows.to_pylist())
        by_length = shards.lengths(rows).argsort(kind="stable")  # the order in which `collate` puts them
        target_rows = by_length.repeat((batch.targets != IGNORE_INDEX).sum(1))
        return EvalSet(rows, [batch], target_rows, int(rows["bytes"].to_numpy().sum()))

    def respond(
        self, model: ParallelModel, prompt: Any, sampling: SamplingConfig, should_continue: ShouldContinue
    ) -> str:
        """`prompt` is the user's message, or a Conversation. A tool call comes back as the template spells it."""
        conversation = Conversation([Turn("user", prompt)]) if isinstance(prompt, str) else prompt
        if conversation.tools and not self._template.shows_tools:
            raise InputError("tools: this model's chat template cannot show them")
        ids = self._template.encode_prompt(conversation)
        reply = list(Decoder(model).sample(ids, sampling, self.tokenizer.vocab_size, self.stop_ids, should_continue))
        return self.tokenizer.decode(reply)
