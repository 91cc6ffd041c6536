"""How a rank's errors are told apart, and what it counts of its work."""

import errno
import os
from ipaddress import IPv4Address
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lmkiln.modeling import agent
from lmkiln.modeling.distributed import checkpoint
from lmkiln.modeling.distributed.context import DistContext
from lmkiln.modeling.rank import diagnose
from lmkiln.storage.run.attempts import RETRIED, Ending, RankRecord
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.progress import Eta
from support import failing, journal, new_run
from support.families import FAMILIES, write_base
from support.training import train, trainer


def os_error(number):
    return OSError(number, os.strerror(number), "/nfs/a")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (
            RuntimeError("CUDA error: uncorrectable ECC error encountered\nCUDA kernel errors might be…"),
            "hardware fault",
        ),
        (RuntimeError("CUDA error: unspecified launch failure"), "hardware fault"),
        (RuntimeError("NCCL error in: x.cpp:3, unhandled system error\nncclSystemError: System call"), "network fault"),
        (torch.distributed.DistNetworkError("failed to recv, got 0 bytes"), "network fault"),
        (os_error(errno.ESTALE), "storage fault"),
        (os_error(errno.EIO), "storage fault"),
        (Exception("Error while serializing: I/O error: Stale file handle (os error 116)"), "storage fault"),
        (MemoryError(), "out of memory"),
        (os_error(errno.ENOSPC), "error"),
        (os_error(errno.EACCES), "error"),
        (RuntimeError("CUDA error: device-side assert triggered"), "error"),
        (RuntimeError("ncclUnhandledCudaError: Cuda failure 2 'out of memory'"), "out of memory"),
    ],
)
def test_the_machines_faults_are_retried_under_their_own_name(tmp_path, error, cause):
    ending = diagnose(error, Workspace(tmp_path).run("tiny"))
    assert (ending.cause, ending.cause in RETRIED) == (cause, "fault" in cause)
    assert ("the disk is full" in ending.message) == (getattr(error, "errno", 0) == errno.ENOSPC)


def test_a_missing_file_is_a_storage_fault_only_in_a_working_copy(shared):
    run = shared.new_run()
    inside, outside = (FileNotFoundError(errno.ENOENT, "gone", str(path)) for path in (run.folder, "/usr/bin/g++"))
    assert diagnose(inside, run).cause == ("error" if run.store.is_shared(run.folder) else "storage fault")
    assert diagnose(outside, run).cause == "error"


def test_a_stale_handle_in_a_save_is_no_full_disk(tmp_path):
    run = new_run(tmp_path)
    with failing(checkpoint, "save_file", times=1), pytest.raises(OSError, match="Stale") as caught:
        train(run)
    assert diagnose(caught.value, run).cause == "storage fault"


def test_a_rank_whose_save_fails_leaves_the_other_ranks_their_folder(tmp_path):
    run = new_run(tmp_path)
    writer = checkpoint.CheckpointWriter(run, run.new_attempt(), DistContext(rank=1, world_size=2))
    with failing(checkpoint, "save_file", times=1), pytest.raises(OSError, match="Stale"):
        writer.save({}, SimpleNamespace(step=5, attempt=1), background=False, on_commit=print)
    assert run.checkpoints.staging_dir(5, 1).is_dir()


def test_the_fault_that_broke_the_connections_is_the_one_that_is_named(tmp_path):
    attempt = new_run(tmp_path).new_attempt()
    for rank, cause in enumerate(("network fault", "hardware fault")):
        attempt.write_heartbeat(RankRecord(rank=rank, host="", pid=0, ending=Ending(cause, "x"), ended_at=rank))
    assert attempt.ending() == Ending("hardware fault", "rank 1: x")


@pytest.mark.parametrize("family", ["dense", "sft", "translation", "pretrained", "lora"])
def test_the_flops_of_a_row_are_those_that_torch_counts(tmp_path, family):
    write_base(tmp_path / "base", num_hidden_layers=6)
    sections = {"dense": {}, "sft": {"task": "sft"}}.get(family) if family in ("dense", "sft") else FAMILIES[family]
    own = trainer(new_run(tmp_path, **sections))
    batch = own.data.batches.batch(1)
    row = int(batch.lengths.argmax())
    lengths, source_lengths = batch.lengths[row : row + 1], batch.source_lengths[row : row + 1]
    inputs = {"tokens": torch.tensor(batch.tokens[row : row + 1, : lengths[0]])}
    if family == "translation":
        inputs["source"] = torch.tensor(batch.by_row["source"][row : row + 1, : source_lengths[0]])
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        own.model.model(**inputs).sum().backward()
    assert own.model.model.flop_costs().of(lengths, source_lengths) == pytest.approx(
        counter.get_total_flops(), rel=0.05
    )


def test_speed_counts_the_prompts_too_and_train_tokens_only_the_targets(tmp_path):
    run = new_run(tmp_path, task="sft", train={"steps": 3})
    own = train(run)
    rows = [piece for step in (1, 2, 3) for (piece,) in own.data.batches.trace(step)]
    assert journal(run, "train/tokens")[3] == sum(sum(piece.loss_mask) for piece in rows)
    computed = journal(run, "speed/mean_tokens_per_second")[3] * own.meter._total_seconds
    assert computed == pytest.approx(sum(len(piece.tokens) - 1 for piece in rows))


def test_the_eta_follows_the_recent_pace():
    eta = Eta(1000)
    for second, done in [*((n, n) for n in range(500)), *((500 + 10 * n, 500 + n) for n in range(11))]:
        eta.update(done, at=second)
    assert str(eta) == "ETA 1h 21m"  # 490 steps of ten seconds
    assert eta.seconds_left(now=700) == 4800


def test_nodes_meet_on_the_interface_that_leads_to_the_first():
    routes = "Iface Destination Gateway Flags RefCnt Use Metric Mask\n"
    routes += "eth0 00000000 0101A8C0 0003 0 0 100 00000000\nib0 0000000A 00000000 0001 0 0 0 0000FFFF\n"
    addresses = (IPv4Address("10.0.3.4"), IPv4Address("10.1.3.4"), None)
    assert [agent.route_to(address, routes) for address in addresses] == ["ib0", "eth0", "eth0"]
    assert agent.interface_towards("127.0.0.1") == "lo"
