"""Reading YAML that may be anything, with limits on its nesting and on what its aliases repeat."""

from typing import Any, NamedTuple

import yaml

from ..errors import InputError

MAX_DEPTH = 50
MAX_REPEATED_VALUES = 50_000
MAX_REPEATED_CHARS = 5_000_000


class InvalidYAML(InputError):
    """A text that is not YAML."""


class _OverLimit(yaml.MarkedYAMLError):
    """A text that is YAML, but would take too much to hold."""


class _Extent(NamedTuple):
    """The size of a node, with its aliases written out."""

    depth: int
    values: int
    chars: int


class LimitedLoader(yaml.SafeLoader):
    """A safe loader that measures each node as it is composed, and gives each alias a copy of its own."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._extents: dict[yaml.Node, _Extent] = {}  # of the nodes that are complete
        self._depth = 0
        self._repeated_values = 0
        self._repeated_chars = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._depth += 1
        self._require_depth(self._depth, event)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._count_alias(node, event)
        else:
            self._extents[node] = self._measure(node)
        return node

    def _measure(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1, 1, len(node.value))
        children = (
            [child for pair in node.value for child in pair] if isinstance(node, yaml.MappingNode) else node.value
        )
        extents = [self._extents[child] for child in children]
        return _Extent(
            1 + max((extent.depth for extent in extents), default=0),
            1 + sum(extent.values for extent in extents),
            sum(extent.chars for extent in extents),
        )

    def _require_depth(self, depth: int, event: Any) -> None:
        if depth > MAX_DEPTH:
            problem = f"nested too deeply; the limit is {MAX_DEPTH} levels"
            raise _OverLimit(problem=problem, problem_mark=event.start_mark)

    def _count_alias(self, node: yaml.Node, event: Any) -> None:
        if node not in self._extents:
            problem = f"the alias *{event.anchor} stands inside what it repeats"
            raise _OverLimit(problem=problem, problem_mark=event.start_mark)
        extent = self._extents[node]
        self._require_depth(self._depth + extent.depth, event)
        self._repeated_values += extent.values
        self._repeated_chars += extent.chars
        if self._repeated_values > MAX_REPEATED_VALUES or self._repeated_chars > MAX_REPEATED_CHARS:
            limit = f"{MAX_REPEATED_VALUES:,} values or {MAX_REPEATED_CHARS:,} characters"
            raise _OverLimit(
                problem=f"its aliases repeat more than the limit of {limit}", problem_mark=event.start_mark
            )

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            value = super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):  # as for `!!int a`, or the date 2024-13-01
            problem = f"this is no {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None
        del self.constructed_objects[node]  # or setting a key under one alias would change the others too
        return value


def load(text: str | bytes, origin: str, loader: type[LimitedLoader] = LimitedLoader) -> Any:
    """Return the value of a YAML text. `origin` names it in the InputError for a fault."""
    try:
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        place = f"{origin}, line {error.problem_mark.line + 1}" if error.problem_mark else origin
        if isinstance(error, _OverLimit):
            raise InputError(f"{place}: {error.problem}") from None
        raise InvalidYAML(f"{place}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise InvalidYAML(f"{origin}: not UTF-8 text; save it as UTF-8") from None
    except (ValueError, OverflowError):
        raise InvalidYAML(f"{origin}: not valid YAML: the number of an escape or a directive is too large") from None
