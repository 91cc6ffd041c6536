"""Submitting a run as a Slurm job, and following it. The job's own code is `lmkiln.tasks.slurm`."""

import getpass
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from ...errors import InputError, KilnError, Stopped
from ...recipes.training import ComputeConfig, SlurmConfig
from ...storage import files
from ...storage.run.attempts import RETRIED, Attempt, Cause, Ending
from ...storage.run.folder import FOLDER_VARIABLE, Run
from ...storage.timing import TIMING
from . import supervisor
from .monitor import PollStop

log = logging.getLogger(__name__)


def _run_command(*command: str, **variables: str) -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's commands, without the user's default filters, which could hide the job from it."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    return subprocess.run(
        command, capture_output=True, text=True, check=False, stdin=subprocess.DEVNULL, env=env | variables
    )


def script_file(run: Run) -> Path:
    return run.folder / "job.sh"


def log_file(run: Run) -> Path:
    return run.folder / "logs" / "slurm.log"


def _job_name(run: Run) -> str:
    return f"{files.slug(run.name)}-{run.manifest.uid[:8]}"


def queued_job(run: Run) -> str | None:
    """Return the id of the run's pending or running job, or None.

    It is looked up by name, so that a crash just after `sbatch` cannot lead to a second job.
    """
    if not script_file(run).exists() or not shutil.which("squeue"):  # the run may have moved off the cluster
        return None
    squeue = _run_command(
        "squeue", "--all", "--noheader", "--format=%i", f"--user={getpass.getuser()}", f"--name={_job_name(run)}"
    )
    if squeue.returncode:
        raise KilnError(f"squeue failed: {squeue.stderr.strip()}")
    return next(iter(squeue.stdout.split()), None)


def _submit(run: Run, config: SlurmConfig, nodes: int) -> str:
    """Submit the job, and return its id. The user's text goes in arguments, never in the script or through a shell.

    Secrets travel in the environment.
    """
    files.write_text(script_file(run), f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m lmkiln.tasks.slurm\n")
    resources = {
        "partition": config.partition,
        "gpus-per-node": config.gpus,
        "cpus-per-task": config.cpus,
        "mem": config.memory,
        "time": config.time,
    }
    sbatch = _run_command(
        *("sbatch", "--parsable", "--requeue", "--open-mode=append", "--ntasks-per-node=1", f"--nodes={nodes}"),
        *(f"--{option}={value}" for option, value in resources.items() if value is not None),
        f"--signal=B:USR1@{config.warning_seconds}",
        *config.options,
        f"--job-name={_job_name(run)}",
        f"--chdir={run.folder}",
        f"--output={str(log_file(run)).replace('%', '%%')}",
        str(script_file(run)),
        **{FOLDER_VARIABLE: str(run.folder)},
    )
    if sbatch.returncode:
        raise InputError(f"compute.slurm: {sbatch.stderr.strip()}")
    return sbatch.stdout.split(";")[0].strip()


def _job_field(job_id: str, name: str) -> str | None:
    """Return a field that `scontrol` shows of the job, or None."""
    match = re.search(rf"\b{name}=(\S+)", _run_command("scontrol", "--all", "show", "job", job_id).stdout)
    return match[1] if match else None


def _job_state(job_id: str) -> str:
    """Return Slurm's state of the job, such as `RUNNING`, or `unknown`."""
    return _job_field(job_id, "JobState") or "unknown"


def is_being_preempted(job_id: str) -> bool:
    """Whether Slurm has chosen the running job for preemption, so that its grace time is running out."""
    return _job_field(job_id, "PreemptTime") not in (None, "None")


def cancel(job_id: str) -> None:
    """Cancel the job. A running one gets SIGINT, since a plain scancel allows only half a minute for the save."""
    options = ["--batch", "--signal=INT"] if _job_state(job_id) == "RUNNING" else []
    _run_command("scancel", *options, job_id)


def requeue(job_id: str) -> None:
    """Put a running job back in the queue."""
    _run_command("scontrol", "requeue", job_id)


def _last_ending(run: Run) -> tuple[str | None, Cause | None]:
    """Return the key of the latest attempt or job, and how that ended."""
    attempt = run.last_launch()
    return (attempt.key, attempt.read().ended) if attempt else (None, None)


def _follow(run: Run, job_id: str, poll_stop: PollStop) -> Ending | None:
    """Wait until the job leaves the queue, and return the cancellation if there was one.

    Any other stop is meant for this process alone: it raises Stopped, and the job goes on.
    """
    asked_at = changed_at = time.monotonic()
    key, cause = _last_ending(run)
    while True:
        with suppress(OSError):  # a network file system may fail for a moment
            stop = poll_stop()
            if stop and stop.cause != "cancelled":
                raise Stopped(f"Slurm job {job_id} is left running")
            if (latest := _last_ending(run)) != (key, cause):
                key, cause = latest
                changed_at = time.monotonic()
            # Each squeue loads the controller, so it is asked often only while the job may be about to end.
            may_end = stop or (cause and time.monotonic() - changed_at < TIMING.squeue)
            if time.monotonic() - asked_at > (TIMING.squeue_at_end if may_end else TIMING.squeue):
                asked_at = time.monotonic()
                if run.lease.lost():  # the job is now another process's to follow
                    return stop
                if stop:
                    cancel(job_id)
                with suppress(KilnError):  # a busy controller is no reason to give the job up
                    if not queued_job(run):
                        return stop
        time.sleep(TIMING.poll)


def run_attempt(run: Run, compute: ComputeConfig, poll_stop: PollStop) -> Attempt | None:
    """The Work of training wherever the run belongs: in its queued Slurm job, in a new one, or on this machine.

    A Slurm job goes on to judge and export the run, so that no such work is left to a login node.
    """
    key_before, _ = _last_ending(run)
    if existing_job := queued_job(run):
        job_id = existing_job
    elif compute.slurm:
        job_id = _submit(run, compute.slurm, compute.nodes)
    else:
        return supervisor.run_attempt(run, compute, poll_stop)
    log.info("%s Slurm job %s", "found" if existing_job else "submitted", job_id)
    cancellation = _follow(run, job_id, poll_stop)

    if run.has_ended():
        return None
    if run.lease.lost():
        raise Stopped(f"another process has taken over {run.name}, and follows Slurm job {job_id}")
    supervisor.settle_last_attempt(run, compute, poll_stop)
    attempt = run.last_launch()
    state = _job_state(job_id)
    if cancellation or state == "CANCELLED" or run.stop_request.read():
        if attempt and attempt.read().ended in RETRIED:
            attempt.update(ending=Ending("cancelled", "its Slurm job was cancelled"))
        raise Stopped(f"Slurm job {job_id} was cancelled; {run.name} is saved at step {run.saved_step():,}")
    if attempt is None or (attempt.key == key_before and not existing_job):
        raise KilnError(f"Slurm job {job_id} ended as {state} before it could train; see {log_file(run)}")
    if attempt.read().ended == "finished":  # the job ended between two attempts, so neither has failed
        log.warning("Slurm job %s ended as %s before the export. Trying again", job_id, state)
        return run_attempt(run, compute, poll_stop)
    return attempt
