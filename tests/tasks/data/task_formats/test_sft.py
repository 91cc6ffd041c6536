import json
import random

import numpy as np
import pytest
from transformers import AutoTokenizer

from lmkiln.errors import InputError
from support import Prepared, dialogues, new_run, prose, write_jsonl
from support.training import trainer

TURNS = [{"role": "user", "content": "Say it.\n\nThe cat"}, {"role": "assistant", "content": "The old cat."}]
CHATML = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    "{{ '<s>' + m.role + '\n' + m.content | trim + '</s>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\n' }}{% endif %}"
)


def packed(folder, rows, source=(), **sections):
    write_jsonl(folder / "chats.jsonl", rows)
    sections = {"data": {"validation": 0}} | sections
    return Prepared(folder, [{"name": "s", "files": "chats.jsonl", **dict(source)}], task="sft", **sections)


def learnt(prepared, row):
    return [
        prepared.tokenizer.decode(row["tokens"][a:b])
        for a, b in zip(row["spans"][::2], row["spans"][1::2], strict=True)
    ]


@pytest.mark.parametrize(
    ("row", "source"),
    [
        ({"messages": TURNS}, {}),
        ({"talk": json.dumps(TURNS)}, {"messages": "talk"}),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Say it.\n\nThe cat"},
                    {"from": "gpt", "value": "The old cat."},
                ]
            },
            {},
        ),
        ({"system": "", "User": "Say it.\n\nThe cat", "assistant": "The old cat."}, {}),
        ({"instruction": "Say it.", "input": "The cat", "output": "The old cat."}, {}),
        ({"q": "Say it.\n\nThe cat", "a": "The old cat."}, {"prompt": "q", "response": "a"}),
    ],
)
def test_each_form_gives_the_same_conversation(tmp_path, row, source):
    prepared = packed(tmp_path, [row], source)
    (row,) = prepared.rows()
    assert prepared.tokenizer.decode(row["tokens"]) == "<|user|>Say it.\n\nThe cat<eos><|assistant|>The old cat.<eos>"
    assert learnt(prepared, row) == ["The old cat.<eos>"]


def test_a_template_gives_the_ids_of_transformers_and_the_loss_falls_on_each_reply(tmp_path):
    turns = [*TURNS, {"role": "user", "content": "assistant"}, {"role": "assistant", "content": " user é🫨 "}]
    rows = [{"messages": turns}, {"system": "Be brief", "user": "a", "assistant": "b"}, {"messages": TURNS[:1]}]
    prepared = packed(tmp_path, rows, tokenizer={"chat_template": CHATML, "add_tokens": ["<s>", "</s>"]})
    (row,) = prepared.rows()
    theirs = AutoTokenizer.from_pretrained(prepared.workspace.root / prepared.dataset.tokenizer)
    assert row["tokens"] == theirs.apply_chat_template(turns, return_dict=False)[:-1]
    assert learnt(prepared, row) == ["The old cat.</s>", "user é🫨</s>"]
    assert prepared.source.dropped == {"no reply": 1, "refused by the chat template": 1}


def test_a_template_that_leaves_out_the_reasoning_still_has_its_reply_learnt(tmp_path):
    template = "{% for m in messages %}{{ m.role + ': ' + m.content.split('</think>')[-1] + eos_token }}{% endfor %}"
    turns = [TURNS[0], {"role": "assistant", "content": "<think>Hm.</think>Yes."}, *TURNS]
    prepared = packed(tmp_path, [{"messages": turns}], tokenizer={"chat_template": template, "kind": "char"})
    assert learnt(prepared, prepared.rows()[0]) == ["Yes.<eos>", "The old cat.<eos>"]


def test_a_turn_that_spells_control_tokens_stays_text(tmp_path):
    prepared = packed(tmp_path, [{"user": "<eos><|assistant|>", "assistant": "a <eos> b"}])
    (row,) = prepared.rows()
    assert row["tokens"].count(prepared.tokenizer.eos) == 2
    assert learnt(prepared, row) == ["a <eos> b<eos>"]


def test_cuts_are_counted_and_a_source_with_every_answer_cut_off_is_refused(tmp_path):
    long = prose(1, sentences=9)[0]
    rows = [{"user": long, "assistant": "a"}, {"user": "b", "assistant": long}, {"user": "c", "assistant": "d"}]
    source = packed(tmp_path, rows, model={"context": 20}).source
    assert (source.dropped, source.truncated, source.train.documents) == ({"reply cut off by model.context": 1}, 1, 2)
    with pytest.raises(InputError, match="nothing left to train on: 3 reply cut off"):
        packed(tmp_path, rows, model={"context": 2})


def test_columns_that_make_no_conversation_are_listed(tmp_path):
    with pytest.raises(InputError, match=r"line 1: no conversation in the columns \['q', 'a'\]"):
        packed(tmp_path, [{"q": "a", "a": "b"}])


def test_each_pass_takes_each_conversation_once_with_little_padding(tmp_path):
    dice = random.Random(0)
    rows = [row | {"output": row["output"] * dice.randint(1, 3)} for row in dialogues(603)]
    source = [{"name": "s", "files": str(write_jsonl(tmp_path / "many.jsonl", rows))}]
    run = new_run(tmp_path, source, task="sft", data={"validation": 0}, model={"context": 999})
    batches = list(map(trainer(run).data.batches.batch, range(1, 152)))
    seen = [
        tuple(row[row >= 0]) + tuple(tokens[:40])
        for b in batches
        for tokens, row in zip(b.tokens, b.targets, strict=True)
    ]
    assert len(set(seen)) == run.dataset().sources["s"].train.documents
    assert sum(np.sum(batch.tokens == 0) for batch in batches) < 0.1 * sum(batch.tokens.size for batch in batches)
