import gzip
import random

import pytest

from lmkiln.errors import BadFile
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.tracking import mlflow_store
from support import (
    command,
    command_json,
    finish,
    later_stages,
    new_run,
    prose,
    ranks_in_training,
    start,
    wait_for,
    write_jsonl,
    write_recipe,
)

SOURCES = [{"name": "s", "files": "corpus"}]
SCORING = {"every": 999, "max_tokens": 5000}  # enough text for a gain to be significant


def garbage(seed):
    dice = random.Random(seed)
    return ["".join(dice.choices("QXZ#%&0189", k=300)) for _ in range(200)]


@pytest.mark.slow
def test_refreshes_promote_skip_and_decline(tmp_path, prefect):
    write_jsonl(tmp_path / "corpus/m.jsonl", prose(200))
    write_recipe(tmp_path, SOURCES, train={"steps": 150}, eval=SCORING, checkpoint={"every": 999})
    home = Workspace(tmp_path / "workspace")

    def refreshed(*flags):
        result = command_json(tmp_path, "refresh", *flags)
        champion = mlflow_store.connect(home).get_model_version_by_alias("tiny", "champion")
        return result["name"], result["refresh"]["outcome"], int(champion.version), result["refresh"]["declined_files"]

    assert refreshed() == ("tiny", "first", 1, [])
    write_jsonl(tmp_path / "corpus/a.jsonl", prose(100, 1))
    stopped = start(tmp_path, "refresh")
    ranks_in_training(home.run("tiny-2"), 1)
    stopped.terminate()
    finish(stopped, 75)
    write_jsonl(tmp_path / "corpus/z.jsonl", garbage(0))  # too late for the unfinished run
    assert refreshed() == ("tiny-2", "promoted", 2, [])
    assert list(home.run("tiny-2").manifest.new) == ["corpus/a.jsonl"]
    (tmp_path / "corpus/z.jsonl").rename(tmp_path / "aside")
    assert refreshed() == ("tiny-2", "skipped", 2, [])
    (tmp_path / "aside").rename(tmp_path / "corpus/z.jsonl")
    assert refreshed() == ("tiny-2", "declined", 2, ["corpus/z.jsonl"])
    assert refreshed() == ("tiny-2", "skipped", 2, ["corpus/z.jsonl"])
    assert refreshed("--retry") == ("tiny-2", "declined", 2, ["corpus/z.jsonl"])

    assert command_json(tmp_path, "promote", "tiny")["champion"] == "tiny"
    assert refreshed() == ("tiny", "skipped", 1, ["corpus/z.jsonl"])
    assert "Waiting: " in command(tmp_path, "status").stdout


@pytest.mark.slow
def test_a_corrupt_file_is_set_aside_and_status_tells_how_each_night_went(tmp_path, prefect):
    name = "[v1] model"
    write_jsonl(tmp_path / "corpus/m.jsonl", prose(200))
    write_recipe(tmp_path, SOURCES, name=name, train={"steps": 30}, eval=SCORING, checkpoint={"every": 999})
    command(tmp_path, "refresh")
    (tmp_path / "corpus/cut.jsonl.gz").write_bytes(b"\x1f\x8b\x08")
    write_jsonl(tmp_path / "corpus/good.jsonl", prose(60, 1))
    result = command_json(tmp_path, "refresh")
    outcome = result["refresh"]
    assert (result["name"], outcome["outcome"], outcome["new_files"]) == (
        f"{name}-2",
        "promoted",
        ["corpus/good.jsonl"],
    )
    assert list(outcome["unreadable_files"]) == ["corpus/cut.jsonl.gz"]
    table = command(tmp_path, "status").stdout
    assert "corpus/cut.jsonl.gz cannot be read" in table
    assert ["champion" in line for line in table.splitlines()[1:3]] == [False, True]

    assert command_json(tmp_path, "eval", f"{name}@champion")["name"] == f"{name}-2"
    assert f"{name} is not the champion" in command(tmp_path, "generate", name, "The").stderr
    assert "it is the champion" in command(tmp_path, "delete", f"{name}@champion", status=2).stderr

    (tmp_path / "corpus").rename(tmp_path / "unmounted")
    command(tmp_path, "refresh", status=2)
    last = command_json(tmp_path, "status", name)["last_refresh"]
    assert (last["outcome"], "no file matches corpus" in last["summary"]) == ("failed", True)
    (tmp_path / "unmounted").rename(tmp_path / "corpus")
    (tmp_path / "corpus/cut.jsonl.gz").write_bytes(gzip.compress(b'"Mended."\n'))
    outcome = command_json(tmp_path, "refresh")["refresh"]
    assert (outcome["waiting_files"], outcome["unreadable_files"]) == (["corpus/cut.jsonl.gz"], {})


def test_of_a_group_of_small_files_the_corrupt_one_is_named(tmp_path):
    for number in range(150):
        path = write_jsonl(tmp_path / f"corpus/{number}.jsonl", prose(30, number))
        path.write_text("stray\n" + path.read_text())
    (tmp_path / "corpus/corrupt.jsonl").write_text("garbage\n" * 200)
    with pytest.raises(BadFile) as caught:
        new_run(tmp_path, SOURCES)
    assert caught.value.name == "corpus/corrupt.jsonl"


@pytest.mark.slow
def test_a_name_stands_for_all_of_a_models_work(tmp_path, prefect):
    write_jsonl(tmp_path / "corpus/m.jsonl", prose(200))
    (chat, _) = later_stages(tmp_path)
    gate = tmp_path / "gate"
    (tmp_path / "rules.py").write_text(
        f"import os, time\ndef wait(text):\n    open({f'{gate}-reached'!r}, 'w').close()\n"
        f"    while not os.path.exists({str(gate)!r}):\n        time.sleep(0.05)\n"
    )
    chat["data"]["sources"][0]["filters"] = ["rules:wait"]
    write_recipe(tmp_path, SOURCES, then=[chat], eval=SCORING, checkpoint={"every": 999})
    home = Workspace(tmp_path / "workspace")

    preparing = start(tmp_path, "run")
    wait_for((tmp_path / "gate-reached").exists, 240)
    stopping = start(tmp_path, "stop", "tiny")
    wait_for(home.flow_stop_request("tiny").read)
    gate.touch()
    finish(stopping)
    finish(preparing, 75)
    assert (home.run("tiny").is_finished(), home.run("tiny.chat").exists()) == (True, False)
    assert command_json(tmp_path, "run", "tiny")["name"] == "tiny.chat"

    write_jsonl(tmp_path / "corpus/a.jsonl", prose(80, 1))
    refreshing = start(tmp_path, "refresh")
    ranks_in_training(home.run("tiny-2"), 1)
    stopped = command_json(tmp_path, "stop", "tiny")
    finish(refreshing, 75)
    assert (stopped["name"], stopped["state"], home.last_refresh("tiny").read()["outcome"]) == (
        "tiny-2",
        "stopped",
        "stopped",
    )
    resumed = command_json(tmp_path, "run", "tiny")
    assert (resumed["name"], resumed["champion"], resumed["last_refresh"]["outcome"]) == ("tiny-2", True, "promoted")
