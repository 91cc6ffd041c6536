"""The filters that a source asks for: lmkiln's own, and the user's."""

import reprlib
import runpy
import sys
import textwrap
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from ....errors import InputError
from ....recipes.source import SourceConfig
from . import gopher, language

Filter = Callable[[str], str | None]
"""Takes a document's text, and returns a reason to drop it, or None to keep it."""
MAX_REASON_CHARS = 200


class FilterFailed(Exception):
    """A user's filter raised an exception, or returned something that is not a reason."""


def build_filters(source: SourceConfig, recipe_dir: Path) -> list[Filter]:
    """Return the source's filters in the order in which they run, the cheap ones first."""
    filters: list[Filter] = []
    if source.language and not source.language.column:
        filters.append(partial(language.drop_reason, language.kept_labels(source.language), source.language.threshold))
    if source.quality:
        filters.append(gopher.quality)
    if source.repetition:
        filters.append(gopher.repetition)
    return filters + [load_user_filter(name, recipe_dir) for name in source.filters]


def first_reason(text: str, chars: int, source: SourceConfig, filters: list[Filter]) -> str | None:
    """Return the first reason to drop a text: its length, or a filter's. `chars` is the length of its document."""
    if source.max_chars and len(text) > source.max_chars:
        return "too long"
    if not text or text.isspace():
        return "empty"
    if chars < source.min_chars:
        return "too short"
    for text_filter in filters:
        if reason := text_filter(text):
            return reason
    return None


def filter_names(source: SourceConfig) -> list[str]:
    """Return the source's filters that are on, by their recipe keys or the user's own names."""
    before = ("where", "redact", "min_chars", "max_chars", "language", "quality", "repetition")
    after = ("line_rules", "boilerplate", "classifier")
    is_on = partial(getattr, source)
    return [*filter(is_on, before), *source.filters, *filter(is_on, after)]


def _path_beside(module: str, recipe_dir: Path) -> Path:
    return recipe_dir.joinpath(*module.split(".")).with_suffix(".py")


def user_filter_file(name: str, recipe_dir: Path) -> Path:
    """Return the source file of the filter `module:function`: beside the recipe, or else installed."""
    module, _, function = name.partition(":")
    if not function.isidentifier() or not all(map(str.isidentifier, module.split("."))):
        raise InputError(f"filters: write {name!r} as module:function")
    beside = _path_beside(module, recipe_dir)
    if beside.is_file():
        return beside
    try:
        spec = find_spec(module)
    except ImportError:
        spec = None
    if spec is None or not spec.has_location or spec.origin is None:
        raise InputError(f"filters: there is no {beside}, and no module {module!r} is installed")
    return Path(spec.origin)


def load_user_filter(name: str, recipe_dir: Path) -> Filter:
    """Load the filter `module:function`. The result raises FilterFailed if the function misbehaves."""
    module, _, function_name = name.partition(":")
    path = user_filter_file(name, recipe_dir)
    if str(recipe_dir) not in sys.path:  # last, so that it can import its neighbours and shadows nothing
        sys.path.append(str(recipe_dir))
    try:
        # A file beside the recipe is run from its source, since the cache key is the source and bytecode can be stale.
        is_beside = path == _path_beside(module, recipe_dir)
        namespace = runpy.run_path(str(path), run_name=module) if is_beside else vars(import_module(module))
    except Exception as error:
        raise InputError(f"filters: {path} failed to load: {type(error).__name__}: {error}") from None
    function = namespace.get(function_name)
    if not callable(function):
        raise InputError(f"filters: {path} has no function {function_name!r}")

    def checked(text: str) -> str | None:
        try:
            reason: str | None = function(text)
        except Exception as error:
            message = textwrap.shorten(str(error), MAX_REASON_CHARS, placeholder="…")  # it may quote the document
            raise FilterFailed(f"the filter {name} raised {type(error).__name__}: {message}") from None
        is_reason = isinstance(reason, str) and 0 < len(reason) <= MAX_REASON_CHARS and "\n" not in reason
        if reason is not None and not is_reason:
            raise FilterFailed(
                f"the filter {name} returned {reprlib.repr(reason)}. A filter cannot edit the text: it returns None to "
                f"keep a document, or the reason to drop it, as one line of up to {MAX_REASON_CHARS} characters"
            )
        return reason

    return checked
