import gzip
import random
import subprocess
import sys
import zipfile

import pytest

from lmkiln.errors import InputError
from lmkiln.recipes.source import SourceConfig
from lmkiln.storage.timing import TIMING
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.detect import detect
from lmkiln.tasks.data.read import extraction, readers
from lmkiln.tasks.data.read.formats.web import MAX_PAGE_BYTES
from lmkiln.tasks.data.read.listing import list_source
from support import alive, corpus, read_back, wait_for, write_jsonl
from support.pages import article, f1, lines, marked_pages, page, record


def rows_of(folder, name, **keys):
    source = SourceConfig(name="s", files=[str(name)], **keys)
    workspace = Workspace(folder / "workspace")
    files = list_source(source, folder, workspace).files(workspace)
    return [row for file in files for _, row in readers.read_member_rows(file, source, ["text"], [])]


def response(seed, **options):
    return record(page(article(seed)).encode(), f"http://site{seed % 2}.example/{seed}", **options)


def outcomes(rows):
    return [row.reason if row.problem else lines(row.cells["text"]) for row in rows]


@pytest.mark.parametrize("extractor", ["auto", "fast"])
def test_a_page_gives_its_article_however_it_is_saved(tmp_path, extractor):
    paragraphs = [*article(0), "Die Größe der Bäume überrascht jeden, der über die Brücke fährt, sagt die Försterin."]
    html = page(paragraphs, '<meta charset="utf-8"><link href="https://a.example/x?a=1&amp;b=2" rel="canonical">')
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / f"{encoding}.html").write_bytes(html.encode(encoding))
    (tmp_path / "packed.HTM.gz").write_bytes(gzip.compress(html.replace("><", ">\r\n<").encode()))
    with zipfile.ZipFile(tmp_path / "site.zip", "w") as archive:
        archive.writestr("a/index.html", html)
    rows = rows_of(tmp_path, ".", extractor=extractor)
    assert outcomes(rows) == [paragraphs] * 6
    assert (rows[0].address, rows[0].cells["host"]) == ("https://a.example/x?a=1&b=2", "a.example")


def test_utf8_wins_over_the_meta_tag_and_that_over_detection(tmp_path):
    paragraphs = [*article(0), "The rooms by the sea cost 20 € a night, which is less than anywhere else in the town."]
    for encoding in ("iso-8859-15", "utf-8"):
        (tmp_path / f"{encoding}.html").write_bytes(page(paragraphs, '<meta charset="iso-8859-15">').encode(encoding))
    (tmp_path / "cut.html").write_bytes((page(paragraphs) + "<!-- €").encode()[:-1])
    assert outcomes(rows_of(tmp_path, ".", extractor="fast")) == [paragraphs] * 3


@pytest.mark.parametrize(("extractor", "least"), [("auto", 0.94), ("fast", 0.88)])
def test_extraction_finds_the_marked_articles(tmp_path, extractor, least):
    pages = marked_pages()
    for number, each in enumerate(pages):
        (tmp_path / f"{number:02}.html").write_text(each["html"], encoding="utf-8")
    texts = [row.cells["text"] for row in rows_of(tmp_path, ".", extractor=extractor)]
    assert f1(texts, [each["article"] for each in pages]) >= least


def test_real_archives_are_read(tmp_path):
    crawl = read_back(tmp_path, str(corpus("web/crawl.warc.gz")))
    assert (crawl.source.read, crawl.source.dropped["warc: request record"]) == (50, 17)
    assert "bad row" not in crawl.source.dropped
    assert sum(crawl.source.hosts.values()) == crawl.source.train.documents > 5
    wet = read_back(tmp_path, str(corpus("web/page.warc.wet.gz")))
    assert (wet.source.train.documents, len(wet.source.hosts)) == (1, 1)


def test_records_that_are_no_pages_are_counted_by_reason(tmp_path):
    html = page(article(1)).encode()
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(packed := gzip.compress(html)), packed)
    records = [
        record(b"software: x", kind="warcinfo"),
        response(0),
        response(0, status=404),
        response(0, headers="Content-Type: image/png"),
        record(chunked, headers="Content-Type: TEXT/HTML\r\nTransfer-Encoding: chunked\r\nContent-Encoding: gzip"),
        record(b" " * (2 * MAX_PAGE_BYTES)),
        record(gzip.compress(b" " * 10 * MAX_PAGE_BYTES), headers="Content-Encoding: gzip"),
        record(b"<html></html>"),
    ]
    (tmp_path / "a.warc").write_bytes(b"".join(records))
    made = read_back(tmp_path, "a.warc")
    assert list(map(lines, made.texts())) == [article(0), article(1)]
    reasons = ("warc: warcinfo record", "warc: status 404", "warc: not HTML", "empty")
    assert made.source.dropped == dict.fromkeys(reasons, 1) | {"page too large": 2}
    assert made.source.examples["warc: status 404"][0].address == "http://site0.example/0"
    assert made.source.hosts == {"site0.example": 1, "example.org": 1}


