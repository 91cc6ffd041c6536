"""What a folder and a bucket must both do. Wherever another machine may take over, another one does."""

import pickle
import random

import pytest

from lmkiln import Recipe, load
from lmkiln.errors import InputError, KilnError
from lmkiln.storage import files
from lmkiln.storage.bucket import records
from lmkiln.storage.formats import manifest
from lmkiln.storage.lease import LeaseHeld
from lmkiln.storage.timing import TIMING
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.evaluate.compare import compare
from lmkiln.tasks.evaluate.evaluate import evaluate
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.manage import delete, gc
from lmkiln.tasks.manage.verify import find_damage
from lmkiln.tasks.runs import fork, status
from lmkiln.tasks.runs.inspect_batch import inspect_batch
from lmkiln.tasks.runs.restore import restore_shards
from support import journal, new_run, nights, prose, quiz, write_jsonl, write_recipe
from support.families import FAMILIES, write_base
from support.training import same_weights, train, weights

OUTPUT = "cache/pack/a-1"


def publish(store, key, **contents):
    with store.publish(key) as folder:
        for name, text in contents.items():
            (folder / name).write_text(text)
        manifest.write(folder, manifest.Manifest())


def train_on(workspace, name="tiny", *, export=False, **options):
    run = workspace.run(name)
    with run.lease.hold():
        train(run, **options)
        if export:
            export_final_model(run)
    return run


def test_a_folder_appears_whole_or_not_at_all_and_is_replaced_whole(shared):
    store = shared.machine().store
    with pytest.raises(ZeroDivisionError), store.publish(OUTPUT) as folder:
        (folder / "a").write_text("half")
        raise ZeroDivisionError
    assert (store.exists(OUTPUT), store.list("cache/pack", "[!.]*")) == (False, [])

    publish(store, OUTPUT, a="one", b="two")
    reader = shared.machine().store
    assert (reader.fetch(f"{OUTPUT}/a").read_text(), reader.sizes(OUTPUT)["b"]) == ("one", 3)
    publish(store, OUTPUT, a="three")
    assert reader.list("cache/pack", "[!.]*") == [OUTPUT]
    assert sorted(path.name for path in reader.fetch(OUTPUT).glob("[!.]*")) == ["a", "manifest.json"]
    assert (reader.fetch(f"{OUTPUT}/a").read_text(), manifest.verify(reader, OUTPUT)) == ("three", None)
    store.delete(OUTPUT)
    assert (reader.list("cache/pack", "[!.]*"), reader.exists(OUTPUT)) == ([], False)


def test_a_store_can_be_sent_to_a_worker(shared):
    store = shared.machine().store
    publish(store, OUTPUT, a="one")
    assert pickle.loads(pickle.dumps(store)).fetch(f"{OUTPUT}/a").read_text() == "one"
    assert pickle.loads(pickle.dumps(Workspace(store).run("tiny"))).lease.holder() is None


@pytest.mark.parametrize("name", ["plain", "a b#c?d&é[*]+=@~'{x}"])
def test_records_go_by_any_name(shared, name):
    one = shared.machine()
    with one.flow_lease(name).hold():
        one.last_refresh(name).write({"outcome": "first"})
    other = shared.machine()
    assert (other.refreshed_names(), other.last_refresh(name).read()) == ([name], {"outcome": "first"})
    other.last_refresh(name).delete()
    assert (one.last_refresh(name).read(), one.refreshed_names()) == (None, [])


@pytest.mark.parametrize("name", ["nothing", "../tiny", "/tmp", "a//b", ".", "tiny/export", "\n"])
def test_a_name_that_is_no_run_lists_the_runs(shared, name):
    shared.new_run()
    with pytest.raises(InputError, match="runs there: tiny"):
        shared.machine().existing_run(name)


def test_a_lease_has_one_holder_and_passes_on_at_once(shared, monkeypatch):
    monkeypatch.setattr(TIMING, "lease_beat", 0.1)
    monkeypatch.setattr(TIMING, "bucket_poll", 0.1)
    one, other = (shared.machine().run("tiny").lease for _ in range(2))
    with one.hold():
        assert other.holder()["token"] == one.holder()["token"]
        with pytest.raises(LeaseHeld, match="tiny is already running, as process"), other.hold():
            pass
    assert other.holder() is None
    with other.hold():
        assert not other.lost()


def test_gc_sees_another_machine_use_the_cache(shared):
    with shared.machine().using_cache(), shared.machine().excluding_cache_users() as is_idle:
        assert not is_idle
    with shared.machine().excluding_cache_users() as is_idle:
        assert is_idle


def test_a_journal_is_the_same_whichever_machines_wrote_it(shared, monkeypatch):
    monkeypatch.setattr(records, "SEGMENT_BYTES", 300)
    monkeypatch.setattr(TIMING, "bucket_fresh", 0)
    dice = random.Random(0)
    steps = 0
    for attempt in range(6):
        run = shared.machine(dice.choice("ab")).run("tiny")
        with run.lease.hold():
            run.metrics.repair()
            for _ in range(dice.randint(1, 4)):
                for _ in range(dice.randint(0, 9)):
                    steps += 1
                    run.metrics.append(steps, attempt, {"x": 1})
                run.store.exchange_records(run.key)
            run.store.append("runs/tiny/metrics.jsonl", b'{"step": 0, "torn')
        for reader in ("reader", None):
            assert list(journal(shared.machine(reader).run("tiny"), "x"))[::-1] == list(range(1, steps + 1))


