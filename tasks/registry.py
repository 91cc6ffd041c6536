"""A finished run's export as a version of a registered model."""

import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from ..recipes.training import Sampling
from ..storage.run import Run

if TYPE_CHECKING:
    from mlflow import MlflowClient

CHAMPION = "champion"


def model_name(run: Run) -> str:
    return str(run.pinned.get("model_name", run.name))


def register(client: "MlflowClient", run: Run, mlflow_run_id: str) -> int:
    """Safe to repeat after a failure at any point. Returns the version's number."""
    from mlflow.exceptions import MlflowException

    name = model_name(run)
    versions = client.search_model_versions(f"run_id = '{mlflow_run_id}'")
    if versions:
        number = versions[0].version
    else:
        _log_model(client, run, mlflow_run_id)
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        source = f"{client.get_run(mlflow_run_id).info.artifact_uri}/model"
        number = client.create_model_version(name, source, mlflow_run_id, tags={"lmkiln.run": run.name}).version
    if CHAMPION not in client.get_registered_model(name).aliases:
        client.set_registered_model_alias(name, CHAMPION, number)
    return int(number)


def _log_model(client: "MlflowClient", run: Run, mlflow_run_id: str) -> None:
    import mlflow.pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    defaults = Sampling().model_dump(exclude={"seed"})
    params = [ParamSpec(key, "long" if isinstance(value, int) else "double", value) for key, value in defaults.items()]
    text = Schema([ColSpec("string")])
    with tempfile.TemporaryDirectory(dir=run.folder, prefix=".model-") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # advice on other ways to give the signature
        mlflow.pyfunc.save_model(
            f"{scratch}/model",
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={"export": run.export.as_uri()},
            signature=ModelSignature(text, text, ParamSchema(params)),
            pip_requirements=[
                f"{package}=={version(package).split('+')[0]}" for package in ("mlflow", "torch", "transformers")
            ],
        )
        client.log_artifacts(mlflow_run_id, f"{scratch}/model", "model")
