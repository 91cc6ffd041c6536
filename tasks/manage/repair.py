"""`lmkiln repair`: making again what is damaged of a workspace's records, and of its two databases."""

from contextlib import nullcontext

from pydantic import BaseModel

from ...errors import Damaged
from ...storage.lease import LeaseHeld
from ...storage.workspace import Workspace
from ..runs import held_out
from ..tracking import databases
from ..tracking.tracker import Tracker
from .verify import all_records, damage_to_text_files


class RepairReport(BaseModel):
    """The result of `lmkiln repair --json`."""

    set_aside: list[str]
    """The new paths of the damaged databases."""
    sent: list[str]
    """The runs that MLflow now has in full."""
    unsent: list[str]
    mended: list[str]
    """The damaged records that were derived again, or that lmkiln can do without."""
    lost: list[str]
    """A message for each damaged file that is left, with the way out."""


def _mend_records(workspace: Workspace, report: RepairReport) -> None:
    """Derive each damaged record again, under the lease of its run, and report those that cannot be."""
    runs = {run.key: run for run in workspace.all_runs()}
    for record in all_records(workspace):
        if (damage := record.find_damage()) is None:
            continue
        run = runs.get("/".join(record.key.split("/")[:2]))
        try:
            with run.lease.hold() if run else nullcontext():
                if run and record.key == run.held_out.key:
                    record.write(held_out.kept_by(run))
                elif not record.mend():
                    raise damage
            report.mended.append(record.key)
        except (Damaged, LeaseHeld) as error:
            report.lost.append(str(error))
    report.lost += [str(damage) for run in runs.values() for damage in damage_to_text_files(run)]


def repair_workspace(workspace: Workspace) -> RepairReport:
    """Mend the records, set aside each damaged database, and send MLflow every run that it lacks."""
    dashboards = workspace.dashboards
    damaged = filter(databases.is_damaged, (dashboards.mlflow_database, dashboards.prefect_database))
    report = RepairReport(
        set_aside=[str(databases.set_aside(path)) for path in damaged], sent=[], unsent=[], mended=[], lost=[]
    )
    _mend_records(workspace, report)
    for run in sorted(workspace.runs(), key=lambda run: run.manifest.created):
        if run.attempts():
            is_sent = Tracker(run, workspace, verify=True).try_to_send()
            names = report.sent if is_sent else report.unsent
            names.append(run.name)
    return report
