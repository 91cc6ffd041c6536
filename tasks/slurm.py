"""The Slurm job's entry point: `python -m lmkiln.tasks.slurm`, in the run's folder.

The job supervises its attempts itself, so it outlives the flow that submitted it, and Slurm may requeue it.
"""

import os
import signal
from collections.abc import Iterator
from functools import partial

from ..recipes.training import ComputeConfig
from ..storage.run.folder import Run
from ..storage.workspace import Workspace
from .launch import signals, slurm, supervisor
from .launch.monitor import PollStop
from .runs.restore import restore_shards


def _on_each_node() -> list[str]:
    """Return the prefix that starts the agent once on each node. The shell appends the node's number."""
    options = ["--ntasks-per-node=1", "--kill-on-bad-exit=0"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # from Slurm 22.05 on, srun does not take this over from sbatch
        options.append(f"--cpus-per-task={cpus}")
    return ["srun", *options, "sh", "-c", 'exec "$@" "$SLURM_NODEID"', "sh"]


def _work_left(run: Run, compute: ComputeConfig) -> Iterator[supervisor.Work]:
    """Yield the training and, once that has been done, the final job that the run then needs."""
    if not run.is_trained():
        yield partial(supervisor.run_attempt, prefix=_on_each_node() if compute.nodes > 1 else [])
    if job := supervisor.final_job(run):
        yield job.run_attempt


def _train_and_export(run: Run, poll_stop: PollStop) -> None:
    """Supervise the training and then the final job. The flow reports how they ended, from their records."""
    compute = run.recipe().compute
    supervisor.settle_last_attempt(run, compute, lambda: None)
    last = run.last_launch()
    if os.environ.get("SLURM_RESTART_COUNT") and last and last.read().gave_up:
        return
    restore = partial(restore_shards, run, Workspace(run.store))
    for work in _work_left(run, compute):
        if poll_stop():
            return
        ending = supervisor.supervise(work, run, compute, poll_stop, restore, check=False)
        if ending.cause != "finished":
            return


def main() -> None:
    run = Run.of_this_process()
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # `deferred` raises the signal again, which must not end the job
    with signals.deferred() as request:
        _train_and_export(run, partial(request.ending_for, run, "Slurm's job"))
    # After a preemption, which sends SIGTERM, Slurm requeues by itself. Before the time limit it must be asked.
    if request.received == signal.SIGUSR1 and not run.has_ended():
        slurm.requeue(os.environ["SLURM_JOB_ID"])


if __name__ == "__main__":
    main()
