"""The commands for work pools: `deploy` and `worker`."""

import shlex
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from ...deployments.deploy import DeployResult
from ...storage.workspace import Workspace
from ..output import Show, table


def deploy(args: Namespace, show: Show) -> None:
    """Register the recipe's flows as Prefect deployments."""
    from ...deployments.deploy import DeployOptions, deploy

    options = DeployOptions(**{field.name: getattr(args, field.name) for field in fields(DeployOptions)})
    result = deploy(Path(args.recipe), Workspace(args.workspace), args.set, options)
    show(result, format_deployments(result))


def worker(args: Namespace, show: Show) -> None:
    """Replace this process with a Prefect worker."""
    from ...deployments.worker import become_worker

    become_worker(Workspace(args.workspace), args.pool, args.limit)


def format_deployments(result: DeployResult) -> str:
    """Return a table of the deployments, and the command that starts a worker for each work pool."""
    schedule = f"at {result['cron']} ({result['timezone'] or 'UTC'})" if result["cron"] else ""
    rows = [
        [
            deployment["name"],
            f"on {deployment['pool_type']} pool {deployment['pool']}",
            schedule if flow_name == "refresh" else "",
        ]
        for flow_name, deployment in result["deployments"].items()
    ]
    pools = sorted({deployment["pool"] for deployment in result["deployments"].values()})
    hints = [f"Start a worker: lmkiln worker --pool {shlex.quote(pool)}" for pool in pools]
    started = [f"The flow run {result['flow_run']} is waiting for a worker."] if result["flow_run"] else []
    return "\n".join([table(rows), "", *started, *hints])
