"""A rank's link to its supervisor: its heartbeat going out, and requests to stop coming in. It imports no torch."""

import os
import signal
import threading
import time
from contextlib import suppress

from ...storage.run.attempts import Attempt, Ending, RankRecord
from ...storage.timing import TIMING
from ..lifeline import STOP_SIGNALS, on_parent_death


class Heartbeat:
    """Writes `record` to the attempt's folder from a thread, and sets `stop_reason` when the rank should stop."""

    def __init__(self, attempt: Attempt, record: RankRecord) -> None:
        self.record = record
        self.stop_reason: str | None = None
        self._attempt = attempt
        self._write_lock = threading.Lock()

    def start(self) -> None:
        """Start to beat, and to listen for stop signals and for the death of the parent."""

        def on_signal(number: int, _: object) -> None:
            self._request_stop(f"rank {self.record.rank} got {signal.Signals(number).name}")

        for number in STOP_SIGNALS:
            signal.signal(number, on_signal)
        parent = "supervisor" if self._attempt.kind == "job" else "torchrun agent"
        on_parent_death(lambda: self._request_stop(f"its {parent} was gone"))
        self.write()
        threading.Thread(target=self._beat, daemon=True).start()

    def _request_stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def _beat(self) -> None:
        """Beat, and look for a request to stop. Exit the process once its attempt was replaced or declared over."""
        while True:
            with suppress(OSError):  # a network file system may fail for a moment; the next beat looks again
                if not (self._attempt.is_current() and self._attempt.exists()):
                    os._exit(1)  # at once, so that it writes nothing more
                if request := self._attempt.stop_request():
                    self._request_stop(request)
            if self.stop_reason and self._attempt.kind == "job" and not self.record.ended:  # a job has nothing to save
                self.end(Ending("preempted", self.stop_reason))
                os._exit(0)
            self.write()
            time.sleep(TIMING.rank_beat)

    def mark_progress(self) -> None:
        """Show the supervisor's watchdog that a piece of work is done."""
        self.record.ticks += 1

    def add_note(self, note: str) -> None:
        """Have the supervisor show a message to the user. Only rank 0's are kept."""
        if self.record.rank == 0:
            self.record.notes.append(note)

    def write(self) -> None:
        with self._write_lock, suppress(OSError):  # a full disk is reported by the save that it fails
            self._attempt.write_heartbeat(self.record)

    def end(self, ending: Ending) -> None:
        """Record why the rank ends."""
        with suppress(OSError):
            self._attempt.release_reserve()
        self.record.ended_at = time.time()
        self.record.ending = ending
        self.write()
