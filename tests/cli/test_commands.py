"""The installed command, as a user meets it."""

import json
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import httpx
import pytest

import lmkiln
from lmkiln import Recipe
from lmkiln.cli.output import table
from lmkiln.storage.formats import manifest
from lmkiln.storage.workspace import Workspace
from support import FRENCH, LMKILN, command, command_json, finish, prose, start, wait_for, write_jsonl, write_recipe


@pytest.fixture(scope="module")
def project(tmp_path_factory, prefect_api):
    """A finished run, in a folder that has modules of its own under lmkiln's and its libraries' names."""
    folder = tmp_path_factory.mktemp("my project's ${home}")
    for name in ("tasks", "flows", "tokenizers", "mlflow"):
        (folder / f"{name}.py").write_text("raise SystemExit('shadowed')")
    write_recipe(folder)
    return folder, json.loads(finish(start(folder, "run", "--json", env={"PREFECT_API_URL": prefect_api})).stdout)


def test_run_reports_a_finished_registered_model(project):
    folder, result = project
    assert (result["state"], result["step"], result["model_version"]) == ("finished", 20, 1)
    assert [attempt["ended"] for attempt in result["attempts"]] == ["finished"]
    (listed,) = command_json(folder, "status")["runs"]
    assert (result, command_json(folder, "status", "tiny")) == (listed | {"earlier": []}, listed)
    assert "finished at step 20" in command(folder, "status", "tiny").stdout


def test_a_second_run_does_nothing(project):
    folder, result = project
    before = {path: path.stat().st_mtime_ns for path in (folder / "workspace/runs").rglob("*")}
    assert command_json(folder, "run") == result
    assert {path: path.stat().st_mtime_ns for path in (folder / "workspace/runs").rglob("*")} == before


def test_a_new_rate_is_refused_under_the_old_name_and_finds_all_data_cached_under_a_new_one(project, prefect):
    folder, _ = project
    assert (
        "train.optimizer.lr: 'auto' -> 0.02"
        in command(folder, "run", "--set", "train.optimizer.lr=2e-2", status=2).stderr
    )
    shutil.copytree(folder / "workspace/cache", folder / "other/cache")
    again = command(folder, "run", "--set", "train.optimizer.lr=2e-2", "--set", "name=faster", "--workspace", "other")
    assert "Warning" not in again.stderr

    def recorded():
        query = {"flows": {"name": {"any_": ["prepare"]}}, "sort": "START_TIME_DESC", "limit": 1}
        latest = httpx.post(f"{prefect}/flow_runs/filter", json=query).json()[0]["id"]
        tasks = httpx.post(f"{prefect}/task_runs/filter", json={"flow_runs": {"id": {"any_": [latest]}}}).json()
        return len(tasks) == 4 and {task["name"].split()[0]: task["state_name"] for task in tasks}

    assert wait_for(recorded) == dict.fromkeys(("clean", "dedup", "tokenizer", "pack"), "Cached")


def test_generate_eval_and_export(project):
    folder, result = project
    assert command_json(folder, "export", "tiny", "out")["export"] == str(folder / "out")
    texts = [command(folder, "generate", run, "The potter", "--seed", 3).stdout for run in ("tiny", "out")]
    assert texts[0] == texts[1]
    assert texts[0].startswith("The potter")
    assert command_json(folder, "eval", "out")["metrics"]["val/loss"] == pytest.approx(result["metrics"]["val/loss"])
    (folder / "french.txt").write_text(FRENCH)
    foreign = command_json(folder, "eval", "out", "--data", "french.txt")["metrics"]
    assert foreign["val/french/bits_per_byte"] > result["metrics"]["val/bits_per_byte"]
    assert "steps kept: 10, 15, 20" in command(folder, "generate", "tiny", "x", "--checkpoint", 3, status=2).stderr


