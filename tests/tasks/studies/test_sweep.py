"""A sweep's steps as plain functions, with its runs trained in this process."""

from contextlib import suppress

import pytest

from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.modeling.distributed.machines import named_machines
from lmkiln.modeling.train.trainer import Diverged
from lmkiln.recipes.training import ComputeConfig
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.manage import gc
from lmkiln.tasks.manage.delete import delete_study
from lmkiln.tasks.runs.fork import create_fork, plan_fork
from lmkiln.tasks.runs.spec import load_recipe, resolve
from lmkiln.tasks.studies import common_text, slots, sweep
from lmkiln.tasks.studies.common_text import score_trial, text_of
from support import new_run, prose, write_jsonl, write_recipe
from support.families import write_base
from support.training import same_weights, train, weights

QUICK = {"train": {"steps": 4}, "checkpoint": {"every": 99}}


def planned(folder, over, seeds=1, workspace=None):
    workspace = workspace or Workspace(folder / "workspace")
    own = sweep.Sweep(Recipe.load(folder / "recipe.yaml"), over, seeds, workspace)
    return own, own.create_trials([prepare(setting.recipe, workspace).dataset for setting in own.settings])


def swept(folder, over, seeds=1, workspace=None):
    """Return the report, and the runs that had work left."""
    own, trials = planned(folder, over, seeds, workspace)
    to_do = [trial.run for trial in trials if trial.has_work_left()]
    for run in to_do:
        with run.lease.hold(), suppress(Diverged):
            run.is_finished() or train(run)
            score_trial(run)
    return own.conclude({}, str(folder / "best.yaml")).model_dump(), to_do


def scored_texts(trial):
    return "".join(document.text for document in text_of(trial.run).documents)


def test_values_are_read_as_the_recipe_reads_them(tmp_path):
    recipe = Recipe.load(write_recipe(tmp_path))
    over = [
        "train.optimizer.betas=[0.9,0.9],[0.8, 0.99]",
        "train.clip=1e-1,null",
        "data.sources[prose].separator='a,b'",
    ]
    assert [list(setting.values.values()) for setting in sweep.grid(recipe, over, 1)] == [
        [betas, clip, "a,b"] for betas in ([0.9, 0.9], [0.8, 0.99]) for clip in (0.1, None)
    ]


@pytest.mark.parametrize(
    ("over", "said"),
    [
        (["train.steps"], "KEY=A,B"),
        (["train.stpes=1,2"], "train.stpes"),
        (["train.steps=1,x"], "train.steps"),
        (["train.steps=1,[2"], "not valid YAML"),
        (["train.steps=1] # [2"], "not valid YAML"),
        (["train.optimizer.lr=0.01,1e-2"], "the same recipe"),
        (["train.steps=1", "train.steps=2"], "stands twice"),
        (["train.steps=1,2", "train.tokens=5,6"], "the same recipe"),
        (["seed=1,2"], "--seeds"),
        ([f"{key}={','.join(map(str, range(1, 41)))}" for key in ("train.steps", "model.layers")], "1,600 runs"),
    ],
)
def test_a_wrong_sweep_is_refused(tmp_path, over, said):
    with pytest.raises(InputError, match=said):
        sweep.grid(Recipe.load(write_recipe(tmp_path)), over, 1)


def test_more_values_and_keys_reuse_the_runs_and_new_text_does_not(shared):
    folder = shared.folder
    write_recipe(folder, **QUICK)
    report, trained = swept(folder, ["train.steps=2,12"], 2, shared.machine())
    assert (len(trained), report["best"], report["decisive"]) == (4, {"train.steps": 12}, True)
    assert Recipe.load(report["recipe"]).train.steps == 12
    assert "is the largest that was tried" in report["warnings"][0]

    wider, trained = swept(folder, ["train.steps=2,4,12", "train.batch_size=8"], 2, shared.machine())
    assert [run.total_steps for run in trained] == [4, 4]
    assert [own["by_seed"] for own in wider["ranking"][::2]] == [own["by_seed"] for own in report["ranking"]]
    write_jsonl(folder / "prose.jsonl", prose(130))
    assert planned(folder, ["train.steps=2"], 1, shared.machine())[1][0].has_work_left()


def test_another_base_or_precision_gives_other_runs_and_timed_ones_go_one_at_a_time(tmp_path):
    def trials(**sections):
        write_recipe(tmp_path, model={"kind": "pretrained", "path": "base"}, **sections)
        return planned(tmp_path, ["train.batch_size=2,4"])[1]

    write_base(tmp_path / "base")
    names = [trials()[0].run.name, trials(compute={"threads": 2})[0].run.name]
    names.append(trials(compute={"precision": "bf16"})[0].run.name)
    (tmp_path / "base").rename(tmp_path / "earlier")
    write_base(tmp_path / "base", num_hidden_layers=1)
    names.append(trials()[0].run.name)
    assert [names.index(name) for name in names] == [0, 0, 2, 3]
    assert slots.share_this_machine(trials(train={"steps": None, "minutes": 1})) == ([None], {})


