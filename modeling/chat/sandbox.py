"""The Jinja environment of chat templates, with limits on the time and the memory that a rendering may take.

A template comes with a downloaded model, so it may be anything. Jinja's sandbox keeps it from reaching Python, but not
from looping for ever or building a huge text. Here each pass of a loop and each call looks at the clock, and each
value that a template makes is measured. An operation that can make much from little is estimated before it runs.
"""

import json
import re
import string
import threading
import time
from collections.abc import Callable, Iterable, Iterator, MappingView
from functools import wraps
from typing import Any

from jinja2 import Environment, Template, nodes, pass_context, utils
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from ...errors import InputError

MAX_TEMPLATE_CHARS = 200_000
MAX_DIGITS = 1000
MAX_SECONDS = 1
MAX_VALUE_CHARS = 1_000_000
MAX_TOTAL_CHARS = 50_000_000
SCALE_CHARS = 20_000
"""The last three limits grow by as much again for each so many characters of the conversation."""

_MAX_BITS = (10**MAX_DIGITS).bit_length()
_CLOCK_INTERVAL = 0.05  # between two readings of the CPU's clock, which is slower to read than the wall's
_CONTAINERS = (list, tuple, dict, set, MappingView)
_PERCENT_FIELD = re.compile(r"%(?:\([^%]*\))?([-#+_^ \d.*]*)")
# These only pick from what they are given, so their results need no measuring.
_PICKING_FILTERS = {"count", "d", "default", "first", "items", "last", "length", "reject", "rejectattr", "select"}
_PICKING_FILTERS |= {"selectattr"}
_DICT_ATTRIBUTES = frozenset(dir(dict))


class TemplateOverLimit(InputError):
    """A chat template takes too much time or memory."""

    def __init__(self, what: str) -> None:
        super().__init__(f"tokenizer.chat_template: {what}")


def _size(value: Any, limit: float = float("inf")) -> int:
    """Return about how many characters a value has when it is written out. The count stops once it is over `limit`."""
    size = 0
    waiting = [value]
    while waiting and size <= limit:
        value = waiting.pop()
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, _CONTAINERS):
            items = [*value, *value.values()] if isinstance(value, dict) else list(value)  # type: ignore[arg-type]
            size += 2 * len(items)
            waiting += items
        elif isinstance(value, int):
            size += value.bit_length() // 3
    return size


