"""MLflow's model registry: a finished run's export becomes a version of a registered model."""

import re
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import mlflow
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, RunInfo
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ParamSchema, ParamSpec

from ...recipes.model import PretrainedConfig
from ...recipes.training import SamplingConfig
from ...storage import files
from ...storage.formats import manifest
from ...storage.formats.export import CARD
from ...storage.formats.interface import Interface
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
_INFERENCE_PACKAGES = ("mlflow", "torch", "numpy", "pyarrow", "pydantic", "PyYAML", "safetensors", "tokenizers")
_MAIN_SCORE = re.compile(r"\w+/\w+|final/.*|bench/.*/(accuracy|accuracy_norm|stderr)")


def register(client: MlflowClient, run: Run, mlflow_run_id: str) -> int:
    """Register the run's export, and return its version's number. It is safe to repeat after a failure at any point."""
    name = run.model_name
    verdict = Verdict.read(run)
    if versions := client.search_model_versions(f"run_id = '{mlflow_run_id}'"):
        number = versions[0].version
    else:
        log_model(client, run, mlflow_run_id)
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
    """Return the main scores, for the list of versions, and then the model card up to its settings."""
    headline = ", ".join(f"{name} {scores[name]:.3f}" for name in ("test/bleu", "val/bits_per_byte") if name in scores)
    card = (run.fetch_export() / CARD).read_text(encoding="utf-8")
    body = model_card.AFTER_THE_DATA.split(card.partition("\n---\n")[2])[0]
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


def _parameters(export_dir: Path) -> ParamSchema:
    """Return what a request may set, with the model's own defaults."""
    defaults = SamplingConfig(**Interface.read(export_dir).sampling).model_dump() | {"max_tokens": 0}
    numbers = [ParamSpec(key, "long" if isinstance(own, int) else "double", own) for key, own in defaults.items()]
    return ParamSchema([*numbers, ParamSpec("system", "string", ""), ParamSpec("stop", "string", [], (-1,))])


def log_model(client: MlflowClient, run: Run, mlflow_run_id: str) -> None:
    """Package the export, with the base of any adapters, as a pyfunc model: the MLflow run's artifact `model`."""
    export_dir = run.fetch_export()
    manifest.require_intact(export_dir, run.export_way_out, editable=CARD)
    config = run.recipe().model
    artifacts = {"export": export_dir}
    packages = list(_INFERENCE_PACKAGES)
    if isinstance(config, PretrainedConfig):
        packages += ["transformers", "accelerate"]
        if config.lora:
            artifacts["base"] = run.fetch_init_model()
            packages += ["peft", "bitsandbytes"] if config.quantize else ["peft"]
    with (
        tempfile.TemporaryDirectory(dir=run.folder, prefix=".model-") as staging_dir,
        warnings.catch_warnings(record=True),  # MLflow's advice on signatures overrides any filter
    ):
        artifacts["code"] = _pack_inference_code(Path(staging_dir))
        mlflow.pyfunc.save_model(
            f"{staging_dir}/model",
            python_model=str(Path(__file__).with_name("pyfunc_model.py")),
            artifacts={name: path.as_uri() for name, path in artifacts.items()},
            # With a schema for the input, MLflow would make a table of a conversation, with a row for each turn.
            signature=ModelSignature(params=_parameters(export_dir)),
            pip_requirements=[f"{package}=={version(package).split('+')[0]}" for package in packages],
        )
        with mlflow_store.uploading(Path(staging_dir)):
            if earlier := mlflow_store.local_artifacts(client, mlflow_run_id, Workspace(run.store)):
                files.remove(earlier / "model")  # its files may be links, and MLflow writes in place
            client.log_artifacts(mlflow_run_id, f"{staging_dir}/model", "model")


def _pack_inference_code(folder: Path) -> Path:
    """Zip as much of this package as inference needs, and return the archive's path.

    The copy is named after its content, so that it can be imported beside lmkiln, and beside another model's copy.
    """
    package_dir = Path(__file__).parents[2]
    paths = [package_dir / "errors.py", package_dir / "version.py"]
    paths += sorted(path for name in ("modeling", "storage", "recipes") for path in (package_dir / name).rglob("*.py"))
    name = f"lmkiln_{files.digest(list(map(files.sha256, paths)))[:12]}"
    with ZipFile(folder / f"{name}.zip", "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        archive.writestr(f"{name}/__init__.py", "")
        for path in paths:
            archive.write(path, f"{name}/{path.relative_to(package_dir)}")
    return folder / f"{name}.zip"
