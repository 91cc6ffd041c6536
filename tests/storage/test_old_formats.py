"""What each format version wrote must open, whole, in every later version."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lmkiln
from lmkiln.errors import InputError, KilnError
from lmkiln.storage.formats import manifest
from lmkiln.storage.upgrade import FORMAT_VERSION
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.runs import restore, status
from lmkiln.tasks.runs.inspect_batch import inspect_batch
from lmkiln.tasks.runs.spec import resolve_new
from lmkiln.tasks.tracking import mlflow_store
from support import ROOT, assert_restores_from_its_files, command_json, journal, prose, resumed, s3, write_jsonl
from support.frozen import FIRST, LAST, expected, unpack_last
from support.nights import refresh
from support.training import train

TASKS = ["lm", "sft", "translation"]
GREEDY = {"max_new_tokens": 6, "temperature": 0.0}


@pytest.fixture
def first(tmp_path):
    return Workspace(shutil.copytree(FIRST, tmp_path / "first"))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """The last release's workspaces, to copy from."""
    return unpack_last(tmp_path_factory.mktemp("originals"))


@pytest.fixture
def last(originals, tmp_path):
    return Workspace(shutil.copytree(originals / "folder", tmp_path / "last"))


def kind_of(shared):
    return "bucket" if hasattr(shared, "proxy") else "folder"


def fill(shared, source, key=""):
    """Copy a frozen workspace, or the part under a key, into a shared one."""
    if kind_of(shared) == "bucket":
        s3.copy_folder(source / key, shared.server, f"{shared.prefix}/{key}".rstrip("/"))
    else:
        shutil.copytree(source / key, Path(shared.url, key))


