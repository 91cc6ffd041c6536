"""URLs and Hub datasets, against a server on loopback."""

import gzip
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln.errors import InputError, KilnError
from lmkiln.storage.timing import TIMING, VARIABLE
from lmkiln.tasks.data.read import retries
from support import Prepared, command, command_json, finish, new_run, pairs, prose, start, write_jsonl, write_recipe
from support.web import commit_id


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), sink, row_group_size=10)
    return sink.getvalue()


@pytest.fixture
def quick_retries(monkeypatch):
    """Here, and in the commands that a test starts."""
    monkeypatch.setattr(TIMING, "remote_file_retry", 0.01)
    monkeypatch.setenv(VARIABLE, json.dumps(asdict(TIMING)))


def shards(folder):
    return {path.parent.name + path.name: path.read_bytes() for path in folder.glob("workspace/cache/pack/*/*.arrow")}


@pytest.mark.slow
def test_faults_and_a_kill_leave_the_same_shards_and_refetch_nothing_finished(tmp_path, site, prefect, quick_retries):
    site.files = {f"{number}.jsonl": jsonl(prose(30, number)) for number in range(10)}
    sources = [{"name": "web", "files": [f"{site.url}/{name}" for name in site.files]}]
    Prepared(tmp_path / "clean", sources)
    order = sorted(site.files, key=lambda name: -len(site.files[name]))  # the largest job starts first
    site.faults = {order[1]: [502, 502], order[3]: ["cut"], order[6]: [lambda: os.kill(process.pid, signal.SIGKILL)]}
    write_recipe(tmp_path, sources)
    process = start(tmp_path, "prepare")
    finish(process, -signal.SIGKILL)
    site.requests.clear()
    command(tmp_path, "prepare")
    assert sorted(site.fetched()) == sorted(order[6:])
    assert shards(tmp_path) == shards(tmp_path / "clean") != {}


def test_a_changed_remote_file_is_fetched_again_and_a_missing_one_named(tmp_path, site, monkeypatch, quick_retries):
    sources = [{"name": "web", "files": f"{site.url}/a.parquet"}]
    for seed in (0, 1):
        site.files["a.parquet"] = parquet(prose(30, seed))
        assert Prepared(tmp_path, sources, data={"validation": 0}).texts() == prose(30, seed)
    with pytest.raises(InputError, match=r"b\.jsonl cannot be read: HTTP 404"):
        Prepared(tmp_path, [{"name": "web", "files": f"{site.url}/b.jsonl"}])
    monkeypatch.setattr(retries, "TRIES", 2)
    site.files["c.jsonl"], site.faults["c.jsonl"] = jsonl(["x"]), [503] * 9
    with pytest.raises(KilnError, match=r"c\.jsonl: fetching failed 2 times .HTTP 503"):
        Prepared(tmp_path, [{"name": "web", "files": f"{site.url}/c.jsonl"}])


@pytest.fixture
def hub(site, tmp_path, monkeypatch, prefect, quick_retries):
    monkeypatch.setenv("HF_ENDPOINT", site.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    card = "---\nconfigs:\n- config_name: en\n  data_files: en/*\n- config_name: fr\n  data_files: fr/*\n---\n"
    files = {f"en/{number}.parquet": parquet(prose(30, number)) for number in range(5)}
    site.repos["us/web"] = [{"README.md": card.encode(), "fr/0.json.gz": gzip.compress(jsonl(prose(30, 9))), **files}]
    return site


def cached_clean_jobs(folder):
    """Prepare without Prefect. It takes a process of its own, since the Hub's client reads HF_ENDPOINT at import."""
    code = """
from lmkiln import Recipe
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
jobs = prepare(Recipe.load("recipe.yaml"), Workspace("workspace")).stages
print([int(job.cached) for job in jobs if job.stage == "clean"])
"""
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=folder))


@pytest.mark.slow
def test_a_hub_dataset_is_pinned_streamed_and_left_early(tmp_path, hub):
    english = {"name": "en", "hub": {"path": "us/web", "config": "en"}, "max_documents": 50}
    write_recipe(tmp_path, [english], compute={"workers": 2})
    hub.faults["en/1.parquet"] = [502]
    code = "import sys, json, lmkiln; print(json.dumps([lmkiln.prepare('recipe.yaml'), 'torch' in sys.modules]))"

    result, imported_torch = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    source = result["sources"]["en"]
    assert not imported_torch
    assert source["commit"] == commit_id(hub.repos["us/web"][0])
    assert source["train"]["documents"] + source["validation"]["documents"] == 50
    assert {name for _, name in hub.requests} == {"README.md", "en/0.parquet", "en/1.parquet"}

    hub.repos["us/web"].append(hub.repos["us/web"][0] | {"en/1.parquet": parquet(prose(30, 77))})
    assert cached_clean_jobs(tmp_path) == [True, False]


