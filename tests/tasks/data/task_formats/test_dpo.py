"""Preference data, in the shapes in which it is published."""

import json

import pytest

from lmkiln.errors import InputError
from support import Prepared, preferences, prose, write_jsonl


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def packed(folder, rows, context=240, **source):
    write_jsonl(folder / "pairs.jsonl", rows)
    sources = [{"name": "pairs", "files": "pairs.jsonl", **source}]
    return Prepared(folder, sources, task="dpo", data={"validation": 0}, model={"context": context})


def sides(prepared):
    """Of the only pair: each side's prompt, and what is learnt of it."""
    (row,) = prepared.rows()
    decode = prepared.tokenizer.decode
    columns = ((row["tokens"], row["spans"]), (row["rejected"], row["rejected_spans"]))
    return [(decode(ids[:start]), decode(ids[start:stop])) for ids, (start, stop) in columns]


EARLIER = [user("Hi"), assistant("Hello")]
ASKED = [*EARLIER, user("Why?")]
TRANSCRIPT = "Human: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant:"
SHAPES = {
    "TRL": {"prompt": ASKED, "chosen": [assistant("So.")], "rejected": [assistant("No.")]},
    "TRL, implicit": {"chosen": [*ASKED, assistant("So.")], "rejected": [*ASKED, assistant("No.")]},
    "with a prompt": {"prompt": "Why?", "chosen": [*ASKED, assistant("So.")], "rejected": [*ASKED, assistant("No.")]},
    "with messages": {
        "messages": [*ASKED, assistant("So.")],
        "chosen": [*ASKED, assistant("So.")],
        "rejected": [*ASKED, assistant("No.")],
    },
    "spelt": {"Prompt": json.dumps(ASKED), "Chosen": json.dumps([assistant("So.")]), "Rejected": "No."},
    "Alpaca": {"instruction": "Why?", "input": "", "history": [["Hi", "Hello"]], "chosen": "So.", "rejected": "No."},
    "ShareGPT": {
        "conversations": [{"from": a, "value": b} for a, b in [("human", "Hi"), ("gpt", "Hello"), ("human", "Why?")]],
        "chosen": {"from": "gpt", "value": "So."},
        "rejected": {"from": "gpt", "value": "No."},
    },
    "HH": {
        "chosen": "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant: So.",
        "rejected": "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant: No.",
    },
    "a transcript": {"prompt": f"\n\n{TRANSCRIPT}", "chosen": " So.", "rejected": " No."},
    "a transcript in lines": {"prompt": TRANSCRIPT.replace("\n\n", "\r\n") + " ", "chosen": "So.", "rejected": "No."},
    "a transcript in one line": {"question": TRANSCRIPT.replace("\n\n", " "), "chosen": "So.", "rejected": "No."},
    "a transcript, repeated": {"prompt": TRANSCRIPT, "chosen": f"{TRANSCRIPT} So.", "rejected": f"{TRANSCRIPT} No."},
    "a transcript, and turns": {
        "prompt": TRANSCRIPT,
        "chosen": [*ASKED, assistant("So.")],
        "rejected": [assistant("No.")],
    },
    "a transcript that the replies end": {
        "prompt": TRANSCRIPT.removesuffix("Assistant:"),
        "chosen": "Assistant: So.",
        "rejected": "\n\nAssistant: No.",
    },
    "OpenAI": {
        "input": {"messages": ASKED},
        "preferred_output": [assistant("So.")],
        "non_preferred_output": [assistant("No.")],
    },
}
PROMPT = "<|user|>Hi<eos><|assistant|>Hello<eos><|user|>Why?<eos><|assistant|>"


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_pair(tmp_path, shape):
    prepared = packed(tmp_path, [SHAPES[shape]])
    assert sides(prepared) == [(PROMPT, "So.<eos>"), (PROMPT, "No.<eos>")]
    assert not prepared.source.warnings


