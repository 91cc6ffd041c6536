"""The commands for work pools: `deploy` and `worker`. They import Prefect only once its variables are set."""

import shlex
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from ...flows.server.connection import configure_prefect
from ...recipes.schema import Recipe
from ...storage.workspace import Workspace
from ..output import Show, table


def deploy(args: Namespace, show: Show) -> None:
    """Register the recipe's flows as Prefect deployments, and show how to start their workers."""
    workspace = Workspace(args.workspace)
    recipe = Recipe.load(Path(args.recipe), args.set).fit_to_store()
    workspace.store.check_writable()
    configure_prefect(workspace)
    from ...deployments.deploy import DeployOptions, deploy

    options = DeployOptions(**{field.name: getattr(args, field.name) for field in fields(DeployOptions)})
    result = deploy(recipe, Path(args.recipe), list(args.set), workspace, options)

    schedule = {"refresh": f"at {result.cron} ({result.timezone or 'UTC'})" if result.cron else ""}
    rows = [
        [deployment.name, f"on {deployment.pool_type} pool {deployment.pool}", schedule.get(flow_name, "")]
        for flow_name, deployment in result.deployments.items()
    ]
    lines = [table(rows), ""]
    if result.flow_run:
        lines.append(f"The flow run {result.flow_run} is waiting for a worker.")
    for pool in sorted({deployment.pool for deployment in result.deployments.values()}):
        lines.append(f"Start a worker: lmkiln worker --pool {shlex.quote(pool)}")
    show(result, "\n".join(lines))


def worker(args: Namespace, show: Show) -> None:
    """Replace this process with a Prefect worker."""
    workspace = Workspace(args.workspace)
    configure_prefect(workspace)
    from ...deployments.worker import become_worker

    become_worker(workspace, args.pool, args.limit)