class _Budget(threading.local):
    """What the rendering in this thread has used. Most renderings are too short to need their conversation measured."""

    def start(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._scale = 0.0  # not known yet
        self._spent = 0
        self._cpu_start: float | None = None
        self._next_reading = time.monotonic() + _CLOCK_INTERVAL

    def _scaled(self, limit: int) -> float:
        self._scale = self._scale or 1 + _size(self._variables) / SCALE_CHARS
        return limit * self._scale

    def check_clock(self) -> None:
        if (now := time.monotonic()) < self._next_reading:
            return
        self._next_reading = now + _CLOCK_INTERVAL
        if self._cpu_start is None:
            self._cpu_start = time.thread_time()
        if time.thread_time() - self._cpu_start > (limit := self._scaled(MAX_SECONDS)):
            raise TemplateOverLimit(f"it takes more than the limit of {limit:.0f} s for one conversation")

    def allow(self, chars: int) -> None:
        """Raise unless one value may be so large."""
        if chars > MAX_VALUE_CHARS and chars > (limit := self._scaled(MAX_VALUE_CHARS)):
            raise TemplateOverLimit(f"it makes a text or a list of more than the limit of {limit:,.0f} characters")

    def spend(self, chars: int) -> None:
        self._spent += chars
        if self._spent > MAX_VALUE_CHARS:
            self.allow(chars)
            self.check_clock()
            if self._spent > MAX_TOTAL_CHARS and self._spent > (limit := self._scaled(MAX_TOTAL_CHARS)):
                raise TemplateOverLimit(f"it makes more than the limit of {limit:,.0f} characters in all")

    def measure(self, value: Any) -> int:
        """Return a value's size, or some size over the limit. A list may hold another many times over."""
        size = _size(value, MAX_VALUE_CHARS)
        return _size(value, self._scaled(MAX_VALUE_CHARS)) if size > MAX_VALUE_CHARS else size


_budget = _Budget()


def _allow_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        raise TemplateOverLimit(f"it makes a number of more than the limit of {MAX_DIGITS:,} digits")


def _counted(value: Any) -> Any:
    """Return a value that the template has made, after counting it."""
    if type(value) is str:
        _budget.spend(len(value))
    elif isinstance(value, int):
        _allow_bits(value.bit_length())
    elif value:
        _budget.spend(_budget.measure(value))
    return value


def _counted_slice(value: Any) -> Any:
    """Return a slice after counting its length. Its items have been counted before."""
    _budget.spend(len(value))
    return value


@pass_context  # or Jinja would call it only once, while it compiles
def _timed(_: Context, value: Any) -> Any:
    _budget.check_clock()
    return value


def _added(left: Any, right: Any) -> Any:
    return _counted(left + right)


def _joined(pieces: Iterable[str]) -> str:
    """Join the output of a template, a macro or a block."""
    kept = []
    size = 0
    for piece in pieces:
        kept.append(piece)
        size += len(piece)
        if size > MAX_VALUE_CHARS:
            _budget.allow(size)
    _budget.spend(size)
    return "".join(kept)


def _width(options: list[Any]) -> int:
    """Return the largest of these numbers, or of these texts' lengths."""
    return max((abs(option) if isinstance(option, int) else _budget.measure(option) for option in options), default=0)


def _formatted_size(specs: list[str], values: list[Any]) -> int:
    """Estimate a formatted text from the specifications of its fields, such as `>10`."""
    if any("*" in spec or "{" in spec for spec in specs):
        raise TemplateOverLimit("it takes a field's width from a value, which has no limit; write the width out")
    widths = sum(int(digits[:20]) for spec in specs for digits in re.findall(r"[1-9]\d*", spec))
    return widths + len(specs) * _budget.measure(values)


def _percent_size(form: Any, values: list[Any]) -> int:
    return _formatted_size(_PERCENT_FIELD.findall(str(form)), values)


def _braces_size(form: str, values: list[Any]) -> int:
    return _formatted_size([spec for _, _, spec, _ in string.Formatter().parse(form) if spec is not None], values)


def _replaced_size(text: Any, options: list[Any]) -> int:
    text = text if isinstance(text, bytes) else str(text)
    counts = [text.count(old if isinstance(old, type(text)) else str(old)) for old in options[:2]]
    return max(counts[:1], default=0) * _budget.measure(options[1:2])


def _size_for_each_character(text: Any, options: list[Any]) -> int:
    return _budget.measure(text) * _budget.measure(options)


Estimate = Callable[[Any, list[Any]], int]
"""From the value that a filter or a method is applied to, and its arguments, to the most characters that it adds."""

_METHOD_ESTIMATES: dict[str, Estimate] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), lambda _, options: _width(options)),
    "expandtabs": lambda text, options: len(text) * _width(options),
    "format": _braces_size,
    "format_map": _braces_size,
    "join": lambda separator, options: len(separator) * sum(map(len, options)),
    "replace": _replaced_size,
    "strftime": lambda _, options: _percent_size(options, []),
    "translate": _size_for_each_character,
}
_FILTER_ESTIMATES: dict[str, Estimate] = {
    **dict.fromkeys(("batch", "slice"), lambda _, options: _width(options) * (2 + _budget.measure(options))),
    **dict.fromkeys(("urlize", "wordwrap"), _size_for_each_character),
    "center": lambda _, options: _width(options),
    "format": _percent_size,
    "indent": lambda text, options: (1 + len(str(text).splitlines())) * _width(options),
    "join": lambda items, options: len(items) * _budget.measure(options[:1]),
    "replace": _replaced_size,
    "round": lambda _, options: _width(options) ** 2,  # it computes ten to the power of its precision
    "sum": lambda items, options: len(items) * _budget.measure(items) if options else 0,  # of lists, it is quadratic
}


def _listed(values: Iterable[Any]) -> list[Any]:
    """Return the values, with any iterator among them as a list, so that its length is known."""
    return [list(value) if isinstance(value, Iterator) else value for value in values]


def _limited_filter(function: Callable[..., Any], estimate: Estimate | None) -> Callable[..., Any]:
    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        if estimate:
            args = tuple(_listed(args))
            subject, *options = (arg for arg in args if not isinstance(arg, Context | Environment | nodes.EvalContext))
            named = [kwargs[name] for name in sorted(kwargs, reverse=True)]  # `old` comes before `new`
            _budget.allow(estimate(subject, options + named))
        return _counted(function(*args, **kwargs))

    return limited


