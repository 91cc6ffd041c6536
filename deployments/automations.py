"""The Prefect automations that restart a flow run whose machine vanished, and those of `deploy --notify`.

A flow cannot reschedule itself from a hook: the worker reports the crash a second time, over whatever the hook set.
"""

from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.events.schemas.automations import AutomationCore
from prefect.settings import get_current_settings

from ..errors import InputError
from ..flows import events
from ..recipes.fields import JsonDict
from ..storage.timing import TIMING
from ..tasks.tracking import links

TAG = "lmkiln"
"""The tag of lmkiln's deployments. The restarts act only on flow runs that have it."""

_FLOW_RUN = "prefect.flow-run"
_CRASHED = f"{_FLOW_RUN}.Crashed"
_AFTER_A_CRASH = ("Scheduled", "Pending", "Running", "Cancelling", "Cancelled", "Failed", "Completed")
# By the end of a notice's name: its events, and its subject and cause as Jinja templates.
_NOTICES = {
    "fails": ([f"{_FLOW_RUN}.Failed"], "{{ flow_run.name }} failed", "{{ flow_run.state.message }}"),
    "is refreshed": (
        [f"{events.REFRESHED}.{outcome}" for outcome in ("first", "promoted", "declined")],
        "{{ event.payload.run }} was {{ 'declined' if event.payload.outcome == 'declined' else 'promoted' }}",
        "{{ event.payload.summary }}",
    ),
}


def install_restarts(client: SyncPrefectClient) -> list[str]:
    """Have the server mark a silent flow run as crashed, reschedule it, and fail one that loops. Return the names."""

    def move_to(state: str, name: str, description: str, **conditions: Any) -> str:
        action = {"type": "change-flow-run-state", "state": state, "message": description}
        return _install(client, f"lmkiln: {name}", _trigger("tag", [TAG], **conditions), action, description)

    return [
        move_to(
            "CRASHED",
            "notice a vanished machine",
            f"No heartbeat came for {TIMING.flow_silent:g} seconds.",
            posture="Proactive",
            after=[f"{_FLOW_RUN}.heartbeat"],
            expect=[f"{_FLOW_RUN}.*"],
            within=TIMING.flow_silent,
        ),
        move_to(
            "SCHEDULED",
            "bring back a crashed run",
            f"It had been crashed for {TIMING.flow_crashed:g} seconds.",
            posture="Proactive",
            after=[_CRASHED],
            expect=[f"{_FLOW_RUN}.{state}" for state in _AFTER_A_CRASH],
            within=TIMING.flow_crashed,
        ),
        # The flow itself gives up after attempts without progress. This is for one that cannot even start.
        move_to(
            "FAILED",
            "give up on a run that only crashes",
            "It was reported as crashed 30 times in an hour.",
            posture="Reactive",
            expect=[_CRASHED],
            threshold=30,
            within=3600,
        ),
        # It need not wait as Crashed, since no worker is left to report that.
        move_to(
            "SCHEDULED",
            "bring back a silent run on a bucket",
            f"It showed no life for {TIMING.flow_silent_on_bucket:g} seconds.",
            posture="Proactive",
            after=[events.ALIVE],
            expect=[events.ALIVE, events.LEAVING, _CRASHED, f"{_FLOW_RUN}.Cancelled"],
            within=TIMING.flow_silent_on_bucket,
        ),
    ]


def find_block(client: SyncPrefectClient, name: str) -> str:
    """Return the id of the notification block that is called `NAME` or `TYPE/NAME`."""
    query = {"block_schemas": {"block_capabilities": {"all_": ["notify"]}}}
    documents = client.request("POST", "/block_documents/filter", json=query).json()
    ids = {f"{document['block_type']['slug']}/{document['name']}": document["id"] for document in documents}
    matches = [full_name for full_name in ids if name in (full_name, full_name.partition("/")[2])]
    if len(matches) != 1:
        problem = "more than one notification block is" if matches else "no notification block is"
        known = ", ".join(sorted(matches or ids)) or "none yet; create one under Blocks in its UI"
        raise InputError(f"--notify: {problem} called {name!r}. Prefect has {known}")
    return str(ids[matches[0]])


def install_notices(client: SyncPrefectClient, name: str, block_id: str | None, deployment_ids: list[str]) -> list[str]:
    """Have the block told of these deployments' flow runs, and return the automations' names. None ends the notices."""
    link = links.prefect_flow_run(get_current_settings().ui_url or "", "{{ flow_run.id }}")
    installed = []
    for ending, (expected, subject, cause) in _NOTICES.items():
        title = f"lmkiln: tell when {name} {ending}"
        if block_id is None:
            for earlier in client.read_automations_by_name(title):
                client.delete_automation(earlier.id)
            continue
        trigger = _trigger("deployment", deployment_ids, posture="Reactive", expect=expected)
        message = {"subject": f"lmkiln: {subject}", "body": f"{cause}\n{link}"}
        action = {"type": "send-notification", "block_document_id": block_id, **message}
        installed.append(_install(client, title, trigger, action))
    return installed


def _trigger(role: str, names: list[str], **conditions: Any) -> JsonDict:
    """Return a trigger that watches each flow run of these tags or deployments. `role` says which of the two."""
    related = {"prefect.resource.id": [f"prefect.{role}.{name}" for name in names], "prefect.resource.role": role}
    each_flow_run = {"match": {"prefect.resource.id": f"{_FLOW_RUN}.*"}, "for_each": ["prefect.resource.id"]}
    return {"type": "event", "match_related": related, "threshold": 1, **each_flow_run, **conditions}


def _install(client: SyncPrefectClient, name: str, trigger: JsonDict, action: JsonDict, description: str = "") -> str:
    """Create the automation on the server, or update the one of that name. Return the name."""
    fields = {"name": name, "description": description, "trigger": trigger, "actions": [action]}
    automation = AutomationCore.model_validate(fields)
    if existing := client.read_automations_by_name(name):
        client.update_automation(existing[0].id, automation)
    else:
        client.create_automation(automation)
    return name
