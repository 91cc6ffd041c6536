"""Nights of plain text: what waits, what is set aside, what is replayed, and what stays on the disk."""

import gzip
import random
import shutil
import string
import zipfile

import pytest
import torch

from lmkiln import Recipe, load
from lmkiln.errors import InputError
from lmkiln.modeling.objectives.lm import LMObjective
from lmkiln.storage.formats import shards
from lmkiln.storage.formats.tokenizer import TextTokenizer
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data import clean
from lmkiln.tasks.evaluate.evaluate import evaluate
from lmkiln.tasks.manage import gc
from lmkiln.tasks.manage.delete import delete_run
from lmkiln.tasks.manage.promote import promote
from lmkiln.tasks.manage.stop import stop_work
from lmkiln.tasks.refresh import night
from lmkiln.tasks.runs import held_out, status
from lmkiln.tasks.runs.inspect_batch import inspect_batch
from lmkiln.tasks.runs.restore import restore_shards
from lmkiln.tasks.runs.resume import changed_inputs
from lmkiln.tasks.runs.spec import resolve
from lmkiln.tasks.tracking import mlflow_store
from lmkiln.tasks.tracking.tracker import catch_up
from support import journal, prose, quiz, write_jsonl, write_recipe
from support.nights import PlainWork, challenger, refresh
from support.training import same_weights, train, trainer, weights

SOURCES = [{"name": "s", "files": "corpus"}]
SECTIONS = {
    "train": {"steps": None, "epochs": 0.1},  # so little that more training surely helps
    "eval": {"every": 999, "max_tokens": 4000, "prompts": []},
    "checkpoint": {"every": 999},
}


def noise(seed, count=20):
    dice = random.Random(seed)
    return ["".join(dice.choices(string.ascii_lowercase + "    ", k=300)) for _ in range(count)]


def backwards(count, seed):
    """Text with an order of its own, and nothing like the model's."""
    return [text[::-1].upper() for text in prose(count, seed)]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    write_jsonl(folder / "corpus/m.jsonl", prose(150))
    write_jsonl(folder / "corpus/n.jsonl", prose(150, 99))
    write_recipe(folder, SOURCES, **SECTIONS)
    assert refresh(folder)[1].outcome == "first"
    return folder


@pytest.fixture
def folder(template, tmp_path):
    """A project whose model has its first champion."""
    return shutil.copytree(template, tmp_path / "project")


def home(folder):
    return Workspace(folder / "workspace")


def add(folder, name, texts):
    write_jsonl(folder / f"corpus/{name}.jsonl", texts)


def trained_texts(run, source=None):
    tokenizer = TextTokenizer(run.fetch_tokenizer())
    own = run.dataset().sources[source].train.shards if source else run.dataset().training_shards()
    rows = [row for shard in own for row in shards.read(run.store.fetch(shard.path)).to_pylist()]
    return {tokenizer.decode(row["tokens"][:-1]): row["line"] for row in rows}


def test_small_nights_wait_and_add_up_and_the_optimizer_goes_on(folder):
    least = "refresh.min_new=4k"
    for number in (1, 2):
        add(folder, number, prose(8, number))
        run, outcome = refresh(folder, least)
        assert (run.name, outcome.outcome, len(outcome.waiting_files)) == ("tiny", "skipped", number)
        assert outcome.waiting_tokens + outcome.needed_tokens == 4000
        assert status.describe(run).last_refresh.waiting_tokens == outcome.waiting_tokens > 0
    add(folder, 3, prose(30, 3))
    run = challenger(folder, least)
    first = home(folder).run("tiny")
    theirs, ours = (trainer(own)._checkpoint_tensors() for own in (first, run))
    assert all(torch.equal(theirs[name].tensor, ours[name].tensor) for name in theirs if "guard" not in name)
    assert any(shard.tensor.any() for name, shard in ours.items() if name.startswith("optimizer/"))
    assert [source.weight for source in run.mixture()[0].sources] == pytest.approx([0.67, 0.33])

    run, outcome = refresh(folder, least)
    assert (run.name, outcome.outcome, outcome.waiting_files) == ("tiny-2", "promoted", [])
    assert outcome.new_files == [f"corpus/{number}.jsonl" for number in (1, 2, 3)]
    assert 0 < outcome.gain.low < outcome.gain.difference < outcome.gain.high
    assert refresh(folder, least)[1].reason == "there is nothing new"


