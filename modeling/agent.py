"""One node's agent, which starts its ranks: `python -m lmkiln.modeling.agent RUN_FOLDER ATTEMPT [NODE]`.

torch takes seconds to import, and the agent of a single rank does without it.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from ..errors import InputError
from ..recipes.training import ComputeConfig
from ..storage.run.attempts import Attempt, Ending
from ..storage.run.folder import FOLDER_VARIABLE, Run
from . import lifeline

_RANK_DEFAULTS = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "PYTHONSAFEPATH": "1",
    "OMP_NUM_THREADS": "1",  # each rank sets its own number; this only quiets torchrun
    "TOKENIZERS_PARALLELISM": "false",
}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ONE_NODE_DEFAULTS = {
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
_ONLY_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


def route_to(address: IPv4Address | None, table: str) -> str | None:
    """Return the interface of the best route to an address, in the text of `/proc/net/route`; for None, the default."""

    def parse(hexadecimal: str) -> IPv4Address:
        return IPv4Address(int(hexadecimal, 16).to_bytes(4, sys.byteorder))

    routes = []
    for line in table.splitlines()[1:]:
        interface, destination, _, _, _, _, metric, mask, *_ = line.split()
        network = IPv4Network(f"{parse(destination)}/{parse(mask)}")
        if network.prefixlen == 0 or (address and address in network):
            routes.append((-network.prefixlen, int(metric), interface))
    return min(routes)[2] if routes else None


def interface_towards(host: str) -> str | None:
    """Return the network interface that leads to the rendezvous host, or None to leave the choice to gloo.

    Left alone, gloo announces whatever the machine's own name resolves to, which on Debian and Ubuntu is 127.0.1.1.
    """
    try:
        address = IPv4Address(socket.gethostbyname(host))
        table = Path("/proc/net/route").read_text()
    except OSError:
        return None
    if not address.is_loopback:
        return route_to(address, table)
    # Either all nodes are this machine, or this is the first node, and only here does its name mean loopback.
    return "lo" if host in ("localhost", str(address)) else route_to(None, table)


def _count_local_ranks(compute: ComputeConfig) -> int:
    """Return how many ranks this node starts. A single rank checks its device itself."""
    if compute.devices == 1 or (compute.devices == "auto" and compute.device == "cpu"):
        return 1
    from .distributed.machines import resolve_devices

    return resolve_devices(compute)[1]


def _rendezvous_options(attempt: Attempt, node: str) -> list[str]:
    """Return torchrun's options for meeting the other nodes. A single node uses a file, and so opens no TCP port."""
    if address := attempt.read().rendezvous:
        if interface := interface_towards(address.rpartition(":")[0]):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        return [f"--node-rank={node}", f"--rdzv-endpoint={address}", "--rdzv-conf=timeout=86400"]
    endpoint = f"--rdzv-endpoint={attempt.agent_rendezvous_file}"
    return ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", endpoint, "--local-addr=127.0.0.1"]


def _stop_without_supervisor(attempt: Attempt) -> None:
    try:
        attempt.request_stop("its supervisor was gone")
    except OSError:  # the disk may be full. Ranks that lose their agent stop too, and need no file to tell them
        os._exit(1)


def main() -> None:
    gc.set_threshold(50_000)  # at the usual 700, collections take a fifth of the time of the imports
    run = Run.of_this_process(sys.argv[1])
    attempt = run.attempt(int(sys.argv[2]))
    node = sys.argv[3] if len(sys.argv) > 3 else "0"
    # torchrun forwards a signal and kills the ranks 30 s later, even in a save. So the stop signals are handled here,
    # and torchrun handles only SIGQUIT.
    for number in lifeline.STOP_SIGNALS:
        signal.signal(number, lambda number, _: attempt.request_stop(f"the agent got {signal.Signals(number).name}"))
    lifeline.on_parent_death(lambda: _stop_without_supervisor(attempt))

    compute = run.recipe().compute
    try:
        local_ranks = _count_local_ranks(compute)
    except InputError as error:
        attempt.update(ending=Ending("error", str(error), bad_input=True))
        sys.exit(error.exit_status)

    defaults = _RANK_DEFAULTS | _ONE_NODE_DEFAULTS if compute.nodes == 1 else _RANK_DEFAULTS
    os.environ.update(defaults | dict(os.environ) | lifeline.environment())
    os.environ[FOLDER_VARIABLE] = str(run.folder)  # torchrun would rewrite a `${...}` in an argument
    os.chdir(run.folder)
    rank_command = ["-m", "lmkiln.modeling.rank", str(attempt.number)]
    if compute.nodes * local_ranks == 1:
        sys.exit(subprocess.call([sys.executable, "-u", *rank_command], env=os.environ | _ONLY_RANK))

    from torch.distributed import run as torchrun

    if compute.nodes > 1:
        run.store.exchange_records(run.key)
        if not attempt.is_current():  # it ended during the imports, and the next one may wait at the same address
            return
    sizes = [f"--nnodes={compute.nodes}", f"--nproc-per-node={local_ranks}", "--max-restarts=0"]
    torchrun.main([*sizes, *_rendezvous_options(attempt, node), "--signals-to-handle=SIGQUIT", *rank_command])


if __name__ == "__main__":
    main()
