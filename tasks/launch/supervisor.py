"""The supervisor of an attempt: it starts the torchrun agent, watches the ranks, and records why they ended."""

import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

import psutil

from ...errors import InputError, KilnError
from ...modeling.train.heartbeat import LIFELINE
from ...recipes.training import ComputeConfig
from ...storage.run.attempts import RETRIED, Attempt, Ending, RankRecord
from ...storage.run.folder import FOLDER_VARIABLE, Run
from ...storage.timing import TIMING

log = logging.getLogger(__name__)

PollStop = Callable[[], Ending | None]
"""Called a few times a second while a job runs. To stop the job, it returns the Ending to record."""

visible_gpus: ContextVar[str | None] = ContextVar("visible_gpus", default=None)
"""CUDA_VISIBLE_DEVICES for the processes that the current thread starts, if they share the machine with other runs."""


class AttemptEnded(KilnError):
    """An attempt ended before the run's last step. `retry` says whether another attempt should follow."""

    def __init__(self, message: str, *, retry: bool = False) -> None:
        super().__init__(message)
        self.retry = retry


def free_port(host: str = "127.0.0.1") -> int:
    """Return a TCP port that nothing listens on just now."""
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


def _start_agent(run: Run, attempt: Attempt, node: int = 0, prefix: Sequence[str] = ()) -> subprocess.Popen[bytes]:
    """Start a node's torchrun agent."""
    command = [*prefix, sys.executable, "-P", "-m", "lmkiln.modeling.agent", str(run.folder), str(attempt.number)]
    return _start([*command, str(node)] if node else command, run, run.log_file(attempt, node))


def _start(command: list[str], run: Run, log_file: Path) -> subprocess.Popen[bytes]:
    """Start a process in a new session, so that a Ctrl-C reaches only the supervisor.

    Its standard input is a pipe from this process. When that closes, the ranks save and stop.
    """
    gpus = {"CUDA_VISIBLE_DEVICES": ids} if (ids := visible_gpus.get()) else {}
    with log_file.open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
            cwd=run.folder,
            env=os.environ | gpus | {LIFELINE: "1", FOLDER_VARIABLE: str(run.folder)},
        )


def _local_process(rank: RankRecord, run: Run) -> psutil.Process | None:
    """Return the rank's process, if it is alive on this machine. A pid may be reused, so the command is checked too."""
    with suppress(psutil.Error):
        if rank.host == socket.gethostname():
            process = psutil.Process(rank.pid)
            if "lmkiln.modeling.rank" in process.cmdline() and process.cwd() == str(run.folder.resolve()):
                return process
    return None


def _any_rank_alive(run: Run, attempt: Attempt) -> bool:
    """Whether a rank has a process on this machine, or a recent heartbeat from another."""
    return any(
        _local_process(rank, run) if rank.host == socket.gethostname() else rank.is_alive(TIMING.rank_silent)
        for rank in attempt.ranks()
    )


def _kill_processes(run: Run, attempt: Attempt, agent: subprocess.Popen[bytes] | None) -> None:
    """Kill the agent and the ranks on this machine. Those on others exit once they see that the attempt is over."""
    processes = [process for rank in attempt.ranks() if (process := _local_process(rank, run))]
    if agent:
        with suppress(psutil.Error):
            processes += psutil.Process(agent.pid).children(recursive=True) if agent.poll() is None else []
        agent.kill()
        agent.communicate()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    while any(_local_process(rank, run) for rank in attempt.ranks()) and time.monotonic() < deadline:
        time.sleep(0.02)


class _Watchdog:
    """Detects a stall. It times the changes in the heartbeats by its own clock, so the nodes' clocks may differ."""

    def __init__(self, compute: ComputeConfig) -> None:
        self._stall_seconds = 60 * compute.stall_minutes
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

        max_silence = min(limit / 2, TIMING.rank_silent)
        silent = [
            str(rank.rank) for rank in ranks if not rank.ended and now - self._beat_seen_at[rank.rank] > max_silence
        ]
        behind = [str(rank.rank) for rank in ranks if rank.ticks == min(ticks)]
        culprit = f"rank {', '.join(silent)} fell silent" if silent else f"rank {', '.join(behind)} was furthest behind"
        return f"no progress for {limit:.0f} s; {culprit if ranks else 'no rank had started'}"


