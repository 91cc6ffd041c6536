"""The supervisor: it launches a run's GPU work in processes of its own, again and again, until that is done."""

import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from ...errors import InputError, KilnError, Stopped
from ...modeling import lifeline
from ...recipes.training import ComputeConfig
from ...storage.run.attempts import RETRIED, Attempt, Ending
from ...storage.run.folder import FOLDER_VARIABLE, Run
from ...storage.run.study import lacks_scores
from ...storage.timing import TIMING
from . import monitor
from .monitor import PollStop

log = logging.getLogger(__name__)

Work = Callable[[Run, ComputeConfig, PollStop], Attempt | None]
"""Makes one attempt at some work, and returns it when it has ended; or None if the work is known to be done."""

visible_gpus: ContextVar[str | None] = ContextVar("visible_gpus", default=None)
"""CUDA_VISIBLE_DEVICES for the processes that the current thread starts, if they share the machine with other runs."""


def supervise(
    work: Work, run: Run, compute: ComputeConfig, poll_stop: PollStop, restore: Callable[[], None], *, check: bool
) -> Ending:
    """Attempt the work until it finishes, is stopped, fails for good or uses up `compute.max_retries`.

    `restore` mends the work's input before each attempt. With `check`, any ending but `finished` is raised as an error.
    """
    while True:
        restore()
        attempt = work(run, compute, poll_stop)
        stop = poll_stop()
        ending = attempt.ending() if attempt else Ending("finished")
        if attempt is None or ending.cause == "finished":
            return ending
        if stop or ending.cause not in RETRIED or attempt.read().gave_up or attempt.is_replaced():
            if check:
                raise _error_for(run, attempt, stop)
            return ending
        log.warning("%s. Trying again", _describe_ending(run, attempt))


def _describe_ending(run: Run, attempt: Attempt) -> str:
    ending = attempt.ending()
    return f"{attempt.title()} of {run.name} ended as {ending.cause}: {ending.message}"


def _error_for(run: Run, attempt: Attempt, stop: Ending | None) -> KilnError:
    """Return the error that tells the user why no further attempt follows this one."""
    if stop and attempt.kind == "job":
        return Stopped(f"{attempt.title()} of {run.name} was stopped, since {stop.message}")
    if stop:
        return Stopped(f"{run.name} is saved at step {run.saved_step():,}: {stop.message}")
    if attempt.ending().bad_input:
        return InputError(attempt.ending().message)
    message = _describe_ending(run, attempt)
    if attempt.read().gave_up:
        message += ". That is more attempts in a row without progress than compute.max_retries allows"
    return KilnError(f"{message} (log: {attempt.log_file()})")


def run_attempt(run: Run, compute: ComputeConfig, poll_stop: PollStop, prefix: Sequence[str] = ()) -> Attempt:
    """The Work of training. `prefix` goes before the agent's command, to start that on several nodes."""
    settle_last_attempt(run, compute, poll_stop)
    attempt = run.new_attempt()
    attempt.update(started=time.time(), from_step=run.saved_step())
    if compute.nodes > 1:
        attempt.update(rendezvous=compute.rendezvous or f"{socket.getfqdn()}:{free_port()}")
        run.store.exchange_records(run.key)
    return _attend(run, attempt, compute, poll_stop, _start_agent(run, attempt, prefix=prefix))


@dataclass(frozen=True)
class Job:
    """GPU work outside training: a function that takes a Run, and leaves its results in the run's folder."""

    name: str
    """What messages and Prefect call the job."""
    function: str
    """As `module:function`, so that the job's process can import it."""

    def run_attempt(self, run: Run, compute: ComputeConfig, poll_stop: PollStop) -> Attempt:
        """The Work of this job, in one process on this machine."""
        settle_last_attempt(run, compute, poll_stop)
        attempt = run.new_job()
        attempt.update(started=time.time(), from_step=run.saved_step(), job=self.name)
        process = _start(run, attempt, ["lmkiln.modeling.rank", str(attempt.number), self.function])
        return _attend(run, attempt, compute, poll_stop, process)


EXPORT = Job("export", "lmkiln.tasks.evaluate.final_model:export_final_model")
JUDGE = Job("judge", EXPORT.function)  # that of a refresh, which is exported only if it is promoted
SCORE = Job("score", "lmkiln.tasks.studies.common_text:score_trial")  # it exports too, which spares a process


