"""Registering a recipe's flows on work pools."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule
from pydantic import BaseModel

from ..errors import InputError, KilnError
from ..flows import pipeline
from ..flows.server import connection
from ..flows.stored_recipe import store_recipe
from ..recipes import limited_yaml
from ..recipes.fields import JsonDict
from ..recipes.schema import Recipe
from ..storage import files
from ..storage.workspace import Workspace
from ..tasks import environment
from ..tasks.data.read.streams import is_remote
from . import automations
from .needs import RecipeNeeds
from .pools import BANNED_IN_NAMES, Job, Pool

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeployOptions:
    """The options of `lmkiln deploy`, by their names there."""

    pool: str
    data_pool: str | None = None
    cron: str | None = None
    timezone: str | None = None
    image: str | None = None
    pool_type: str | None = None
    job_variable: Sequence[str] = ()
    notify: str | None = None
    now: bool = False


class Deployment(BaseModel):
    """One flow's deployment. `name` is `FLOW/RECIPE`, as Prefect's commands take it."""

    name: str
    id: str
    pool: str
    pool_type: str


class DeployResult(BaseModel):
    """The result of `lmkiln deploy`."""

    deployments: dict[str, Deployment]
    """By the flow's name."""
    cron: str | None
    timezone: str | None
    automations: list[str]
    flow_run: str | None
    """The id of the flow run that `--now` started."""
    warnings: list[str]


def deploy(
    recipe: Recipe, path: Path, overrides: list[str], workspace: Workspace, options: DeployOptions
) -> DeployResult:
    """Create or replace the four deployments of the recipe that `path` and `overrides` give, and the automations.

    `train` runs on the pool; the others on the data pool, if there is one. The schedule is that of `refresh`. An
    earlier schedule or notice that is not given again is removed. A refusal changes nothing.
    """
    _check_image(options, workspace)
    environment.require_supported_mlflow()
    variables = _job_variables(options)
    if options.image and "gpus" not in variables and len({stage.compute.devices for stage in recipe.stages()}) > 1:
        raise InputError(
            "the stages differ in compute.devices, and their containers are alike: give --job-variable gpus=N"
        )
    schedules = _schedules(options)
    name = _deployment_name(recipe)
    local_paths = [local for local in _local_paths(recipe) if not workspace.store.is_shared(local)]
    with connection.connected(workspace), get_client(sync_client=True) as client:
        train_pool, data_pool = _find_pools(client, options, variables, needs_local_files=bool(local_paths))
        warnings = _check_local_paths(local_paths, data_pool)
        block_id = automations.find_block(client, options.notify) if options.notify else None
        needs, unknown_needs = _estimate_needs(recipe, workspace, [train_pool, data_pool])
        warnings += unknown_needs

        stored = store_recipe(path, recipe, workspace)
        train_pool.save(client)
        if data_pool is not train_pool:
            data_pool.save(client)
        installed = automations.install_restarts(client)  # before any schedule, since a server may refuse them
        deployments = {}
        for flow_name in ("prepare", "train", "pipeline", "refresh"):
            pool = train_pool if flow_name == "train" else data_pool
            parameters = {"recipe": stored, "workspace": workspace.location, "overrides": overrides}
            if flow_name in ("pipeline", "refresh") and pool is not train_pool:
                parameters["train_deployment"] = f"train/{name}"
            trains = pool is train_pool and flow_name != "prepare"
            job = Job(options.image, recipe.compute if trains else None, prepares=flow_name != "train", needs=needs)
            deployments[flow_name] = _create_deployment(
                client,
                flow_name,
                name,
                pool,
                parameters=parameters,
                schedules=schedules if flow_name == "refresh" else [],
                job_variables=pool.job_variables(job, variables),
            )
        # Where `train` has a pool of its own, the flow run that waits for it fails too, with the same cause.
        watched = [deployment.id for deployment in deployments.values() if deployment.pool == data_pool.name]
        installed += automations.install_notices(client, name, block_id, watched)
        first_flow = deployments["refresh" if options.cron else "pipeline"]
        flow_run = str(client.create_flow_run_from_deployment(UUID(first_flow.id)).id) if options.now else None
    for warning in warnings:
        log.warning("%s", warning)
    return DeployResult(
        deployments=deployments,
        cron=options.cron,
        timezone=options.timezone,
        automations=installed,
        flow_run=flow_run,
        warnings=warnings,
    )


