"""A conversation, whatever shape it was read from, and the messages that a chat template gets for it."""

from itertools import count
from typing import NamedTuple

from ...recipes.fields import JsonDict

Message = JsonDict
"""A turn in transformers' and OpenAI's shape: `role`, `content`, and perhaps `tool_calls` and the like."""


class ToolCall(NamedTuple):
    """The assistant's call of a function."""

    name: str
    arguments: JsonDict
    id: str | None = None


class Turn(NamedTuple):
    """What the system, the user, the assistant or a tool says."""

    role: str
    text: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    learnt: bool = True
    """False for a reply that is only context."""
    call_id: str | None = None
    """For a tool's result: the id of the call that it answers."""
    name: str | None = None
    """For a tool's result: the function's name."""

    @property
    def is_reply(self) -> bool:
        """Whether the assistant says or does anything here."""
        return self.role == "assistant" and bool(self.text.strip() or self.reasoning.strip() or self.calls)

    def message(self) -> Message:
        """Return the turn for a template. Keys with no value are left out, since templates test for their presence."""
        message: Message = {"role": self.role, "content": self.text}
        if self.reasoning:  # Qwen's name for it, and gpt-oss's
            message |= {"reasoning_content": self.reasoning, "thinking": self.reasoning}
        if self.calls:
            message["tool_calls"] = []
        for name, arguments, call_id in self.calls:
            entry = {"type": "function", "function": {"name": name, "arguments": arguments}}
            message["tool_calls"].append({"id": call_id, **entry} if call_id else entry)
        if self.call_id:
            message["tool_call_id"] = self.call_id
        if self.name:
            message["name"] = self.name
        return message


class Conversation(NamedTuple):
    """The turns, and the JSON schemas of the tools on offer."""

    turns: list[Turn]
    tools: list[JsonDict] | None = None

    def with_numbered_calls(self) -> "Conversation":
        """Return a copy whose calls and results have ids of nine letters and digits, as Mistral's template demands."""
        new_ids = (f"call{number:05}" for number in count(1))
        unanswered: list[tuple[ToolCall, str]] = []
        turns = []
        for turn in self.turns:
            if turn.calls:
                unanswered = [(call, next(new_ids)) for call in turn.calls]
                turn = turn._replace(calls=tuple(call._replace(id=new_id) for call, new_id in unanswered))
            elif turn.role == "tool" and unanswered:
                call, new_id = next((pair for pair in unanswered if pair[0].id == turn.call_id), unanswered[0])
                unanswered.remove((call, new_id))
                turn = turn._replace(call_id=new_id, name=call.name)
            turns.append(turn)
        return self._replace(turns=turns)
