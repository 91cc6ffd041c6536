"""The flows and ranks that run under a worker or in a container, which must save before that ends."""

from contextlib import suppress

import psutil

_FLOW_MODULES = ("prefect.engine", "prefect.flow_engine")
_RANK_MODULE = "lmkiln.modeling.rank"


def _descendants_running(*modules: str) -> set[psutil.Process]:
    """Return the processes under this one that run one of these modules."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(module in process.cmdline() for module in modules):
                found.add(process)
    return found


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class FlowProcesses:
    """The flows and ranks under this process."""

    def __init__(self) -> None:
        self._ranks: set[psutil.Process] = set()
        self._stopped_flows: set[psutil.Process] = set()

    def has_ranks(self) -> bool:
        """Whether a rank is alive. Ask often: one that saves after its flow has died is no descendant any more."""
        self._ranks = set(filter(_is_alive, self._ranks | _descendants_running(_RANK_MODULE)))
        return bool(self._ranks)

    def stop_flows(self) -> bool:
        """Send each flow one SIGTERM, on which it saves, uploads and ends. Return whether there is any flow."""
        flows = _descendants_running(*_FLOW_MODULES)
        for flow in flows - self._stopped_flows:
            with suppress(psutil.Error):
                flow.terminate()
        self._stopped_flows |= flows
        return bool(flows)
