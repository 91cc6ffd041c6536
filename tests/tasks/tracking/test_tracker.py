"""MLflow from the journal, on a real SQLite store."""

import json
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
from mlflow import MlflowClient
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED
from sqlalchemy.engine.default import DefaultDialect

import lmkiln
from lmkiln.errors import InputError, KilnError
from lmkiln.modeling.inference import TrainedModel
from lmkiln.recipes.schema import Recipe
from lmkiln.storage.timing import TIMING
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.export.huggingface import export
from lmkiln.tasks.manage.repair import repair_workspace
from lmkiln.tasks.runs import status
from lmkiln.tasks.runs.check import Part, check
from lmkiln.tasks.runs.spec import resolve
from lmkiln.tasks.tracking import mlflow_run, mlflow_store
from lmkiln.tasks.tracking.sender import metric_name
from lmkiln.tasks.tracking.tracker import Tracker, catch_up, is_outage, is_sent, relink
from support import change, command, command_json, journal, new_run, prose, write_jsonl, write_recipe
from support.training import Crash, train
from support.web import serving


def test_a_run_with_a_crash_a_move_and_repeated_sends_is_one_whole_run_in_mlflow(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", prose(100))
    run = new_run(tmp_path, [{"name": "Mes données (été)", "files": "a.jsonl"}], name="it's $(odd)")
    with pytest.raises(Crash):
        train(run, crash_at=15)
    assert Tracker(run, Workspace(run.store.root)).try_to_send()
    client = mlflow_store.connect(Workspace(run.store.root))
    run_id = status.describe(run).mlflow_run_id
    assert client.get_run(run_id).info.status == "KILLED"

    workspace = Workspace(run.store.root.rename(tmp_path / "moved? 100% #1"))
    run = workspace.run(run.name)
    change(run, "checkpoint.keep=7")
    train(run)
    export(TrainedModel.from_run(run), run.fetch_export())
    for _ in range(2):
        run.record("tracking.json").delete()  # as if killed before it could note what it had sent
        assert Tracker(run, workspace).try_to_send()
    assert is_sent(run)
    assert not (tmp_path / "workspace").exists()

    client = mlflow_store.connect(workspace)
    (found,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert (found.info.run_id, found.info.status, found.info.run_name) == (run_id, "FINISHED", run.name)
    for name in ("train/loss", "speed/tokens_per_second", "system/peak_memory_megabytes", "val/Mes données (été)/loss"):
        history = client.get_metric_history(run_id, metric_name(name))
        assert sorted((metric.step, metric.value) for metric in history) == sorted(journal(run, name).items()) != []
    assert (found.data.params["model.width"], found.data.params["checkpoint.keep"]) == ("32", "auto")
    assert found.data.tags["now.checkpoint.keep"] == "7"
    assert json.loads(found.inputs.dataset_inputs[0].dataset.profile)["read"] == 100
    assert {a.path for a in client.list_artifacts(run_id)} == {"data", "model", "recipe.yaml", "samples", "tokenizer"}
    (version,) = client.search_model_versions()
    assert client.get_model_version_by_alias(run.name, "champion").version == version.version
    assert Path(unquote(urlsplit(version.source).path)).is_relative_to(workspace.root)


@pytest.mark.slow
def test_the_registered_model_generates_where_lmkiln_cannot_be_imported(tmp_path, home):
    run = home.run("tiny")
    assert Tracker(run, home).try_to_send()
    code = f"""
import sys; sys.modules["lmkiln"] = None
import json, mlflow
mlflow.set_tracking_uri({mlflow_store.local_uri(home)!r})
model = mlflow.pyfunc.load_model("models:/tiny@champion")
print(json.dumps(model.predict(["The", ""], params={{"temperature": 0.0, "max_new_tokens": 6}})))
"""
    answers = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    ours = TrainedModel.from_run(run)
    assert answers == [ours.generate(prompt, temperature=0, max_new_tokens=6) for prompt in ("The", "")]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A workspace with a finished run that MLflow does not have yet, and with MLflow's empty store."""
    run = new_run(tmp_path_factory.mktemp("template"), eval={"prompts": ["The potter " * 20]})
    train(run)
    export(TrainedModel.from_run(run), run.fetch_export())
    mlflow_store.connect(Workspace(run.store.root))
    return run.store.root


@pytest.fixture
def home(template, tmp_path):
    return Workspace(shutil.copytree(template, tmp_path / "workspace"))


def in_mlflow(home):
    return mlflow_store.connect(home).get_run(status.describe(home.run("tiny")).mlflow_run_id)


def test_an_interrupted_backlog_goes_on_where_it_stopped_and_does_not_hold_up_the_model(home, monkeypatch):
    run = home.run("tiny")
    for step in range(21, 3021):
        run.metrics.append(step, 1, {"a": step, "b": 1})
    sent = []
    real = MlflowClient.log_batch

    def counting(client, run_id, metrics=(), **rest):
        sent.extend(metric.step for metric in metrics if metric.key == "a")
        return real(client, run_id, metrics, **rest)

    monkeypatch.setattr(MlflowClient, "log_batch", counting)
    assert not Tracker(run, home).try_to_send(give_up=lambda: len(sent) > 1000)
    assert (len(sent) < 2000, status.describe(run).model_version, is_sent(run)) == (True, 1, False)
    assert Tracker(run, home).try_to_send()
    assert sent == list(range(21, 3021))


def test_a_large_backlog_shows_its_progress_unless_training_goes_on_meanwhile(home, monkeypatch, caplog):
    run = home.run("tiny")
    monkeypatch.setattr("lmkiln.tasks.tracking.tracker._LARGE_BACKLOG", 10**5)
    monkeypatch.setattr(TIMING, "loss_line", 1e-9)
    caplog.set_level("INFO", "lmkiln")
    for state, steps in (("running", range(21, 3021)), (None, range(3021, 6021))):
        assert "MLflow" not in caplog.text
        for step in steps:
            run.metrics.append(step, 1, {"a": step})
        assert Tracker(run, home).try_to_send(state)
    assert "MB of tiny's logs that it lacks" in caplog.text
    assert len(re.findall(r"tiny to MLflow: [\d.]+ of [\d.]+ MB", caplog.text)) >= 3


def test_a_deleted_database_is_filled_again_by_the_next_catching_up(home, tmp_path):
    assert Tracker(home.run("tiny"), home).try_to_send()
    home = Workspace(home.root.rename(tmp_path / "moved"))  # since MLflow keeps the file open in this process
    home.dashboards.mlflow_database.unlink()
    mlflow_store.connect(home).create_registered_model("another")  # as `lmkiln ui` does, it makes a new one first
    catch_up(home.runs(), home)
    assert (
        mlflow_store.connect(home).get_model_version_by_alias("tiny", "champion").run_id == in_mlflow(home).info.run_id
    )


def test_a_flipped_bit_in_a_columns_name_is_named_with_the_way_out(home, caplog):
    database = home.dashboards.mlflow_database
    database.write_bytes(database.read_bytes().replace(b"\tartifact_uri", b"\tartifact_urh"))
    assert not Tracker(home.run("tiny"), home).try_to_send()
    assert f"{database} is damaged (no such column" in caplog.text
    assert "Nothing is lost" not in caplog.text


def test_repair_makes_damaged_artifacts_again_but_never_from_a_damaged_export(home, caplog):
    run = home.run("tiny")
    assert Tracker(run, home).try_to_send()
    folder = home.dashboards.mlflow_artifacts / in_mlflow(home).info.run_id / "artifacts"
    (folder / "notes.txt").write_text("the user's")
    weights, settings = next(folder.rglob("model.safetensors")), folder / "model/MLmodel"
    whole = {path: path.read_bytes() for path in (weights, folder / "data/report.md", *folder.glob("samples/*"))}
    written_at = settings.stat().st_mtime_ns
    assert (repair_workspace(home).sent, settings.stat().st_mtime_ns) == (["tiny"], written_at)

    for damage in (lambda: (folder / "data/report.md").write_text(""), lambda: shutil.rmtree(folder / "model")):
        damage()
        assert repair_workspace(home).sent == ["tiny"]
        assert {path: path.read_bytes() for path in whole} == whole
    assert (folder / "notes.txt").exists()
    assert len(mlflow_store.connect(home).search_model_versions()) == 1

    weights.write_bytes(whole[weights][:-1] + bytes([whole[weights][-1] ^ 1]))  # a link to the export's own file
    assert repair_workspace(home).unsent == ["tiny"]
    assert f"{run.fetch_export()}/model.safetensors is damaged" in caplog.text


def test_a_copy_without_the_hidden_files_writes_to_its_own_artifacts(home, tmp_path):
    assert Tracker(home.run("tiny"), home).try_to_send()
    copy = Workspace(shutil.copytree(home.root, tmp_path / "copy", ignore=shutil.ignore_patterns(".*")))
    client = mlflow_store.connect(copy)
    places = [in_mlflow(copy).info.artifact_uri, client.get_experiment_by_name("lmkiln").artifact_location]
    places += [version.source for version in client.search_model_versions()]
    assert [place.startswith(mlflow_store.artifact_root(copy)) for place in places] == [True] * 3


@pytest.mark.parametrize(
    "variables",
    [
        {"MLFLOW_TRACKING_URI": "databricks"},
        {"MLFLOW_TRACKING_URI": "databricks://profile"},
        {"MLFLOW_TRACKING_URI": "https://adb-1.2.azuredatabricks.net/"},
        {"MLFLOW_TRACKING_URI": "sqlite:///other.db", "MLFLOW_REGISTRY_URI": "databricks-uc"},
    ],
)
def test_databricks_is_refused_by_the_check_that_comes_before_training(tmp_path, monkeypatch, variables):
    spec = resolve(Recipe.load(write_recipe(tmp_path)), Workspace(tmp_path / "workspace"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://databricks.example:5000")
    check(spec, Part.TRAINING_PACKAGES)  # which asks no server
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=f"{list(variables)[-1]} names Databricks"):
        check(spec, Part.TRAINING_PACKAGES)


def test_metrics_artifacts_and_the_model_fail_and_catch_up_apart(home, monkeypatch, caplog):
    run = home.run("tiny")
    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "log_text", mock.Mock(side_effect=ModuleNotFoundError(name="boto3")))
        patch.setattr(MlflowClient, "create_model_version", mock.Mock(side_effect=ConnectionError("down")))
        assert not Tracker(run, home).try_to_send()
    assert (status.state(run), in_mlflow(home).data.metrics["train/loss"]) == (
        "finished",
        journal(run, "train/loss")[20],
    )
    assert "needs the extra `s3`" in caplog.text
    catch_up([run], home)
    client = mlflow_store.connect(home)
    (version,) = client.search_model_versions()
    score = journal(run, "val/bits_per_byte")[20]
    assert (version.tags["val/bits_per_byte"], "## Scores" in version.description) == (f"{score:.4f}", True)
    (listed,) = client.search_logged_models([in_mlflow(home).info.experiment_id])
    assert {metric.key: metric.value for metric in listed.metrics}["val/bits_per_byte"] == score
    assert len(client.get_metric_history(version.run_id, "val/bits_per_byte")) == 2
    page = Path(client.download_artifacts(version.run_id, "samples/step-00000020.txt", home.root)).read_text()
    assert (page.startswith("Prompt:\n    The potter"), "\nModel:" in page) == (True, True)
    assert max(map(len, page.splitlines())) < 100


def test_a_registration_that_fails_for_good_fails_the_run_until_it_works(home, monkeypatch):
    run = home.run("tiny")
    with monkeypatch.context() as patch:
        refusal = MlflowException("no rights", PERMISSION_DENIED)
        patch.setattr(MlflowClient, "create_registered_model", mock.Mock(side_effect=refusal))
        with pytest.raises(KilnError, match="could not be registered: no rights"):
            lmkiln.run(run.located_recipe(), home.root)
    failed = status.describe(run)
    assert (failed.state, "no rights" in failed.message, in_mlflow(home).info.status) == (
        "failed",
        True,
        "FAILED",
    )
    result = lmkiln.run(run.located_recipe(), home.root)
    assert (result["state"], result["model_version"], in_mlflow(home).info.status) == ("finished", 1, "FINISHED")


def test_a_users_description_stays_while_the_link_in_it_follows(home):
    run = home.run("tiny")
    Tracker(run, home, "http://127.0.0.1:4200/v2/runs/flow-run/one").try_to_send()
    first = in_mlflow(home)
    client = mlflow_store.connect(home)
    client.set_tag(first.info.run_id, "mlflow.note.content", "Mine. " + first.data.tags["mlflow.note.content"])
    Tracker(run, home).try_to_send()
    relink([run], home, "http://127.0.0.1:7")
    link = "http://127.0.0.1:7/v2/runs/flow-run/one"
    assert in_mlflow(home).data.tags["mlflow.note.content"] == f"Mine. [The flow run in Prefect]({link})"


def test_a_deleted_run_is_made_again_a_deleted_experiment_is_named_and_searches_are_paged(home, caplog):
    run = home.run("tiny")
    client = mlflow_store.connect(home)
    tracker = Tracker(run, home)
    tracker.try_to_send()
    first = in_mlflow(home).info
    for number in range(210):
        client.create_experiment(f"other {number}")
    assert mlflow_run.find(client, run.manifest.uid, None).run_id == first.run_id
    client.delete_run(first.run_id)
    run.metrics.append(21, 1, {"a": 1})
    assert [tracker.try_to_send(), tracker.try_to_send()] == [False, True]
    assert (in_mlflow(home).info.run_id != first.run_id, "train/loss" in in_mlflow(home).data.metrics) == (True, True)
    client.delete_experiment(first.experiment_id)
    assert not Tracker(run, home).try_to_send()
    assert "the experiment 'lmkiln' is deleted in MLflow" in caplog.text


def test_a_models_upload_gets_more_time_than_other_calls(home, monkeypatch):
    timeouts = {}

    def note_timeout(client, run_id, folder, name):
        timeouts[name] = MLFLOW_HTTP_REQUEST_TIMEOUT.get()

    monkeypatch.setattr(MlflowClient, "log_artifacts", note_timeout)
    monkeypatch.setattr(mlflow_store, "_SLOWEST_UPLOAD", 100)
    Tracker(home.run("tiny"), home).try_to_send()
    assert (timeouts["tokenizer"], timeouts["model"] > 1000) == (20, True)


@pytest.mark.parametrize(
    ("http_status", "error_code", "passes"),
    [
        (503, None, True),
        (429, None, True),
        (522, None, True),
        (500, "INTERNAL_ERROR", True),
        (403, "PERMISSION_DENIED", False),
        (405, None, False),
    ],
)
def test_a_servers_outage_is_told_from_its_refusal(tmp_path, monkeypatch, http_status, error_code, passes):
    class Failing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(http_status)
            self.end_headers()
            self.wfile.write(json.dumps({"error_code": error_code}).encode() if error_code else b"no")

    def error_of_a_call():
        with pytest.raises(MlflowException) as raised:
            mlflow_store.connect(Workspace(tmp_path)).get_experiment("1")
        return raised.value

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Failing)) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        assert is_outage(error_of_a_call()) == passes
    assert is_outage(error_of_a_call())  # the server is gone


def test_a_locked_database_is_an_outage(home):
    client = mlflow_store.connect(home)
    locked = sqlite3.OperationalError("database is locked")
    with mock.patch.object(DefaultDialect, "do_execute", side_effect=locked), pytest.raises(MlflowException) as raised:
        client.get_experiment("0")
    assert is_outage(raised.value)


@pytest.mark.parametrize("start", [0, 8192])
@pytest.mark.slow
def test_a_corrupt_store_is_named_and_repair_fills_a_new_one(home, start):
    database = home.dashboards.mlflow_database
    database.write_bytes(database.read_bytes()[:start] + b"\xa5" * (database.stat().st_size - start))
    warning = command(home.root.parent, "run", "tiny", status=1).stderr
    assert f"{database} is damaged" in warning
    report = command_json(home.root.parent, *shlex.split(re.search("lmkiln (repair .*)", warning)[1]))
    assert (len(report["set_aside"]), report["sent"]) == (1, ["tiny"])
    result = command_json(home.root.parent, "status", "tiny")
    assert (result["state"], result["model_version"]) == ("finished", 1)
