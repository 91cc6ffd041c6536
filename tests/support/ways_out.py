"""A finished run's model, loaded in each of the ways in which a user would."""

import contextlib
import io
import re
from itertools import chain

import mlflow

from lmkiln import Recipe
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.runs.create import create_run
from lmkiln.tasks.runs.spec import later_stages, resolve
from lmkiln.tasks.tracking import mlflow_store
from lmkiln.tasks.tracking.tracker import Tracker
from support import write_recipe
from support.training import train


def finish(run):
    train(run)
    export_final_model(run)
    return run


def finish_chain(folder, **sections):
    """Write a recipe, and finish it and each of its later stages, as plain functions."""
    first = resolve(Recipe.load(write_recipe(folder, **sections)), Workspace(folder / "workspace"))
    stages = chain([first], later_stages(first))
    return [finish(create_run(stage, prepare(stage.recipe, stage.workspace).dataset)) for stage in stages]


def run_the_card(folder):
    """Run the example of an export's card. Return its variables, and under `printed` what it printed."""
    code = re.search("```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    names = {}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code.replace("path/to/this/folder", str(folder)), names)
    return names | {"printed": printed.getvalue()}


def registered_uri(run):
    """Register the run, and return where its champion's files are."""
    workspace = Workspace(run.store)
    assert Tracker(run, workspace).try_to_send()
    return mlflow_store.connect(workspace).get_model_version_by_alias(run.model_name, "champion").source


def registered(run):
    return mlflow.pyfunc.load_model(registered_uri(run))
