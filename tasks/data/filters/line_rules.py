"""The line rules of C4 (Raffel et al. 2020) and FineWeb (Penedo et al. 2024), with the thresholds of their code.

C4's list of bad words is left out. Like Gopher's rules, these suit only languages that are written with spaces.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ....recipes.source import LineRules

_SENTENCE_MARKS = ".?!।॥؟۔։።。？！"
_LINE_ENDS = (*_SENTENCE_MARKS, *"\"'”’“»«")
_SENTENCE_END = re.compile(f"[{_SENTENCE_MARKS}](?!\\w|[{_SENTENCE_MARKS}])")
_CITATION = re.compile(r"\[(\d*|edit|citation needed)\]")
_NOTICES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")


class Verdict(NamedTuple):
    """What is left of a text, the lines that went with the reason for each, and any reason to drop it all."""

    text: str
    removed: list[tuple[str, str]]
    reason: str | None


def _c4_line_fault(line: str, *, needs_end_mark: bool) -> str | None:
    words = line.split()
    lower = line.lower()
    if len(words) < 3:
        return "too few words"
    if needs_end_mark and (not line.endswith(_LINE_ENDS) or line.endswith("...")):
        return "no end mark"
    if max(map(len, words)) > 1000:
        return "a word too long"
    if "javascript" in lower or any(notice in lower for notice in _NOTICES):
        return "a notice"
    return None


def c4(text: str, *, needs_end_mark: bool = True) -> Verdict:
    """Remove citation marks, and the lines that are no sentences or are notices. Judge what is left."""
    kept: list[str] = []
    removed = []
    for line in text.split("\n"):
        if not (line := _CITATION.sub("", line).strip()):
            if kept and kept[-1]:
                kept.append("")
        elif fault := _c4_line_fault(line, needs_end_mark=needs_end_mark):
            removed.append((f"c4: {fault}", line))
        else:
            kept.append(line)
    left = "\n".join(kept).strip() + text[len(text.rstrip("\n")) :]  # a chunk's last line break parts it from the next
    reason = None
    if "lorem ipsum" in left.lower():
        reason = "c4: lorem ipsum"
    elif "{" in left:
        reason = "c4: curly bracket"
    elif sum(max(1, len(_SENTENCE_END.findall(line))) for line in kept if line) < 5:
        reason = "c4: too few sentences"
    return Verdict(left, removed, reason)


def fineweb(text: str) -> str | None:
    """Return the first of FineWeb's rules that the text breaks, or None."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if sum(line.endswith(_LINE_ENDS) for line in lines) < 0.12 * len(lines):
        return "fineweb: lines without an end mark"
    if sum(len(line) <= 30 for line in lines) > 0.67 * len(lines):
        return "fineweb: short lines"
    if sum(len(line) * (count - 1) for line, count in Counter(lines).items()) > 0.01 * sum(map(len, lines)):
        return "fineweb: repeated lines"
    if len(lines) > 0.3 * len(text.split()):
        return "fineweb: a list"
    return None


def apply(text: str, rules: Sequence[LineRules]) -> Verdict:
    """Apply C4's rules, then FineWeb's. Together they keep the lines without an end mark, as FineWeb does."""
    verdict = c4(text, needs_end_mark="fineweb" not in rules) if "c4" in rules else Verdict(text, [], None)
    if "fineweb" in rules and not verdict.reason:
        return verdict._replace(reason=fineweb(verdict.text))
    return verdict
