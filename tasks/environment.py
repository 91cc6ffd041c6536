"""Environment variables: the settings that keep libraries from calling home, and the MLflow store in use."""

import os
import re

from ..errors import InputError

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
"""Prefect, MLflow and the Hub's client read these when they are imported."""

_DATABRICKS = re.compile(  # MLflow's names for it, or a workspace's address
    r"databricks(-uc)?(://|$)|https?://[^/]*\.(databricks\.com|azuredatabricks\.net)(:\d+)?([/?]|$)", re.I
)


def set_defaults(defaults: dict[str, str] = NO_TELEMETRY) -> None:
    """Set variables for this process and those that it starts. What the user has set stays."""
    os.environ.update(defaults | dict(os.environ))


def external_mlflow_uri() -> str | None:
    """Return the MLflow store that the user has configured, or None to use the workspace's own."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def require_supported_mlflow() -> None:
    """Refuse Databricks, which would take the metrics and then, after all the training, not the model."""
    names = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI") if external_mlflow_uri() else ()
    for name in names:
        if _DATABRICKS.match(os.environ.get(name, "")):
            raise InputError(
                f"{name} names Databricks, whose rules for experiments, model names and signatures lmkiln does not "
                "follow. Name a plain MLflow server, or unset it to keep MLflow in the workspace"
            )


def mlflow_store_name() -> str:
    """Return a name for the MLflow store in use: its URI without any password, or `workspace`."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", external_mlflow_uri() or "workspace")
