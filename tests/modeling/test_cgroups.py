"""A container's limits, from files that are laid out as the kernel's."""

import math
import os

import pytest

from lmkiln.modeling import cgroups, common

GB = 10**9
V2 = "30 20 0:26 {top} {folder}/unified rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 20 0:27 {top} {folder}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 20 0:28 {top} {folder}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 20 0:29 {top} {folder}/memory rw - cgroup cgroup rw,memory\n"
)
V1_GROUPS = "5:cpuset:/docker/a\n4:cpu,cpuacct:/docker/a\n3:memory:/docker/a\n0::/\n"


def v1_files(group, quota, memory):
    cpu = {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100_000}
    return cpu | {f"memory/{group}/memory.limit_in_bytes": memory}


SYSTEMS = {  # the mounts, the group at their top, this process's groups, the files, and the limits
    "a v2 container": (V2, "/", "0::/\n", {"unified/cpu.max": "250000 100000", "unified/memory.max": GB}, (2.5, GB)),
    "v2 without limits": (
        *(V2, "/", "0::/\n"),
        {"unified/cpu.max": "max 100000", "unified/memory.max": "max"},
        (math.inf, math.inf),
    ),
    "a step of a v2 job": (
        *(V2, "/", "0::/job/step\n"),
        {"unified/job/memory.max": GB, "unified/job/step/memory.max": "max", "unified/other/memory.max": 1},
        (math.inf, GB),
    ),
    "a v1 container": (V1 + V2, "/docker/a", V1_GROUPS, v1_files(".", 50_000, GB), (0.5, GB)),
    "v1 on the host": (
        *(V1, "/", V1_GROUPS),
        v1_files("docker/a", -1, 2**63 - 4096) | v1_files("docker", 400_000, 2 * GB),
        (4, 2 * GB),
    ),
    "no cgroups": ("", "/", "", {}, (math.inf, math.inf)),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_tightest_limit_above_the_process_holds(tmp_path, system):
    mounts, top, groups, files, expected = SYSTEMS[system]
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    if mounts:
        (tmp_path / "mountinfo").write_text(mounts.format(top=top, folder=tmp_path))
        (tmp_path / "cgroup").write_text(groups)
    assert cgroups.limits(tmp_path) == expected


@pytest.mark.parametrize(("quota", "cores"), [(0.5, 1), (2.5, 2), (math.inf, 64)])
def test_cores_memory_and_threads_follow_the_limits(monkeypatch, quota, cores):
    monkeypatch.setattr(cgroups, "limits", lambda: cgroups.Limits(quota, 10**6))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(common, "cpu_count", common.cpu_count.__wrapped__)  # without its cache
    common.share_cores()
    assert (common.cpu_count(), common.host_memory()) == (cores, 10**6)
    assert os.environ.get("OMP_NUM_THREADS") == (None if quota == math.inf else str(cores))
