import gzip
import random
import zipfile

import pytest

from lmkiln import Recipe
from lmkiln.errors import BadFile
from lmkiln.modeling.inference import TrainedModel
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.export.huggingface import export
from lmkiln.tasks.runs import refresh
from lmkiln.tasks.runs.create import create_run
from lmkiln.tasks.runs.spec import resolve_new
from lmkiln.tasks.tracking import mlflow_store
from support import command, command_json, finish, new_run, prose, ranks_in_training, start, write_jsonl, write_recipe
from support.training import train

SOURCES = [{"name": "s", "files": "corpus"}]
SCORING = {"every": 999, "max_tokens": 5000}  # enough text for a gain to be significant


def garbage(seed):
    dice = random.Random(seed)
    return ["".join(dice.choices("QXZ#%&0189", k=300)) for _ in range(200)]


@pytest.mark.slow
def test_refreshes_promote_skip_and_decline(tmp_path, prefect):
    write_jsonl(tmp_path / "corpus/m.jsonl", prose(200))
    write_recipe(tmp_path, SOURCES, train={"steps": 150}, eval=SCORING, checkpoint={"every": 999})
    home = Workspace(tmp_path / "workspace")

    def refreshed():
        result = command_json(tmp_path, "refresh")
        champion = mlflow_store.connect(home).get_model_version_by_alias("tiny", "champion")
        return result["name"], result["refresh"]["outcome"], int(champion.version), result["refresh"]["declined_files"]

    assert refreshed() == ("tiny", "first", 1, [])
    write_jsonl(tmp_path / "corpus/a.jsonl", prose(400, 1))
    stopped = start(tmp_path, "refresh")
    ranks_in_training(home.run("tiny-2"), 1)
    stopped.terminate()
    finish(stopped, 75)
    write_jsonl(tmp_path / "corpus/z.jsonl", garbage(0))  # too late for the unfinished run
    assert refreshed() == ("tiny-2", "promoted", 2, [])
    assert list(home.run("tiny-2").manifest.new) == ["corpus/a.jsonl"]
    (tmp_path / "corpus/z.jsonl").rename(tmp_path / "aside")
    assert refreshed() == ("tiny-2", "skipped", 2, [])
    (tmp_path / "aside").rename(tmp_path / "corpus/z.jsonl")
    assert refreshed() == ("tiny-3", "declined", 2, ["corpus/z.jsonl"])
    assert refreshed() == ("tiny-2", "skipped", 2, ["corpus/z.jsonl"])
    write_jsonl(tmp_path / "corpus/z.jsonl", garbage(1))
    assert refresh.plan_refresh(Recipe.load(tmp_path / "recipe.yaml"), home).new_files == ["corpus/z.jsonl"]


def test_of_an_archive_that_grew_only_the_added_text_is_new(tmp_path):
    def write_archive(count):
        with zipfile.ZipFile(tmp_path / "texts.zip", "w") as archive:
            archive.write(write_jsonl(tmp_path / "a.jsonl", prose(count)), "a.jsonl")

    write_archive(100)
    first = new_run(tmp_path, [{"name": "s", "files": "texts.zip", "format": "jsonl"}], train={"steps": 1})
    train(first)
    export(TrainedModel.from_run(first), first.fetch_export())
    write_archive(130)
    home = Workspace(first.store.root)
    plan = refresh.plan_refresh(Recipe.load(tmp_path / "recipe.yaml"), home)
    new = prepare(plan.recipe, home, selections=plan.selections).dataset.sources["s new"]
    assert new.train.documents + new.validation.documents == 30


def test_a_refresh_prepares_only_what_is_new_and_earlier_text_wins(tmp_path):
    write_jsonl(tmp_path / "corpus/m.jsonl", prose(100))
    write_jsonl(tmp_path / "corpus/n.jsonl", prose(100, 5))
    first = new_run(tmp_path, SOURCES)
    train(first)
    export(TrainedModel.from_run(first), first.fetch_export())
    write_jsonl(tmp_path / "corpus/a.jsonl", prose(30) + prose(50, 1))
    write_jsonl(tmp_path / "corpus/m.jsonl", prose(120))  # appended to
    (tmp_path / "corpus/n.jsonl").unlink()

    home = Workspace(first.store.root)
    plan = refresh.plan_refresh(Recipe.load(tmp_path / "recipe.yaml"), home)
    prepared = prepare(plan.recipe, home, selections=plan.selections)
    made = {stage.name for stage in prepared.stages if stage.stage in ("clean", "pack") and not stage.cached}
    assert made == {"s new: corpus/a.jsonl", "s new: corpus/m.jsonl"}
    old, new = prepared.dataset.sources.values()
    assert (old.read, old.dropped, new.read, new.dropped) == (100, {}, 200, {"duplicate": 130})

    run = refresh.create_refresh(plan, prepared.dataset, home)
    assert [source.weight for source in run.mixture()[0].sources] == pytest.approx([0.3, 0.7])
    assert 0 <= run.total_steps * 8 * 16 - new.train.tokens / 0.7 < 8 * 16
    assert (run.fetch_tokenizer() / "tokenizer.json").read_bytes() == (
        first.fetch_tokenizer() / "tokenizer.json"
    ).read_bytes()


