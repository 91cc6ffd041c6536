"""Which Prefect server the flows report to: the configured one, that of `lmkiln ui`, or one started for the purpose."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from ...errors import KilnError
from ...storage.workspace import Workspace
from ...tasks import environment
from ...tasks.data.read.streams import http_status
from ...tasks.tracking import databases
from ...tasks.tracking.links import without_password
from . import processes

log = logging.getLogger(__name__)

_NEEDED_SOON = ("lmkiln.flows.pipeline", "fastapi.encoders")


class ServerError(KilnError):
    """The Prefect server does not answer, or refuses."""


def _may_be_configured() -> bool:
    """Whether any of the places from which Prefect takes its settings could name a server.

    Asking Prefect itself costs a second of imports, which a command with nothing to do need not wait for.
    """
    places = (os.environ["PREFECT_PROFILES_PATH"], ".env", "prefect.toml", "pyproject.toml")
    contents = (Path(place).read_bytes() for place in places if Path(place).is_file())
    in_a_file = any(re.search(rb"(?i)api[\W_].*url", content, re.S) for content in contents)
    return in_a_file or "prefect" in sys.modules or any(name.upper() == "PREFECT_API_URL" for name in os.environ)


def configured_api(workspace: Workspace) -> str | None:
    """Return the Prefect API URL from the environment or a profile, if any. Call it before importing Prefect."""
    # Prefect reads these at import. Moving PREFECT_HOME would hide the user's profiles, so their path is set too.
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
    if not _may_be_configured():
        return None
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


def _explain(error: Exception, url: str) -> ServerError:
    url = without_password(url)
    if http_status(error) in (401, 403):
        return ServerError(f"the Prefect server at {url} wants a login: set PREFECT_API_AUTH_STRING or PREFECT_API_KEY")
    return ServerError(f"the Prefect server at {url} does not answer: {without_password(str(error))}")


def _probe(url: str) -> ServerError | None:
    """Return why the configured server cannot be used, or None. Its health check would pass without a login."""
    import httpx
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
    url = configured_api(workspace)
    if url and (problem := _probe(url)):
        raise problem
    with nullcontext(url) if url else _own_server(workspace) as url:
        import httpx

        try:
            yield
        except httpx.HTTPError as error:
            databases.require_intact(workspace.dashboards.prefect_database)
            raise ServerError(f"{_explain(error, url)}. The same command goes on") from None


@contextmanager
def _own_server(workspace: Workspace) -> Iterator[str]:
    """Point Prefect at the server of `lmkiln ui`, or else at an embedded one, and yield its URL."""
    with ExitStack() as stack:
        url = processes.running_uis(workspace).get("prefect")
        embedded = url is None
        ui_url = url or processes.usual_url("prefect")  # where `lmkiln ui` will show an embedded server's history
        if embedded:
            log.info("starting a Prefect server")
            port = processes.claim_port(processes.LOOPBACK, None)
            url = stack.enter_context(
                processes.prefect_server(workspace, processes.LOOPBACK, port, ui=False, preload=_NEEDED_SOON)
            ).url
        from prefect.context import refresh_global_settings_context
        from prefect.settings import PREFECT_API_URL, PREFECT_UI_URL, temporary_settings

        # Temporary settings do not reach Prefect's own threads, which would start a second server and leave it running.
        stack.callback(refresh_global_settings_context)
        stack.callback(os.environ.pop, "PREFECT_API_URL")
        os.environ["PREFECT_API_URL"] = f"{url}/api"
        refresh_global_settings_context()
        stack.enter_context(temporary_settings({PREFECT_API_URL: f"{url}/api", PREFECT_UI_URL: ui_url}))
        if embedded:
            from .flush_events import wait_until_recorded

            stack.callback(wait_until_recorded)
        yield str(url)
