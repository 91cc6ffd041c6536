"""Recipes as text: YAML, `key=value` overrides, and flat keys."""

import json
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import yaml

from ..errors import InputError
from .fields import JsonDict
from .limited_yaml import MAX_DEPTH, LimitedLoader, load

LENGTH_KEYS = ("steps", "tokens", "epochs", "minutes")
"""The keys of `train` of which a recipe gives at most one."""


class _Loader(LimitedLoader):
    """A YAML loader that refuses duplicate keys, and leaves scalars as text for the schema to convert.

    YAML's own guesses would make the language `no` false, and `3e-4` a string.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    # The other tags would give values that JSON lacks, such as sets and bytes. The one that is None refuses them.
    yaml_constructors: ClassVar[dict[Any, Any]] = {
        tag: constructor
        for tag, constructor in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.endswith((":null", ":str", ":seq", ":map", ":bool", ":int", ":float"))
    }

    def compose_mapping_node(self, anchor: dict[Any, yaml.Node]) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key `{key.value}` stands twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


def _parse(text: str | bytes, origin: str) -> Any:
    return load(text, origin, _Loader)


_parse_file = lru_cache(maxsize=32)(_parse)  # a run's recipe is read many times, and PyYAML is slow


def read(path: Path) -> JsonDict:
    """Parse a recipe file into nested dicts, without validating it."""
    try:
        tree = deepcopy(_parse_file(path.read_bytes(), str(path)))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. `lmkiln init` writes a recipe") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path}: a recipe is a mapping with at least `name` and `data`")
    return tree


def require_unicode(tree: JsonDict, origin: str) -> None:
    """Refuse text that could not be stored: a command line's bytes that are no UTF-8, or YAML's `\\ud800`."""
    try:
        json.dumps(tree, ensure_ascii=False, default=str, skipkeys=True).encode()
    except UnicodeEncodeError as error:
        before = error.object[max(0, error.start - 20) : error.start]
        raise InputError(f"{origin}: what follows `{before}` is not UTF-8 text") from None


def dump(tree: JsonDict) -> str:
    """Return a recipe's nested dicts as YAML."""
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100)


def override(tree: JsonDict, assignment: str) -> None:
    """Apply a user's `a.b=value` to `tree` in place."""
    key, equals, text = assignment.partition("=")
    if not equals or not key:
        raise InputError(f"--set {assignment}: write it as key=value, such as train.steps=100")
    is_yaml = text.startswith(("[", "{", '"', "'")) or text in ("", "null", "~")
    assign(tree, key, _parse(text, f"--set {key}") if is_yaml else text)


def assign(tree: JsonDict, key: str, value: Any) -> None:
    """Set a dotted key of `tree` in place.

    An item of a list is addressed by its index or its name. Setting one of the LENGTH_KEYS removes the others.
    """
    *parents, last = key_parts(key)
    if len(parents) >= MAX_DEPTH:
        raise InputError(f"--set {key[:60]}…: nested too deeply; the limit is {MAX_DEPTH} levels")
    node: Any = tree
    for part in parents:
        slot = _slot(node, part, key, adds=last in ("files", "hub", "source"))
        if isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        node = node[slot]
    slot = _slot(node, last, key, adds=isinstance(value, dict))
    if isinstance(node, list) and isinstance(value, dict) and not last.isdecimal():
        value = {"name": last} | value
    if parents[-1:] == ["train"] and last in LENGTH_KEYS and value is not None:
        for length in LENGTH_KEYS:
            node.pop(length, None)
    node[slot] = value


def key_parts(key: str) -> list[str]:
    """Split `a.b[0].c` into its names and indexes."""
    return key.strip().replace("[", ".").replace("]", "").split(".")


def lookup(tree: JsonDict, key: str) -> Any:
    """Return the value of a key as `override` takes it, or None if the tree lacks it."""
    node: Any = tree
    for part in key_parts(key):
        slot = _slot(node, part, key, adds=False)
        node = node.get(slot) if isinstance(node, dict) else node[slot]
        if node is None:
            break
    return node


def split_values(text: str, origin: str) -> list[str]:
    """Split `a,b,[c,d]` at its outer commas, into values as `override` takes them."""
    values = _parse(f"[{text}\n]", origin)  # on a line of its own, no `#` can hide the bracket
    return [json.dumps(value, ensure_ascii=False, default=str) for value in values]


def _slot(node: Any, part: str, key: str, *, adds: bool) -> Any:
    """Return the dict key or list index that `part` names in `node`. With `adds`, append a missing list item."""
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise InputError(f"--set {key}: what holds `{part}` is a single value; set that as a whole")
    for index, item in enumerate(node):
        if part == str(index) or (isinstance(item, dict) and item.get("name") == part):
            return index
    if adds and (part == str(len(node)) or not part.isdecimal()):
        node.append({"name": part})
        return len(node) - 1
    raise InputError(f"--set {key}: the list has no item `{part}`; give a name, or an index from 0")


def flatten(tree: Any, prefix: str = "") -> JsonDict:
    """Return the leaves of nested dicts under their dotted keys. Lists of plain values count as leaves."""
    if isinstance(tree, list) and tree and isinstance(tree[0], dict):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {prefix.removesuffix("."): tree}
    return {key: leaf for name, value in tree.items() for key, leaf in flatten(value, f"{prefix}{name}.").items()}
