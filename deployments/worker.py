"""`lmkiln worker`: starting Prefect's worker for a pool."""

import logging
import os
import sys
import time
from typing import NoReturn

from prefect import get_client

from ..errors import InputError
from ..flows.server import connection, processes
from ..storage.timing import TIMING
from ..storage.workspace import Workspace
from ..tasks import environment
from . import credentials
from .pools import Pool, require_worker

log = logging.getLogger(__name__)


def become_worker(workspace: Workspace, pool: str, limit: int) -> NoReturn:
    """Replace this process with a Prefect worker that runs up to `limit` of the pool's flow runs at once.

    It is a new program, since Prefect has read this one's settings already.
    """
    api_url = connection.configured_api(workspace)
    if api_url is None and (ui_url := processes.running_uis(workspace).get("prefect")):
        api_url = f"{ui_url}/api"
    if api_url is None:
        raise InputError(
            "a worker needs a Prefect server that stays up: set PREFECT_API_URL, or start `lmkiln ui` first"
        )
    environment.require_supported_mlflow()
    kind = _type_of(pool, workspace)
    defaults = {"PREFECT_WORKER_QUERY_SECONDS": str(TIMING.worker_poll)}
    if os.environ.keys() & {"PREFECT_API_KEY", "PREFECT_API_AUTH_STRING"}:  # or they would stand in each Job
        defaults["PREFECT_INTEGRATIONS_KUBERNETES_WORKER_STORE_ENV_AS_SECRET"] = "true"
    if kind == "docker":
        defaults |= credentials.files_as_variables()
    settings = {"PREFECT_API_URL": api_url, "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO", "PYTHONSAFEPATH": "1"}
    command = [sys.executable, "-m", "lmkiln.deployments.worker_process", pool, kind, str(limit)]
    os.execve(sys.executable, command, defaults | dict(os.environ) | settings)


def _type_of(pool: str, workspace: Workspace) -> str:
    """Return the pool's type. A worker may start before its pool or its server does, and then waits."""
    last_obstacle = None
    while True:
        try:
            with connection.connected(workspace), get_client(sync_client=True) as client:
                work_pool = Pool.find(client, pool, "process")
            if work_pool.exists:
                require_worker(work_pool.kind)
                return work_pool.kind
            obstacle = f"there is no work pool {pool!r} yet; `lmkiln deploy` creates it"
        except connection.ServerError as error:
            obstacle = str(error)
        if obstacle != last_obstacle:
            log.warning("%s. Waiting", obstacle)
            last_obstacle = obstacle
        time.sleep(TIMING.server_poll)
