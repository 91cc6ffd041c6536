"""What the tasks of a causal model share: its interface, and how it responds to a text or a conversation."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...errors import InputError
from ...recipes.model import PretrainedConfig
from ...recipes.training import SamplingConfig
from ...storage.formats.interface import Interface
from ..chat.conversation import Conversation, Turn
from ..chat.template import ChatTemplate
from ..distributed.parallel_model import ParallelModel
from ..generate.sampling import Decoder
from .base import Objective, Response, ShouldContinue

log = logging.getLogger(__name__)


class CausalObjective(Objective):
    """A model with a chat template takes conversations, whatever its task. The task says what a plain text means."""

    @cached_property
    def template(self) -> ChatTemplate:
        if self.tokenizer.chat_template is None:
            raise InputError("this model was not trained on conversations; give it a text to continue")
        return ChatTemplate(self.tokenizer)

    @cached_property
    def interface(self) -> Interface:
        stop_ids = [self.tokenizer.eos, *self.inherited.stop_ids]
        with suppress(InputError):  # a model of plain text need have no template, or none that lmkiln can use
            stop_ids += self.template.stop_ids
        pretrained = self.config if isinstance(self.config, PretrainedConfig) else None
        return replace(
            self.inherited,
            context=max(self.config.context, self.inherited.context if pretrained else 0),
            chat_template=self.tokenizer.chat_template,
            prefix_ids=[self.start_token] if self.prompts_have_bos else [],
            stop_ids=[token for token in dict.fromkeys(stop_ids) if 0 <= token < self.tokenizer.vocab_size],
            quantize=pretrained.quantize if pretrained else None,
        )

    def encode_prompt(self, prompt: str | Conversation) -> list[int]:
        """Return the ids that a response follows."""
        if isinstance(prompt, str) and self.continues_prompt:
            return self.interface.prefix_ids + self.tokenizer.encode(prompt) or [self.start_token]
        conversation = Conversation([Turn("user", prompt)]) if isinstance(prompt, str) else prompt
        if conversation.tools and not self.template.shows_tools:
            raise InputError("tools: this model's chat template cannot show them")
        return self.template.encode_prompt(conversation)

    def respond(
        self, model: ParallelModel, prompt: Any, sampling: SamplingConfig, should_continue: ShouldContinue
    ) -> Response:
        """A continuation goes on past the context, but a reply ends there, since it would lose sight of its question.

        A tool call comes back as the template spells it.
        """
        ids = self.encode_prompt(prompt)
        context = self.interface.context
        is_continuation = self.continues_prompt and isinstance(prompt, str)
        sizes = f"the prompt has {len(ids):,} tokens, and the model's context holds {context:,}"
        if not is_continuation:
            if len(ids) >= context:
                raise InputError(sizes)
            sampling = sampling.replace(max_new_tokens=min(sampling.max_new_tokens, context - len(ids)))
        elif len(ids) > context:
            log.warning("%s, so it sees only the end", sizes)
        decoder = Decoder(model, self.interface, self.tokenizer.vocab_size)
        new_ids = list(decoder.sample(ids, sampling, should_continue))
        # Some decoders drop a text's first space, so decode a continuation with its prompt, and cut the prompt off.
        before = ids if is_continuation else []
        text = self.tokenizer.decode(before + new_ids)[len(self.tokenizer.decode(before)) :]
        return Response(text, ids, new_ids, has_stopped=len(new_ids) < sampling.max_new_tokens)
