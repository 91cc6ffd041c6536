"""The package and its manual."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from lmkiln import Recipe
from lmkiln.cli.parser import build_parser
from lmkiln.storage.workspace import Workspace
from support import ROOT, command, command_json, dialogues, pairs, prose, quiz, write_jsonl, write_recipe
from support.families import write_base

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


COMMANDS = [line for block in blocks("sh") for line in block.splitlines() if line.startswith("lmkiln ")]


@pytest.mark.parametrize("line", COMMANDS)
def test_the_manuals_commands_parse(line):
    assert build_parser().parse_args(shlex.split(line, comments=True)[1:]).command


@pytest.mark.slow
def test_the_manuals_commands_run(tmp_path, prefect):
    """In order, on a few documents. Those that serve or train many runs have tests of their own."""
    write_jsonl(tmp_path / "corpus/a.jsonl", prose(40))
    write_jsonl(tmp_path / "chats.jsonl", dialogues(40))
    write_jsonl(tmp_path / "quiz.jsonl", quiz(20))
    for side, suffix in (("from", "de"), ("to", "en")):
        (tmp_path / f"train.{suffix}").write_text("".join(pair[side] + "\n" for pair in pairs(40)))
    write_base(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    for line in COMMANDS:
        if "--step 2000" in line:
            last = Workspace(tmp_path / "workspace").run("novels").total_steps
            line = line.replace("2000", str(last)).replace("2100", str(last + 2))
        words = shlex.split(line, comments=True)[1:]
        if words[0] not in ("ui", "worker", "sweep", "forecast"):
            command(tmp_path, *words)
    states = {run["name"]: run["state"] for run in command_json(tmp_path, "status")["runs"]}
    assert states == dict.fromkeys(("novels", "faster", "gentler", "chat", "de-en"), "finished")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    left_out = shutil.ignore_patterns(".*", "build", "workspace", "*.egg-info", "__pycache__", "tests")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("package") / "source", ignore=left_out)


@pytest.fixture(scope="module")
def wheel(source):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", source.parent, source]
    subprocess.run(build, check=True, cwd=source.parent)
    shutil.rmtree(source / "build")
    return next(source.parent.glob("*.whl"))


def test_the_wheel_lacks_no_module(source, wheel):
    packed = {name.removeprefix("lmkiln/") for name in zipfile.ZipFile(wheel).namelist()}
    found = {str(path.relative_to(source)) for pattern in ("*.py", "*.yaml") for path in source.rglob(pattern)}
    expected = {name for name in found if not name.startswith(("benchmarks/", "docs/"))}
    assert {name for name in packed if name.endswith((".py", ".yaml"))} == expected


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_runs_when_installed_elsewhere_beside_a_users_own_flows_and_tasks(tmp_path, source, wheel, prefect, way):
    home, project = tmp_path / "environment", tmp_path / "project"
    venv.create(home)
    (site,) = home.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # without the editable install's hook
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]) if way == "git" else ():
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *step], cwd=source, check=True)
    install = [home / "bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    alone = {"cwd": project, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}, "text": True}
    write_recipe(project)
    subprocess.run([*install, wheel if way == "wheel" else f"git+{source.as_uri()}"], check=True, **alone)
    (project / "flows").mkdir()
    for name in ("flows/__init__.py", "tasks.py"):
        (project / name).write_text("raise SystemExit('shadowed')")
    where = subprocess.check_output([home / "bin/python", "-c", "import lmkiln; print(lmkiln.__file__)"], **alone)
    assert where.startswith(str(site))
    assert "tiny finished at step 20" in subprocess.check_output([home / "bin/lmkiln", "run"], **alone)
