"""The addresses of pages in the MLflow and Prefect UIs."""

import re

RUNS_VIEW = "lmkiln"
"""The key of the saved view that lists runs with their scores. A URL alone cannot choose columns."""
# Without it, MLflow 3 opens its pages for chat traces.
_TRAINING_VIEW = "workflowType=machine_learning"


def without_password(text: str) -> str:
    """Return a URL, or a message that may hold some, without user names and passwords."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def mlflow_run(ui_url: str, experiment_id: str, run_id: str) -> str:
    return f"{ui_url.rstrip('/')}/#/experiments/{experiment_id}/runs/{run_id}/model-metrics?{_TRAINING_VIEW}"


def mlflow_runs(ui_url: str, experiment_id: str) -> str:
    """Return the list of an experiment's runs, with their scores."""
    return f"{ui_url.rstrip('/')}/#/experiments/{experiment_id}/runs?{_TRAINING_VIEW}&viewStateShareKey={RUNS_VIEW}"


def prefect_flow_run(ui_url: str, flow_run_id: str) -> str:
    """Return a flow run's page. A self-hosted server has its current UI under `/v2`."""
    base = without_password(ui_url).rstrip("/")
    current = "" if base.endswith("/v2") or "/account/" in base else "/v2"
    return f"{base}{current}/runs/flow-run/{flow_run_id}"


def flow_run_id(page_url: str) -> str:
    return page_url.rpartition("/")[2]
