"""Turning ruby, formulas and some other inline elements into plain text, since the extractors would lose their words.

The nodes are resiliparse's, which belongs to the extra `web`.
"""

import re
from typing import Any

_CONTROLS = ("button", "label", "output")
_SELECTOR = ", ".join(("ruby", "math", "time", "blink", "noindex", *_CONTROLS, 'script[type^="math/tex"]'))
_HINT = re.compile(
    r"""<(?: /(?:ruby|math)>
        | /(?:time|blink|noindex|button|label|output)>(?:</\w+>){0,3}+\s*+[^<]  # before text
        | time(?<=[^>\s][^>]<time)  # after text
        | script\ type=.math/tex
    )""",
    re.VERBOSE | re.ASCII | re.IGNORECASE,
)
_WRAPPERS = ("a", "b", "em", "i", "kbd", "samp", "small", "span", "strong")
_LETTER = re.compile(r"[^\W\d_]")
# Wikipedia, KaTeX and MathJax hide the MathML in such an element, beside a picture of the formula.
_FORMULA_WRAPPERS = {"mwe-math-element", "katex", "MathJax"}
_FORMULA_WRAPPER_LEVELS = 3
_MAX_FORMULA_DEPTH = 50
_TEX_BY_TAG = {
    ("msup", 2): "{}^{{{}}}",
    ("msub", 2): "{}_{{{}}}",
    ("msubsup", 3): "{}_{{{}}}^{{{}}}",
    ("munder", 2): "{}_{{{}}}",
    ("mover", 2): "\\overset{{{1}}}{{{0}}}",
    ("munderover", 3): "{}_{{{}}}^{{{}}}",
    ("mfrac", 2): "\\frac{{{}}}{{{}}}",
    ("mroot", 2): "\\sqrt[{1}]{{{0}}}",
}
"""By a MathML element's tag and its number of children."""
_SEPARATOR_BY_TAG = {"mtable": " \\\\ ", "mtr": " & ", "mfenced": ", "}
_FRAME_BY_TAG = {"msqrt": "\\sqrt{{{}}}", "mtable": "\\begin{{matrix}} {} \\end{{matrix}}", "mfenced": "({})"}


def _mathml_as_tex(node: Any, depth: int = 0) -> str:
    if node.tag.startswith("annotation"):
        return ""
    children = node.child_nodes if depth < _MAX_FORMULA_DEPTH else []
    parts = [_mathml_as_tex(child, depth + 1) for child in children if not child.tag.startswith("#")]
    if template := _TEX_BY_TAG.get((node.tag, len(parts))):
        return template.format(*parts)
    text: str = _SEPARATOR_BY_TAG.get(node.tag, "").join(parts) if parts else node.text.strip()
    return _FRAME_BY_TAG.get(node.tag, "{}").format(text)


def _formula(node: Any) -> str:
    """Return a formula in TeX: the author's own if the page has it. The delimiters are trafilatura's."""
    if node.tag == "script":
        tex = node.text
    elif (annotation := node.query_selector('annotation[encoding="application/x-tex"]')) is not None:
        tex = annotation.text
    else:
        tex = node.getattr("alttext") or _mathml_as_tex(node)
    if not (tex := " ".join(tex.split())):
        return ""
    is_block = node.getattr("display") == "block" or "mode=display" in node.getattr("type", "")
    return f"\\[{tex}\\]" if is_block else f"\\({tex}\\)"


def _with_picture(formula: Any) -> Any:
    """Return the element that holds the formula and its picture, or else the formula."""
    node = formula
    for _ in range(_FORMULA_WRAPPER_LEVELS):
        if (node := node.parent) is None or node.tag == "body":
            break
        if _FORMULA_WRAPPERS.intersection(node.getattr("class", "").split()):
            return node
    return formula


def _base_text(ruby: Any) -> str:
    """Return the text of ruby, and remove the readings that stand over it."""
    for reading in ruby.query_selector_all("rt, rp, rtc"):
        reading.parent.remove_child(reading)
    return str(ruby.text)


def _is_in_sentence(node: Any) -> bool:
    """Whether words stand beside an element. A control needs text on both sides, or it is a `Read more` or the like."""
    is_control = node.tag in _CONTROLS
    while node.prev is None and node.next is None and node.parent is not None and node.parent.tag in _WRAPPERS:
        node = node.parent
    sides = [side.text.strip() if side is not None and side.tag == "#text" else "" for side in (node.prev, node.next)]
    return any(map(_LETTER.search, sides)) and (all(sides) or not is_control)


def flattened(html: str) -> str:
    """Return the page with each such element replaced by its text."""
    from resiliparse.parse.html import HTMLTree

    if not _HINT.search(html):  # most pages have none, and are spared the parsing
        return html
    tree: Any = HTMLTree.parse(html)
    replacements = []
    for node in tree.body.query_selector_all(_SELECTOR) if tree.body is not None else ():
        if node.tag in ("math", "script"):
            replacements.append((_with_picture(node), _formula(node)))
        elif node.tag == "ruby":
            replacements.append((node, _base_text(node)))
        elif _is_in_sentence(node) and node.query_selector("div, p, script, select, style, svg") is None:
            replacements.append((node, node.text))
    for node, text in replacements:
        if node.parent is not None:  # two formulas may share a wrapper
            node.parent.replace_child(tree.create_text_node(text), node)
    return str(tree) if replacements else html
