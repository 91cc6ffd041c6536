import gzip
import ipaddress
import json
import random

import pyarrow as pa
import pytest

from lmkiln.tasks.data import report_page
from lmkiln.tasks.data.filters.redaction import STAND_INS, redact
from support import Prepared, corpus, prose, write_jsonl
from support.pages import page, record

ALL = list(STAND_INS)
PHONES = [
    *("+1 2## 5## ####", "+1-4##-5##-####", "(2##) 5##-####", "4##-5##-####", "4##.5##.####", "1-800-5##-####"),
    *("+44 20 7### ####", "+44 (0)20 7### ####", "020 7### ####", "07### ######", "+4915#########", "+49 30 1#######"),
    *("030/1#######", "(030) 1## ## ##", "0049 30 1######", "030 - 1######", "01 ## ## ## ##", "06.##.##.##.##"),
    *("+33 6 ## ## ## ##", "+91 9#### #####", "(+34) 6## ### ###", "+7 (495) 1##-##-##", "+81-3-1###-####"),
]
SURROUNDINGS = [
    "Write to {} today.",
    "({})",
    "at {}.",
    "Contact:{}, or not",
    "<{}>",
    "'{}'",
    "请联系{}谢谢",
    "{}\n12 more",
]


def planted(dice):
    mailbox = dice.choice(["anna", "j.o'neil", "x_1+news", "Müller-Lüd", "1234567890"])
    yield "email", f"{mailbox}@{dice.choice(['mail.com', 'cs.uni-köln.de', 'A.B.CO.UK', 'x1.museum'])}"
    yield "ip", str(ipaddress.IPv4Address(dice.getrandbits(32)))
    yield "ip", str(ipaddress.IPv6Address(2**125 | dice.getrandbits(124) & ~(2 ** dice.choice([0, 64]) - 1) | 1))
    yield "phone", "".join(str(dice.randrange(10)) if char == "#" else char for char in dice.choice(PHONES))


def test_planted_details_are_replaced_whole():
    dice = random.Random(0)
    cases = [(kind, detail, dice.choice(SURROUNDINGS)) for _ in range(1000) for kind, detail in planted(dice)]
    missed = [case for case in cases if redact(case[2].format(case[1]), ALL) != case[2].format(STAND_INS[case[0]])]
    print(len(missed), "of", len(cases), missed)
    assert len(missed) <= 0.002 * len(cases)


@pytest.mark.parametrize(
    "text",
    [
        "On 2024-01-15, 01.02.2020, 03/04/2021 10:30, 05-06-07 and from 1914-1918 or 01.02.2020 - 03.04.2020.",
        "At 09:30:15, 12:00:00.123, 2020-01-02T03:04:05+01:00, or 08.00 - 17.30, in 01/2020 - 03/2021.",
        "Version 1.2.3.4, v10.2.0.1, 3.11.7, 10.0.19041.1, build 12.1.0.2, foo==1.20.3.4, 1.2.3.4.5, react@18.2.0.",
        "It cost $1,234,567.89, 1.234.567,89 €, 1 000 000 000, +1 000 000 000, 12.100.200.150 € or 1234567890.",
        "Pi is 3.14159265358979, and 0.000123456789 + 5+12345678901 = +123456789.25; 100 200 3000.",
        "ISBN 978-3-16-148410-0 and 0-306-40615-2, std::vector, a::b, x[1::2], 00:1A:2B:3C:4D:5E, logo@2x.png, @anna.",
        "Rows: 1998 020 300 400 512, 12 202 555 0143, 4711 0345 6789 01, 7,025,550,143 and 1,250 300-450 6000.",
        "Part 12-202-555-0143, 202-555-01434, 202-555-0143b, ISBN 978 0306 40615 7, 1920 01/2020, 3 (05) 12.",
    ],
)
def test_dates_versions_and_sums_stay(text):
    assert redact(text, ALL) == text


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("Call 503\u2011555\u20110117 or 503\u2013555\u20130118", "Call [PHONE] or [PHONE]"),
        ("Salem, OR 97301 (503) 555-0117", "Salem, OR 97301 [PHONE]"),
        ("Salem, OR 97301-1234 503-555-0117 2019", "Salem, OR 97301-1234 [PHONE] 2019"),
        ("Hauptstraße 5 030/1234567 or Platz 7 (089) 123 45 67", "Hauptstraße 5 [PHONE] or Platz 7 [PHONE]"),
        ("Hauptstraße 5 0221 123456, or room 12 020 7946 0018", "Hauptstraße 5 [PHONE], or room 12 [PHONE]"),
        ("503-555-0117 503-555-0118 503-555-0119 503-555-0120", "[PHONE] [PHONE] [PHONE] [PHONE]"),
        ("503.555.0117/503.555.0118 - 503.555.0119", "[PHONE]/[PHONE] - [PHONE]"),
        ("020 7946 0018 020 7946 0019", "[PHONE] [PHONE]"),
        ("+4930123456,+4930123457;030123458", "[PHONE],[PHONE];[PHONE]"),
        ("Ann,42,503-555-0117,7", "Ann,42,[PHONE],7"),
        ("(503) 555-0117x9 or +44 20 7946 0018ext.204.", "[PHONE] or [PHONE]."),
    ],
)
def test_a_phone_number_is_found_beside_other_digits(text, redacted):
    assert redact(text, ALL) == redacted