def test_the_cache_serves_another_machine_and_says_why_not(shared):
    for number in range(3):
        write_jsonl(shared.folder / f"corpus/{number}.jsonl", prose(40, number) + prose(3, 9))
    recipe = Recipe.load(write_recipe(shared.folder, [{"name": "s", "files": "corpus"}], data={"dedup": "near"}))
    first = prepare(recipe, shared.machine())
    again = prepare(recipe, shared.machine())
    assert [all(job.cached for job in each.stages) for each in (first, again)] == [False, True]
    assert again.dataset == first.dataset
    changed = prepare(recipe.with_overrides(["tokenizer.vocab_size=290"]), shared.machine())
    reasons = {job.stage: job.reason for job in changed.stages if not job.cached}
    assert reasons == {"tokenizer": "vocab_size changed from 300 to 290", "pack": "the tokenizer changed"}


@pytest.mark.parametrize("family", ["capped", "sft", "translation", "lora"])
def test_a_run_that_moves_from_machine_to_machine_is_the_unbroken_one(shared, tmp_path, family):
    sections = FAMILIES[family]
    for folder in (tmp_path / "alone", shared.folder) if family == "lora" else ():
        write_base(folder / "base")
    alone = new_run(tmp_path / "alone", **sections)
    train(alone)
    export_final_model(alone)

    shared.new_run(**sections)
    train_on(shared.machine(), stop_at=7)
    assert status.describe(shared.machine().run("tiny")).step == 7
    train_on(shared.machine(), export=True)
    run = shared.machine().run("tiny")
    assert same_weights(weights(run), weights(alone))
    assert journal(run, "train/loss") == journal(alone, "train/loss")
    ours, theirs = status.describe(run), status.describe(alone)
    assert (ours.state, ours.samples) == (theirs.state, theirs.samples)
    assert inspect_batch(shared.machine().run("tiny"), 3) == inspect_batch(alone, 3)
    workspace = shared.machine()
    model = load("tiny", workspace.root)
    expected = evaluate(load(alone.fetch_export()), Workspace(alone.store), [], None)
    assert evaluate(model, workspace, [], None) == expected


def test_forks_refreshes_deletion_and_gc_work_from_any_machine(shared):
    write_jsonl(shared.folder / "corpus/a.jsonl", prose(120))
    shared.new_run([{"name": "s", "files": "corpus"}])
    parent = train_on(shared.machine(), export=True)

    workspace = shared.machine()
    fork.create_fork(fork.plan_fork(workspace.run("tiny"), "twin", 15, [], None), None, workspace)
    assert same_weights(weights(train_on(shared.machine(), "twin")), weights(parent))

    write_jsonl(shared.folder / "corpus/b.jsonl", prose(120, 1))
    assert nights.challenger(shared.folder, workspace=shared.machine()).name == "tiny-2"
    challenger = train_on(shared.machine(), "tiny-2", stop_at=3)
    assert next(challenger.metrics.read())[0]["step"] == 0  # the champion's score, so it has the champion's weights

    workspace = shared.machine()
    overlap = evaluate(load("tiny", workspace.root), workspace, [str(shared.folder / "corpus/a.jsonl")], None).overlap
    assert overlap.documents == parent.dataset().sources["s"].train.documents

    assert gc.collect(shared.machine(), delete=True, verify=True).damaged == {}
    workspace = shared.machine()
    assert delete.delete_run(workspace.run("tiny-2"), workspace, delete=True).bytes > 10**5
    assert gc.collect(shared.machine(), delete=False).items == []  # its text is still waiting
    workspace.pool("tiny").delete()
    freed = gc.collect(shared.machine(), delete=True).items
    assert {item.path.split("/")[1] for item in freed if item.bytes} == {"clean", "dedup", "pack", "tokenizer"}
    workspace = shared.machine()
    assert ([run.name for run in workspace.runs()], gc.collect(workspace, delete=False).items) == (
        ["tiny", "twin"],
        [],
    )
    assert find_damage(workspace) == {}


def test_lost_shards_are_made_again_on_another_machine(shared):
    run = shared.new_run()
    (shard, *_) = run.dataset().shards()
    expected = files.sha256(run.store.fetch(shard.path))
    run.store.delete(shard.path.rpartition("/")[0])
    (shared.folder / "prose.jsonl").unlink()
    with pytest.raises(KilnError, match="cannot be read"):
        train_on(shared.machine())
    workspace = shared.machine()
    restore_shards(workspace.run("tiny"), workspace)
    assert files.sha256(shared.machine().store.fetch(shard.path)) == expected


def test_benchmarks_are_scored_and_runs_compared_on_machines_that_lack_the_files(shared):
    write_jsonl(shared.folder / "quiz.jsonl", quiz(20))
    for name, steps in (("few", 2), ("tiny", 20)):
        shared.new_run(name=name, train={"steps": steps}, eval={"benchmarks": "quiz.jsonl"})
    (shared.folder / "quiz.jsonl").unlink()
    for name in ("few", "tiny"):
        train_on(shared.machine(), name)
    workspace = shared.machine()
    run = workspace.run("tiny")
    assert (journal(run, "bench/quiz/questions"), run.checkpoints.best()) == ({10: 16, 20: 20}, 20)
    report = compare(["few", "tiny"], lambda name: load(name, workspace.root), workspace).model_dump()
    assert (report["verdicts"][0]["better"], report["metrics"]["tiny"]["bench/quiz/questions"]) == ("tiny", 20)
