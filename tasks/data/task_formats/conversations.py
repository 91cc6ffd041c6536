"""From a row to a conversation: a small reader for each shape in which instruction data is published."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ....modeling.chat import messages
from ....modeling.chat.conversation import Conversation, Turn
from ....modeling.chat.messages import Malformed, as_text, is_false, is_message, is_message_list, parse_literal
from ....recipes.source import SourceConfig
from ....storage.formats.dataset import RULES_VERSION
from ..read.rows import Row
from .base import BadRow, Dropped, decoded
from .transcripts import prompt_warnings, read_transcript_exchange, split_transcript

_TURN_LISTS = ("messages", "conversations", "conversation")
# The columns of a prompt and of its reply: the pairs that belong together, and then any prompt with any reply.
_EXCHANGES = [
    ("user", "assistant"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
]
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "user", "human", "input", "inputs")
_PREFERRED_REPLIES = ("chosen", "preferred_output", "chosen_response", "response_chosen")
_REPLIES = ("assistant", "output", "response", "completion", "solution", "answer", "answers", "targets", "completions")
_CONTEXTS = ("input", "context", "passage")
_SYSTEM_PROMPTS = ("system", "system_prompt", "system_message", "system_instruction")
_HISTORIES = ("history", "chat_history")
_TOOLS = ("tools", "functions")
_LABELS = ("label", "kto_tag", "labels")
_MEDIA = ("images", "videos", "audios")
_REJECTED_REPLIES = ("rejected", "non_preferred_output", "rejected_response", "response_rejected")
KNOWN_COLUMNS = frozenset(_TURN_LISTS + _PROMPTS + _PREFERRED_REPLIES + _REPLIES)
_MIN_REPEATED_CHARS = 20  # a shorter context may be part of its prompt by chance


@lru_cache(maxsize=256)
def _spellings(columns: tuple[str, ...]) -> dict[str, str]:
    """Return each column by its own name, and by its name in lower case. An exact name wins."""
    return {column.strip().casefold(): column for column in columns} | {column: column for column in columns}


class Cells:
    """A row's cells. `take` reads a cell and marks it as used, so that the report can name the unused ones."""

    def __init__(
        self, row: Row, source: SourceConfig, side: str | None = None, rules_version: int = RULES_VERSION
    ) -> None:
        self.side = side
        """For one side of a preference pair: the column with its reply."""
        self.row = row
        self.source = source
        self.rules_version = rules_version
        self._columns = _spellings(tuple(row.cells))
        self._taken: set[str] = set()
        self._unused_keys: set[str] = set()  # of the turns, as `messages.name`

    def first(self, names: Sequence[str], *, filled: bool = False) -> str | None:
        """Return the first of these columns that the row has; if `filled`, with more than null or an empty text."""
        for name in names:
            if name in self._columns and not (filled and self.peek(name) in (None, "")):
                return name
        return None

    def preferred(self) -> str | None:
        """Return the column with the preferred reply. A `chosen` that is a truth value or a digit is no reply."""
        if self.side:
            return self.side
        name = self.first(_PREFERRED_REPLIES, filled=True)
        is_flag = name and self.first(_REPLIES) and re.fullmatch(r"true|false|\d", str(self.peek(name)).lower())
        return None if is_flag else name

    def peek(self, name: str) -> Any:
        value = self.row.cells[self._columns[name]] if name in self._columns else self.row.get(name)
        if isinstance(value, str):
            return value
        return None if value != value else decoded(value, name, self.source)  # only NaN differs from itself

    def take(self, name: str) -> Any:
        self._taken.add(self._columns.get(name) or self._columns.get(name.casefold().partition(".")[0], name))
        return self.peek(name)

    def parse(self, value: Any) -> Any:
        """Return the list or object that a cell holds as text, or else the cell."""
        return parse_literal(value, self.rules_version)

    def turns(self, name: str, value: Any) -> list[Turn]:
        """Read a column's list of messages, or of exchanges such as `[prompt, reply]`."""
        if isinstance(value, list) and value and not is_message(value[0]):
            value = [message for item in value for message in _exchange_messages(item)]
        unused: set[str] = set()
        try:
            turns = messages.read_messages(value, unused)
        except messages.Unlearnable as error:
            raise Dropped(error.reason, str(error)) from None
        except (Malformed, RecursionError) as error:
            raise BadRow(f"`{name}`: {error}", name) from None
        self._unused_keys.update(f"{name}.{key}" for key in unused)
        return turns

    def unused(self) -> list[str]:
        """Return the columns, and the keys of turns, that hold text and were not taken."""
        left = [(name, cell) for name, cell in self.row.cells.items() if name not in self._taken]
        return [name for name, cell in left if cell and isinstance(cell, str | list | dict)] + sorted(self._unused_keys)


