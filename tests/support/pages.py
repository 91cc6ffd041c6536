"""Web pages as inputs: made-up ones, WARC records, the marked pages of the corpora, and the score of an extraction."""

import gzip
import json
import re
from collections import Counter

from support import corpus, prose


def article(seed):
    return prose(4, seed)


def page(paragraphs, head=""):
    """A page with a menu, a script and a footer around its article."""
    menu = "".join(f'<li><a href="/{name}">Menu {name}</a></li>' for name in ("home", "shop", "about"))
    body = "".join(f"<p>{paragraph}</p>" for paragraph in paragraphs)
    return (
        f"<!DOCTYPE html><html><head>{head}<script>var tracker = 1;</script></head><body><nav><ul>{menu}</ul></nav>"
        f"<main><article>{body}</article></main><footer>All rights reserved</footer></body></html>"
    )


def lines(text):
    return [line for line in text.split("\n") if line]


def chunked(body):
    parts = [body[start : start + 100] for start in range(0, len(body), 100)]
    return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])


def record(
    body,
    url="http://example.org/",
    *,
    kind="response",
    status=200,
    headers="Content-Type: text/html",
    line_end="\r\n",
    fields=None,
):
    """One WARC record, uncompressed. `headers` are the response's, and `fields` are further ones of the record."""
    block = f"HTTP/1.1 {status} X{line_end}{headers}{line_end * 2}".encode() + body if kind == "response" else body
    content_type = "application/http; msgtype=response" if kind == "response" else "text/plain"
    fields = {
        "WARC-Type": kind,
        "WARC-Record-ID": f"<urn:{url}>",
        "WARC-Target-URI": url,
        "WARC-Date": "2024-05-18T01:58:10Z",
        "WARC-Identified-Payload-Type": "text/html",
        "Content-Type": content_type,
        "Content-Length": len(block),
    } | (fields or {})
    header = "".join(f"{name}: {value}{line_end}" for name, value in fields.items())
    return f"WARC/1.0{line_end}{header}{line_end}".encode() + block + 2 * line_end.encode()


def marked_pages():
    """Each has its `url`, its `html` and its marked `article`."""
    with gzip.open(corpus("web/pages.jsonl.gz"), "rt", encoding="utf-8") as file:
        return list(map(json.loads, file))


def _four_grams(text):
    words = re.findall(r"\w+", text)
    return Counter(zip(words, words[1:], words[2:], words[3:], strict=False))


def f1(extracted, articles):
    """Over word 4-grams, of the mean precision and the mean recall of the pages."""
    pairs = [(_four_grams(ours), _four_grams(marked)) for ours, marked in zip(extracted, articles, strict=True)]
    precision = sum((ours & marked).total() / max(1, ours.total()) for ours, marked in pairs) / len(pairs)
    recall = sum((ours & marked).total() / max(1, marked.total()) for ours, marked in pairs) / len(pairs)
    return 2 * precision * recall / (precision + recall)
