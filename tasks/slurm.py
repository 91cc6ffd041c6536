"""The Slurm job's entry point: `python -m lmkiln.tasks.slurm`, in the run's folder.

The job supervises its attempts itself, so it outlives the flow that submitted it, and Slurm may requeue it.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ..errors import Stopped
from ..storage.run.folder import Run
from ..storage.workspace import Workspace
from .launch import signals, slurm, supervisor
from .launch.monitor import PollStop
from .runs.restore import restore_shards


def _on_each_node() -> list[str]:
    """Return the prefix that starts the agent once on each node. The shell appends the node's number.

    One node needs it too: Slurm tells of a preemption's grace time only what `srun` has started.
    """
    options = ["--ntasks-per-node=1", "--kill-on-bad-exit=0"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # from Slurm 22.05 on, srun does not take this over from sbatch
        options.append(f"--cpus-per-task={cpus}")
    return ["srun", *options, "sh", "-c", 'exec "$@" "$SLURM_NODEID"', "sh"]


def _work_left(run: Run) -> Iterator[supervisor.Work]:
    """Yield the training and, once that has been done, the final job that the run then needs."""
    if not run.is_trained():
        yield partial(supervisor.run_attempt, prefix=_on_each_node())
    if job := supervisor.final_job(run):
        yield job.run_attempt


def _train_and_export(run: Run, job_id: str, poll_stop: PollStop) -> None:
    """Supervise the training and then the final job. The flow reports how they ended, from their records."""
    compute = run.recipe().compute
    supervisor.settle_last_attempt(run, compute, lambda: None)
    last = run.last_launch()
    if os.environ.get("SLURM_RESTART_COUNT") and last and last.read().gave_up:
        return

    def before_each_attempt() -> None:
        if slurm.is_being_preempted(job_id):  # the notice came once, and a new attempt would not hear it
            raise Stopped(f"Slurm job {job_id} is being preempted")
        restore_shards(run, Workspace(run.store))

    for work in _work_left(run):
        if poll_stop():
            return
        ending = supervisor.supervise(work, run, compute, poll_stop, before_each_attempt, check=False)
        if ending.cause != "finished":
            return


def main() -> None:
    run = Run.of_this_process()
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # `deferred` raises the signal again, which must not end the job
    job_id = os.environ["SLURM_JOB_ID"]
    with signals.deferred() as request, suppress(Stopped):
        _train_and_export(run, job_id, partial(request.ending_for, run, "Slurm's job"))
    # After its SIGTERM to this process, Slurm requeues by itself. Before the time limit, and in a preemption's grace
    # time, it must be asked: it would take the job's end for success.
    is_in_grace_time = request.received is None and not run.stop_request.read() and slurm.is_being_preempted(job_id)
    if (request.received == signal.SIGUSR1 or is_in_grace_time) and not run.has_ended():
        slurm.requeue(job_id)


if __name__ == "__main__":
    main()
