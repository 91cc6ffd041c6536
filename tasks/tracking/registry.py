"""MLflow's model registry: a finished run's export becomes a version of a registered model."""

import re
import shutil
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import mlflow
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, RunInfo
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from ...recipes.training import SamplingConfig
from ...storage import files
from ...storage.formats import manifest
from ...storage.formats.export import NATIVE, ExportManifest
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..export import model_card
from ..runs.exported import Exported
from ..runs.lineage import Verdict
from ..tracking_record import promoted_at
from . import mlflow_store

CHAMPION = "champion"
"""The alias of the version to use: the first, until a refresh or `lmkiln promote` replaces it."""
_MAX_DESCRIPTION_CHARS = 5000
_MAIN_SCORE = re.compile(r"\w+/\w+|final/.*|bench/.*/(accuracy|accuracy_norm|stderr)")


def register(client: MlflowClient, run: Run, mlflow_run_id: str) -> int:
    """Register the run's export, and return its version's number. It is safe to repeat after a failure at any point."""
    name = run.model_name
    verdict = Verdict.read(run)
    if versions := client.search_model_versions(f"run_id = '{mlflow_run_id}'"):
        number = versions[0].version
    else:
        _log_model(client, run, mlflow_run_id)
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        scores = Exported.read(run).metrics
        scores = {metric: value for metric, value in scores.items() if _MAIN_SCORE.fullmatch(metric)}
        tags = {"lmkiln.run": run.name} | {metric: f"{value:.4f}" for metric, value in scores.items()}
        if verdict:
            tags |= {"lmkiln.promoted": str(verdict.promoted), "lmkiln.reason": verdict.reason}
        info = client.get_run(mlflow_run_id).info
        _list_among_models(client, run, info, scores)
        source = f"{info.artifact_uri}/model"
        description = _description(run, scores)
        number = client.create_model_version(name, source, mlflow_run_id, tags, description=description).version
    champion = Workspace(run.store).champion(name)
    # A first run that is sent late must not take the alias from a version that somebody has chosen since.
    alias_is_free = CHAMPION not in client.get_registered_model(name).aliases
    if champion and champion.name == run.name and (verdict or run.manifest.stage or promoted_at(run) or alias_is_free):
        client.set_registered_model_alias(name, CHAMPION, number)
    return int(number)


def _description(run: Run, scores: dict[str, float]) -> str:
    """Return the main scores, for the list of versions, and then the model card up to its recipe."""
    headline = ", ".join(f"{name} {scores[name]:.3f}" for name in ("test/bleu", "val/bits_per_byte") if name in scores)
    card = (run.fetch_export() / model_card.NAME).read_text(encoding="utf-8")
    body = card.partition("\n---\n")[2].partition("\n## Recipe\n")[0]
    return f"{headline}\n{body}".strip()[:_MAX_DESCRIPTION_CHARS]


def _list_among_models(client: MlflowClient, run: Run, info: RunInfo, scores: dict[str, float]) -> None:
    """Give the run an entry, with its scores, on MLflow's Models page.

    The entry is of the kind that holds no files, since those stay among the run's artifacts.
    """
    name = re.sub(r"""[/:.%"']""", "-", run.name)  # what MLflow forbids here
    listed = client.search_logged_models([info.experiment_id], f"source_run_id = '{info.run_id}'")
    tags = {"mlflow.model.isExternal": "true", "lmkiln.files": f"runs:/{info.run_id}/model"}
    model = listed[0] if listed else client.create_logged_model(info.experiment_id, name, info.run_id, tags)
    if not model.metrics:
        client.log_outputs(info.run_id, [LoggedModelOutput(model.model_id, run.total_steps)])
        # With the log's own step and time, these repeat values that the run has, and add no point to its curves.
        metrics = {
            metric: Metric(metric, value, int(entry["time"] * 1000), entry["step"], model.model_id)
            for entry in run.metrics.backwards()
            for metric, value in scores.items()
            if entry.get(metric) == value
        }
        client.log_batch(info.run_id, list(metrics.values()))
    client.finalize_logged_model(model.model_id, "READY")


def _log_model(client: MlflowClient, run: Run, mlflow_run_id: str) -> None:
    """Package the export, with the base of any adapters, as a pyfunc model: the MLflow run's artifact `model`."""
    defaults = SamplingConfig().model_dump(exclude={"seed"})
    params = [ParamSpec(key, "long" if isinstance(value, int) else "double", value) for key, value in defaults.items()]
    text_schema = Schema([ColSpec("string")])
    export_dir = run.fetch_export()
    artifacts = {"export": export_dir}
    packages = ["mlflow", "torch", "transformers"]
    code_paths = None
    with (
        tempfile.TemporaryDirectory(dir=run.folder, prefix=".model-") as staging_dir,
        warnings.catch_warnings(record=True),  # MLflow's advice on signatures overrides any filter
    ):
        if run.has_adapters():
            artifacts["base"] = run.fetch_init_model()
            packages += ["peft", "bitsandbytes"] if getattr(run.recipe().model, "quantize", None) else ["peft"]
        elif manifest.require(export_dir, ExportManifest).architecture == NATIVE:  # transformers cannot load it
            packages += ["pyarrow", "pydantic", "PyYAML", "safetensors", "tokenizers"]
            code_paths = [_copy_inference_code(Path(staging_dir, "lmkiln"))]
        mlflow.pyfunc.save_model(
            f"{staging_dir}/model",
            python_model=str(Path(__file__).with_name("pyfunc_model.py")),
            artifacts={name: folder.as_uri() for name, folder in artifacts.items()},
            code_paths=code_paths,
            signature=ModelSignature(text_schema, text_schema, ParamSchema(params)),
            pip_requirements=[f"{package}=={version(package).split('+')[0]}" for package in packages],
        )
        with mlflow_store.uploading(Path(staging_dir)):
            if earlier := mlflow_store.local_artifacts(client, mlflow_run_id, Workspace(run.store)):
                files.remove(earlier / "model")  # its files may be links, and MLflow writes in place
            client.log_artifacts(mlflow_run_id, f"{staging_dir}/model", "model")


def _copy_inference_code(folder: Path) -> str:
    """Copy as much of this package as `lmkiln.load` needs into `folder`, and return that path."""
    package_dir = Path(__file__).parents[2]
    for name in ("modeling", "storage", "recipes"):
        shutil.copytree(package_dir / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("__init__.py", "errors.py", "version.py"):
        shutil.copyfile(package_dir / name, folder / name)
    return str(folder)
