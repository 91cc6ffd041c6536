"""What batches cost in a large corpus, and what their order costs in loss: `batches.py [shards] [examples] [order]`.

Each is measured for the order of a new run, and for a shuffle of the whole source at once.
"""

import gc
import multiprocessing
import re
import shutil
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from common import new_run, write_jsonl
from data import corpora

from lmkiln import Recipe
from lmkiln.modeling.data import pools
from lmkiln.modeling.data.chat import ChatDataset
from lmkiln.modeling.data.packed import PackedDataset
from lmkiln.modeling.data.translation import TranslationDataset, count_batches
from lmkiln.storage.formats.dataset import MixturePhase, MixtureSource, PoolLimits, Shard
from lmkiln.storage.workspace import Workspace

ORDERS = {"pools": pools.LIMITS, "whole source": PoolLimits(shards=2**40, rows=2**40)}
BATCH_SIZE = 64
BATCH_TOKENS = 4096


def write_shard(path, lengths):
    """Random tokens, with the columns of all three tasks."""
    offsets = np.append(0, lengths.cumsum())
    tokens = pa.LargeListArray.from_arrays(offsets, np.random.default_rng(0).integers(9, 999, offsets[-1], np.uint16))
    spans = pa.ListArray.from_arrays(np.arange(0, 2 * len(lengths) + 1, 2), np.tile([1, 3], len(lengths)))
    table = pa.table({"tokens": tokens, "source": tokens, "spans": spans})
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=2**15)


def copied_shards(folder, count, lengths):
    folder.mkdir()
    write_shard(folder / "0.arrow", lengths)
    for number in range(1, count):
        shutil.copyfile(folder / "0.arrow", folder / f"{number}.arrow")
    size = {"documents": len(lengths), "tokens": int(lengths.sum()), "bytes": 0}
    return [Shard(path=f"{number}.arrow", **size) for number in range(count)]


def mixture(shards, limits, batch_size=BATCH_SIZE, **more):
    source = MixtureSource(name="s", weight=1, shards=shards, pool_limits=limits, **more)
    return [MixturePhase(first_step=1, batch_size=batch_size, sources=[source])]


def shards(folder):
    """The mean cost of a batch of 64 rows of 1,024 tokens. The shards are tiny, so a pool lasts only 50 steps."""
    all_shards = copied_shards(folder / "shards", 20_000, np.full(25, 1000))
    recipe = Recipe(name="b", data={"sources": [{"name": "s", "files": "none"}]}, model={"context": 1024})
    for name, limits in ORDERS.items():
        milliseconds = []
        for count in (200, 20_000):
            dataset = PackedDataset(mixture(all_shards[:count], limits), Workspace(folder / "shards").store, recipe)
            began = time.perf_counter()
            for step in range(1, 1001):
                dataset.batch(step)
            milliseconds.append(time.perf_counter() - began)
        few, many = milliseconds
        print(f"{name}: {few:.1f} ms from 200 shards, {many:.1f} ms from 20,000: {many / few:.2f} times", flush=True)


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def as_a_rank(task, phases, folder):
    """The seconds to the first batch. Then, over batches far apart, the peak of what is allocated, and the peak of
    resident memory, which also counts the shards' pages in the system's file cache."""
    store = Workspace(folder).store

    def read(steps):
        dataset = (
            ChatDataset(phases, store, 0) if task == "sft" else TranslationDataset(phases, store, 0, BATCH_TOKENS, 1)
        )
        for step in steps:
            dataset.batch(step)

    before = memory("VmRSS")
    began = time.perf_counter()
    read([1])
    seconds = time.perf_counter() - began
    gc.collect()
    tracemalloc.start()  # which sees NumPy's arrays
    read(range(1, 100_000, 5000))
    allocated = tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory()
    return seconds, allocated, memory("VmHWM") - before


def examples(folder):
    """50M examples of 4 to 12 tokens, in 100 shards."""
    folder = folder / "examples"
    all_shards = copied_shards(folder, 100, np.random.default_rng(0).integers(4, 13, 500_000))
    for name, limits in ORDERS.items():
        began = time.perf_counter()
        counts = count_batches(all_shards, limits, Workspace(folder).store, BATCH_TOKENS)
        print(f"{name}: counting the batches of pairs, once for a run: {time.perf_counter() - began:.1f} s")
        tasks = {"sft": mixture(all_shards, limits), "translation": mixture(all_shards, limits, 1, pool_batches=counts)}
        for task, phases in tasks.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, allocated, resident = process.submit(as_a_rank, task, phases, folder).result()
            print(
                f"{name}, {task}: first batch after {seconds:.2f} s; {allocated / 1e6:.0f} MB allocated, "
                f"{resident / 1e6:.0f} MB with mapped pages",
                flush=True,
            )


def order(folder):
    """One epoch over 600 shards, sorted by corpus and by place in it. Reading shard by shard is the control."""
    from synthetic import launch

    for name, texts in corpora().items():
        lines = [text[start : start + 500] for text in texts[:: len(texts) // 150] for start in range(0, 4000, 500)]
        for number in range(100):
            write_jsonl(folder / f"sorted/{name}-{number:02}.jsonl", lines[12 * number : 12 * number + 12])
    tree = {
        "data": {"sources": [{"name": "sorted", "files": "sorted"}], "validation": 0.05},
        "tokenizer": {"vocab_size": 2048},
        "model": {"width": 64, "layers": 2, "heads": 2, "context": 128},
        "train": {"epochs": 1, "batch_size": 16},
        "eval": {"every": 10**6, "max_tokens": 10**6, "prompts": []},
    }
    for name, limits in (ORDERS | {"shard by shard": PoolLimits(shards=1, rows=1)}).items():
        ends = []
        for seed in range(3):
            with patch.object(pools, "LIMITS", limits), patch("lmkiln.tasks.data.read.work_units.SMALL_FILE_BYTES", 0):
                run = new_run(folder, tree | {"name": f"{name} {seed}", "seed": seed})
            ends.append(launch(run)[-1])
        losses = [end["val/loss"] for end in ends]
        print(
            f"{name}, {len(run.mixture()[0].sources[0].shards)} shards, {ends[0]['step']} steps: validation loss "
            f"{fmean(losses):.4f} ({', '.join(f'{loss:.4f}' for loss in losses)})",
            flush=True,
        )


if __name__ == "__main__":
    parts = {"shards": shards, "examples": examples, "order": order}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
