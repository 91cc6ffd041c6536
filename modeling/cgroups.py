"""The limits that Linux's control groups, version 1 or 2, set for this process: a container's, or a Slurm job's."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Limits(NamedTuple):
    """The cores' worth of CPU time, and the bytes of memory. Each is infinite if nothing limits it."""

    cores: float
    memory: float


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:  # another system, or a controller that is turned off
        return ""


def _folders(controller: str, proc: Path) -> Iterator[Path]:
    """Yield the folders of this process's group and of the groups above it, whose limits hold too."""
    groups: dict[str, PurePosixPath] = {}  # by controller; version 2 has one group for all, under the name ""
    for line in _text(proc / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(group))
    for line in _text(proc / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split()
        if kind == "cgroup2":
            own = groups.get("")
        elif kind == "cgroup" and controller in options.split(","):
            own = groups.get(controller)
        else:
            continue
        top, mount_point = mount.split()[3:5]  # a container sees only the groups from its own downwards
        if own and own.is_relative_to(top):
            below_top = own.relative_to(top)
            yield from (Path(mount_point, part) for part in (below_top, *below_top.parents))


def limits(proc: Path = Path("/proc/self")) -> Limits:
    """Return the tightest limits of the process whose folder under `/proc` this is."""
    cores = memory = math.inf
    for folder in _folders("cpu", proc):
        words = (word for name in ("max", "cfs_quota_us", "cfs_period_us") for word in _words(folder / f"cpu.{name}"))
        with suppress(ValueError):  # no such files, or `max`
            quota, period = map(int, words)
            if quota > 0:
                cores = min(cores, quota / period)
    for folder in _folders("memory", proc):
        for word in _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes"):
            if word != "max":
                memory = min(memory, int(word))
    return Limits(cores, memory)


def _words(path: Path) -> list[str]:
    return _text(path).split()
