import random
from collections import Counter

from lmkiln.tasks.data.refine import boilerplate
from support import Prepared, prose, read_back, write_jsonl

NOTICE = "We value your privacy."


def test_it_removes_what_a_plain_count_finds(tmp_path, monkeypatch):
    monkeypatch.setattr(boilerplate, "PARTITION_PAIRS", 100)
    dice = random.Random(0)
    texts = [[f"Story {n}", *(f"line {dice.randrange(150)}" for _ in range(8)), "* * *"] for n in range(150)]
    texts += texts[:3] * 12  # copies count once
    for number in range(3):
        write_jsonl(tmp_path / f"in/{number}.jsonl", map("\n".join, texts[number::3]))
    counts = Counter(line for lines in set(map(tuple, texts)) for line in set(lines))
    for setting, needed in ((True, 10), (7, 7)):
        expected = [[line for line in lines if counts[line] < needed or line == "* * *"] for lines in texts]
        made = read_back(tmp_path, "in", boilerplate=setting)
        assert sorted(made.texts()) == sorted(map("\n".join, expected))
        assert made.source.edits == {boilerplate.EDIT: sum(map(len, texts)) - sum(map(len, expected))}
        assert made.source.edits[boilerplate.EDIT] > 100
    assert "clean" not in {stage for stage, _ in made.work()}


def test_what_is_left_passes_the_filters_again(tmp_path):
    stories = prose(8)
    long = "\n\n".join(prose(300, seed=1))
    write_jsonl(tmp_path / "a.jsonl", [f"  {NOTICE}\n\n{text}" for text in (*stories, long, "", "Hi")])
    made = read_back(tmp_path, "a.jsonl", boilerplate=True, min_chars=10)
    assert (made.texts()[:8], "".join(made.texts()[8:]), len(made.texts()) > 9) == (stories, long, True)
    assert made.source.dropped == {"boilerplate, then nothing else": 1, "boilerplate, then too short": 1}
    assert (made.source.read, made.source.train.documents) == (11, 9)
    assert made.source.edit_examples[boilerplate.EDIT][0].text == NOTICE


def test_a_dry_run_knows_the_jobs(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [f"{NOTICE}\n{text}" for text in prose(40)])
    sources = [{"name": "s", "files": "a.jsonl", "boilerplate": True}]
    planned = Prepared(tmp_path, sources, dry=True).work()
    assert planned.keys() == Prepared(tmp_path, sources).work().keys()
    assert Prepared(tmp_path, sources, dry=True).work() == {}
