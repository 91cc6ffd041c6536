"""`lmkiln ui`: serves a workspace's Prefect and MLflow dashboards."""

import logging
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import httpx

from ...errors import KilnError
from ...storage.timing import TIMING
from ...storage.workspace import Workspace
from ...tasks.environment import external_mlflow_uri, mlflow_store_name
from ...tasks.runs.status import tracking_record
from ...tasks.tracking import links, mlflow_run, mlflow_store
from ...tasks.tracking.tracker import catch_up, relink
from . import processes
from .connection import configured_api

log = logging.getLogger(__name__)


def _with_runs_page(urls: dict[str, str], workspace: Workspace) -> dict[str, str]:
    """Add `runs`: the list of the latest run's experiment. MLflow's front page shows no training runs."""
    records = (tracking_record(run) for run in sorted(workspace.runs(), key=lambda run: -run.manifest.created))
    experiment_id = next((record["experiment_id"] for record in records if "experiment_id" in record), None)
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
            servers["mlflow"] = stack.enter_context(processes.mlflow_server(workspace, host, port))
        if not api_url:
            port = processes.claim_port(host, prefect_port, processes.USUAL_PORTS["prefect"])
            servers["prefect"] = stack.enter_context(processes.prefect_server(workspace, host, port, ui=True))
        for name, server in servers.items():
            server.wait_until_up()
            urls[name] = server.url

        def bring_up_to_date() -> None:
            catch_up(workspace.runs(), workspace)
            if "prefect" in servers:
                relink(workspace.runs(), workspace, urls["prefect"])
            if len(servers) == 2:
                _relink_artifacts(urls["prefect"], urls["mlflow"])

        stack.enter_context(processes.announced(workspace, urls))
        bring_up_to_date()
        on_ready(_with_runs_page(urls, workspace))
        while servers:
            for _ in range(TIMING.mlflow_catch_up):
                time.sleep(1)
                for name, server in servers.items():
                    if server.process.poll() is not None:
                        raise KilnError(f"the {name} server has ended; see {server.log}")
            bring_up_to_date()
