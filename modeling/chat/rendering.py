"""Rendering a conversation with a Jinja chat template, and finding where each of its texts lands in the result.

A template may trim, split, quote, move or leave out what it is given. So it renders the conversation twice: as it is,
and with a marker in each text. If the two results agree but for the markers, those show where the texts are.
"""

import re
from collections.abc import Callable, Iterable
from datetime import date
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn

from jinja2 import TemplateError

from ...errors import InputError
from ...recipes.fields import JsonDict
from .conversation import Conversation, Message, Turn
from .sandbox import ChatEnvironment, TemplateOverLimit

FieldKind = Literal["text", "reasoning", "call"]
TEMPLATE_DAY = date(2025, 1, 1)
"""What a template is told of today. It is fixed, or the same recipe would give other shards tomorrow."""

# A marker is a field's number between two Unicode noncharacters. One with no number stands before the spelling of a
# special token. A template may escape them, as JSON or `repr` does.
_OPEN = "\ufdd0"
_CLOSE = "\ufdd1"
_MARKER = re.compile(r"(?:\ufdd0|\\ufdd0)(\d*)(?:\ufdd1|\\ufdd1)")
_CLOSING_TAG = re.compile(r"(<think>\s*)?</\w+>\Z")
_REASONING_TAGS = ("<think>", "</think>")  # a template looks for these in a reply, and they are meant as tokens


class ConversationRefused(InputError):
    """The template cannot show this conversation."""


class ToolsLeftOut(ConversationRefused):
    """The template does not show tool calls or their results, as lmkiln's own does."""


class Field(NamedTuple):
    """A text of a turn: its content, its reasoning, or the name in one of its calls."""

    turn: int
    kind: FieldKind
    head: str
    """The text before its marker, without leading white space."""


class MarkedText(NamedTuple):
    """A template's output, with the markers taken out. Positions count characters."""

    text: str
    positions: dict[int, int]
    """Where each field's marker first stood, by the field's number. A field that the template left out has none."""
    literals: list[int]
    """Where the conversation spells a special token, which must stay text."""


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a JSON value with `change` applied to each string in it, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(inner, change) for key, inner in value.items()}
    return [map_strings(item, change) for item in value] if isinstance(value, list) else value


def _remove_markers(rendered: str) -> MarkedText:
    pieces = _MARKER.split(rendered)  # texts and the markers' numbers alternate
    positions: dict[int, int] = {}
    literals = []
    position = 0
    for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(piece)
        if number:
            positions.setdefault(int(number), position)
        else:
            literals.append(position)
    return MarkedText("".join(pieces[::2]), positions, literals)


def _marker_position(text: str) -> int:
    """Return the end of a text, but before white space and a tag such as `</think>`, which templates look for."""
    head = text.rstrip()
    if head.endswith(">") and (tag := _CLOSING_TAG.search(head[-40:])):
        head = head.removesuffix(tag[0]).rstrip()
    return len(head)


