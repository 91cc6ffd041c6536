"""The shapes in which conversations are published. Each is shown under lmkiln's template, with «the learnt part»."""

import json
from itertools import pairwise

import pandas as pd
import pytest

from lmkiln.errors import InputError
from lmkiln.modeling.chat.messages import parse_literal
from lmkiln.tasks.data.task_formats.transcripts import TEMPLATE_WARNING, TRANSCRIPT_WARNING
from support import Prepared, assert_restores_from_its_files, first_rules, new_run, write_jsonl
from support.chat_templates import STYLES, save_tokenizer

ASK = {"role": "user", "content": "How hot?"}
SAY = {"role": "assistant", "content": "Very."}
WRONG = {"role": "assistant", "content": "Cold."}
AGAIN = {"role": "user", "content": "Sure?"}
FUNCTION = {"name": "probe", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "probe", "arguments": {"kiln": 2}}
CALL_AS_TEXT = {"name": "probe", "arguments": '{"kiln": 2}'}

PLAIN = "<|user|>How hot?<eos><|assistant|>«Very.<eos>»"
WITH_SYSTEM = f"<|system|>Be brief.<eos>{PLAIN}"
WITH_CONTEXT = "<|user|>How hot?\n\nIt glows.<eos><|assistant|>«Very.<eos>»"
WITH_REASONING = "<|user|>How hot?<eos><|assistant|>«<think>It glows.</think>Very.<eos>»"
CORRECTED = "<|user|>How hot?<eos><|assistant|>Cold.<eos><|user|>Sure?<eos><|assistant|>«Very.<eos>»"
WITH_HISTORY = f"<|user|>Hi<eos><|assistant|>«Hello.<eos>»{PLAIN}"
WITH_TOOLS = (
    f"<|system|><tools>\n{json.dumps(TOOLS[0])}\n</tools><eos><|user|>How hot?<eos>"
    f"<|assistant|>«<tool_call>{json.dumps(CALL)}</tool_call><eos>»"
    "<|user|><tool_response>950</tool_response><eos><|assistant|>«Very.<eos>»"
)


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


def parts(message):
    return message | {
        "content": [{"type": "text", "text": piece} for piece in (message["content"][:2], message["content"][2:])]
    }


