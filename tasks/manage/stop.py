"""`lmkiln stop`: asking a run, through its folder, to save and stop."""

import logging
import socket
import time

from ...storage.run.folder import Run
from ...storage.timing import TIMING
from ...storage.workspace import Workspace
from ..launch import slurm
from ..runs import status

log = logging.getLogger(__name__)


def run_to_stop(name: str, workspace: Workspace) -> Run:
    """Return the run of that name or, if it has finished, any later stage of its recipe that is running."""
    run = workspace.existing_run(name)
    others = workspace.runs() if run.is_finished() else []
    stages = (other for other in others if other.model_name == f"{run.model_name}.{other.manifest.stage}")
    return next((stage for stage in stages if status.state(stage) == "running"), run)


def stop_run(run: Run) -> None:
    """Return once the run has saved and stopped. No retry follows, until it is started again."""
    job_id = slurm.queued_job(run)
    if run.is_finished():
        log.info("%s has finished", run.name)
        return
    request = {"reason": f"`lmkiln stop` was run on {socket.gethostname()}", "at": time.time()}
    run.stop_request.write(request)  # also if nothing runs just now: a queued flow run or Slurm job sees it later
    if job_id:
        slurm.cancel(job_id)
    if status.state(run) != "running":
        log.info("%s is not running", run.name)
        return
    log.info("waiting for %s to save and stop", run.name)
    while status.state(run) == "running":
        if run.stop_request.read() is None:  # it was only just starting, and took this for an old request
            run.stop_request.write(request)
        time.sleep(TIMING.poll)
