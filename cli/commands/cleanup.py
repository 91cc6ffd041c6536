"""The commands that free disk: `gc` and `delete`."""

from argparse import Namespace

from rich.filesize import decimal

from ...errors import KilnError
from ...storage.run.study import Study
from ...storage.workspace import Workspace
from ...tasks.manage.delete import delete_run, delete_study
from ...tasks.manage.gc import GcReport, collect
from ..output import Show, table


def gc(args: Namespace, show: Show) -> int:
    """List what no run needs; with `--yes`, delete it. The exit status says whether damage is left."""
    report = collect(
        Workspace(args.workspace),
        delete=args.yes,
        verify=args.verify,
        keep_days=args.keep_days,
        keep_checkpoints=args.keep_checkpoints,
    )
    show(report, format_gc_report(report))
    removed = {item.path for item in report.items} if args.yes else set()
    return KilnError.exit_status if report.damaged.keys() - removed else 0


def delete(args: Namespace, show: Show) -> None:
    """List a run's or a study's files; with `--yes`, delete them."""
    workspace = Workspace(args.workspace)
    studies = {study.name: study for study in Study.all(workspace.store)}
    if args.run in studies and not workspace.run(args.run).exists():
        report = delete_study(studies[args.run], workspace, delete=args.yes)
    else:
        report = delete_run(workspace.existing_run(args.run), workspace, delete=args.yes)
    show(report, format_gc_report(report))


def format_gc_report(report: GcReport) -> str:
    """Return what `gc` deleted or could delete, with sizes and reasons."""
    rows = [[decimal(item.bytes), item.path, item.reason] for item in report.items]
    outcome = "deleted" if report.deleted else "can go; --yes deletes it"
    totals = [f"{decimal(report.bytes)} {outcome}"] if rows else []
    if (old := report.history) and old.flow_runs:
        totals.append(
            f"Prefect's history from over {old.keep_days:,} day(s) ago, {old.flow_runs:,} flow run(s) with "
            f"{old.task_runs:,} task run(s), {'was deleted' if report.deleted else outcome}. "
            f"Its database takes {decimal(old.database_bytes)}"
        )
    total = "\n".join(totals) or "There is nothing to delete"
    damage = [f"damaged: {path}: {why}" for path, why in report.damaged.items()]
    return "\n".join(filter(None, [table(rows, right=[0]), total, *damage, *report.notes]))
