"""The data of `task: sft`: conversations, rendered by a chat template, with the spans that the loss is computed on."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import orjson
import pyarrow as pa

from ....modeling.chat.conversation import Conversation, ToolCall, Turn
from ....modeling.chat.rendering import ConversationRefused, map_strings
from ....modeling.chat.template import ChatTemplate, Reply, Span
from ....recipes.fields import JsonDict
from ....recipes.schema import Recipe
from ....recipes.source import SourceConfig
from ....storage.formats import shards
from ....storage.formats.tokenizer import TextTokenizer
from ..filters.redaction import redact
from ..read.rows import Row
from .base import (
    REFUSED,
    Dropped,
    EncodeExample,
    EncodeStats,
    Example,
    StructuredFormat,
    check_language_label,
    dump_json,
    normalise,
)
from .conversations import read_conversation

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "</s>")
_TURN_DEFAULTS = tuple(Turn._field_defaults.values())


def dump_conversation(conversation: Conversation) -> str:
    """Return a JSON list of the turns, each a list of its fields; and first, any tools as an object.

    A plain turn is just `[role, text]`. The hash of this text decides the split, so it must stay as it is.
    """
    turns = [turn[:2] if turn[2:] == _TURN_DEFAULTS else turn[:] for turn in conversation.turns]
    return dump_json([{"tools": conversation.tools}, *turns] if conversation.tools else turns)


def load_conversation(stored: str) -> Conversation:
    items: list[Any] = orjson.loads(stored)
    tools = items.pop(0)["tools"] if items and isinstance(items[0], dict) else None
    turns = [Turn(*fields) for fields in items]
    for index, turn in enumerate(turns):
        if turn.calls:
            turns[index] = turn._replace(calls=tuple(ToolCall(*fields) for fields in turn.calls))
    return Conversation(turns, tools)


def _texts(conversation: Conversation) -> list[str]:
    """Return every text of a conversation, with its tools and calls as JSON."""
    texts = [dump_json(tool) for tool in conversation.tools or ()]
    for turn in conversation.turns:
        texts += [turn.reasoning, turn.text] if turn.reasoning else [turn.text]
        texts += (dump_json({"name": call.name, "arguments": call.arguments}) for call in turn.calls)
    return texts


def _target_spans(replies: list[Reply], loss_on: str) -> list[Span]:
    """Return the spans of the learnt replies. For `all`, return everything up to the last, except the other replies."""
    spans = [(reply.start, reply.stop) for reply in replies if reply.learnt]
    if loss_on == "replies" or not spans:
        return spans
    last_start, last_stop = spans[-1]
    gaps = [reply for reply in replies if not reply.learnt and reply.stop <= last_start]
    starts = [0, *(gap.stop for gap in gaps)]
    stops = [*(gap.start for gap in gaps), last_stop]
    return list(zip(starts, stops, strict=True))


class SFTFormat(StructuredFormat):
    """A row is a conversation. The filters see its turns joined, and it is kept or dropped whole."""

    reading_depends_on_rules = True

    def parse(self, row: Row, source: SourceConfig) -> Iterator[Example]:
        yield self._example(row, source)

    def _example(self, row: Row, source: SourceConfig, side: str | None = None) -> Example:
        """Return the row's conversation or, of preference data, the one that ends in the column `side`."""
        conversation, unused_columns, warnings = read_conversation(row, source, side, self.rules_version)
        if source.nfkc or source.collapse_whitespace:
            conversation.turns[:] = (
                turn._replace(text=normalise(turn.text, source), reasoning=normalise(turn.reasoning, source))
                for turn in conversation.turns
            )
        stored = dump_conversation(conversation)
        if source.redact:  # in the stored form, to reach the tools and the calls too
            stored = dump_json(map_strings(orjson.loads(stored), partial(redact, details=source.redact)))
            conversation = load_conversation(stored)
        joined = "\n".join(_texts(conversation))
        check_language_label(row, source, joined)
        if not any(turn.learnt and turn.is_reply for turn in conversation.turns):
            raise Dropped("no reply", joined)
        return Example(stored, [joined], row.line, unused_columns=unused_columns, warnings=warnings)

    def plain_texts(self, stored: str) -> list[str]:
        return _texts(load_conversation(stored))

    def system_prompt(self, stored: str) -> str | None:
        """Return the system message with which an example begins, if it has one."""
        first = load_conversation(stored).turns[0]
        return first.text if first.role == "system" else None

    def mismatched(self, stored: list[str], recipe: Recipe) -> tuple[list[str], list[str]]:
        """Only each conversation's last reply is learnt, so that both forms have the same targets."""
        prompts = []
        replies = []
        for conversation in map(load_conversation, stored):
            turns = conversation.turns
            last = max(index for index, turn in enumerate(turns) if turn.learnt and turn.is_reply)
            prompts.append(
                conversation._replace(turns=[turn._replace(learnt=not turn.is_reply) for turn in turns[:last]])
            )
            replies.append(turns[last])

        def with_replies(starts: list[Conversation]) -> list[str]:
            pairs = zip(starts, replies, strict=True)
            return [dump_conversation(start._replace(turns=[*start.turns, reply])) for start, reply in pairs]

        return with_replies(prompts), with_replies(prompts[1:] + prompts[:1])

    def cache_settings(self, stage: str, source: SourceConfig, recipe: Recipe) -> JsonDict:
        packing = {"task": recipe.task, "context": recipe.model.context, "loss_on": recipe.data.loss_on}
        settings: dict[str, JsonDict] = {"clean": {"task": recipe.task}, "dedup": {}, "pack": packing}
        return settings[stage]

    def shard_schema(self, vocab_size: int) -> pa.Schema:
        """`spans` holds the start and the stop of each range of target tokens, in one flat list."""
        return shards.schema(vocab_size, {"spans": pa.list_(pa.uint32())})

    def example_encoder(self, tokenizer: TextTokenizer, settings: JsonDict, stats: EncodeStats) -> EncodeExample:
        """A conversation is cut at the context, and after its last target."""
        template = ChatTemplate(tokenizer)
        # `stop_ids` raises if the template is unusable, which is better than dropping every row.
        end_tokens = (*(template.special_tokens[token_id] for token_id in template.stop_ids), *_USUAL_END_TOKENS)
        max_length = settings["context"] + 1  # the last token is only a target

        def encode(stored: str, split: str) -> JsonDict:
            conversation = load_conversation(stored)
            try:
                ids, replies, left_out = template.encode(conversation, max_length)
            except ConversationRefused as error:
                raise Dropped(REFUSED, str(error)) from error
            if not (wanted := _target_spans(replies, settings["loss_on"])):
                raise Dropped(REFUSED, "the chat template leaves out the reply")
            clipped = [(max(1, start), min(stop, max_length)) for start, stop in wanted]  # token 0 is never a target
            spans = [(start, stop) for start, stop in clipped if start < stop]
            if not spans:
                raise Dropped("reply cut off by model.context")
            stats.truncated += wanted[-1][1] > max_length
            for what in left_out:
                stats.warnings[f"the chat template leaves out {what}"] += 1
            if any(turn.role == "assistant" and turn.text.rstrip().endswith(end_tokens) for turn in conversation.turns):
                stats.warnings["a reply ends by spelling an end token, which is learnt as text; remove it"] += 1
            size = sum(len(tokenizer.backend.decode(ids[start:stop]).encode()) for start, stop in spans)
            return {"tokens": ids[: spans[-1][1]], "spans": [end for span in spans for end in span], "bytes": size}

        return encode
