"""`lmkiln repair`: replacing a workspace's damaged MLflow or Prefect database."""

from pydantic import BaseModel

from ...storage.workspace import Workspace
from ..tracking import databases
from ..tracking.tracker import Tracker


class RepairReport(BaseModel):
    """The result of `lmkiln repair --json`."""

    set_aside: list[str]
    """The new paths of the damaged databases."""
    sent: list[str]
    """The runs that MLflow now has in full."""
    unsent: list[str]


def repair_databases(workspace: Workspace) -> RepairReport:
    """Set aside each damaged database, and send MLflow every run that it lacks. Prefect's history starts afresh."""
    dashboards = workspace.dashboards
    damaged = filter(databases.is_damaged, (dashboards.mlflow_database, dashboards.prefect_database))
    report = RepairReport(set_aside=[str(databases.set_aside(path)) for path in damaged], sent=[], unsent=[])
    for run in sorted(workspace.runs(), key=lambda run: run.manifest.created):
        if run.attempts():
            is_sent = Tracker(run, workspace).try_to_send()
            names = report.sent if is_sent else report.unsent
            names.append(run.name)
    return report
