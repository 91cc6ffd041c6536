"""Watching one attempt's processes, ending them, and recording how the attempt ended."""

import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from ...recipes.training import ComputeConfig
from ...storage.run.attempts import RETRIED, Attempt, Ending, RankRecord
from ...storage.run.folder import Run
from ...storage.timing import TIMING

PollStop = Callable[[], Ending | None]
"""Called a few times a second while an attempt runs. To stop the attempt, it returns the Ending to record."""


class _Watchdog:
    """Detects a stall. It times the changes in the heartbeats by its own clock, so the nodes' clocks may differ."""

    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._ticks: list[int] = []
        self._progress_at = time.monotonic()
        self._last_beat: dict[int, float] = {}  # by rank, on the rank's clock
        self._beat_seen_at: dict[int, float] = {}  # by rank, on this process's clock

    def find_stall(self, ranks: list[RankRecord]) -> str | None:
        """Take in the latest heartbeats. Describe the stall, if no rank has made progress for too long."""
        now = time.monotonic()
        for rank in ranks:
            if self._last_beat.get(rank.rank) != rank.beat:
                self._last_beat[rank.rank] = rank.beat
                self._beat_seen_at[rank.rank] = now
        ticks = [rank.ticks for rank in ranks]
        if ticks != self._ticks:
            self._ticks = ticks
            self._progress_at = now
        limit = self._stall_seconds if any(ticks) else max(self._stall_seconds, TIMING.rank_start)
        if now - self._progress_at < limit:
            return None

        silent_since = now - min(limit / 2, TIMING.rank_silent)
        silent = [str(rank.rank) for rank in ranks if not rank.ended and self._beat_seen_at[rank.rank] < silent_since]
        behind = [str(rank.rank) for rank in ranks if rank.ticks == min(ticks)]
        culprit = f"rank {', '.join(silent)} fell silent" if silent else f"rank {', '.join(behind)} was furthest behind"
        return f"no progress for {limit:.0f} s; {culprit if ranks else 'no rank had started'}"


def _local_process(rank: RankRecord, run: Run) -> psutil.Process | None:
    """Return the rank's process, if it is alive on this machine. A pid may be reused, so the command is checked too."""
    with suppress(psutil.Error):
        if rank.host == socket.gethostname():
            process = psutil.Process(rank.pid)
            if "lmkiln.modeling.rank" in process.cmdline() and process.cwd() == str(run.folder.resolve()):
                return process
    return None


def _is_alive(rank: RankRecord, run: Run) -> bool:
    """Whether a rank has a process on this machine, or a recent heartbeat from another."""
    return bool(_local_process(rank, run)) if rank.host == socket.gethostname() else rank.is_alive(TIMING.rank_silent)


def watch(
    run: Run, attempt: Attempt, compute: ComputeConfig, poll_stop: PollStop, agent: subprocess.Popen[bytes] | None
) -> Ending | None:
    """Wait until the attempt's processes end, fail or stall. Return the stop or the stall, if there was one."""
    stall_seconds = 60 * compute.stall_minutes
    watchdog = _Watchdog(stall_seconds)
    stop: Ending | None = None
    readable_at = time.monotonic()
    while True:
        try:
            agent_is_alive = agent is not None and agent.poll() is None
            ranks = attempt.ranks()  # after that look, so that they include any rank that the agent started
            if not agent_is_alive and not any(_is_alive(rank, run) for rank in ranks):
                return stop
            if agent and run.store.has_lost_attempt(attempt.key):  # torchrun would wait forever for its rendezvous file
                return stop
            latest_stop = poll_stop()  # also while the ranks save, since the caller reports progress from it
            if stop := stop or latest_stop:
                attempt.request_stop(stop.reason)
                if not any(rank.layout for rank in ranks):  # still starting, or a job: there is nothing to save
                    return stop
            if stall := watchdog.find_stall(ranks):
                return Ending("stalled", stall)
            if not attempt.is_current() or any(rank.ended not in (None, "finished", "preempted") for rank in ranks):
                time.sleep(2 * TIMING.poll)  # a moment for the other ranks to report; they may also hang forever
                return stop
            readable_at = time.monotonic()
        except OSError as error:  # a network file system may fail for a while, and training goes on meanwhile
            if time.monotonic() - readable_at > stall_seconds:
                return Ending("storage fault", str(error))
        time.sleep(TIMING.poll if stop else TIMING.rank_beat)


def kill_processes(run: Run, attempt: Attempt, agent: subprocess.Popen[bytes] | None) -> None:
    """Kill the agent and the ranks on this machine. Those on others exit once they see that the attempt is over."""
    processes = [process for rank in attempt.ranks() if (process := _local_process(rank, run))]
    if agent and agent.poll() is None:
        with suppress(psutil.Error):
            processes += psutil.Process(agent.pid).children(recursive=True)
        agent.kill()
        agent.wait()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + TIMING.rank_silent
    while any(_local_process(rank, run) for rank in attempt.ranks()) and time.monotonic() < deadline:
        time.sleep(0.02)


def record_ending(
    run: Run, attempt: Attempt, compute: ComputeConfig, observed: Ending | None, *, was_watched: bool = True
) -> None:
    """Write how the attempt ended. `observed` is what the supervisor saw; a rank's finish or failure outranks it.

    One that was not watched to its end, since it lost its supervisor, ended with its last heartbeat.
    """
    attempt.release_reserve()
    run.store.exchange_records(run.key)
    ending = attempt.ending()
    if observed and ending.cause in RETRIED and not attempt.read().ending:
        ending = observed
    ended_at = time.time() if was_watched else max([attempt.read().started, *(rank.beat for rank in attempt.ranks())])
    log_bytes = {log.path.name: log.whole_size() for log in (run.metrics, run.samples)}
    attempt.update(ending=ending, ended_at=ended_at, to_step=run.saved_step(), log_bytes=log_bytes)
    if _attempts_without_progress(attempt) > compute.max_retries:
        attempt.update(gave_up=True)
    if compute.nodes > 1:  # a node that learnt of the ending late would meet the next attempt's agent
        run.store.exchange_records(run.key)


def _attempts_without_progress(latest: Attempt) -> int:
    """Count the latest attempts in a row that were cut short and saved no new step, under whatever supervisors."""
    count = 0
    for number in range(latest.number, 0, -1):
        record = latest.numbered(number).read()
        if record.gave_up or record.ended not in RETRIED or (record.to_step or 0) > record.from_step:
            break
        count += 1
    return count
