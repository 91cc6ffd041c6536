"""Conversations as token ids, through a tokenizer's chat template, with the span of each of the assistant's replies."""

from bisect import bisect_left, bisect_right
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from tokenizers import Tokenizer

from ...errors import InputError
from ...storage.formats.tokenizer import TextTokenizer
from .conversation import Conversation, ToolCall, Turn
from .rendering import ConversationRefused, MarkedText, Renderer, Rendering, ToolsLeftOut

Span = tuple[int, int]
"""A range of positions: start and stop."""

BUILTIN = "builtin"
"""The value of `tokenizer.chat_template` that stands for BUILTIN_TEMPLATE."""
# Tools and reasoning are tagged in plain text, so that they need no further special tokens.
BUILTIN_TEMPLATE = r"""
{%- if tools %}
  {{- '<|system|><tools>\n' + tools | map('tojson') | join('\n') + '\n</tools>' + eos_token }}
{%- endif %}
{%- for turn in messages %}
  {%- if turn['role'] == 'tool' %}
    {{- '<|user|><tool_response>' + turn['content'] + '</tool_response>' }}
  {%- else %}
    {{- '<|' + turn['role'] + '|>' }}
    {%- if 'reasoning_content' in turn and turn['reasoning_content'] %}
      {{- '<think>' + turn['reasoning_content'] + '</think>' }}
    {%- endif %}
    {{- turn['content'] if 'content' in turn and turn['content'] else '' }}
    {%- if 'tool_calls' in turn and turn['tool_calls'] %}
      {%- for call in turn['tool_calls'] %}
        {%- set arguments = call['function']['arguments'] %}
        {{- '<tool_call>{"name": ' + call['function']['name'] | tojson + ', "arguments": ' }}
        {{- (arguments if arguments is string else arguments | tojson) + '}</tool_call>' }}
      {%- endfor %}
    {%- endif %}
  {%- endif %}
  {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}""".lstrip()
_USE_BUILTIN = f"set `tokenizer.chat_template: {BUILTIN}` for one that shows tools and reasoning"

# Made-up turns, with which a template is probed.
_QUESTION = Turn("user", "a")
_REPLY = Turn("assistant", "b")
_CALL = Turn("assistant", "", calls=(ToolCall("f", {"x": 1}, "call00001"),))
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "X."}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": _PARAMETERS}}]


class Reply(NamedTuple):
    """The tokens of one of the assistant's turns: its reasoning, text and calls, and the token that ends it."""

    start: int
    stop: int
    learnt: bool


class EncodedConversation(NamedTuple):
    """A conversation's token ids, and its replies among them."""

    ids: list[int]
    replies: list[Reply]
    left_out: set[str]
    """The parts that the template does not show, such as `reasoning`."""


