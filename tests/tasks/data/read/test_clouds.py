"""Sources at gs:// and az://, through the real clients, against a mock of each service."""

import json
import socket

import fsspec
import pytest

from lmkiln.errors import InputError
from support import Prepared, prose
from support.cloud_sources import Clouds
from support.web import serving


@pytest.fixture
def clouds(tmp_path, monkeypatch):
    """The mock. Google's credentials are federated ones, which are exchanged for a token there."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        assert host == "127.0.0.1"
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with serving(Clouds()) as server:
        (tmp_path / "identity").write_text("workload-identity")
        federated = {
            "type": "external_account",
            "audience": "tests",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{server.url}/token",
            "credential_source": {"file": str(tmp_path / "identity")},
        }
        (tmp_path / "google.json").write_text(json.dumps(federated))
        azure = f"AccountName=account;AccountKey=a2V5;BlobEndpoint={server.url}/account"
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"skip_instance_cache": True})
        monkeypatch.setitem(fsspec.config.conf, "az", {"skip_instance_cache": True})
        yield server


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def read(folder, pattern):
    return Prepared(folder, [{"name": "s", "files": pattern}], data={"validation": 0})


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_bucket_reads_as_a_folder_does_and_a_change_is_seen(tmp_path, clouds, scheme):
    clouds.files = {"web/a.jsonl": jsonl(prose(20)), "web/deep/b.jsonl": jsonl(prose(20, 1))}
    for pattern in ("texts/web", "texts/**/*.jsonl"):
        prepared = read(tmp_path, f"{scheme}://{pattern}")
        assert prepared.texts() == prose(20) + prose(20, 1)
        assert [file.name for file in prepared.source.files] == [f"{scheme}://texts/{name}" for name in clouds.files]
    assert prepared.work() == {}

    clouds.files["web/a.jsonl"] = jsonl(prose(20)[::-1])  # of the same size
    assert read(tmp_path, f"{scheme}://texts/web/a.jsonl").texts() == prose(20)[::-1]
    with pytest.raises(InputError, match=f"no file matches; {scheme}://texts holds web"):
        read(tmp_path, f"{scheme}://texts/wbe/")
    with pytest.raises(InputError, match="there is no bucket called 'txets'"):
        read(tmp_path, f"{scheme}://txets/web/")
