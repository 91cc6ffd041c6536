"""What a run has held out stays held out in all that descend from it."""

import pytest

from lmkiln.tasks.evaluate.final_model import export_final_model
from support import Prepared, new_run, prose, write_jsonl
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
