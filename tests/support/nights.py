"""Refreshes as plain functions: the real data stage, trainer and judge, in this process and without Prefect."""

from pathlib import Path

import pytest

from lmkiln import Recipe
from lmkiln.errors import KilnError
from lmkiln.modeling.train.trainer import Diverged
from lmkiln.storage.run.attempts import Ending
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.refresh import night
from lmkiln.tasks.runs.create import create_run
from support.training import train


class PlainWork(night.Work):
    def prepare(self, recipe, selections, ancestry):
        return prepare(recipe, self.workspace, selections=selections, ancestry=ancestry)

    def check(self, spec):
        if spec.problem:
            raise spec.problem

    def train(self, spec):
        self.check(spec)
        if spec.is_new:
            create_run(spec, prepare(spec.recipe, self.workspace).dataset)
        with spec.run.lease.hold():
            try:
                train(spec.run)
            except Diverged as error:
                spec.run.last_attempt().update(ending=Ending("diverged", str(error)))
                raise KilnError(str(error)) from None
            export_final_model(spec.run)


class Untrained(Exception):
    """Carries the run that a refresh was about to train."""


class CreatingOnly(PlainWork):
    def train(self, spec):
        raise Untrained(spec.run)


def challenger(folder, *overrides, **options):
    """The run that a night creates, before its first step."""
    with pytest.raises(Untrained) as caught:
        refresh(folder, *overrides, work=CreatingOnly, **options)
    return caught.value.args[0]


def refresh_all(folder, *overrides, recipe="recipe.yaml", workspace=None, work=PlainWork):
    """One night for `folder/recipe.yaml`. Returns each stage's run and outcome."""
    loaded = Recipe.load(Path(folder, recipe), overrides)
    return list(night.refresh_stages(loaded, work(workspace or Workspace(Path(folder, "workspace")))))


def refresh(folder, *overrides, **options):
    return refresh_all(folder, *overrides, **options)[0]
