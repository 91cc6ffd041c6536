"""Constants and helpers that all of `modeling` shares. Importing them does not import torch."""

import hashlib
import logging
import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from . import cgroups

IGNORE_INDEX = -100
"""The target at a position that the loss leaves out."""
SOURCE_PAD = -1
"""The padding of the source sentences in a translation batch."""
UNSPACED_SCRIPTS = r"\p{Line_Break=SA}\p{Han}\p{scx=Hiragana}\p{Katakana}\p{Tibetan}\p{Yi}\p{Javanese}\p{Balinese}"
"""The scripts without spaces between words, for a `regex` character class. SA is Thai, Lao, Khmer, Myanmar and Tai."""
MAX_USEFUL_EPOCHS = 4
"""Up to this many epochs, repeated text is nearly as good as new (Muennighoff and others, 2023)."""
BYTES_PER_TOKEN = 4
"""The bytes of text in a token, where no tokenizer is at hand."""
SHARE_CORES = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "10000"}
"""Environment variables to set before torch is imported, so that OpenMP's threads spin only briefly and then sleep.

Threads that keep spinning starve each other beside a busy process, and sleeping at once slows a lone run by about 8%.
"""


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed for these parts. It hashes their `repr`, so pass no enum and no NumPy integer."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def shared_length(one: list[int], other: list[int]) -> int:
    """Return the length of the two lists' common prefix."""
    differing = (index for index, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differing, min(len(one), len(other)))


def even_slice(count: int, index: int, parts: int) -> slice:
    """Cut `range(count)` into `parts` nearly equal slices, and return the one at `index`."""
    return slice(count * index // parts, count * (index + 1) // parts)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def host_memory() -> int:
    """Return the bytes of main memory that this process may use: the machine's, or its container's."""
    return int(min(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), cgroups.limits().memory))


@cache
def cpu_count() -> int:
    """Return the number of cores that this process can keep busy: those it may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, cgroups.limits().cores)))


def share_cores() -> None:
    """Set the defaults of `SHARE_CORES`. torch and Arrow know of no quota, so under one their threads are set too."""
    threads = {"OMP_NUM_THREADS": str(cpu_count())} if cgroups.limits().cores < (os.cpu_count() or 1) else {}
    os.environ.update(SHARE_CORES | threads | dict(os.environ))


def import_bitsandbytes_offline() -> None:
    """Import bitsandbytes, if it is installed, before peft or transformers does.

    On some CPUs its import would download a kernel from the Hub and run it. lmkiln never uses that kernel.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]  # which makes its import fail
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
