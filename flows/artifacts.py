"""What a flow run shows in Prefect's UI: its name, lmkiln's log, reports, a progress bar, and the link to MLflow."""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler
from prefect.settings import get_current_settings

from ..storage.run.folder import Run
from ..storage.threads import in_background
from ..storage.timing import TIMING
from ..storage.workspace import Workspace
from ..tasks.environment import mlflow_store_name
from ..tasks.tracking import links
from ..tasks.tracking_record import TrackingRecord
from .server import processes


def _flow_run_id() -> UUID:
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    return context.flow_run.id


@contextmanager
def logging_to_prefect() -> Iterator[None]:
    """Copy lmkiln's log to the flow run's during the block. A subflow adds no second handler.

    Prefect's `logging.extra_loggers` would not do: it is read at import, which a worker or a user's script does first.
    """
    logger = logging.getLogger("lmkiln")
    handler = APILogHandler()
    handler.addFilter(lambda _: FlowRunContext.get() is not None)  # some threads have no flow
    if not any(isinstance(existing, APILogHandler) for existing in logger.handlers):
        logger.addHandler(handler)
    logger.setLevel(logger.level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def name_flow_run(name: str) -> None:
    """Name and tag the current flow run after a run, so that a search in Prefect finds it."""
    context = FlowRunContext.get()
    assert context is not None and context.flow is not None and context.flow_run is not None
    flow_run = context.flow_run
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, name=name, tags=sorted({*flow_run.tags, name}))
        if flow_run.parent_task_run_id:  # the task that stands for a subflow in its parent
            client.set_task_run_name(flow_run.parent_task_run_id, f"{context.flow.name} {name}")
    flow_run.name = name


def publish(kind: str, name: str, title: str, data: str | float, artifact_type: str = "markdown") -> UUID:
    """Create an artifact on the current flow run, and return its id. `kind` and the run's `name` make its key.

    Prefect's own functions for this only return a coroutine if the caller is inside an event loop.
    """
    key = re.sub(r"[^a-z0-9]+", "-", f"{kind}-{name.lower()}")
    artifact = ArtifactCreate(key=key, type=artifact_type, description=title, data=data, flow_run_id=_flow_run_id())
    with get_client(sync_client=True) as client:
        return client.create_artifact(artifact).id


def flow_run_link() -> str:
    """Return the address of the current flow run's page."""
    return links.prefect_flow_run(get_current_settings().ui_url or "", str(_flow_run_id()))


def repeating(update: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `update` at intervals during the block, and once at its end.

    A thread does it, so that a Prefect server that does not answer cannot hold up the supervisor.
    """

    def repeat(block_ended: threading.Event) -> None:
        is_last_update = False
        while not is_last_update:
            is_last_update = block_ended.is_set()
            with suppress(Exception):  # the next update tries again
                update()
            block_ended.wait(TIMING.prefect_update)

    return in_background(repeat, join_seconds=TIMING.server_probe)


@contextmanager
def linking_to_mlflow(run: Run, workspace: Workspace, say: Callable[[str], None]) -> Iterator[None]:
    """Give the current flow run links to the MLflow run, once that exists. `say` gets lines for the user."""
    linked = False

    def link_once() -> None:
        nonlocal linked
        record = TrackingRecord.read(run)
        if linked or record.run_id is None or record.experiment_id is None:
            return
        ui_url = os.environ.get("LMKILN_MLFLOW_UI_URL") or mlflow_store_name()
        note = ""
        if not ui_url.startswith("http"):
            running = processes.running_uis(workspace).get("mlflow")
            ui_url = running or processes.usual_url("mlflow")
            note = "" if running else " (once `lmkiln ui` is up)"
        link = links.mlflow_run(ui_url, record.experiment_id, record.run_id)
        all_runs = links.mlflow_runs(ui_url, record.experiment_id)
        markdown = f"[Open the run in MLflow]({link}), or [all runs]({all_runs})"
        publish("mlflow", run.name, markdown, markdown)
        linked = True
        say(f"MLflow{note}: {link}")

    with repeating(link_once):
        yield
    if version := TrackingRecord.read(run).version:
        say(f"{run.name} is registered as version {version} of {run.model_name}")


@contextmanager
def showing_progress(run: Run, get_progress: Callable[[], tuple[int, str]]) -> Iterator[None]:
    """Keep a progress artifact up to date during the block. `get_progress` returns the step and a line of text."""
    artifact_id: UUID | None = None

    def update() -> None:
        nonlocal artifact_id
        step, text = get_progress()
        artifact_id = artifact_id or publish("progress", run.name, text, 0, "progress")
        with get_client(sync_client=True) as client:
            percent = 100 * step / max(1, run.total_steps)
            client.update_artifact(artifact_id, ArtifactUpdate(data=percent, description=text))

    with repeating(update):
        yield
