"""The commands for a run that another process is training: `logs`, `stop` and `join`."""

from argparse import Namespace

from ...errors import KilnError
from ...storage.workspace import Workspace
from ...tasks.launch import signals, supervisor
from ...tasks.manage.logs import read_logs, wait_for_creation
from ...tasks.manage.stop import stop_work
from ...tasks.runs.status import describe
from ..output import Show, log
from .status import format_run_status


def logs(args: Namespace, show: Show) -> None:
    """Show a run's logs. As text, each line is shown as it comes."""
    workspace = Workspace(args.workspace)
    if args.follow:
        wait_for_creation(args.run, workspace)
    lines = read_logs(workspace.existing_run(args.run), follow=args.follow)
    if args.json:
        show({"lines": list(lines)}, "")
    else:
        for line in lines:
            show({}, line)


def stop(args: Namespace, show: Show) -> None:
    """Have a run save and stop, and show where it stands."""
    if run := stop_work(args.run, Workspace(args.workspace)):
        result = describe(run)
        show(result, f"{run.name}: {result.state} at step {result.step:,}")
    else:
        show({"name": args.run, "state": "stopped"}, f"{args.run}: stopped while its data was being prepared")


def join(args: Namespace, show: Show) -> None:
    """Run one further node's ranks for a multi-node run, until the run ends."""
    workspace = Workspace(args.workspace)
    run = workspace.run(args.run)
    log.info("waiting for %s in %s", args.run, workspace.location)
    with signals.deferred() as request:
        supervisor.join(run, args.node, lambda: request.received is not None)
    result = describe(run)
    if result.state != "finished":
        raise KilnError(f"{args.run} has {result.state}; `lmkiln status` says why")
    show(result, format_run_status(result))