SHAPES = {
    "OpenAI's tools": (
        {
            "messages": [
                ASK,
                {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": CALL_AS_TEXT}]},
                {"role": "tool", "tool_call_id": "c", "content": "950"},
                SAY,
            ],
            "tools": TOOLS,
        },
        WITH_TOOLS,
    ),
    "OpenAI's functions": (
        {
            "messages": [
                ASK,
                {"role": "assistant", "function_call": CALL_AS_TEXT},
                {"role": "function", "name": "probe", "content": 950},
                SAY,
            ],
            "functions": [FUNCTION],
        },
        WITH_TOOLS,
    ),
    "Anthropic's tools": (
        {
            "messages": [
                ASK,
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "c", "name": "probe", "input": {"kiln": 2}}],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "950"}]},
                SAY,
            ],
            "tools": [{"name": "probe", "input_schema": {"type": "object"}}],
        },
        WITH_TOOLS,
    ),
    "ShareGPT's tools": (
        {
            "conversations": sharegpt(
                "human", "How hot?", "function_call", json.dumps(CALL), "observation", "950", "gpt", "Very."
            ),
            "tools": json.dumps([FUNCTION]),
        },
        WITH_TOOLS,
    ),
    "a weight of 0": ({"messages": [ASK, WRONG | {"weight": 0}, AGAIN, SAY | {"weight": 1}]}, CORRECTED),
    "axolotl's train": ({"messages": [ASK, WRONG | {"train": False}, AGAIN, SAY]}, CORRECTED),
    "a true label": ({"messages": [ASK, SAY], "label": True}, PLAIN),
    "a context": ({"context": "It glows.", "question": "How hot?", "answer": "Very."}, WITH_CONTEXT),
    "SQuAD": ({"context": "It glows.", "question": "How hot?", "answers": {"text": ["Very."]}}, WITH_CONTEXT),
    "OpenOrca": ({"system_prompt": "Be brief.", "question": "How hot?", "response": "Very."}, WITH_SYSTEM),
    "Alpaca's history": ({"instruction": "How hot?", "output": "Very.", "history": [["Hi", "Hello."]]}, WITH_HISTORY),
    "a reasoning field": ({"messages": [ASK, SAY | {"reasoning_content": "It glows."}]}, WITH_REASONING),
    "a reasoning column": ({"problem": "How hot?", "reasoning": "It glows.", "solution": "Very."}, WITH_REASONING),
    "text parts": ({"messages": [parts(ASK), parts(SAY)]}, PLAIN),
    "TRL's turn lists": ({"prompt": [ASK, WRONG, AGAIN], "completion": [SAY]}, CORRECTED),
    "other roles": ({"dialog": sharegpt("developer", "Be brief.", "Human", "How hot?", "bot", "Very.")}, WITH_SYSTEM),
    "Python's repr": ({"messages": repr([ASK, SAY])}, PLAIN),
    "a number": ({"question": "How hot?", "answer": 950}, PLAIN.replace("Very.", "950")),
    "an object": ({"input": "How hot?", "output": {"c": 950}}, PLAIN.replace("Very.", '{"c": 950}')),
    "a preference": ({"prompt": "How hot?", "chosen": "Very.", "rejected": "Cold."}, PLAIN),
    "a preference, implicit": ({"chosen": [ASK, WRONG, AGAIN, SAY], "rejected": [ASK, WRONG]}, CORRECTED),
    "a preference, beside an output": ({"instruction": "How hot?", "output": "Cold.", "chosen": "Very."}, PLAIN),
    "ShareGPT's preference": (
        {"conversations": sharegpt("human", "How hot?"), "chosen": {"from": "gpt", "value": "Very."}},
        PLAIN,
    ),
    "OpenAI's preference": ({"input": {"messages": [ASK]}, "preferred_output": [SAY]}, PLAIN),
    "a reply that goes on with a question": ({"prompt": [ASK, WRONG], "completion": [AGAIN, SAY]}, CORRECTED),
    "a reply that repeats the question": (
        {"prompt": [{"role": "system", "content": "Be brief."}, ASK], "chosen": [ASK, SAY]},
        WITH_SYSTEM,
    ),
    "a reply that spells messages": (
        {"instruction": "How hot?", "output": json.dumps([AGAIN, WRONG])},
        PLAIN.replace("Very.", json.dumps([AGAIN, WRONG])),
    ),
    "`chosen` as a flag": ({"prompt": "How hot?", "response": "Very.", "chosen": True}, PLAIN),
    "a system prompt in parts": (
        {"system": [{"type": "text", "text": "Be brief."}], "messages": [ASK, SAY]},
        WITH_SYSTEM,
    ),
    "parts that are not learnt": (
        {"messages": [ASK, WRONG | {"content": [{"type": "text", "value": "Cold.", "train": False}]}, AGAIN, SAY]},
        CORRECTED,
    ),
    "LLaMA-Factory's loss weight": ({"messages": [ASK, WRONG | {"loss_weight": 0.0}, AGAIN, SAY]}, CORRECTED),
    "OpenAI's Responses": (
        {
            "messages": [
                ASK | {"type": "message"},
                {"type": "function_call", "call_id": "c", **CALL_AS_TEXT},
                {"type": "function_call_output", "call_id": "c", "output": "950"},
                SAY,
            ],
            "tools": [{"type": "function", **FUNCTION}],
        },
        WITH_TOOLS,
    ),
    "a chosen reply with LangChain's call": (
        {
            "prompt": "How hot?",
            "chosen": [
                ASK,
                {"role": "assistant", "tool_calls": [{"name": "probe", "args": {"kiln": 2}}]},
                {"role": "tool", "content": "950"},
                SAY,
            ],
            "tools": TOOLS,
        },
        WITH_TOOLS,
    ),
    "xLAM": (
        {"query": "How hot?", "answers": json.dumps([CALL]), "tools": json.dumps([FUNCTION])},
        WITH_TOOLS.partition("<|user|><tool_response>")[0],
    ),
    "a transcript": ({"chosen": "\n\nHuman: How hot?\n\nAssistant: Very.", "rejected": ""}, PLAIN),
}


def prepared(folder, name, **sections):
    sections = {"data": {"validation": 0, "dedup": "none"}, "model": {"context": 512}} | sections
    return Prepared(folder, [{"name": "s", "files": name}], task="sft", **sections)


def of_rows(folder, rows, **sections):
    return prepared(folder, write_jsonl(folder / "chats.jsonl", rows).name, **sections)


