"""What an earlier release left behind still works: a half-trained run, registered models and a deployment."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import psutil
import pytest
from common import environment_of

import lmkiln
from lmkiln.storage.workspace import Workspace
from support import ROOT, command, command_json, finish, needs, ranks_in_training, start, write_recipe
from support.training import same_weights, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stack")]

RELEASE = "fd260c7"
STEPS = 300
LONG = {"model": {"dropout": 0.1}, "train": {"steps": STEPS}, "checkpoint": {"every": 100}, "eval": {"every": 100}}
GREEDY = {"max_new_tokens": 6, "temperature": 0.0}
PREDICT = f"""
import json, sys, mlflow
models = [mlflow.pyfunc.load_model(f"models:/{{name}}@champion") for name in sys.argv[1:]]
texts = [model.predict(["The potter"], params={GREEDY})[0] for model in models]
print(json.dumps([texts, sys.modules["lmkiln"].__file__]))
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory, servers):
    """The environment variables under which the installed command runs the release's code."""
    lookup = subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT, capture_output=True, check=False)
    needs(lookup.returncode == 0, f"this checkout's history lacks commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    environment = servers.environment | {"PYTHONPATH": environment_of(RELEASE, folder)["PYTHONPATH"]}
    imports = command(folder, "status", env=environment | {"PYTHONVERBOSE": "1"}).stderr
    assert str(folder / "lmkiln/cli/main.py") in imports
    assert str(ROOT / "cli") not in imports
    return environment


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, old):
    """A GPT that the release trained to the end and registered."""
    folder = tmp_path_factory.mktemp("unbroken")
    write_recipe(folder, name="old-gpt", **LONG)
    command(folder, "run", env=old)
    return Workspace(folder / "workspace").run("old-gpt")


def test_its_half_trained_run_resumes_to_the_weights_of_an_unbroken_one(tmp_path, old, unbroken):
    write_recipe(tmp_path, name="old-half", **LONG)
    run = Workspace(tmp_path / "workspace").run("old-half")
    process = start(tmp_path, "run", "--json", env=old)
    try:
        (rank,) = ranks_in_training(run, 1)
        assert psutil.Process(rank.pid).environ()["PYTHONPATH"] == old["PYTHONPATH"]
    finally:
        process.send_signal(signal.SIGTERM)
    stopped = json.loads(finish(process, 75).stdout)
    assert 0 < stopped["step"] < STEPS

    result = command_json(tmp_path, "run")
    assert [(attempt["ended"], attempt["from_step"], attempt["to_step"]) for attempt in result["attempts"]] == [
        ("preempted", 0, stopped["step"]),
        ("finished", stopped["step"], STEPS),
    ]
    assert result["attempts"][0]["layout"] == stopped["attempts"][0]["layout"]  # with no field that it did not record
    assert (result["mlflow_run_id"], result["model_version"]) == (stopped["mlflow_run_id"], 1)
    assert same_weights(weights(run), weights(unbroken))


def test_its_registered_models_load_through_mlflow(tmp_path, old, unbroken):
    """The GPT is a stock transformers model. CogNet carries the release's code, and uses ours if that is imported."""
    write_recipe(tmp_path, name="old-cognet", model={"kind": "cognet"})
    exports = [unbroken.fetch_export(), command_json(tmp_path, "run", env=old)["export"]]
    expected = [lmkiln.load(export).generate("The potter", **GREEDY) for export in exports]
    assert all(expected)

    def predict(first_line):
        arguments = [sys.executable, "-c", first_line + PREDICT, "old-gpt", "old-cognet"]
        texts, package = json.loads(subprocess.check_output(arguments, cwd=tmp_path).splitlines()[-1])
        assert texts == expected
        return Path(package).parent

    assert (predict("") / "modeling/loop.py").exists()  # a file that only the release has
    assert predict("import lmkiln").samefile(ROOT)


def test_its_deployment_runs_on_a_new_worker(tmp_path, old, stack, worker):
    write_recipe(tmp_path, name="old-deployed")
    deployed = command_json(tmp_path, "deploy", "--pool", "old", env=old)["deployments"]
    assert set(deployed) == {"prepare", "train", "pipeline", "refresh"}
    for kind, deployment in deployed.items():
        stored = stack.api(f"deployments/{deployment['id']}", method="GET")
        flow = resolve_name(stored["entrypoint"])
        assert flow.name == kind
        assert stored["parameter_openapi_schema"]["properties"].keys() <= flow.parameters.properties.keys()

    worker("old")
    stack.wait_for_state(stack.trigger(deployed["refresh"]), "Completed")  # the one that a schedule runs
    result = command_json(tmp_path, "status", "old-deployed")
    assert (result["state"], result["model_version"]) == ("finished", 1)
