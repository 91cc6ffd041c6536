"""Deferring stop signals until the run has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ...modeling.lifeline import STOP_SIGNALS
from ...storage.run.attempts import Cause, Ending
from ...storage.run.folder import Run


@dataclass
class StopRequest:
    """The first stop signal that arrived during a `deferred` block, if any."""

    received: signal.Signals | None = None

    def ending_for(self, run: Run, receiver: str) -> Ending | None:
        """Return the Ending that the signal, the loss of the run's lease or `lmkiln stop` asks for; or None."""
        if self.received:
            cause: Cause = "cancelled" if self.received == signal.SIGINT else "preempted"
            return Ending(cause, f"{receiver} got {self.received.name}")
        if run.lease.lost():
            return Ending("cancelled", "another process has taken over the run")
        request = run.stop_request.read()
        return Ending("cancelled", request["reason"]) if request else None


_main_requests: list[StopRequest] = []  # of the `deferred` blocks that the main thread is in


@contextmanager
def deferred() -> Iterator[StopRequest]:
    """Record a stop signal, and deliver it to its previous handler when the block ends.

    Only the main thread may handle signals. Any other thread shares the request of the main thread's block.
    """
    if threading.current_thread() is not threading.main_thread():
        yield _main_requests[-1] if _main_requests else StopRequest()
        return
    request = StopRequest()

    def record_signal(number: int, _: object) -> None:
        request.received = request.received or signal.Signals(number)

    handled = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup, a hang-up stays ignored
        handled.remove(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, record_signal) for number in handled}
    _main_requests.append(request)
    try:
        yield request
    finally:
        _main_requests.pop()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if request.received:
            signal.raise_signal(request.received)