def shown(result):
    texts = []
    for row in result.rows():
        edges = [0, *row["spans"]]
        pieces = [result.tokenizer.decode(row["tokens"][a:b]) for a, b in pairwise(edges)]
        texts.append("".join(f"«{piece}»" if number % 2 else piece for number, piece in enumerate(pieces)))
    return texts


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_teaches_what_it_means(tmp_path, name):
    row, expected = SHAPES[name]
    result = of_rows(tmp_path, [row])
    assert shown(result) == [expected]
    assert set(result.source.unused_columns) <= {"rejected", "output"}


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.csv", lambda table, path: table.to_csv(path)),
        (
            "b.csv",
            lambda table, path: table.to_csv(path, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
        ),
        ("a.parquet", lambda table, path: table.to_parquet(path)),
        ("a.json", lambda table, path: table.to_json(path)),
        ("b.json", lambda table, path: table.to_json(path, orient="records", indent=2)),
        ("a.jsonl", lambda table, path: table.to_json(path, orient="records", lines=True)),
    ],
)
def test_conversations_of_several_shapes_come_through_pandas(tmp_path, name, save):
    rows, expected = zip(*map(SHAPES.get, ["OpenAI's tools", "a weight of 0", "a reasoning field"]), strict=True)
    save(pd.DataFrame(rows), tmp_path / name)
    assert shown(prepared(tmp_path, name)) == list(expected)


@pytest.mark.parametrize("shape", ["OpenAI's tools", "SQuAD", "TRL's turn lists"])
def test_a_table_that_went_from_parquet_to_csv_is_read(tmp_path, shape):
    row, expected = SHAPES[shape]
    pd.DataFrame([row]).to_parquet(tmp_path / "a.parquet")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv")
    assert shown(prepared(tmp_path, "a.csv")) == [expected]


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("Human: How hot?\n\nAssistant:", " Very.", PLAIN),
        ("Human: How hot?", "Assistant: Very.", PLAIN),
        ("Human: How hot?\nAssistant: Cold.\nHuman: Sure?", "Very.", CORRECTED),
        ("Human: How hot?\n\nAssistant:", " Cold.\n\nHuman: Sure?\n\nAssistant: Very.", CORRECTED),
    ],
)
def test_a_prompt_that_is_a_transcript_becomes_turns(tmp_path, prompt, reply, expected):
    result = of_rows(tmp_path, [{"prompt": prompt, "completion": reply}])
    assert (shown(result), result.source.warnings) == ([expected], [])


@pytest.mark.parametrize(
    ("prompt", "warning"),
    [
        ("Human: a noun or an adjective?", None),
        ("Sum this up.\n\nHuman: Hi\n\nAssistant: Hello", None),
        ("Human: Hi\n\nAssistant: Hello", TRANSCRIPT_WARNING),
        ("Be brief.\n\nHuman: Hi\n\nAssistant:", TRANSCRIPT_WARNING),
        ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", TEMPLATE_WARNING),
        ("<s>[INST] Hi [/INST]", TEMPLATE_WARNING),
        ("<|start_header_id|>user<|end_header_id|>\n\nHi", TEMPLATE_WARNING),
        ("<start_of_turn>user\nHi", TEMPLATE_WARNING),
        ("<|user|>\nHi", TEMPLATE_WARNING),
    ],
)
def test_any_other_prompt_stays_one_turn_and_is_warned_of_if_it_spells_out_turns(tmp_path, prompt, warning):
    result = of_rows(tmp_path, [{"prompt": prompt, "completion": "Very."}])
    assert shown(result) == [PLAIN.replace("How hot?", prompt)]
    assert result.source.warnings == ([f"{warning} (1 row)"] if warning else [])


def csv_through_numpy(folder, rows):
    pd.DataFrame(rows).to_parquet(folder / "a.parquet")
    pd.read_parquet(folder / "a.parquet").to_csv(folder / "a.csv")
    return "a.csv"


def test_arrays_are_read_whether_numpy_wraps_them_or_not(tmp_path):
    short = {"conversations": sharegpt("human", "Hi", "gpt", "Yo")}
    assert shown(prepared(tmp_path, csv_through_numpy(tmp_path, [short]))) == ["<|user|>Hi<eos><|assistant|>«Yo<eos>»"]
    assert "} {" in (tmp_path / "a.csv").read_text()
    nested = {"instruction": "How hot?", "output": "Very.", "history": [["Hi", "Hello."]] * 2}
    expected = "<|user|>Hi<eos><|assistant|>«Hello.<eos>»" + WITH_HISTORY
    assert shown(prepared(tmp_path, csv_through_numpy(tmp_path, [nested]))) == [expected]


@pytest.mark.parametrize("text", ["[1] [2]", "[1] 2", "[see note 3]", "[it's open", "['" + "\\'" * 100_000], ids=len)
def test_a_text_that_only_starts_like_an_array_stays_text(text):
    assert parse_literal(text) is text


