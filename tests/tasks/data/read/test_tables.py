"""Tables and sentence pairs, as pandas, spreadsheets and translation tools save them."""

import json

import pandas as pd
import pytest

from lmkiln.errors import InputError
from support import Prepared, prose, read_back

TEXTS = ['She said "hot", twice.', "Line one\nline two", "tab\there", "007", *prose(5)]
TABLE = pd.DataFrame({"text": TEXTS, "score": [float("nan"), float("inf"), *range(7)], "seen": pd.Timestamp(0)})
PAIRS = [("The dog sleeps.", "Der Hund schläft."), ("It rains & snows.", "Es regnet.")]
TMX = """<?xml version="1.0" encoding="{}"?>
<!DOCTYPE tmx SYSTEM "tmx14.dtd">
<tmx version="1.4"><header srclang="en-GB"/><body>
<tu><tuv xml:lang="en-GB"><seg>The <bpt i="1">&lt;b&gt;</bpt>dog<ept i="1">&lt;/b&gt;</ept> sleeps.</seg></tuv>
    <tuv xml:lang="DE"><note>checked</note><seg>Der <hi>Hund</hi> schläft.</seg></tuv></tu>
<tu><tuv xml:lang="de"><seg>Es regnet.</seg></tuv><tuv lang="en-GB"><seg>It rains &amp; snows.</seg></tuv></tu>
<tu><tuv xml:lang="en-GB"><seg>Not yet translated.</seg></tuv></tu>
</body></tmx>"""


def read_pairs(folder, **source):
    prepared = Prepared(folder, [{"name": "s", **source}], task="translation", data={"validation": 0, "test": 0})
    return [(prepared.tokenizer.decode(row["source"][:-1]), row["reference"]) for row in prepared.rows()]


def dumped(value, **options):
    return lambda path: path.write_text(json.dumps(value, **options))


