"""The manual's nightly walk, on the servers that its Compose command describes, with its variables."""

import json
import os
import shlex
import shutil
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from string import Template

import httpx
import pytest

from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.tracking import mlflow_store
from lmkiln.tasks.tracking.tracker import Tracker
from support import ROOT, command, command_json, needs, new_run, s3, sabotage, wait_for, write_jsonl, write_recipe
from support import stack as stacks
from support.manual import blocks, commands
from support.stack import SLOW_STEPS, endings, kill_tree, texts_in_bucket
from support.web import serving

pytestmark = pytest.mark.slow

HOST = "127.0.0.2"  # it is on loopback, and yet none of the names that MLflow allows by itself
PASSWORD = "a-very-private-password"
CHOSEN = {"LMKILN_HOST": HOST, "LMKILN_LISTEN": HOST, "LMKILN_PASSWORD": PASSWORD, "POSTGRES_PASSWORD": "secret"}


def exports(block):
    """The variables that a block of the walk sets, with this test's choices for those that are the reader's."""
    words = [word for line in block.splitlines() if line.startswith("export ") for word in shlex.split(line)[1:]]
    values = dict(word.split("=", 1) for word in words)
    return {name: CHOSEN.get(name) or Template(value).substitute(CHOSEN, PWD=ROOT) for name, value in values.items()}


def compose_config(without=None):
    needs(shutil.which("docker-compose"), "docker-compose is not installed")
    block = blocks("bash")[0]
    (words,) = [shlex.split(line) for line in block.splitlines() if line.startswith("docker compose ")]
    env = os.environ | {name: value for name, value in exports(block).items() if name != without}
    check = ["docker-compose", *words[2 : words.index("up")], "config", "--format=json"]
    return subprocess.run(check, cwd=ROOT, env=env, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    compose = json.loads(compose_config().stdout)
    assert [port["host_ip"] for service in compose["services"].values() for port in service.get("ports", [])] == [
        HOST
    ] * 2
    with stacks.stack(tmp_path_factory.mktemp("stack"), compose, HOST) as running:
        variables = exports(blocks("bash")[1])
        del variables["LMKILN_WORKSPACE"]
        moved = {name: running.prefect.moved(running.mlflow.moved(value)) for name, value in variables.items()}
        running.environment = moved | stacks.quick_timing()
        yield running


@pytest.fixture
def notices(stack):
    """The messages that the notification block `webhook` has sent to a listener on loopback."""
    received = []

    class Listener(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Listener)) as server:
        kind = stack.api("block_types/slug/custom-webhook", method="GET")["id"]
        (schema, *_) = stack.api("block_schemas/filter", {"block_schemas": {"block_type_id": {"any_": [kind]}}})
        data = {"name": "webhook", "url": f"http://127.0.0.1:{server.server_port}/", "allow_private_urls": True}
        data["json_data"] = {"subject": "{{subject}}", "body": "{{body}}"}
        block = {"name": "webhook", "block_type_id": kind, "block_schema_id": schema["id"], "data": data}
        block_id = stack.api("block_documents/", block)["id"]
        yield received
        stack.api(f"block_documents/{block_id}", method="DELETE")


@pytest.mark.parametrize("variable", ["LMKILN_HOST", "LMKILN_LISTEN", "LMKILN_PASSWORD"])
def test_the_servers_are_not_opened_without_an_address_and_a_password(variable):
    result = compose_config(without=variable)
    assert (result.returncode != 0, f"set {variable}" in result.stderr) == (True, True)


def test_both_servers_want_the_login_and_mlflow_answers_its_own_pages(tmp_path, stack, monkeypatch, caplog):
    search = f"{stack.mlflow.url}/ajax-api/2.0/mlflow/experiments/search"
    from_its_page = {"json": {"max_results": 1}, "headers": {"Origin": stack.mlflow.url}}
    for url in (search, f"{stack.prefect.url}/api/flows/filter"):
        assert httpx.post(url, **from_its_page).status_code == 401
    assert httpx.post(search, **from_its_page, auth=("admin", PASSWORD)).status_code == 200

    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "another-password")
    run = new_run(tmp_path)
    assert not Tracker(run, Workspace(run.store)).try_to_send()
    assert "it wants a login: set MLFLOW_TRACKING_USERNAME" in caplog.text


