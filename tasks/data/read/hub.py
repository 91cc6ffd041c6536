"""The Hugging Face Hub: listing a dataset's files, and downloading a model's or a tokenizer's.

`datasets` only finds a dataset's files, and lmkiln's own readers stream them. Its readers would turn "7" into 7 and
"NA" into null, and give up on a whole file at one bad line. Both libraries are slow to import, so they load when used.
"""

import logging
import posixpath
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from ....errors import InputError
from ....recipes.source import HubConfig
from ....storage import files
from ....storage.stat_cache import StatCache
from ....storage.timing import TIMING
from .retries import http_status, is_offline, is_transient, with_causes, with_retries

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubFiles:
    """The files of one split of a dataset, at one commit."""

    commit: str
    files: dict[str, tuple[str, int]]
    """The git hash and the size of each file, by its `hf://` URL."""
    source_defaults: dict[str, str]
    """SourceConfig settings that the dataset's own configuration implies."""


def _explain(kind: str, name: str, error: Exception) -> str:
    """Turn the Hub's refusal of a repository into advice. `kind` is `dataset`, `model` or `tokenizer`."""
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    log_in = "set HF_TOKEN or run `hf auth login`"
    if any(isinstance(cause, GatedRepoError) for cause in with_causes(error)):
        return f"the {kind} {name} is gated: accept its terms on its Hub page, then {log_in}"
    if is_offline(error):
        return f"the {kind} {name} has not been fetched yet, and HF_HUB_OFFLINE forbids that"
    if isinstance(error, RevisionNotFoundError):
        return f"the {kind} {name} has no such revision"
    if http_status(error) in (401, 403, 404):
        return f"the Hub does not give a {kind} called {name}: check the name or, if it is private, {log_in}"
    return f"the {kind} {name}: {str(error).strip()}"


def find_or_download(recipe_key: str, path: str, folder: Path, patterns: list[str]) -> Path:
    """Return the local file or folder that `path` names; or else download these files of the Hub model of that name.

    `path` is relative to `folder`. A download's folder is named after its commit. `recipe_key`, such as `model.path`,
    is for the messages.
    """
    local_path = folder / Path(path).expanduser()
    if local_path.exists():
        return local_path
    looks_local = path.count("/") > 1 or path.startswith((".", "/", "~")) or path.endswith(".json")
    if looks_local or ("/" in path and local_path.parent.exists()):
        raise InputError(f"{recipe_key}: there is no {local_path}")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    download = partial(snapshot_download, path, allow_patterns=patterns, ignore_patterns="model*/*")
    has_weights = any("safetensors" in pattern for pattern in patterns)
    try:
        with nullcontext() if has_weights else disable_progress_bars():
            return Path(with_retries(path, download, partial(_explain, recipe_key.partition(".")[0], path)))
    except InputError as error:
        raise InputError(f"{recipe_key}: {path} is no run or folder here, and {error}") from None


def list_dataset(hub: HubConfig, cache: StatCache) -> HubFiles:
    """Resolve the dataset's revision to a commit, and list the files of its `split` there.

    A commit is listed once. If the Hub cannot be reached, the last listing stands, so cached data needs no network.
    """

    def key(revision: str | None) -> str:
        return f"hub:{files.digest(hub.model_dump() | {'revision': revision})}"

    last = cache.recall(key(hub.revision))
    if last and last["commit"] == hub.revision:
        return HubFiles(**last)

    def fetch_listing() -> HubFiles:
        from huggingface_hub import HfApi

        try:
            info = HfApi().dataset_info(hub.path, revision=hub.revision, timeout=TIMING.hub_timeout)
        except Exception as error:
            is_away = is_transient(error) and http_status(error) != 429  # a rate limit is waited for
            if last and (is_away or is_offline(error)):
                log.warning("the Hub cannot be reached, so %s stays at commit %.8s", hub.path, last["commit"])
                return HubFiles(**last)
            raise
        assert info.sha is not None
        if known := cache.recall(key(info.sha)):
            return HubFiles(**known)
        if info.gated:
            HfApi().auth_check(hub.path, repo_type="dataset")
        return _list_commit(hub, info.sha)

    hub_files = with_retries(hub.path, fetch_listing, partial(_explain, "dataset", hub.path))
    for revision in (hub.revision, hub_files.commit):
        cache.remember(key(revision), asdict(hub_files))
    return hub_files


def _list_commit(hub: HubConfig, commit: str) -> HubFiles:
    import datasets
    from huggingface_hub import HfApi, RepoFile

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report each use to another host
    datasets.config.USE_PARQUET_EXPORT = False  # and ask a third one about it
    split = hub.split or "train"
    config = datasets.load_dataset_builder(
        hub.path, hub.config, hub.data_dir, {split: hub.data_files} if hub.data_files else None, revision=commit
    ).config
    if split not in config.data_files:
        raise InputError(f"{hub.path} has no split {split!r}; it has {', '.join(map(str, config.data_files))}")
    defaults = {}
    if hasattr(config, "sample_by"):
        defaults["documents"] = {"document": "file"}.get(config.sample_by, config.sample_by)
    paths = {str(url): str(url).partition(f"@{commit}/")[2] for url in config.data_files[split]}
    # The tree comes in pages. The `siblings` of `dataset_info` would be cut short for a large dataset.
    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths.values()] or [""])
    tree = HfApi().list_repo_tree(hub.path, folder or None, recursive=True, revision=commit, repo_type="dataset")
    versions = {file.path: (file.blob_id, file.size) for file in tree if isinstance(file, RepoFile)}
    return HubFiles(commit, {url: versions[path] for url, path in paths.items()}, defaults)
