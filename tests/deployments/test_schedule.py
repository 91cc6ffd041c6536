"""Deployments on real servers, with real workers."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import sync_playwright

from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs import status
from support import ROOT, command, command_json, needs, wait_for, write_recipe

pytestmark = pytest.mark.slow

GENERATE = "import mlflow; print(mlflow.pyfunc.load_model('models:/nightly@champion').predict(['The potter'])[0])"


def test_a_schedule_trains_and_registers_and_both_uis_show_it(tmp_path, stack, worker):
    write_recipe(tmp_path, name="nightly")
    pools = ["--pool", "gpu", "--data-pool", "cpu"]
    worker("cpu", "--limit", "2")
    command(tmp_path, "deploy", *pools, "--cron", "0 2 29 2 *")
    deployed = command_json(tmp_path, "deploy", *pools, "--cron", "0 3 29 2 *", "--timezone", "Europe/Paris")
    deployed = deployed["deployments"]
    refresh = stack.api(f"deployments/{deployed['refresh']['id']}", method="GET")
    (schedule,) = [own["schedule"] for own in refresh["schedules"]]
    assert (schedule["cron"], schedule["timezone"]) == ("0 3 29 2 *", "Europe/Paris")
    assert refresh["parameters"]["recipe"] == str(tmp_path / "recipe.yaml")
    assert len([own for own in stack.api("automations/filter", {}) if "tell when" not in own["name"]]) == 4

    stack.wait_for_state(stack.trigger(deployed["prepare"]), "Completed")
    run = Workspace(tmp_path / "workspace").run("nightly")
    assert list(run.store.root.glob("cache/pack/*/train.arrow"))
    stack.make_schedule_due(deployed["refresh"])
    (training,) = wait_for(lambda: stack.runs(deployed["train"]), 200, every=1)
    assert (training["work_pool_name"], run.attempts()) == ("gpu", [])
    (scheduled,) = [own for own in stack.runs(deployed["refresh"]) if own["state_name"] == "Running"][:1]
    assert scheduled["auto_scheduled"]
    stack.wait_for_state(stack.trigger(deployed["pipeline"]), "Skipped")

    worker("gpu")
    stack.wait_for_state(training["id"], "Completed")
    wait_for(lambda: "Completed" in [own["state_name"] for own in stack.runs(deployed["refresh"])], every=1)
    assert len(stack.runs(deployed["train"])) == 1
    again = stack.trigger(deployed["train"])
    assert subprocess.check_output([sys.executable, "-c", GENERATE], cwd=tmp_path, text=True).strip()

    artifacts = {a["type"]: a for a in stack.api("artifacts/filter", {"flow_runs": {"id": {"any_": [training["id"]]}}})}
    assert (artifacts["progress"]["data"], "step 20/20  loss" in artifacts["progress"]["description"]) == (100, True)
    link = artifacts["markdown"]["data"].partition("(")[2].partition(")")[0]
    assert status.describe(run).mlflow_run_id in link
    stack.wait_for_state(again, "Completed")  # which trains nothing, so the link stays
    look_at_both(stack, training, link)


def look_at_both(stack, training, link):
    needs(shutil.which("chromium"), "Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(90_000)
        page.route(lambda url: not url.startswith("http://127.0.0.1"), lambda route: route.abort())

        page.goto(f"{stack.prefect.url}/runs/flow-run/{training['id']}")
        page.get_by_text("nightly").first.wait_for()
        page.get_by_text("validation loss").first.wait_for()
        (report, *_) = stack.api("artifacts/filter", {"artifacts": {"key": {"any_": ["data-nightly"]}}})
        page.goto(f"{stack.prefect.url}/artifacts/artifact/{report['id']}")
        page.get_by_role("cell", name="prose").wait_for()

        overview = link.partition("/model-metrics")[0]
        page.goto(overview)
        assert training["id"] in page.get_by_role("link", name="The flow run in Prefect").get_attribute("href")
        page.goto(link)
        page.get_by_placeholder("Search metric charts").fill("loss")
        page.get_by_text("train/loss").first.wait_for()
        page.locator("path.js-line").first.wait_for()
        page.goto(f"{overview}/artifacts/data/report.md")
        page.get_by_text("Data report").first.wait_for()


@pytest.mark.parametrize(("options", "said"), [(["--cron", "nightly"], "--cron"), (["--data-pool", "a/b"], "'a/b'")])
def test_a_wrong_deployment_is_one_message(tmp_path, options, said):
    write_recipe(tmp_path)
    assert said in command(tmp_path, "deploy", "--pool", "gpu", *options, status=2).stderr


def test_a_pool_that_lmkiln_cannot_serve_is_refused_and_left_as_it_is(tmp_path, stack):
    write_recipe(tmp_path, name="unserved")
    stack.api("work_pools/", {"name": "pods", "type": "kubernetes"})
    assert "is of type kubernetes" in command(tmp_path, "deploy", "--pool", "pods", status=2).stderr
    assert stack.api("deployments/filter", {"deployments": {"name": {"any_": ["unserved"]}}}) == []


def test_docker_compose_accepts_the_stack_and_it_publishes_on_loopback_only(tmp_path):
    needs(shutil.which("docker-compose"), "docker-compose is not installed")
    settings = os.environ | {"POSTGRES_PASSWORD": "x", "LMKILN_PROJECT": str(tmp_path)}
    check = ["docker-compose", "--file", ROOT / "deployments/compose.yaml", "config", "--format=json"]
    services = json.loads(subprocess.check_output(check, env=settings))["services"]
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", [])] == ["127.0.0.1"] * 2
    assert [name for name, service in services.items() if "build" in service] == ["prefect"]
    assert services["worker"]["stop_grace_period"] == "5m0s"
    assert "quantize" in (ROOT / "deployments/Dockerfile").read_text()