def _exchange_messages(item: Any) -> list[Any]:
    """Return the two messages of `[prompt, reply]`, or of an object with those. Anything else is one message."""
    if isinstance(item, dict):
        prompt, reply = (next((key for key in keys if key in item), None) for keys in (_PROMPTS, _REPLIES))
        item = [item[prompt], item[reply]] if prompt and reply else item
    if isinstance(item, list | tuple) and len(item) == 2:
        return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
    return [item]


def _take_side(cells: Cells, name: str, role: str, *, parse_text: bool = True) -> list[Turn]:
    """Return a prompt's or a reply's cell as turns. It may be a text, any other value, a message or a list of them.

    Without `parse_text`, messages written out as text stay text: a model may be taught to write those.
    """
    value = cells.take(name)
    if value is None:
        raise BadRow(f"`{name}` is null", name)
    may_parse = parse_text or name == "answers"
    if isinstance(value, str) and not (may_parse and value.startswith(("[{", "{"))):
        return [Turn(role, value)]
    parsed = cells.parse(value)
    if is_message_list(parsed) or (is_message(parsed) and (parsed is value or name == cells.preferred())):
        return cells.turns(name, parsed if isinstance(parsed, list) else [parsed])
    if name == "answers" and cells.first(_TOOLS, filled=True) and isinstance(parsed, list):  # as in xLAM
        return cells.turns(name, [{"role": "function_call", "content": parsed}])
    if name == "answers":  # SQuAD's {"text": [...]}, or a list: all are right, and the first will do
        value = parsed["text"] if isinstance(parsed, dict) and "text" in parsed else parsed
        value = next(iter(value), "") if isinstance(value, list) else value
    if name == "completions" and isinstance(value, list) and all(isinstance(step, str) for step in value):
        value = "\n".join(value)  # the steps of TRL's stepwise supervision
    return [Turn(role, as_text(value))]


def _take_exchange(cells: Cells, prompt_name: str, reply_name: str) -> tuple[list[Turn], list[Turn]]:
    """Return a prompt and its reply. In a CSV file, TRL's lists of messages are written out as text."""
    prompt = _take_side(cells, prompt_name, "user", parse_text=prompt_name not in ("instruction", "question"))
    has_turns = is_message_list(cells.parse(cells.peek(prompt_name)))
    reply = _take_side(cells, reply_name, "assistant", parse_text=has_turns or reply_name == cells.preferred())
    may_be_transcript = cells.rules_version > 1 and len(prompt) == 1 and not has_turns
    if may_be_transcript and (exchange := read_transcript_exchange(prompt[0].text, reply)):
        return exchange
    return prompt, reply


def _joined(prompt: list[Turn], reply: list[Turn]) -> list[Turn]:
    """Join a prompt and its reply, which may repeat the prompt. Only what follows the last user turn is learnt."""
    questions = [index for index, turn in enumerate(reply) if turn.role == "user"]
    if questions:
        repeated = {(turn.role, turn.text.strip()) for turn in reply}
        if all((turn.role, turn.text.strip()) in repeated for turn in prompt if turn.role != "system"):
            prompt = [turn for turn in prompt if turn.role == "system" and reply[0].role != "system"]
        prompt = prompt + reply[: questions[-1] + 1]
        reply = reply[questions[-1] + 1 :]
    return [turn._replace(learnt=False) if turn.role == "assistant" else turn for turn in prompt] + reply


