"""The order of a source that is too large to be shuffled at once."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from lmkiln.modeling.data import pools
from lmkiln.modeling.data.budget import Budget
from lmkiln.modeling.data.packed import PackedDataset
from lmkiln.modeling.data.sampler import samples_at
from lmkiln.storage.formats import manifest, shards
from lmkiln.storage.formats.dataset import MixtureSource, PoolLimits, Shard
from lmkiln.storage.workspace import Workspace
from support import COLUMNS, ROWS, new_run, write_jsonl
from support.training import trainer

SMALL = PoolLimits(shards=4, rows=25)
TASKS = ["lm", "sft", "translation"]  # `dpo` samples its rows as `sft` does


def sized(sizes):
    return [Shard(path=str(number), documents=size, tokens=size, bytes=0) for number, size in enumerate(sizes)]


def run_of_24_shards(folder, task):
    for number in range(24):
        write_jsonl(folder / f"corpus/{number:02}.jsonl", ROWS[task](8 + number % 5 * 4, number))
    length = {"steps": None, "epochs": 1} | ({"batch_tokens": 200} if task == "translation" else {"batch_size": 4})
    sources = [{"name": "s", "files": "corpus", **COLUMNS[task]}]
    return new_run(folder, sources, task=task, train=length)


@pytest.fixture(scope="module")
def in_small_pools(tmp_path_factory):
    """A run of each task, by name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pools, "LIMITS", SMALL)
        return {task: run_of_24_shards(tmp_path_factory.mktemp(task), task) for task in TASKS}


def test_pools_hold_everything_once_and_keep_to_the_limits():
    dice = random.Random(0)
    for _ in range(100):
        sizes = [dice.randint(1, dice.choice([3, 30, 300])) for _ in range(dice.randint(1, 40))]
        limits = PoolLimits(shards=dice.randint(1, 9), rows=dice.randint(10, 200))
        of_rows = [pool for own in pools.row_pools(sized(sizes), limits) for pool in own]
        for found in (pools.token_pools(sized(sizes), limits), of_rows):
            items = [(int(part.path), part.start + n) for pool in found for part in pool for n in range(part.size)]
            assert sorted(items) == [(number, n) for number, size in enumerate(sizes) for n in range(size)]
            assert all(0 < len({part.path for part in pool}) <= limits.shards for pool in found)
        assert max(sum(part.size for part in pool) for pool in of_rows) <= limits.rows + 2 * limits.shards


def test_the_order_that_stored_runs_rely_on_stays():
    source = MixtureSource(
        name="s", weight=1, shards=sized([2, 3, 9, 2, 1, 4]), pool_limits=PoolLimits(shards=3, rows=5)
    )
    assert pools.token_pools(source.shards, source.pool_limits) == [
        [("0", 0, 2), ("4", 0, 1)],
        [("2", 0, 4), ("2", 4, 5), ("5", 0, 4)],
        [("1", 0, 3), ("3", 0, 2)],
    ]
    sets = pools.row_pools(source.shards, source.pool_limits)
    assert sets[1][0] == [("2", 0, 1), ("2", 7, 2), ("5", 1, 1)]
    order = pools.PoolOrder(source, [[sum(part.size for part in pool) for pool in own] for own in sets], seed=7)
    found = [order.find(number) for number in range(0, 42, 3)]
    assert [sample.pool for sample in found] == [0, 3, 3, 2, 1, 1, 4, 0, 1, 1, 3, 2, 2, 4]
    assert [order.shuffled_index(sample) for sample in found] == [2, 0, 3, 3, 0, 3, 2, 1, 1, 3, 1, 2, 1, 4]


