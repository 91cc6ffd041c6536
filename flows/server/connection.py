"""Which Prefect server the flows report to: the configured one, that of `lmkiln ui`, or one started for the purpose."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import httpx

from ...errors import KilnError
from ...storage.workspace import Workspace
from ...tasks import environment
from ...tasks.data.read.retries import http_status, is_transient
from ...tasks.tracking import databases
from ...tasks.tracking.links import without_password
from . import processes

log = logging.getLogger(__name__)

_FLOWS = "lmkiln.flows.pipeline"


class ServerError(KilnError):
    """The Prefect server does not answer, or refuses."""


def _may_be_configured() -> bool:
    """Whether any source of Prefect's settings could name a server. If not, a quick command need not import it."""
    places = (os.environ["PREFECT_PROFILES_PATH"], ".env", "prefect.toml", "pyproject.toml")
    contents = (Path(place).read_bytes() for place in places if Path(place).is_file())
    in_a_file = any(re.search(rb"(?i)api[\W_].*url", content, re.S) for content in contents)
    return in_a_file or "prefect" in sys.modules or any(name.upper() == "PREFECT_API_URL" for name in os.environ)


def configure_prefect(workspace: Workspace) -> None:
    """Set the variables that Prefect reads when it is imported."""
    # Moving PREFECT_HOME would hide the user's profiles, so their path is set too.
    user_prefect_home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    environment.set_defaults(
        {
            "PREFECT_PROFILES_PATH": str(user_prefect_home / "profiles.toml"),
            "PREFECT_HOME": str(workspace.dashboards.prefect_home),
            "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",  # or each message would be shown twice
            "PREFECT_LOGGING_TO_API_BATCH_INTERVAL": "0.5",
        }
    )
    workspace.dashboards.prefect_home.mkdir(parents=True, exist_ok=True)


def configured_api(workspace: Workspace) -> str | None:
    """Return the Prefect API URL from the environment or a profile, if any."""
    configure_prefect(workspace)
    if not _may_be_configured():
        return None
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


def _servers_words(response: httpx.Response) -> str:
    """Return the reason that the server gives for an error, on one line."""
    words = response.text
    with suppress(ValueError, AttributeError):  # a proxy's page is no JSON object
        body = response.json()
        words = str(body.get("detail") or body.get("exception_message") or words)
    return without_password(" ".join(words.split()))[:300] or response.reason_phrase


def _explain(error: Exception, url: str, comfort: str = "") -> ServerError:
    """Return the error to show for a failed request. `comfort` ends it if a later try may well succeed."""
    server = f"the Prefect server at {without_password(url)}"
    if not isinstance(error, httpx.HTTPStatusError) or is_transient(error):
        return ServerError(f"{server} does not answer: {without_password(str(error))}{comfort}")
    status, words = error.response.status_code, _servers_words(error.response)
    if status == 401:
        return ServerError(f"{server} wants a login ({words}): set PREFECT_API_AUTH_STRING or PREFECT_API_KEY")
    return ServerError(f"{server} refuses, with HTTP {status}: {words}")


def _probe(url: str) -> ServerError | None:
    """Return why the configured server cannot be used, or None. Its health check would pass without a login."""
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)
    except httpx.HTTPError as error:
        return _explain(error, url)
    return None


def server_is_up(workspace: Workspace) -> bool:
    """Whether there is a Prefect server to report to, without starting one."""
    url = configured_api(workspace)
    return _probe(url) is None if url else "prefect" in processes.running_uis(workspace)


@contextmanager
def connected(workspace: Workspace) -> Iterator[None]:
    """Point Prefect at a server that answers, for the block. If there is none, run an embedded one that long."""
    configured_url = configured_api(workspace)
    if configured_url and (problem := _probe(configured_url)):
        raise problem
    with nullcontext(configured_url) if configured_url else _own_server(workspace) as url:
        from prefect.exceptions import ObjectLimitReached, ObjectUnsupported

        try:
            yield
        except (ObjectLimitReached, ObjectUnsupported) as error:  # the limits of Prefect Cloud's plans
            raise _explain(error.http_exc, url) from None
        except httpx.HTTPError as error:
            database = workspace.dashboards.prefect_database
            databases.require_intact(database)
            if not configured_url and http_status(error) == 500:  # SQLite's check passes a changed name or value
                raise ServerError(
                    f"the workspace's Prefect server failed; see {database.with_name('server.log')}. If it does so "
                    f"again, move {database} away: only Prefect's history and what `lmkiln deploy` made go with it"
                ) from None
            raise _explain(error, url, ". The same command goes on") from None


@contextmanager
def _own_server(workspace: Workspace) -> Iterator[str]:
    """Point Prefect at the server of `lmkiln ui`, or else at an embedded one, and yield its URL."""
    if url := processes.running_uis(workspace).get("prefect"):
        with _pointing_prefect_at(url, ui_url=url):
            yield url
        return
    log.info("starting a Prefect server")
    port = processes.claim_port(processes.LOOPBACK, None)
    with (
        processes.prefect_server(workspace, processes.LOOPBACK, port, ui=False, preload=_FLOWS) as server,
        _pointing_prefect_at(server.url, ui_url=processes.usual_url("prefect")),  # `lmkiln ui` will show it there
    ):
        from .flush_events import wait_until_recorded

        try:
            yield server.url
        finally:
            wait_until_recorded()


@contextmanager
def _pointing_prefect_at(url: str, ui_url: str) -> Iterator[None]:
    from prefect.context import refresh_global_settings_context
    from prefect.settings import PREFECT_API_URL, PREFECT_UI_URL, temporary_settings

    # Temporary settings do not reach Prefect's own threads, which would start a second server and leave it running.
    os.environ["PREFECT_API_URL"] = f"{url}/api"
    refresh_global_settings_context()
    try:
        with temporary_settings({PREFECT_API_URL: f"{url}/api", PREFECT_UI_URL: ui_url}):
            yield
    finally:
        del os.environ["PREFECT_API_URL"]
        refresh_global_settings_context()