def test_the_rate_grows_with_the_root_of_the_length_unless_it_is_given(folder):
    def rate(count, *overrides):
        add(folder, "new", prose(count, 1))
        run = challenger(folder, *overrides)
        lr = run.recipe().train.optimizer.lr
        run.delete()
        return lr

    assert rate(24) / rate(6) == pytest.approx(2, rel=0.15)
    assert rate(24, "refresh.lr_share=0.3") == pytest.approx(0.3 * home(folder).run("tiny").recipe().train.optimizer.lr)


def test_noise_is_set_aside_by_name_and_its_neighbour_is_learnt(folder):
    add(folder, "good", prose(30, 1))
    add(folder, "noise", noise(0))
    add(folder, "tail", prose(30, 2) + noise(1))
    run, outcome = refresh(folder)
    assert (outcome.outcome, outcome.new_files) == ("promoted", ["corpus/good.jsonl"])
    assert outcome.declined_files == ["corpus/noise.jsonl", "corpus/tail.jsonl"]
    assert "it is noise" in outcome.evidence["corpus/noise.jsonl"]
    assert not trained_texts(run).keys() & {*noise(0), *noise(1)}
    assert refresh(folder)[1].outcome == "skipped"

    add(folder, "tail", prose(30, 2))
    run, outcome = refresh(folder, "refresh.min_new=1M")
    assert (outcome.declined_files, outcome.waiting_files) == (["corpus/noise.jsonl"], ["corpus/tail.jsonl"])
    night.retry_files(Recipe.load(folder / "recipe.yaml"), home(folder))
    assert refresh(folder, "refresh.min_new=1M")[1].outcome == "declined"  # it was looked at again
    assert "corpus/noise.jsonl" in challenger(folder, "refresh.screen=false").manifest.new


def test_the_held_out_text_outlives_its_files_and_the_cache(folder):
    kept = held_out.kept_by(home(folder).run("tiny"))
    (folder / "corpus").rename(folder / "done")
    (folder / "corpus").mkdir()
    shutil.rmtree(folder / "workspace/cache")
    assert refresh(folder)[1].reason == "there is nothing new"
    add(folder, "noise", noise(0, 100))
    assert refresh(folder)[1].outcome == "declined"
    run, outcome = refresh(folder, "refresh.screen=false")
    assert (run.name, outcome.outcome) == ("tiny-2", "declined")
    assert outcome.scores.challenger["old"] > outcome.scores.champion["old"]
    assert outcome.scores.challenger["new"] < outcome.scores.champion["new"]

    (folder / "corpus/noise.jsonl").unlink()
    add(folder, "good", prose(20, 1))
    run, outcome = refresh(folder, "eval.max_tokens=100k")
    assert outcome.outcome == "promoted"
    assert set(kept) < set(held_out.kept_by(run))


def test_nothing_is_promoted_without_held_out_text(tmp_path):
    add(tmp_path, "a", prose(50))
    write_recipe(tmp_path, SOURCES, data={"validation": 0}, **SECTIONS)
    refresh(tmp_path)
    add(tmp_path, "b", prose(50, 1))
    with pytest.raises(InputError, match="tiny has no held-out text"):
        refresh(tmp_path)

    write_jsonl(tmp_path / "fixed.jsonl", prose(40, 2))
    write_jsonl(tmp_path / "quiz.jsonl", quiz(8))
    add(tmp_path, "b", prose(50, 1) + prose(1, 2))
    fixed = "data.sources.fixed={files: fixed.jsonl, split: validation}"
    run, outcome = refresh(tmp_path, fixed, "eval.benchmarks=quiz.jsonl")
    assert (outcome.outcome, "no new text was held out" in outcome.reason) == ("promoted", True)
    assert run.dataset().sources["s new"].dropped == {"overlap with validation or test": 1}
    assert status.describe(run).exported.metrics["bench/quiz/questions"] == 8