BROKEN = {
    "too short a length": response(9).replace(b"Content-Length: ", b"Content-Length: 1\r\nX: "),
    "too long a length": response(9).replace(b"Content-Length: ", b"Content-Length: 1"),
    "no length": response(9).replace(b"Content-Length", b"Length"),
    "cut short": response(9)[:400],
    "no record": b"\x00garbage\r\n",
    "a long header": b"WARC/1.0\r\nX: " + b"x" * 100_000 + b"\r\n\r\n",
    "a wrong content encoding": response(9, headers="Content-Type: text/html\r\nContent-Encoding: gzip"),
}


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_record_costs_only_itself(tmp_path, name, fault):
    records = [response(0), record(b"GET /", kind="request"), BROKEN[fault], response(1), response(2)]
    (tmp_path / name).write_bytes(b"".join(map(gzip.compress, records) if name.endswith(".gz") else records))
    found = [each for each in outcomes(rows_of(tmp_path, name)) if each != "warc: request record"]
    assert [each for each in found if each != "bad row"] == [article(0), article(1), article(2)]
    assert "bad row" in found


def test_damage_to_one_gzip_member_costs_one_page(tmp_path):
    members = [gzip.compress(response(seed)) for seed in range(3)]
    dice = random.Random(0)
    for _ in range(30):
        damaged = bytearray(members[1])
        damaged[dice.randrange(10, len(damaged) - 10)] ^= 0xFF
        middle = dice.choice([damaged, members[1][: dice.randrange(20, len(damaged))]])
        (tmp_path / "a.warc.gz").write_bytes(members[0] + middle + members[2] + members[0][:-30])
        assert outcomes(rows_of(tmp_path, "a.warc.gz")) == [article(0), "bad row", article(2), "bad row"]


def test_a_crawl_compressed_as_a_whole_is_read_or_else_refused(tmp_path):
    quoting = record(page([*article(0), response(5).decode()]).encode())
    whole = gzip.compress(quoting + b"".join(map(response, range(20))))
    (tmp_path / "a.warc.gz").write_bytes(whole)
    assert [row.problem for row in rows_of(tmp_path, "a.warc.gz")] == [None] * 21
    (tmp_path / "a.warc.gz").write_bytes(whole[:-200])
    with pytest.raises(InputError, match="cut short or damaged"):
        rows_of(tmp_path, "a.warc.gz")


def test_a_pathological_page_costs_only_itself(tmp_path, monkeypatch):
    extraction.close_idle_processes()
    monkeypatch.setattr(TIMING, "page_extraction", 0.3)
    (tmp_path / "a.warc").write_bytes(response(0) + record(b"<div>" * 300_000 + b"x") + response(1))
    rows = rows_of(tmp_path, "a.warc")
    extraction.close_idle_processes()
    assert outcomes(rows) == [article(0), "page too slow", article(1)]


def test_the_extractor_ends_with_its_parent_even_if_its_connection_stays_open():
    code = """
import os
from lmkiln.tasks.data.read import extraction
process = extraction._Process("fast")
if not os.fork():  # holds the connection until its input ends
    os.read(0, 1)
    os._exit(0)
print(process._child.pid, flush=True)
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        extractor = int(parent.stdout.readline())
        assert wait_for(lambda: not alive(extractor), 30)


def test_where_chooses_pages_by_host(tmp_path):
    (tmp_path / "a.warc").write_bytes(b"".join(map(response, range(4))))
    made = read_back(tmp_path, "a.warc", where=["host == site1.example", "date >= 2024-05"])
    assert list(map(lines, made.texts())) == [article(1), article(3)]
    assert made.source.dropped == {"where: host == site1.example": 2}


def test_markup_is_warned_of_unless_it_is_extracted(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [page(article(0)), "Write <p> before a paragraph, and </p> after it, if a < b."])
    (warning,) = read_back(tmp_path, "a.jsonl").source.warnings
    assert "HTML markup" in warning and "(1 row)" in warning
    extracted = read_back(tmp_path, "a.jsonl", extractor="fast")
    assert (lines(extracted.texts()[0]), extracted.source.warnings) == (article(0), [])


def test_markup_in_a_text_file_is_warned_of_whatever_the_extractor(tmp_path):
    (tmp_path / "a.txt").write_text(page(article(0)))
    assert "`format: html` on files" in read_back(tmp_path, "a.txt", extractor="fast").source.warnings[0]


def test_init_counts_only_the_text_of_pages_and_notes_markup(tmp_path):
    (tmp_path / "a.html").write_text(page(article(0), f"<style>{'p {} ' * 50_000}</style>"))
    write_jsonl(tmp_path / "b.jsonl", [page(article(0))])
    pages, table = detect([str(tmp_path / "a.html"), str(tmp_path / "b.jsonl")], Workspace(tmp_path / "w"), None)
    assert pages.text_bytes == pytest.approx(len("\n".join(article(0))), rel=0.05)
    assert (pages.notes, "HTML markup" in table.notes[0]) == ([], True)


def test_stray_pages_in_a_folder_are_left_out_unless_asked_for(tmp_path):
    write_jsonl(tmp_path / "set/rows.jsonl", article(1))
    (tmp_path / "set/index.html").write_text(page(article(0)))
    made = read_back(tmp_path, "set")
    assert (made.texts(), "index.html, as HTML beside other data" in made.source.warnings[0]) == (article(1), True)
    assert len(read_back(tmp_path, "set", extractor="fast").source.files) == 2


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "has_libraries", lambda: False)
    (tmp_path / "a.html").write_text(page(article(0)))
    with pytest.raises(InputError, match=r"a\.html needs the extra `web`"):
        read_back(tmp_path, "a.html")
