"""Replacing e-mail addresses, IP addresses and phone numbers by fixed placeholders.

Each pattern starts with one character or a class of them, which `re` scans for quickly, and each of its repeats is
bounded, so the time is linear in the text. What stands before that character is matched backwards.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from ipaddress import IPv6Address
from urllib.parse import unquote

from ....recipes.source import PersonalDetail

STAND_INS: dict[PersonalDetail, str] = {"email": "[EMAIL]", "ip": "[IP]", "phone": "[PHONE]"}

Spans = Iterator[tuple[int, int]]

_LETTER = "A-Za-zÀ-ÖØ-öø-ɏΑ-ωЀ-ӿ"  # not of all scripts: Chinese puts no space beside an address
_LABEL = f"[{_LETTER}0-9-]{{1,63}}+"
_DOMAIN = re.compile(rf"@(?:{_LABEL}\.){{1,8}}(?!(?:png|jpe?g|gif|svg|webp)\b)[{_LETTER}]{{2,24}}+")
_REVERSED_MAILBOX = re.compile(rf"(?:[{_LETTER}0-9_%+-]|['.](?=[{_LETTER}0-9_]))+")

_IPV4 = re.compile(
    r"[0-9](?<![A-Za-z0-9].)(?<![0-9]\..)[0-9]{0,2}+(?:\.(?:0|[1-9][0-9]{0,2}+)){3}(?!\.?[0-9]|[A-Za-z])"
)
_BEFORE_A_VERSION = re.compile(
    r"(\b(version|ver|v|release|build|firmware|section|chapter)s?\b\W{0,3}|§ ?|[=<>~]= ?)\Z", re.I
)
_AFTER_A_SUM = re.compile(r",[0-9]{2}\b(?!\.[0-9])| ?(€|EUR\b|Euro)")
_IPV6_TAIL = re.compile(r":[0-9A-Fa-f]{0,4}+(?::[0-9A-Fa-f]{0,4}+){1,7}+(?:\.[0-9]{1,3}){0,3}+(?![A-Za-z0-9])")
_IPV6_HEAD = re.compile(r"(?<![A-Za-z0-9:])[0-9A-Fa-f]{1,4}\Z")
_UNLIKE_CODE = re.compile(r"[23f]\w{3}:|::ffff:|:*+\w++(?::++\w++){2}", re.I)

_GAP = "[ \u00a0\u202f./\u2011\u2013-]"
_SEPARATOR = rf"(?:\){_GAP}?|{_GAP}?\(| [/-] |{_GAP})"
_NUMBERS = re.compile(rf"[0-9+(](?:[0-9+(),;]|{_GAP}){{8,}}+")  # a stretch that is long enough to hold a phone number
_GROUPS = rf"\+?[0-9]{{0,15}}+(?:{_SEPARATOR}[0-9]{{1,12}}+){{0,7}}"
_DIGIT_GROUPS = re.compile(rf"[0-9+(]{_GROUPS}")
_OWN_DIGIT_GROUPS = re.compile(rf"[0-9+(](?<![A-Za-z0-9+].)(?<![0-9][.,].){_GROUPS}")  # no part of a word or a number
_NORTH_AMERICAN = re.compile(
    rf"(?:1[ .-]?)?(?:\([2-9]\d\d\){_GAP}?\d{{3}}{_GAP}|[2-9]\d\d(?P<gap>[.\u2011\u2013-])\d{{3}}(?P=gap))\d{{4}}"
)
_PHONE = re.compile(
    rf"""\(?(?:\+|00(?=[1-9]))[1-9].*  # with a country code
    | {_NORTH_AMERICAN.pattern}
    | \(?0[1-9].{{7,}}  # with a trunk prefix""",
    re.VERBOSE,
)
# After other digits, such as a postcode, only these forms count. The others would be found in any table.
_BEFORE_A_CLEAR_PHONE = re.compile(
    rf"""[0-9][ \u00a0,](?= {_NORTH_AMERICAN.pattern}
    | \+[1-9]
    | \(0[1-9]\d{{0,3}}\)  # an area code in brackets
    | 0[1-9]\d{{1,3}}(?:/\d{{5}}|[ ]\d{{6}})  # an area code before one long group
    | 0[1-9]\d[ ]\d{{4}}[ ]\d{{4}}\b  # as in London
    )""",
    re.VERBOSE,
)
_BETWEEN_PHONES = re.compile(r"[ \u00a0]?[,;/-][ \u00a0]?|[ \u00a0]")
_EXTENSION = re.compile(r"(?:x|ext\.?)[0-9]{1,6}\b", re.I)
_GOES_ON = re.compile(r"[A-Za-z0-9]|[,:][0-9]")
_DATE_OR_SUM = re.compile(r"\d\d([./-])\d\d?\1(\d{4}|\d\d(?!\1))\b.*|.*[ .]000[ .]000|\+\d+\.\d{1,6}|\d\d[./]\d{4}\D.*")
_PHONE_DIGITS = range(9, 16)
_ESCAPE = re.compile(r"(?:\\(?:[nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}))+")


def _emails(text: str) -> Spans:
    for match in _DOMAIN.finditer(text):
        start = match.start()
        if mailbox := _REVERSED_MAILBOX.match(text[max(0, start - 64) : start][::-1]):
            yield start - mailbox.end(), match.end()


def _ipv4_addresses(text: str) -> Spans:
    """Yield IPv4 addresses. Four numbers of one digit each are a version, a section or at most a public name server."""
    for match in _IPV4.finditer(text):
        start, stop = match.span()
        if 9 < max(map(int, match[0].split("."))) < 256:
            is_version = _BEFORE_A_VERSION.search(text, max(0, start - 12), start)
            if not is_version and not _AFTER_A_SUM.match(text, stop):
                yield start, stop


def _ipv6_addresses(text: str) -> Spans:
    """Yield IPv6 addresses of three groups, or of two that start like a real one: `a::b` and `x[1::2]` are code."""
    for match in _IPV6_TAIL.finditer(text):
        head = _IPV6_HEAD.search(text, max(0, match.start() - 4), match.start())
        start = head.start() if head else match.start()
        if not head and not match[0].startswith("::"):  # the first colon is no part of it, as in `Host:2001:…`
            start += 1
        address = text[start : match.end()]
        if address.endswith(":") and not address.endswith("::"):
            address = address[:-1]
        if _UNLIKE_CODE.match(address) and re.search("[0-9]", address):
            with suppress(ValueError):
                IPv6Address(address)
                yield start, start + len(address)


def _possible_ends(text: str, start: int) -> list[int]:
    """Return where a phone number that starts here could end, nearest first: after its digits, a space or a slash."""
    groups = _DIGIT_GROUPS.match(text, start)
    if not groups or len(groups[0]) < _PHONE_DIGITS.start or _DATE_OR_SUM.fullmatch(groups[0]):
        return []
    cuts = [cut.start() for cut in re.finditer(r"(?<=[0-9])(?:[ \u00a0/]|\Z)", groups[0])]
    numbers = (groups[0][:cut] for cut in cuts)
    return [start + len(n) for n in numbers if _PHONE.fullmatch(n) and sum(map(str.isdigit, n)) in _PHONE_DIGITS]


def _next_phone(text: str, end: int) -> int | None:
    """Return the start of a phone number that follows at once on the one that ends here."""
    between = _BETWEEN_PHONES.match(text, end)
    return between.end() if between and _possible_ends(text, between.end()) else None


def _phone_end(text: str, start: int) -> int | None:
    """Return the end of the phone number that starts here: where another follows, or else as late as possible."""
    ends = _possible_ends(text, start)
    if end := next((end for end in ends if _next_phone(text, end)), None):
        return end
    is_clear = bool(ends) and _NORTH_AMERICAN.fullmatch(text, start, ends[0])
    ends = [end for end in ends if is_clear or not re.match("/[0-9]", text[end : end + 2])]
    if not ends:
        return None
    if extension := _EXTENSION.match(text, ends[-1]):
        return extension.end()
    is_followed_by_cell = is_clear and text.startswith(",", ends[-1])
    return ends[-1] if is_followed_by_cell or not _GOES_ON.match(text, ends[-1]) else None


def _phone_numbers(text: str) -> Spans:
    position = 0
    for numbers in _NUMBERS.finditer(text):
        starts = {match.end() for match in _BEFORE_A_CLEAR_PHONE.finditer(text, *numbers.span())}
        for match in _OWN_DIGIT_GROUPS.finditer(text, *numbers.span()):
            is_in_brackets = match[0].startswith("(") and match[0].count("(") > match[0].count(")")
            starts.add(match.start() + is_in_brackets)
        for first_start in sorted(starts):
            start = first_start if first_start >= position else None
            while start is not None and (end := _phone_end(text, start)):
                yield start, end
                position = end
                start = _next_phone(text, end)


# Each finder runs only on a text with this many digits in a row, separators aside, which is much quicker to test.
_FINDERS: list[tuple[PersonalDetail, Callable[[str], Spans], int]] = [
    ("email", _emails, 0),
    ("ip", _ipv6_addresses, 0),
    ("ip", _ipv4_addresses, 5),
    ("phone", _phone_numbers, _PHONE_DIGITS.start),
]
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_SEPARATOR_BYTES = b" ./()-" + bytes(range(128, 256))


def redact(text: str, details: Sequence[PersonalDetail]) -> str:
    """Return the text with a placeholder for each of these details."""
    zeros = text.encode(errors="replace").translate(_DIGITS_TO_ZEROS, _SEPARATOR_BYTES)
    for detail, find, digits in _FINDERS:
        if detail in details and b"0" * digits in zeros:
            parts = []
            position = 0
            for start, stop in find(text):
                parts += [text[position:start], STAND_INS[detail]]
                position = stop
            if parts:
                text = "".join([*parts, text[position:]])
    return text


def redact_quoted(text: str, details: Sequence[PersonalDetail]) -> str:
    """Redact a URL, or a message that quotes a cell. Their escapes are undone only if there is something to replace."""
    plain = _ESCAPE.sub(" ", unquote(text))
    return text if (redacted := redact(plain, details)) == plain else redacted