def test_a_file_that_makes_the_model_forget_is_named_and_the_others_are_learnt_that_night(folder):
    add(folder, "good", prose(15, 1))
    assert refresh(folder)[1].outcome == "promoted"
    add(folder, "odd", backwards(150, 2))
    add(folder, "plain", prose(30, 3))
    run, outcome = refresh(folder, "refresh={replay: 0, lr_share: 0.2}")
    assert (run.name, outcome.outcome, outcome.new_files) == ("tiny-4", "promoted", ["corpus/plain.jsonl"])
    assert "raised the loss on the old text" in outcome.evidence["corpus/odd.jsonl"]
    run, outcome = refresh(folder, "refresh={replay: 0, lr_share: 0.2, tolerance: 9}")
    assert (outcome.new_files, outcome.declined_files) == (["corpus/odd.jsonl"], [])


def test_text_that_did_not_help_waits_for_more_or_for_other_rules(folder):
    idle = "refresh.lr_share=1e-12"
    add(folder, "a", prose(20, 1))
    run, outcome = refresh(folder, idle)
    assert (outcome.outcome, outcome.declined_files, outcome.waiting_files) == ("declined", [], ["corpus/a.jsonl"])
    assert {path.name for path in run.folder.iterdir()} & {"export", "origin", "held-out.json.gz"} == set()
    assert (run.checkpoints.steps(), status.describe(run).state, status.describe(run).declined) == (
        [],
        "finished",
        True,
    )
    assert refresh(folder, idle)[1].reason == "too little is new since tiny-2 was tried"
    add(folder, "b", prose(20, 2))
    assert refresh(folder, idle)[1].new_files == ["corpus/a.jsonl", "corpus/b.jsonl"]
    assert refresh(folder)[1].outcome == "promoted"


@pytest.mark.parametrize("dedup", ["exact", "none"])
def test_of_a_changed_file_the_added_rows_are_new_and_a_deleted_one_is_never_read(tmp_path, dedup):
    texts = prose(100)
    add(tmp_path, "m", texts)
    write_recipe(tmp_path, SOURCES, data={"dedup": dedup}, **SECTIONS)
    first, _ = refresh(tmp_path)
    before = trained_texts(first)
    deleted = next(iter(before))
    now = [text for text in texts if text != deleted] + prose(20, 1)
    add(tmp_path, "m", now)
    run, outcome = refresh(tmp_path)
    assert outcome.outcome == "promoted"
    assert trained_texts(run, "s").keys() == before.keys() - {deleted}
    assert set() < trained_texts(run, "s new").keys() <= set(prose(20, 1))
    assert all(now[line - 1] == text for text, line in trained_texts(run).items())

    add(tmp_path, "z", prose(20, 2))
    later = challenger(tmp_path)
    assert trained_texts(later, "s") == trained_texts(run)
    assert later.dataset().sources["s"].train.documents == len(trained_texts(run))
    for shard in later.dataset().sources["s new"].train.shards:
        later.store.delete(shard.path)
    restore_shards(later, home(tmp_path))
    assert trained_texts(later, "s new").keys() <= set(prose(20, 2))