def _take_turns(cells: Cells, name: str) -> list[Turn]:
    """Return a column's list of turns. For a side of a pair, its reply takes the place of any last one there."""
    turns = cells.turns(name, cells.parse(cells.take(name)))
    if cells.side is None:
        return turns
    prompt = turns[:-1] if turns and turns[-1].role == "assistant" else turns
    return _joined(prompt, _take_side(cells, cells.side, "assistant"))


def _read_named_columns(cells: Cells) -> list[Turn] | None:
    """Read the source's `messages`, or its `prompt` and `response`."""
    source = cells.source
    if source.messages and cells.peek(source.messages) is not None:
        return _take_turns(cells, source.messages)
    if source.prompt and source.response and cells.row.has(source.prompt) and cells.row.has(source.response):
        return _joined(*_take_exchange(cells, source.prompt, cells.side or source.response))
    return None


def _read_turn_list(cells: Cells) -> list[Turn] | None:
    """Read OpenAI's `messages` or ShareGPT's `conversations`. In preference data they end before the reply."""
    if not (name := cells.first(_TURN_LISTS, filled=True)):
        return None
    turns = _take_turns(cells, name)
    if turns and turns[-1].role != "assistant" and (reply := cells.preferred() or cells.first(_REPLIES, filled=True)):
        return _joined(turns, _take_side(cells, reply, "assistant"))
    return turns


def _take_context(cells: Cells, prompt_name: str, prompt: str) -> str:
    """Return a prompt with any `instruction` before it and any context after it, unless it holds those already."""
    parts = [prompt]
    for name in ("instruction", *_CONTEXTS):
        if name == prompt_name or not cells.first([name]):
            continue
        extra = as_text(cells.take(name))
        is_repeated = extra in prompt and (name == "instruction" or len(extra) >= _MIN_REPEATED_CHARS)
        if prompt_name == "instruction" or not is_repeated:
            parts = [extra, *parts] if name == "instruction" else [*parts, extra]
    return "\n\n".join(part for part in parts if part.strip())


def _read_exchange(cells: Cells) -> list[Turn] | None:
    """Read a prompt and a reply, as in Alpaca and TRL. A `chosen` reply wins over any other."""
    if not (prompt_name := cells.first(_PROMPTS)):
        return None
    pair = next((pair for pair in _EXCHANGES if cells.first(pair[:1]) and cells.first(pair[1:])), None)
    prompt_name, reply_name = pair or (prompt_name, cells.first(_REPLIES))
    if not (reply_name := cells.preferred() or reply_name):
        return None
    prompt, reply = _take_exchange(cells, prompt_name, reply_name)
    if len(prompt) == 1:
        prompt = [prompt[0]._replace(text=_take_context(cells, prompt_name, prompt[0].text))]
    if len(reply) == 1 and (name := cells.first(messages.REASONING_KEYS, filled=True)):
        reply = [reply[0]._replace(reasoning=as_text(cells.take(name)))]
    return _joined(prompt, reply)


def _read_openai_preference(cells: Cells) -> list[Turn] | None:
    """Read OpenAI's preference rows, whose `input` holds the `messages` and the `tools`."""
    if not (cells.first(["preferred_output"]) and cells.row.has("input.messages")):
        return None
    prompt = cells.turns("input.messages", cells.take("input.messages"))
    return _joined(prompt, _take_side(cells, cells.side or "preferred_output", "assistant"))


def _read_whole_chosen(cells: Cells) -> list[Turn] | None:
    """Read preference rows with no prompt: `chosen` is the whole conversation, as turns or as a transcript."""
    if not (name := cells.preferred()):
        return None
    turns = _take_side(cells, name, "assistant")
    if len(turns) == 1:
        turns = split_transcript(turns[0].text)
    return _joined([], turns) if turns else None


