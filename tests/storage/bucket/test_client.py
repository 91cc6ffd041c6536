"""Requests, and what is said of a bucket that cannot be used."""

import os
import random
from pathlib import Path
from unittest import mock

import pytest

from lmkiln.errors import InputError
from lmkiln.storage.bucket import connection
from lmkiln.storage.bucket.client import Bucket, Conflict, keep_trying
from lmkiln.storage.bucket.lease import FencedBucket, Tenure
from lmkiln.storage.store import Unreachable
from lmkiln.storage.timing import TIMING
from lmkiln.storage.workspace import Workspace
from support import command, s3, write_recipe


@pytest.mark.parametrize(
    ("location", "said"),
    [
        ("ftp://host/ws", "not with ftp://"),
        ("https://kiln.example/ws", "starts with s3://, gs:// or az://"),
        ("s3://", "as s3://BUCKET/PATH"),
        ("s3://kiln/a/../b", "as s3://BUCKET/PATH"),
        ("s3://key:hush@kiln/ws", "only a bucket and a path. Set AWS_ACCESS_KEY_ID"),
        ("az://kiln/ws?sig=hush", "only a bucket and a path. Set AZURE_"),
    ],
)
def test_a_wrong_url_is_one_message_and_makes_no_folder(tmp_path, monkeypatch, location, said):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=said) as raised:
        Workspace(location)
    assert "hush" not in str(raised.value)
    assert not list(tmp_path.iterdir())


def test_each_spelling_of_a_url_is_one_workspace(cloud):
    spellings = [
        cloud.url,
        f"{cloud.url}/",
        Path(cloud.url),
        cloud.url.replace("s3", "S3", 1),
        Workspace(cloud.url).root,
    ]
    assert {Workspace(spelling).location for spelling in spellings} == {cloud.url}


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_missing_extra_is_named(monkeypatch, scheme):
    monkeypatch.setattr(connection, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=f"needs the extra `{scheme}`"):
        Workspace(f"{scheme}://kiln/ws")


@pytest.mark.parametrize("arguments", [["export", "tiny", "s3://kiln/out"], ["generate", "s3://kiln/export", "A"]])
def test_a_url_where_a_folder_belongs_is_refused(tmp_path, arguments):
    assert "URL" in command(tmp_path, *arguments, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_scratch_that_is_no_folder_is_named(monkeypatch):
    monkeypatch.setenv("LMKILN_SCRATCH", __file__)
    with pytest.raises(InputError, match="set LMKILN_SCRATCH"):
        Workspace("s3://kiln/ws")


def test_a_missing_bucket_is_named_whatever_is_asked_first(cloud):
    for ask in (Workspace.runs, lambda home: home.run("a").exists(), lambda home: home.store.check_writable()):
        with pytest.raises(InputError, match="there is no bucket called 'klin'"):
            ask(Workspace("s3://klin/ws"))


def test_credentials_come_from_a_profile_too(cloud, tmp_path, monkeypatch):
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    with pytest.raises(InputError, match="no credentials for S3: set AWS_ACCESS_KEY_ID"):
        cloud.machine().runs()
    keys = f"aws_access_key_id = {s3.KEY_ID}\naws_secret_access_key = {s3.SECRET}\n"
    (tmp_path / "config").write_text(f"[default]\nendpoint_url = {cloud.proxy.url}\n{keys}")
    assert (cloud.machine().runs(), len(cloud.proxy.log)) == ([], 1)


def test_a_server_that_is_not_there_is_given_up_soon(cloud, monkeypatch):
    monkeypatch.setattr(TIMING, "bucket_first_contact", 0)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3.free_ports(1)[0]}")
    with pytest.raises(Unreachable, match=r"does not answer \(connection refused\)"):
        cloud.machine().runs()


def test_a_store_that_ignores_conditions_is_refused_before_any_work(cloud):
    cloud.proxy.ignores_conditions = True
    write_recipe(cloud.folder)
    assert "ignores conditional writes" in command(cloud.folder, "prepare", env=cloud.env(), status=2).stderr
    assert list(cloud.objects()) == [".conditional-writes"]


def test_through_faults_each_request_has_its_effect_once(cloud, tmp_path):
    bucket = Bucket(cloud.url, patience=60)
    data = random.Random(0).randbytes(9 * 2**20)  # in two parts
    (tmp_path / "up").write_bytes(data)
    cloud.proxy.break_some(0.3, 0, [kind for kind in s3.FAULTS if kind != "stall"])
    version = None
    for number in range(20):
        earlier, version = version, bucket.put_if("counter", b"%d" % number, version)
    with pytest.raises(Conflict):
        bucket.put_if("counter", b"late", earlier)
    with (tmp_path / "up").open("rb") as file:
        fenced = FencedBucket(cloud.url, mock.Mock(Tenure))  # which leaves the retries to its caller
        keep_trying(lambda: fenced.upload_new("large", file, "abc"), Unreachable, 60)
    bucket.download("large", tmp_path / "down")
    assert (bucket.get("counter")[:2], bucket.uploaded_hash("large")) == ((b"19", version), "abc")
    assert (tmp_path / "down").read_bytes() == data
    assert len(cloud.proxy.faults) == 5


@pytest.mark.slow
@pytest.mark.parametrize("wrong", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_are_one_message_that_does_not_show_them(cloud, wrong):
    write_recipe(cloud.folder)
    for name in ("status", "run"):
        said = command(cloud.folder, name, env=cloud.env() | {wrong: "mistyped"}, status=2).stderr
        assert "are missing or refused" in said.splitlines()[-1]
        assert not any(secret in said for secret in ("mistyped", s3.KEY_ID, os.environ["AWS_SECRET_ACCESS_KEY"]))
