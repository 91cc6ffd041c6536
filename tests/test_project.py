"""The package and its manual."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from lmkiln import Recipe
from lmkiln.cli.parser import build_parser
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


def test_the_recipe_reference_is_current():
    assert (ROOT / "docs/recipe.md").read_text() == runpy.run_path(ROOT / "docs/reference.py")["page"]()


@pytest.mark.parametrize("block", blocks("yaml"))
def test_the_manuals_recipes_are_valid(tmp_path, block):
    least = "" if block.startswith("name:") else "name: x\ndata: {sources: [{name: a, files: a.txt}]}\n"
    (tmp_path / "r.yaml").write_text(least + block)
    assert Recipe.load(tmp_path / "r.yaml").name


@pytest.mark.parametrize("line", [x for block in blocks("sh") for x in block.splitlines() if x.startswith("lmkiln ")])
def test_the_manuals_commands_parse(line):
    assert build_parser().parse_args(shlex.split(line, comments=True)[1:]).command


def test_the_wheel_lacks_no_module(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "workspace", "*.egg-info")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source], check=True, cwd=tmp_path
    )
    packed = {name.removeprefix("lmkiln/") for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()}
    found = {str(path.relative_to(source)) for pattern in ("*.py", "*.yaml") for path in source.rglob(pattern)}
    expected = {name for name in found if not name.startswith(("tests/", "benchmarks/", "docs/", "build/"))}
    assert {name for name in packed if name.endswith((".py", ".yaml"))} == expected
