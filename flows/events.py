"""The events that a deployed flow run emits, for lmkiln's automations to act on."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect.events import emit_event

from ..tasks.runs.lineage import RefreshOutcome
from .artifacts import repeating
from .deployed import deployed_flow_run

ALIVE = "lmkiln.flow-run.alive"
LEAVING = "lmkiln.flow-run.leaving"
REFRESHED = "lmkiln.refresh"  # followed by a dot and the outcome


def _emit(event: str, **payload: str) -> None:
    if flow_run := deployed_flow_run():
        resources = [("tag", tag) for tag in flow_run.tags] + [("deployment", str(flow_run.deployment_id))]
        related = [
            {"prefect.resource.id": f"prefect.{role}.{name}", "prefect.resource.role": role} for role, name in resources
        ]
        emit_event(event, {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}"}, related=related, payload=payload)


@contextmanager
def showing_life() -> Iterator[None]:
    """Emit ALIVE again and again during the block, and then LEAVING. Prefect's heartbeats are 30 s apart at best."""
    try:
        with repeating(lambda: _emit(ALIVE)):
            yield
    finally:
        _emit(LEAVING)  # the final state takes another way to the server, and may overtake the last ALIVE


def announce_refresh(name: str, outcome: RefreshOutcome) -> None:
    """Emit the event for the outcome of the refresh that made the run `name`."""
    _emit(f"{REFRESHED}.{outcome.outcome}", run=name, outcome=outcome.outcome, summary=str(outcome))
