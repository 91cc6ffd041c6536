"""A readers-writer lock on the cache, which keeps `gc` from deleting outputs that no run has pinned yet."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .workspace import Workspace

_USERS = "flows/.preparing"
"""Holds a lease for each process that is using the cache."""
_GATE = f"{_USERS}/.lock"
"""Is held to become a user, and for all of a `gc`."""


@contextmanager
def using_cache(workspace: Workspace) -> Iterator[None]:
    """Keep `gc` off the cache for the block. Any number may do so at once; each first waits for a running `gc`."""
    key = f"{_USERS}/{secrets.token_hex(8)}"
    with ExitStack() as stack:
        stack.callback(workspace.store.delete, key)
        with workspace.store.lock(_GATE):
            stack.enter_context(workspace.store.lease(key).hold())
        yield


@contextmanager
def excluding_cache_users(workspace: Workspace) -> Iterator[bool]:
    """Keep new users off the cache for the block. Yields whether it has no users now."""
    store = workspace.store
    with store.lock(_GATE):
        yield not any(store.lease(key).holder() for key in cache_users(workspace))


def cache_users(workspace: Workspace) -> list[str]:
    """Return the keys of the users' leases. A process that was killed leaves its own behind."""
    return workspace.store.list(_USERS, "[!.]*")
