import re
import shlex

import pytest

from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs import resume
from support import command, new_run, prose, resumed, write_jsonl, write_recipe
from support.training import train


def test_a_changed_experiment_is_refused_with_the_difference(tmp_path):
    run = new_run(tmp_path, train={"clip": 2})
    with pytest.raises(
        InputError, match=r"seed: 0 -> 1\n  train.clip: 2.0 -> 1.0\n|train.clip: 2.0 -> 1.0\n  seed: 0 -> 1\n"
    ):
        resumed(run, Recipe.load(write_recipe(tmp_path, seed=1)))
    with pytest.raises(InputError, match=r"language.keep: None -> \['en'\]"):
        resumed(run, Recipe.load(tmp_path / "recipe.yaml", ["data.sources.0.language=en"]))


def test_other_sections_may_change_and_derived_values_stay_pinned(tmp_path):
    run = new_run(tmp_path)
    for path in (tmp_path / "recipe.yaml", run.folder / "recipe.yaml"):
        recipe = resumed(run, Recipe.load(path, ["eval.every=3", "compute.devices=2", "seed=0"]))
        assert (recipe.eval.every, recipe.compute.devices, recipe.train.optimizer.lr) == (3, 2, 0.08)


def test_changed_inputs_are_told_but_a_rename_is_none(tmp_path):
    for seed, name in enumerate("abcd"):
        write_jsonl(tmp_path / f"c/{name}.jsonl", prose(20, seed))
    run = new_run(tmp_path, [{"name": "s", "files": "c"}])
    (tmp_path / "c/a.jsonl").rename(tmp_path / "c/z.jsonl")
    (tmp_path / "c/b.jsonl").unlink()
    for seed, name in enumerate("ce", 7):
        write_jsonl(tmp_path / f"c/{name}.jsonl", prose(20, seed))
    changes = resume.changed_inputs(run, Recipe.load(tmp_path / "recipe.yaml"))
    assert changes == ["c/c.jsonl changed", "c/e.jsonl is new", "c/b.jsonl is gone"]


def test_a_longer_run_is_given_a_fork_command_that_works_and_a_renamed_one_is_explained(tmp_path):
    run = new_run(tmp_path, name="it's")
    train(run)
    advice = command(tmp_path, "run", "--set", "train.steps=30", status=2).stderr
    command(tmp_path, *shlex.split(re.search("lmkiln (fork .*)", advice)[1]))
    assert Workspace(run.store.root).run("it's-continued").total_steps == 30
    run.folder.rename(run.folder.with_name("b"))
    assert """created as "it's": the folder was renamed""" in command(tmp_path, "run", "b", status=2).stderr
    assert not run.exists()
