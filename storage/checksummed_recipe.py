"""A run's `recipe.yaml`, whose first line is a comment with the checksum of the rest."""

import zlib

from ..recipes import syntax
from ..recipes.fields import JsonDict

_HEADING = b"# Do not edit: change a run with --set, or fork it. Checksum: "


def encode(tree: JsonDict) -> bytes:
    body = syntax.dump(tree).encode()
    return b"%s%d\n%s" % (_HEADING, zlib.crc32(body), body)


def is_whole(data: bytes) -> bool:
    heading, _, body = data.partition(b"\n")
    return heading == b"%s%d" % (_HEADING, zlib.crc32(body))
