"""Huge values, and a full disk."""

import random
import sys
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.modeling.chat.conversation import Conversation, Turn
from lmkiln.modeling.chat.template import ChatTemplate
from lmkiln.storage.files import DiskFull
from lmkiln.tasks.data import tokenizer
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.data.task_formats import batch_encoder
from support import Prepared, dialogues, no_room_beyond, prose, read_back, write_jsonl, write_recipe


@pytest.mark.parametrize(
    "setting",
    [
        *("model.width=1e9", "model.layers=1e6", "model.context=1e9", "model.vocab_size=2B", "model.moe.experts=1e6"),
        *("train.epochs=1e308", "train.batch_size=1e9", "train.steps=1e30", "data.sources.0.repeat=1e308"),
        *("compute.workers=1e6", "compute.devices=1e6", "compute.threads=1e6", "tokenizer.vocab_size=2B"),
    ],
)
def test_an_absurd_size_is_refused_with_its_limit(tmp_path, setting):
    with pytest.raises(InputError, match=rf"{setting.partition('=')[0]}: .*less than or equal to \d"):
        Recipe.load(write_recipe(tmp_path), [setting])


def test_endless_nesting_is_refused(tmp_path):
    with pytest.raises(InputError, match="nested too deeply"):
        Recipe.load(write_recipe(tmp_path), ["eval.prompts=" + "[" * 5000])


def test_a_row_of_millions_of_values_is_refused_but_text_with_as_many_commas_is_read(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "unused": [{}] * 1_100_000}])
    with pytest.raises(InputError, match=r"a\.jsonl, line 1: more than the limit of 1,048,576"):
        read_back(tmp_path, "a.jsonl")
    write_jsonl(tmp_path / "b.jsonl", ['", ' * 1_100_000])
    assert read_back(tmp_path, "b.jsonl").source.train.bytes == 3_300_000
    table = {"user": ["a", "b"], "assistant": ["c", "d"], "unused": [[], [{"x": 0}] * 600_000]}
    pq.write_table(pa.table(table), tmp_path / "c.parquet")
    with pytest.raises(InputError, match=r"c\.parquet, row 2: more than the limit"):
        Prepared(tmp_path, [{"name": "s", "files": "c.parquet"}], task="sft")


def test_only_as_much_of_a_huge_conversation_is_tokenized_as_could_fit(tmp_path):
    template = ChatTemplate(Prepared(tmp_path, task="sft").tokenizer)
    huge = " ".join(prose(300))
    for contents in (["Well?", huge], ["Well?", "Yes.", huge, "No."]):
        turns = Conversation([Turn(("user", "assistant")[n % 2], text) for n, text in enumerate(contents)])
        whole, spans, _ = template.encode(turns)
        cut, cut_spans, _ = template.encode(turns, max_tokens=33)
        assert (cut[:33], len(cut) < len(whole) / 20) == (whole[:33], True)
        assert [[min(end, 33) for end in span] for span in cut_spans] == [[min(e, 33) for e in span] for span in spans]


def test_a_template_that_asks_for_tools_renders_as_in_transformers(tmp_path):
    text = "{% if tools is not none or documents is not none %}Tools!{% endif %}{% for m in messages %}{{ m.content }}"
    prepared = Prepared(tmp_path, task="sft", tokenizer={"chat_template": text + "{{ eos_token }}{% endfor %}"})
    row = dialogues(1)[0]
    turns = [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": row["output"]}]
    reference = AutoTokenizer.from_pretrained(prepared.workspace.root / prepared.dataset.tokenizer)
    encoded = ChatTemplate(prepared.tokenizer).encode(Conversation([Turn(*turn.values()) for turn in turns]))
    assert encoded.ids == reference.apply_chat_template(turns, return_dict=False)


@pytest.mark.parametrize("seed", range(5))
def test_the_tokenizers_sample_has_no_long_word_and_loses_text_only_past_a_limit(seed):
    dice = random.Random(seed)
    text = "".join(dice.choice("ab \n") * dice.choice([1, 5, 256, 257, 3000]) for _ in range(40))
    assert sum(map(len, tokenizer._in_short_words(["a" * 5_000_000]))) < 700_000
    pieces = list(tokenizer._in_short_words([text]))
    assert "".join(pieces) == text
    assert max(len(word) for piece in pieces for word in piece.split()) <= 256


def test_gigatoken_is_started_afresh_now_and_then_and_may_be_missing(tmp_path, monkeypatch):
    own = Prepared(tmp_path).tokenizer
    memory = (SimpleNamespace(rss=size * 2**20) for size in (500, 700, 800, 900))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: next(memory))
    encoder = batch_encoder.BatchEncoder(own)
    engines = [encoder.encode(prose(2, seed)) and encoder._gigatoken for seed in range(4)]
    assert engines[0] is engines[1] is not engines[2] is not None
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    encoder = batch_encoder.BatchEncoder(own)
    assert (encoder.encode(["The potter"]).ids.tolist(), encoder.engine) == (own.encode("The potter"), "tokenizers")


@pytest.mark.parametrize(
    ("stage", "sections"),
    [
        ("clean", {"sources": [{"name": "s", "files": "prose.jsonl", "min_chars": 2}]}),
        ("dedup", {"data": {"dedup": "near"}}),
        ("tokenizer", {"tokenizer": {"vocab_size": 400}}),
        ("pack", {"data": {"bos": True}}),
    ],
)
def test_a_full_disk_is_one_message_with_the_path(tmp_path, stage, sections):
    prepared = Prepared(tmp_path)
    recipe = Recipe.load(write_recipe(tmp_path, **sections))
    with no_room_beyond(4000), pytest.raises(DiskFull, match=f"the disk is full at .*cache/{stage}/"):
        prepare(recipe, prepared.workspace)
