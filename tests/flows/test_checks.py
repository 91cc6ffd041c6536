"""The command, `plan` and the flows that a worker runs all make one check of a recipe."""

import json
import subprocess
import sys

from support import write_recipe

# Prefect reads its settings when it is imported, so the flows are called in a process of their own.
REFUSALS = """
import json, sys
import lmkiln
from lmkiln.flows import pipeline
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs.plan import plan

def refusal(call, override):
    try:
        call("recipe.yaml", "workspace", [override])
    except lmkiln.errors.InputError as error:
        return str(error)

results = {}
for override, flows in json.loads(sys.argv[1]).items():
    problems = plan(lmkiln.Recipe.load("recipe.yaml", [override]), Workspace("workspace")).problems
    calls = [lmkiln.run, *(getattr(pipeline, flow) for flow in flows)]
    results[override] = [problems[0], *(refusal(call, override) for call in calls)]
print(json.dumps(results))
"""
COUNTS = """
import json
from unittest import mock
import lmkiln, pytest
from lmkiln.flows import pipeline
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs import check, spec

with (
    mock.patch.object(pipeline, "train_and_register") as training,
    mock.patch.object(spec, "find_init_model", wraps=spec.find_init_model) as resolving,
    mock.patch.object(check, "Check", wraps=check.Check) as checking,
):
    lmkiln.run("recipe.yaml", "workspace")
    counts = [resolving.call_count, checking.call_count, training.call_count]

    run = Workspace("workspace").run("tiny")
    checked = spec.resolve_stored(run, run.recipe())
    (run.folder / "plan.json").write_text("[]")
    with pytest.raises(lmkiln.errors.KilnError, match="plan.json is damaged"):
        pipeline.train(checked, "workspace")
print(json.dumps(counts))
"""


def printed(folder, code, *arguments):
    return json.loads(subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=folder).splitlines()[-1])


def test_plan_the_command_and_the_flows_refuse_a_recipe_with_the_same_words_and_prepare_nothing(tmp_path, prefect):
    write_recipe(tmp_path)
    flows = {
        "data.sources.0.text=body": ["prepare", "pipeline"],
        "model.init_from=nobody": ["train", "refresh"],
        "model={width: 16384, layers: 1000}": ["train", "pipeline"],
        "compute.attention=flash": ["train"],
    }
    results = printed(tmp_path, REFUSALS, json.dumps(flows))
    for messages, said in zip(results.values(), ("no column", "nobody", "a rank needs", "`flash`"), strict=True):
        assert said in messages[0]
        assert len(set(messages)) == 1
    assert not (tmp_path / "workspace/cache/clean").exists()


def test_run_resolves_and_checks_a_recipe_once_and_train_still_refuses_a_damaged_run(tmp_path, prefect):
    write_recipe(tmp_path)
    assert printed(tmp_path, COUNTS) == [1, 1, 1]