class Renderer:
    """A compiled template, in the environment that transformers' `apply_chat_template` gives it."""

    def __init__(self, source: str, special_tokens: dict[str, str], spellings: Iterable[str]) -> None:
        """`special_tokens` has the tokens that have a role, such as `eos`. `spellings` has every special token."""
        tokens = {f"{role}_token": token for role, token in special_tokens.items()}
        functions = {"raise_exception": _raise_exception, "strftime_now": TEMPLATE_DAY.strftime}
        self._environment = ChatEnvironment(tokens | functions)
        # `{% generation %}` is transformers' own tag. The markers do its job here, so it becomes a no-op.
        plain_jinja = re.sub(r"(\{%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), source)
        try:
            self._template = self._environment.compile_limited(plain_jinja)
        except (RecursionError, MemoryError):  # Python's parser raises the second for deep nesting
            raise TemplateOverLimit("it is nested too deeply") from None
        except (TemplateError, SyntaxError, ValueError, TypeError, ArithmeticError) as error:
            raise InputError(f"tokenizer.chat_template: {getattr(error, 'msg', error)}") from None
        self._special_token = re.compile("|".join(map(re.escape, spellings)))

    def render(self, messages: list[Message], tools: list[JsonDict] | None, add_generation_prompt: bool = False) -> str:
        try:
            return self._environment.render_limited(
                self._template,
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=add_generation_prompt,
            )
        except TemplateOverLimit:
            raise
        except ArithmeticError as error:  # the template is at fault, and not this conversation
            raise InputError(f"tokenizer.chat_template: {error}") from None
        except Exception as error:  # a template can call any method of a text, a list or a number
            raise ConversationRefused(f"the chat template says: {str(error)[:1000]}") from None

    def _guard(self, text: str, *, exempt: tuple[str, ...] = ()) -> str:
        """Put an empty marker before each spelling of a special token."""
        return self._special_token.sub(lambda m: m[0] if m[0] in exempt else _OPEN + _CLOSE + m[0], text)

    def _mark_turn(self, index: int, turn: Turn, fields: list[Field]) -> Message:
        """Return a turn's message with markers, and add the fields that those stand for."""

        def mark(text: str, kind: FieldKind) -> str:
            position = _marker_position(text)
            if not position and not turn.calls:  # the text is only a tag, and no call can mark the turn instead
                position = len(text.rstrip())
            if not position:
                return text
            fields.append(Field(index, kind, text[:position].lstrip()))
            return f"{text[:position]}{_OPEN}{len(fields) - 1}{_CLOSE}{text[position:]}"

        if not (turn.reasoning or turn.calls or turn.call_id or turn.name):  # the usual case, and much quicker
            exempt = _REASONING_TAGS if turn.role == "assistant" else ()
            return {"role": turn.role, "content": self._guard(mark(turn.text, "text"), exempt=exempt)}
        marked = turn._replace(
            reasoning=mark(turn.reasoning, "reasoning"),
            text=mark(turn.text, "text"),
            calls=tuple(call._replace(name=mark(call.name, "call")) for call in turn.calls),
        )
        message: Message = map_strings(marked.message(), partial(self._guard, exempt=_REASONING_TAGS))
        return message

    def locate(self, conversation: Conversation, add_generation_prompt: bool = False) -> "Rendering":
        """Render a conversation, and find its fields in the text."""
        turns = list(conversation.turns)
        for index, turn in enumerate(turns):
            if _OPEN in turn.text or _CLOSE in turn.text:  # they would pass for markers
                turns[index] = turn._replace(text=turn.text.replace(_OPEN, "\ufffd").replace(_CLOSE, "\ufffd"))
        fields: list[Field] = []
        messages = [self._mark_turn(index, turn, fields) for index, turn in enumerate(turns)]
        tools = map_strings(conversation.tools, self._guard)
        marked = _remove_markers(self.render(messages, tools, add_generation_prompt))
        if marked.text != self.render([turn.message() for turn in turns], conversation.tools, add_generation_prompt):
            raise ConversationRefused("the chat template rewrites its texts, so that the replies cannot be found")
        return Rendering(self, messages, tools, fields, marked)


class Rendering(NamedTuple):
    """A rendered conversation, with the marked messages that it was made from."""

    renderer: Renderer
    messages: list[Message]
    tools: list[JsonDict] | None
    fields: list[Field]
    marked: MarkedText

    def reply_start(self, turn: int, numbers: list[int]) -> int:
        """Return where a reply begins, after its header. `numbers` are those of its fields that the text shows."""
        text, positions, _ = self.marked
        field = self.fields[numbers[0]]
        if len(numbers) == 1 and field.kind == "text" and text.endswith(field.head, 0, positions[numbers[0]]):
            return positions[numbers[0]] - len(field.head)

        # The header is what the template writes after the turns before: up to a plain last reply, or as a
        # generation prompt, or up to a plain earlier reply. Qwen 3, for one, writes each differently.
        placeholder = f"{_CLOSE}{_OPEN}"
        reply = {"role": "assistant", "content": placeholder}
        for following in ([reply], [], [reply, {"role": "user", "content": "a"}]):
            try:
                rendered = self.renderer.render(self.messages[:turn] + following, self.tools, not following)
            except ConversationRefused:
                continue
            probe = _remove_markers(rendered.rpartition(placeholder)[0] if following else rendered)
            # The two texts are compared from the last marker that both have, since what is before it may differ.
            anchor = max(probe.positions.keys() & positions, key=probe.positions.__getitem__, default=-1)
            header = probe.text[probe.positions.get(anchor, 0) :]
            if probe.text and text.startswith(header, positions.get(anchor, 0)):
                return positions.get(anchor, 0) + len(header)
        raise ConversationRefused("the chat template does not show where a reply begins")
