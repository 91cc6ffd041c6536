"""The events that a deployed flow run emits, for lmkiln's automations to act on."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect.events import emit_event

from ..tasks.runs.lineage import RefreshOutcome, format_outcome
from .artifacts import repeating
from .deployed import deployed_flow_run

ALIVE = "lmkiln.flow-run.alive"
LEAVING = "lmkiln.flow-run.leaving"
REFRESHED = "lmkiln.refresh"
"""The outcome follows, after a dot."""


def _emit(event: str, **payload: str) -> None:
    if flow_run := deployed_flow_run():
        related = [
            {"prefect.resource.id": f"prefect.tag.{tag}", "prefect.resource.role": "tag"} for tag in flow_run.tags
        ]
        related.append(
            {
                "prefect.resource.id": f"prefect.deployment.{flow_run.deployment_id}",
                "prefect.resource.role": "deployment",
            }
        )
        emit_event(event, {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}"}, related=related, payload=payload)


@contextmanager
def showing_life() -> Iterator[None]:
    """Emit ALIVE every ten seconds during the block, and then LEAVING. Prefect's heartbeats are 30 s apart at best."""
    try:
        with repeating(lambda: _emit(ALIVE)):
            yield
    finally:
        _emit(LEAVING)  # the final state takes another way to the server, and may overtake the last ALIVE


def announce_refresh(name: str, outcome: RefreshOutcome) -> None:
    """`name` is that of the run that the refresh made."""
    _emit(f"{REFRESHED}.{outcome['outcome']}", run=name, outcome=outcome["outcome"], summary=format_outcome(outcome))
