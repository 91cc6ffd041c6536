"""`lmkiln repair`: making again what is damaged of a workspace's records, its runs' files and its two databases."""

import glob
from contextlib import nullcontext
from pathlib import Path

from pydantic import BaseModel

from ...errors import Damaged
from ...storage import files, links
from ...storage.formats import manifest
from ...storage.formats.export import CARD
from ...storage.lease import LeaseHeld
from ...storage.workspace import Workspace
from ..runs import held_out
from ..tracking import databases
from ..tracking.tracker import Tracker
from .verify import all_records, damage_beside_records, damaged_folders, folders_of_runs


class RepairReport(BaseModel):
    """The result of `lmkiln repair --json`."""

    set_aside: list[str]
    """The new paths of the damaged databases."""
    sent: list[str]
    """The runs that MLflow now has in full."""
    unsent: list[str]
    mended: list[str]
    """The damaged files that were derived again or restored from a copy, or that lmkiln can do without."""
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
    report.lost += [str(damage) for run in runs.values() for damage in damage_beside_records(run)]


def _restore_from_copies(folder: Path, workspace: Workspace) -> list[Path]:
    """Replace each bad file of a folder by any in the workspace that has the right hash. Return those restored."""
    listed = manifest.read(folder, manifest.Manifest)
    if listed is None:
        return []
    restored = []
    for name, _ in manifest.bad_files(folder, editable=CARD):
        entry, path = listed.files[name], folder / name
        namesakes = (own for own in workspace.root.rglob(glob.escape(path.name)) if own.is_file())
        copies = (own for own in namesakes if own.stat().st_size == entry.size and files.sha256(own) == entry.sha256)
        if copy := next(copies, None):
            path.parent.mkdir(exist_ok=True)
            staged = path.with_name(f".{path.name}.restored")
            links.link_or_copy(copy, staged, workspace.root)
            restored.append(staged.replace(path))
    return restored


def _mend_folders(workspace: Workspace, report: RepairReport) -> None:
    """Restore what can be of the files that the manifests of runs and bases list, and report the rest."""
    damaged = damaged_folders(folders_of_runs(workspace), workspace.store)
    for key in damaged:
        folder = workspace.store.fetch(key)
        if workspace.store.holds_whole_cache:  # in a bucket, the files here are only a working copy
            restored = _restore_from_copies(folder, workspace)
            report.mended += [path.relative_to(workspace.root).as_posix() for path in restored]
        if problem := manifest.find_corruption(folder, editable=CARD):
            report.lost.append(f"{workspace.location}/{key}: {problem}. {_way_out(key, workspace)}")


def _way_out(key: str, workspace: Workspace) -> str:
    """Return what the user can do about a damaged folder of a run, or a base."""
    match key.split("/"):
        case ["runs", name, "export"]:
            return workspace.run(name).export_way_out
        case ["runs", _, "checkpoints", _]:
            return "`lmkiln gc --yes` deletes it"
        case ["runs", name, *_]:
            return workspace.run(name).way_out
    return "Restore it from the model that its runs fine-tune"


def repair_workspace(workspace: Workspace) -> RepairReport:
    """Mend the records, set aside each damaged database, and send MLflow every run that it lacks."""
    dashboards = workspace.dashboards
    damaged = filter(databases.is_damaged, (dashboards.mlflow_database, dashboards.prefect_database))
    report = RepairReport(
        set_aside=[str(databases.set_aside(path)) for path in damaged], sent=[], unsent=[], mended=[], lost=[]
    )
    _mend_folders(workspace, report)
    _mend_records(workspace, report)
    for run in sorted(workspace.runs(), key=lambda run: run.manifest.created):
        if run.attempts():
            is_sent = Tracker(run, workspace, verify=True).try_to_send()
            names = report.sent if is_sent else report.unsent
            names.append(run.name)
    return report
