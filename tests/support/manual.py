"""The code blocks of the README and the manual."""

import re
import shlex

from support import ROOT

_FIRST = [ROOT / "docs/walks.md", ROOT / "README.md"]
PAGES = [*_FIRST, *sorted(set(ROOT.glob("docs/*.md")) - set(_FIRST))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


def commands(language):
    """Each `lmkiln` command's arguments, once. Those in `sh` need nothing else, and those in `bash` a bucket."""
    lines = [line for block in blocks(language) for line in block.splitlines() if line.startswith("lmkiln ")]
    return [list(words) for words in dict.fromkeys(tuple(shlex.split(line, comments=True)[1:]) for line in lines)]