def content_of(folder):
    """The files under a folder, without the locks and caches that a reader may leave."""
    paths = (path for path in folder.rglob("[!.]*") if path.is_file() and path.name != "holder.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def arithmetic():
    """Tell apart the machines that round differently. Only the same one gives the same weights, bit for bit."""
    values = torch.linspace(-3, 3, 64 * 64).reshape(64, 64).sin()
    half = values.bfloat16()
    results = [values @ values.T, (half @ half.T).float(), values.softmax(-1), values.exp(), values.square().sum(-1)]
    digest = hashlib.sha256(b"".join(result.numpy().tobytes() for result in results)).hexdigest()[:16]
    return f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, {digest}"


def assert_resumed_as_then(run, then):
    losses = journal(run, "train/loss")
    assert [losses[then["from"] + step] for step in (1, 2, 3)] == pytest.approx(then["losses"], abs=1e-3)
    if arithmetic() == expected(LAST)["arithmetic"]:
        assert run.checkpoints.manifest(run.total_steps).files["rank-00000.safetensors"].sha256 == then["checkpoint"]
    assert run.manifest.format_version == FORMAT_VERSION
    assert manifest.find_corruption(run.folder) is None


def cut_to(value, model):
    """Drop from a JSON value the fields that the other lacks, at any depth."""
    if isinstance(value, dict) and isinstance(model, dict) and model:
        return {name: cut_to(value[name], model[name]) for name in model if name in value}
    if isinstance(value, list) and isinstance(model, list) and len(value) == len(model):
        return [cut_to(*pair) for pair in zip(value, model, strict=True)]
    return value


# The first workspace


@pytest.mark.parametrize("task", TASKS)
def test_a_stopped_run_resumes_with_the_same_batches_and_losses(first, task):
    then = expected(FIRST)[task]
    run = first.existing_run(task)
    assert (status.describe(run).state, status.describe(run).step) == ("stopped", 3)
    assert restore.data_is_intact(run.dataset(), first)
    run.write_recipe(resumed(run, lmkiln.Recipe.load(first.root / f"{task}.yaml")))
    assert train(run).heartbeat.record.resumed_from == 3
    assert [piece.tokens for row in inspect_batch(run, 6).rows for piece in row.pieces] == then["batch"]
    assert [journal(run, "train/loss")[step] for step in (4, 5, 6)] == pytest.approx(then["losses"], abs=1e-3)


def test_copied_to_a_bucket_its_runs_resume_there(cloud):
    fill(cloud, FIRST)
    for task in TASKS:
        run = cloud.machine().existing_run(task)
        with run.lease.hold():
            assert train(run).heartbeat.record.resumed_from == 3
        losses = journal(cloud.machine().run(task), "train/loss")
        assert [losses[step] for step in (4, 5, 6)] == pytest.approx(expected(FIRST)[task]["losses"], abs=1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_a_key_that_is_newer_than_a_run_neither_moves_nor_blocks_it(first, task):
    run = first.existing_run(task)
    own_file = first.root / f"{task}.yaml"
    for load in (run.located_recipe, lambda: lmkiln.Recipe.load(run.recipe_file), lambda: lmkiln.Recipe.load(own_file)):
        run.write_recipe(resumed(run, load()))
        assert (run.recipe().train.optimizer.embedding_decay, run.recipe().refresh.promote) == (0, "lower")
        assert (run.recipe().train.patience, run.recipe().checkpoint.keep != "auto") == (None, True)
        assert run.recipe().checkpoint.export == ("best" if task == "translation" else "last")
    with pytest.raises(InputError, match=r"embedding_decay: 0\.0 -> 'auto'"):
        resumed(run, lmkiln.Recipe.load(own_file, ["train.optimizer.embedding_decay=auto"]))


@pytest.mark.parametrize("task", TASKS)
def test_an_export_gives_the_same_logits(task):
    logits = lmkiln.load(FIRST / "exports" / task).logits([5, 6, 7], [8, 9] if task == "translation" else None)
    torch.testing.assert_close(logits[-1, :8], torch.tensor(expected(FIRST)[task]["logits"]), atol=1e-4, rtol=0)


def test_a_run_with_no_checkpoint_yet_starts_as_its_own_version_did(first):
    run = first.existing_run("translation")
    losses = journal(run, "train/loss")
    for folder in (*run.checkpoints.folder.iterdir(), *(attempt.folder for attempt in run.attempts())):
        shutil.rmtree(folder)
    (run.folder / "metrics.jsonl").unlink()
    train(run, stop_at=3)
    assert journal(run, "train/loss") == pytest.approx(losses, abs=1e-3)


@pytest.mark.parametrize("rewritten", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_a_stored_runs_lost_shards_are_made_again_as_they_were(first, task, rewritten):
    run = first.existing_run(task)
    if rewritten:
        run.upgrade_format()
    assert run.dataset().sources["text"].dedup_version == 1
    paths = [first.root / shard.path for shard in run.dataset().shards()]
    before = [path.read_bytes() for path in paths]
    shutil.rmtree(first.root / "cache/pack")
    restore.restore_shards(run, first)
    assert [path.read_bytes() for path in paths] == before


def test_a_damaged_run_is_not_given_valid_hashes(first):
    run = first.existing_run("lm")
    (run.folder / "plan.json").write_text((run.folder / "plan.json").read_text().replace("1010", "1011"))
    before = content_of(run.folder)
    with pytest.raises(KilnError, match=r"plan\.json is damaged"):
        run.new_attempt()
    assert content_of(run.folder) == before


# The last release's workspaces


def test_its_runs_read_as_they_did_and_resume_to_the_same_weights(originals, shared):
    then = expected(LAST)[kind_of(shared)]
    fill(shared, originals / kind_of(shared))
    home = shared.machine()
    statuses = {run.name: status.describe(run).model_dump(mode="json") for run in home.runs()}
    assert statuses.keys() == then["status"].keys()
    assert cut_to(statuses, then["status"]) == then["status"]
    for name, logits in then["logits"].items():
        model = lmkiln.load(home.run(name).fetch_export())
        torch.testing.assert_close(model.logits([5, 6, 7])[-1, :8], torch.tensor(logits), atol=1e-4, rtol=0)
    assert {run.manifest.format_version for run in shared.machine().runs()} == {1}  # reading rewrites nothing

    assert then["resumed"].keys() == {"half", "twin", "timed", "helper.polite"}
    for name, ending in then["resumed"].items():
        run = home.run(name)
        with run.lease.hold():
            assert train(run).heartbeat.record.resumed_from == ending["from"]
        assert_resumed_as_then(shared.machine().run(name), ending)


def test_its_cache_is_still_valid_and_the_garbage_that_it_declined_stays_out(originals, shared, last):
    fill(shared, originals / kind_of(shared))
    env = shared.env("only")
    stages = command_json(last.root, "prepare", "half.yaml", env=env)["stages"]
    assert stages
    assert [stage for stage in stages if not stage["cached"]] == []
    for outcome in ("declined", "skipped"):  # the first night looks at the file again, and finds it to be noise
        result = command_json(last.root, "refresh", "news.yaml", env=env)
        assert (result["name"], result["refresh"]["outcome"]) == ("news-2", outcome)
        assert result["refresh"]["declined_files"] == ["news/wednesday.jsonl"]


def test_its_conversations_are_read_again_for_a_new_run_and_keep_their_split(last):
    def shards_of(dataset):
        return [(last.root / shard.path).read_bytes() for shard in dataset.shards()]

    recipe = lmkiln.Recipe.load(last.root / "helper.yaml", ["name=again"])
    prepared = prepare(resolve_new(recipe, last).recipe, last)
    assert [stage.cached for stage in prepared.stages if stage.stage == "clean"] == [False]
    assert shards_of(prepared.dataset) == shards_of(last.run("helper").dataset())


@pytest.mark.parametrize("name", ["helper", "helper.polite"])
def test_its_conversations_and_preferences_are_restored_from_their_files(last, name):
    assert_restores_from_its_files(last.run(name))


@pytest.mark.slow
@pytest.mark.usefixtures("prefect")
def test_the_command_finishes_its_stopped_chain_and_registers_it_in_the_same_mlflow_run(last):
    then = expected(LAST)["folder"]
    stopped = then["status"]["helper.polite"]
    result = command_json(last.root, "run", "helper.yaml", "--workspace", last.root)
    assert [(attempt["ended"], attempt["from_step"], attempt["to_step"]) for attempt in result["attempts"]] == [
        ("preempted", 0, stopped["step"]),
        ("finished", stopped["step"], stopped["steps"]),
    ]
    assert result["attempts"][0]["layout"] == stopped["attempts"][0]["layout"]
    assert (result["mlflow_run_id"], result["model_version"]) == (stopped["mlflow_run_id"], 1)
    assert_resumed_as_then(last.run("helper.polite"), then["resumed"]["helper.polite"])


@pytest.mark.slow
@pytest.mark.usefixtures("prefect")
def test_its_sweep_trains_nothing_again_and_gives_the_same_report(last):
    (report_file,) = last.root.glob("studies/swept-*/report.json")
    then = json.loads(report_file.read_text())
    del then["recipe"], then["chart"], then["mlflow_run_id"]  # paths have moved, and the id is added later
    before = {run.name: (len(run.attempts()), len(run.jobs())) for run in last.runs()}
    arguments = ["swept.yaml", "--over", "train.optimizer.lr=0.001,0.03", "--workspace", last.root]
    assert cut_to(command_json(last.root, "sweep", *arguments), then) == then
    assert {run.name: (len(run.attempts()), len(run.jobs())) for run in last.runs()} == before


PREDICT = f"""
import json, sys, mlflow
mlflow.set_tracking_uri(sys.argv[1])
text = mlflow.pyfunc.load_model("models:/cognet@champion").predict(["The potter"], params={GREEDY})[0]
print(json.dumps([text, sys.modules["lmkiln"].__file__]))
"""


@pytest.mark.slow
def test_its_registered_models_load_through_mlflow(last, monkeypatch):
    """CogNet carries the release's code, and uses today's if that is imported. The others are transformers models."""
    import mlflow

    predictions = expected(LAST)["predictions"]
    client = mlflow_store.connect(last)  # which mends the store's paths, since the workspace has moved
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds a model's code to it
    for name, text in predictions.items():
        model = mlflow.pyfunc.load_model(client.get_model_version_by_alias(name, "champion").source)
        assert model.predict(["The potter"], params=GREEDY) == [text]

    printed = subprocess.check_output([sys.executable, "-c", PREDICT, mlflow_store.local_uri(last)], cwd=last.root)
    text, package = json.loads(printed.splitlines()[-1])
    assert text == predictions["cognet"]
    assert not Path(package).is_relative_to(ROOT)


@pytest.mark.parametrize(
    ("cause", "message", "typed"),
    [
        ("diverged", "the loss is NaN. Try a lower rate", {"reason": "the loss is NaN", "advice": "Try a lower rate"}),
        ("error", "/w/cache/pack/a-12/train.arrow is damaged", {"damaged_output": "cache/pack/a-12"}),
    ],
)
def test_what_only_an_attempts_message_told_becomes_typed_fields(first, cause, message, typed):
    path = first.runs_dir / "lm/attempts/0001/attempt.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ended": cause, "message": message}))
    ending = first.run("lm").attempt(1).read().ending
    assert (ending.cause, ending.message) == (cause, message)
    assert {name: getattr(ending, name) for name in typed} == typed


