"""Uploading an export to the Hugging Face Hub."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from ...errors import InputError, KilnError
from ...modeling.hf.base_model import ADAPTER_CONFIG
from ...storage import files
from ...storage.formats import manifest
from ...storage.formats.export import ExportManifest
from ..data.read.retries import http_status

_LOG_IN = "set HF_TOKEN to a token that may write, or run `hf auth login`"
# The files of an earlier upload that transformers might load in place of the new weights.
_WEIGHTS = re.compile(r"(base/)?((adapter_)?model[\w-]*|training)\.safetensors(\.index\.json)?|adapter_config\.json")


def without_local_paths(paths: dict[str, Path], scratch: Path) -> dict[str, Path]:
    """Return an export's files, with copies in `scratch` of the two that may name a folder of this machine."""
    metadata = manifest.require(paths[manifest.NAME].parent, ExportManifest)
    base = metadata.base
    if "path" in metadata.model:
        metadata.model["path"] = base.public_name if base else metadata.run.name
    if base and not base.commit:
        base.name = f"path/to/{base.public_name}"  # which the Hub cannot take for another model's name
        if ADAPTER_CONFIG in paths:
            config = files.read_json(paths[ADAPTER_CONFIG]) | {"base_model_name_or_path": base.name}
            files.write_json(scratch / ADAPTER_CONFIG, config)
            metadata.files[ADAPTER_CONFIG] = manifest.file_entry(scratch / ADAPTER_CONFIG)
    manifest.write(scratch, metadata)
    return paths | {path.name: path for path in scratch.iterdir()}


class Repo:
    """A model's repository. Making the object checks the token and the name, and changes nothing."""

    def __init__(self, name: str, *, public: bool) -> None:
        if not get_token():
            raise InputError(f"--push: {_LOG_IN}")
        self._api = HfApi()
        self._public = public
        self._name = name
        with self._explaining():
            user = self._api.whoami()["name"]
            self._name = name if "/" in name else f"{user}/{name}"
            exists = self._api.repo_exists(self._name)
            is_public = not self._api.model_info(self._name).private if exists else public
        if is_public and not public:
            raise InputError(f"--push: everyone can see {self._name}. Give --public to upload there all the same")
        if public and not is_public:
            raise InputError(f"--public: {self._name} is private, and may hold more; make it public on the Hub")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turn the Hub client's errors into messages."""
        try:
            yield
        except Exception as error:
            if http_status(error) in (401, 403):
                raise InputError(f"--push: the Hub refuses this token for {self._name}; {_LOG_IN}") from None
            if isinstance(error, ValueError):
                raise InputError(f"--push: {error}") from None
            raise KilnError(f"--push {self._name}: {str(error).strip()}. The same command tries again") from None

    def upload(self, paths: dict[str, Path], message: str) -> str:
        """Add the files under these names, in one commit, so that a cut upload changes nothing. Return the URL."""
        names = set(paths)
        with self._explaining(), tempfile.TemporaryDirectory() as scratch:
            if manifest.NAME in paths:
                paths = without_local_paths(paths, Path(scratch))
            url = self._api.create_repo(self._name, private=not self._public, exist_ok=True)
            has_weights = any(name.endswith(".safetensors") for name in names)
            others = set(self._api.list_repo_files(self._name)) - names if has_weights else set()
            deletions = [CommitOperationDelete(name) for name in others if _WEIGHTS.fullmatch(name)]
            additions = [CommitOperationAdd(name, path) for name, path in paths.items()]
            self._api.create_commit(self._name, [*deletions, *additions], commit_message=message)
        return str(url)
