"""What reruns, and the reason that is given for it."""

import shutil
from pathlib import Path

import pytest

from lmkiln.storage.timing import TIMING
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from support import Prepared, prose, write_jsonl

SOURCES = [{"name": "s", "files": "corpus", "weight": 1}]
PINNED = {"kind": "pretrained", "path": "pinned"}
DEDUP = ("dedup", "all sources")


@pytest.fixture
def again(tmp_path):
    trained = Prepared(tmp_path / "first")
    shutil.copytree(trained.workspace.root / trained.dataset.tokenizer, tmp_path / "pinned")
    for seed, name in enumerate("abc"):
        write_jsonl(tmp_path / f"corpus/{name}.jsonl", prose(40, seed))

    def work(sources=SOURCES, **sections):
        """A dry run must foresee all that is cleaned, and change nothing."""
        sections = {"tokenizer": PINNED} | sections
        before = sorted(tmp_path.glob("workspace/**/*"))
        foreseen = Prepared(tmp_path, sources, dry=True, **sections).work()
        assert sorted(tmp_path.glob("workspace/**/*")) == before
        done = Prepared(tmp_path, sources, **sections).work()
        assert [i for i in foreseen.items() if i[0][0] == "clean"] == [i for i in done.items() if i[0][0] == "clean"]
        assert bool(foreseen) == bool(done)
        return done

    assert len(work()) == 8
    return work


def test_no_data_work_for_a_rerun_a_rate_weights_a_touch_or_a_rename(again, tmp_path):
    assert again() == again(train={"optimizer": {"lr": 0.1}}) == again([SOURCES[0] | {"weight": 3}]) == {}
    (tmp_path / "corpus/a.jsonl").touch()
    (tmp_path / "corpus/c.jsonl").rename(tmp_path / "corpus/d.jsonl")
    assert again() == again([SOURCES[0] | {"name": "other"}]) == {}


def test_one_byte_edited_at_equal_size(again, tmp_path):
    path = tmp_path / "corpus/b.jsonl"
    path.write_text(path.read_text().replace("jug", "mug", 1))
    work = again()
    assert list(work) == [("clean", "s: corpus/b.jsonl"), DEDUP, ("pack", "s: corpus/b.jsonl")]
    assert work["clean", "s: corpus/b.jsonl"] == "corpus/b.jsonl changed"


def test_a_new_file_costs_its_own_work_and_that_of_a_file_whose_duplicates_changed(again, tmp_path):
    write_jsonl(tmp_path / "corpus/aa.jsonl", [*prose(9, 9), prose(40, 2)[0]])
    work = again()
    assert list(work) == [
        ("clean", "s: corpus/aa.jsonl"),
        DEDUP,
        ("pack", "s: corpus/aa.jsonl"),
        ("pack", "s: corpus/c.jsonl"),
    ]
    assert work["pack", "s: corpus/c.jsonl"] == "its list of dropped and held-out documents changed"


@pytest.mark.parametrize("harm", ["missing", "damaged"])
def test_only_a_harmed_shard_is_made_again(again, tmp_path, harm):
    shard = next(tmp_path.glob("workspace/cache/pack/*/train.arrow"))
    good = shard.read_bytes()
    shard.unlink()
    if harm == "damaged":
        shard.write_bytes(good[:999] + bytes([good[999] ^ 1]) + good[1000:])
    assert list(again().values()) == [f"train.arrow is {harm}"]
    assert shard.read_bytes() == good


def test_another_tokenizer_repacks_without_cleaning(again):
    work = again(tokenizer={"kind": "char"})
    assert [stage for stage, _ in work] == ["tokenizer", "pack", "pack", "pack"]
    assert work["pack", "s: corpus/a.jsonl"] == "the tokenizer changed"


def test_a_changed_setting_is_named(again):
    assert (
        again([SOURCES[0] | {"min_chars": 5}])["clean", "s: corpus/a.jsonl"]
        == "min_chars changed from its default to 5"
    )


def test_the_reason_for_a_rerun_is_one_plain_sentence(again, tmp_path):
    def reasons(**source):
        return again([SOURCES[0] | source])

    assert reasons(language="en")["clean", "s: corpus/a.jsonl"] == "language.keep changed from its default to en"
    work = reasons(language="en", quality=False, min_chars=5, nfkc=True, max_chars=9000)
    assert work["clean", "s: corpus/a.jsonl"] == "nfkc and 2 more changed"
    for name in "xyz":
        write_jsonl(tmp_path / f"corpus/{name}.jsonl", prose(9, name))
    assert reasons()[DEDUP] == "s: corpus/x.jsonl and 2 more are new"


def test_a_cached_run_opens_no_input_and_no_output(tmp_path, monkeypatch):
    monkeypatch.setattr(TIMING, "file_settled", -1)
    for number in range(30):
        write_jsonl(tmp_path / f"corpus/{number}.jsonl", prose(10, number))
    recipe = Prepared(tmp_path, [{"name": "s", "files": "corpus"}], data={"dedup": "near"}).recipe
    opened = []
    real_open = Path.open
    monkeypatch.setattr(Path, "open", lambda path, *args, **more: opened.append(path) or real_open(path, *args, **more))
    assert all(job.cached for job in prepare(recipe, Workspace(tmp_path / "workspace"), None).stages)
    assert [path.name for path in opened] == ["memo.json"]
