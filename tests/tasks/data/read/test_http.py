"""Files on a web server that is slow, hangs up or falls silent, and URLs with secrets in their queries."""

import gzip
import io
import json
import logging
import os
import shutil
import zipfile
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln.errors import FileChanged, InputError, KilnError
from lmkiln.recipes.urls import has_query_values
from lmkiln.storage.timing import TIMING
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.read import http_file
from lmkiln.tasks.data.read.streams import open_url
from lmkiln.tasks.runs.restore import restore_shards
from lmkiln.tasks.runs.resume import changed_inputs
from lmkiln.tasks.runs.spec import load_recipe
from support import Prepared, command, new_run, prose, write_recipe

TEXTS = prose(400)
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
SECRET = "hunter2"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(TIMING, "remote_file_retry", 0.001)


def read(folder, url):
    return Prepared(folder, [{"name": "s", "files": url}], data={"validation": 0})


def parquet():
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": TEXTS}), sink, row_group_size=50, compression="none")
    return sink.getvalue()


def zipped():
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("a.jsonl", JSONL)
    return sink.getvalue()


def test_a_file_streams_for_longer_than_any_timeout_is_cut_three_times_and_is_read_once(tmp_path, site, monkeypatch):
    monkeypatch.setattr(TIMING, "remote_file_silence", 1)
    body = site.files["a.jsonl.gz"] = gzip.compress(JSONL)
    site.pause = 2.5 / (len(body) / 1000)  # the first answer alone takes longer than the timeout
    site.faults["a.jsonl.gz"] = ["cut", "silent", 503, "cut"]
    assert read(tmp_path, f"{site.url}/a.jsonl.gz").texts() == TEXTS
    assert (site.sent, site.faults["a.jsonl.gz"]) == (len(body), [])


def test_any_number_of_cuts_is_borne_while_the_file_comes_on_and_six_without_progress_are_not(site):
    site.files["a"], site.faults["a"] = JSONL, ["cut"] * 12
    with open_url(f"{site.url}/a") as file:
        assert file.read() == JSONL
    site.faults["a"], site.sends_ranges = ["cut"] * 12, False
    with open_url(f"{site.url}/a") as file, pytest.raises(KilnError, match="fetching failed 6 times"):
        file.read()


@pytest.mark.parametrize("server", ["no ranges", "only a date", "no version", "encoded"])
def test_a_cut_file_is_whole_on_a_server_that_offers_less(tmp_path, site, server):
    site.files["a.jsonl"] = gzip.compress(JSONL) if server == "encoded" else JSONL
    site.sends_ranges = server != "no ranges"
    site.headers = {
        "only a date": {"ETag": None, "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"},
        "no version": {"ETag": None},
        "encoded": {"Content-Encoding": "gzip"},
    }.get(server, {})
    site.faults["a.jsonl"] = ["cut"]
    assert read(tmp_path, f"{site.url}/a.jsonl").texts() == TEXTS
    assert (site.sent == len(site.files["a.jsonl"])) == (server == "only a date")


@pytest.mark.parametrize("has_version", [True, False])
def test_a_cut_in_an_answer_without_a_length_shows_by_the_listed_size(tmp_path, site, has_version):
    site.files["a.jsonl"], site.faults["a.jsonl"] = JSONL, ["cut"]
    site.headers = {"Content-Length": None} | ({} if has_version else {"ETag": None})
    outcome = nullcontext() if has_version else pytest.raises(ConnectionError)  # the caller then starts again
    with outcome, open_url(f"{site.url}/a.jsonl", listed_size=len(JSONL)) as file:
        assert file.read() == JSONL
    assert read(tmp_path, f"{site.url}/a.jsonl").texts() == TEXTS  # with no length anywhere, and no cut


def test_two_versions_of_a_file_are_never_joined(site):
    site.files["a"], site.faults["a"] = JSONL, ["cut"]
    with open_url(f"{site.url}/a") as file:
        file.read(10)
        site.files["a"] = JSONL.upper()
        with pytest.raises(FileChanged, match="a changed while it was being read"):
            file.read()


@pytest.mark.parametrize(("name", "make"), [("a.parquet", parquet), ("a.zip", zipped)])
def test_a_file_that_is_read_out_of_order_goes_on_after_cuts(tmp_path, site, monkeypatch, name, make):
    monkeypatch.setattr(http_file, "RANGE_BYTES", 2000)
    site.files[name], site.faults[name] = make(), ["cut", None] * 8
    assert read(tmp_path, f"{site.url}/{name}").texts() == TEXTS
    site.sends_ranges = False
    with pytest.raises(InputError, match="its server sends no ranges; download it first"):
        read(tmp_path / "other", f"{site.url}/{name}")


