"""Everything that a first GPU should try, within nine minutes and with no network: `gpu_check.py FOLDER`.

It leaves FOLDER/report.md. Each check has a process and a deadline of its own, so that one failure hides no other.
Without a GPU it takes the same steps on the CPU, with small models.
"""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import common  # noqa: F401  (it puts the tests' modules on the path)
import speed
from gpu_checks import DEVICE, RUNS, isolated, report, short_run

from lmkiln.storage import files

TOTAL_SECONDS = 520
RUNS_SECONDS = 170  # of those, for the short runs; the races share what is left
RACES = {"cuda": ["gpt-1b", "german-moe"], "cpu": ["8k", "sparse"]}[DEVICE]


def our_speed(name, folder):
    """Also return where the time of three later steps went."""
    figures = speed.ours(*speed.CASES[DEVICE][name], DEVICE, trace=folder / "trace.json")
    kind = "kernel" if DEVICE == "cuda" else "cpu_op"
    microseconds = {}
    for event in files.read_json(folder / "trace.json")["traceEvents"]:
        if event.get("cat") == kind:
            microseconds[event["name"][:100]] = microseconds.get(event["name"][:100], 0) + event["dur"]
    longest = sorted(microseconds, key=microseconds.get, reverse=True)[:25]
    lines = [f"{sum(microseconds.values()) / 3000:9.2f}  all"] * (kind == "kernel")
    return figures | {"profile": lines + [f"{microseconds[name] / 3000:9.2f}  {name}" for name in longest]}


def their_speed(name, folder):
    return speed.theirs("transformers", *speed.CASES[DEVICE][name], DEVICE)


CHECKS = {name: partial(short_run, name) for name in RUNS}
CHECKS |= {f"{name}, lmkiln": partial(our_speed, name) for name in RACES}
CHECKS |= {f"{name}, transformers": partial(their_speed, name) for name in RACES}


def main(folder):
    """The short runs go side by side, and then each race has the device to itself."""
    began = time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    results = {}

    def check(name, deadline):
        return isolated([sys.executable, __file__, "--check", name], deadline)

    def record(name, result):
        results[name] = result
        (folder / "report.md").write_text(report(results, RACES))

    runs_deadline = began + (RUNS_SECONDS if DEVICE == "cuda" else TOTAL_SECONDS)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for name, result in zip(RUNS, pool.map(partial(check, deadline=runs_deadline), RUNS), strict=True):
            record(name, result)
    races = [name for name in CHECKS if name not in RUNS]
    for number, name in enumerate(races):
        left = began + TOTAL_SECONDS - time.monotonic()
        record(name, check(name, time.monotonic() + min(left, 1.5 * left / (len(races) - number))))
    print(report(results, RACES))
    return 0 if all(result["passed"] for result in results.values()) else 1


if __name__ == "__main__":
    if sys.argv[1] == "--check":
        with tempfile.TemporaryDirectory() as scratch:
            print("\nfigures:", json.dumps(CHECKS[sys.argv[2]](Path(scratch))))
    else:
        sys.exit(main(Path(sys.argv[1])))
