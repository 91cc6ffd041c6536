"""Going on past a damaged file, where the work at hand can do without it. The file is always named."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from ..errors import Damaged

log = logging.getLogger(__name__)


@cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has: one command may read the same file many times."""
    log.warning("%s", message)


def warn_of_derived(damage: Damaged) -> None:
    warn_once(f"{damage.path} is {damage.problem}. lmkiln can do without it, and `lmkiln repair` mends it")


@contextmanager
def skipping_damaged() -> Iterator[None]:
    """Leave the block with a warning if it meets a damaged file, so that one run's damage does not stop all work."""
    try:
        yield
    except Damaged as damage:
        warn_once(str(damage))
