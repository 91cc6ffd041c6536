"""A run's counterpart in MLflow: finding or creating it, and its params, tags, description and first artifacts."""

import json
import time

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Param, RunInfo, RunTag
from mlflow.exceptions import MlflowException

from ...errors import KilnError
from ...recipes.syntax import flatten
from ...storage import files
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from .. import environment
from ..data import report, report_page
from ..tracking_record import TrackingRecord
from . import links, mlflow_store

_DESCRIPTION_TAG = "mlflow.note.content"
_MAX_PARAM_CHARS = 6000


def find(client: MlflowClient, uid: str, known_id: str | None) -> RunInfo | None:
    """Return the live MLflow run that is tagged with a run's uid: the known one, or else any in any experiment."""
    try:
        if known_id and (info := client.get_run(known_id).info).lifecycle_stage == "active":
            return info
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    page_token = None
    while True:
        page = client.search_experiments(max_results=200, page_token=page_token)
        ids = [experiment.experiment_id for experiment in page]
        if ids and (tagged := client.search_runs(ids, f"tags.`lmkiln.uid` = '{uid}'")):
            return tagged[0].info
        if not (page_token := page.token):
            return None


def create_named(
    client: MlflowClient, title: str, uid: str, experiment_name: str, started: float, workspace: Workspace
) -> RunInfo:
    """Create an MLflow run, and its experiment if need be."""
    experiment = client.get_experiment_by_name(experiment_name)
    if experiment and experiment.lifecycle_stage != "active":
        raise KilnError(
            f"the experiment {experiment_name!r} is deleted in MLflow: restore it there, "
            "or run with --set tracking.experiment=NEW"
        )
    if experiment:
        experiment_id = experiment.experiment_id
    else:
        location = None if environment.external_mlflow_uri() else mlflow_store.artifact_root(workspace)
        tags = {"mlflow.experimentKind": "custom_model_development"}
        experiment_id = client.create_experiment(experiment_name, location, tags)
    save_runs_view(client, experiment_id)
    info: RunInfo = client.create_run(experiment_id, int(started * 1000), {"lmkiln.uid": uid}, title).info
    return info


def save_runs_view(client: MlflowClient, experiment_id: str) -> None:
    """Give the experiment the view that `links.mlflow_runs` opens, unless it has it; a user may have changed it."""
    tag = f"mlflow.sharedViewState.{links.RUNS_VIEW}"
    if tag not in client.get_experiment(experiment_id).tags:
        columns = [f"metrics.`{name}`" for name in ("val/bits_per_byte", "val/loss", "val/bleu", "train/tokens")]
        state = json.dumps({"selectedColumns": columns})
        view = {"name": "Scores", "createdAt": int(time.time() * 1000), "state": state}
        client.set_experiment_tag(experiment_id, tag, json.dumps(view))


def _parent_tags(client: MlflowClient, run: Run) -> tuple[dict[str, str], str]:
    """Return the tags of a fork or a later stage, and a line of Markdown that links to the run that it comes from.

    MLflow's own tag for a parent would fold the fork away, out of the list and the charts.
    """
    parent = run.manifest.parent or run.manifest.after
    if parent is None:
        return {}, ""
    origin = f"{parent.name} at step {parent.step}"
    tag, words = ("lmkiln.forked_from", "A fork of") if run.manifest.parent else ("lmkiln.after", "The stage after")
    info = find(client, parent.uid, TrackingRecord.read(Workspace(run.store).run(parent.name)).run_id)
    if info is None or client.get_run(info.run_id).data.tags.get("lmkiln.uid") != parent.uid:
        return {tag: origin}, ""
    link = f"{words} [{report.escape_markdown(origin)}]({links.mlflow_run('', info.experiment_id, info.run_id)})"
    return {tag: origin, "lmkiln.parent_run_id": info.run_id}, link


def send_params(client: MlflowClient, run: Run, run_id: str, prefect_url: str | None) -> None:
    """Send the recipe as params, and the tags and description that link to the run's parent and its flow run.

    Params are immutable, so a changed key becomes the tag `now.KEY`.
    """
    logged = client.get_run(run_id).data
    tags, parent_link = _parent_tags(client, run)
    description = logged.tags.get(_DESCRIPTION_TAG, parent_link)  # a user may have edited it, so only the link changes
    if prefect_url:
        tags |= {"prefect.flow_run_id": links.flow_run_id(prefect_url), "prefect.url": prefect_url}
        if _DESCRIPTION_TAG in logged.tags and "prefect.url" in logged.tags:
            description = description.replace(logged.tags["prefect.url"], prefect_url)
        else:
            description = f"{description}\n\n[The flow run in Prefect]({prefect_url})".lstrip()
    if description:
        tags[_DESCRIPTION_TAG] = description

    params = []
    for key, value in flatten(run.recipe().model_dump(mode="json", exclude={"then"})).items():
        text = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_MAX_PARAM_CHARS]
        if key not in logged.params:
            params.append(Param(key, text))
        elif logged.params[key] != text or f"now.{key}" in logged.tags:
            tags[f"now.{key}"] = text
    client.log_batch(run_id, params=params, tags=[RunTag(key, value) for key, value in tags.items()])


def send_inputs(client: MlflowClient, run: Run, run_id: str) -> None:
    """Send each source as an MLflow dataset; and the data report, the recipe and the tokenizer as artifacts."""
    dataset = run.dataset()
    inputs = []
    for name, source in dataset.sources.items():
        profile = source.model_dump(include={"read", "dropped"}) | {
            split_name: {"documents": split.documents, "tokens": split.tokens}
            for split_name, split in source.splits.items()
        }
        origin = json.dumps({"uri": source.files[0].name, "files": len(source.files), "commit": source.commit})
        entity = Dataset(name, files.digest(source.model_dump())[:16], "local", origin, profile=json.dumps(profile))
        inputs.append(DatasetInput(entity, [InputTag("mlflow.data.context", "training")]))
    client.log_inputs(run_id, inputs)
    client.log_text(run_id, report.as_markdown(dataset), "data/report.md")
    page = report_page.read(dataset, run.recipe().task, Workspace(run.store))
    client.log_text(run_id, page, "data/report.html")
    client.log_artifact(run_id, str(run.dataset_file), "data")
    client.log_artifact(run_id, str(run.recipe_file))
    client.log_artifacts(run_id, str(run.fetch_tokenizer()), "tokenizer")