def _watch(
    run: Run, attempt: Attempt, compute: ComputeConfig, agent: subprocess.Popen[bytes] | None, poll_stop: PollStop
) -> Ending | None:
    """Wait until the attempt's processes end, fail or stall. Return the stop or the stall, if there was one."""
    watchdog = _Watchdog(compute)
    stop: Ending | None = None
    readable_at = time.monotonic()
    while True:
        try:
            if not (agent and agent.poll() is None) and not _any_rank_alive(run, attempt):
                break
            if agent and attempt.was_wiped():  # torchrun would wait for good for its rendezvous file
                break
            ranks = attempt.ranks()
            if stop := stop or poll_stop():
                attempt.request_stop(stop.message)
                poll_stop()  # the caller reports progress from it, also while the ranks save
                if not any(rank.layout for rank in ranks):  # still starting, or a job: there is nothing to save
                    break
            if stall := watchdog.find_stall(ranks):
                return Ending("stalled", stall)
            if not attempt.is_current() or any(rank.ended not in (None, "finished", "preempted") for rank in ranks):
                time.sleep(2 * TIMING.poll)  # a moment for the other ranks to report; they may also hang for good
                break
            readable_at = time.monotonic()
        except OSError as error:  # a network file system may fail for a while, and training goes on meanwhile
            if time.monotonic() - readable_at > 60 * compute.stall_minutes:
                return Ending("storage fault", str(error))
        time.sleep(TIMING.poll if stop else TIMING.rank_beat)
    return stop


def _record_ending(
    run: Run, attempt: Attempt, compute: ComputeConfig, observed: Ending | None, agent_status: int | None = None
) -> None:
    """Write why the attempt ended. `observed` is the result of `_watch`; a rank's finish or failure outranks it."""
    attempt.release_reserve()
    run.mirror.sync()
    record = attempt.read()
    ending = attempt.ending_from_ranks()
    if record.ended:
        ending = Ending(record.ended, record.message, record.bad_input)
    elif observed and ending.cause in RETRIED:
        ending = observed
    elif not attempt.ranks() and agent_status and agent_status > 0:
        output = run.log_file(attempt).read_text(errors="replace")
        lines = output.strip().splitlines() or [f"exit status {agent_status}"]
        ending = Ending("error", f"it could not start: {lines[-1]}")
    attempt.update(
        ended=ending.cause,
        message=ending.message,
        bad_input=ending.bad_input,
        ended_at=time.time(),
        to_step=run.saved_step(),
    )
    if ending.cause in RETRIED and _attempts_without_progress(attempt) > compute.max_retries:
        attempt.update(gave_up=True)
    _tell_other_nodes(run, compute)


def _record_wipe(run: Run, attempt: Attempt) -> None:
    """Bring back a deleted working copy's records, and name that as the cause, whatever the ranks made of it."""
    deadline = time.monotonic() + TIMING.wipe
    while True:
        try:
            run.mirror.settle()
            attempt.update(ended="storage fault", message="this machine's working copy was deleted")
            return
        except FileNotFoundError:  # it is still being deleted
            if time.monotonic() > deadline:
                raise
            time.sleep(TIMING.poll)


def _tell_other_nodes(run: Run, compute: ComputeConfig) -> None:
    """Upload an attempt's record now. A node that learnt of it late would meet the next attempt's agent."""
    if compute.nodes > 1:
        run.mirror.sync()


def _attempts_without_progress(latest: Attempt) -> int:
    """Count the latest attempts in a row that were cut short and saved no new step. All retry layers share this."""
    count = 0
    for number in range(latest.number, 0, -1):
        record = latest.numbered(number).read()
        if record.gave_up or record.ended not in RETRIED or (record.to_step or 0) > record.from_step:
            break
        count += 1
    return count


def settle_last_attempt(run: Run, compute: ComputeConfig, poll_stop: PollStop) -> None:
    """If the last attempt or job lost its supervisor, let its ranks save and stop, and record how it ended."""
    attempt = run.last_launch()
    if attempt and attempt.read().to_step is None:
        attempt.request_stop("its supervisor was gone")
        observed = _watch(run, attempt, compute, None, poll_stop)
        _record_ending(run, attempt, compute, observed)
        _kill_processes(run, attempt, None)


