import gzip
import json
import random
import socket

import pytest
from py3langid.langid import MODEL_DIR, MODEL_FILE, LanguageIdentifier

from lmkiln.errors import InputError
from lmkiln.recipes.source import SourceConfig
from lmkiln.tasks.data.filters import gopher, language
from lmkiln.tasks.data.filters.language import VectorisedIdentifier
from lmkiln.tasks.data.filters.registry import build_filters
from support import FRENCH, corpus, prose, read_back, write_jsonl

WORDS = ["".join(random.Random(i).choices("abcdefghij", k=6)) for i in range(400)]
VARIED = " ".join(WORDS[:100])


@pytest.fixture
def mixed(tmp_path):
    rows = [{"text": FRENCH, "lang": "fra_Latn"}, {"text": prose(1)[0], "lang": "en"}, {"text": "12 345", "lang": None}]
    return write_jsonl(tmp_path / "a.jsonl", rows).name


@pytest.mark.parametrize("code", ["fr", "fra", "FR"])
@pytest.mark.parametrize("column", [None, "lang"])
def test_spellings_of_a_language_agree(tmp_path, mixed, code, column):
    prepared = read_back(tmp_path, mixed, language={"keep": code, "column": column})
    assert (prepared.texts(), prepared.source.dropped) == ([FRENCH], {"language": 2})


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("xx", "'xx' is not one that can be detected.* de .* fr "),
        ("ja", "all were dropped .3 language.*languages there: fr, en"),
        ({"keep": "xx", "column": "lang"}, "languages there: fra_Latn, en"),
        ({"keep": "fr", "column": "tongue"}, "no column 'tongue'; its columns are 'text', 'lang'"),
    ],
)
def test_a_language_that_leaves_nothing_fails_and_lists_what_exists(tmp_path, mixed, setting, said):
    with pytest.raises(InputError, match=said):
        read_back(tmp_path, mixed, language=setting)


@pytest.mark.parametrize("label", ["fra,eng", "fr; en", "fr|en", str(["fr", "en"]), "__label__fra_Latn"])
def test_of_several_labels_the_first_counts(label):
    assert language.normal_label(label) == "fr"


def test_the_language_filter_on_labelled_sentences_without_any_network(tmp_path, monkeypatch):
    rows = [json.loads(line) for line in gzip.decompress(corpus("languages.jsonl.gz").read_bytes()).splitlines()]
    monkeypatch.setattr(socket, "socket", None)
    language._identifier.cache_clear()
    rules = {
        code: build_filters(SourceConfig(name="s", files="x", language=code), tmp_path)
        for code in {r["language"] for r in rows}
    }
    kept = sum(not any(rule(row["text"]) for rule in rules[row["language"]]) for row in rows)
    assert kept / len(rows) >= 0.97


def test_lossy_cleaning_is_opt_in_and_every_drop_is_counted(tmp_path):
    name = write_jsonl(tmp_path / "a.jsonl", ["x²  and\n½ more words", " \n", "tiny", "y" * 99]).name
    assert read_back(tmp_path, name).texts() == ["x²  and\n½ more words", "tiny", "y" * 99]
    assert read_back(tmp_path, name, nfkc=True, collapse_whitespace=True, truncate=10).texts()[0] == "x2 and 1⁄2"
    limited = read_back(tmp_path, name, min_chars=5, max_chars=50).source
    assert (limited.read, limited.train.documents) == (4, 1)
    assert limited.dropped == {"empty": 1, "too short": 1, "too long": 1}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (VARIED, None),
        ("too few words", "quality: too few words"),
        ("a b " * 40, "quality: word length"),
        (VARIED + " #tag" * 20, "quality: symbols"),
        ("\n".join(f"- {word} {word}s" for word in WORDS[:30]), "quality: bullet lines"),
        (VARIED + "...\nread more", "quality: ellipsis lines"),
        (VARIED + " 1234" * 30, "quality: words without letters"),
    ],
)
def test_quality_rules(text, reason):
    assert gopher.quality(text) == reason


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (VARIED, None),
        (f"{VARIED}\n\nshare\n\nshare\n\nshare", "repetition: paragraphs"),
        (f"{VARIED}\nshare\nshare\nshare", "repetition: lines"),
        (VARIED + " click here" * 30, "repetition: one 2-gram"),
        (f"{VARIED} {' '.join(WORDS[:40])}", "repetition: 5-grams"),
    ],
)
def test_repetition_rules(text, reason):
    assert gopher.repetition(text) == reason


def test_a_users_filter_gives_its_own_reasons_and_editing_it_cleans_again(tmp_path):
    name = write_jsonl(tmp_path / "a.jsonl", ["a cat", "a dog", "a hen"]).name
    for animal, kept in (("cat", ["a dog", "a hen"]), ("dog", ["a cat", "a hen"])):
        (tmp_path / "tasks.py").write_text(f"def pets(text):\n    return 'pet' if '{animal}' in text else None\n")
        prepared = read_back(tmp_path, name, filters="tasks:pets")
        assert (prepared.texts(), prepared.source.dropped) == (kept, {"pet": 1})
    assert "filter source.tasks:pets changed" in prepared.work()["clean", "s: a.jsonl"]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("mine:crash", "a.jsonl, line 1: the filter mine:crash raised ZeroDivisionError"),
        ("mine:boolean", "returned True"),
        ("mine:absent", "no function 'absent'"),
        ("theirs:any", "no module 'theirs'"),
        ("mine", "module:function"),
    ],
)
def test_a_faulty_filter_is_named(tmp_path, mixed, name, said):
    (tmp_path / "mine.py").write_text("crash = lambda text: 1 / 0\nboolean = bool\n")
    with pytest.raises(InputError, match=said):
        read_back(tmp_path, mixed, filters=name)


@pytest.mark.parametrize(
    ("body", "repeats", "said"),
    [
        ("text.upper()", 100, "line 1: the filter mine:edit returned 'HEN 0. .*A filter cannot edit the text"),
        ("text.replace(' ', '\\n')", 1, "A filter cannot edit the text"),
        ("text.split()", 100, r"returned \['Hen', '0.', .*\.\.\.\]"),
        ("{}[text]", 100, "raised KeyError: 'Hen 0. .*…"),
        ("text.upper()", 1, r"all were dropped \(1 HEN 0., .*, and 490 for 490 other reasons\)"),
    ],
)
def test_a_filter_that_gives_back_the_text_fails_in_one_line(tmp_path, body, repeats, said):
    write_jsonl(tmp_path / "a.jsonl", [" ".join([f"Hen {number}."] * repeats) for number in range(500)])
    (tmp_path / "mine.py").write_text(f"edit = lambda text: {body}\n")
    with pytest.raises(InputError, match=said) as raised:
        read_back(tmp_path, "a.jsonl", filters="mine:edit")
    assert len(str(raised.value)) < 300
    assert "\n" not in str(raised.value)


def test_the_fast_identifier_gives_the_librarys_answers():
    dice = random.Random(0)
    texts = [
        FRENCH,
        *prose(5),
        "Der Töpfer trug einen Krug zum Fluss.",
        "حمل الخزاف جرة إلى النهر",
        "陶工把罐子搬到河边",
    ]
    texts += ["".join(dice.choices("".join(texts), k=dice.randint(1, 60))) for _ in range(100)]
    ours = VectorisedIdentifier()
    theirs = LanguageIdentifier.from_model_file(MODEL_DIR / MODEL_FILE, norm_probs=True)
    for text in [*texts, "", "7"]:
        assert dict(ours.rank(text)) == pytest.approx(dict(theirs.rank(text)), abs=1e-3)