class ChatTemplate:
    """Encodes conversations as transformers' `apply_chat_template` does, and finds the replies in the result."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        assert tokenizer.chat_template is not None
        self._tokenizer = tokenizer
        self._backend = Tokenizer.from_str(tokenizer.backend.to_str())  # a copy that does match special tokens
        added = self._backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {key: token.content for key, token in added.items() if token.special}
        self._renderer = Renderer(tokenizer.chat_template, tokenizer.special_tokens, self.special_tokens.values())

    def _tokenize(self, marked: MarkedText, max_chars: int | None = None) -> tuple[list[int], list[Span]]:
        """Return the ids, and the characters of each. A special token that a turn spells out stays text."""
        encoding = self._backend.encode(marked.text[:max_chars], add_special_tokens=False)
        if not marked.literals:
            return encoding.ids, encoding.offsets
        ids: list[int] = []
        offsets: list[Span] = []
        for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            has_literal = bisect_left(marked.literals, start) < bisect_left(marked.literals, stop)
            is_spelt_out = has_literal and token_id in self.special_tokens
            new_ids = self._tokenizer.encode(marked.text[start:stop]) if is_spelt_out else [token_id]
            ids += new_ids
            offsets += [(start, stop)] * len(new_ids)
        return ids, offsets

    def _specials_after(self, turn: int, conversation: Conversation) -> list[int] | None:
        """Return the special tokens between a turn and the next one's text. None if the template leaves it out."""
        rendering = self._renderer.locate(conversation)
        positions = {rendering.fields[number].turn: place for number, place in rendering.marked.positions.items()}
        if turn not in positions:
            return None
        between = range(positions[turn], positions.get(turn + 1, len(rendering.marked.text)))
        tokens = zip(*self._tokenize(rendering.marked), strict=True)
        return [token_id for token_id, (_, stop) in tokens if token_id in self.special_tokens and stop - 1 in between]

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end the assistant's last turn. Raises InputError if the template shows no replies."""
        after_reply = self._specials_after(1, Conversation([_QUESTION, _REPLY]))
        if after_reply is None:
            raise InputError("tokenizer.chat_template: it leaves the assistant's turns out")
        stop_ids = {self._tokenizer.eos, *after_reply[:1]}
        with suppress(ConversationRefused):  # a call may have an end token of its own, and others inside it
            after_call = self._specials_after(1, Conversation([_QUESTION, _CALL], _TOOLS)) or []
            if after_reply and stop_ids.isdisjoint(after_call):
                stop_ids.update(after_call[-1:])
        return sorted(stop_ids)

    @cached_property
    def _end_ids(self) -> set[int]:
        """The tokens that end a reply. An earlier one may end as the user's turns do, and not as the last."""
        end_ids = set(self.stop_ids)
        with suppress(ConversationRefused):
            conversation = Conversation([_QUESTION, _REPLY] * 2)
            after_question, after_reply = (self._specials_after(turn, conversation) or [] for turn in (0, 1))
            if after_question[:1] == after_reply[:1] and self._specials_after(3, conversation):
                end_ids.update(after_reply[:1])
        return end_ids

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template tells the model of the tools on offer."""
        messages = [_QUESTION.message()]
        with suppress(ConversationRefused):
            return self._renderer.render(messages, _TOOLS, True) != self._renderer.render(messages, None, True)
        return True  # only a template that reads the tools can refuse them

    def _locate(self, conversation: Conversation, add_generation_prompt: bool = False) -> tuple[Rendering, set[str]]:
        """Render a conversation, and say what the template leaves out. Without its calls or results it is refused."""
        try:
            rendering = self._renderer.locate(conversation, add_generation_prompt)
        except ConversationRefused:
            if not any(turn.calls for turn in conversation.turns):
                raise
            rendering = self._renderer.locate(conversation.with_numbered_calls(), add_generation_prompt)
        left_out = {"the tools on offer"} if conversation.tools and not self.shows_tools else set()
        for number, field in enumerate(rendering.fields):
            turn = conversation.turns[field.turn]
            if number in rendering.marked.positions:
                thought, closed, _ = turn.text.partition("</think>")
                if closed and thought.removeprefix("<think>").strip() not in rendering.marked.text:
                    left_out.add("reasoning")
                continue
            if field.kind == "call" or turn.role == "tool":
                what = "calls" if field.kind == "call" else "results"
                raise ToolsLeftOut(f"the chat template leaves out tool {what}; {_USE_BUILTIN}")
            whose = "the text beside a tool call" if turn.calls else f"a turn from the {turn.role}"
            left_out.add("reasoning" if field.kind == "reasoning" else whose)
        return rendering, left_out

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """Return the ids after which the assistant replies."""
        rendering, _ = self._locate(conversation, add_generation_prompt=True)
        return self._tokenize(rendering.marked)[0]

    def encode(self, conversation: Conversation, max_tokens: int | None = None) -> EncodedConversation:
        """Return the conversation's ids and replies. Under a template with no end tokens, the tokenizer's is added.

        With `max_tokens`, text that cannot fit is not tokenized, and a reply that begins past the limit gets a span
        past the end of the ids.
        """
        rendering, left_out = self._locate(conversation)
        text, positions, _ = rendering.marked
        max_chars = self._tokenizer.max_chars(max_tokens + 2) if max_tokens and len(text) > max_tokens else len(text)
        ids, offsets = self._tokenize(rendering.marked, max_chars)
        shown_fields: dict[int, list[int]] = {}  # by turn
        for number in sorted(positions):
            shown_fields.setdefault(rendering.fields[number].turn, []).append(number)
        places = [*sorted(positions.values()), len(text) + 1]

        def token_at(position: int) -> int:
            return bisect_right(offsets, position, key=itemgetter(1))

        replies: list[Reply] = []
        for index, numbers in shown_fields.items():
            turn = conversation.turns[index]
            if turn.role != "assistant":
                continue
            if max_tokens and replies and replies[-1].stop > max_tokens:
                replies.append(Reply(len(ids), len(ids) + 1, turn.learnt))
                continue
            # The reply ends at the first end token between its own last marker and the next turn's first.
            last_place = max(positions[number] for number in numbers)
            next_place = places[bisect_right(places, last_place)]
            start = token_at(rendering.reply_start(index, numbers))
            candidates = range(token_at(last_place), token_at(next_place))
            end = next((position for position in candidates if ids[position] in self._end_ids), None)
            if end is None:
                if next_place <= min(len(text), max_chars):
                    raise InputError(
                        "tokenizer.chat_template: it ends a reply with no special token, so the model could not learn "
                        "to stop before the next turn. End each with `{{ eos_token }}`, or list the marker that it "
                        "uses in `tokenizer.add_tokens`"
                    )
                end = len(ids)
                ids = [*ids, self._tokenizer.eos]
            replies.append(Reply(start, end + 1, turn.learnt))
        return EncodedConversation(ids, replies, left_out)
