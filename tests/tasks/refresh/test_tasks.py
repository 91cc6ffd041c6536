"""Refreshes of fine-tuned models, of translators and of chains."""

import random

import pytest

from lmkiln.errors import InputError
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.manage.promote import promote
from lmkiln.tasks.runs import held_out, status
from support import COLUMNS, later_stages, pairs, preferences, prose, write_jsonl, write_recipe
from support.families import ADAMW, PRETRAINED, write_base
from support.nights import challenger, refresh, refresh_all

QUIET = {"eval": {"every": 999, "max_tokens": 20_000, "prompts": []}, "checkpoint": {"every": 999}}
_WORDS = sorted({word for text in prose(50) for word in text.strip(".").split() if word.isalpha()})


def echoes(count, seed):
    """Conversations in which the reply follows from the last word of the prompt."""
    dice = random.Random(seed)
    prompts = [dice.choices(_WORDS, k=2) + dice.choices("abcdef") for _ in range(count)]
    return [{"instruction": " ".join(words), "output": words[-1].upper() * 3} for words in prompts]


def misaligned(rows, column):
    return [row | {column: other[column]} for row, other in zip(rows, rows[1:] + rows[:1], strict=True)]


def flipped(rows, _):
    return [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]


CASES = {
    "sft": (echoes, misaligned, "output", {"train": {"steps": None, "epochs": 4, "batch_size": 16}}),
    "translation": (pairs, misaligned, "to", {"train": {"steps": None, "epochs": 6, "batch_tokens": 600}}),
    "dpo": (
        preferences,
        flipped,
        None,
        {"model": PRETRAINED | {"lora": {"rank": 4}}, "train": {"steps": None, "epochs": 1, "batch_size": 16} | ADAMW},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", CASES)
def test_new_examples_are_learnt_from_the_start_and_wrong_ones_are_set_aside(tmp_path, task):
    rows, spoil, column, sections = CASES[task]
    write_base(tmp_path / "base")
    write_jsonl(tmp_path / "data/a.jsonl", rows(60 if task == "dpo" else 300, 0))
    sources = [{"name": "s", "files": "data", **COLUMNS[task]}]
    write_recipe(tmp_path, sources, task=task, **sections, **QUIET)
    first, _ = refresh(tmp_path)

    write_jsonl(tmp_path / "data/good.jsonl", rows(100 if task == "dpo" else 300, 10))
    write_jsonl(tmp_path / "data/wrong.jsonl", spoil(rows(60 if task == "dpo" else 150, 20), column))
    run, outcome = refresh(tmp_path)
    assert (run.name, outcome.outcome, outcome.new_files) == ("tiny-3", "promoted", ["data/good.jsonl"])
    assert list(outcome.evidence) == ["data/wrong.jsonl"]
    assert "its answers do not fit its prompts" in outcome.evidence["data/wrong.jsonl"]
    assert (run.manifest.continues, run.manifest.base_folder) == (None, first.manifest.base_folder)
    assert [file.name for file in run.dataset().sources["s"].files] == ["data/a.jsonl", "data/good.jsonl"]
    assert set(held_out.kept_by(first)) < set(held_out.kept_by(run))


def test_continued_pretraining_of_adapters_goes_on_from_the_champion_over_one_base(tmp_path):
    write_base(tmp_path / "base")
    write_jsonl(tmp_path / "data/a.jsonl", prose(60))
    model = PRETRAINED | {"lora": {"rank": 4}}
    write_recipe(tmp_path, [{"name": "s", "files": "data"}], model=model, train=ADAMW | {"steps": 10}, **QUIET)
    first, _ = refresh(tmp_path)
    write_jsonl(tmp_path / "data/b.jsonl", prose(10, 1))
    run, outcome = refresh(tmp_path)
    assert (outcome.outcome, run.manifest.continues.name) == ("promoted", "tiny")
    assert next(run.metrics.read())[0]["val/s/loss"] == pytest.approx(first.latest_metrics()["val/loss"], rel=1e-5)
    assert len(list((tmp_path / "workspace/bases").glob("[!.]*"))) == 1


def test_training_anew_waits_while_a_file_that_it_needs_cannot_be_read(tmp_path):
    path = write_jsonl(tmp_path / "data/a.jsonl", echoes(100, 0))
    write_recipe(tmp_path, [{"name": "s", "files": "data"}], task="sft", train={"steps": 2}, **QUIET)
    refresh(tmp_path)
    whole = path.read_text()
    path.write_text("garbage\n" * 50)
    write_jsonl(tmp_path / "data/b.jsonl", echoes(50, 1))
    assert "data/a.jsonl cannot be used as it is now" in refresh(tmp_path)[1].reason
    path.write_text(whole)
    assert list(challenger(tmp_path).manifest.new) == ["data/b.jsonl"]


@pytest.mark.slow
def test_each_stage_of_a_chain_has_its_own_champion_and_follows_the_one_before(tmp_path):
    def night(*overrides):
        return [(run.name, outcome.outcome) for run, outcome in refresh_all(tmp_path, *overrides)]

    write_jsonl(tmp_path / "corpus/a.jsonl", prose(100))
    (chat, _) = later_stages(tmp_path)
    chat |= {"data": {"sources": [{"name": "chats", "files": "chats"}], "validation": 0.3}, "train": {"epochs": 2}}
    write_jsonl(tmp_path / "chats/a.jsonl", echoes(100, 0))
    write_recipe(tmp_path, [{"name": "s", "files": "corpus"}], then=[chat], **QUIET)
    workspace = Workspace(tmp_path / "workspace")
    assert night() == [("tiny", "first"), ("tiny.chat", "first")]
    write_jsonl(tmp_path / "chats/b.jsonl", echoes(200, 1))
    assert night() == [("tiny", "skipped"), ("tiny.chat-2", "promoted")]

    write_jsonl(tmp_path / "corpus/b.jsonl", prose(20, 1))
    with pytest.raises(InputError):
        night("then.chat.data.sources.chats.files=unmounted")
    last = status.describe(workspace.run("tiny")).last_refresh
    assert (last.outcome, last.summary[:41]) == ("failed", "failed: tiny: promoted; then tiny.chat: s")
    assert night("refresh.tolerance=9")[0] == ("tiny-2", "skipped")
    assert workspace.run("tiny.chat-3").manifest.after.name == "tiny-2"

    promote(workspace.run("tiny.chat"), workspace)
    assert [own.champion for own in promote(workspace.run("tiny"), workspace).then] == ["tiny.chat-2"]
    assert night() == [("tiny", "skipped"), ("tiny.chat-2", "skipped")]
