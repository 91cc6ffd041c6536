"""`deploy --notify`: the automations that tell a person, through a Prefect notification block."""

from prefect.client.orchestration import SyncPrefectClient
from prefect.events.schemas.automations import AutomationCore
from prefect.settings import get_current_settings

from ..errors import InputError
from ..flows import events
from ..tasks.tracking import links
from . import automations

# By the end of an automation's name: its events, and the notice's subject and cause as Jinja templates.
_NOTICES = {
    "fails": (["prefect.flow-run.Failed"], "{{ flow_run.name }} failed", "{{ flow_run.state.message }}"),
    "is refreshed": (
        [f"{events.REFRESHED}.{outcome}" for outcome in ("first", "promoted", "declined")],
        "{{ event.payload.run }} was {{ 'declined' if event.payload.outcome == 'declined' else 'promoted' }}",
        "{{ event.payload.summary }}",
    ),
}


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


def install(client: SyncPrefectClient, name: str, block_id: str | None, deployment_ids: list[str]) -> list[str]:
    """Have the block told of these deployments' flow runs, and return the automations' names; for None, end that."""
    titles = {ending: f"lmkiln: tell when {name} {ending}" for ending in _NOTICES}
    if block_id is None:
        for title in titles.values():
            for earlier in client.read_automations_by_name(title):
                client.delete_automation(earlier.id)
        return []
    link = links.prefect_flow_run(get_current_settings().ui_url or "", "{{ flow_run.id }}")
    wanted = []
    for ending, (expected, subject, cause) in _NOTICES.items():
        trigger = {
            "type": "event",
            "posture": "Reactive",
            "expect": expected,
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            "match_related": {
                "prefect.resource.id": [f"prefect.deployment.{deployment_id}" for deployment_id in deployment_ids],
                "prefect.resource.role": "deployment",
            },
            "for_each": ["prefect.resource.id"],
            "threshold": 1,
        }
        action = {
            "type": "send-notification",
            "block_document_id": block_id,
            "subject": f"lmkiln: {subject}",
            "body": f"{cause}\n{link}",
        }
        wanted.append(AutomationCore.model_validate({"name": titles[ending], "trigger": trigger, "actions": [action]}))
    return automations.install(client, wanted)
