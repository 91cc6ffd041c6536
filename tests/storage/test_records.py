import json
import os
import time
from types import SimpleNamespace

import pytest

from lmkiln.errors import InputError
from lmkiln.storage import files, stat_cache
from lmkiln.storage.formats import manifest
from lmkiln.storage.formats.jsonl_log import JsonlLog
from lmkiln.storage.store import Store
from lmkiln.storage.timing import TIMING


def test_a_journal_reads_alike_in_both_directions_and_loses_only_a_torn_line(tmp_path):
    journal = JsonlLog(Store(tmp_path), "j")
    for step in range(3000):
        journal.append(step, 1, {"x": step / 7, "bad": float("nan")})
    with journal.path.open("a") as file:
        file.write('{"step": 3000, "att')
    assert [entry for entry, _ in journal.read()] == list(journal.backwards())[::-1]
    journal.repair()
    journal.append(3000, 2, {})
    entries = [json.loads(line) for line in journal.path.read_text().splitlines()]
    assert [entry["step"] for entry in entries] == list(range(3001))
    assert "bad" not in entries[0]


def test_any_flipped_byte_in_a_sealed_folder_shows(tmp_path):
    (tmp_path / "a").write_text("hello")
    manifest.write(tmp_path, manifest.Manifest(step=12))
    for path in (tmp_path / "a", tmp_path / manifest.NAME):
        good = path.read_bytes()
        for index in (i for i, byte in enumerate(good) if not chr(byte).isspace()):
            path.write_bytes(good[:index] + bytes([good[index] ^ 64]) + good[index + 1 :])
            assert manifest.find_corruption(tmp_path)
        path.write_bytes(good)
    assert manifest.find_corruption(tmp_path) is None


def test_a_later_format_is_refused_and_not_taken_for_damage(tmp_path):
    manifest.write(tmp_path, manifest.Manifest(format_version=manifest.FORMAT_VERSION + 1))
    with pytest.raises(InputError, match="upgrade"):
        manifest.read(tmp_path, manifest.Manifest)


def test_the_memo_spares_a_read_but_sees_an_edit_that_keeps_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(TIMING, "file_settled", 0)
    path = tmp_path / "a"
    path.write_text("one")
    time.sleep(0.05)
    first = stat_cache.StatCache(tmp_path / "memo.json", tmp_path)
    assert first.get(path, "text", lambda p: p.read_text()) == "one"
    first.save()
    second = stat_cache.StatCache(tmp_path / "memo.json", tmp_path)
    assert second.get(path, "text", lambda p: "read again") == "one"
    before = path.stat()
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert second.get(path, "text", lambda p: p.read_text()) == "two"


def test_other_device_numbers_cost_no_hashing_and_nor_does_a_folder_that_nothing_has_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(TIMING, "file_settled", 0)
    (tmp_path / "a").write_text("one")
    manifest.write(tmp_path, manifest.Manifest())
    cache = stat_cache.StatCache(tmp_path / "memo.json", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(files, "sha256", lambda _: pytest.fail("hashed"))
        assert manifest.find_corruption(tmp_path, cache) is None
    first = cache.sha256(tmp_path / "a")
    real = (tmp_path / "a").stat()
    fields = {name: getattr(real, name) for name in dir(real) if name.startswith("st_")} | {"st_dev": 77, "st_ino": 5}
    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "stat", lambda *_, **__: SimpleNamespace(**fields))
        assert cache.get(tmp_path / "a", "sha256", lambda _: "hashed again") == first


def test_the_stat_cache_moves_with_its_root_and_forgets_only_deleted_files(tmp_path):
    (tmp_path / "before").mkdir()
    cache = stat_cache.StatCache(tmp_path / "before/memo.json", tmp_path / "before")
    for name in ("before/kept", "before/deleted", "outside"):
        (tmp_path / name).touch()
        cache.get(tmp_path / name, "topic", lambda _: "remembered", written_once=True)
    cache.save()
    root = (tmp_path / "before").rename(tmp_path / "after")
    (root / "deleted").unlink()
    cache = stat_cache.StatCache(root / "memo.json", root)
    cache.forget_deleted_files()
    cache.save()
    assert (root / "memo.json").read_text().count("remembered") == 2
    assert [cache.get(path, "topic", str) for path in (root / "kept", tmp_path / "outside")] == ["remembered"] * 2
