"""The memory and disk that a Kubernetes Job asks for. `test_buckets.py` shows that a real API server takes them."""

import pytest

from lmkiln.deployments.needs import RecipeNeeds
from lmkiln.deployments.pools import Job, Pool, worker_class
from lmkiln.recipes.schema import Recipe
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs.plan import plan
from support import write_recipe

BILLION = {"width": 2048, "layers": 20, "heads": 16, "kv_heads": 16, "ffn_width": 5632}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A recipe of a billion parameters, its needs, and its plan."""
    folder = tmp_path_factory.mktemp("large")
    recipe = Recipe.load(write_recipe(folder, model=BILLION, compute={"device": "cuda", "devices": 2}))
    workspace = Workspace(folder / "workspace")
    return recipe, RecipeNeeds(recipe, workspace), plan(recipe, workspace)


@pytest.fixture
def pool():
    return Pool("pods", "kubernetes", worker_class("kubernetes").get_default_base_job_template(), False)


def gigabytes(variables, name):
    return int(variables[f"{name}_request"].removesuffix("G"))


def test_a_job_that_trains_has_room_for_its_checkpoints_and_one_that_prepares_needs_less(large, pool):
    recipe, needs, report = large
    training = pool.job_variables(Job("a:1", recipe.compute, prepares=False, needs=needs), {})
    preparing = pool.job_variables(Job("a:1", None, prepares=True, needs=needs), {})
    planned = report.disk.needed / 1e9
    assert 20 < planned < gigabytes(training, "disk") < planned + 10
    assert gigabytes(training, "memory") > 12 * report.parameters.trainable / 1e9
    assert (gigabytes(preparing, "disk") < 10, gigabytes(preparing, "memory") < 4) == (True, True)

    roomy = pool.job_variables(Job("a:1", None, prepares=True, needs=needs), {"env": {"LMKILN_SCRATCH_GB": "102"}})
    assert gigabytes(roomy, "disk") == gigabytes(preparing, "disk") + 100


def test_a_size_that_the_user_or_the_pools_owner_has_set_stays(large, pool):
    recipe, needs, _ = large
    job = Job("a:1", recipe.compute, prepares=True, needs=needs)
    variables = pool.job_variables(job, {"disk_request": "1Ti", "memory_limit": "8Gi"})
    assert (variables["disk_request"], "memory_request" in variables) == ("1Ti", False)

    pool.template["variables"]["properties"]["memory_request"]["default"] = "500Gi"
    (container,) = pool.template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]["containers"]
    container["resources"]["limits"]["ephemeral-storage"] = "30Gi"
    assert not {"memory_request", "disk_request"} & pool.job_variables(job, {}).keys()