def run_attempt(run: Run, compute: ComputeConfig, poll_stop: PollStop, prefix: Sequence[str] = ()) -> Attempt:
    """Launch a new attempt, and return it when it has ended. `prefix` goes before the agent's command."""
    settle_last_attempt(run, compute, poll_stop)
    attempt = run.new_attempt()
    rendezvous = (compute.rendezvous or f"{socket.getfqdn()}:{free_port()}") if compute.nodes > 1 else None
    attempt.update(started=time.time(), from_step=run.saved_step(), rendezvous=rendezvous)
    _tell_other_nodes(run, compute)
    return _supervise(run, attempt, compute, _start_agent(run, attempt, prefix=prefix), poll_stop)


def run_job(run: Run, function: str, compute: ComputeConfig, poll_stop: PollStop) -> Attempt:
    """Launch `module:function` in a process of its own, and return that attempt when it has ended."""
    settle_last_attempt(run, compute, poll_stop)
    attempt = run.new_job()
    attempt.update(started=time.time(), from_step=run.saved_step(), job=function)
    command = [sys.executable, "-P", "-m", "lmkiln.modeling.rank", str(attempt.number), function]
    return _supervise(run, attempt, compute, _start(command, run, run.log_file(attempt)), poll_stop)


def _supervise(
    run: Run, attempt: Attempt, compute: ComputeConfig, agent: subprocess.Popen[bytes], poll_stop: PollStop
) -> Attempt:
    """Watch an attempt that has just been started, leave none of its processes behind, and record how it ended."""
    try:
        attempt.update(agent=agent.pid)
        observed = _watch(run, attempt, compute, agent, poll_stop)
    except BaseException:
        assert agent.stdin is not None
        agent.stdin.close()  # the ranks save and stop
        raise
    agent_status = agent.poll()
    _kill_processes(run, attempt, agent)
    if attempt.was_wiped() and not run.lease.lost():
        _record_wipe(run, attempt)
    _record_ending(run, attempt, compute, observed, agent_status)
    return attempt


def job_name(function: str) -> str:
    """Return a job's short name: the first word of its function's."""
    return function.partition(":")[2].partition("_")[0]


def title(attempt: Attempt) -> str:
    """Return an attempt's name in messages: `attempt 2`, or a job's, such as `the export`."""
    job = attempt.read().job
    return f"the {job_name(job)}" if job else f"attempt {attempt.number}"


def require_finished(run: Run, attempt: Attempt) -> None:
    """Raise AttemptEnded, or InputError if the input is at fault, unless the attempt finished its work."""
    record = attempt.read()
    if record.ended == "finished":
        return
    if record.bad_input:
        raise InputError(record.message)
    message = f"{title(attempt)} of {run.name} ended as {record.ended}: {record.message}"
    if record.gave_up:
        message += ". That is more attempts in a row without progress than compute.max_retries allows"
    retry = record.ended in RETRIED and not record.gave_up and not attempt.is_replaced()
    raise AttemptEnded(message if retry else f"{message} (log: {run.log_file(attempt)})", retry=retry)


def join(run: Run, node: int, should_stop: Callable[[], bool]) -> None:
    """Run this node's agent in each attempt of a multi-node run, until the run finishes or its lease is released."""
    last_joined = 0
    was_running = False
    while not should_stop():
        running = run.exists() and run.lease.holder() is not None
        if run.is_finished() or (was_running and not running):
            return
        was_running = running
        attempt = run.last_attempt() if running else None
        if attempt and attempt.number > last_joined and _is_waiting_for_nodes(attempt):
            log.info("joining attempt %d of %s as node %d", attempt.number, run.name, node)
            last_joined = attempt.number
            with run.mirror.joined():
                _take_part(run, attempt, node, should_stop)
        time.sleep(TIMING.bucket_poll if run.store.is_remote else TIMING.poll)


def _is_waiting_for_nodes(attempt: Attempt) -> bool:
    """Ranks start only once all nodes have met, so an attempt that has any has no place left."""
    return bool(attempt.read().rendezvous) and attempt.is_current() and not attempt.ranks()


def _take_part(run: Run, attempt: Attempt, node: int, should_stop: Callable[[], bool]) -> None:
    agent = _start_agent(run, attempt, node)
    while agent.poll() is None and attempt.is_current():
        if should_stop():
            attempt.request_stop(f"node {node} was told to stop")
            if not any(rank.layout for rank in attempt.ranks()):  # still starting, with nothing to save
                break
        time.sleep(TIMING.poll)
    _kill_processes(run, attempt, agent)