@pytest.mark.parametrize("topic_of", [lambda number: number // 1600, lambda number: number % 4])
def test_each_pool_has_every_topic_whether_the_files_are_sorted_or_take_turns(topic_of):
    for pool in pools.token_pools(sized([10] * 6400), pools.LIMITS):
        counts = Counter(topic_of(int(part.path)) for part in pool)
        assert min(counts[topic] for topic in range(4)) >= 4


@pytest.mark.parametrize("others", [[], [3_000_000], [100] * 63])
def test_each_pool_of_rows_has_its_share_of_each_quarter_of_a_large_shard(others):
    (own,) = pools.row_pools(sized([4_500_000, *others]), pools.LIMITS)
    assert len(own) >= 5
    for pool in own:
        rows = np.concatenate([part.start + np.arange(part.size) for part in pool if part.path == "0"])
        assert np.bincount(rows // 1_125_000) / len(rows) == pytest.approx([0.25] * 4, abs=0.03)


def test_each_epoch_reads_each_window_once_in_an_order_of_its_own(in_small_pools):
    run = in_small_pools["lm"]
    mixture = run.mixture()
    dataset = PackedDataset(mixture, run.store, run.recipe())
    windows = -(-run.dataset().sources["s"].train.tokens // 16)
    starts = [dataset.locate(sample)[1] for step in range(1, windows) for sample in samples_at(mixture, step)]
    first, second = starts[:windows], starts[windows : 2 * windows]
    assert sorted(first) == sorted(second) == list(range(0, 16 * windows, 16))
    assert first != second


@pytest.mark.parametrize("task", ["sft", "translation"])
def test_each_epoch_reads_each_example_once_in_an_order_of_its_own(in_small_pools, task):
    run = in_small_pools[task]
    dataset = trainer(run).data.batches
    count = run.dataset().sources["s"].train.documents
    steps = [dataset.trace(step) for step in range(1, 2 * count)]
    places = [(row[0].file, row[0].line) for rows in steps for row in rows][: 3 * count]
    assert len(set(places)) == count
    assert len(set(places[:count])) >= count - 3  # a batch of conversations may straddle two epochs
    assert Counter(Counter(places).values())[3] >= count - 6
    assert places[: count // 2] != places[count : count + count // 2]


@pytest.mark.parametrize("task", TASKS)
def test_a_batch_opens_few_shards_and_depends_on_its_step_alone(in_small_pools, monkeypatch, task):
    run = in_small_pools[task]
    in_turn = trainer(run).data.batches
    batches = {step: in_turn.batch(step) for step in range(1, 200)}
    opened = []
    read = shards.read
    monkeypatch.setattr(shards, "read", lambda path: opened.append(path) or read(path))
    for step in (199, 1, 77, 130):
        fresh = trainer(run).data.batches
        opened.clear()
        parts = [fresh.batch(step, rank, 3) for rank in range(3)]
        assert 0 < len(set(opened)) <= 2 * SMALL.shards
        targets = [row[row >= 0].tolist() for part in parts for row in part.targets]
        assert sorted(targets) == sorted(row[row >= 0].tolist() for row in batches[step].targets)


@pytest.mark.parametrize("task", TASKS)
def test_a_run_that_was_stored_without_limits_keeps_its_order(in_small_pools, tmp_path, monkeypatch, task):
    def first_tokens(run):
        dataset = trainer(run).data.batches
        return np.concatenate([dataset.batch(step).tokens.ravel() for step in range(1, 20)]).tolist()

    stored = run_of_24_shards(tmp_path, task)  # so small that it is one pool
    before = first_tokens(stored)
    (phase,) = json.loads((stored.folder / "plan.json").read_text())["value"]
    del phase["sources"][0]["pool_limits"], phase["sources"][0]["pool_batches"]
    (stored.folder / "plan.json").write_text(json.dumps([phase]))
    manifest.amend(stored.folder, format_version=1, files={})
    monkeypatch.setattr(pools, "LIMITS", SMALL)
    assert first_tokens(stored) == before != first_tokens(in_small_pools[task])
    continued = Budget(stored.recipe(), stored.dataset(), Workspace(tmp_path / "workspace"), stored.mixture())
    assert continued.phase.sources[0].pool_limits == stored.mixture()[0].sources[0].pool_limits != SMALL