def test_of_an_archive_that_grew_only_the_added_text_is_new(tmp_path):
    def write_archive(count):
        with zipfile.ZipFile(tmp_path / "texts.zip", "w") as archive:
            archive.write(write_jsonl(tmp_path / "a.jsonl", prose(count)), "a.jsonl")

    write_archive(100)
    write_recipe(tmp_path, [{"name": "s", "files": "texts.zip", "format": "jsonl"}], **SECTIONS)
    refresh(tmp_path)
    write_archive(130)
    new = challenger(tmp_path).dataset().sources["s new"]
    assert new.train.documents + new.validation.documents == 30


def test_a_night_cleans_only_what_is_new_and_a_deleted_file_leaves_the_replay(folder):
    cleaned = set((folder / "workspace/cache/clean").glob("[!.]*"))
    add(folder, "a", prose(30) + prose(50, 1))
    (folder / "corpus/n.jsonl").unlink()
    old, new = challenger(folder).dataset().sources.values()
    assert len(set((folder / "workspace/cache/clean").glob("[!.]*")) - cleaned) == 1
    assert (old.read, old.dropped, new.read, new.dropped) == (150, {}, 80, {"duplicate": 30})


def test_a_deleted_small_file_leaves_its_group(tmp_path):
    for number in range(40):
        add(tmp_path, number, prose(5, number))
    write_recipe(tmp_path, SOURCES, **SECTIONS)
    refresh(tmp_path)
    (tmp_path / "corpus/7.jsonl").unlink()
    assert refresh(tmp_path)[1].reason == "there is nothing new"
    add(tmp_path, "new", prose(20, 77))
    assert challenger(tmp_path).dataset().sources["s"].read == 195


def test_a_half_written_file_waits_until_it_is_whole(folder, monkeypatch):
    whole = gzip.compress(write_jsonl(folder / "whole.jsonl", prose(30, 1)).read_bytes())
    (folder / "corpus/cut.jsonl.gz").write_bytes(whole[:200])
    add(folder, "growing", prose(30, 2))
    with monkeypatch.context() as patch:
        patch.setattr(clean, "file_stamp", lambda url: None)  # as if each file were written to while it is read
        outcome = refresh(folder)[1]
    assert (outcome.outcome, list(outcome.unreadable_files)) == ("skipped", ["corpus/cut.jsonl.gz"])
    (folder / "corpus/cut.jsonl.gz").write_bytes(whole)
    outcome = refresh(folder)[1]
    assert (outcome.new_files, outcome.unreadable_files) == (["corpus/cut.jsonl.gz", "corpus/growing.jsonl"], {})


def test_a_file_that_keeps_growing_is_read_once_a_night(folder):
    whole = gzip.compress(write_jsonl(folder / "whole.jsonl", prose(300, 1)).read_bytes())
    sizes = iter(range(200, 400, 100))

    class Growing(PlainWork):
        def prepare(self, *arguments):
            try:
                return super().prepare(*arguments)
            finally:
                (folder / "corpus/a.jsonl.gz").write_bytes(whole[: next(sizes)])

    (folder / "corpus/a.jsonl.gz").write_bytes(whole[:100])
    assert (refresh(folder, work=Growing)[1].outcome, list(sizes)) == ("skipped", [300])


def test_a_learnt_file_that_was_set_aside_over_a_promotion_is_not_new_once_it_is_mended(folder):
    add(folder, "m", prose(150) + noise(0))
    add(folder, "a", prose(20, 1))
    assert refresh(folder)[1].declined_files == ["corpus/m.jsonl"]
    add(folder, "m", prose(150))
    assert refresh(folder)[1].reason == "the new files hold no new text to train on"


def test_an_unfinished_challenger_whose_data_is_lost_gives_way_to_a_new_one(folder):
    add(folder, "m", prose(170))
    lost = challenger(folder)
    shutil.rmtree(folder / "workspace/cache")
    run, outcome = refresh(folder)
    assert (run.name, outcome.outcome, "its data was lost" in status.describe(lost).message) == (
        "tiny-3",
        "promoted",
        True,
    )


