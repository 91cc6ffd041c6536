"""One node's agent, which starts its ranks: `python -m lmkiln.modeling.agent RUN_FOLDER ATTEMPT [NODE]`."""

import os
import signal
import subprocess
import sys

from ..errors import InputError
from ..recipes.training import ComputeConfig
from ..storage.run.folder import FOLDER_VARIABLE, Run
from .common import importing_quickly
from .train.heartbeat import STOP_SIGNALS

_RANK_ENVIRONMENT = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "PYTHONSAFEPATH": "1",
    "OMP_NUM_THREADS": "1",  # each rank sets its own number; this only quiets torchrun
    "TOKENIZERS_PARALLELISM": "false",
}
_ONLY_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


def _count_local_ranks(compute: ComputeConfig) -> int:
    """Return how many ranks this node starts. A single one checks its own device, which spares an import of torch."""
    if compute.devices == 1 or (compute.devices == "auto" and compute.device == "cpu"):
        return 1
    with importing_quickly():
        from .distributed.machines import resolve_devices

    return resolve_devices(compute)[1]


def main() -> None:
    run = Run.of_this_process(sys.argv[1])
    attempt = run.attempt(int(sys.argv[2]))
    node = sys.argv[3] if len(sys.argv) > 3 else "0"
    # torchrun forwards a signal and kills the ranks 30 s later, even in a save. So the stop signals are handled here,
    # before the seconds that torch takes to import, and torchrun handles only SIGQUIT.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: attempt.request_stop(f"the agent got {signal.Signals(number).name}"))

    compute = run.recipe().compute
    try:
        local_ranks = _count_local_ranks(compute)
    except InputError as error:
        attempt.update(ended="error", message=str(error), bad_input=True)
        sys.exit(error.exit_status)

    environment = dict(_RANK_ENVIRONMENT)
    needs_torchrun = compute.nodes * local_ranks > 1
    if needs_torchrun:
        with importing_quickly():
            from torch.distributed import run as torchrun

            from .distributed.network import interface_towards
    if compute.nodes > 1:
        run.mirror.sync()
        if not attempt.is_current():  # it ended during the imports, and the next one may wait at the same address
            return
        address = attempt.read().rendezvous
        rendezvous = [f"--node-rank={node}", f"--rdzv-endpoint={address}", "--rdzv-conf=timeout=86400"]
        if interface := interface_towards(str(address).rpartition(":")[0]):
            environment["GLOO_SOCKET_IFNAME"] = interface
    else:  # one node: rendezvous through a file, so that no TCP port is opened
        rendezvous = [
            "--rdzv-backend=c10d",
            "--rdzv-conf=store_type=file",
            f"--rdzv-endpoint={attempt.agent_rendezvous_file}",
            "--local-addr=127.0.0.1",
        ]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment |= {
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
        }
    os.environ.update(environment | dict(os.environ))  # what the user has set wins
    sizes = [f"--nnodes={compute.nodes}", f"--nproc-per-node={local_ranks}", "--max-restarts=0"]
    os.environ[FOLDER_VARIABLE] = str(run.folder)  # torchrun would rewrite a `${...}` in an argument
    os.chdir(run.folder)
    rank_command = ["-m", "lmkiln.modeling.rank", str(attempt.number)]
    if not needs_torchrun:
        sys.exit(subprocess.call([sys.executable, "-u", *rank_command], env=os.environ | _ONLY_RANK))
    torchrun.main([*sizes, *rendezvous, "--signals-to-handle=SIGQUIT", *rank_command])


if __name__ == "__main__":
    main()
