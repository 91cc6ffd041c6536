"""`init` finds what some files hold, and `prepare` accepts what it writes."""

import json
from pathlib import Path

import pandas as pd
import pytest

from lmkiln import Recipe
from lmkiln.cli.commands.plan import format_plan
from lmkiln.errors import InputError
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.data.task_formats.transcripts import TEMPLATE_WARNING
from lmkiln.tasks.init_recipe import base_section, for_files
from lmkiln.tasks.runs.plan import plan
from lmkiln.tasks.runs.spec import resolve_new
from support import FRENCH, Prepared, dialogues, prose, write_jsonl
from support.chat_templates import SMOLLM2, save_tokenizer
from support.families import write_base

ENGLISH = prose(30, sentences=1)
PAIRS = [(english, f"{FRENCH[: 50 + number]}.") for number, english in enumerate(ENGLISH)]
CHATS = [[{"from": "human", "value": text}, {"from": "gpt", "value": "Yes."}] for text in ENGLISH]
TOOLS = json.dumps([{"name": "probe", "description": " ".join(prose(2))}])


def lines(rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)


FOUND = {
    "text beside ids": (
        {"a.jsonl": lines({"url": "https://a.b/" + "c" * 99, "body": t} for t in ENGLISH)},
        "lm",
        {"text": "body"},
    ),
    "nested text": ({"a.jsonl": lines({"page": {"text": text}} for text in ENGLISH)}, "lm", {"text": "page.text"}),
    "quoted cells": ({"a.tsv": lines(["text", *(f'"{text} ""So."""' for text in ENGLISH)])}, "lm", {"quoting": True}),
    "long tools": ({"a.jsonl": lines({"conversations": chat, "tools": TOOLS} for chat in CHATS)}, "sft", {}),
    "a header like a sentence": (
        {"a.csv": lines(["No.,prompt,response", *(f"1,{t},Yes." for t in ENGLISH)])},
        "sft",
        {},
    ),
    "an id beside two languages": (
        {"a.jsonl": lines({"id": "row-" + "a" * n, "en": a, "fr": b} for n, (a, b) in enumerate(PAIRS))},
        "translation",
        {"source": "en", "target": "fr"},
    ),
    "preferences": ({"a.jsonl": lines({"prompt": t, "chosen": "Yes.", "rejected": "No."} for t in ENGLISH)}, "sft", {}),
    "named languages": ({"a.csv": pd.DataFrame(PAIRS, columns=["en", "fr"]).to_csv()}, "translation", {"target": "fr"}),
    "unnamed languages": ({"a.jsonl": lines({"a": a, "b": b} for a, b in PAIRS)}, "translation", {"target": "b"}),
    "the Hub's pairs": (
        {"a.jsonl": lines({"translation": {"en": a, "fr": b}} for a, b in PAIRS)},
        "translation",
        {"target": "fr"},
    ),
    "pairs without a header": (
        {"a.txt": lines(map("\t".join, PAIRS))},
        "translation",
        {"format": "tsv", "header": False, "source": "1", "target": "2"},
    ),
    "aligned files": (
        {"a.en": lines(ENGLISH), "a.fr": lines(french for _, french in PAIRS)},
        "translation",
        {"source": "a.en", "target": "a.fr"},
    ),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*paths, **options):
    """Return the recipe, what `init` says, and the data that `prepare` makes of it."""
    workspace = Workspace("workspace")
    new = for_files(paths, Path("recipe.yaml"), workspace, **options)
    Path("recipe.yaml").write_text(new.text)
    recipe = Recipe.load("recipe.yaml")
    return recipe, "\n".join(new.findings), prepare(resolve_new(recipe, workspace).recipe, workspace).dataset


@pytest.mark.parametrize("name", FOUND)
def test_the_task_and_the_columns_are_found(name):
    files, task, keys = FOUND[name]
    for path, text in files.items():
        Path(path).write_text(text)
    recipe, findings, dataset = init(*files)
    assert (recipe.task, {key: getattr(recipe.data.sources[0], key) for key in keys}) == (task, keys)
    assert ("(fr)" if task == "translation" else "in en") in findings
    (source,) = dataset.sources.values()
    assert (source.read, source.dropped, source.truncated) == (30, {}, 0)


def test_it_says_what_it_leaves_out():
    write_jsonl(Path("set/train.jsonl"), [row | {"hint": "Think of pots."} for row in dialogues(30)])
    write_jsonl(Path("set/test.jsonl"), dialogues(5, seed=1))
    _, findings, _ = init("set")
    assert "left out test.jsonl, as the test split" in findings
    assert "not used: `hint` (30 rows)" in findings