def test_a_scheduled_refresh_loses_its_training_worker_comes_back_and_tells_of_it(
    tmp_path, cloud, stack, worker, notices
):
    """The manual's third walk, with a schedule that is due at once."""
    deploy, preparer, trainer, show_status = commands("bash")
    project = tmp_path / "project"
    sources = [own | {"filters": "mine:rule"} for own in texts_in_bucket(cloud, "a.jsonl", 120)]
    write_recipe(project, sources, name="far", train={"steps": 150}, eval={"every": 999})
    (project / "mine.py").write_text(
        "from words import BAD\ndef rule(text):\n    return 'bad' if BAD in text else None\n"
    )
    (project / "words.py").write_text("BAD = 'Nobody sold'\n")
    refusal = command(project, *deploy, "--notify", "x", env=cloud.env(), status=2).stderr
    assert "Prefect has custom-webhook/webhook" in refusal
    deployed = command_json(project, *deploy, "--notify", "webhook", env=cloud.env())["deployments"]
    shutil.rmtree(project)

    def machine(**more):
        return {"LMKILN_SCRATCH": cloud.env()["LMKILN_SCRATCH"], **more}

    worker(*preparer[2:], env=machine())
    first = worker(*trainer[2:], env=machine(**sabotage(tmp_path / "site", SLOW_STEPS)))
    stack.make_schedule_due(deployed["refresh"])
    run = cloud.machine().run("far")
    wait_for(run.saved_step, 300, every=1)
    kill_tree(first.pid)
    worker(*trainer[2:], env=machine())
    wait_for(lambda: run.attempt(2).read().ended, 300, every=1)
    assert endings(run) == ["killed", "finished"]
    assert run.dataset().sources["s"].dropped["bad"]

    (notice,) = wait_for(lambda: notices, 120)
    (refresh,) = [own for own in stack.runs(deployed["refresh"]) if own["start_time"]][:1]
    assert (refresh["auto_scheduled"], notice["subject"]) == (True, "lmkiln: far was promoted")
    assert notice["body"] == f"first: there was no model yet\n{stack.prefect.url}/v2/runs/flow-run/{refresh['id']}"
    (training,) = stack.runs(deployed["train"])
    assert "Crashed" not in stack.states(training["id"])  # so it was the quicker automation
    assert "finished" in command(tmp_path, *show_status, env=cloud.env()).stdout
    assert str(mlflow_store.connect(Workspace(tmp_path)).get_model_version_by_alias("far", "champion").version) == "1"

    garbage = write_jsonl(tmp_path / "garbage/z.jsonl", [f"QXZ#{number}%&" * 40 for number in range(300)])
    s3.copy_folder(garbage.parent, cloud.server, f"{cloud.prefix}-texts")
    forgetful = {"parameters": {"overrides": ["refresh={replay: 0, tolerance: 0, screen: false}"]}}
    stack.api(f"deployments/{deployed['refresh']['id']}/create_flow_run", forgetful)
    wait_for(lambda: len(notices) == 2, 240)
    assert (notices[1]["subject"], "a gain of -" in notices[1]["body"]) == ("lmkiln: far-2 was declined", True)

    stack.api(f"deployments/{deployed['prepare']['id']}/create_flow_run", {"parameters": {"overrides": ["seed=x"]}})
    wait_for(lambda: len(notices) == 3, 120)
    assert (notices[2]["subject"].endswith(" failed"), "seed" in notices[2]["body"]) == (True, True)
    recorded = [
        json.dumps(stack.api(f"{kind}/filter", {})) for kind in ("deployments", "flow_runs", "logs", "artifacts")
    ]
    recorded += [json.dumps(notices), *(log.read_text() for log in tmp_path.glob("worker-*.log"))]
    bucket = cloud.machine().store.bucket
    recorded += [bucket.get(key).data.decode(errors="replace") for key in bucket.list("")]
    assert not [text for text in recorded if s3.SECRET in text or PASSWORD in text]
