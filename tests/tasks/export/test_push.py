"""`export --push`, against a fake Hub."""

from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

import lmkiln
from lmkiln.errors import InputError, KilnError
from lmkiln.tasks.export.huggingface import export, files_in
from lmkiln.tasks.export.push import Repo
from support import command_json, new_run
from support.bases import write_family
from support.families import PRETRAINED
from support.hub import TOKEN, Hub
from support.training import train
from support.ways_out import finish
from support.web import serving


@pytest.fixture
def hub(monkeypatch):
    with serving(Hub()) as server:
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None}))
        yield server


def written(folder, **contents):
    paths = [folder / name.replace("__", ".") for name in contents]
    for path, content in zip(paths, contents.values(), strict=True):
        path.write_bytes(content)
    return {path.name: path for path in paths}


@pytest.mark.slow
def test_the_command_uploads_the_export_with_its_card_privately(hub, tmp_path):
    train(new_run(tmp_path, train={"steps": 2}))
    result = command_json(tmp_path, "export", "tiny", "out", "--format", "gguf", "--dtype", "q8_0", "--push", "tiny")
    assert result["url"] == f"{hub.url}/me/tiny"
    files = {name: (tmp_path / "out" / name).read_bytes() for name in ("tiny.Q8_0.gguf", "README.md")}
    assert hub.repos == {"me/tiny": {"private": True, "files": files}}


def test_a_wrong_token_is_refused_before_anything_is_made_and_is_not_shown(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_thewrongtoken")
    with pytest.raises(InputError, match="refuses this token") as error:
        Repo("me/model", public=False)
    assert "thewrongtoken" not in str(error.value)
    assert not hub.repos


def test_a_cut_upload_changes_nothing_and_the_next_one_replaces_the_weights(hub, tmp_path):
    before = {"adapter_model.safetensors": b"old", "adapter_config.json": b"{}", "notes.txt": b"mine"}
    hub.repos["me/model"] = {"private": True, "files": dict(before)}
    paths = written(tmp_path, model__safetensors=b"w" * 10**5, config__json=b"{}")
    hub.cuts = 1000
    with pytest.raises(KilnError, match="The same command tries again"):
        Repo("me/model", public=False).upload(paths, "step 1")
    assert hub.repos["me/model"]["files"] == before
    hub.cuts = 1
    Repo("me/model", public=False).upload(paths, "step 1")
    assert hub.repos["me/model"]["files"] == {"notes.txt": b"mine"} | {
        name: own.read_bytes() for name, own in paths.items()
    }


def test_nothing_becomes_public_unless_that_is_asked_for(hub, tmp_path):
    Repo("open", public=True).upload(written(tmp_path, a__gguf=b"w"), "step 1")
    assert not hub.repos["me/open"]["private"]
    with pytest.raises(InputError, match="everyone can see me/open"):
        Repo("open", public=False)
    with pytest.raises(InputError, match="--push: Repo id"):
        Repo("me/a b", public=False)


def test_no_uploaded_file_names_a_local_path_and_the_local_export_still_loads(hub, tmp_path):
    export(lmkiln.load(write_family(tmp_path / "original", "Qwen 3")), tmp_path / "converted")
    for name, base in (("bundled", "converted"), ("alone", "original")):
        model = PRETRAINED | {"path": str(tmp_path / base), "lora": {}}
        run = finish(new_run(tmp_path, name=name, model=model, train={"steps": 1}))
        export(lmkiln.load(run.export_path), tmp_path / name)
    for name in ("converted", "bundled", "alone"):
        Repo(name, public=False).upload(files_in(tmp_path / name), "step 1")
        for own, content in hub.repos[f"me/{name}"]["files"].items():
            assert str(tmp_path).encode() not in content, own
            (tmp_path / "downloads" / name / own).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "downloads" / name / own).write_bytes(content)
        base = tmp_path / "original" if name == "alone" else None
        downloaded = lmkiln.load(tmp_path / "downloads" / name, base=base)
        assert downloaded.logits([5, 6]).equal(lmkiln.load(tmp_path / name).logits([5, 6]))
    with pytest.raises(InputError, match="not at path/to/original"):
        lmkiln.load(tmp_path / "downloads/alone")
