"""The package and its manual."""

import os
import runpy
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
from support import LMKILN, ROOT, command, command_json, dialogues, pairs, prose, quiz, write_jsonl, write_recipe
from support.families import write_base
from support.manual import blocks, commands


def test_the_recipe_reference_is_current():
    assert (ROOT / "docs/recipe.md").read_text() == runpy.run_path(ROOT / "docs/reference.py")["page"]()


@pytest.mark.parametrize("block", blocks("yaml"))
def test_the_manuals_recipes_are_valid(tmp_path, block):
    least = "" if block.startswith("name:") else "name: x\ndata: {sources: [{name: a, files: a.txt}]}\n"
    (tmp_path / "r.yaml").write_text(least + block)
    assert Recipe.load(tmp_path / "r.yaml").name


@pytest.mark.parametrize("words", commands("sh") + commands("bash"), ids=" ".join)
def test_the_manuals_commands_parse(words):
    assert build_parser().parse_args(words).command


@pytest.mark.slow
def test_the_manuals_commands_run(tmp_path, prefect):
    """In order, on a few documents. The third walk, and what serves or trains many runs, have tests of their own."""
    write_jsonl(tmp_path / "corpus/a.jsonl", prose(40))
    write_jsonl(tmp_path / "chats.jsonl", dialogues(40))
    write_jsonl(tmp_path / "quiz.jsonl", quiz(20))
    for side, suffix in (("from", "de"), ("to", "en")):
        (tmp_path / f"train.{suffix}").write_text("".join(pair[side] + "\n" for pair in pairs(40)))
    write_base(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    for words in commands("sh"):
        if words[0] == "fork":
            last = Workspace(tmp_path / "workspace").run("novels").total_steps
            words = [word.replace("2100", str(last + 2)).replace("2000", str(last)) for word in words]
        if words[0] == "chat":
            assert subprocess.check_output([LMKILN, *words], cwd=tmp_path, input=b"Why?\n").strip()
        elif words[0] not in ("ui", "worker", "sweep", "forecast"):
            command(tmp_path, *words)
    states = {run["name"]: run["state"] for run in command_json(tmp_path, "status")["runs"]}
    assert states == dict.fromkeys(("novels", "faster", "gentler", "helper", "de-en"), "finished")
    assert list(tmp_path.glob("out/helper.F*.gguf"))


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
    action, said = ("run", "tiny finished at step 20") if way == "wheel" else ("plan", "tokenizer")
    assert said in subprocess.check_output([home / "bin/lmkiln", action], **alone)
