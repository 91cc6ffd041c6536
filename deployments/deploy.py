"""Registering a recipe's flows on work pools."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict
from uuid import UUID

import yaml

from ..errors import InputError
from ..flows.server import connection
from ..flows.stored_recipe import store_recipe
from ..recipes.schema import Recipe
from ..storage import files
from ..storage.workspace import Workspace
from ..tasks.data.read.streams import is_remote
from ..tasks.runs.refresh import check_refreshable

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.client.schemas.actions import DeploymentScheduleCreate

    from .pools import Pool

log = logging.getLogger(__name__)

_FLOWS_MODULE = "lmkiln.flows.pipeline"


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


class Deployment(TypedDict):
    """One flow's deployment. `name` is `FLOW/RECIPE`, as Prefect's commands take it."""

    name: str
    id: str
    pool: str
    pool_type: str


class DeployResult(TypedDict):
    """What `lmkiln deploy --json` prints."""

    deployments: dict[str, Deployment]
    """By the flow's name."""
    cron: str | None
    timezone: str | None
    automations: list[str]
    flow_run: str | None
    """The id of the one that `--now` started."""
    warnings: list[str]


def deploy(path: Path, workspace: Workspace, overrides: Sequence[str], options: DeployOptions) -> DeployResult:
    """Create or replace the recipe's four deployments, and install the automations. A refusal changes nothing.

    `train` runs on the pool; the others on the data pool, if there is one. The schedule is that of `refresh`. An
    earlier schedule or notice that is not given again is removed.
    """
    recipe = Recipe.load(path, overrides)
    _check_image(options, workspace)
    given_variables = dict(map(_parse_job_variable, options.job_variable))
    devices = {stage.compute.devices for stage in recipe.stages()}
    if options.image and len(devices) > 1 and "gpus" not in given_variables:
        raise InputError(
            "the stages differ in compute.devices, and their containers are alike: give --job-variable gpus=N"
        )
    workspace.store.check_writable()
    connection.configured_api(workspace)  # sets the variables that Prefect reads at import
    from prefect import get_client

    from . import automations, notices

    schedules = _schedules(recipe, options)
    name = _deployment_name(recipe)
    deployments: dict[str, Deployment] = {}
    with connection.connected(workspace), get_client(sync_client=True) as client:
        stages = recipe.stages() if workspace.store.is_remote else []
        local_paths = [path for stage in stages for path in _local_paths(stage, is_first=stage is recipe)]
        train_pool, data_pool = _find_pools(client, options, needs_local_files=bool(local_paths))
        warnings = _check_local_paths(local_paths, data_pool)
        _check_job_variables(given_variables, train_pool.variable_names() | data_pool.variable_names())
        block_id = notices.find_block(client, options.notify) if options.notify else None

        stored = store_recipe(path, recipe, workspace)
        parameters = {"recipe": stored, "workspace": workspace.location, "overrides": list(overrides)}
        for pool in {pool.name: pool for pool in (train_pool, data_pool)}.values():
            pool.save(client)
        for flow_name in ("prepare", "train", "pipeline", "refresh"):
            pool = train_pool if flow_name == "train" else data_pool
            trains = pool is train_pool and flow_name != "prepare"
            trains_elsewhere = pool is not train_pool and flow_name != "prepare"
            deployments[flow_name] = _create_deployment(
                client,
                flow_name,
                name,
                pool,
                parameters=parameters | ({"train_deployment": f"train/{name}"} if trains_elsewhere else {}),
                schedules=schedules if flow_name == "refresh" else [],
                job_variables=pool.job_variables(options.image, recipe.compute if trains else None, given_variables),
            )
        # Where `train` has a pool of its own, the flow run that waits for it fails too, with the same cause.
        watched = [deployment["id"] for deployment in deployments.values() if deployment["pool"] == data_pool.name]
        names = automations.install(client, automations.automations())
        names += notices.install(client, name, block_id, watched)
        first_flow = deployments["refresh" if options.cron else "pipeline"]
        flow_run = client.create_flow_run_from_deployment(UUID(first_flow["id"])) if options.now else None
    for warning in warnings:
        log.warning("%s", warning)
    return {
        "deployments": deployments,
        "cron": options.cron,
        "timezone": options.timezone,
        "automations": names,
        "flow_run": str(flow_run.id) if flow_run else None,
        "warnings": warnings,
    }


def deploy_for_study(recipe: Recipe, workspace: Workspace, options: DeployOptions) -> str:
    """Deploy `train` alone on the pool, for the runs of the recipe's sweeps and forecasts. Return its name."""
    _check_image(options, workspace)
    given_variables = dict(map(_parse_job_variable, options.job_variable))
    if not connection.server_is_up(workspace):
        raise InputError("--pool needs the Prefect server of its workers: set PREFECT_API_URL, or start `lmkiln ui`")
    from prefect import get_client

    from . import automations

    with connection.connected(workspace), get_client(sync_client=True) as client:
        pool, _ = _find_pools(client, options, needs_local_files=False)
        _check_job_variables(given_variables, pool.variable_names())
        pool.save(client)
        automations.install(client, automations.automations())
        variables = pool.job_variables(options.image, recipe.compute, given_variables)
        name = f"{_deployment_name(recipe)} trials"
        return _create_deployment(client, "train", name, pool, job_variables=variables)["name"]