@pytest.mark.parametrize(
    ("dataset", "said"),
    [
        ({"path": "us/closed"}, "is gated: accept its terms"),
        ({"path": "us/absent"}, "check the name"),
        ({"path": "us/web", "revision": "next"}, "has no such revision"),
        ({"path": "us/web", "config": "de"}, "['en', 'fr']"),
        ({"path": "us/web", "config": "en", "split": "dev"}, "no split 'dev'; it has train"),
    ],
)
def test_a_dataset_that_cannot_be_had_says_what_to_do(tmp_path, hub, dataset, said):
    hub.repos["us/closed"], hub.gated = hub.repos["us/web"], {"us/closed"}
    write_recipe(tmp_path, [{"name": "s", "hub": dataset}])
    message = command(tmp_path, "prepare", status=2).stderr
    assert said in message
    assert "Traceback" not in message


@pytest.mark.slow
def test_the_hubs_api_is_called_as_often_for_many_files_as_for_few_and_its_limit_is_waited_for(tmp_path, hub):
    for name, count, workers in (("few", 2, 1), ("many", 20, 2)):
        hub.repos[f"us/{name}"] = [{f"data/{n} #.jsonl": jsonl(prose(5, n)) for n in range(count)}]
        write_recipe(tmp_path / name, [{"name": "s", "hub": f"us/{name}"}], compute={"workers": workers})
    command(tmp_path / "few", "prepare")
    calls_for_few, hub.api_calls = hub.api_calls, 0
    assert command_json(tmp_path / "many", "prepare")["sources"]["s"]["read"] == 100
    assert hub.api_calls == calls_for_few > 0

    hub.api_calls, hub.api_pause = 0, 1
    command(tmp_path / "many", "prepare")
    assert (hub.api_calls <= 2, hub.refused) == (True, 1)


@pytest.mark.parametrize("headers", [{"Retry-After": "77"}, {"RateLimit": '"resolvers";r=0;t=76'}])
def test_a_server_is_left_alone_for_as_long_as_it_asks(tmp_path, site, monkeypatch, headers):
    waits = []
    monkeypatch.setattr(TIMING, "remote_file_retry", 0.5)
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=waits.append))
    site.files["a.jsonl"] = jsonl(prose(30))
    site.faults["a.jsonl"] = [headers, 503]
    assert Prepared(tmp_path, [{"name": "web", "files": f"{site.url}/a.jsonl"}]).source.read == 30
    assert waits == [77, 1]


@pytest.mark.slow
def test_files_folders_and_splits_can_be_chosen_columns_are_checked_and_cached_data_needs_no_hub(tmp_path, hub):
    sizes = {"one/train.jsonl": 50, "one/validation.jsonl": 7, "two/train.jsonl": 30}
    rows = {name: "".join(json.dumps(pair) + "\n" for pair in pairs(size, name)) for name, size in sizes.items()}
    hub.repos["us/pairs"] = [{name: text.encode() for name, text in rows.items()}]
    columns = {"source": "from", "target": "to"}
    sources = [
        {"name": "a", "hub": {"path": "us/pairs", "data_files": "two/*"}, **columns},
        {"name": "b", "hub": {"path": "us/pairs", "data_dir": "one"}, "split": "validation", **columns},
    ]
    write_recipe(tmp_path, sources, task="translation")
    assert "no `de` among" in command(tmp_path, "plan", "--set", "data.sources.a.source=de", status=2).stderr
    online = command_json(tmp_path, "prepare")["sources"]
    assert (online["a"]["read"], online["b"]["validation"]["documents"]) == (30, 7)
    hub.shutdown()
    hub.server_close()
    offline = command(tmp_path, "prepare", "--json")
    assert (json.loads(offline.stdout)["sources"], "cannot be reached" in offline.stderr) == (online, True)


@pytest.mark.slow
def test_a_dataset_with_more_files_than_the_hub_lists_at_once_is_read_whole(tmp_path, hub):
    hub.page = 3
    hub.repos["us/many"] = [{f"data/{n % 2}/{n}.jsonl": jsonl(prose(5, n)) for n in range(8)}]
    hub.faults["data/0/0.jsonl"] = ["cut"] * 9
    write_recipe(tmp_path, [{"name": "s", "hub": "us/many"}])
    assert command_json(tmp_path, "prepare")["sources"]["s"]["read"] == 40


@pytest.mark.slow
def test_offline_nothing_is_asked_or_tried_again_and_prepared_data_stands(tmp_path, hub):
    write_recipe(tmp_path, [{"name": "s", "hub": {"path": "us/web", "config": "fr"}}])
    online = command_json(tmp_path, "prepare")["sources"]
    hub.queries.clear()
    offline = {"HF_HUB_OFFLINE": "1"}
    assert command_json(tmp_path, "prepare", env=offline)["sources"] == online
    for setting in (
        "data.sources.s.hub.config=en",
        "data.sources.s.nfkc=true",
        "tokenizer={kind: pretrained, path: a/b}",
    ):
        said = command(tmp_path, "prepare", "--set", setting, env=offline, status=2).stderr
        assert "HF_HUB_OFFLINE forbids" in said
        assert "trying again" not in said
    assert hub.queries == []


def test_rows_that_are_lines_of_running_text_are_warned_of(tmp_path, caplog):
    write_jsonl(tmp_path / "wiki.jsonl", [row for text in prose(60) for row in (f" {text} \n", "")])
    new_run(tmp_path, [{"name": "wiki", "files": "wiki.jsonl"}])
    assert "50% of its rows are blank, so they may be lines" in caplog.text
