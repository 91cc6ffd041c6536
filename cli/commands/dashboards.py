"""The commands for the Prefect and MLflow servers: `ui` and `repair`."""

from argparse import Namespace
from contextlib import suppress

from ...errors import InputError, Interrupted, KilnError
from ...flows.server.processes import running_uis
from ...flows.server.ui import serve
from ...storage.workspace import Workspace
from ...tasks.manage.repair import repair_workspace
from ..output import Show


def ui(args: Namespace, show: Show) -> None:
    """Serve the Prefect and MLflow UIs until interrupted."""

    def show_urls(urls: dict[str, str]) -> None:
        show(urls, f"Prefect  {urls['prefect']}\nMLflow   {urls['runs']}")

    with suppress(Interrupted):  # the usual way to end it
        serve(Workspace(args.workspace), args.host, args.prefect_port, args.mlflow_port, show_urls)


def repair(args: Namespace, show: Show) -> int:
    """Mend damaged records and databases, and fill MLflow from the runs."""
    workspace = Workspace(args.workspace)
    if running_uis(workspace):
        raise InputError("`lmkiln ui` has the databases open; end it first")
    report = repair_workspace(workspace)
    lines = [f"A damaged database is now {path}" for path in report.set_aside] or ["No database is damaged"]
    lines += [f"{key} was damaged, and is mended" for key in report.mended]
    lines += report.lost
    lines.append(f"MLflow has {len(report.sent)} run(s) in full")
    lines += [f"It still lacks some of {name}" for name in report.unsent]
    show(report, "\n".join(lines))
    return KilnError.exit_status if report.unsent or report.lost else 0
