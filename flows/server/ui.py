"""`lmkiln ui`: serves a workspace's Prefect and MLflow dashboards."""

import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress

import httpx

from ...errors import KilnError
from ...storage.timing import TIMING
from ...storage.workspace import Workspace
from ...tasks.environment import external_mlflow_uri, mlflow_store_name
from ...tasks.tracking import links, mlflow_run, mlflow_store
from ...tasks.tracking.tracker import catch_up, relink
from ...tasks.tracking_record import TrackingRecord
from . import processes
from .connection import configured_api

log = logging.getLogger(__name__)


def _mlflow_server(workspace: Workspace, host: str, port: int) -> AbstractContextManager[processes.Server]:
    """Run the workspace's MLflow server for the block, which begins before the server answers."""
    mlflow_store.connect(workspace)  # creates the database, or mends it after a move
    command = ["-m", "mlflow", "server", "--workers=1", f"--backend-store-uri={mlflow_store.local_uri(workspace)}"]
    command += ["--no-serve-artifacts", f"--default-artifact-root={mlflow_store.artifact_root(workspace)}"]
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    if host not in (processes.LOOPBACK, "localhost", "0.0.0.0"):  # MLflow would refuse the address that is printed
        own_address = {
            "MLFLOW_SERVER_ALLOWED_HOSTS": f"{host}:{port}",
            "MLFLOW_SERVER_CORS_ALLOWED_ORIGINS": processes.server_url(host, port),
        }
        env |= {name: os.environ.get(name, value) for name, value in own_address.items()}
    return processes.serving(command, env, host, port, workspace.dashboards.mlflow_artifacts)


def _with_runs_page(urls: dict[str, str], workspace: Workspace) -> dict[str, str]:
    """Add `runs`: the list of the latest run's experiment. MLflow's front page shows no training runs."""
    records = (TrackingRecord.read(run) for run in sorted(workspace.runs(), key=lambda run: -run.manifest.created))
    experiment_id = next((record.experiment_id for record in records if record.experiment_id), None)
    if experiment_id is not None and urls["mlflow"].startswith("http"):
        with suppress(Exception):  # `catch_up` reports a store that is down
            mlflow_run.save_runs_view(mlflow_store.connect(workspace), experiment_id)
            return urls | {"runs": links.mlflow_runs(urls["mlflow"], experiment_id)}
    return urls | {"runs": urls["mlflow"]}


def _relink_artifacts(prefect_url: str, mlflow_url: str) -> None:
    """Point the flow runs' links at the workspace's own MLflow server, which may be on another port each time."""
    with suppress(httpx.HTTPError), httpx.Client(base_url=f"{prefect_url}/api", trust_env=False) as api:
        offset = 0
        query = {"artifacts": {"key": {"like_": "mlflow-"}}, "sort": "ID_DESC"}
        while page := api.post("/artifacts/filter", json=query | {"offset": offset}).raise_for_status().json():
            offset += len(page)
            for artifact in page:
                link = re.sub(r"http://127\.0\.0\.1:\d+(?=/#/)", mlflow_url, str(artifact["data"]))
                if link != str(artifact["data"]):
                    api.patch(f"/artifacts/{artifact['id']}", json={"data": link, "description": link})


def serve(
    workspace: Workspace,
    host: str,
    prefect_port: int | None,
    mlflow_port: int | None,
    on_ready: Callable[[dict[str, str]], None],
) -> None:
    """Start each server that is not configured to be elsewhere, and serve until interrupted.

    `on_ready` gets the URLs `prefect`, `mlflow` and `runs`. Meanwhile, MLflow is sent whatever it lacks of the runs.
    """
    if urls := processes.running_uis(workspace):
        log.info("they are already up")
        on_ready(_with_runs_page(urls, workspace))
        return
    api_url = configured_api(workspace)
    urls = {"prefect": (api_url or "").removesuffix("/api"), "mlflow": mlflow_store_name()}
    with ExitStack() as stack:
        servers = {}
        log.info("starting the servers")
        if not external_mlflow_uri():
            port = processes.claim_port(host, mlflow_port, processes.USUAL_PORTS["mlflow"])
            servers["mlflow"] = stack.enter_context(_mlflow_server(workspace, host, port))
        if not api_url:
            port = processes.claim_port(host, prefect_port, processes.USUAL_PORTS["prefect"])
            servers["prefect"] = stack.enter_context(processes.prefect_server(workspace, host, port, ui=True))
        if "mlflow" in servers:  # it has been starting meanwhile
            servers["mlflow"].wait_until_up("/health")
        urls |= {name: server.url for name, server in servers.items()}

        def bring_up_to_date() -> None:
            catch_up(workspace.runs(), workspace)
            if "prefect" in servers:
                relink(workspace.runs(), workspace, urls["prefect"])
            if "prefect" in servers and "mlflow" in servers:
                _relink_artifacts(urls["prefect"], urls["mlflow"])

        stack.enter_context(processes.announced(workspace, urls))
        bring_up_to_date()
        on_ready(_with_runs_page(urls, workspace))
        while servers:
            _watch(servers, TIMING.mlflow_catch_up)
            bring_up_to_date()


def _watch(servers: dict[str, processes.Server], seconds: float) -> None:
    """Wait that long, and raise if a server ends meanwhile."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(TIMING.poll)
        for name, server in servers.items():
            if server.process.poll() is not None:
                raise KilnError(f"the {name} server has ended; see {server.log}")
