"""An earlier release's deployment still runs. The rest that a release leaves behind is in `support/frozen.py`."""

import json
import os
import subprocess
import sys
from pkgutil import resolve_name

import pytest

from support import ROOT, command_json, needs, write_recipe

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stack")]

RELEASE = "a8e76a6"


def old_command_json(folder, *arguments):
    """Run a command with the release's code, unpacked from git."""
    archive = subprocess.run(
        ["git", "archive", "--prefix=lmkiln/", RELEASE], cwd=ROOT, capture_output=True, check=False
    )
    needs(archive.returncode == 0, f"this checkout's history lacks commit {RELEASE}")
    code = folder / "release"
    code.mkdir()
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(code)}, "text": True}
    where = subprocess.check_output([sys.executable, "-c", "import lmkiln; print(lmkiln.__file__)"], **options)
    assert where.startswith(str(code))
    return json.loads(subprocess.check_output([sys.executable, "-m", "lmkiln", *arguments, "--json"], **options))


def test_its_deployment_runs_on_a_new_worker(tmp_path, stack, worker):
    write_recipe(tmp_path, name="old-deployed")
    deployed = old_command_json(tmp_path, "deploy", "--pool", "old")["deployments"]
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
