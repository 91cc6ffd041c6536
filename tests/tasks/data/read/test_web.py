import gzip
import random
import subprocess
import sys
import zipfile
import zlib

import brotli
import pyarrow as pa
import pytest

from lmkiln.errors import InputError
from lmkiln.recipes.source import SourceConfig
from lmkiln.storage.timing import TIMING
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data import clean
from lmkiln.tasks.data.detect import detect
from lmkiln.tasks.data.read import extraction, readers
from lmkiln.tasks.data.read.listing import list_source
from lmkiln.tasks.data.read.pages import MAX_PAGE_BYTES
from support import alive, corpus, read_back, wait_for, write_jsonl
from support.pages import article, chunked, f1, lines, marked_pages, page, record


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
        (tmp_path / f"{encoding}.html").write_bytes(html.replace("utf-8", encoding).encode(encoding))
    (tmp_path / "packed.HTM.gz").write_bytes(gzip.compress(html.replace("><", ">\r\n<").encode()))
    with zipfile.ZipFile(tmp_path / "site.zip", "w") as archive:
        archive.writestr("a/index.html", html)
    rows = rows_of(tmp_path, ".", extractor=extractor)
    assert outcomes(rows) == [paragraphs] * 6
    assert (rows[0].address, rows[0].cells["host"]) == ("https://a.example/x?a=1&b=2", "a.example")


FRENCH = "Le garçon a payé 20 € pour l’été, et il préfère la forêt à la côte où sa sœur élève des chèvres."
RUSSIAN = "Мельник каждое утро выходит к реке и долго смотрит, как рыбаки возвращаются домой."


@pytest.mark.parametrize(
    ("text", "encoding", "header", "meta"),
    [
        ("朝の市場では①の店が髙い魚を売っています。", "cp932", "Shift_JIS", None),
        ("시장에서 똠방각하를 만났습니다.", "cp949", "euc-kr", None),
        ("他在市场上买了镕铸的铜锅。", "gbk", "gb2312", None),
        ("朝の市場では魚を売っています。", "iso-2022-jp", None, "ISO-2022-JP"),
        (FRENCH, "cp1252", "ISO-8859-1", None),
        (FRENCH, "cp1252", None, "us-ascii"),
        (FRENCH, "utf-8-sig", "ISO-8859-1", None),
        (FRENCH, "utf-8", "utf8mb4", None),
        (FRENCH, "utf-8", '"UTF-8"', "windows-1252"),
        (FRENCH, "utf-8", None, "utf-16"),
        (FRENCH, "utf-16-le", "utf-16", None),
        (RUSSIAN, "koi8-r", "none", "koi8-r"),
        (RUSSIAN, "cp1251", None, None),
    ],
)
def test_a_page_is_decoded_as_by_a_browser(tmp_path, text, encoding, header, meta):
    html = page([text], f'<meta charset="{meta}">' if meta else "")
    headers = f"Content-Type: text/html; charset={header}" if header else "Content-Type: text/html"
    (tmp_path / "a.warc").write_bytes(record(html.encode(encoding), headers=headers))
    assert outcomes(rows_of(tmp_path, "a.warc")) == [[text]]


@pytest.mark.parametrize("encoding", ["cp866", "cp855", "utf-16", "utf-32"])
def test_the_sources_encoding_wins_over_the_servers(tmp_path, encoding):
    headers = "Content-Type: text/html; charset=utf-8"
    (tmp_path / "a.warc").write_bytes(record(page([RUSSIAN]).encode(encoding), headers=headers))
    assert outcomes(rows_of(tmp_path, "a.warc", encoding=encoding)) == [[RUSSIAN]]