def test_init_fits_a_recipe_that_plan_accepts_without_changing_anything(tmp_path):
    write_jsonl(tmp_path / "texts/no.jsonl", [{"id": "a", "body": text} for text in prose(50)])
    (tmp_path / "livre.txt").write_text(FRENCH)
    command(tmp_path, "init", "texts/no.jsonl", "livre.txt", "--output", "sub/r.yaml")
    sources = Recipe.load(tmp_path / "sub/r.yaml").data.sources
    assert [(s.name, s.files, s.text) for s in sources] == [
        ("no", ["../texts/no.jsonl"], "body"),
        ("livre", ["../livre.txt"], "text"),
    ]
    plan = command_json(tmp_path, "plan", "sub/r.yaml")
    assert (plan["problems"], {stage["cached"] for stage in plan["stages"]}) == ([], {False})
    assert not (tmp_path / "workspace").exists()
    assert (
        "no column 'x'" in command(tmp_path, "plan", "sub/r.yaml", "--set", "data.sources.no.text=x", status=2).stderr
    )
    assert "exists" in command(tmp_path, "init", "livre.txt", "--output", "sub/r.yaml", status=2).stderr


def test_plan_lists_every_problem_and_still_tells_what_it_can(tmp_path):
    write_recipe(tmp_path, [{"name": "s", "files": "absent.txt"}], compute={"device": "cuda", "devices": 99})
    plan = command_json(tmp_path, "plan", status=2)
    assert [
        word in problem for word, problem in zip(("absent.txt", "compute.device"), plan["problems"], strict=True)
    ] == [True] * 2
    assert plan["parameters"]["total"] == 34_752


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "absent.yaml"], "absent.yaml"),
        (["run", "--set", "model.widht=3"], "model.widht"),
        (["run", "--set", "data.sources.0.files=gone.jsonl"], "gone.jsonl"),
        (["run", "--set", "data.sources.0.files=empty.jsonl"], "empty.jsonl"),
        (["status", "nobody"], "no run called 'nobody'"),
    ],
)
def test_a_fault_exits_2_with_one_message(tmp_path, prefect, arguments, said):
    write_recipe(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    result = command(tmp_path, *arguments, "--json", status=2)
    assert said in json.loads(result.stdout)["error"]
    assert result.stderr.count("error") == 1
    assert "Traceback" not in result.stderr


def test_a_table_aligns_wide_characters_and_keeps_text_as_it_is():
    rows = [["run", "step"], ["小说", "5"], ["[bold]x", "1,000"]]
    assert table(rows, right=[1]) == "run       step\n小说         5\n[bold]x  1,000"


def test_help_imports_no_library():
    code = "import sys, lmkiln.cli.main as m; m.build_parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pydantic", "numpy", "torch", "prefect", "rich"} & set(loaded)


def test_status_and_stop_import_no_array_library():
    code = "import sys, lmkiln.cli.commands.running; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "lmkiln.cli.commands.status" in loaded
    assert not {"numpy", "pyarrow"} & set(loaded)