def test_only_what_is_asked_for_is_replaced():
    assert redact("a@b.org 10.1.2.3:80 (212) 555-0100", ["ip"]) == "a@b.org [IP]:80 (212) 555-0100"


def test_the_novels_stay_as_they_are():
    with gzip.open(corpus("en-novels.jsonl.gz"), "rt", encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file]
    assert [text for text in texts if redact(text, ALL) != text] == []


SECRETS = "Ask zebediah＠quagga.org or zebediah@quagga.org at 203.0.113.77 or +44 20 7946 0958."


def stored_bytes(made):
    """All of the workspace, with its Arrow files decompressed, and the report."""
    parts = [
        report_page.render(made.dataset, made.recipe.task, made.workspace).encode(),
        *map(str.encode, made.texts()),
    ]
    for path in filter(lambda path: path.is_file(), made.workspace.root.rglob("*")):
        is_arrow = path.suffix == ".arrow"
        parts.append(str(pa.ipc.open_file(path).read_all().to_pydict()).encode() if is_arrow else path.read_bytes())
    return b"".join(parts)


@pytest.mark.parametrize("task", ["lm", "sft", "translation"])
def test_nothing_that_is_stored_holds_them(tmp_path, task):
    texts = [f"{SECRETS} {text}" for text in prose(30, sentences=1)]
    keys = {"files": "a.jsonl", "redact": ALL, "nfkc": True, "where": "keep == true"}
    keeps = ["at\n203.0.113.77", ["+44\xa020\xa07946 0958"], "http://a.org/?to=zebediah%40quagga.org", *[True] * 27]
    rows = [{"text": text} for text in texts]
    if task == "lm":
        url = "http://203.0.113.77/?to=zebediah%40quagga.org"
        (tmp_path / "a.warc").write_bytes(record(page(texts).encode(), url) + record(b"", url, status=404))
    if task == "sft":
        call = {
            "type": "function",
            "function": {"name": "mail", "arguments": {"to": f"\n{SECRETS.partition(' or')[2]}"}},
        }
        reply = {"role": "assistant", "content": "Yes.", "tool_calls": [call]}
        rows = [{"messages": [{"role": "user", "content": text}, reply]} for text in texts]
    if task == "translation":
        rows = [{"a": text, "b": text.upper()} for text in texts]
        keys |= {"source": "a", "target": "b"}
    write_jsonl(tmp_path / "a.jsonl", [row | {"keep": keep} for row, keep in zip(rows, keeps, strict=True)])
    sources = [{"name": "s", **keys}, *[{"name": "w", "files": "a.warc", "redact": ALL, "nfkc": True}] * (task == "lm")]
    made = Prepared(tmp_path, sources, task=task, tokenizer={"vocab_size": 400}, model={"layers": 1})
    stored = stored_bytes(made).lower()
    assert [secret for secret in (b"zebediah", b"quagga", b"113.77", b"7946 0958") if secret in stored] == []
    assert made.source.edits["replaced by [IP]"] == 27 * (1 if task == "lm" else 2)
