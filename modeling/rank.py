"""One supervised process, in the run's folder: `python -m lmkiln.modeling.rank NUMBER [MODULE:FUNCTION]`.

Without a function it is a rank of attempt NUMBER, as its agent starts it. With one, it runs that as job NUMBER.
torch is imported late, since that takes seconds, and the heartbeat and the signal handlers must be in place by then.
"""

import gc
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
from ..storage.formats.shards import DamagedShard
from ..storage.lease import LeaseLost
from ..storage.run.attempts import Attempt, Cause, Ending, RankRecord
from ..storage.run.folder import Run
from .common import share_cores
from .train.heartbeat import Heartbeat

# torch, NCCL, gloo and safetensors pass on no type or errno, so only the text tells their errors apart. The first
# pattern that matches names the cause.
_CAUSE_BY_TEXT: dict[Cause, str] = {
    "out of memory": r"(?i)^\w*MemoryError|out of memory|can't allocate memory|bad_alloc",
    "hardware fault": (
        r"\bECC\b|cudaErrorECC|\bXid\b|fallen off the bus|GPU is lost|NVLink error|unspecified launch failure"
        r"|busy or unavailable|CUDA (driver initialization failed|unknown error|error: unknown error)"
        r"|system not yet initialized|ncclUnhandledCudaError"
    ),
    "storage fault": (
        r"Stale (NFS )?file handle|Input/output error|Remote I/O error|Transport endpoint is not connected"
        r"|transport endpoint shutdown|Read-only file system"
    ),
    "network fault": (
        r"ncclSystemError|ncclInternalError|Dist(Network|Store)Error|NCCL communicator was aborted"
        r"|Connection (timed out|refused)|Network is (unreachable|down)|No route to host|Host is down"
    ),
    "killed": r"gloo/transport|Connection (closed|reset)|ncclRemoteError|remote process exited",
}
_MEMORY_ADVICE = (
    "Lower compute.micro_batch_size, turn on compute.activation_checkpointing, "
    "or shard over more devices with compute.strategy: fsdp"
)
_DIVERGENCE_ADVICE = "Try a lower train.optimizer.lr or a longer warm-up, under a new name"


def _train(run: Run, attempt: Attempt, heartbeat: Heartbeat) -> Ending:
    import torch

    from .distributed.context import DistContext
    from .distributed.machines import resolve_devices
    from .train.timing_run import build_trainer
    from .train.trainer import Diverged

    gc.freeze()
    gc.set_threshold(700)  # as usual again, so that no tensor in a cycle keeps its memory for long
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
        return Ending("diverged", str(error), _DIVERGENCE_ADVICE)
    reasons = dist.all_gather_object(heartbeat.stop_reason)  # only one rank may have been asked to stop
    return Ending("preempted", next(filter(None, reasons)))


def _run_job(run: Run, function: str, heartbeat: Heartbeat) -> Ending:
    """Call a job's function. Its log becomes notes for the supervisor, and any forward pass counts as progress."""
    import torch

    class NoteHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            heartbeat.add_note(record.getMessage())
            heartbeat.mark_progress()

    log = logging.getLogger("lmkiln")
    log.addHandler(NoteHandler())
    log.setLevel(logging.INFO)
    torch.nn.modules.module.register_module_forward_hook(lambda *_: heartbeat.mark_progress())
    resolve_name(function)(run)
    return Ending("finished")


def diagnose(error: Exception, run: Run) -> Ending:
    """Classify an exception from training or from a job. The cause decides whether the supervisor tries again."""
    text = str(error).strip()
    if run.store.is_fault(error):
        return Ending("storage fault", text, damaged_output=error.folder if isinstance(error, DamagedShard) else None)
    if isinstance(error, LeaseLost):
        return Ending("cancelled", text)
    if isinstance(error, KilnError):
        return Ending("error", text, bad_input=isinstance(error, InputError))
    if files.is_disk_full(error):
        return Ending("error", str(files.disk_full(run.folder)))

    text = f"{type(error).__name__}: {text}"
    first_line = text.splitlines()[0]
    for cause, pattern in _CAUSE_BY_TEXT.items():
        if match := re.search(pattern, text):
            if cause == "out of memory":
                return Ending(cause, first_line, _MEMORY_ADVICE)
            if cause == "killed":
                return Ending(cause, "the ranks lost contact")
            return Ending(cause, first_line if match[0] in first_line else f"{first_line} ({match[0]})")
    return Ending("error", first_line)


def main() -> None:
    gc.set_threshold(50_000)  # at the usual 700, collections take a fifth of the time of the imports
    share_cores()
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
        run.store.exchange_records(run.key)  # the supervisor may be on another node, or gone
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(exit_status)  # an orderly exit would wait for threads and peers that may be stuck in a collective


if __name__ == "__main__":
    main()