def test_two_prepares_at_once_agree_and_neither_imports_torch(tmp_path, prefect):
    write_recipe(tmp_path)
    both = [start(tmp_path, "prepare", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"}) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(finish, both))
    assert json.loads(results[0].stdout)["sources"] == json.loads(results[1].stdout)["sources"]
    imported = {line.rpartition("|")[2].strip() for result in results for line in result.stderr.splitlines()}
    assert "prefect" in imported
    assert "torch" not in imported
    assert len(list(Workspace(tmp_path / "workspace").store.path("cache").glob("*/[!.]*/manifest.json"))) == 4


def imported_by(folder, *arguments, status=0):
    """Return the modules that a command imported before its first line of output, and all of them."""
    lines = command(folder, *arguments, status=status, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.splitlines()
    names = [line.rpartition("|")[2].strip() if line.startswith("import time:") else None for line in lines]
    return set(names[: names.index(None)]), set(names)


def test_what_needs_no_server_speaks_first_and_imports_neither_prefect_nor_torch(project):
    folder, _ = project
    wrong_column = ("run", "--set", "name=other", "--set", "data.sources.0.text=body")
    for arguments, status in ((["prepare"], 0), (["run"], 0), (wrong_column, 2)):
        before_speaking, in_all = imported_by(folder, *arguments, status=status)
        assert not {"pydantic", "numpy"} & before_speaking
        assert not {"prefect", "mlflow", "torch"} & in_all
    assert not (folder / "workspace/prefect/prefect.db").exists()


def test_version_completion_and_a_prompt_from_standard_input(project):
    folder, _ = project
    assert command(folder, "--version").stdout == f"lmkiln {lmkiln.__version__}\n" == f"lmkiln {version('lmkiln')}\n"
    assert dir(lmkiln) == ["Recipe", "__version__", "errors", "load", "prepare", "run"]
    complete = 'COMP_WORDS=(lmkiln logs --fo); COMP_CWORD=2; _shtab_lmkiln; echo "${COMPREPLY[@]}"'
    script = command(folder, "completion", "bash").stdout + complete
    assert subprocess.check_output(["bash", "-c", script], text=True) == "--follow\n"
    piped = subprocess.check_output([LMKILN, "generate", "tiny", "-", "--json"], input=b"The\r\npotter\r\n", cwd=folder)
    assert json.loads(piped) == command_json(folder, "generate", "tiny@champion", "The\npotter")


def test_logs_tell_of_the_attempt_and_of_the_export(project):
    lines = command(project[0], "logs", "tiny").stdout.splitlines()
    assert [line.partition(", begun")[0] for line in lines if line.startswith("==")] == [
        *("== attempt 1", "== attempt 1 ended as finished", "== the export", "== the export ended as finished")
    ]
    assert sum("validation loss" in line for line in lines) == 2


def test_verify_finds_rot_that_no_timestamp_shows_and_delete_lists_first(project, tmp_path):
    shutil.copytree(project[0] / "workspace", tmp_path / "workspace")
    assert command_json(tmp_path, "gc", "--verify")["damaged"] == {}
    home = Workspace(tmp_path / "workspace")
    (shard,) = home.root.glob("cache/pack/*/train.arrow")
    shard.write_bytes(shard.read_bytes()[::-1])
    manifest.amend(shard.parent, created=time.time())  # as if the bytes had rotted untouched
    key = str(shard.parent.relative_to(home.root))
    assert home.find_corruption(key) is None
    assert command_json(tmp_path, "gc", "--verify", status=1)["damaged"] == {key: "train.arrow is damaged"}
    command(tmp_path, "gc", "--verify", "--yes", "--keep-checkpoints")
    assert not shard.exists()
    assert command_json(tmp_path, "eval", "tiny")["metrics"]["val/loss"] == pytest.approx(
        project[1]["metrics"]["val/loss"]
    )

    command(tmp_path, "fork", "tiny", "child", "--step", 10)
    assert "child starts from it" in command(tmp_path, "delete", "tiny", "--yes", status=2).stderr
    with home.run("child").lease.hold():
        assert "is running" in command(tmp_path, "delete", "child", "--yes", status=2).stderr
    assert "runs/child/checkpoints" in command(tmp_path, "delete", "child").stdout
    assert home.run("child").exists()
    for name in ("child", "tiny"):
        command(tmp_path, "delete", name, "--yes")
    assert list(home.runs_dir.iterdir()) == []


def test_init_makes_a_source_of_each_languages_folder_and_plan_a_line_of_each_stage_and_source(tmp_path):
    for number, text in enumerate(prose(95)):
        for code, own in (("en", text), ("fr", f"{FRENCH} {number}")):
            (tmp_path / "texts" / code).mkdir(parents=True, exist_ok=True)
            (tmp_path / "texts" / code / f"{number}.py").write_text(own)
    assert "--format" in command(tmp_path, "init", "texts", status=2).stderr
    written = command(tmp_path, "init", "texts", "--format", "text").stdout
    assert re.findall(r'name: "(\w+)"|# language: (\w+)', written) == [
        *(("texts", ""), ("en", ""), ("", "en"), ("fr", ""), ("", "fr"))
    ]
    jobs = command(tmp_path, "plan").stdout.split("\n\n")[1]
    assert [" ".join(line.split()[:2]) for line in jobs.splitlines()] == [
        *("clean en", "clean fr", "dedup all", "tokenizer all", "pack en", "pack fr")
    ]
