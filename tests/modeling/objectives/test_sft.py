"""A chat model that has learnt to call a tool."""

import json

import pytest
from transformers import AutoTokenizer

from lmkiln.errors import InputError
from lmkiln.modeling.inference import TrainedModel
from lmkiln.tasks.export.huggingface import export
from support import command, command_json, new_run, write_jsonl
from support.chat_templates import SMOLLM2
from support.training import train

TOOLS = [{"type": "function", "function": {"name": "probe"}}]
CALL = {"name": "probe", "arguments": {"kiln": 2}}
TURNS = [
    {"role": "user", "content": "How hot?"},
    {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "950"},
    {"role": "assistant", "content": "Very.", "reasoning_content": "It glows."},
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    rows = [{"messages": TURNS, "tools": TOOLS}, {"user": "How hot?", "assistant": "No idea."}]
    sources = [{"name": "s", "files": write_jsonl(folder / "chats.jsonl", rows).name}]
    quiet = {"data": {"validation": 0}, "checkpoint": {"every": 999}, "model": {"context": 256}}
    run = new_run(folder, sources, task="sft", train={"steps": 150, "batch_size": 2}, **quiet)
    train(run)
    export(TrainedModel.from_run(run), run.fetch_export())
    return run


def test_it_calls_a_tool_only_if_offered_one_and_answers_from_the_result(run):
    model = TrainedModel.from_run(run)
    assert model.generate("How hot?", temperature=0) == "No idea."
    assert model.generate(TURNS[:3], tools=TOOLS, temperature=0) == "<think>It glows.</think>Very."


def test_the_command_shows_the_call(run, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps([TOOLS[0]["function"]]), "utf-8-sig")
    arguments = ["generate", run.fetch_export(), "How hot?", "--temperature=0", "--max-new-tokens=99", "--tools"]
    result = command_json(tmp_path, *arguments, "tools.json")
    assert (result["text"], result["tool_calls"]) == (f"<tool_call>{json.dumps(CALL)}</tool_call>", [CALL])
    assert "--tools: give a JSON list" in command(tmp_path, *arguments, "[1]", status=2).stderr


def test_the_export_renders_tools_in_transformers_as_in_training(run):
    text = AutoTokenizer.from_pretrained(run.fetch_export()).apply_chat_template(TURNS, TOOLS, tokenize=False)
    assert text.count('"probe"') == 2
    assert text.endswith("<tool_response>950</tool_response><eos><|assistant|><think>It glows.</think>Very.<eos>")


def test_tools_that_the_template_would_leave_out_are_refused(tmp_path):
    tokenizer = {"chat_template": SMOLLM2, "add_tokens": ["<|im_start|>", "<|im_end|>"]}
    run = new_run(tmp_path, task="sft", tokenizer=tokenizer, train={"steps": 1})
    train(run)
    with pytest.raises(InputError, match="chat template cannot show them"):
        TrainedModel.from_run(run).generate("How hot?", tools=TOOLS)
