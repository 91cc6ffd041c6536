"""With no server configured."""

import json
import signal
import sqlite3
import time
from contextlib import closing, suppress

import httpx
import psutil
import pytest

from lmkiln.flows.server import processes
from lmkiln.storage.workspace import Workspace
from support import alive, command, command_json, finish, prose, start, wait_for, write_jsonl, write_recipe

pytestmark = pytest.mark.slow


def listening(process):
    family = psutil.Process(process.pid).children(recursive=True)
    return {c.laddr.ip for member in family for c in member.net_connections() if c.status == psutil.CONN_LISTEN}


def test_the_embedded_server_keeps_every_task_and_the_uis_show_them(tmp_path):
    write_recipe(tmp_path)
    command(tmp_path, "run")
    with closing(sqlite3.connect(tmp_path / "workspace/prefect/prefect.db")) as database:
        states = database.execute("SELECT state_name FROM task_run").fetchall()
    assert states == [("Completed",)] * 9  # four for the data, three for training, and the two subflows

    ui = start(tmp_path, "ui", "--json")
    try:
        urls = json.loads(ui.stdout.readline())
        assert listening(ui) == {"127.0.0.1"}
        family = psutil.Process(ui.pid).children(recursive=True)
        command(tmp_path, "prepare")
        assert httpx.post(f"{urls['prefect']}/api/flow_runs/count").json() == 4
        assert "<html" in httpx.get(urls["prefect"], follow_redirects=True).text
        model = httpx.get(f"{urls['mlflow']}/api/2.0/mlflow/registered-models/get", params={"name": "tiny"}).json()
        assert model["registered_model"]["aliases"] == [{"alias": "champion", "version": "1"}]
    finally:
        ui.kill()
    finish(ui, -signal.SIGKILL)
    wait_for(lambda: not any(alive(member.pid) for member in family), 30)


def test_a_pools_tasks_reach_the_embedded_server_and_its_workers_start_none_of_their_own(tmp_path):
    for number in range(2):
        write_jsonl(tmp_path / f"corpus/{number}.jsonl", prose(60, number))
    write_recipe(tmp_path, [{"name": "s", "files": "corpus"}], compute={"workers": 2})
    process, servers = start(tmp_path, "prepare"), set()
    while process.poll() is None:
        with suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
            servers |= {words[words.index("--port") + 1] for own in family if "uvicorn" in (words := own.cmdline())}
        time.sleep(0.2)
    assert len(servers) == 1
    finish(process)
    with closing(sqlite3.connect(tmp_path / "workspace/prefect/prefect.db")) as database:
        assert database.execute("SELECT state_name FROM task_run").fetchall() == [("Completed",)] * 4


def test_gc_trims_old_history_and_the_server_works_on(tmp_path):
    def counts():
        with closing(sqlite3.connect(database)) as connection:
            assert connection.execute("PRAGMA foreign_key_check").fetchall() == []
            tables = ("flow_run", "task_run", "task_run_state", "artifact", "events")
            return [connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables]

    database = tmp_path / "workspace/prefect/prefect.db"
    write_recipe(tmp_path)
    command(tmp_path, "prepare")
    once = counts()
    assert all(once)
    assert command_json(tmp_path, "gc", "--yes")["history"]["flow_runs"] == 0
    assert "1 flow run(s) with 4 task run(s), can go" in command(tmp_path, "gc", "--keep-days", 0).stdout
    assert counts() == once
    command(tmp_path, "gc", "--keep-days", 0, "--yes")
    assert not any(counts())
    command(tmp_path, "prepare", "--rebuild")
    assert counts()[:2] == once[:2]


def test_a_corrupt_database_is_named_and_repair_replaces_it(tmp_path):
    write_recipe(tmp_path)
    (tmp_path / "workspace/prefect").mkdir(parents=True)
    (tmp_path / "workspace/prefect/prefect.db").write_bytes(b"\xa5" * 9000)
    assert "prefect.db is damaged; the runs are not" in command(tmp_path, "prepare", status=1).stderr
    assert len(command_json(tmp_path, "repair")["set_aside"]) == 1
    command(tmp_path, "prepare")


def test_a_server_that_wants_a_login_is_named(tmp_path, monkeypatch):
    write_recipe(tmp_path)
    monkeypatch.setenv("PREFECT_SERVER_API_AUTH_STRING", "a:b")
    port = processes.claim_port(processes.LOOPBACK, None)
    with processes.prefect_server(Workspace(tmp_path / "theirs"), processes.LOOPBACK, port, ui=False) as server:
        (tmp_path / "prefect.toml").write_text(f'[api]\nurl = "{server.url}/api"')
        assert "wants a login" in command(tmp_path, "prepare", status=1).stderr
        command(tmp_path, "prepare", env={"PREFECT_API_AUTH_STRING": "a:b"})
