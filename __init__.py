"""lmkiln: one recipe file from raw text to a trained, registered model."""

import importlib
import typing

from .version import __version__ as __version__

if typing.TYPE_CHECKING:
    from .flows.api import prepare, run
    from .recipes.schema import Recipe
    from .tasks.runs.named_model import load

__all__ = ["Recipe", "load", "prepare", "run"]

# Prefect and torch take seconds to import, so each name loads on first use.
_MODULES = {
    "Recipe": ".recipes.schema",
    "load": ".tasks.runs.named_model",
    "prepare": ".flows.api",
    "run": ".flows.api",
}


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__", "errors"])


def __getattr__(name: str) -> typing.Any:
    if name == "errors":
        return importlib.import_module(".errors", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
