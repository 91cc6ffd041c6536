"""Files as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln.errors import InputError
from lmkiln.tasks.data.read import work_units
from lmkiln.tasks.data.read.formats import columnar, plain_text
from lmkiln.tasks.data.read.rows import MAX_ROW_CHARS
from support import Prepared, prose, read_back, write_jsonl

TEXTS = ['Café "au" lait, s\'il vous plaît;\n\n  indented', "null", "NA", "007", "2024-01-02", *prose(20)]
LINES = [json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS]
JSONL = "\n".join(LINES) + "\n"


def as_csv(delimiter=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, **options).writerows([["id", "text"], *enumerate(TEXTS)])
    return out.getvalue()


def as_arrow(writer):
    table, sink = pa.table({"id": range(len(TEXTS)), "text": TEXTS}), io.BytesIO()
    with writer(sink, table.schema) as opened:
        opened.write_table(table, 7)
    return sink.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


SAME = {
    "plain.jsonl": JSONL.encode(),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES).encode(),
    "crlf.jsonl": JSONL.replace("\n", "\r\n").encode(),
    "blank.jsonl": ("\n" + JSONL.replace("\n", "\n \n")).encode(),
    "unended.jsonl": JSONL.rstrip().encode(),
    "LOUD.JSONL": JSONL.encode(),
    "column.jsonl": JSONL.replace('"text"', '"Text"').encode(),
    "mes données [1]/été.jsonl": JSONL.encode(),
    "lines.json": JSONL.encode(),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode("utf-8-sig"),
    "strings.json": json.dumps(TEXTS).encode(),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "two-frames.jsonl.zst": zstd(JSONL.encode()[:99]) + zstd(JSONL.encode()[99:]),
    "commas.csv": as_csv().encode(),
    "semicolons.csv": ("sep=;\r\n" + as_csv(";") + ";\r\n").encode("utf-8-sig"),
    "crlf-inside.csv": as_csv(lineterminator="\n").replace("\n", "\r\n").encode(),
    "a.parquet": as_arrow(pq.ParquetWriter),
    "file.arrow": as_arrow(pa.ipc.new_file),
    "stream.arrow": as_arrow(pa.ipc.new_stream),
}


def put(folder, name, data):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return name


@pytest.mark.parametrize("name", SAME)
def test_the_same_records_give_the_same_tokens_however_they_were_saved(tmp_path, name):
    prepared = read_back(tmp_path, put(tmp_path, name, SAME[name]))
    clean = read_back(tmp_path / "clean", write_jsonl(tmp_path / "clean" / "a.jsonl", TEXTS).name)
    assert prepared.texts() == TEXTS
    assert [row["tokens"] for row in prepared.rows()] == [row["tokens"] for row in clean.rows()]
    assert prepared.source.dropped == {}


@pytest.mark.parametrize(
    ("documents", "expected", "lines"),
    [
        ("file", ["one\n  two\u2028\n\n \nthree\rfour\n"], [2]),
        ("paragraph", ["one\n  two\u2028", "three\rfour"], [2, 6]),
        ("line", ["one", "  two\u2028", "three\rfour"], [2, 3, 6]),
    ],
)
@pytest.mark.parametrize("saved", [str, str.rstrip, lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n"])
def test_plain_text(tmp_path, documents, expected, lines, saved):
    name = put(tmp_path, "a.txt", saved("\none\n  two\u2028\n\n \nthree\rfour\n"))
    prepared = read_back(tmp_path, name, documents=documents)
    assert (prepared.texts(), [row["line"] for row in prepared.rows()]) == (expected, lines)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt", "a.json"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, name, encoding):
    content = {"a.jsonl": JSONL, "a.csv": as_csv(), "a.txt": TEXTS[0], "a.json": json.dumps(TEXTS, ensure_ascii=False)}
    put(tmp_path, name, content[name].encode(encoding))
    with pytest.raises(InputError, match=f"{name}.*`encoding`"):
        read_back(tmp_path, name)
    assert read_back(tmp_path, name, encoding=encoding).texts()[0].rstrip() == TEXTS[0]


def test_bad_rows_are_counted_with_their_lines_and_the_rest_is_read(tmp_path):
    others = [None, "x", {"a": 1}]
    good = [json.dumps({"text": text, "extra": others[i % 3]}).encode() for i, text in enumerate(prose(60))]
    bad = [
        b'{"text": null}',
        b'{"text": "cut in the middle of \xc3',
        b'{"text": "\\ud800"}',
        b"[" * 5000,
        b'{"text": 7}',
    ]
    prepared = read_back(tmp_path, put(tmp_path, "a.jsonl", b"\n".join(good[:10] + bad + good[10:])))
    assert prepared.texts() == prose(60)
    assert (prepared.source.read, prepared.source.dropped) == (65, {"bad row": 5})
    assert [(e.file, e.line) for e in prepared.source.examples["bad row"]] == [("a.jsonl", n) for n in (11, 12, 13)]


def test_too_many_bad_rows_are_an_error_unless_allowed(tmp_path):
    put(tmp_path, "a.jsonl", JSONL + "oops\n" * 8)
    with pytest.raises(InputError, match=r"a.jsonl, line 26.*8 of 33.*max_bad_share"):
        read_back(tmp_path, "a.jsonl")
    assert read_back(tmp_path, "a.jsonl", max_bad_share=0.5).texts() == TEXTS


def test_a_file_of_garbage_is_refused_after_its_first_rows(tmp_path):
    with pytest.raises(InputError, match="1,000 of 1,000 rows"):
        read_back(tmp_path, put(tmp_path, "a.jsonl", "oops\n" * 100_000))


def test_nanoseconds_inside_a_parquet_row_need_no_pandas_which_the_workers_lack():
    turn = pa.struct({"content": pa.string(), "at": pa.timestamp("ns", "UTC")})
    batch = pa.record_batch({"messages": pa.array([[{"content": "Hi", "at": 2001}], None], pa.list_(turn))})
    first, second = columnar._to_python(batch)
    assert (first, second) == (
        {"messages": [{"content": "Hi", "at": datetime(1970, 1, 1, microsecond=2, tzinfo=UTC)}]},
        {"messages": None},
    )
    assert type(first["messages"][0]["at"]) is datetime


def test_a_row_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2: longer than the limit"):
        read_back(tmp_path, put(tmp_path, "a.jsonl", "{}\n" + "x" * (MAX_ROW_CHARS + 9)))


def test_a_quote_in_tsv_swallows_no_row(tmp_path):
    cells = ['"unclosed', "null", "NA", "007", 'closed"']
    name = put(tmp_path, "a.tsv", "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells))
    assert read_back(tmp_path, name).texts() == cells


def test_a_stray_quote_in_csv_is_refused_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"a.csv, line 3: a quote"):
        read_back(tmp_path, put(tmp_path, "a.csv", 'id,text\n1,fine\n2,"open\n3,swallowed\n'))


@pytest.mark.parametrize(
    "name", ["a.jsonl.gz", "two-frames.jsonl.zst", "a.jsonl.xz", "a.jsonl.bz2", "a.parquet", "array.json"]
)
def test_a_file_cut_short_is_an_error_and_never_cached(tmp_path, name):
    put(tmp_path, name, SAME[name][: len(SAME[name]) * 6 // 10])
    for _ in range(2):
        with pytest.raises(InputError, match=name):
            read_back(tmp_path, name)
    assert not list(tmp_path.glob("workspace/cache/clean/[!.]*"))


@pytest.mark.parametrize("name", ["plain.jsonl", "commas.csv", "a.parquet", "file.arrow"])
def test_a_missing_column_is_named_beside_those_that_exist(tmp_path, name):
    with pytest.raises(InputError, match=r"no column 'body'; its columns are.*'text'"):
        read_back(tmp_path, put(tmp_path, name, SAME[name]), text="body")


def test_a_glob_that_matches_nothing_lists_what_is_there(tmp_path):
    write_jsonl(tmp_path / "corpus" / "real.jsonl", TEXTS)
    with pytest.raises(InputError, match=r"no file matches corpus/\*.txt.*real.jsonl"):
        read_back(tmp_path, "corpus/*.txt")


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.csv"])
def test_an_empty_source_is_named(tmp_path, name):
    with pytest.raises(InputError, match=f"source 's' gives no documents from {name}"):
        read_back(tmp_path, put(tmp_path, name, ""))


def test_a_folder_is_read_without_the_workspace_inside_it(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    assert read_back(tmp_path, ".").texts() == read_back(tmp_path, ".").texts() == TEXTS


def test_one_large_text_file_trains_with_a_validation_set(tmp_path):
    name = put(tmp_path, "book.txt", "\n\n".join(prose(3400)) + "\n")
    prepared = Prepared(tmp_path, [{"name": "book", "files": name}], data={"validation": "auto"})
    rows = sorted(prepared.rows() + prepared.rows("validation"), key=lambda row: row["line"])
    assert prepared.source.validation.tokens > 0
    assert (
        prepared.tokenizer.decode([t for row in rows for t in row["tokens"]]) == (tmp_path / name).read_text() + "<eos>"
    )


def test_a_long_line_without_spaces_is_cut_and_kept(tmp_path):
    text = "".join(random.Random(0).choices("abcdefgh,", k=200_000)) + "\n"
    prepared = read_back(tmp_path, put(tmp_path, "a.txt", text))
    assert "".join(prepared.texts()) == text
    assert max(row["bytes"] for row in prepared.rows()) < 30_000


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "file", "paragraph", "line"])
def test_a_split_file_reads_as_the_whole_one_does(tmp_path, monkeypatch, kind):
    texts = [text.replace(". ", ".\n", 1) for text in prose(300)]
    write_jsonl(tmp_path / "a.jsonl", texts)
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=20, compression="none")
    put(tmp_path, "a.txt", "\r\n\r\n".join(texts))
    source = {"name": f"../a.{kind}"} if kind in ("jsonl", "parquet") else {"name": "../a.txt", "documents": kind}
    whole = read_back(tmp_path / "whole", **source)
    monkeypatch.setattr(work_units, "SLICE_BYTES", 16_000)
    monkeypatch.setattr(plain_text, "BLOCK_CHARS", 3000)
    split = read_back(tmp_path / "split", **source)
    assert len(split.source.train.shards) > 3
    assert "".join(split.texts()) == "".join(whole.texts())
    ends = [[row["line"] for row in p.rows() if row["tokens"][-1] == p.tokenizer.eos] for p in (split, whole)]
    assert len(ends[0]) == 1 if kind == "file" else ends[0] == ends[1]


def test_many_small_files_make_few_jobs_and_a_new_one_disturbs_one(tmp_path, monkeypatch):
    monkeypatch.setattr(work_units, "MAX_GROUP_FILES", 64)
    (tmp_path / "many").mkdir()
    for number in range(1200):
        (tmp_path / "many" / f"{number}.txt").write_text(f"Note {number}\n")
    first = read_back(tmp_path, "many")
    assert first.source.train.documents == 1200
    assert sum(stage == "clean" for stage, _ in first.work()) <= 32
    put(tmp_path, "many/new.txt", "One more\n")
    reasons = [why for (stage, _), why in read_back(tmp_path, "many").work().items() if stage == "clean"]
    assert reasons == ["many/new.txt is new"]