@pytest.mark.parametrize("pattern", ["texts/", "texts/**"])
def test_a_folder_whose_listing_is_cut_or_silent_is_listed_again(tmp_path, site, monkeypatch, pattern):
    monkeypatch.setattr(TIMING, "remote_file_silence", 1)
    site.files = {"texts/a.jsonl": b'"first"', "texts/deep/b.jsonl": JSONL}
    for end in ("", "/"):
        site.files |= {f"texts{end}": b'<a href="a.jsonl"><a href="deep/">', f"texts/deep{end}": b'<a href="b.jsonl">'}
    site.faults["texts/deep/"] = site.faults["texts/deep"] = ["silent", "cut"]
    assert read(tmp_path, f"{site.url}/{pattern}").texts() == ["first", *TEXTS]


@pytest.mark.parametrize(
    ("url", "has_values"),
    [
        *((f"https://h/a?{query}", True) for query in ("password=a", "x=1&pw=a", "abc", "pw=a${B}", "p=${A}?q=b")),
        *((url, True) for url in ("HTTP://h/a?p=a", "az://c/a?sv=a", "zip://a::https://h/a.zip?p=a")),
        *((f"https://h/a?{query}", False) for query in ("download=true", "dl=1&p=${A}", "${ALL}", "raw", "")),
        *((url, False) for url in ("s3://b/day=0?/x=a/*", "folder/a?b=c")),
    ],
)
def test_which_queries_may_be_stored(url, has_values):
    assert has_query_values(url) == has_values


def places_with_the_secret(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "arguments",
    [
        "run --set data.sources.s.files=URL",
        "prepare --set data.decontaminate=URL",
        "refresh --set data.sources.s.classifier.like=URL",
        "deploy --pool p --set data.sources.s.files=URL",
        "sweep --over data.sources.s.files=a.jsonl,'URL'",
        "init URL --output new.yaml",
    ],
)
def test_a_value_in_a_query_is_refused_before_anything_is_stored_or_sent(tmp_path, site, arguments):
    (tmp_path / "a.jsonl").write_bytes(JSONL)
    write_recipe(tmp_path, [{"name": "s", "files": "a.jsonl"}])
    url = f"{site.url}/a.jsonl?password={SECRET}"
    said = command(tmp_path, *arguments.replace("URL", url).split(), status=2).stderr
    assert "as in ?key=${KEY}" in said
    assert (SECRET in said, places_with_the_secret(tmp_path), site.queries) == (False, [], [])


@pytest.mark.parametrize("query", ["token=${PASSWORD}&download=true", "${QUERY}"])
def test_a_value_from_the_environment_reaches_only_the_server(tmp_path, site, monkeypatch, caplog, query):
    caplog.set_level(logging.INFO)
    url = f"{site.url}/a.jsonl?{query}"
    site.files["a.jsonl"], site.faults["a.jsonl"] = JSONL, [503, "cut"]
    with pytest.raises(InputError, match="needs the environment variable"):
        read(tmp_path, url)
    monkeypatch.setattr(os, "environ", os.environ | {"PASSWORD": f"{SECRET}&[+", "QUERY": f"?token={SECRET}%26[%2B"})
    assert read(tmp_path, url).texts() == TEXTS
    assert {asked["token"][0] for asked in site.queries} == {f"{SECRET}&[+"}
    for faults in ([403], [503] * 6):
        site.faults["a.jsonl"] = faults
        with pytest.raises(KilnError, match=r"HTTP [45]03") as raised:
            read(tmp_path / "other", url)
        assert SECRET not in str(raised.value)
    assert (SECRET in caplog.text, places_with_the_secret(tmp_path)) == (False, [])

    os.environ |= {"PASSWORD": "new", "QUERY": "token=new"}
    assert read(tmp_path, url).work() == {}


def test_the_query_of_a_link_in_a_listing_is_not_stored(tmp_path, site):
    site.files = {"texts/": f'<a href="a.jsonl?token={SECRET}">'.encode(), "texts/a.jsonl": JSONL}
    sources = [{"name": "s", "files": f"{site.url}/texts/", "format": "jsonl"}]
    prepared = Prepared(tmp_path, sources, data={"validation": 0})
    assert prepared.texts() == TEXTS
    assert (SECRET in repr(prepared.source), places_with_the_secret(tmp_path)) == (False, [])


def test_a_stored_run_with_a_value_in_a_query_goes_on_and_gets_its_shards_back(tmp_path, site):
    site.files["a.jsonl"] = JSONL
    url = f"{site.url}/a.jsonl?version=2"
    run = new_run(tmp_path, [{"name": "s", "files": url}])  # which takes any URL, as format 1 did
    workspace = Workspace(run.store)
    for given in (run.name, tmp_path / "recipe.yaml"):
        recipe = load_recipe(given, ["compute.workers=1"], workspace)
        assert (recipe.data.sources[0].files, changed_inputs(run, recipe)) == ([url], [])
    with pytest.raises(InputError, match="may hold a secret"):
        load_recipe(tmp_path / "recipe.yaml", ["name=new"], workspace)

    shutil.rmtree(workspace.root / "cache")
    restore_shards(run, workspace)
    assert workspace.are_intact(run.dataset().shard_folders())
