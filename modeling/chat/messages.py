"""Reading messages and tools as OpenAI, Anthropic, ShareGPT, TRL, axolotl and LLaMA-Factory write them."""

import ast
import json
import re
import warnings
from typing import Any

from ...errors import InputError
from ...recipes.fields import JsonDict
from ...storage.formats.dataset import RULES_VERSION
from .conversation import ToolCall, Turn

MAX_LITERAL_CHARS = 2**20
"""The longest cell that is read as Python's `repr`. Parsing one takes a hundred bytes a character."""

_CALL = "function_call"  # ShareGPT's role for a turn that is only a call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatbot", "chatgpt", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "tool_results", "function_response"), "tool"),
    **dict.fromkeys((_CALL, "tool_call", "tool_calls"), _CALL),
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "refusal")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_LEARNT_KEYS = ("weight", "loss_weight", "train", "training", "loss")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_CALL_TAGS = re.compile(r"</?tool_call>")
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>", re.S)
_STRING_OR_GAP = re.compile(
    r"""
    (?P<string> ' (?: [^'\\]++ | \\.? )*+ '? | " (?: [^"\\]++ | \\.? )*+ "? )
    | (?<= ['")\]}\w.] ) \s++ (?= ['"(\[{\w.-] )  # between the end of one value and the start of the next
    """,
    re.S | re.X,
)
_GAP_BETWEEN_WRAPPED_OBJECTS = re.compile(r"(?<=\})\r?\n\s*(?=\{)")


class Malformed(InputError):
    """A message or a tool is in no known shape."""


class Unlearnable(Malformed):
    """A message is well formed, but cannot be learnt as it is meant. `reason` is for the data report."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def as_text(value: Any) -> str:
    """Return a cell as text: a number, a truth value, a list or an object as JSON. Null and NaN are empty."""
    if isinstance(value, str):
        return value
    return "" if value is None or value != value else json.dumps(value, ensure_ascii=False, default=str)


def is_false(value: Any) -> bool:
    """Whether a cell says false or zero, as JSON, a spreadsheet or pandas would save that."""
    return value is not None and str(value).strip().lower() in ("false", "0", "0.0")


class _WithoutNumPy(ast.NodeTransformer):
    """Turns `array([…], dtype=object)` into its list, and `nan` into None."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and len(node.args) == 1
        return self.visit(node.args[0]) if is_array else node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(None) if node.id == "nan" else node


def _with_commas(text: str, rules_version: int) -> str:
    """Put commas between the items of an array, where NumPy prints only spaces and line breaks."""
    if rules_version == 1:
        return _GAP_BETWEEN_WRAPPED_OBJECTS.sub(", ", text)
    return _STRING_OR_GAP.sub(lambda match: match["string"] or ", ", text)


def parse_literal(value: Any, rules_version: int = RULES_VERSION) -> Any:
    """Return the list or object in a text of JSON, or of the `repr` that pandas saves. Return other values as is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        if len(value) > MAX_LITERAL_CHARS:
            return value
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(_with_commas(value.strip(), rules_version), mode="eval")
            parsed = ast.literal_eval(_WithoutNumPy().visit(tree))
            return value if isinstance(parsed, tuple) else parsed  # a tuple is a text such as `[1] [2]`
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def is_message(value: Any) -> bool:
    """Whether a value is an object with a known role."""
    return isinstance(value, dict) and any(str(value.get(key)).lower() in _ROLES for key in _ROLE_KEYS)


def is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def _pop_first(fields: JsonDict, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def _read_call(call: Any) -> ToolCall:
    """Read a call, bare or under `function`. Its arguments may be an object or JSON text."""
    function = parse_literal(call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"].strip()):
        raise Malformed("a tool call has no `name`")
    if not function.keys() & _ARGUMENT_KEYS and (others := function.keys() - {"name", "id", "type", "index"}):
        raise Malformed(f"a call of {function['name']} has `{min(others)}`, and no `arguments`")
    arguments = parse_literal(_pop_first(dict(function), _ARGUMENT_KEYS) or {})
    if not isinstance(arguments, dict):
        raise Malformed(f"the arguments of a call of {function['name']} are no JSON object")
    return ToolCall(function["name"], arguments, as_text(call.get("call_id") or call.get("id")) or None)


def _read_calls(value: Any) -> list[ToolCall]:
    """Read a call or a list of them, perhaps as text, and perhaps each between `<tool_call>` tags."""
    pieces = filter(str.strip, _CALL_TAGS.split(value)) if isinstance(value, str) else [value]
    parsed = [parse_literal(piece) for piece in pieces]
    return [_read_call(call) for calls in parsed for call in (calls if isinstance(calls, list) else [calls])]


def _read_parts(parts: list[Any], role: str) -> list[Turn]:
    """Read content that is a list of typed parts. Each tool result among them becomes a turn before the rest."""
    results = []
    texts = []
    reasoning = []
    calls = []
    parts = [part if isinstance(part, dict) else {"text": part} for part in parts]
    for part in parts:
        kind = part.get("type") or ("text" if "text" in part else next(iter(part), None))
        if kind in _TEXT_PARTS:
            texts.append(as_text(part.get("text") or part.get("refusal") or part.get("content") or part.get("value")))
        elif kind in ("thinking", "reasoning"):
            reasoning.append(as_text(part.get(kind) or part.get("text") or part.get("value")))
        elif kind in ("tool_use", "tool_call"):
            calls += _read_calls(part.get("value") or part)
        elif kind == "tool_result":
            results.append(_read_content(part.get("content"), "tool")[-1]._replace(call_id=part.get("tool_use_id")))
        else:
            raise Unlearnable("not text", f"a turn has a part of the type {kind!r}")
    learnt = role != "assistant" or _is_learnt(parts)
    if results and not (texts or calls):
        return results
    return [*results, Turn(role, "".join(texts), "".join(reasoning), tuple(calls), learnt)]


def _is_learnt(parts: list[JsonDict]) -> bool:
    """Whether the parts of a reply are marked to be learnt. They must agree."""
    marks = {not is_false(_pop_first(dict(part), _LEARNT_KEYS)) for part in parts}
    if len(marks) > 1:
        raise Unlearnable("partly masked", "only a part of a reply is marked to be learnt")
    return all(marks)


def _as_message(item: JsonDict) -> JsonDict:
    """Return a call or a result of OpenAI's Responses format, which has no role, as a message."""
    if item.get("type") == _CALL:
        return {"role": _CALL, "content": item}
    if item.get("type") == "function_call_output":
        return {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    return {key: value for key, value in item.items() if (key, value) != ("type", "message")}


def _read_content(content: Any, role: str) -> list[Turn]:
    if role == _CALL:
        thought = _THINK_BLOCK.match(content) if isinstance(content, str) else None
        calls = _read_calls(content[thought.end() :] if thought else content)
        return [Turn("assistant", "", thought[1].strip() if thought else "", tuple(calls))]
    if isinstance(content, list):
        are_texts = all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content)
        if role != "tool" or (content and are_texts):  # any other list from a tool is its result
            return _read_parts(content, role)
    return [Turn(role, as_text(content))]


