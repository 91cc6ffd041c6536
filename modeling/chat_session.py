"""A conversation with a model, which keeps its KV cache from turn to turn."""

from collections.abc import Iterator

import torch
from tokenizers.decoders import DecodeStream

from ..errors import InputError
from ..recipes.fields import JsonDict
from .chat.conversation import Conversation, Turn
from .generate.sampling import Decoder
from .inference import TrainedModel, check_prompt
from .objectives.base import ShouldContinue, never_stop
from .objectives.causal import CausalObjective

_REPLY_SHARE = 0.25  # the share of the context that is kept free for a reply
_KEPT_SHARE = 0.5  # a full context is cut to this share. Each cut loses the cache, so it makes room for several turns


class ChatSession:
    """The turns so far. When they no longer fit the context, the model stops seeing the oldest."""

    def __init__(self, model: TrainedModel, system: str | None, sampling: JsonDict) -> None:
        if not (isinstance(model.objective, CausalObjective) and model.interface.chat_template):
            raise InputError(f"{model.metadata.run.name} was not trained on conversations; use `lmkiln generate`")
        self._model = model
        self._context = model.interface.context
        self._sampling = model.sampling({"max_new_tokens": model.config.context} | sampling)
        self._template = model.objective.template
        self._decoder = Decoder(model.parallel, model.interface, model.tokenizer.vocab_size)
        self._system = [] if system is None else [Turn("system", system)]
        self._exchanges: list[Turn] = []
        self._first_seen = 0  # the index of the oldest turn that the model still sees
        self.notes: list[str] = []
        """What the user should know of the last reply."""

    @property
    def turns(self) -> list[Turn]:
        return self._system + self._exchanges

    def _encode(self, first: int, question: Turn) -> list[int]:
        return self._template.encode_prompt(Conversation([*self._system, *self._exchanges[first:], question]))

    def _fitting_prompt(self, question: Turn) -> list[int]:
        """Return the prompt's ids, leaving out old exchanges if need be. Refuse a question that cannot fit."""
        first = self._first_seen
        ids = self._encode(first, question)
        if len(ids) > self._context - min(self._sampling.max_new_tokens, _REPLY_SHARE * self._context):
            while first < len(self._exchanges):
                first += 2
                ids = self._encode(first, question)
                if len(ids) <= _KEPT_SHARE * self._context:
                    break
        if len(ids) >= self._context:
            raise InputError(f"that message makes {len(ids):,} tokens, and the model's context holds {self._context:,}")
        if first > self._first_seen:
            self.notes.append(f"the context was full, so the model no longer sees the first {first // 2} exchange(s)")
            self._first_seen = first
        return ids

    @torch.no_grad()
    def reply(self, message: str, should_continue: ShouldContinue = never_stop) -> Iterator[str]:
        """Yield the reply piece by piece. Then add the message and the reply to the turns, even if it was cut short."""
        self.notes = []
        question = Turn("user", message)
        check_prompt([*self._system, question])
        prompt = self._fitting_prompt(question)
        room = min(self._sampling.max_new_tokens, self._context - len(prompt))
        seed = (self._sampling.seed + len(self._exchanges) // 2) % 2**63
        sampling = self._sampling.replace(max_new_tokens=room, seed=seed)
        tokenizer = self._model.tokenizer
        stream = DecodeStream(skip_special_tokens=False)  # it holds back the first bytes of a character
        pieces = []
        for token in self._decoder.sample(prompt, sampling, should_continue):
            pieces.append(stream.step(tokenizer.backend, token) or "")
            yield pieces[-1]
        if len(pieces) == room:
            self.notes.append(f"the reply was cut off after {room:,} tokens")
        self._exchanges += [question, Turn("assistant", "".join(pieces))]