def test_columns_can_be_named(tmp_path):
    row = {"q": ASKED, "answers": {"good": "So.", "bad": "No."}}
    prepared = packed(tmp_path, [row], prompt="q", response="answers.good", rejected="answers.bad")
    assert sides(prepared) == [(PROMPT, "So.<eos>"), (PROMPT, "No.<eos>")]


def test_columns_can_be_numbered(tmp_path):
    (tmp_path / "pairs.csv").write_text("a,b,c\nWhy?,So.,No.\n")
    source = {"name": "s", "files": "pairs.csv", "header": True, "prompt": 1, "response": 2, "rejected": 3}
    prepared = Prepared(tmp_path, [source], task="dpo", data={"validation": 0})
    assert [reply for _, reply in sides(prepared)] == ["So.<eos>", "No.<eos>"]


def test_a_reply_may_be_a_digit_and_the_turns_may_be_in_any_column(tmp_path):
    prepared = packed(tmp_path, [{"talk": ASKED, "answer": "4", "chosen": "5", "rejected": "7"}], messages="talk")
    assert sides(prepared) == [(PROMPT, "5<eos>"), (PROMPT, "7<eos>")]
    assert prepared.source.unused_columns == {"answer": 1}


def test_pairs_that_teach_nothing_are_dropped_and_counted(tmp_path):
    long = "The potter sold the heavy door. " * 60
    rows = [
        {"prompt": "A", "chosen": "Same.", "rejected": " Same.\n"},
        {"prompt": "B", "chosen": long + "Yes", "rejected": long + "No"},
        {"prompt": "C", "chosen": long, "rejected": long.upper()},
        {"prompt": "D", "chosen": "Yes", "rejected": []},
        {"chosen": [user("E"), assistant("Yes")], "rejected": [user("F"), assistant("No")]},
    ]
    source = packed(tmp_path, rows + preferences(3)).source
    assert source.dropped == {
        "equal sides": 1,
        "equal sides within model.context": 1,
        "no reply": 1,
        "different prompts": 1,
    }
    assert (source.read, source.train.documents, source.truncated) == (8, 4, 1)


def ranked(prompts, replies=4):
    """Several pairs for each prompt, in two shapes and with stray white space."""
    return [
        {"prompt": [user(text)] if number % 2 else f"{text}\n", "chosen": f"Reply {number}.", "rejected": "No."}
        for number in range(replies)
        for text in prompts
    ]


def prompts_by_split(folder, rows, validation, task="dpo"):
    write_jsonl(folder / "a.jsonl", rows[::2])
    write_jsonl(folder / "b.jsonl", rows[1::2])
    sources = [{"name": name, "files": f"{name}.jsonl"} for name in "ab"]
    prepared = Prepared(folder, sources, task=task, data={"validation": validation})
    return [
        {text.partition("<|assistant|>")[0].strip() for text in prepared.texts(side)}
        for side in ("train", "validation")
    ]


@pytest.mark.parametrize("validation", ["auto", 0.3])
def test_all_pairs_of_a_prompt_fall_on_one_side_and_stay_there_as_the_corpus_grows(tmp_path, validation):
    prompts = prose(101, sentences=1)
    train, held_out = prompts_by_split(tmp_path, ranked(prompts[:61]), validation)
    assert held_out
    assert not train & held_out
    later_train, later_held_out = prompts_by_split(tmp_path, ranked(prompts, replies=6), validation)
    assert (train < later_train, held_out <= later_held_out, later_train & later_held_out) == (True, True, set())


def test_instruction_data_is_still_split_by_the_whole_conversation(tmp_path):
    train, held_out = prompts_by_split(tmp_path, ranked(prose(61, sentences=1)), 0.3, task="sft")
    assert train & held_out


def test_the_pairs_of_a_lone_prompt_all_train(tmp_path):
    train, held_out = prompts_by_split(tmp_path, ranked(["Why?"], replies=40), "auto")
    assert (len(train), held_out) == (1, set())


def test_instruction_data_is_refused_with_the_columns_that_it_lacks(tmp_path):
    with pytest.raises(InputError, match="no `chosen` and `rejected`"):
        packed(tmp_path, [{"prompt": "A", "response": "B"}])
