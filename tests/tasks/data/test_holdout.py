"""Long documents, and what is held out."""

import random

import pytest

from lmkiln.modeling.inference import TrainedModel
from lmkiln.tasks.data import pack, report
from lmkiln.tasks.data.read import work_units
from lmkiln.tasks.data.read.formats import plain_text
from lmkiln.tasks.export.huggingface import export
from support import Prepared, assert_restores_from_its_files, first_rules, new_run, nights, pairs, prose, write_jsonl
from support.training import train

BOOKS = [{"name": "books", "files": "books"}]


def book(seed, chars=100_000):
    return "\n\n".join(prose(chars // 250, seed))[:chars]


def lines(prepared, side):
    return {row["line"] for row in prepared.rows(side)}


@pytest.mark.parametrize("validation", ["auto", 0.3])
def test_of_60_long_documents_none_is_on_both_sides_and_each_counts_once(tmp_path, validation):
    write_jsonl(tmp_path / "books/a.jsonl", map(book, range(60)))
    prepared = Prepared(tmp_path, BOOKS, data={"validation": validation})
    source = prepared.source
    assert not lines(prepared, "train") & lines(prepared, "validation")
    assert (source.read, source.closing_stretch) == (60, False)
    assert source.validation.documents == len(lines(prepared, "validation")) == 60 - source.train.documents > 0


@pytest.mark.parametrize(("count", "dedup"), [(1, "exact"), (4, "exact"), (4, "none")])
def test_a_few_long_documents_hold_out_one_closing_stretch_and_say_so(tmp_path, count, dedup):
    texts = [book(seed, 400_000 // count) for seed in range(count)]
    write_jsonl(tmp_path / "books/a.jsonl", texts)
    prepared = Prepared(tmp_path, BOOKS, data={"validation": "auto", "dedup": dedup})
    held_out = "".join(prepared.texts("validation"))
    assert "".join(prepared.texts()) + held_out == "".join(texts)
    assert 20_000 <= len(held_out) < 20_000 + 20_480
    assert (prepared.source.read, prepared.source.train.documents) == (count, count)
    assert any("a closing stretch is held out" in line for line in report.sentences(prepared.dataset))


def test_a_file_that_is_read_in_slices_is_one_document(tmp_path, monkeypatch):
    monkeypatch.setattr(work_units, "SLICE_BYTES", 80_000)
    monkeypatch.setattr(plain_text, "BLOCK_CHARS", 30_000)
    (tmp_path / "books").mkdir()
    for name in "ab":
        (tmp_path / f"books/{name}.txt").write_text(book(name, 300_000) + "\n")
    prepared = Prepared(tmp_path, [BOOKS[0] | {"max_documents": 1, "min_chars": 50_000}])
    assert (len(prepared.source.units) > 2, prepared.source.read, prepared.source.dropped) == (True, 1, {})
    assert "".join(prepared.texts() + prepared.texts("validation")) == book("a", 300_000) + "\n"


@pytest.fixture
def sliced_book(tmp_path, monkeypatch):
    monkeypatch.setattr(work_units, "SLICE_BYTES", 80_000)
    (tmp_path / "books").mkdir()
    (tmp_path / "books/a.txt").write_text(book(0, 240_000))


def start_tokens(prepared):
    bos = prepared.tokenizer.bos
    return sum(row["tokens"].count(bos) for side in ("train", "validation") for row in prepared.rows(side))


@pytest.mark.usefixtures("sliced_book")
@pytest.mark.parametrize(("bos", "repacked"), [(True, [2, 3]), ("auto", [])])
def test_only_the_first_slice_gets_a_start_token_and_only_wrong_shards_are_packed_again(tmp_path, bos, repacked):
    with first_rules():
        Prepared(tmp_path, BOOKS, data={"bos": bos})
    prepared = Prepared(tmp_path, BOOKS, data={"bos": bos})
    assert start_tokens(prepared) == (bos is True)
    assert list(prepared.work()) == [("pack", f"books: books/a.txt, part {number}") for number in repacked]


@pytest.mark.usefixtures("sliced_book")
def test_a_run_with_a_start_token_in_each_slice_restores_its_shards(tmp_path):
    with first_rules():
        assert start_tokens(Prepared(tmp_path, BOOKS, data={"bos": True})) == 3
        run = new_run(tmp_path, BOOKS, data={"bos": True})
    assert "rules_version" not in (run.folder / "dataset.json").read_text()
    assert_restores_from_its_files(run)


def test_a_long_document_is_dropped_only_with_all_its_chunks_and_else_keeps_its_end_token(tmp_path):
    (tmp_path / "mine.py").write_text("def rule(text):\n    return 'marked' if '§' in text else None\n")
    texts = [book(0) + "§", book(1).replace(".", "§"), book(2), book(2), "A short one.", book(3), book(4)]
    write_jsonl(tmp_path / "books/a.jsonl", texts)
    source = BOOKS[0] | {"filters": "mine:rule", "max_documents": 5, "min_chars": 5}
    prepared = Prepared(tmp_path, [source], data={"validation": 0})
    counts = prepared.source
    assert (counts.read, counts.train.documents, counts.dropped) == (6, 4, {"marked": 1, "duplicate": 1})
    assert [row["line"] for row in prepared.rows() if row["tokens"][-1] == prepared.tokenizer.eos] == [1, 3, 5, 6]
    assert report.sentences(prepared.dataset)[1:] == [
        "books: reading stopped at max_documents (5), so any later text is not counted",
        "books: filters that ran: min_chars, mine:rule",
        "books: chunks dropped from long documents that stay: 1 marked",
    ]


def test_the_report_gives_the_share_that_was_really_held_out(tmp_path):
    prepared = Prepared(tmp_path)
    share = prepared.source.validation.tokens / prepared.source.tokens
    assert f"{share:.2%} are held out" in report.as_markdown(prepared.dataset)
    assert f"{share:.2%}" != "10.00%"


def test_refreshes_keep_the_closing_stretch_where_it_was(tmp_path):
    write_jsonl(tmp_path / "books/m.jsonl", [book(0)])
    run = new_run(tmp_path, BOOKS, train={"steps": 1})
    held_out = set()
    for seed in (1, 2):
        train(run, stop_at=1)
        export(TrainedModel.from_run(run), run.fetch_export())
        held_out |= {chunk for source in run.dataset().sources.values() for chunk in source.held_out_chunks}
        write_jsonl(tmp_path / f"books/{seed}.jsonl", [book(seed)])
        run = nights.challenger(tmp_path)
        old, new = run.dataset().sources.values()
        assert (set(old.held_out_chunks), len(held_out), new.closing_stretch) == (held_out, seed, True)


def test_lost_shards_are_made_again_though_a_stages_version_has_risen(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "books/a.jsonl", [book(0), *prose(30)])
    run = new_run(tmp_path, BOOKS)
    monkeypatch.setattr(pack, "VERSION", 99)
    assert_restores_from_its_files(run)


PAIRS = {"name": "pairs", "files": "p.jsonl", "source": "from", "target": "to"}


def test_pairs_are_held_out_before_the_filters(tmp_path):
    write_jsonl(tmp_path / "p.jsonl", pairs(600))
    sections = {"task": "translation", "data": {"test": 0.1, "overlap": "keep"}}
    plain, filtered = (Prepared(tmp_path, [PAIRS | {"min_chars": least}], **sections) for least in (0, 30))
    for side in ("validation", "test"):
        assert [row["reference"] for row in filtered.rows(side)] == [row["reference"] for row in plain.rows(side)]
        assert min(len(row["reference"]) for row in filtered.rows(side)) < 30
    source = filtered.source
    assert min(len(row["reference"]) for row in filtered.rows()) >= 30
    assert source.read == 600 == sum(source.dropped.values()) + sum(split.documents for split in source.splits.values())
    assert len(source.examples["too short"]) == 3


def test_near_copies_of_a_given_validation_set_leave_training(tmp_path):
    def pair(seed, ending=""):
        words = " ".join(f"w{number}" for number in random.Random(seed).sample(range(10**4), 40))
        return {"from": words + ending, "to": words.upper() + ending}

    write_jsonl(tmp_path / "p.jsonl", [pair(seed, "!") for seed in range(30)])
    write_jsonl(tmp_path / "v.jsonl", [pair(0), pair(1), pair(1, ".")])
    sources = [PAIRS, PAIRS | {"name": "given", "files": "v.jsonl", "split": "validation"}]
    data = {"dedup": "near", "validation": "auto", "test": 0}
    prepared = Prepared(tmp_path, sources, task="translation", data=data, model={"context": 400})
    assert (prepared.source.dropped, len(prepared.rows("validation"))) == ({"near duplicate": 2}, 3)
