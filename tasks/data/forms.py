"""Rows as conversations. The clean stage stores each as JSON, so that it is hashed and held out like any text."""

from typing import Any

import orjson

from ...recipes.data import Source
from .readers import cell, find_column

_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_TURN_LISTS = ("messages", "conversations", "conversation")
# The columns that make the user's turn, of which the first is needed; and the reply's.
_COLUMNS = [
    (("user",), "assistant"),
    (("instruction", "input"), "output"),
    (("instruction", "context"), "response"),
    (("prompt",), "response"),
    (("prompt",), "completion"),
    (("question",), "answer"),
]

Example = list[list[str]]
"""Parts, each a role and its text."""


class BadRow(Exception):
    pass


def stored(example: Example) -> str:
    try:
        return orjson.dumps(example).decode()
    except orjson.JSONEncodeError:
        raise BadRow("the text holds a lone surrogate") from None


def parsed(text: str) -> Example:
    example: Example = orjson.loads(text)
    return example


def _text(cells: dict[str, Any], name: str, *, needed: bool = True) -> str:
    value = cell(cells, name)
    if value is None and not needed:
        return ""
    if not isinstance(value, str):
        kind = "null" if value is None else f"{type(value).__name__}, not text"
        raise BadRow(f"`{name}` is {kind}" if find_column(name, cells) else f"no `{name}` among {list(cells)[:20]}")
    return value


def _turns(value: Any, column: str) -> Example:
    try:
        turns = orjson.loads(value) if isinstance(value, str) else value  # as a table's cell holds it
        pairs = [(turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))) for turn in turns]
    except (orjson.JSONDecodeError, TypeError, AttributeError):
        raise BadRow(f"`{column}` is not a list of turns with `role` and `content`") from None
    for role, content in pairs:
        if str(role).lower() not in _ROLES or not isinstance(content, str):
            raise BadRow(f"a turn of {role!r} is not text from the system, the user or the assistant")
    return [[_ROLES[role.lower()], content] for role, content in pairs]


def conversation(cells: dict[str, Any], source: Source) -> Example:
    lists = [source.messages] if source.messages else [] if source.prompt else _TURN_LISTS
    if column := next((name for name in lists if cell(cells, name) is not None), None):
        return _turns(cell(cells, column), column)
    forms = [((source.prompt,), source.response)] if source.prompt and source.response else _COLUMNS
    for asked, reply in () if source.messages else forms:
        if find_column(asked[0], cells) and find_column(reply, cells):
            question = [_text(cells, name, needed=name == asked[0]) for name in asked]
            turns = [["user", "\n\n".join(filter(str.strip, question))], ["assistant", _text(cells, reply)]]
            system = _text(cells, "system", needed=False)
            return [["system", system], *turns] if system.strip() else turns
    raise BadRow(f"no conversation in the columns {list(cells)[:20]}; set `messages`, or `prompt` and `response`")


def conversation_fault(turns: Example) -> str | None:
    return None if any(role == "assistant" and text.strip() for role, text in turns) else "no reply"
