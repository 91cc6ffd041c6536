"""Sources in a bucket, on moto's S3 server."""

import json
import threading

import boto3
import pytest
import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.storage.timing import TIMING
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.read import remote
from lmkiln.tasks.data.read.streams import open_url
from lmkiln.tasks.runs import check
from lmkiln.tasks.runs.spec import resolve_new
from support import Prepared, prose, write_recipe


@pytest.fixture
def bucket(monkeypatch):
    """A function that puts documents under a key of `s3://texts`. Its `faults` are what the next requests meet."""
    moto = DomainDispatcherApplication(create_backend_app)

    def app(environ, start_response):
        if put.faults and environ["REQUEST_METHOD"] == "GET" and environ["PATH_INFO"].endswith(".jsonl"):
            start_response(f"{put.faults.pop()} Fault", [("Content-Length", "0")])
            return []
        return moto(environ, start_response)

    def put(key, texts):
        client.put_object(Bucket="texts", Key=key, Body="".join(json.dumps({"text": text}) + "\n" for text in texts))

    put.faults = []
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{server.port}", "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}
    for name, value in (settings | {"DEFAULT_REGION": "us-east-1", "MAX_ATTEMPTS": "1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)  # so that the retries are lmkiln's
    monkeypatch.setattr(TIMING, "remote_file_retry", 0.01)
    s3fs.S3FileSystem.clear_instance_cache()
    client = boto3.Session().client("s3")
    client.create_bucket(Bucket="texts")
    yield put
    for entry in client.list_objects_v2(Bucket="texts").get("Contents", []):
        client.delete_object(Bucket="texts", Key=entry["Key"])
    server.shutdown()


def read(folder, pattern):
    return Prepared(folder, [{"name": "s", "files": pattern}], data={"validation": 0})


@pytest.mark.parametrize("pattern", ["s3://texts/web", "s3://texts/web/", "s3://texts/web/**", "s3://texts/**/?.jsonl"])
def test_a_bucket_reads_as_a_folder_does(tmp_path, bucket, pattern):
    for key in ("web/", "web/._a.jsonl", "web/.cache/c.jsonl"):
        bucket(key, [] if key.endswith("/") else ["hidden"])
    bucket("web/a.jsonl", prose(20))
    assert read(tmp_path, pattern).texts() == prose(20)

    bucket("web/a.jsonl", prose(20, 1))
    bucket("web/deep/b.jsonl", prose(20, 2))
    bucket.faults += [500, 503]
    assert (read(tmp_path, pattern).texts(), bucket.faults) == (prose(20, 1) + prose(20, 2), [])
    assert read(tmp_path, pattern).work() == {}


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        ("s3://txets/web/a.jsonl", "there is no bucket called 'txets'"),
        ("s3://txets/web/*.jsonl", "there is no bucket called 'txets'"),
        ("s3://texts/web/*.json", "no file matches; s3://texts/web holds a.jsonl"),
        ("s3://texts/wbe/", "no file matches; s3://texts holds web"),
    ],
)
def test_a_mistyped_name_says_what_is_there(tmp_path, bucket, pattern, said):
    bucket("web/a.jsonl", prose(20))
    with pytest.raises(InputError, match=said):
        read(tmp_path, pattern)


def test_a_block_that_fails_is_fetched_again_and_the_file_goes_on(bucket, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "default_block_size", 2**16)
    bucket("a.jsonl", prose(3000))
    with open_url("s3://texts/a.jsonl") as file:
        first = file.read(1000)
        bucket.faults += [500, 503]
        rows = (first + file.read()).splitlines()
    assert ([json.loads(row)["text"] for row in rows], bucket.faults) == (prose(3000), [])


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_aligned_files_need_the_extra_too(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(remote, "find_spec", lambda _: None)
    source = {"name": "s", "source": f"{scheme}://texts/a.de", "target": f"{scheme}://texts/a.en"}
    with pytest.raises(InputError, match=f"needs the extra `{scheme}`"):
        recipe = Recipe.load(write_recipe(tmp_path, [source], task="translation"))
        check.check(resolve_new(recipe, Workspace(tmp_path)), check.Part.DATA_PACKAGES)
