import csv
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln.errors import InputError
from lmkiln.recipes.conditions import Condition
from support import Prepared, dialogues, prose, read_back, write_jsonl

CASES = {  # the cells that meet it, and those that do not
    "a >= 3": ([3, 3.5, "3", " 10 ", Decimal("3.0")], [2.9, "2", None, "", float("nan")]),
    "a>=3.1": ([float(np.float32(3.1)), 3.1], [3.0999]),
    "a == 9007199254740993": ([2**53 + 1, str(2**53 + 1)], [2**53]),
    "a == en": (["en", b"en"], ["EN", "eng", None]),
    "a != en": (["de", None], ["en"]),
    "a == '007'": (["007"], [7, "7"]),
    "a == true": ([True, "TRUE"], [False, None]),
    "a != null": ([0, False, "x"], [None, ""]),
    "a in [en, 'pt BR', 3]": (["en", "pt BR", 3.0], ["pt", None]),
    "a not in [en]": (["de", None], ["en"]),
    "a contains b": (["abc", ["b"]], [["abc"], "c", None]),
    "a not endswith [.ru, .cn]": (["a.de"], ["a.ru", "b.cn"]),
    "'a b' startswith https://x?y=1": (["https://x?y=12"], ["http://x"]),
    "a < 2021-03": (["2020-12-01", datetime(2021, 2, 1)], ["2021-03-02", datetime(2022, 1, 1)]),
}


@pytest.mark.parametrize("written", CASES)
def test_a_condition_holds_for_the_right_cells(written):
    meeting, failing = CASES[written]
    assert [cell for cell in meeting + failing if Condition.parse(written).holds(cell)] == meeting


@pytest.mark.parametrize(
    "written", ["a = 3", "a", "a > 1 and b < 2", "__import__('os').system('x') == 1", "a in b", "a < [1]", "a === 1"]
)
def test_anything_else_is_refused_with_the_recipe(tmp_path, written):
    with pytest.raises(InputError, match="where"):
        read_back(tmp_path, "a.jsonl", where=[written])


ROWS = [{"text": text, "score": n / 10, "meta": {"lang": "de" if n % 3 else "en"}} for n, text in enumerate(prose(60))]


def test_all_formats_keep_the_same_rows(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    table = pa.Table.from_pylist(ROWS)
    pq.write_table(table.set_column(1, "score", table["score"].cast("float32")), tmp_path / "a.parquet", 7)
    with (tmp_path / "a.csv").open("w") as file:
        flat = ([row["text"], row["score"], row["meta"]["lang"]] for row in ROWS)
        csv.writer(file).writerows([["text", "score", "meta.lang"], *flat])
    for name in ("a.jsonl", "a.parquet", "a.csv"):
        made = read_back(tmp_path, name, where=["score >= 3.3", "meta.lang == en"])
        assert made.texts() == [row["text"] for row in ROWS[33::3]]
        assert made.source.dropped == {"where: score >= 3.3": 33, "where: meta.lang == en": 18}
        assert [row["line"] - (name == "a.csv") for row in made.rows()] == list(range(34, 61, 3))
        with pytest.raises(InputError, match="has no column 'scor'"):
            read_back(tmp_path, name, where="scor > 1")


def test_the_text_of_an_unwanted_row_group_is_never_decoded(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_pylist(ROWS), path, 30, use_dictionary=False)
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(0).column(0).data_page_offset)
        file.write(b"\xff" * 100)
    assert len(read_back(tmp_path, "a.parquet", where="score >= 3").texts()) == 30
    with pytest.raises(InputError, match="damaged"):
        read_back(tmp_path, "a.parquet", where="score >= 2")


def test_a_map_column_is_reached_by_its_keys(tmp_path):
    tags = pa.array([[("k", 1)], [("k", 2)]], pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"text": ["one", "two"], "tags": tags}), tmp_path / "a.parquet")
    assert read_back(tmp_path, "a.parquet", where="tags.k > 1").texts() == ["two"]


def test_a_decimal_comma_is_named(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "score": "3,5"}])
    with pytest.raises(InputError, match="line 1: `score` is '3,5', which is not a number"):
        read_back(tmp_path, "a.jsonl", where="score > 3")


def test_conversations_take_conditions_too(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [row | {"stars": n % 2} for n, row in enumerate(dialogues(40))])
    made = Prepared(tmp_path, [{"name": "s", "files": "a.jsonl", "where": "stars > 0"}], task="sft")
    assert made.source.dropped["where: stars > 0"] == 20