def _limited_map(function: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Iterator[Any]:
        size = 0
        for item in function(*args, **kwargs):
            size += _budget.measure(item)
            _budget.allow(size)
            _budget.check_clock()
            yield item

    return limited


def _to_json(value: Any, **options: Any) -> str:
    """Return a value as JSON. Unlike Jinja's filter, and like that of transformers, it leaves HTML as it is."""
    _budget.allow(_width([options.get("indent")]))
    options.setdefault("ensure_ascii", False)
    encoder = json.JSONEncoder(**options)
    if options.get("indent") or _budget.measure(options.get("separators")) > 8:
        return _joined(encoder.iterencode(value))
    return encoder.encode(value)


class _Namespace(utils.Namespace):
    """A namespace that prints without its contents, which change after it has been measured."""

    def __repr__(self) -> str:
        return "<Namespace>"


def _filter_node(name: str, node: nodes.Node, *args: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, list(args), [], None, None, lineno=node.lineno)


class _Instrument(NodeTransformer):
    """Sends a template's loops, sums, slices and literals through the filters that count them."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_filter_node("(timed)", nodes.Const(None, lineno=node.lineno))))
        if node.test:
            node.test = _filter_node("(timed)", node.test)
        return node

    def visit_Block(self, node: nodes.Block) -> nodes.Node:
        raise TemplateOverLimit("it has a `block`, which is for templates that extend others")

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        self.generic_visit(node)
        return _filter_node("(added)", node.left, node.right)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [part if isinstance(part, nodes.Const) else _filter_node("(counted)", part) for part in node.nodes]
        return _filter_node("(counted)", node)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _filter_node("(sliced)", node) if isinstance(node.arg, nodes.Slice) else node

    def _visit_literal(self, node: nodes.List | nodes.Dict | nodes.Tuple) -> nodes.Node:
        self.generic_visit(node)
        has_variables = any(name.ctx == "load" for name in node.find_all(nodes.Name))
        return _filter_node("(counted)", node) if has_variables else node

    visit_List = visit_Dict = visit_Tuple = _visit_literal


class ChatEnvironment(ImmutableSandboxedEnvironment):
    """The environment that transformers gives a chat template, with the limits."""

    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(_joined)

    def __init__(self, names: dict[str, Any]) -> None:
        """`names` are the further globals that the template sees."""
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters["tojson"] = _to_json
        for name in self.filters.keys() - _PICKING_FILTERS - {"map"}:
            self.filters[name] = _limited_filter(self.filters[name], _FILTER_ESTIMATES.get(name))
        self.filters["map"] = _limited_map(self.filters["map"])
        # No template can spell these names.
        self.filters |= {"(timed)": _timed, "(added)": _added, "(counted)": _counted, "(sliced)": _counted_slice}
        del self.globals["lipsum"]
        self.globals |= {"namespace": _Namespace, **names}

    def compile_limited(self, source: str) -> Template:
        if len(source) > MAX_TEMPLATE_CHARS:
            raise TemplateOverLimit(f"it is longer than the limit of {MAX_TEMPLATE_CHARS:,} characters")
        _budget.start({})  # Jinja computes constant expressions as it compiles
        template = self.from_string(_Instrument().visit(self.parse(source)).set_environment(self))
        template.globals = dict(template.globals)  # each rendering copies them, and a ChainMap is slow to copy
        return template

    def render_limited(self, template: Template, **variables: Any) -> str:
        _budget.start(variables)
        return template.render(variables)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Return an attribute, or else an item. The short cut for `message.role` pays for the limits' time."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if operator == "**":
                _allow_bits((abs(left).bit_length() - 1) * max(right, 0))
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            _budget.allow(times * _budget.measure(repeated))
        elif operator == "%" and isinstance(left, str | bytes):
            _budget.allow(_percent_size(left, [right]))
        return _counted(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _budget.check_clock()
        if isinstance(function, Macro):
            if function.catch_varargs or function.catch_kwargs:  # these become a list and a dict
                _counted([args, [value for name, value in kwargs.items() if not name.startswith("_")]])
            return super().call(context, function, *args, **kwargs)
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        name = getattr(method, "__name__", "")
        if name in _METHOD_ESTIMATES:
            args = tuple(_listed(args))
            # Jinja passes a loop's variables under names with an underscore.
            options = [*args, *(value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars"))]
            _budget.allow(_METHOD_ESTIMATES[name](method.__self__, options))
        result = super().call(context, function, *args, **kwargs)
        return result if name in ("get", "items", "keys", "values") else _counted(result)

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        """Apply a test for a filter such as `select`, which loops by itself."""
        _budget.check_clock()
        return super().call_test(*args, **kwargs)
