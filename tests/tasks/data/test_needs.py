"""What `plan` expects of the data stage, against what that then takes."""

import gzip
import random
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln import Recipe
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data import needs
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.data.read.formats import plain_text
from lmkiln.tasks.runs import plan
from support import Prepared, write_jsonl, write_recipe


@cache
def documents(count, sentences, seed=0):
    dice = random.Random(seed)
    words = ["".join(dice.choices("abcdefghijklmnop", k=dice.randint(2, 8))) for _ in range(3000)]
    return [" ".join(dice.choices(words, k=9 * sentences)) for _ in range(count)]


def recipe_of(folder, source, **sections):
    return Recipe.load(write_recipe(folder, [{"name": "s", **source}], **sections))


def cache_bytes(workspace):
    return sum(path.stat().st_size for path in workspace.root.glob("cache/[cdp]*/*/*"))


@pytest.mark.parametrize(("sentences", "dedup"), [(40, "exact"), (1, "exact"), (1, "near")])
def test_plan_foresees_the_disk_of_long_and_short_documents_and_of_a_new_tokenizer(tmp_path, sentences, dedup):
    write_jsonl(tmp_path / "a.jsonl", documents(8000 // sentences, sentences))
    home = Workspace(tmp_path / "workspace")
    for tokenizer in ({"vocab_size": 4000}, {"kind": "char"}):
        recipe = recipe_of(tmp_path, {"files": "a.jsonl"}, tokenizer=tokenizer, data={"dedup": dedup})
        before = plan.plan(recipe, home)
        taken = -cache_bytes(home)
        prepare(recipe, home)
        taken += cache_bytes(home)
        assert 0.85 < before.data_stage.disk / taken < 1.4
        assert "data_stage" not in plan.plan(recipe, home).model_dump()


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("limit", [None, 5000])
def test_the_text_is_told_from_a_files_head_whatever_else_it_holds(tmp_path, monkeypatch, name, limit):
    monkeypatch.setattr(needs, "_HEAD_BYTES", 2**18)
    rows = [
        {"text": text, "html": other} for text, other in zip(documents(20_000, 1), documents(20_000, 3), strict=True)
    ]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(write_jsonl(tmp_path / "a.jsonl", rows).read_bytes()))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    recipe = recipe_of(tmp_path, {"files": name, "max_documents": limit})
    home = Workspace(tmp_path / "workspace")
    estimate = needs.total_size(needs.text_to_clean(recipe, prepare(recipe, home, None), home).values())
    kept = [row["text"] for row in rows[:limit]]
    assert estimate == pytest.approx((sum(map(len, kept)), len(kept)), rel=0.1)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
@pytest.mark.parametrize("count", [100, 2500, 8000])
def test_the_text_is_told_of_a_reader_that_reads_a_block_ahead(tmp_path, monkeypatch, name, count):
    monkeypatch.setattr(needs, "_HEAD_BYTES", 2**17)
    monkeypatch.setattr(needs, "_READ_BYTES", 2**12)
    monkeypatch.setattr(plain_text, "BLOCK_CHARS", 2**18)
    lines = documents(count, 5)
    (tmp_path / "a.txt").write_text("\n".join(lines))
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress((tmp_path / "a.txt").read_bytes()))
    recipe = recipe_of(tmp_path, {"files": name, "documents": "line"})
    home = Workspace(tmp_path / "workspace")
    estimate = needs.total_size(needs.text_to_clean(recipe, prepare(recipe, home, None), home).values())
    assert estimate == pytest.approx((sum(map(len, lines)), count), rel=0.1)


def test_plan_knows_the_size_of_a_pretrained_tokenizer_before_it_is_cached(tmp_path):
    folder = tmp_path / "first/workspace" / Prepared(tmp_path / "first").dataset.tokenizer
    tokenizer = {"kind": "pretrained", "path": str(folder), "vocab_size": 8192}
    recipe = Recipe.load(write_recipe(tmp_path, tokenizer=tokenizer))
    home = Workspace(tmp_path / "workspace")
    before = plan.plan(recipe, home)
    prepare(recipe, home)
    assert before.parameters == plan.plan(recipe, home).parameters


def test_plan_foresees_that_grouped_files_are_all_cleaned_under_max_documents(tmp_path):
    texts = documents(1000, 40)
    for number in range(100):
        write_jsonl(tmp_path / f"a/{number:02}.jsonl", texts[10 * number : 10 * number + 10])
    recipe = recipe_of(tmp_path, {"files": "a", "max_documents": 30})
    home = Workspace(tmp_path / "workspace")
    before = plan.plan(recipe, home)
    assert [job.name for job in before.stages] == [job.name for job in prepare(recipe, home).stages]
    assert 0.7 < before.data_stage.disk / cache_bytes(home) < 1.4


def test_plan_refuses_a_source_that_is_one_empty_file(tmp_path):
    (tmp_path / "a.jsonl").touch()
    report = plan.plan(recipe_of(tmp_path, {"files": "a.jsonl"}), Workspace(tmp_path / "workspace"))
    assert report.problems == ["source 's' gives no documents from a.jsonl: there are none"]


def test_too_many_workers_for_the_memory_are_warned_of(tmp_path):
    reports = [
        plan.plan(Recipe.load(write_recipe(tmp_path, compute={"workers": count})), Workspace(tmp_path / "workspace"))
        for count in (1, 4096)
    ]
    assert ["lower compute.workers" in " ".join(report.warnings) for report in reports] == [False, True]
