"""Both sites in a real browser, with runs in every state. `LMKILN_SCREENSHOTS` names a folder for the pictures."""

import json
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.launch.supervisor import free_port
from lmkiln.tasks.runs import status
from support import (
    alive,
    command,
    command_json,
    finish,
    needs,
    prose,
    ranks_in_training,
    sabotage,
    start,
    wait_for,
    write_jsonl,
    write_recipe,
)

pytestmark = pytest.mark.slow

ENDLESS = ["--set", "train.steps=1000000", "--set", "tracking.log_every=50"]


@contextmanager
def serving(folder, *options, ended_by):
    """`lmkiln ui`, which listens on loopback alone, and whose servers end with it."""
    ui = start(folder, "ui", "--json", *options)
    try:
        urls = json.loads(ui.stdout.readline())
        family = psutil.Process(ui.pid).children(recursive=True)
        sockets = [own for member in family for own in member.net_connections() if own.status == psutil.CONN_LISTEN]
        assert {own.laddr.ip for own in sockets} == {"127.0.0.1"}
        yield urls
    finally:
        ui.send_signal(ended_by)
    finish(ui, -signal.SIGKILL if ended_by == signal.SIGKILL else 0)
    wait_for(lambda: not any(alive(member.pid) for member in family), 30)


@pytest.fixture
def page():
    needs(shutil.which("chromium"), "Chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.set_default_timeout(60_000)
        page.route(lambda url: not url.startswith("http://127.0.0.1"), lambda route: route.abort())
        yield page


def flow_runs(urls, name):
    """Return the id and the state of each flow run that a search for the name finds, oldest first."""
    query = {"flow_runs": {"name": {"like_": name}, "tags": {"all_": [name]}}, "sort": "START_TIME_ASC"}
    found = httpx.post(f"{urls['prefect']}/api/flow_runs/filter", json=query).json()
    return [(flow_run["id"], flow_run["state_name"]) for flow_run in found]


def mlflow_states(urls):
    found = httpx.post(f"{urls['mlflow']}/api/2.0/mlflow/runs/search", json={"experiment_ids": ["1"]}).json()
    return {run["info"]["run_name"]: run["info"]["status"] for run in found["runs"]}


def there_and_back(page, urls, name):
    """Go from the flow run that a user opens to the run in MLflow, and back to the flow run that trained it."""
    (pipeline, _), _, (training, _), *_ = flow_runs(urls, name)
    page.goto(f"{urls['prefect']}/v2/runs/flow-run/{pipeline}")
    expect(page.get_by_text(f"is registered as version 1 of {name}")).to_be_visible()
    page.get_by_role("tab", name="Artifacts").click()
    page.goto(page.get_by_role("link", name="Open the run in MLflow", exact=True).get_attribute("href"))
    assert page.url.startswith(urls["mlflow"])
    expect(page.get_by_role("heading", name=name)).to_be_visible()
    page.get_by_role("tab", name="Overview").click()
    page.goto(page.get_by_role("link", name="The flow run in Prefect").get_attribute("href"))
    assert page.url.startswith(f"{urls['prefect']}/v2/runs/flow-run/{training}")
    expect(page.get_by_text("validation loss").first).to_be_visible()
    expect(page.get_by_text("Running hook")).to_have_count(0)


def test_runs_in_every_state_are_in_sight_and_the_links_work_after_a_restart(tmp_path, page):
    pictures = os.environ.get("LMKILN_SCREENSHOTS")
    write_jsonl(tmp_path / "corpus/a.jsonl", prose(200))
    scoring = {"every": 200, "max_tokens": 5000}  # enough text for the refresh's gain to be significant
    write_recipe(tmp_path, [{"name": "prose", "files": "corpus"}], name="first", eval=scoring, checkpoint={"every": 10})
    home = Workspace(tmp_path / "workspace")
    command(tmp_path, "run")  # before any UI is up

    with serving(tmp_path, ended_by=signal.SIGTERM) as urls:
        # The embedded server has kept four tasks for the data, three for training, and the two subflows.
        tasks = httpx.post(f"{urls['prefect']}/api/task_runs/filter", json={}).json()
        assert [task["state_name"] for task in tasks] == ["Completed"] * 9
        assert httpx.post(f"{urls['prefect']}/api/flow_runs/count").json() == 3
        assert "<html" in httpx.get(urls["prefect"], follow_redirects=True).text
        model = httpx.get(f"{urls['mlflow']}/api/2.0/mlflow/registered-models/get", params={"name": "first"}).json()
        assert model["registered_model"]["aliases"] == [{"alias": "champion", "version": "1"}]
        there_and_back(page, urls, "first")
        if pictures:
            page.set_viewport_size({"width": 1280, "height": 1200})
            page.wait_for_timeout(3000)  # for the graph
            page.screenshot(path=Path(pictures, "prefect.png"))
            page.set_viewport_size({"width": 1280, "height": 720})
        write_jsonl(tmp_path / "corpus/b.jsonl", prose(100, 1))
        assert command_json(tmp_path, "refresh")["refresh"]["outcome"] == "promoted"
        bug = sabotage(tmp_path / "site", "from lmkiln.modeling.nn import layers\nlayers.FeedForward.forward = None")
        command(tmp_path, "run", "--set", "name=broken", status=1, env=bug)
        command(tmp_path, "fork", "first", "branch", "--step", 10, *ENDLESS)
        for attempt in (1, 2):  # started and stopped, then resumed and stopped
            live = start(tmp_path, "run", "branch")
            ranks_in_training(home.run("branch"), attempt, steps=210)
            wait_for(lambda: mlflow_states(urls).get("branch") == "RUNNING", every=1)
            assert [state for _, state in flow_runs(urls, "branch")][-2:] == ["Running"] * 2
            command(tmp_path, "stop", "branch")
            finish(live, 75)
        states = {"first": "FINISHED", "first-2": "FINISHED", "broken": "FAILED", "branch": "KILLED"}
        assert mlflow_states(urls) == states
        assert [state for _, state in flow_runs(urls, "broken")] == ["Failed", "Completed", "Failed"]
        assert [state for _, state in flow_runs(urls, "branch")] == ["Cancelled"] * 4
        query = {"flow_runs": {"id": {"any_": [flow_runs(urls, "broken")[1][0]]}}}
        tasks = httpx.post(f"{urls['prefect']}/api/task_runs/filter", json=query).json()
        assert {("clean prose: corpus/a.jsonl and 1 more", "Cached"), ("tokenizer", "Completed")} <= {
            (task["name"], task["state_name"]) for task in tasks
        }

    other_ports = ["--prefect-port", free_port(), "--mlflow-port", free_port()]
    with serving(tmp_path, *other_ports, ended_by=signal.SIGKILL) as urls:
        there_and_back(page, urls, "first")
        page.goto(urls["runs"])
        for name in states:
            expect(page.get_by_role("link", name=name, exact=True)).to_be_visible()
        score = status.describe(home.run("first-2")).metrics["val/bits_per_byte"]
        expect(page.get_by_text(str(score)[:4]).first).to_be_in_viewport()
        if pictures:
            page.screenshot(path=Path(pictures, "mlflow.png"))
        page.get_by_role("link", name="branch", exact=True).click()
        expect(page.get_by_role("link", name="first at step 10")).to_be_visible()
        page.goto(f"{urls['mlflow']}/#/experiments/1/models?workflowType=machine_learning")
        expect(page.get_by_role("link", name="first-2", exact=True).first).to_be_visible()
        page.goto(f"{urls['mlflow']}/#/models/first/versions/2")
        expect(page.get_by_text("champion").first).to_be_visible()
        expect(page.get_by_text(f"val/bits_per_byte {score:.3f}", exact=True)).to_be_visible()
