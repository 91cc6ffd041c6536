"""Studies in MLflow: the parent run of their trials, and a real run beside its forecast."""

import logging
import tempfile
import time
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric

from ...recipes.fields import JsonDict
from ...storage import files
from ...storage.run.folder import Run
from ...storage.run.study import ForecastReport, Study, forecast_id
from ...storage.workspace import Workspace
from . import charts, links, mlflow_run, mlflow_store

log = logging.getLogger(__name__)

_REPORT_TAG = "lmkiln.report"


def send_study(study: Study, workspace: Workspace) -> str | None:
    """Bring the study's MLflow run up to date, and return its id. It never raises."""
    try:
        return open_study(mlflow_store.connect(workspace), study, workspace)
    except Exception as error:  # whatever it is, the folder has the record, and the same command sends it
        log.warning("MLflow is not up to date with %s: %s", study.name, links.without_password(str(error))[:300])
        return None


def open_study(client: MlflowClient, study: Study, workspace: Workspace) -> str | None:
    """Find or create the study's MLflow run, send its report if that is new, and return its id."""
    manifest = study.manifest()
    if manifest is None:
        return None
    info = mlflow_run.find(client, manifest.uid, None) or mlflow_run.create_named(
        client, manifest.title, manifest.uid, manifest.experiment, manifest.created, workspace
    )
    run_id = str(info.run_id)
    report = study.report.read()
    if report and client.get_run(run_id).data.tags.get(_REPORT_TAG) != files.digest(report):
        client.log_dict(run_id, report, "report.json")
        _log_png(client, run_id, study.chart() or b"", "chart.png")
        client.set_tag(run_id, "lmkiln.verdict", report["verdict"])
        client.set_terminated(run_id)
        client.set_tag(run_id, _REPORT_TAG, files.digest(report))
    return run_id


def _log_png(client: MlflowClient, run_id: str, png: bytes, name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(png)
        client.log_artifact(run_id, str(Path(folder, name)))


def forecast_of(run: Run) -> JsonDict | None:
    """Return the report of a forecast for the run's recipe and data, if there is one with a prediction."""
    written = {key: run.manifest.given[key] for key in run.manifest.written if key in run.manifest.given}
    reports = (study.report.read() for study in Study.forecasts(run.store, forecast_id(written, run.dataset())))
    return next((report for report in reports if report and report["bits_per_byte"]), None)


def send_forecast(client: MlflowClient, run: Run, run_id: str, stored: JsonDict) -> None:
    """Show a finished run against the report that `forecast_of` gave: as metrics at its last step, and as a chart."""
    report = ForecastReport(**stored)
    assert report.bits_per_byte is not None
    predicted, low, high = report.bits_per_byte.value, report.bits_per_byte.low, report.bits_per_byte.high
    real = run.latest_metrics()["val/bits_per_byte"]
    values = {"bits_per_byte": predicted, "low": low, "high": high, "error": predicted / real - 1}
    now = int(time.time() * 1000)
    metrics = [Metric(f"forecast/{name}", value, now, run.total_steps) for name, value in values.items()]
    client.log_batch(run_id, metrics)
    _log_png(client, run_id, charts.forecast(report, real), "forecast.png")
    log.info("%s has %.3f bits per byte; its forecast was %.3f (%.3f to %.3f)", run.name, real, predicted, low, high)
