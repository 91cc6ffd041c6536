"""The queries of URLs, whose values may be secrets.

A recipe is stored and shown in many places, and no list of names could tell a secret from any other value. So a recipe
names an environment variable for each value, and only the request itself ever holds it.
"""

import os
import re
from urllib.parse import quote

from ..errors import InputError

# In a bucket's URL, a question mark without a `name=` after it is a wildcard.
_QUERY = re.compile(r"(?:https?://[^?]*\?|://[^?]*\?(?=[\w-]+=))(.*)", re.I | re.S)
_VARIABLE = re.compile(r"(=?)\$\{(\w+)\}", re.A)
_HARMLESS_PARAMETER = re.compile(r"([\w.-]+=)?\$\{\w+\}|[\w.-]+=(true|false|0|1)|download|raw|", re.A | re.I)


def has_query_values(url: str) -> bool:
    """Whether the URL's query has a value that is written out, other than a switch such as `download=true`."""
    query = _QUERY.search(url)
    return bool(query and not all(map(_HARMLESS_PARAMETER.fullmatch, query[1].split("&"))))


def require_no_query_values(url: str) -> None:
    if has_query_values(url):
        raise InputError(
            f"{url.partition('?')[0]}: its query may hold a secret, which would be stored and logged. Take each value "
            "from the environment, as in ?key=${KEY}, or the whole query, as in ?${QUERY}"
        )


def with_variables_filled(url: str) -> str:
    """Return the URL to request. A variable after `=` is one value, and any other a query that is escaped already."""
    address, mark, query = url.partition("?")

    def fill(variable: re.Match[str]) -> str:
        equals, name = variable.groups()
        if not (value := os.environ.get(name)):
            raise InputError(f"{url} needs the environment variable {name}")
        return f"={quote(value, safe='')}" if equals else value.removeprefix("?")

    return address + mark + _VARIABLE.sub(fill, query)


def without_queries(message: object) -> str:
    """Return a library's message with the query of each URL in it left out."""
    return re.sub(r"\?\S+", "?…", str(message))
