"""A recipe with `then`, through the installed command, and a conversation with its last model."""

import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import pytest
from mlflow import MlflowClient

from lmkiln.storage.workspace import Workspace
from support import LMKILN, command, command_json, later_stages, ranks_in_training, start, wait_for, write_recipe

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def chain(tmp_path_factory, prefect_api):
    """The command is killed in the last stage, and given again."""
    folder = tmp_path_factory.mktemp("chain")
    env = {"PREFECT_API_URL": prefect_api}
    stages = later_stages(folder, steps=60)
    stages[0]["train"]["optimizer"] = {"lr": 0.01}
    write_recipe(folder, then=stages)
    process = start(folder, "run", env=env)
    ranks = ranks_in_training(Workspace(folder / "workspace").run("tiny.polite"), 1, steps=6, seconds=400)
    for pid in (process.pid, ranks[0].pid):
        os.kill(pid, signal.SIGKILL)
    process.communicate()
    return folder, command_json(folder, "run", env=env)


def test_it_resumes_in_the_stage_where_it_stopped_and_mlflow_links_the_runs(chain):
    folder, result = chain
    runs = [*result["earlier"], result]
    assert [(run["name"], run["model_version"], len(run["attempts"])) for run in runs] == [
        ("tiny", 1, 1),
        ("tiny.chat", 1, 1),
        ("tiny.polite", 1, 2),
    ]
    assert result["metrics"]["val/preference_accuracy"] > 0.9
    client = MlflowClient(f"sqlite:///{folder}/workspace/mlflow.db")
    parents = [client.get_run(run["mlflow_run_id"]).data.tags.get("lmkiln.parent_run_id") for run in runs]
    assert parents == [None, runs[0]["mlflow_run_id"], runs[1]["mlflow_run_id"]]
    assert "tiny.polite has finished; there is nothing to do" in command(folder, "run").stderr


def test_chat_edits_lines_and_survives_ctrl_c_and_a_message_that_is_too_long(chain):
    terminal, its_side = pty.openpty()
    os.set_blocking(terminal, False)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_side)
    arguments = [LMKILN, "chat", "tiny.polite", "--json"]
    process = subprocess.Popen(arguments, cwd=chain[0], text=True, **streams | {"stdout": subprocess.PIPE})
    screen = bytearray()

    def shows(text, times=1):
        def is_there():
            with suppress(BlockingIOError):
                screen.extend(os.read(terminal, 2**16))
            return screen.count(text) >= times

        wait_for(is_there, 90)

    try:
        shows(b"\n> ")
        os.write(terminal, b"about Nobody\x01What \n")  # Ctrl-A goes to the line's start
        shows(b"\n> ", 2)
        os.write(terminal, b"never mind")
        shows(b"never mind")
        process.send_signal(signal.SIGINT)
        shows(b"\n> ", 3)
        os.write(terminal, b"x" * 300 + b"\n")
        shows(b"context holds 240")
        shows(b"\n> ", 4)
        os.write(terminal, b"\x04")
        turns = json.loads(process.communicate(timeout=60)[0])["turns"]
    finally:
        process.kill()
    assert [turn["role"] for turn in turns] == ["user", "assistant"]
    assert turns[0]["content"] == "What about Nobody"
    assert turns[1]["content"].encode() in screen
    assert b"cut off" not in screen