def final_job(run: Run) -> Job | None:
    """Return the job that a trained run still needs, if any."""
    if lacks_scores(run):
        return SCORE
    if run.has_ended():
        return None
    return JUDGE if run.manifest.champion else EXPORT


def free_port(host: str = "127.0.0.1") -> int:
    """Return a TCP port that nothing listens on just now."""
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


def _start_agent(run: Run, attempt: Attempt, node: int = 0, prefix: Sequence[str] = ()) -> subprocess.Popen[bytes]:
    arguments = ["lmkiln.modeling.agent", str(run.folder), str(attempt.number)]
    return _start(run, attempt, [*arguments, str(node)] if node else arguments, node, prefix)


def _start(
    run: Run, attempt: Attempt, arguments: list[str], node: int = 0, prefix: Sequence[str] = ()
) -> subprocess.Popen[bytes]:
    """Start `python -m ARGUMENTS` in a new session, so that a Ctrl-C reaches only the supervisor."""
    env = os.environ | {FOLDER_VARIABLE: str(run.folder)}
    if not prefix:  # otherwise it is Slurm's child, and Slurm ends it with the job
        env |= lifeline.environment()
    if gpus := visible_gpus.get():
        env["CUDA_VISIBLE_DEVICES"] = gpus
    command = [*prefix, sys.executable, "-P", "-m", *arguments]
    with attempt.log_file(node).open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            cwd=run.folder,
            env=env,
        )


def _attend(
    run: Run, attempt: Attempt, compute: ComputeConfig, poll_stop: PollStop, agent: subprocess.Popen[bytes]
) -> Attempt:
    """Watch an attempt that has just been started, leave none of its processes behind, and record how it ended."""
    try:
        attempt.update(agent=agent.pid)
        observed = monitor.watch(run, attempt, compute, poll_stop, agent)
    except BaseException:
        try:
            attempt.request_stop("its supervisor was gone")
        except OSError:
            agent.kill()  # which its ranks notice, and then they save and stop too
        raise
    exit_status = agent.poll() or 0
    monitor.kill_processes(run, attempt, agent)
    if not run.lease.lost():
        run.store.recover_attempt(attempt.key, lambda reason: attempt.update(ending=Ending("storage fault", reason)))
    if exit_status > 0 and not observed and not attempt.read().ending and not attempt.ranks():
        output = attempt.log_file().read_text(errors="replace").strip() or f"exit status {exit_status}"
        observed = Ending("error", f"it could not start: {output.splitlines()[-1]}")
    monitor.record_ending(run, attempt, compute, observed)
    return attempt


def settle_last_attempt(run: Run, compute: ComputeConfig, poll_stop: PollStop) -> None:
    """If the last attempt or job lost its supervisor, let its ranks save and stop, and record how it ended."""
    attempt = run.last_launch()
    if attempt and attempt.read().to_step is None:
        attempt.request_stop("its supervisor was gone")
        observed = monitor.watch(run, attempt, compute, poll_stop, agent=None)
        monitor.record_ending(run, attempt, compute, observed, was_watched=False)
        monitor.kill_processes(run, attempt, agent=None)


def join(run: Run, node: int, should_stop: Callable[[], bool]) -> None:
    """Run this node's agent in each attempt of a multi-node run, until the run finishes or its lease is released."""
    last_joined = 0
    was_running = False
    while not should_stop():
        running = run.exists() and run.lease.holder() is not None
        if run.has_ended() or (was_running and not running):
            return
        was_running = running
        attempt = run.last_attempt() if running else None
        if attempt and attempt.number > last_joined and _is_waiting_for_nodes(attempt):
            log.info("joining attempt %d of %s as node %d", attempt.number, run.name, node)
            last_joined = attempt.number
            with run.lease.join():
                _take_part(run, attempt, node, should_stop)
        time.sleep(run.store.poll_seconds)


def _is_waiting_for_nodes(attempt: Attempt) -> bool:
    """Whether a node can still join. Ranks start only once all nodes have met."""
    return bool(attempt.read().rendezvous) and attempt.is_current() and not attempt.ranks()


def _take_part(run: Run, attempt: Attempt, node: int, should_stop: Callable[[], bool]) -> None:
    agent = _start_agent(run, attempt, node)
    while agent.poll() is None and attempt.is_current():
        if should_stop():
            attempt.request_stop(f"node {node} was told to stop")
            if not any(rank.layout for rank in attempt.ranks()):  # still starting, with nothing to save
                break
        time.sleep(TIMING.poll)
    monitor.kill_processes(run, attempt, agent)