def test_a_run_that_could_not_read_an_array_restores_its_shards_without_it(tmp_path):
    rows = [{"conversations": sharegpt("human", "Hi" * count, "gpt", "Yo")} for count in (1, 20, 21, 22)]
    sources = [{"name": "s", "files": csv_through_numpy(tmp_path, rows)}]
    with first_rules():
        run = new_run(tmp_path, sources, task="sft", data={"validation": 0})
    assert run.dataset().sources["s"].dropped == {"bad row": 1}
    assert Prepared(tmp_path, sources, task="sft", name="new", data={"validation": 0}).source.dropped == {}
    assert_restores_from_its_files(run)


def test_what_cannot_be_learnt_is_dropped_and_counted(tmp_path):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    rows = [
        {"messages": [ASK, SAY | {"train_detail": True}]},
        {"messages": [ASK, WRONG], "label": False},
        {"instruction": "How hot?", "output": "Cold.", "kto_tag": "False"},
        {"prompt": "How hot?", "completions": ["It glows.", "Cold."], "labels": [True, False]},
        {"messages": [ASK, WRONG | {"weight": 0}]},
        {"messages": [picture, SAY]},
        {"messages": [ASK, WRONG], "images": ["a.png"]},
        {"messages": [ASK, SAY | {"content": [{"text": "Cold.", "weight": 0}, {"text": "Very."}]}]},
        {"messages": [ASK, {"role": "narrator", "content": "Cold."}]},
    ]
    result = of_rows(tmp_path, rows)
    assert shown(result) == [PLAIN]
    assert result.source.dropped == {
        "labelled false": 3,
        "no reply": 1,
        "not text": 2,
        "partly masked": 1,
        "bad row": 1,
    }


def test_a_lone_surrogate_in_a_turn_is_named(tmp_path):
    result = of_rows(tmp_path, [{"messages": [ASK, SAY]}, {"messages": [ASK, SAY | {"content": "\ud800"}]}])
    assert [example.text for example in result.source.examples["bad row"]] == ["the text holds a lone surrogate"]


def test_with_the_loss_on_everything_a_reply_of_weight_zero_is_still_not_learnt(tmp_path):
    result = of_rows(tmp_path, [SHAPES["a weight of 0"][0]], data={"validation": 0, "loss_on": "all"})
    assert shown(result) == [
        "<|user|>«How hot?<eos><|assistant|>»Cold.<eos>«<|user|>Sure?<eos><|assistant|>Very.<eos>»"
    ]


def test_the_report_names_unused_text_and_a_spelt_end_token(tmp_path):
    rows = [
        {"prompt": "How hot?", "completion": "Very.<|endoftext|>", "hint": "It glows.", "score": 3},
        {"messages": [ASK | {"name": "Ada"}, SAY | {"weight": 0.5}], "hint": "It glows."},
    ]
    source = of_rows(tmp_path, rows).source
    assert source.unused_columns == {"hint": 2, "messages.name": 1, "messages.weight": 1}
    assert ["`hint` (2 rows)" in source.warnings[0], "spelling an end token" in source.warnings[1]] == [True, True]


def test_a_templates_own_reason_for_refusing_every_row_is_shown(tmp_path):
    save_tokenizer(tmp_path / "gemma", STYLES["gemma"].template)
    with pytest.raises(InputError, match=r"chats\.jsonl, line 1: .*the roles must alternate"):
        of_rows(tmp_path, [{"messages": [ASK, AGAIN, SAY]}], tokenizer={"kind": "pretrained", "path": "gemma"})


@pytest.mark.parametrize("task", ["lm", "sft"])
@pytest.mark.parametrize(
    ("adds_bos", "bos", "expected"), [(True, "auto", 1), (False, "auto", 0), (True, False, 0), (False, True, 1)]
)
def test_the_start_token_comes_as_the_pretrained_tokenizer_adds_it(tmp_path, task, adds_bos, bos, expected):
    start = save_tokenizer(tmp_path / "base", None, adds_bos=adds_bos).bos_token_id
    rows = Prepared(tmp_path, task=task, tokenizer={"kind": "pretrained", "path": "base"}, data={"bos": bos}).rows()
    assert {(row["tokens"][0] == start, row["tokens"].count(start)) for row in rows} == {(bool(expected), expected)}


def test_a_template_that_writes_the_start_token_gets_no_second_one(tmp_path):
    start = save_tokenizer(tmp_path / "base", STYLES["llama3"].template, adds_bos=True).bos_token_id
    result = of_rows(tmp_path, [{"messages": [ASK, SAY]}], tokenizer={"kind": "pretrained", "path": "base"})
    assert result.rows()[0]["tokens"].count(start) == 1
