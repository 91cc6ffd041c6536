"""What a run has held out stays held out in all that descend from it."""

import pytest

from lmkiln.storage.formats import shards
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.runs import fork
from support import (
    Prepared,
    assert_restores_from_its_files,
    first_rules,
    new_run,
    nights,
    preferences,
    prose,
    write_jsonl,
)
from support.families import write_base
from support.training import train

QUICK = {"train": {"steps": 1}, "eval": {"max_tokens": 10**6, "prompts": []}}


def finished(folder, sources, **sections):
    prepared = Prepared(folder, sources, **QUICK | sections)
    run = new_run(folder, sources, **QUICK | sections)
    train(run)
    export_final_model(run)
    return prepared


def descendant(folder, sources, start, **sections):
    return Prepared(
        folder,
        sources,
        name="next",
        model={"init_from": start},
        tokenizer={"kind": "pretrained", "path": start},
        **sections,
    )


@pytest.mark.parametrize("share", [0, 0.02, 0.5])
def test_another_share_moves_no_document_across_the_line_even_two_runs_later(tmp_path, share):
    write_jsonl(tmp_path / "a.jsonl", prose(200))
    write_jsonl(tmp_path / "b.jsonl", prose(50, 1))
    first = finished(tmp_path, [{"name": "s", "files": "a.jsonl"}])
    finished(tmp_path, [{"name": "s", "files": "b.jsonl"}], name="between", model={"init_from": "tiny"})
    last = descendant(tmp_path, [{"name": "s", "files": "a.jsonl"}], "between", data={"validation": share})
    assert last.texts("train") == first.texts("train")
    assert last.texts("validation") == (first.texts("validation") if share else [])


def test_a_document_is_known_though_it_is_normalised_in_another_way(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [text.replace(" ", "  ") for text in prose(200)])
    first = finished(tmp_path, [{"name": "s", "files": "a.jsonl"}])
    last = descendant(tmp_path, [{"name": "s", "files": "a.jsonl", "collapse_whitespace": True}], "tiny")
    assert not {row["line"] for row in first.rows("validation")} & {row["line"] for row in last.rows("train")}


def test_text_that_was_cut_from_a_file_stays_out_of_a_run_on_the_whole_file(tmp_path):
    lines = prose(3000, sentences=2)
    (tmp_path / "whole.txt").write_text("\n".join(lines))
    (tmp_path / "start.txt").write_text("\n".join(lines[:2100]))
    (tmp_path / "end.txt").write_text("\n".join(lines[2100:]))
    sources = [{"name": "s", "files": "start.txt"}, {"name": "v", "files": "end.txt", "split": "validation"}]
    finished(tmp_path, sources, data={"validation": "auto"})
    last = descendant(tmp_path, [{"name": "s", "files": "whole.txt"}], "tiny")
    trained = {line for text in last.texts("train") for line in text.splitlines()}
    held_out = {line for text in last.texts("validation") for line in text.splitlines()}
    assert (len(trained & set(lines[2100:])) < 10, len(trained) > 1900) == (True, True)
    assert len(held_out & set(lines[:2100])) < 10 < len(held_out)


def transcripts(count, seed=0):
    return [row | {"instruction": f"Human: {row['instruction']}\n\nAssistant:"} for row in preferences(count, seed)]


def rows_of(run, split):
    paths = [shard.path for source in run.dataset().sources.values() for shard in source.splits[split].shards]
    return [row for table in shards.read_each(paths, run.store) for row in table.to_pylist()]


def lines_of(run, split):
    return {row["line"] for row in rows_of(run, split)}


TALKS = [{"name": "talks", "files": "talks"}]


@pytest.fixture(params=["sft", "dpo"])
def older_run(tmp_path, request):
    """A finished run of the first rules, which took each transcript for one turn."""
    write_jsonl(tmp_path / "talks/a.jsonl", transcripts(100))
    sections = {"task": request.param, "data": {"validation": 0.3}, "refresh": {"min_new": 0}, **QUICK}
    if request.param == "dpo":
        write_base(tmp_path / "base")
        sections["model"] = {"kind": "pretrained", "path": "base"}
    with first_rules():
        run = new_run(tmp_path, TALKS, **sections)
    train(run)
    export_final_model(run)
    return run


def test_an_older_runs_conversations_are_restored_as_it_read_them(older_run):
    assert_restores_from_its_files(older_run)


@pytest.mark.parametrize("name", ["a.jsonl", "renamed.jsonl"])
def test_a_refresh_of_an_older_run_validates_on_nothing_that_it_learnt(tmp_path, older_run, name):
    (tmp_path / "talks/a.jsonl").unlink()
    write_jsonl(tmp_path / "talks" / name, transcripts(100) + transcripts(60, seed=5))
    run = nights.challenger(tmp_path)
    assert lines_of(run, "validation")
    assert not lines_of(run, "validation") & lines_of(older_run, "train")
    assert run.dataset().rules_version == 1


def test_a_fork_of_an_older_run_validates_on_nothing_that_it_learnt(tmp_path, older_run):
    write_jsonl(tmp_path / "more.jsonl", transcripts(100) + transcripts(60, seed=5))
    sources = "data.sources=[{name: talks, files: talks}, {name: more, files: more.jsonl}]"
    plan = fork.plan_fork(older_run, "forked", 1, [sources, "train.steps=2"], None)
    workspace = Workspace(older_run.store.root)
    prepared = prepare(plan.data_recipe(), workspace, selections=older_run.dataset().sources)
    run = fork.create_fork(plan, prepared.dataset, workspace)
    assert lines_of(run, "validation") > lines_of(older_run, "validation")
    assert not lines_of(run, "validation") & lines_of(older_run, "train")
    assert_restores_from_its_files(run)


def test_a_run_that_starts_from_an_older_one_reads_turns_and_keeps_the_split(tmp_path, older_run):
    model = {"kind": "pretrained", "path": "tiny"}
    last = Prepared(tmp_path, TALKS, name="next", task=older_run.recipe().task, model=model, data={"validation": 0.3})
    assert not any("Human:" in text for text in last.texts())
    assert {row["line"] for row in last.rows("validation")} == lines_of(older_run, "validation")
