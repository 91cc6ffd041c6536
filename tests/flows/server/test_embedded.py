"""With no server configured."""

import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from lmkiln.flows.server import processes, ui
from lmkiln.storage.workspace import Workspace
from support import command, command_json, finish, prose, start, write_jsonl, write_recipe

pytestmark = pytest.mark.slow


def test_a_pools_tasks_reach_one_embedded_server_whose_old_history_gc_trims(tmp_path):
    def query(sql):
        with closing(sqlite3.connect(tmp_path / "workspace/prefect/prefect.db")) as database:
            return database.execute(sql).fetchall()

    def counts():
        assert query("PRAGMA foreign_key_check") == []
        tables = ("flow_run", "task_run", "task_run_state", "artifact", "events")
        return [query(f"SELECT count(*) FROM {table}")[0][0] for table in tables]

    for number in range(2):
        write_jsonl(tmp_path / f"corpus/{number}.jsonl", prose(60, number))
    write_recipe(tmp_path, [{"name": "s", "files": "corpus"}], compute={"workers": 2})
    process, ports = start(tmp_path, "prepare"), set()
    while process.poll() is None:
        with suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
            ports |= {words[words.index("--port") + 1] for own in family if "--factory" in (words := own.cmdline())}
        time.sleep(0.2)
    finish(process)
    assert len(ports) == 1  # the pool's workers started no server of their own
    assert query("SELECT state_name FROM task_run") == [("Completed",)] * 4

    once = counts()
    assert all(once)
    assert command_json(tmp_path, "gc", "--yes")["history"]["flow_runs"] == 0
    assert "1 flow run(s) with 4 task run(s), can go" in command(tmp_path, "gc", "--keep-days", 0).stdout
    assert counts() == once
    command(tmp_path, "gc", "--keep-days", 0, "--yes")
    assert not any(counts())
    command(tmp_path, "prepare", "--rebuild", "--set", "compute.workers=1")
    assert counts()[:2] == once[:2]


def test_a_corrupt_database_is_named_and_repair_replaces_it(tmp_path):
    write_recipe(tmp_path)
    (tmp_path / "workspace/prefect").mkdir(parents=True)
    (tmp_path / "workspace/prefect/prefect.db").write_bytes(b"\xa5" * 9000)
    assert "prefect.db is damaged; the runs are not" in command(tmp_path, "prepare", status=1).stderr
    assert len(command_json(tmp_path, "repair")["set_aside"]) == 1
    command(tmp_path, "prepare")


def test_the_history_outlives_damage_to_every_other_file_beside_it(tmp_path):
    folder = tmp_path / "workspace/prefect"
    write_recipe(tmp_path)
    env = {"PREFECT_HOME": str(folder)}
    command(tmp_path, "prepare", env=env)
    for flow_runs, damage in enumerate((lambda path: path.write_bytes(path.read_bytes()[:7]), Path.unlink), 2):
        for path in folder.rglob("*"):
            if path.is_file() and not path.name.startswith("prefect.db"):
                damage(path)
        command(tmp_path, "prepare", "--rebuild", env=env)
        with closing(sqlite3.connect(folder / "prefect.db")) as database:
            assert database.execute("SELECT count(*) FROM flow_run").fetchone() == (flow_runs,)

    with closing(sqlite3.connect(folder / "prefect.db")) as database:  # as one flipped bit may
        database.execute("ALTER TABLE flow_run RENAME total_run_time TO total_run_timd")
    assert f"move {folder / 'prefect.db'} away" in command(tmp_path, "prepare", "--rebuild", status=1).stderr
    (folder / "prefect.db").write_bytes(b"")
    assert "come back with `lmkiln deploy`" in command(tmp_path, "prepare", "--rebuild", status=1).stderr


def test_mlflow_answers_its_own_pages_on_the_address_that_ui_is_given(tmp_path):
    workspace, port = Workspace(tmp_path), processes.claim_port("127.0.0.2", None)
    with ui._mlflow_server(workspace, "127.0.0.2", port) as server:
        server.wait_until_up("/health")
        search = f"{server.url}/ajax-api/2.0/mlflow/experiments/search"
        assert httpx.post(search, json={"max_results": 1}, headers={"Origin": server.url}).status_code == 200


def test_a_server_that_wants_a_login_is_named(tmp_path, monkeypatch):
    write_recipe(tmp_path)
    monkeypatch.setenv("PREFECT_SERVER_API_AUTH_STRING", "a:b")
    port = processes.claim_port(processes.LOOPBACK, None)
    with processes.prefect_server(Workspace(tmp_path / "theirs"), processes.LOOPBACK, port, ui=False) as server:
        (tmp_path / "prefect.toml").write_text(f'[api]\nurl = "{server.url}/api"')
        assert "wants a login" in command(tmp_path, "prepare", status=1).stderr
        command(tmp_path, "prepare", env={"PREFECT_API_AUTH_STRING": "a:b"})