SAVED = {
    **{
        f"{orient}.json": lambda path, orient=orient: TABLE.to_json(path, orient=orient, date_format="iso")
        for orient in ("columns", "records", "index", "split", "table")
    },
    "index.csv": TABLE.to_csv,
    "a.csv.zip": TABLE.to_csv,
    "a.feather": TABLE.to_feather,
    "binary.parquet": TABLE.assign(text=TABLE["text"].str.encode("utf-8")).to_parquet,
    "category.parquet": TABLE.astype({"text": "category"}).to_parquet,
    "under-a-key.json": dumped({"version": 2, "data": [{"text": text} for text in TEXTS]}, indent=1),
    "by-column.json": dumped({"text": TEXTS}),
    "array.jsonl": dumped([{"text": text} for text in TEXTS]),
    "indented-array.jsonl": dumped([{"text": text} for text in TEXTS], indent=2),
    "from-jq.json": lambda path: path.write_text("\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS)),
    "odd-cells.jsonl": lambda path: path.write_text(
        "\n".join(json.dumps({"text": text, "a": float("nan"), "b": 10**30, "c": "\ud800"}) for text in TEXTS)
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    SAVED[name](tmp_path / name)
    prepared = read_back(tmp_path, name)
    assert (prepared.texts(), prepared.source.dropped) == (TEXTS, {})


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "flattened.csv"])
def test_a_nested_column_has_a_dotted_name(tmp_path, name):
    rows = [{"page": {"text": text, "id": 1}} for text in TEXTS]
    pd.DataFrame(rows).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    pd.json_normalize(rows).to_csv(tmp_path / "flattened.csv")
    assert read_back(tmp_path, name, text="page.text").texts() == TEXTS
    with pytest.raises(InputError, match=r"no column 'text'; its columns are .*'page"):
        read_back(tmp_path, name)


def test_arrays_under_two_keys_are_refused(tmp_path):
    dumped({"train": [{"text": "a"}], "test": [{"text": "b"}]})(tmp_path / "a.json")
    with pytest.raises(InputError, match="an array under each of train, test"):
        read_back(tmp_path, "a.json")


@pytest.mark.parametrize("rows", [slice(0, 1), slice(1, 2), slice(2, 3), slice(None)])
@pytest.mark.parametrize("options", [{}, {"encoding": "utf-8-sig", "lineterminator": "\r\n", "index": False}])
def test_tsv_that_looks_quoted_is_refused_until_the_source_says(tmp_path, rows, options):
    TABLE[rows].to_csv(tmp_path / "a.tsv", sep="\t", **options)
    with pytest.raises(InputError, match=r"a\.tsv, line 2: its cells look quoted.*`quoting: true`"):
        read_back(tmp_path, "a.tsv")
    assert read_back(tmp_path, "a.tsv", quoting=True).texts() == TEXTS[rows]


def test_quotes_can_be_kept(tmp_path):
    (tmp_path / "a.tsv").write_text('text\n"Hot, very hot."\n')
    assert read_back(tmp_path, "a.tsv", quoting=False).texts() == ['"Hot, very hot."']


def test_columns_go_by_number_in_a_file_without_a_header(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{english}\t{german}\tCC-BY\r\n" for english, german in PAIRS))
    source = {"files": "a.txt", "format": "tsv", "source": 1, "target": 2}
    assert read_pairs(tmp_path, **source, header=False) == PAIRS
    assert read_pairs(tmp_path, **source, header=True) == PAIRS[1:]
    with pytest.raises(InputError, match="say whether the first row is a header"):
        read_pairs(tmp_path, **source)


def test_one_file_as_both_sides_is_refused(tmp_path):
    for name in ("a.txt", "copy.txt"):
        (tmp_path / name).write_text("The dog sleeps.\tDer Hund schläft.\n")
        with pytest.raises(InputError, match="the same on both sides"):
            read_pairs(tmp_path, source="a.txt", target=name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
def test_tmx_gives_its_pairs_without_markup(tmp_path, encoding):
    (tmp_path / "a.tmx").write_text(TMX.format(encoding), encoding, newline="\r\n")
    assert read_pairs(tmp_path, files="a.tmx", source="en", target="de") == PAIRS
    with pytest.raises(InputError, match=r"no `fr` among \['en', 'de'"):
        read_pairs(tmp_path, files="a.tmx", source="en", target="fr")


@pytest.mark.parametrize("doctype", ['[<!ENTITY x SYSTEM "secret.txt">]', ""])
def test_tmx_reads_no_other_file_and_must_be_whole(tmp_path, doctype):
    (tmp_path / "secret.txt").write_text("Not for training.")
    text = TMX.format("utf-8").replace('SYSTEM "tmx14.dtd"', doctype)
    (tmp_path / "a.tmx").write_text(text.replace("Es regnet.", "&x;") if doctype else text[:-30])
    with pytest.raises(InputError, match=r"a\.tmx is not valid XML"):
        read_pairs(tmp_path, files="a.tmx", source="en", target="de")


def write_tmx(folder, english, other="Ja.", encoding="utf-8", doctype=""):
    unit = f'<tu><tuv xml:lang="en"><seg>{english}</seg></tuv><tuv xml:lang="xx"><seg>{other}</seg></tuv></tu>'
    text = f'<?xml version="1.0" encoding="{encoding}"?>{doctype}<tmx><body>{unit}</body></tmx>'
    (folder / "a.tmx").write_text(text, encoding)
    return {"files": "a.tmx", "source": "en", "target": "xx"}


@pytest.mark.parametrize(
    "segment",
    [
        'Shut <g id="1">the <mrk mtype="term">gate</mrk></g><x id="2"/>.',
        'Shut <pc id="1">the</pc> <hi>ga<!-- checked -->te</hi><ut>{\\b}</ut>.',
        'Shut <it pos="begin">&lt;a title="<sub>A tip</sub>"></it>the gate.',
        'Shut<ph>&lt;br/></ph>the <ph type="lb"/>gate.',
    ],
)
def test_tmx_keeps_the_words_in_inline_elements(tmp_path, segment):
    assert [list(pair) for pair in read_pairs(tmp_path, **write_tmx(tmp_path, segment))] == [["Shut the gate.", "Ja."]]


@pytest.mark.parametrize("encoding", ["Shift_JIS", "EUC-JP", "ISO-2022-JP", "GB18030", "Big5", "EUC-KR"])
def test_tmx_is_read_in_a_multibyte_encoding(tmp_path, encoding):
    (pair,) = read_pairs(tmp_path, **write_tmx(tmp_path, "Mountains", "山川", encoding))
    assert pair[1] == "山川"


def test_tmx_in_a_vendors_variant_of_its_encoding_is_read_once_that_is_named(tmp_path):
    source = write_tmx(tmp_path, "One", "①髙", "cp932")
    (tmp_path / "a.tmx").write_bytes((tmp_path / "a.tmx").read_bytes().replace(b"cp932", b"Shift_JIS"))
    with pytest.raises(InputError, match="Set `encoding`"):
        read_pairs(tmp_path, **source)
    assert [pair[1] for pair in read_pairs(tmp_path, **source, encoding="cp932")] == ["①髙"]


LAUGHS = "".join('<!ENTITY e{} "{}">'.format(level + 1, f"&e{level};" * 10) for level in range(10))


@pytest.mark.parametrize(
    ("segment", "entities", "said"),
    [
        ("&e10;", f'<!ENTITY e0 "ha">{LAUGHS}', "not valid XML"),
        ("&unit;<", '<!ENTITY unit "<hi/><tu/>">', "not valid XML"),
        ("<hi>" * 1500 + "</hi>" * 1500, "", "nested too deeply"),
        ("".join(f'<tu><tuv lang="l{n}"><seg/></tuv></tu>' for n in range(1001)), "", "1,000 languages"),
    ],
    ids=["entities that expand", "a unit in an entity", "deep elements", "many languages"],
)
def test_pathological_tmx_is_refused(tmp_path, segment, entities, said):
    source = write_tmx(tmp_path, segment, doctype=f"<!DOCTYPE tmx [{entities}]>")
    with pytest.raises(InputError, match=said):
        read_pairs(tmp_path, **source, max_bad_share=1)
