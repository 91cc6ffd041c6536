"""Batches from a bucket: they are the local ones, whatever the working copy holds."""

import random

import numpy as np
import pyarrow as pa
import pytest

from lmkiln.modeling.data import pools
from lmkiln.modeling.objectives.registry import build_objective
from lmkiln.modeling.train.data import RunData
from lmkiln.storage.formats import manifest, shards
from lmkiln.storage.formats.dataset import PoolLimits
from lmkiln.storage.formats.tokenizer import TextTokenizer
from support import COLUMNS, ROWS, new_run, wait_for, write_jsonl

KEY = "cache/pack/a-1/train.arrow"


@pytest.mark.parametrize(("vocab_size", "record_batches"), [(300, 1), (70_000, 90)])  # the last has a long footer
def test_ranges_of_a_shard_are_what_its_memory_map_gives(cloud, vocab_size, record_batches):
    dice = random.Random(0)
    local = cloud.machine().store
    schema = shards.schema(vocab_size)
    with local.publish(KEY.rpartition("/")[0]) as folder:
        with pa.ipc.new_file(str(folder / "train.arrow"), schema) as writer:
            for _ in range(record_batches):
                tokens = [dice.choices(range(vocab_size), k=dice.randint(1, 40)) for _ in range(dice.randint(1, 9))]
                numbers = {name: dice.choices(range(2**32), k=len(tokens)) for name in schema.names[1:]}
                writer.write_table(pa.table({"tokens": tokens, **numbers}, schema=schema))
        manifest.write(folder, manifest.Manifest())
    table = shards.read(local.fetch(KEY))
    slices = [shards.ShardSlice(KEY, 0, int(shards.lengths(table).sum()))]
    remote = cloud.machine().store
    mapped, ranged = shards.TokenStream(slices, local, 1), shards.TokenStream(slices, remote, 1)
    for _ in range(15):
        span = dice.randrange(slices[0].size), dice.randint(1, 100)
        assert ranged.read(*span).tolist() == mapped.read(*span).tolist()
        assert ranged.document_lengths(*span) == [part.length for part in mapped.document_spans(*span)]
    assert shards.RangedShard(remote, KEY).hashes().tolist() == table["hash"].to_pylist()
    assert not remote.has_copy(KEY)

    cloud.put(KEY, bytes(len(cloud.get(KEY))))
    with pytest.raises(shards.DamagedShard, match=f"{KEY} cannot be read"):
        shards.RangedShard(remote, KEY).read(0, 0, 1)


def data_of(run):
    recipe = run.recipe()
    return RunData(run, recipe, build_objective(recipe, TextTokenizer(run.fetch_tokenizer())), 1)


def shard_bytes(root):
    return sum(path.stat().st_size for path in root.glob("cache/pack/*/*.arrow"))


@pytest.mark.parametrize(("task", "share"), [("lm", 0.02), ("lm", 0.4), ("sft", 0.4), ("translation", 0.02)])
def test_a_corpus_that_the_working_copy_cannot_hold_gives_the_same_batches(cloud, tmp_path, monkeypatch, task, share):
    monkeypatch.setattr(pools, "LIMITS", PoolLimits(shards=2, rows=2**20))
    monkeypatch.setattr("lmkiln.tasks.data.read.work_units.SMALL_FILE_BYTES", 0)
    for number in range(20):
        write_jsonl(tmp_path / f"corpus/{number}.jsonl", ROWS[task](8, number))
    sources = [{"name": "s", "files": str(tmp_path / "corpus"), **COLUMNS[task]}]
    sections = {"task": task, "train": {"steps": 20}, "data": {"validation": 0}}
    if task == "lm":
        sections["model"] = {"mask_documents": True}
    local = new_run(tmp_path / "local", sources, **sections)
    cloud.new_run(sources, **sections)
    sizes = [size for name, size in cloud.objects("cache/pack").items() if name.endswith("train.arrow")]
    monkeypatch.setenv("LMKILN_SCRATCH_GB", str(share * sum(sizes) / 1e9))
    run = cloud.machine().run("tiny")
    ours, theirs = data_of(run), data_of(local)
    if share > 0.1:
        wait_for(lambda: shard_bytes(run.store.root), 20)
    for step in range(1, 21):
        one, other = (data.batches.batch(step, 1, 2) for data in (ours, theirs))
        np.testing.assert_equal(vars(one), vars(other))
    ours.close()
    assert len(sizes) == 20
    assert shard_bytes(run.store.root) <= max(share * sum(sizes), max(sizes) * (task != "lm"))