def _deployment_name(recipe: Recipe) -> str:
    from .pools import BANNED_IN_NAMES

    name = recipe.name
    return f"{files.slug(name)}-{files.digest(name)[:4]}" if re.search(BANNED_IN_NAMES, name) else name


def _create_deployment(
    client: "SyncPrefectClient", flow_name: str, name: str, pool: "Pool", **settings: Any
) -> Deployment:
    """Create or replace one flow's deployment. The `settings` are those of Prefect's `create_deployment`."""
    from ..flows import pipeline
    from . import automations

    flow = getattr(pipeline, flow_name)
    schema = flow.parameters.model_dump_for_openapi() | {"definitions": {}}
    # A deployment takes its recipe as a path, never as a Recipe.
    schema["properties"]["recipe"] = {"title": "recipe", "type": "string", "position": 0}
    deployment_id = client.create_deployment(
        client.create_flow(flow),
        name,
        entrypoint=f"{_FLOWS_MODULE}.{flow_name}",
        description=flow.description,
        work_pool_name=pool.name,
        parameter_openapi_schema=schema,
        tags=[automations.TAG],
        **settings,
    )
    return Deployment(name=f"{flow_name}/{name}", id=str(deployment_id), pool=pool.name, pool_type=pool.kind)


def _check_job_variables(given: Mapping[str, object], known: set[str]) -> None:
    if unknown := given.keys() - known:
        raise InputError(f"--job-variable: {min(unknown)} is not one of {', '.join(sorted(known))}")


def _check_image(options: DeployOptions, workspace: Workspace) -> None:
    if options.image is None:
        if options.pool_type:
            raise InputError("--pool-type goes with --image")
    elif not re.fullmatch(r"\w[\w./:@-]*", options.image, re.A):
        raise InputError(f"--image: {options.image!r} is not an image's name, such as registry.example/lmkiln:1")
    elif not workspace.store.is_remote:
        raise InputError(
            "--image needs a workspace in a bucket, since a container's disk is lost: give --workspace URL"
        )


def _parse_job_variable(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    with suppress(yaml.YAMLError):
        parsed = yaml.safe_load(value)
        if equals and (isinstance(parsed, dict) or name not in ("env", "container_create_kwargs")):
            return name, parsed
    raise InputError(f"--job-variable: write {name} as NAME=VALUE with a YAML value, such as 'env={{A: b}}'")


def _schedules(recipe: Recipe, options: DeployOptions) -> list["DeploymentScheduleCreate"]:
    from prefect.client.schemas.actions import DeploymentScheduleCreate
    from prefect.client.schemas.schedules import CronSchedule

    if not options.cron:
        if options.timezone:
            raise InputError("--timezone goes with --cron")
        return []
    check_refreshable(recipe)
    try:
        return [DeploymentScheduleCreate(schedule=CronSchedule(cron=options.cron, timezone=options.timezone))]
    except ValueError:
        zone = options.timezone or "UTC"
        raise InputError(
            f"--cron {options.cron!r} in {zone} is not a schedule; try '0 2 * * *' in Europe/Paris"
        ) from None


def _find_pools(client: "SyncPrefectClient", options: DeployOptions, needs_local_files: bool) -> tuple["Pool", "Pool"]:
    """Return the pool that trains and the one that prepares data, which may be one object."""
    from .pools import Pool

    train_pool = Pool.find(client, options.pool, (options.pool_type or "kubernetes") if options.image else "process")
    data_pool = train_pool
    if options.data_pool not in (None, options.pool):
        data_pool = Pool.find(client, str(options.data_pool), "process" if needs_local_files else train_pool.kind)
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
    return train_pool, data_pool


def _local_paths(recipe: Recipe, *, is_first: bool) -> list[Path]:
    """Return the files and folders of this machine that preparing the recipe's data and creating its run read."""
    patterns = [pattern for source in recipe.input_sources for pattern in source.files]
    patterns += [
        str(side)
        for source in recipe.data.sources
        if source.is_aligned_files
        for side in (source.source, source.target)
    ]
    if is_first:  # a later stage starts from a run
        model_paths = (recipe.tokenizer.path, recipe.model.init_from, getattr(recipe.model, "path", None))
        patterns += [path for path in model_paths if path and recipe.locate(path).exists()]  # or a run's or a Hub name
    return [recipe.locate(pattern) for pattern in patterns if not is_remote(pattern)]


def _check_local_paths(paths: list[Path], data_pool: "Pool") -> list[str]:
    """Refuse a pool that surely cannot see the paths, and warn of one that may not."""
    if not paths:
        return []
    what = f"{paths[0]}{f' and {len(paths) - 1} more' if len(paths) > 1 else ''}"
    if data_pool.runs_containers and not data_pool.mounts_folders():
        raise InputError(
            f"the containers of {data_pool.name!r} cannot see {what}. Put the files in a bucket and name them by URL, "
            "or give a --data-pool that is new or of type process, and start its worker where they are"
        )
    return [f"the recipe reads local files: each worker of the pool {data_pool.name!r} must see {what}"]