def _read_any_turn_list(cells: Cells) -> list[Turn] | None:
    """Read the row's only list of messages, whatever its column is called."""
    lists = {name: cells.parse(cell) for name, cell in cells.row.flat_cells().items()}
    names = [name for name, value in lists.items() if is_message_list(value)]
    return _take_turns(cells, names[0]) if len(names) == 1 else None


SHAPES: list[Callable[[Cells], list[Turn] | None]] = [
    _read_turn_list,
    _read_openai_preference,
    _read_exchange,
    _read_whole_chosen,
    _read_any_turn_list,
]
"""The first reader that returns turns has found the row's shape."""


def _check_label(cells: Cells, turns: list[Turn]) -> list[str]:
    """Drop a row whose reply is marked as wrong. Return a warning for a `label` of 0, which may be a class's number."""
    columns = _LABELS if cells.preferred() else (*_LABELS, "chosen")  # a `chosen` that is no reply is a label
    if not (name := cells.first(columns, filled=True)):
        return []
    label = cells.parse(cells.peek(name))
    values = [str(value).strip().lower() for value in (label if isinstance(label, list) else [label])]
    if "false" in values or (name == "kto_tag" and is_false(label)):
        raise Dropped("labelled false", turns[-1].text if turns else "")
    if set(values) == {"true"}:
        cells.take(name)
    return [f"`{name}` is 0, and the reply is learnt all the same; only `false` drops it"] if is_false(label) else []


def preference_columns(row: Row, source: SourceConfig) -> tuple[str, str]:
    """Return the columns of a row of preference data that hold the chosen reply and the rejected one."""
    cells = Cells(row, source)
    chosen = source.response or cells.first(_PREFERRED_REPLIES)
    rejected = source.rejected or cells.first(_REJECTED_REPLIES)
    if not (chosen and rejected and row.has(chosen) and row.has(rejected)):
        columns = list(row.flat_cells())[:20]
        raise BadRow(f"no `chosen` and `rejected` in the columns {columns}; set `prompt`, `response` and `rejected`")
    if empty := [name for name in (chosen, rejected) if cells.peek(name) in (None, "", [], {}, "[]")]:
        raise Dropped("no reply", f"`{empty[0]}` is empty")
    return chosen, rejected


def read_conversation(
    row: Row, source: SourceConfig, side: str | None = None, rules_version: int = RULES_VERSION
) -> tuple[Conversation, list[str], list[str]]:
    """Return a row's conversation, the text columns that it leaves unused, and any warnings.

    For preference data, `side` is the column of the reply that it is to end in.
    """
    cells = Cells(row, source, side, rules_version)
    for read in [_read_named_columns] if source.messages or source.prompt else SHAPES:
        if (turns := read(cells)) is not None:
            break
    else:
        columns = list(row.flat_cells())[:20]
        raise BadRow(f"no conversation in the columns {columns}; set `messages`, or `prompt` and `response`")
    if (name := cells.first(_MEDIA, filled=True)) and cells.parse(cells.peek(name)):
        raise Dropped("not text", f"the row has `{name}`")
    warnings = _check_label(cells, turns)
    if (name := cells.first(_HISTORIES, filled=True)) and isinstance(history := cells.parse(cells.peek(name)), list):
        cells.take(name)
        after_system = 1 if turns and turns[0].role == "system" else 0
        turns[after_system:after_system] = cells.turns(name, history)
    if (name := cells.first(_SYSTEM_PROMPTS, filled=True)) and all(turn.role != "system" for turn in turns):
        system = cells.take(name) or None
        if isinstance(system, list):  # of typed parts
            system = cells.turns(name, [{"role": "system", "content": system}])[0].text
        if as_text(system).strip():
            turns.insert(0, Turn("system", as_text(system)))
    tools = None
    if name := cells.first(_TOOLS, filled=True) or ("input.tools" if read is _read_openai_preference else None):
        with suppress(Malformed):  # a description in prose, which the report names as unused
            tools = messages.read_tools(cells.parse(cells.peek(name))) or None
            cells.take(name)
    return Conversation(turns, tools), cells.unused(), warnings + prompt_warnings(turns)