def test_a_body_is_decoded_as_far_as_it_is_encoded(tmp_path):
    html = page(article(0)).encode()
    both = "Transfer-Encoding: Chunked\r\nContent-Encoding: gzip"
    bodies = [
        *((html, f"Content-Encoding: {name}") for name in ("gzip", "deflate", "br", "zstd", "UTF-8", "none")),
        *((body, both) for body in (html, chunked(html), gzip.compress(html), chunked(gzip.compress(html)))),
        (chunked(html), "Transfer-Encoding: chunked\r\nContent-Encoding: UTF-8"),
        (gzip.compress(html) + b"\r\n", "Content-Encoding: x-gzip"),
        (zlib.compress(html), "Content-Encoding: deflate"),
        (zlib.compress(html, wbits=-15), "Content-Encoding: deflate"),
        (brotli.compress(html), "Content-Encoding: br"),
        (pa.compress(html, "zstd", asbytes=True), "Content-Encoding: zstd"),
    ]
    (tmp_path / "a.warc").write_bytes(b"".join(record(body, headers=headers) for body, headers in bodies))
    assert outcomes(rows_of(tmp_path, "a.warc")) == [article(0)] * len(bodies)


def test_a_short_compressed_body_is_not_taken_for_text(tmp_path):
    pages = [f"<p>{paragraph}".encode() for number in range(100) for paragraph in article(number)]
    crawl = (record(zlib.compress(html), headers="Content-Encoding: deflate") for html in pages)
    (tmp_path / "a.warc").write_bytes(b"".join(crawl))
    assert outcomes(rows_of(tmp_path, "a.warc")) == [[html[3:].decode()] for html in pages]


def test_a_crawl_with_bare_line_feeds_and_no_types_is_read(tmp_path):
    options = {"line_end": "\n", "headers": "Server: old", "fields": {"WARC-Identified-Payload-Type": ""}}
    records = [response(0, **options), record(b"body {}", **options), response(1, **options)]
    crawl = b"".join(records).replace(b"WARC/1.0", b"WARC/0.18").replace(b"/1\n", b"/\x08\xc3\n")
    (tmp_path / "a.warc.gz").write_bytes(gzip.compress(crawl))
    assert outcomes(rows_of(tmp_path, "a.warc.gz")) == [article(0), "warc: not HTML", article(1)]


def test_other_files_that_are_called_html_are_counted_as_not_html(tmp_path):
    noise = random.Random(0).randbytes(3000)
    others = [b"%PDF-1.7\n" + b"1 0 obj\n" * 500 + noise, b"\x89PNG\r\n\x1a\n" + noise, gzip.compress(noise)]
    stray = page(article(0), "<!-- \0\x08 -->").encode()
    (tmp_path / "a.warc").write_bytes(b"".join(map(record, [*others, stray])))
    assert outcomes(rows_of(tmp_path, "a.warc")) == [*["warc: not HTML"] * 3, article(0)]
    (tmp_path / "a.html").write_bytes(others[0])
    assert outcomes(rows_of(tmp_path, "a.html")) == ["not HTML"]


def test_a_page_that_a_browser_would_show_as_garbage_is_dropped(tmp_path):
    mislabelled = page([RUSSIAN] * 3).encode("cp1251")
    late_image = page(article(0)).encode() + b" " * 2**11 + random.Random(0).randbytes(5000).replace(b"<", b"")
    one_stray_byte = page(article(0)).encode().replace(b"</p>", b"\xa9</p>", 1)
    pages = (mislabelled, late_image, one_stray_byte)
    headers = "Content-Type: text/html; charset=utf-8"
    (tmp_path / "a.warc").write_bytes(b"".join(record(body, headers=headers) for body in pages))
    assert [row.problem and row.reason for row in rows_of(tmp_path, "a.warc")] == [*["page garbled"] * 2, None]


def test_a_text_in_several_languages_goes_by_its_first(tmp_path):
    labels = ["eng", "eng,fra", "fra,eng", "eng,deu,fra"]
    texts = article(0)
    records = (
        record(text.encode(), kind="conversion", fields={"WARC-Identified-Content-Language": label})
        for text, label in zip(texts, labels, strict=True)
    )
    (tmp_path / "a.wet").write_bytes(b"".join(records))
    made = read_back(tmp_path, "a.wet", language={"keep": "en", "column": "language"})
    assert (made.texts(), made.source.dropped) == ([texts[0], texts[1], texts[3]], {"language": 1})


