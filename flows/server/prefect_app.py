"""Prefect's server, for `uvicorn --factory`. It starts sooner than through Prefect's own factory."""

from typing import Any

from ...modeling.common import importing_quickly

# FastAPI builds each router's routes when a request first passes it, so those that a flow calls go first.
_CALLED_BY_FLOWS = ("/admin", "/csrf-token", "/flows", "/flow_runs", "/task_runs", "/events", "/logs", "/artifacts")


def create_app() -> Any:
    with importing_quickly():
        from prefect.server.api import server

        routers = sorted(server.API_ROUTERS, key=lambda router: router.prefix not in _CALLED_BY_FLOWS)
        server.API_ROUTERS = tuple(routers)  # type: ignore[assignment]
        return server.create_app()
