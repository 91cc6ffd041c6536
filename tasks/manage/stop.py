"""`lmkiln stop`: asking a run, or all of a model's work, to save and stop. The requests are files."""

import logging
import socket
import time

from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..launch import slurm
from ..runs import status

log = logging.getLogger(__name__)


def stop_work(name: str, workspace: Workspace) -> Run | None:
    """Stop all work on a run or, for a model's name, on its refreshes and later stages too, and on their data.

    Return the run that was stopped, or else the one of that name. There is none while the first data is being prepared.
    """
    named = workspace.run(name)
    flow_lease = workspace.flow_lease(named.name)
    if not (flow_lease.holder() or workspace.runs_of(name)):
        named = workspace.existing_run(name)
    request = {"reason": f"`lmkiln stop` was run on {socket.gethostname()}", "at": time.time()}
    asked: dict[str, Run] = {}
    was_waiting = False
    while True:
        family = workspace.family(named.name) or workspace.runs_of(named.name) or [named]
        unfinished = [run for run in family if run.exists() and not run.has_ended()]
        for run in unfinished:
            # Also if nothing runs just now: a queued flow run or Slurm job sees it later. One that was only just
            # starting may have taken the request for an old one, and deleted it.
            if run.name not in asked or run.stop_request.read() is None:
                run.stop_request.write(request)
            if run.name not in asked and (job_id := slurm.queued_job(run)):
                slurm.cancel(job_id)
            asked[run.name] = run
        if has_flow := flow_lease.holder():
            workspace.flow_stop_request(named.name).write(request)
        if not (has_flow or any(status.state(run) == "running" for run in unfinished)):
            break
        if not was_waiting:
            log.info("waiting for %s to save and stop", unfinished[-1].name if unfinished else named.name)
        was_waiting = True
        time.sleep(workspace.store.poll_seconds)
    if not was_waiting:
        log.info("%s %s", named.name, "is not running" if asked else "has finished")
    return next(reversed(asked.values()), named if named.exists() else workspace.champion(name))
