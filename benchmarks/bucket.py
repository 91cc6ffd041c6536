"""Training from a bucket 50 ms away, against a local folder: `bucket.py [ranges|pools|start|steady]...`."""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from common import LMKILN, documents, new_run, write_jsonl

from lmkiln.flows.server import processes
from lmkiln.modeling.data import pools
from lmkiln.storage.formats.dataset import PoolLimits
from lmkiln.storage.run.folder import Run
from lmkiln.storage.store import Store
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.read import work_units
from support import s3

DELAY = 0.05
CONTEXT = 256
BATCH = 8
STEPS = 900
NUMBERS = itertools.count()


def make_run(folder, files, file_bytes, steps, pool_shards=128):
    """A run on so many files of the novels' paragraphs, each of which becomes a shard."""
    paragraphs = [part for text in documents("en-novels.jsonl.gz") for part in text.split("\n\n")]
    dice = random.Random(0)
    mean = sum(map(len, paragraphs)) / len(paragraphs)
    for number in range(files):
        texts = ("\n\n".join(dice.sample(paragraphs, round(4000 / mean) + 1)) for _ in range(file_bytes // 4000))
        write_jsonl(folder / f"corpus/{number}.jsonl", texts)
    tree = {
        "name": "far",
        "data": {"sources": [{"name": "novels", "files": "corpus"}], "dedup": "none", "validation": 0},
        "tokenizer": {"vocab_size": 2048, "sample_bytes": 5_000_000},
        "model": {"width": 64, "layers": 2, "heads": 2, "context": CONTEXT},
        "train": {"steps": steps, "batch_size": BATCH},
        "eval": {"prompts": []},
        "checkpoint": {"every": 300},
        "compute": {"device": "cpu", "threads": 1},
    }
    limits = PoolLimits(shards=pool_shards, rows=2**20)
    with mock.patch.object(work_units, "SMALL_FILE_BYTES", 0), mock.patch.object(pools, "LIMITS", limits):
        run = new_run(folder, tree)
    subprocess.run(["rm", "-r", folder / "corpus", folder / "workspace/cache/clean"], check=True)
    return run


def corpus_bytes(run):
    return sum(run.store.path(shard.path).stat().st_size for shard in run.dataset().shards())


def train(run, server, *, in_bucket, limit=None, until=None):
    """`lmkiln run` on a fresh copy of the workspace, and from a fresh machine. Return its figures."""
    name = f"copy-{next(NUMBERS)}"
    folder = run.store.root.parent / name
    with s3.Proxy(server, DELAY) as proxy:
        if in_bucket:
            s3.copy_folder(run.store.root, server, name)
            env = s3.environment(proxy.url) | {"LMKILN_SCRATCH": str(folder), "LMKILN_SCRATCH_GB": str(limit / 1e9)}
            env["LMKILN_WORKSPACE"] = f"s3://{s3.BUCKET}/{name}"
        else:
            subprocess.run(["cp", "-a", run.store.root, folder], check=True)
            env = {"LMKILN_WORKSPACE": str(folder)}
        began = time.time()
        most_on_disk = 0
        command = [LMKILN, "run", "far"]
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log) as process,
        ):
            while process.poll() is None:
                time.sleep(2)
                if until is None and in_bucket:
                    most_on_disk = max(most_on_disk, sum(map(size_or_zero, folder.glob("*/cache/pack/*/*.arrow"))))
                elif until and any(map(size_or_zero, folder.glob("**/runs/far/metrics.jsonl"))):
                    time.sleep(until)
                    process.terminate()
                    process.wait()
            log.seek(0)
            assert process.returncode == (75 if until else 0), log.read().decode()
    (own,) = (path.parent for path in folder.glob("**/runs/far/metrics.jsonl"))
    entries = [entry for entry, _ in Run(Store(own.parent.parent), "runs/far").metrics.read() if "train/loss" in entry]
    first, last = entries[0], entries[-1]
    return {
        "command seconds": time.time() - began,
        "seconds to the first step": first["time"] - began,
        "tokens a second": (last["step"] - 1) * BATCH * CONTEXT / max(1e-9, last["time"] - first["time"]),
        "fetched over read": proxy.bytes_down / (last["step"] * BATCH * (CONTEXT + 1) * 2),
        "data wait share": statistics.mean(entry["speed/data_wait_share"] for entry in entries[1:] or entries),
        "most shard bytes on disk": most_on_disk,
        "loss": last["train/loss"],
        "proxy": proxy,
        "first step at": first["time"],
    }


def size_or_zero(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def race(run, server):
    """Two runs on each store, in turns. The scratch limit is a tenth of the shards' size."""
    limit = corpus_bytes(run) / 10
    results = [train(run, server, in_bucket=in_bucket, limit=limit) for in_bucket in (False, True, True, False)]
    local, remote = results[::3], results[1:3]
    of_the_bucket = ("fetched over read", "data wait share", "most shard bytes on disk")
    speeds = [[round(own["tokens a second"]) for own in side] for side in (local, remote)]
    return {
        "corpus bytes": corpus_bytes(run),
        "limit": limit,
        "tokens a second: local, bucket": speeds,
        "speed": statistics.mean(speeds[1]) / statistics.mean(speeds[0]),
        "command seconds: local, bucket": [[round(own["command seconds"]) for own in side] for side in (local, remote)],
        **{key: [own[key] for own in remote] for key in of_the_bucket},
        "requests": remote[0]["proxy"].requests(),
        "same loss": len({own["loss"] for own in results}) == 1,
    }


def ranges(folder, server):
    """No pool fits the working copy, so every window is a request."""
    return race(make_run(folder, 40, 1_000_000, STEPS), server)


def whole_pools(folder, server):
    """A large corpus in miniature, read about once: its 36 pools, here of one shard each, come down whole."""
    return race(make_run(folder, 36, 160_000, STEPS, pool_shards=1), server)


def start(folder, server):
    figures = {}
    for files in (20, 200, 2000):
        run = make_run(folder / str(files), files, 50_000, 10**6)
        limit = corpus_bytes(run) / 10
        results = [train(run, server, in_bucket=in_bucket, limit=limit, until=0.1) for in_bucket in (False, True)]
        figures[f"{files} shards: local, bucket"] = [round(own["seconds to the first step"], 1) for own in results]
    return figures


def steady(folder, server):
    """Requests an hour, from two minutes of a run whose shards are there, and that saves every 300 steps."""
    result = train(make_run(folder, 4, 1_000_000, 10**6), server, in_bucket=True, limit=1e9, until=130)
    since = result["first step at"] + 10
    counts = result["proxy"].requests(since, since + 120)
    saves = sum(
        since <= at < since + 120 and "PUT" in line and "manifest" in line for at, line, _ in result["proxy"].log
    )
    return {"saves an hour": 30 * saves, "requests an hour": {method: 30 * count for method, count in counts.items()}}


PARTS = {"ranges": ranges, "pools": whole_pools, "start": start, "steady": steady}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "s3").mkdir()
        port = processes.claim_port(processes.LOOPBACK, None)
        with (
            s3.seaweedfs(Path(scratch, "s3")) as address,
            processes.prefect_server(Workspace(scratch), processes.LOOPBACK, port, ui=False) as prefect,
        ):
            os.environ["PREFECT_API_URL"] = f"{prefect.url}/api"
            for part in sys.argv[1:] or PARTS:
                print(json.dumps({part: PARTS[part](Path(scratch, part), address)}), flush=True)
