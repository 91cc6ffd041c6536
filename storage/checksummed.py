"""JSON that carries a checksum, so that its reader can tell whole content from damaged.

The checksum is an object's last field: the CRC-32 of all bytes before the comma that precedes it.
"""

import json
import zlib
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")

_CHECKSUM = "checksum"
_WRAPPED = "value"
"""The field that holds a value which is no object, or whose own fields could be taken for these two."""


def encode(value: Any, *, one_line: bool = False) -> bytes:
    """Return a JSON value as an object with a checksum, and a final newline."""
    is_plain_object = isinstance(value, dict) and value and value.keys().isdisjoint({_CHECKSUM, _WRAPPED})
    text = json.dumps(value if is_plain_object else {_WRAPPED: value}, indent=None if one_line else 1)
    fields = text.removesuffix("}").rstrip().encode()
    checksum = f'"{_CHECKSUM}": {zlib.crc32(fields)}'
    return fields + (f", {checksum}}}\n" if one_line else f",\n {checksum}\n}}\n").encode()


def decode(data: bytes) -> Any:
    """Return the value, or raise ValueError if the content is damaged.

    Format 1 has no checksums, so JSON without one passes. One flipped bit cannot hide both its name and its value.
    """
    fields = json.loads(data)
    if not isinstance(fields, dict) or len(fields) < 2:
        return fields
    last_name, last_value = next(reversed(fields.items()))
    matches = last_value == zlib.crc32(data.rpartition(b",")[0])
    if matches != (last_name == _CHECKSUM):
        raise ValueError("the checksum does not match")
    if not matches:
        return fields
    del fields[_CHECKSUM]
    return fields.get(_WRAPPED, fields)


def decode_as(shape: TypeAdapter[T], data: bytes | None) -> T | None:
    """Return the value, or None if the content is missing, damaged or of another shape."""
    try:
        return shape.validate_python(decode(data or b""))
    except ValueError:
        return None
