"""One supervised process, in the run's folder: `python -m lmkiln.modeling.rank NUMBER [MODULE:FUNCTION]`.

Without a function it is a rank of attempt NUMBER, as torchrun starts it. With one, it runs that as job NUMBER.
"""

import logging
import os
import re
import socket
import sys
import traceback
from contextlib import suppress
from pkgutil import resolve_name

from ..errors import InputError, KilnError
from ..storage import files
from ..storage.bucket.client import Unreachable
from ..storage.bucket.lease import LeaseLost
from ..storage.formats.shards import DamagedShard
from ..storage.run.attempts import Attempt, Ending, Fault, RankRecord
from ..storage.run.folder import Run
from .common import SHARE_CORES, importing_quickly
from .train.heartbeat import Heartbeat

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc", re.I)
_PEER_LOST = re.compile(r"gloo/transport|Connection (closed|reset)|ncclRemoteError|remote process exited")
# Errors of the machine and not of the run, by their text: libraries in C++ and Rust pass on no type or errno.
_FAULTS: dict[Fault, re.Pattern[str]] = {
    "hardware fault": re.compile(
        r"\bECC\b|cudaErrorECC|\bXid\b|fallen off the bus|GPU is lost|NVLink error|unspecified launch failure"
        r"|busy or unavailable|CUDA (driver initialization failed|unknown error|error: unknown error)"
        r"|system not yet initialized|ncclUnhandledCudaError"
    ),
    "storage fault": re.compile(
        r"Stale (NFS )?file handle|Input/output error|Remote I/O error|Transport endpoint is not connected"
        r"|transport endpoint shutdown|Read-only file system"
    ),
    "network fault": re.compile(
        r"ncclSystemError|ncclInternalError|Dist(Network|Store)Error|NCCL communicator was aborted"
        r"|Connection (timed out|refused)|Network is (unreachable|down)|No route to host|Host is down"
    ),
}


def _train(run: Run, attempt: Attempt, heartbeat: Heartbeat) -> Ending:
    # Imported here: torch takes seconds to load, and the signal handlers must be in place before then.
    with importing_quickly():
        import torch

        from .distributed.context import DistContext
        from .distributed.machines import resolve_devices
        from .train.rehearsal import build_trainer
        from .train.trainer import Diverged

    recipe = run.recipe()
    if recipe.compute.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    device_type, _ = resolve_devices(recipe.compute)
    dist = DistContext.from_torchrun(device_type, attempt.rank_rendezvous_file if recipe.compute.nodes == 1 else None)
    try:
        if build_trainer(run, attempt, recipe, dist, heartbeat).train():
            return Ending("finished")
    except Diverged as error:
        return Ending("diverged", str(error))
    return Ending("preempted", next(filter(None, dist.all_gather_object(heartbeat.stop_reason))))


def _run_job(run: Run, function: str, heartbeat: Heartbeat) -> Ending:
    """Call a job's function. Its log becomes notes for the supervisor, and any forward pass counts as progress."""
    with importing_quickly():
        import torch

        job = resolve_name(function)

    class NoteHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            heartbeat.add_note(record.getMessage())
            heartbeat.mark_progress()

    log = logging.getLogger("lmkiln")
    log.addHandler(NoteHandler())
    log.setLevel(logging.INFO)
    torch.nn.modules.module.register_module_forward_hook(lambda *_: heartbeat.mark_progress())
    job(run)
    return Ending("finished")


def diagnose(error: Exception, run: Run) -> Ending:
    """Classify an exception from training or from a job. The cause decides whether the supervisor tries again."""
    text = str(error).strip()
    first_line = f"{type(error).__name__}: {text.splitlines()[0] if text else ''}"
    lost_its_copy = run.store.is_remote and isinstance(error, FileNotFoundError) and str(run.store.root) in text
    if lost_its_copy or isinstance(error, DamagedShard | Unreachable):
        return Ending("storage fault", text)
    if isinstance(error, LeaseLost):
        return Ending("cancelled", text)
    if isinstance(error, KilnError):
        return Ending("error", text, bad_input=isinstance(error, InputError))
    if files.is_disk_full(error):
        return Ending("error", str(files.disk_full(run.folder)))
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        advice = (
            "Lower compute.micro_batch_size, turn on compute.activation_checkpointing, "
            "or shard over more devices with compute.strategy: fsdp"
        )
        return Ending("out of memory", f"{first_line}. {advice}")
    for fault, pattern in _FAULTS.items():
        if match := pattern.search(f"{type(error).__name__} {text}"):
            return Ending(fault, first_line if match[0] in first_line else f"{first_line} ({match[0]})")
    if _PEER_LOST.search(text):
        return Ending("killed", "the ranks lost contact")
    return Ending("error", first_line)


def main() -> None:
    os.environ.update(SHARE_CORES | dict(os.environ))
    run = Run.of_this_process()
    number = int(sys.argv[1])
    function = sys.argv[2] if len(sys.argv) > 2 else None
    attempt = run.job(number) if function else run.attempt(number)
    record = RankRecord(rank=0 if function else int(os.environ["RANK"]), host=socket.gethostname(), pid=os.getpid())
    heartbeat = Heartbeat(attempt, record)
    heartbeat.start()
    exit_status = 0
    try:
        heartbeat.end(_run_job(run, function, heartbeat) if function else _train(run, attempt, heartbeat))
    except Exception as error:
        with suppress(OSError):  # the log's disk may be the trouble
            traceback.print_exc()
        heartbeat.end(diagnose(error, run))
        exit_status = 1
    if os.environ.get("LOCAL_RANK", "0") == "0" or exit_status:
        run.mirror.sync()  # the supervisor may be on another node, or gone
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(exit_status)  # an orderly exit would wait for threads and peers that may be stuck in a collective


if __name__ == "__main__":
    main()
