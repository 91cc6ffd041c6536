"""A record is whole, absent or damaged, and the three are never confused."""

import json

import pytest

from lmkiln.errors import Damaged
from lmkiln.storage import checksummed, checksummed_recipe
from lmkiln.storage.formats.jsonl_log import JsonlLog
from lmkiln.storage.json_record import JsonRecord, nothing
from lmkiln.storage.store import Store

VALUES = [{"steps": 120, "settings": {"lr": 0.01}, "reason": "a, b"}, [1, 2], {}, "é", {"value": 1}, {"checksum": 7}]


def damaged_copies(data):
    """Every cut that loses more than white space, and every flipped bit."""
    yield from (data[:size] for size in range(len(data.rstrip())))
    for bit in range(8 * len(data)):
        yield data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


@pytest.mark.parametrize("one_line", [False, True])
@pytest.mark.parametrize("value", VALUES, ids=json.dumps)
def test_no_cut_and_no_flipped_bit_gives_another_value(value, one_line):
    data = checksummed.encode(value, one_line=one_line)
    read = []
    for content in (data, *damaged_copies(data)):
        try:
            read.append(checksummed.decode(content))
        except ValueError:
            continue
    assert read == [value] * len(read) != []


def test_any_damage_to_a_recipe_shows():
    data = checksummed_recipe.encode({"name": "tiny", "train": {"steps": 20}})
    assert checksummed_recipe.is_whole(data)
    assert not any(map(checksummed_recipe.is_whole, damaged_copies(data)))


def test_a_record_that_vanishes_is_damaged_and_one_that_is_deleted_is_absent(tmp_path):
    record = JsonRecord(Store(tmp_path), "a.json")
    assert record.read("default") == "default"
    record.write({"promoted": False})
    (tmp_path / "a.json").unlink()
    with pytest.raises(Damaged, match=r"a\.json is missing"):
        record.read("default")
    record.delete()
    assert (record.read("default"), list(tmp_path.iterdir())) == ("default", [])


@pytest.mark.parametrize(("derive", "expected"), [(lambda: {"step": 7}, {"step": 7}), (nothing, None)])
def test_a_derived_record_is_named_until_it_is_mended(tmp_path, caplog, derive, expected):
    record = JsonRecord(Store(tmp_path), "a.json", derive=derive)
    (tmp_path / "a.json").touch()
    assert (record.read(), record.find_damage().problem) == (expected, "damaged")
    assert f"{tmp_path}/a.json is damaged" in caplog.text
    assert record.mend()
    assert (record.read_stored(), record.find_damage()) == (expected, None)


def test_a_changed_line_of_a_log_is_named_and_left_out(tmp_path, caplog):
    log = JsonlLog(Store(tmp_path), "metrics.jsonl")
    for step, loss in enumerate([3.5, 2.75, 2.25]):
        log.append(step, 1, {"loss": loss})
    assert not log.has_damaged_line()
    log.path.write_text(log.path.read_text().replace('"loss": 2.75', '"loss": 0.75'))
    assert ([entry["loss"] for entry, _ in log.read()], log.has_damaged_line()) == ([3.5, 2.25], True)
    assert "metrics.jsonl is damaged" in caplog.text