def test_a_folder_of_aligned_splits_keeps_them_apart():
    Path("set").mkdir()
    for stem, rows in {"train": PAIRS[:20], "val": PAIRS[20:25], "test2016": PAIRS[25:]}.items():
        for side, code in enumerate(("en", "fr")):
            Path(f"set/{stem}.{code}").write_text(lines(row[side] for row in rows))
    _, _, dataset = init("set")
    sizes = [
        sum(getattr(s, split).documents for s in dataset.sources.values()) for split in ("train", "validation", "test")
    ]
    assert sizes == [20, 5, 5]


def test_a_quote_far_down_a_file_is_noticed():
    pd.DataFrame({"text": [*prose(1500, sentences=2), 'It is "hot".']}).to_csv("a.tsv", sep="\t")
    assert init("a.tsv")[0].data.sources[0].quoting


def test_a_source_of_one_document_is_never_wholly_held_out():
    for number, text in enumerate(prose(2)):
        Path(f"{number}.txt").write_text(text)
    assert [source.train.documents for source in init("0.txt", "1.txt")[2].sources.values()] == [1, 1]


def test_a_test_file_among_the_paths_is_warned_of_and_a_stray_file_is_named():
    write_jsonl(Path("set/train.jsonl"), dialogues(30))
    write_jsonl(Path("test.jsonl"), dialogues(30, seed=1))
    Path("set/notes.txt").write_text("To do.")
    assert "test.jsonl is named like a held-out split" in init("test.jsonl", "set/train.jsonl")[1]
    with pytest.raises(InputError, match=r"notes\.txt, line 1: .*give the others by a glob"):
        init("set")


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_init_plan_and_the_report_warn_of_prompts_that_have_a_template_already(tmp_path, task):
    write_base(tmp_path / "base", vocab_size=512)
    rows = [{"prompt": f"[INST] {text} [/INST]", "chosen": "Yes.", "rejected": "No."} for text in ENGLISH]
    write_jsonl(Path("a.jsonl"), rows)
    recipe, findings, dataset = init("a.jsonl", task=task, base=base_section("base", lora=False, quantize=False))
    assert TEMPLATE_WARNING in findings
    assert any(TEMPLATE_WARNING in warning for warning in dataset.sources["a"].warnings)
    assert TEMPLATE_WARNING in " ".join(plan(recipe, Workspace(tmp_path / "empty")).warnings)


def test_a_base_whose_template_cannot_show_the_calls_gets_lmkilns(tmp_path):
    save_tokenizer(write_base(tmp_path / "base", vocab_size=512), SMOLLM2, "<|im_end|>")
    write_jsonl(Path("a.jsonl"), [{"query": text, "answers": [{"name": "probe"}], "tools": TOOLS} for text in ENGLISH])
    recipe, findings, dataset = init("a.jsonl", base=base_section("base", lora=True, quantize=False))
    assert (recipe.tokenizer.chat_template, dataset.sources["a"].dropped) == ("builtin", {})
    assert "lmkiln's replaces it" in findings


def test_broken_messages_are_refused_and_not_taken_for_plain_text():
    write_jsonl(Path("a.jsonl"), [{"messages": [{"role": "narrator"}], "title": text} for text in ENGLISH])
    with pytest.raises(InputError, match=r"a\.jsonl, line 1: `messages`: .*give --task lm"):
        init("a.jsonl")


def test_files_of_two_tasks_are_refused():
    write_jsonl(Path("a.jsonl"), ENGLISH)
    write_jsonl(Path("b.jsonl"), dialogues(5))
    with pytest.raises(InputError, match=r"a\.jsonl holds text.*b\.jsonl conversations.*one task"):
        init("a.jsonl", "b.jsonl")


@pytest.mark.parametrize(("positions", "context", "cut"), [(4096, 1024, 1), (300, 300, 41)])
def test_the_context_cuts_almost_nothing_within_what_the_base_allows(tmp_path, positions, context, cut):
    write_base(tmp_path / "base", max_position_embeddings=positions)
    lengths = [1] * 360 + [20] * 40 + [90]
    write_jsonl(
        Path("a.jsonl"), [{"user": str(n), "assistant": prose(1, n, size)[0]} for n, size in enumerate(lengths)]
    )
    recipe, findings, dataset = init("a.jsonl", base=base_section("base", lora=False, quantize=True))
    assert (recipe.model.context, dataset.sources["a"].truncated) == (context, cut)
    assert f"cuts {cut} of the 401" in findings
    assert (recipe.model.quantize, recipe.model.lora is not None) == ("nf4", True)


def test_plan_shows_an_example_with_its_learnt_part_before_and_after_preparing(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"user": "How hot?", "assistant": "Very."}])
    for dry in (True, False):
        prepared = Prepared(tmp_path, [{"name": "s", "files": "a.jsonl"}], dry=dry, task="sft", data={"validation": 0})
        expected = "example, from a.jsonl:1\n  context  <|user|>How hot?<eos><|assistant|>\n  learnt   Very.<eos>"
        assert expected in format_plan(plan(prepared.recipe, prepared.workspace))
