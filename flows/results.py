"""The TypedDicts that flows return, where that is more than a run's status. Commands print them under `--json`."""

from ..storage.formats.dataset import Dataset
from ..storage.run.folder import Run
from ..storage.workspace import Workspace
from ..tasks.data import report, report_page
from ..tasks.data.prepare import JobStatus
from ..tasks.data.report import DataReport
from ..tasks.runs.lineage import RefreshOutcome
from ..tasks.runs.status import RunStatus, describe


class PrepareResult(DataReport):
    """The data report, and which of the data stage's jobs were cached."""

    stages: list[JobStatus]
    dataset: str
    """The prepared dataset's id, to pass to the `train` flow."""
    report: str
    """The path of the report as a page."""


def prepare_result(jobs: list[JobStatus], dataset: Dataset, task: str, workspace: Workspace) -> PrepareResult:
    return {
        "stages": jobs,
        "dataset": workspace.save_dataset(dataset),
        "report": str(report_page.save(dataset, task, workspace)),
        **report.as_json(dataset, workspace.store),
    }


class RunResult(RunStatus):
    """The status of the last stage's run."""

    earlier: list[RunStatus]
    """Those of the stages before it."""


def run_result(runs: list[Run]) -> RunResult:
    return {**describe(runs[-1]), "earlier": [describe(run) for run in runs[:-1]]}


class RefreshResult(RunStatus):
    """A refresh's outcome, with the status of the new run or, if none was started, of the model's best run so far."""

    refresh: RefreshOutcome
    then: list[RunStatus]
    """Those of the later stages that start from the champion."""


class ForkResult(RunStatus):
    """The status of a new fork."""

    recipe: str
    """The path of its recipe file."""
