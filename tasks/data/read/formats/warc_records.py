"""Where a WARC file's records begin and end, and how reading goes on after a broken one.

FastWARC's own iterator ends at the first broken record, and takes a wrong length on trust.
"""

import re
import zlib
from collections.abc import Iterator
from typing import IO

from ..pages import MAX_PAGE_BYTES
from ..streams import blocks

_MAX_HEADER_BYTES = 2**15
_GZIP_START = re.compile(b"\x1f\x8b\x08")
# The standard ends a line with CR LF. ClueWeb09 has LF alone.
_RECORD_START = re.compile(rb"WARC/[01]\.\d\d?\r?\n")
_HEADER_END = re.compile(rb"\n\r?\n")
_LENGTH = re.compile(rb"\ncontent-length:[ \t]*(\d{1,18})[ \t]*\r?\n", re.I)
_RECORD_END = re.compile(rb"[\r\n]*+(WARC/|\Z)")
_BROKEN_RECORD = b"WARC/1.0\r\n\r\n"


class _Lookahead:
    """A buffer over a stream of blocks. `data` is the start of what is not yet consumed."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._blocks = pieces
        self.data = bytearray()

    def fill(self, size: int) -> bool:
        """Buffer at least `size` bytes, or all that are left. Return whether there are any."""
        while len(self.data) < size and (block := next(self._blocks, None)) is not None:
            self.data += block
        return bool(self.data)

    def skip_to(self, pattern: re.Pattern[bytes]) -> None:
        """Discard at least one byte, and all up to the next match of a short pattern."""
        while not (match := pattern.search(self.data, 1)):
            del self.data[:-32]  # the start of a match may be in the last bytes
            held = len(self.data)
            self.fill(held + 1)
            if len(self.data) == held:
                self.data.clear()
                return
        del self.data[: match.start()]


def gzip_members(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield the stream decompressed. Crawlers compress each record alone, so a damaged one gives one broken record.

    A member that is larger than a page may be a whole file, so damage there is an error.
    """
    ahead = _Lookahead(blocks(stream))
    is_lost = False  # whether the next member is being searched for, after damage
    while ahead.fill(1):
        member = zlib.decompressobj(zlib.MAX_WBITS | 16)
        text = bytearray()
        used = 0
        is_large = False
        try:
            while not member.eof:
                ahead.fill(used + 1)
                if not (piece := ahead.data[used : used + 2**13]):
                    raise zlib.error("it ends too early")
                text += member.decompress(piece)
                used += len(piece) - len(member.unused_data)
                if is_lost and not text and used > 2**12:  # or each false start would be read to the file's end
                    raise zlib.error("no member starts here")
                is_large = is_large or max(used, len(text)) > MAX_PAGE_BYTES
                if is_large:  # pass it on as it comes
                    yield bytes(text)
                    text.clear()
                    del ahead.data[:used]
                    used = 0
        except zlib.error:
            if is_large or len(_RECORD_START.findall(text)) > 1:
                raise
            if not is_lost:
                yield _BROKEN_RECORD
            is_lost = True
            ahead.skip_to(_GZIP_START)
        else:
            is_lost = False
            yield bytes(text)
            del ahead.data[:used]


def records(pieces: Iterator[bytes]) -> Iterator[bytes | None]:
    """Yield each record's bytes: only the header if it is too large, and None if its stated length is wrong."""
    ahead = _Lookahead(pieces)
    while ahead.fill(_MAX_HEADER_BYTES):
        header_end = _HEADER_END.search(ahead.data, 0, _MAX_HEADER_BYTES)
        header_size = header_end.end() if header_end else 0
        length = _LENGTH.search(ahead.data, 0, header_size) if _RECORD_START.match(ahead.data) else None
        size = header_size + int(length[1]) if length else 0
        if size > MAX_PAGE_BYTES + 2 * _MAX_HEADER_BYTES:
            yield bytes(ahead.data[:header_size])
        else:
            ahead.fill(size + _MAX_HEADER_BYTES)
            if 0 < size <= len(ahead.data) and (end := _RECORD_END.match(ahead.data, size)):
                yield bytes(ahead.data[:size])
                del ahead.data[: end.start(1)]
                continue
            yield None
        ahead.skip_to(_RECORD_START)