TEX = '<math><semantics><mi>y</mi><annotation encoding="application/x-tex">y_1</annotation></semantics></math>'
INLINE = {
    "<ruby>川<rp>(</rp><rt>かわ</rt><rp>)</rp></ruby>": "川",
    "<ruby><rb>山<rt>やま<rb>道<rt>みち</ruby>": "山道",
    '<time datetime="2020-03-02">the second of March</time>': "the second of March",
    "<b><TIME>noon</TIME></b>": "noon",
    "<button>Save</button>": "Save",
    "<label>A &lt; B</label>": "A < B",
    "<math><msup><mi>x</mi><mn>2</mn></msup> <mo>+</mo> <mfrac><mn>1</mn><mi>n</mi></mfrac></math>": (
        r"\(x^{2}+\frac{1}{n}\)"
    ),
    "<math><mfenced><mi>p</mi><mover><mi>v</mi><mo>~</mo></mover></mfenced></math>": r"\((p, \overset{~}{v})\)",
    TEX: r"\(y_1\)",
    f'<span class="katex"><span>{TEX}</span><span aria-hidden="true">y1</span></span>': r"\(y_1\)",
    f'<span class="mwe-math-element"><span style="display: none;">{TEX}</span><img alt="y"></span>': r"\(y_1\)",
    '<script type="math/tex">a < b</script>': r"\(a < b\)",
    f"<ruby>{'<b>' * 1200}谷{'</b>' * 1200}</ruby>": "谷",
    f"<math>{'<mrow>' * 1200}z</math>": r"\(z\)",
}


@pytest.mark.parametrize("extractor", ["precise", "fast"])
def test_the_words_of_inline_elements_stay_in_their_sentence(tmp_path, extractor):
    sentence = "The miller wrote {} on the wall of the kiln, where everybody could read it."
    pages = (page([*article(0), sentence.format(markup)]) for markup in INLINE)
    (tmp_path / "a.warc").write_bytes(b"".join(record(html.encode()) for html in pages))
    found = outcomes(rows_of(tmp_path, "a.warc", extractor=extractor))
    assert found == [[*article(0), sentence.format(text)] for text in INLINE.values()]


@pytest.mark.parametrize("extractor", ["precise", "fast"])
def test_a_date_or_a_button_outside_a_sentence_stays_out(tmp_path, extractor):
    paragraphs = [*article(0), "It rained on <time>Monday</time>. <button>Share</button>", "<time>Today</time>"]
    (tmp_path / "a.html").write_text(page(paragraphs))
    assert outcomes(rows_of(tmp_path, "a.html", extractor=extractor)) == [[*article(0), "It rained on Monday."]]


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
    packed = chunked(gzip.compress(html))
    records = [
        record(b"software: x", kind="warcinfo"),
        response(0),
        response(0, status=404),
        response(0, headers="Content-Type: image/png"),
        record(packed, headers="Content-Type: TEXT/HTML\r\nTransfer-Encoding: chunked\r\nContent-Encoding: gzip"),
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
    "an unknown version": response(9).replace(b"WARC/1.0", b"WARC/1.5"),
    "a damaged body": record(gzip.compress(b"<p>Text.")[:10] + b"\xff" * 9, headers="Content-Encoding: gzip"),
    "a damaged chunk": record(chunked(b"<p>Text." * 40).replace(b"T", b"", 1), headers="Transfer-Encoding: chunked"),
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


def test_pages_that_an_earlier_release_cleaned_are_read_again_and_tables_are_not(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "a.jsonl", article(1))
    (tmp_path / "b.warc").write_bytes(response(0))
    with monkeypatch.context() as earlier:
        earlier.setattr(clean, "VERSION", 2)
        read_back(tmp_path, ["a.jsonl", "b.warc"])
    work = read_back(tmp_path, ["a.jsonl", "b.warc"]).work()
    assert [name for stage, name in work if stage == "clean"] == ["s: b.warc"]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "has_libraries", lambda: False)
    (tmp_path / "a.html").write_text(page(article(0)))
    with pytest.raises(InputError, match=r"a\.html needs the extra `web`"):
        read_back(tmp_path, "a.html")
