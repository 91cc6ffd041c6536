"""The base class and the value types that all sections of a recipe share."""

import re
from decimal import Decimal
from difflib import get_close_matches
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from ..errors import InputError

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
MAX_DIGITS = 100
"""Of any number in a recipe, and of one in a condition."""
_NUMBER = re.compile(r"(-?\d[\d_]*(?:\.\d+)?(?:e[+-]?\d{1,2})?) ?([kmbt]?)")


def _whole_number(value: Any) -> Any:
    """Convert text such as `400k`, `2.5B` or `1e6` to an int."""
    if isinstance(value, str) and (match := _NUMBER.fullmatch(value.strip().lower())):
        number = Decimal(match[1].replace("_", ""))
        if number.adjusted() < MAX_DIGITS:
            number *= _SUFFIXES[match[2]]
        if number.adjusted() >= MAX_DIGITS:
            raise ValueError(f"has more than the limit of {MAX_DIGITS} digits")
        if number == int(number):
            return int(number)
    if isinstance(value, str | bool):
        raise ValueError("should be a whole number, such as 2000, 400k or 2B")
    return value


def _listed(value: Any) -> Any:
    """Let a single string stand for a list of one, and a `Path` for a string."""
    items = [value] if isinstance(value, str | PurePath) else value
    return [str(item) if isinstance(item, PurePath) else item for item in items] if isinstance(items, list) else items


JsonDict = dict[str, Any]
"""A JSON object whose keys are not fixed, such as a recipe before validation or a stage's settings."""

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1, le=10**18), BeforeValidator(_whole_number)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
# Limits far beyond any real run, so that a slip such as `1e9` is refused before anything is allocated or looped over.
Few = Annotated[int, Field(ge=1, le=4096), BeforeValidator(_whole_number)]
"""A number of layers, heads, experts, processes or machines."""
Size = Annotated[int, Field(ge=1, le=2**20), BeforeValidator(_whole_number)]
"""A width, a sequence length or a number of rows."""
Vocabulary = Annotated[int, Field(ge=1, le=2**22), BeforeValidator(_whole_number)]
Multiple = Annotated[float, Field(gt=0, le=10**6)]
"""A number of epochs."""
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
OneOrMany = BeforeValidator(_listed)
Texts = Annotated[list[str], OneOrMany]


class Section(BaseModel):
    """A mapping in the recipe. It is immutable, and refuses keys that it does not know."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def written(self) -> JsonDict:
        """Return the keys that were given, as nested dicts, without the defaults."""
        return self.model_dump(mode="json", exclude_unset=True)

    def replace(self, **values: object) -> Self:
        """Return a validated copy with these keys set. For a whole recipe, use `Recipe.with_values`."""
        try:
            return self.model_validate(self.written() | values)
        except ValidationError as error:
            raise InputError(explain(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, section: Any) -> Any:
        if section is None:  # a heading with nothing under it
            return {}
        for key in section if isinstance(section, dict) else ():
            if key not in cls.model_fields:
                close = get_close_matches(str(key).lower(), cls.model_fields, n=1)
                hint = f"did you mean `{close[0]}`?" if close else f"the keys here are {', '.join(cls.model_fields)}"
                raise PydanticCustomError("unknown_key", "unknown key; {hint}", {"key": str(key), "hint": hint})
        return section


def explain(error: ValidationError) -> str:
    """Return pydantic's errors as one message, with a clause for each faulty key."""
    faults: dict[str, list[str]] = {}
    for fault in error.errors():
        # Pydantic puts the names of a union's members among the keys.
        parts = [str(part) for part in fault["loc"] if re.fullmatch(r"\w+", str(part))]
        if fault["type"] == "unknown_key":
            parts.append(fault["ctx"]["key"])
        message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
        message = {"missing": "is required", "model_type": "should be a mapping"}.get(fault["type"], message)
        faults.setdefault(".".join(parts), []).append(message)
    return "; ".join(f"{key}: {', or '.join(messages)}".removeprefix(": ") for key, messages in faults.items())
