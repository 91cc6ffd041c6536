"""A web page's bytes, and how they become text."""

import re
from typing import NamedTuple

MAX_PAGE_BYTES = 2**23

_JUDGED_BYTES = 2**11
_CONTROL_CHARACTER = re.compile("[\0-\x08\x0b\x0e-\x1a\x1c-\x1f]")  # not the escape, which ISO-2022-JP is full of
_MAX_CONTROL_SHARE = 0.03  # compressed data has a tenth, while a page may have a stray one
_UNREADABLE_CHARACTER = re.compile("[\0-\x08\x0e-\x1f\ufffd]")
_MAX_UNREADABLE_SHARE = 0.01
_DOCUMENT_SIGNATURES = ("%PDF-", "%!PS", "{\\rtf")  # of formats that may start with pages of ASCII


class Page(NamedTuple):
    """A web page whose text is still to be extracted."""

    html: bytes
    content_type: str | None = None
    """The server's `Content-Type`, which may name a charset."""
    encoding: str | None = None
    """The encoding that the source names. It wins over the server's."""
    url: str | None = None
    """Its top-level domain hints at the encoding of a page that declares none."""

    def decode(self) -> str:
        """Return the HTML as a browser reads it."""
        from w3lib.encoding import html_to_unicode, resolve_encoding  # of the extra `web`

        if self.encoding and not resolve_encoding(self.encoding):  # one that browsers lack, such as cp437
            return self.html.decode(self.encoding, "replace")
        content_type = f"text/html; charset={resolve_encoding(self.encoding)}" if self.encoding else self.content_type
        return html_to_unicode(content_type, self.html, url=self.url)[1]

    def is_other_file(self) -> bool:
        """Whether the bytes are a PDF, an image or the like, whatever they are labelled as."""
        head = self.html[:_JUDGED_BYTES]
        if head.lstrip().decode("latin-1").startswith(_DOCUMENT_SIGNATURES):
            return True
        return is_binary(head) and _has_control_characters(self._replace(html=head).decode())  # UTF-16 has none then


def _has_control_characters(text: str) -> bool:
    return len(_CONTROL_CHARACTER.findall(text)) > _MAX_CONTROL_SHARE * len(text)


def is_binary(data: bytes) -> bool:
    """Whether the data starts with more control bytes than text has."""
    return _has_control_characters(data[:_JUDGED_BYTES].decode("latin-1"))


def is_garbled(text: str) -> bool:
    """Whether a page's text has more than a few characters that a browser could not show."""
    return len(_UNREADABLE_CHARACTER.findall(text)) > max(2, _MAX_UNREADABLE_SHARE * len(text))