@pytest.mark.parametrize("task", ["sft", "translation"])
def test_the_score_is_validations_where_the_text_is_the_same(tmp_path, task):
    write_recipe(tmp_path, task=task, train={"steps": 2}, eval={"max_tokens": 10**5})
    report, (run,) = swept(tmp_path, ["model.layers=1"])
    assert report["runs"][0]["bits_per_byte"] == pytest.approx(run.latest_metrics()["val/bits_per_byte"], rel=1e-4)


def test_a_filter_is_judged_on_what_all_hold_out_and_a_new_text_scores_the_old_runs_again(tmp_path):
    write_jsonl(tmp_path / "mixed.jsonl", prose(200) + [f"junk {number}" for number in range(100)])
    write_recipe(tmp_path, [{"name": "s", "files": "mixed.jsonl"}], **QUICK, eval={"max_tokens": 10**5})
    _, (first,) = swept(tmp_path, ["data.sources.s.min_chars=1"])
    assert "junk" in scored_texts(planned(tmp_path, ["data.sources.s.min_chars=1"])[1][0])
    report, to_do = swept(tmp_path, ["data.sources.s.min_chars=1,50"])
    assert (to_do[0].name, len(first.attempts())) == (first.name, 1)
    assert any("the part that all of them held out" in warning for warning in report["warnings"])
    assert "junk" not in scored_texts(planned(tmp_path, ["data.sources.s.min_chars=1,50"])[1][0])


def test_settings_with_no_text_in_common_need_a_yardstick(tmp_path):
    for seed, name in enumerate(("a", "b", "yardstick")):
        write_jsonl(tmp_path / f"{name}.jsonl", prose(40, seed))
    sources = [{"name": "s", "files": "a.jsonl"}]
    over = ["data.sources.s.files=a.jsonl,b.jsonl"]
    write_recipe(tmp_path, sources, eval={"max_tokens": 10**5})
    with pytest.raises(InputError, match="split: validation"):
        planned(tmp_path, over)
    assert Workspace(tmp_path / "workspace").runs() == []
    yardstick = {"name": "y", "files": "yardstick.jsonl", "split": "validation"}
    write_recipe(tmp_path, [*sources, yardstick], eval={"max_tokens": 10**5})
    assert sorted(scored_texts(planned(tmp_path, over)[1][1])) == sorted("".join(prose(40, 2)))


def test_the_best_recipe_replaces_no_file_of_the_users(tmp_path):
    with pytest.raises(InputError, match="is not a sweep's"):
        sweep.best_recipe_file(Recipe.load(write_recipe(tmp_path)), "recipe.yaml")


@pytest.mark.parametrize(
    ("runs", "compute", "cores", "memory", "expected"),
    [
        (8, {}, 2, 99, (2, 1)),
        (2, {}, 16, 99, (2, 8)),
        (8, {"threads": 4}, 8, 99, (2, 1)),
        (8, {"devices": 2}, 8, 99, (4, 1)),
        (8, {}, 8, 2, (2, 4)),
        (8, {"devices": 4}, 2, 0, (1, 1)),
    ],
)
def test_cores_are_shared_out(runs, compute, cores, memory, expected):
    share = slots.share_cores([ComputeConfig(**compute)] * runs, cores, memory)
    assert (len(share.slots), share.compute["threads"]) == expected


@pytest.mark.parametrize(
    ("runs", "least", "compute", "expected"),
    [
        (9, 1, {}, ["4", "5", "6", "7"]),
        (2, 1, {}, ["4,5", "6,7"]),
        (9, 3, {}, ["4,5,6"]),
        (9, 1, {"devices": 2}, ["4,5", "6,7"]),
        (9, 99, {}, ["4,5,6,7"]),
    ],
)
def test_each_run_gets_gpus_of_its_own_among_the_visible_ones(monkeypatch, runs, least, compute, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    computes = [ComputeConfig(**compute)] * runs
    assert slots.share_gpus(computes, named_machines("4xH100", 1), lambda own: own.ranks >= least).slots == expected


def test_a_sweep_of_a_fork_branches_where_the_fork_does_and_can_be_deleted(tmp_path):
    parent = new_run(tmp_path, checkpoint={"keep_every": 10})
    train(parent)
    workspace = Workspace(parent.store)
    fork = create_fork(
        plan_fork(parent, "branch", 10, ["train.steps=16", "checkpoint={keep: 1}"], (12, 13)), None, workspace
    )
    train(fork)
    fork.checkpoints.prune(1, None)
    rate = fork.recipe().train.optimizer.lr
    planned = sweep.Sweep(load_recipe("branch", [], workspace), [f"train.optimizer.lr={rate},{rate / 9}"], 1, workspace)
    trials = planned.create_trials([fork.dataset()] * 2)
    for trial in trials:
        assert train(trial.run).heartbeat.record.resumed_from == 10
        common_text.score_trial(trial.run)
    assert [same_weights(weights(trial.run), weights(fork)) for trial in trials] == [True, False]
    best = Recipe.load(planned.conclude({}, str(tmp_path / "best.yaml")).recipe)
    assert resolve(best, workspace).is_resumed
    assert workspace.run(best.name).saved_step() == 10

    workspace.run(best.name).delete()
    delete_study(planned.study, workspace, delete=True)
    gc.collect(workspace, delete=True)
    assert (
        [run.name for run in workspace.runs()],
        [path for path in workspace.root.glob("studies/**/*") if path.is_file()],
    ) == (["branch", "tiny"], [])
