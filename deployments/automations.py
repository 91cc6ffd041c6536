"""The Prefect automations that restart a flow run whose machine vanished.

A flow cannot reschedule itself from a hook: the worker reports the crash a second time, over whatever the hook set.
"""

from datetime import timedelta
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.events.schemas.automations import AutomationCore

from ..flows import events
from ..storage.timing import TIMING

TAG = "lmkiln"
"""The tag of lmkiln's deployments. The automations act only on flow runs that have it."""

_EVENT = "prefect.flow-run"


def _automation(name: str, description: str, state: str, **trigger: Any) -> AutomationCore:
    """Return an automation that moves a tagged flow run to `state` when the event trigger fires."""
    each_tagged_run = {
        "type": "event",
        "match": {"prefect.resource.id": f"{_EVENT}.*"},
        "match_related": {"prefect.resource.id": f"prefect.tag.{TAG}", "prefect.resource.role": "tag"},
        "for_each": ["prefect.resource.id"],
        "threshold": 1,
    }
    action = {"type": "change-flow-run-state", "state": state, "message": description}
    trigger = each_tagged_run | trigger
    return AutomationCore.model_validate(
        {"name": f"lmkiln: {name}", "description": description, "trigger": trigger, "actions": [action]}
    )


def automations() -> list[AutomationCore]:
    """Return the automations: mark a silent flow run as crashed, reschedule it, and fail one that loops."""
    later_states = [
        f"{_EVENT}.{state}"
        for state in ("Scheduled", "Pending", "Running", "Cancelling", "Cancelled", "Failed", "Completed")
    ]
    return [
        _automation(
            "notice a vanished machine",
            "No heartbeat came for 90 seconds.",
            "CRASHED",
            posture="Proactive",
            after=[f"{_EVENT}.heartbeat"],
            expect=[f"{_EVENT}.*"],
            within=timedelta(seconds=3 * TIMING.flow_heartbeat),
        ),
        _automation(
            "bring back a crashed run",
            "It had been crashed for 45 seconds.",
            "SCHEDULED",
            posture="Proactive",
            after=[f"{_EVENT}.Crashed"],
            expect=later_states,
            within=timedelta(seconds=45),
        ),
        # The flow itself gives up after attempts without progress. This is for one that cannot even start.
        _automation(
            "give up on a run that only crashes",
            "It was reported as crashed 30 times in an hour.",
            "FAILED",
            posture="Reactive",
            expect=[f"{_EVENT}.Crashed"],
            threshold=30,
            within=timedelta(hours=1),
        ),
        # It need not wait as Crashed, since no worker is left to report that.
        _automation(
            "bring back a silent run on a bucket",
            "It showed no life for 30 seconds.",
            "SCHEDULED",
            posture="Proactive",
            after=[events.ALIVE],
            expect=[events.ALIVE, events.LEAVING, f"{_EVENT}.Crashed", f"{_EVENT}.Cancelled"],
            within=timedelta(seconds=30),
        ),
    ]


def install(client: SyncPrefectClient, wanted: list[AutomationCore]) -> list[str]:
    """Create the automations on the server, or update them. Return their names."""
    for automation in wanted:
        if existing := client.read_automations_by_name(automation.name):
            client.update_automation(existing[0].id, automation)
        else:
            client.create_automation(automation)
    return [automation.name for automation in wanted]