def test_a_deleted_small_file_or_a_new_filter_changes_the_replay_and_makes_nothing_new(tmp_path):
    for number in range(40):
        write_jsonl(tmp_path / f"corpus/{number}.jsonl", prose(5, number))
    first = new_run(tmp_path, SOURCES, train={"steps": 1})
    train(first)
    export(TrainedModel.from_run(first), first.fetch_export())
    (tmp_path / "corpus/7.jsonl").unlink()
    home = Workspace(first.store.root)
    for overrides, dropped in (([], set()), (["data.sources.s.min_chars=330"], {"too short"})):
        plan = refresh.plan_refresh(Recipe.load(tmp_path / "recipe.yaml", overrides), home)
        (source,) = prepare(plan.recipe, home, selections=plan.selections).dataset.sources.values()
        assert (plan.new_files, source.read, set(source.dropped)) == ([], 195, dropped)


@pytest.mark.slow
def test_a_corrupt_file_is_set_aside_and_status_tells_how_each_night_went(tmp_path, prefect):
    name = "[v1] model"
    write_jsonl(tmp_path / "corpus/m.jsonl", prose(200))
    write_recipe(tmp_path, SOURCES, name=name, train={"steps": 30}, eval=SCORING, checkpoint={"every": 999})
    command(tmp_path, "refresh")
    (tmp_path / "corpus/cut.jsonl.gz").write_bytes(b"\x1f\x8b\x08")
    write_jsonl(tmp_path / "corpus/good.jsonl", prose(300, 1))
    result = command_json(tmp_path, "refresh")
    outcome = result["refresh"]
    assert (result["name"], outcome["outcome"], outcome["new_files"]) == (
        f"{name}-2",
        "promoted",
        ["corpus/good.jsonl"],
    )
    assert list(outcome["unreadable_files"]) == ["corpus/cut.jsonl.gz"]
    table = command(tmp_path, "status").stdout
    assert "corpus/cut.jsonl.gz cannot be read" in table
    assert ["champion" in line for line in table.splitlines()[1:3]] == [False, True]

    assert command_json(tmp_path, "eval", f"{name}@champion")["name"] == f"{name}-2"
    assert f"{name} is not the champion" in command(tmp_path, "generate", name, "The").stderr
    assert "it is the champion" in command(tmp_path, "delete", f"{name}@champion", status=2).stderr

    (tmp_path / "corpus").rename(tmp_path / "unmounted")
    command(tmp_path, "refresh", status=2)
    last = command_json(tmp_path, "status", name)["last_refresh"]
    assert (last["outcome"], "no file matches corpus" in last["summary"]) == ("failed", True)
    (tmp_path / "unmounted").rename(tmp_path / "corpus")
    (tmp_path / "corpus/cut.jsonl.gz").write_bytes(gzip.compress(b'"Mended."\n'))
    plan = refresh.plan_refresh(Recipe.load(tmp_path / "recipe.yaml"), Workspace(tmp_path / "workspace"))
    assert (plan.new_files, plan.unreadable_files) == (["corpus/cut.jsonl.gz"], {})


def test_of_a_group_of_small_files_the_corrupt_one_is_named(tmp_path):
    for number in range(150):
        path = write_jsonl(tmp_path / f"corpus/{number}.jsonl", prose(30, number))
        path.write_text("stray\n" + path.read_text())
    (tmp_path / "corpus/corrupt.jsonl").write_text("garbage\n" * 200)
    with pytest.raises(BadFile) as caught:
        new_run(tmp_path, SOURCES)
    assert caught.value.name == "corpus/corrupt.jsonl"


def test_a_refresh_of_a_recipe_that_inherits_its_shape_takes_its_share_of_that_shapes_rate(tmp_path):
    write_jsonl(tmp_path / "corpus/m.jsonl", prose(100))
    recipe = {"name": "next", "data": {"sources": SOURCES}, "model": {"init_from": "tiny"}, "train": {"steps": 1}}
    recipe = Recipe.checked(recipe, (), tmp_path, origin="test")
    run = new_run(tmp_path, SOURCES, train={"steps": 1})
    home = Workspace(run.store.root)
    for name in ("tiny", "next"):
        if name == "next":
            create_run(resolve_new(recipe, home), run.dataset())
        train(home.run(name))
        export(TrainedModel.from_run(home.run(name)), home.run(name).fetch_export())
    write_jsonl(tmp_path / "corpus/a.jsonl", prose(50, 1))
    plan = refresh.plan_refresh(recipe, home)
    run = refresh.create_refresh(plan, prepare(plan.recipe, home, selections=plan.selections).dataset, home)
    assert run.recipe().train.optimizer.lr == pytest.approx(0.3 * home.run("next").recipe().train.optimizer.lr)