def test_one_long_document_that_grows_waits_and_is_then_learnt(tmp_path):
    lines = prose(4000, sentences=2)
    write_recipe(tmp_path, [{"name": "s", "files": "book.txt"}], **SECTIONS)
    results = []
    for count in (2500, 2600, 4000):
        (tmp_path / "book.txt").write_text("\n".join(lines[:count]))
        results.append(refresh(tmp_path))
    (first, _), (_, waiting), (last, learnt) = results
    assert (waiting.reason, learnt.outcome) == ("there is too little new text so far", "promoted")
    trained = {line for text in trained_texts(last) for line in text.splitlines()}
    kept_out = {line for document in held_out.kept_by(first) for line in document.text.splitlines()}
    assert len(trained & kept_out) < 10 and len(trained & set(lines[2500:])) > 1000


def test_a_models_name_outlives_its_first_run(folder):
    add(folder, "a", prose(20, 1))
    run, _ = refresh(folder)
    assert changed_inputs(run, run.located_recipe()) == []
    delete_run(home(folder).run("tiny"), home(folder), delete=True)
    assert stop_work("tiny", home(folder)).name == "tiny-2"
    with pytest.raises(InputError, match="champion is tiny-2, or tiny@champion"):
        home(folder).existing_run("tiny")


def test_waiting_files_that_are_removed_are_told_of(folder):
    add(folder, "a", prose(3, 1))
    refresh(folder, "refresh.min_new=1M")
    (folder / "corpus/a.jsonl").unlink()
    assert "such as corpus/a.jsonl, went before they could be learnt" in refresh(folder)[1].reason


def test_a_refresh_that_diverges_in_its_last_evaluation_is_declined_once(folder, monkeypatch):
    write_jsonl(folder / "quiz.jsonl", quiz(8))
    add(folder, "a", prose(20, 1))
    losses = iter([1.0, float("nan")])
    monkeypatch.setattr(LMObjective, "evaluate", lambda *_: {"val/loss": next(losses)})
    run, outcome = refresh(folder, "eval.benchmarks=quiz.jsonl")
    assert (outcome.outcome, f"at step {run.total_steps} is not finite" in outcome.reason) == ("declined", True)
    assert refresh(folder, "eval.benchmarks=quiz.jsonl")[1].outcome == "skipped"
    assert len(run.attempts()) == 1


def test_a_changed_recipe_trains_anew_and_is_judged_on_the_champions_text(folder):
    better = ["train.epochs=0.4", "tokenizer.vocab_size=330", "data.validation=0.03"]
    run, outcome = refresh(folder, *better)
    assert (run.name, outcome.outcome, run.manifest.continues) == ("tiny-2", "promoted", None)
    assert outcome.reason.startswith("it was trained anew, since data.validation, tokenizer.vocab_size, train.epochs")
    assert not trained_texts(run).keys() & {own.text for own in held_out.kept_by(home(folder).run("tiny"))}
    assert refresh(folder, *better)[1].reason == "there is nothing new"

    assert refresh(folder, "model.width=16")[1].outcome == "declined"
    assert refresh(folder, "model.width=16")[1].reason.startswith(
        "too little is new since tiny-3 was tried; the recipe"
    )
    changed = Recipe.load(folder / "recipe.yaml", ["model.width=16"])
    assert "`lmkiln refresh` trains this recipe anew" in str(resolve(changed, home(folder)).problem)
    shutil.rmtree(folder / "workspace/cache")
    with pytest.raises(InputError, match="tiny-3 was declined, and its data is cleared away"):
        inspect_batch(home(folder).run("tiny-3"), 1)
    with pytest.raises(InputError, match="another task"):
        refresh(folder, "task=sft")