# Kills


def states_while_upgrading(shared, name, monkeypatch):
    """Upgrade a run. Return its stored files before each write and after the last: all that a kill can leave."""
    states = []

    def note_state():
        if kind_of(shared) == "bucket":
            names = (key.removeprefix(f"runs/{name}/") for key in shared.objects(f"runs/{name}/"))
            state = {own: shared.get(f"runs/{name}/{own}") for own in names if own != "holder.json"}
        else:
            state = content_of(Path(shared.url, "runs", name))
        if state not in states:
            states.append(state)

    run = shared.machine().existing_run(name)
    replace = Path.replace
    with run.lease.hold(), monkeypatch.context() as patch:
        if kind_of(shared) == "bucket":
            patch.setattr(shared.proxy, "fault", lambda line: note_state() if line.startswith("PUT") else None)
        else:
            patch.setattr(Path, "replace", lambda path, target: note_state() or replace(path, target))
        run.upgrade_format()
    note_state()
    return states


def as_read(run):
    """All that a run's training depends on, and whether its files match their hashes."""
    records = (run.recipe().model_dump(), run.dataset(), run.mixture(), run.total_steps, run.manifest.given)
    return *records, manifest.find_corruption(run.folder)


@pytest.mark.parametrize(("name", "writes"), [("translation", 6), ("timed", 4)])
def test_after_a_kill_at_any_write_a_run_reads_the_same_and_the_next_writer_ends_the_upgrade(
    originals, shared, monkeypatch, tmp_path, name, writes
):
    fill(shared, FIRST if name in TASKS else originals / kind_of(shared), f"runs/{name}")
    before = as_read(shared.machine().run(name))
    assert before[-1] is None
    states = states_while_upgrading(shared, name, monkeypatch)
    assert len(states) >= (3 if kind_of(shared) == "bucket" else 1 + writes)  # some uploads go side by side
    assert json.loads(states[-1]["manifest.json"])["files"].keys() >= {"dataset.json", "plan.json"}
    for number, state in enumerate(states):
        left = f"{name}-{number}"
        for file, content in state.items():
            path = tmp_path / "left/runs" / left / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        fill(shared, tmp_path / "left", f"runs/{left}")
        assert as_read(shared.machine().run(left)) == before
        assert states_while_upgrading(shared, left, monkeypatch)[-1] == states[-1]


def test_refreshes_go_on_from_its_champion_and_delete_nothing_that_it_stored(last):
    def stored():
        folders = [
            *last.root.glob("cache/*/[!.]*"),
            *last.root.glob("runs/*/checkpoints/*"),
            *last.root.glob("runs/*/*"),
        ]
        return {folder for folder in folders if not folder.name.startswith(".")}

    before = stored()
    for path in (last.root / "news").iterdir():
        path.unlink()
    champion = "news-2"
    for night in (1, 2):
        write_jsonl(last.root / f"news/{night}.jsonl", prose(200, seed=50 + night))
        run, outcome = refresh(last.root, "refresh={keep: 1, promote: lower}", recipe="news.yaml", workspace=last)
        assert (outcome.outcome, run.manifest.continues.name) == ("promoted", champion)
        champion = run.name
    assert before <= stored()
    assert last.run("news-4").checkpoints.steps() == []