def _read_message(message: Any, unused: set[str], any_role: bool) -> list[Turn]:
    """Return a message as a turn, after one for each tool result in it. Each field is popped as it is used."""
    if not isinstance(message, dict):
        raise Malformed("a turn is not an object with `role` and `content`")
    message = _as_message(message) if "type" in message else message
    fields = {key: value for key, value in message.items() if value is not None}
    spelling = _pop_first(fields, _ROLE_KEYS)
    role = _ROLES.get(str(spelling).strip().lower().replace("-", "_"), spelling if any_role else None)
    if not isinstance(role, str):
        raise Malformed(f"a turn is from {spelling!r}, and not from the system, the user, the assistant or a tool")
    content = _pop_first(fields, _CONTENT_KEYS)
    *turns, turn = _read_content(content, role)
    if fields and turn.role == "assistant":
        weight = _pop_first(fields, _LEARNT_KEYS)
        if isinstance(weight, int | float) and weight not in (0, 1):
            unused.add("weight")
        marks = fields.pop("train_detail", None)
        details = [part for part in marks if isinstance(part, dict)] if isinstance(marks, list | tuple) else []
        turn = turn._replace(
            reasoning=as_text(_pop_first(fields, REASONING_KEYS)) or turn.reasoning,
            calls=(*turn.calls, *_read_calls(fields.pop("tool_calls", None) or fields.pop(_CALL, None) or [])),
            learnt=turn.learnt and not is_false(weight) and _is_learnt(details),
        )
    elif fields and role == "tool":
        call_id = as_text(fields.pop("tool_call_id", None))
        turn = turn._replace(call_id=call_id or None, name=as_text(fields.pop("name", None)) or None)
    if content is None and not turn.is_reply:
        raise Malformed(f"a turn from {spelling!r} has no `content`")
    unused.update(key for key, value in fields.items() if value and isinstance(value, str | list | dict))
    return [*turns, turn]


def read_messages(messages: Any, unused: set[str], *, any_role: bool = False) -> list[Turn]:
    """Read a list of messages, or an object with a list for each key. The keys that are not used go into `unused`."""
    if isinstance(messages, dict) and messages and all(isinstance(column, list) for column in messages.values()):
        messages = [dict(zip(messages, cells, strict=True)) for cells in zip(*messages.values(), strict=False)]
    if not isinstance(messages, list):
        raise Malformed("it is not a list of turns with `role` and `content`")
    turns: list[Turn] = []
    for message in messages:
        for turn in _read_message(message, unused, any_role):
            only_calls = turn.calls and not (turn.text or turn.reasoning)
            if only_calls and turns and (turns[-1].role, turns[-1].learnt) == ("assistant", turn.learnt):
                turns[-1] = turns[-1]._replace(calls=turns[-1].calls + turn.calls)  # the two are one reply
            else:
                turns.append(turn)
    return turns


def read_tools(tools: Any) -> list[JsonDict]:
    """Return each tool's schema as `{"type": "function", "function": {…}}`, which is what templates expect."""
    tools = parse_literal(tools)
    schemas = []
    for tool in map(parse_literal, tools if isinstance(tools, list) else [tools]):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise Malformed("a tool is not a JSON schema with a `name`")
        if function is tool:
            bare = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
            tool = {"type": "function", "function": bare}
        schemas.append(tool)
    return schemas


def find_calls(reply: str) -> list[ToolCall]:
    """Return the calls in a model's reply, after any reasoning: the JSON objects with a `name` and its arguments."""
    reply = reply.rpartition("</think>")[2]
    calls = []
    start = 0
    while (start := reply.find("{", start)) >= 0:
        try:
            value, stop = json.JSONDecoder().raw_decode(reply, start)
            if value.keys() & {*_ARGUMENT_KEYS, "function"}:
                calls.append(_read_call(value))
            start = stop
        except (ValueError, RecursionError, Malformed):
            start += 1
    return calls