def test_an_unfinished_challenger_goes_on_exactly_unless_the_recipe_has_overtaken_it(folder):
    add(folder, "a", prose(20, 1))
    twin = shutil.copytree(folder, folder.parent / "twin")
    train(challenger(folder), stop_at=7)
    add(folder, "late", prose(20, 2))
    (resumed, outcome), (unbroken, _) = refresh(folder), refresh(twin)
    assert (outcome.new_files, same_weights(weights(resumed), weights(unbroken))) == (["corpus/a.jsonl"], True)
    assert journal(resumed, "train/loss") == journal(unbroken, "train/loss")

    abandoned = challenger(folder, "model.width=16")
    run, outcome = refresh(folder)
    assert (run.name, outcome.outcome) == ("tiny-4", "promoted")
    assert "model.width changed before it had finished" in status.describe(abandoned).message


def test_promote_goes_back_and_the_registry_and_the_next_nights_follow(folder):
    def alias():
        return int(mlflow_store.connect(home(folder)).get_model_version_by_alias("tiny", "champion").version)

    add(folder, "a", prose(20, 1))
    refresh(folder)
    catch_up(home(folder).runs(), home(folder))
    add(folder, "b", prose(20, 2))
    unfinished = challenger(folder)
    assert alias() == 2
    with pytest.raises(InputError, match="tiny-3 has not finished"):
        promote(unfinished, home(folder))

    result = promote(home(folder).run("tiny"), home(folder))
    assert (result.champion, result.replaced, result.unlearnt_files) == ("tiny", "tiny-2", ["corpus/a.jsonl"])
    assert (alias(), result.model_version, home(folder).run("tiny@champion").name) == (1, 1, "tiny")
    assert status.describe(unfinished).message == "declined: tiny was promoted before it had finished"
    (folder / "corpus/b.jsonl").unlink()
    run, outcome = refresh(folder)
    assert (run.name, outcome.outcome, outcome.waiting_files) == ("tiny", "skipped", ["corpus/a.jsonl"])
    delete_run(home(folder).run("tiny-2"), home(folder), delete=True)

    run, outcome = refresh(folder)
    catch_up(home(folder).runs(), home(folder))
    assert (run.name, run.manifest.continues.name, outcome.outcome, alias()) == ("tiny-4", "tiny", "promoted", 3)


def test_the_disk_stays_bounded_and_a_retired_champion_can_come_back(shared):
    folder = shared.folder
    write_recipe(folder, SOURCES, refresh={"keep": 2, "promote": "lower"}, **SECTIONS)
    texts = prose(100)
    for number in range(5):
        texts += prose(6, number + 1)
        add(folder, "growing", texts)
        assert refresh(folder, workspace=shared.machine())[1].outcome in ("first", "promoted")
    workspace = shared.machine()
    runs = workspace.runs()
    assert [bool(run.checkpoints.steps()) for run in runs] == [False, False, False, True, True]
    assert all(run.is_finished() for run in runs)
    assert len(workspace.store.list("cache/clean", "[!.]*")) == 2
    freed = gc.collect(workspace, delete=False, keep_checkpoints=True).items
    assert {item.path.split("/")[1] for item in freed if item.path.startswith("cache")} <= {"dedup"}

    first, last = (evaluate(load(name, workspace.root), workspace).metrics["val/loss"] for name in ("tiny", "tiny-5"))
    assert last < first == pytest.approx(status.describe(runs[0]).exported.metrics["val/loss"], rel=0.03)
    assert held_out.distinct(held_out.held_out_by(runs[0], 10**6)) == held_out.kept_by(runs[0])

    promote(workspace.run("tiny-2"), workspace)
    assert last < evaluate(load("tiny@champion", workspace.root), workspace).metrics["val/loss"] < first
    add(folder, "more", prose(20, 9))
    run, outcome = refresh(folder, workspace=shared.machine())
    assert (outcome.outcome, run.recipe().model.init_from) == ("promoted", "tiny-2")
    assert not trained_texts(run).keys() & {own.text for own in held_out.kept_by(workspace.run("tiny-2"))}