def deploy_for_study(recipe: Recipe, workspace: Workspace, options: DeployOptions) -> str:
    """Deploy `train` alone on the pool, for the runs of the recipe's sweeps and forecasts. Return its name."""
    _check_image(options, workspace)
    variables = _job_variables(options)
    if not connection.server_is_up(workspace):
        raise InputError("--pool needs the Prefect server of its workers: set PREFECT_API_URL, or start `lmkiln ui`")
    with connection.connected(workspace), get_client(sync_client=True) as client:
        pool, _ = _find_pools(client, options, variables, needs_local_files=False)
        pool.save(client)
        automations.install_restarts(client)
        needs, warnings = _estimate_needs(recipe, workspace, [pool])
        for warning in warnings:
            log.warning("%s", warning)
        variables = pool.job_variables(Job(options.image, recipe.compute, prepares=False, needs=needs), variables)
        name = f"{_deployment_name(recipe)} trials"
        return _create_deployment(client, "train", name, pool, job_variables=variables).name


def _estimate_needs(recipe: Recipe, workspace: Workspace, pools: list[Pool]) -> tuple[RecipeNeeds | None, list[str]]:
    """Return the recipe's needs, if one of the pools takes requests for them; or a warning if they are unknown."""
    if not any(pool.kind == "kubernetes" for pool in pools):
        return None, []
    try:
        return RecipeNeeds(recipe, workspace), []
    except KilnError as error:
        advice = "give the job variables memory_request and disk_request"
        return None, [f"the Jobs' memory and disk cannot be estimated here, so {advice}: {error}"]


def _deployment_name(recipe: Recipe) -> str:
    name = recipe.name
    return f"{files.slug(name)}-{files.digest(name)[:4]}" if re.search(BANNED_IN_NAMES, name) else name


def _create_deployment(client: SyncPrefectClient, flow_name: str, name: str, pool: Pool, **settings: Any) -> Deployment:
    """Create or replace one flow's deployment. The `settings` are those of Prefect's `create_deployment`."""
    flow = getattr(pipeline, flow_name)
    schema = flow.parameters.model_dump_for_openapi() | {"definitions": {}}
    # A deployment takes its recipe as a path, never as a Recipe.
    schema["properties"]["recipe"] = {"title": "recipe", "type": "string", "position": 0}
    deployment_id = client.create_deployment(
        client.create_flow(flow),
        name,
        entrypoint=f"{pipeline.__name__}.{flow_name}",
        description=flow.description,
        work_pool_name=pool.name,
        parameter_openapi_schema=schema,
        tags=[automations.TAG],
        **settings,
    )
    return Deployment(name=f"{flow_name}/{name}", id=str(deployment_id), pool=pool.name, pool_type=pool.kind)


def _check_image(options: DeployOptions, workspace: Workspace) -> None:
    if options.image is None:
        if options.pool_type:
            raise InputError("--pool-type goes with --image")
    elif not re.fullmatch(r"\w[\w./:@-]*", options.image, re.A):
        raise InputError(f"--image: {options.image!r} is not an image's name, such as registry.example/lmkiln:1")
    elif need := workspace.store.unfit_for("container"):
        raise InputError(f"--image needs {need}")


def _job_variables(options: DeployOptions) -> JsonDict:
    """Return the user's job variables. Those that lmkiln computes with are checked."""
    variables: JsonDict = dict(map(_parse_job_variable, options.job_variable))
    gpus = variables.get("gpus", 0)
    if gpus != "auto" and not (isinstance(gpus, int) and gpus >= 0):
        raise InputError(f"--job-variable: gpus is a number or `auto`, not {gpus!r}")
    if not re.fullmatch(r"\d*\.?\d+", str(variables.get("env", {}).get("LMKILN_SCRATCH_GB", 1))):
        raise InputError("--job-variable: LMKILN_SCRATCH_GB in `env` is a number of gigabytes, such as 50")
    return variables


