"""A WARC file: as it is, and with each record in a gzip member. Its pages are decoded and flattened, not extracted."""

import gzip
import io
import re
import zlib

import brotli

from lmkiln.errors import InputError
from lmkiln.recipes.source import SourceConfig
from lmkiln.tasks.data.read.formats.web import read_warc
from lmkiln.tasks.data.read.inline_markup import flattened
from lmkiln.tasks.data.read.streams import FileSlice, naming_the_file
from support.pages import chunked, record

SOURCE = SourceConfig(name="s", files=["a.warc"])
HTML = (
    '<html><meta charset="utf-8"><p>On <b><time>Monday</time></b> <ruby>海<rt>うみ</rt></ruby> is <span class="katex">'
    '<math><mfrac><mi>x</mi><mn>2</mn></mfrac></math></span> or <script type="math/tex">y</script>.</p></html>'
).encode()
TYPE = "Content-Type: text/html; charset=utf-8"
RECORDS = [
    record(HTML),
    record(b"Some text.", kind="conversion"),
    record(chunked(HTML), headers=f"{TYPE}\r\nTransfer-Encoding: chunked"),
    record(gzip.compress(HTML, mtime=0), headers=f"{TYPE}\r\nContent-Encoding: gzip"),
    record(zlib.compress(HTML), headers=f"{TYPE}\r\nContent-Encoding: deflate"),
    record(brotli.compress(HTML), headers=f"{TYPE}\r\nContent-Encoding: br"),
    record(HTML, line_end="\n"),
]
SEEDS = [*RECORDS, b"".join(RECORDS), b"".join(gzip.compress(each, mtime=0) for each in RECORDS[:3])]
WORDS = [
    "WARC/1.0\r\n",
    "\r\n\r\n",
    "\n\n",
    "Content-Length: ",
    "9" * 18,
    "zstd",
    "gzip, ",
    "utf-16",
    "\r\n ",
    "http://[",
]


def _read(data, compression):
    file = FileSlice("a.warc", "", "", "warc", compression, len(data), stream=io.BytesIO(data))
    with naming_the_file(file):
        rows = list(read_warc(file, SOURCE, []))
    for row in rows:
        if row.page and not row.page.is_other_file():
            flattened(row.page.decode())


def run(data):
    if data.startswith(b"\x1f\x8b"):
        _read(data, ".gz")
        return
    try:
        _read(data, "")
    except InputError as error:
        raise AssertionError("a broken record must cost only itself") from error
    _read(b"".join(gzip.compress(part, 1) for part in re.split(b"(?=WARC/)", data)), ".gz")
