"""A row of JSON, read and tokenized as a conversation and as a preference pair, under several chat templates."""

import json
import random
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import orjson

from lmkiln.modeling.chat.messages import find_calls
from lmkiln.recipes.data import TokenizerConfig
from lmkiln.recipes.source import SourceConfig
from lmkiln.storage.formats import pretrained_tokenizer, tokenizer
from lmkiln.tasks.data.read.rows import Row
from lmkiln.tasks.data.task_formats import TASK_FORMATS
from lmkiln.tasks.data.task_formats.base import Dropped, EncodeStats
from support.chat_templates import STYLES, save_tokenizer

_USER = {"role": "user", "content": "Is it hot?"}
_REPLY = {"role": "assistant", "content": "<think>Hm.</think>Yes.</s>", "weight": 1}
_CALL = {"id": "1", "type": "function", "function": {"name": "probe", "arguments": '{"kiln": 2}'}}
_TOOL = {"name": "probe", "description": "Reads.", "input_schema": {"type": "object", "properties": {}}}
_USE = {"type": "tool_use", "id": "1", "name": "probe", "input": {"kiln": [2]}}
_RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "900"}]}
_ROWS = [
    {"messages": [{"role": "system", "content": "Be brief."}, _USER, _REPLY], "label": True},
    {
        "messages": [
            _USER,
            {"role": "assistant", "tool_calls": [_CALL], "reasoning_content": "Look."},
            {"role": "tool", "tool_call_id": "1", "name": "probe", "content": "900"},
            _REPLY | {"train_detail": [{"train": True}]},
        ],
        "tools": [_TOOL],
    },
    {"turns": [_USER, {"role": "assistant", "content": [_USE]}, {"role": "user", "content": [_RESULT]}, _REPLY]},
    {"messages": [_USER, _USE | {"type": "function_call"}, {"type": "function_call_output", "output": "9"}, _REPLY]},
    {"conversations": {"from": ["human", "function_call"], "value": ["a", f"<tool_call>{_USE}</tool_call>"]}},
    {"conversations": f"array([{_USER}\n {_REPLY}], dtype=object)", "conversation": repr([_USER, _REPLY])},
    {"instruction": "Add.", "input": "1 2", "output": 3, "history": [["a", "b"]], "system": [{"text": "c"}]},
    {"question": "a", "answers": {"text": ["b"]}, "context": "c", "reasoning": "d", "images": "[]"},
    {"query": "a", "answers": json.dumps([_CALL]), "tools": json.dumps([_TOOL])},
    {"prompt": "a", "completions": ["b", "c"], "labels": [True, True], "kto_tag": 1},
    {"prompt": [_USER], "chosen": [_REPLY], "rejected": [_USER, _REPLY | {"content": "No."}]},
    {"prompt": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", "chosen": " d", "rejected": " e"},
    {"chosen": "\n\nHuman: a\n\nAssistant: b", "rejected": "\n\nHuman: a\n\nAssistant: c"},
    {"input": {"messages": [_USER], "tools": [_TOOL]}, "preferred_output": [_REPLY], "non_preferred_output": "b"},
]
SEEDS = [json.dumps(row).encode() for row in _ROWS]
WORDS = [
    "Human:",
    "Assistant:",
    "\\n\\n",
    "<think>",
    "</think>",
    "<|im_end|>",
    "\ufdd0",
    "\ufdd1",
    "\\\\ufdd0",
    "1e999",
]
_ODD_VALUES = [None, "", " ", [], {}, [[]], [{}], 0, 2**63, 0.5, True, "[]", "{1: {2}}", "[b'a', 1j, ...]", *WORDS]
_SOURCES = [
    SourceConfig(name="a", files="a"),
    SourceConfig(name="a", files="a", messages="messages", redact="email", nfkc=True),
    SourceConfig(name="a", files="a", prompt="prompt", response="chosen", collapse_whitespace=True),
]


def _tokenizer(style):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_tokenizer(folder, style.template, style.eos, space_marks=style.space_marks)
        paths = pretrained_tokenizer.files_in(folder)
        loaded = pretrained_tokenizer.load(TokenizerConfig(kind="pretrained", path="x"), paths)
        (folder / "own").mkdir()
        tokenizer.save(folder / "own", *loaded, pretrained_tokenizer.read_chat_template(paths))
        return tokenizer.TextTokenizer(folder / "own")


_TOKENIZERS = [_tokenizer(style) for style in STYLES.values()]
_SETTINGS = {"context": 200, "loss_on": "replies"}
_ENCODERS = {
    task: [TASK_FORMATS[task].example_encoder(own, _SETTINGS, EncodeStats()) for own in _TOKENIZERS]
    for task in ("sft", "dpo")
}


def _places(value):
    """Yield each list or object inside a value, with each of its indexes or keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


_SEED_PARTS = [(key, holder[key]) for holder, key in _places(_ROWS)]


def mutate(data, max_size, seed):
    """Change one value or key of the row. Changed bytes would seldom be JSON still."""
    choose = random.Random(seed).choice
    try:
        row = orjson.loads(data)
        holder, key = choose(list(_places(row)))
    except (ValueError, IndexError, RecursionError):
        return choose(SEEDS)
    other_key, other = choose(_SEED_PARTS)
    old = holder[key]
    text = atheris.Mutate(str(old).encode(), len(str(old)) + 50).decode(errors="replace")
    new = choose(
        [other, other, choose(_ODD_VALUES), choose(_ODD_VALUES), text, text, [old], json.dumps(old), repr(old)]
    )
    action = choose(["replace", "replace", "add", "delete"])
    if action == "delete":
        del holder[key]
    elif action == "add" and isinstance(holder, list):
        holder.insert(key, choose([old, other]))
    else:
        holder[str(other_key) if action == "add" else key] = new
    return json.dumps(row).encode()[:max_size]


def run(data):
    try:
        cells = orjson.loads(data)
    except ValueError:
        return
    if not isinstance(cells, dict):
        return
    for text in cells.values():
        find_calls(str(text))
    for task, encoders in _ENCODERS.items():
        for source in _SOURCES:
            with suppress(Dropped):  # a counted row
                for example in TASK_FORMATS[task].parse(Row(1, cells), source):
                    TASK_FORMATS[task].plain_texts(example.stored)
                    TASK_FORMATS[task].system_prompt(example.stored)
                    encoders[len(data) % len(encoders)](example.stored, "train")