def _parse_job_variable(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    with suppress(limited_yaml.InvalidYAML):
        parsed = limited_yaml.load(value, f"--job-variable {name}")
        if equals and (isinstance(parsed, dict) or name not in ("env", "container_create_kwargs")):
            return name, parsed
    raise InputError(f"--job-variable: write {name} as NAME=VALUE with a YAML value, such as 'env={{A: b}}'")


def _schedules(options: DeployOptions) -> list[DeploymentScheduleCreate]:
    if not options.cron:
        if options.timezone:
            raise InputError("--timezone goes with --cron")
        return []
    try:
        return [DeploymentScheduleCreate(schedule=CronSchedule(cron=options.cron, timezone=options.timezone))]
    except ValueError:
        given = f"--cron {options.cron!r} in {options.timezone or 'UTC'}"
        raise InputError(f"{given} is not a schedule; try '0 2 * * *' in Europe/Paris") from None


def _find_pools(
    client: SyncPrefectClient, options: DeployOptions, variables: JsonDict, needs_local_files: bool
) -> tuple[Pool, Pool]:
    """Return the pool that trains and the one that prepares data, which may be one object. Refuse unfit ones."""
    train_pool = Pool.find(client, options.pool, (options.pool_type or "kubernetes") if options.image else "process")
    data_pool = train_pool
    if options.data_pool is not None and options.data_pool != options.pool:
        data_pool = Pool.find(client, options.data_pool, "process" if needs_local_files else train_pool.kind)
    for pool in (train_pool, data_pool):
        if pool.runs_containers and not options.image:
            raise InputError(
                f"the work pool {pool.name!r} is of type {pool.kind}, so it needs an --image that has lmkiln. "
                "Without one, lmkiln's deployments run on process pools"
            )
    if options.image and not (train_pool.runs_containers or data_pool.runs_containers):
        raise InputError(f"the work pool {train_pool.name!r} is a process pool, which runs no --image; name a new one")
    if options.pool_type not in (None, train_pool.kind):
        raise InputError(f"the work pool {train_pool.name!r} exists, and is of type {train_pool.kind}; name a new one")
    known = train_pool.variable_names() | data_pool.variable_names()
    if unknown := variables.keys() - known:
        raise InputError(f"--job-variable: {min(unknown)} is not one of {', '.join(sorted(known))}")
    return train_pool, data_pool


def _local_paths(recipe: Recipe) -> list[Path]:
    """Return the files and folders of this machine that preparing the recipe's data and creating its runs read."""
    patterns = []
    for stage in recipe.stages():
        patterns += [pattern for source in stage.input_sources for pattern in source.files]
        for source in stage.data.sources:
            if source.is_aligned_files:
                patterns += [str(source.source), str(source.target)]
    # Only the first stage may start from a folder. Any of these that does not exist is a run's name or a Hub name.
    models = (recipe.tokenizer.path, recipe.model.init_from, getattr(recipe.model, "path", None))
    patterns += [model for model in models if model and recipe.locate(model).exists()]
    return [recipe.locate(pattern) for pattern in patterns if not is_remote(pattern)]


def _check_local_paths(paths: list[Path], data_pool: Pool) -> list[str]:
    """Refuse a pool that surely cannot see the paths, and return a warning for one that may not."""
    if not paths:
        return []
    what = str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
    if data_pool.runs_containers and not data_pool.mounts_folders():
        raise InputError(
            f"the containers of {data_pool.name!r} cannot see {what}. Put the files in a bucket and name them by URL, "
            "or give a --data-pool that is new or of type process, and start its worker where they are"
        )
    return [f"the recipe reads local files: each worker of the pool {data_pool.name!r} must see {what}"]
