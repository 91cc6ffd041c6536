"""Which files make up a dataset on the Hugging Face Hub. `datasets` finds them; lmkiln's own readers stream them.

The readers of `datasets` would turn "7" into 7 and "NA" into null, and give up on a whole file at one bad line.
"""

import re
from dataclasses import dataclass
from typing import Any

from ...errors import InputError
from ...recipes.data import Hub
from .streams import http_status, is_transient, patiently


@dataclass(frozen=True)
class HubFiles:
    commit: str
    urls: list[str]
    defaults: dict[str, Any]
    """Source settings that the dataset's own configuration implies."""


def refusal(kind: str, name: str, error: Exception) -> InputError:
    """What to do about a repository that the Hub will not give."""
    log_in = "set HF_TOKEN or run `hf auth login`"
    if "gated" in f"{type(error).__name__} {error}".lower().replace("private or gated", ""):
        return InputError(f"the {kind} {name} is gated: accept its terms on its Hub page, then {log_in}")
    if "Revision" in type(error).__name__:
        return InputError(f"the {kind} {name} has no such revision")
    if http_status(error) in (401, 403, 404):
        return InputError(
            f"the Hub does not give a {kind} called {name}: check the name or, if it is private, {log_in}"
        )
    return InputError(f"the {kind} {name}: {str(error).strip()}")


def resolve(hub: Hub) -> HubFiles:
    def attempt() -> HubFiles:
        try:
            return _resolve(hub)
        except InputError:
            raise
        except Exception as error:
            if is_transient(error):
                raise
            raise refusal("dataset", hub.path, error) from None

    return patiently(hub.path, attempt)


def _resolve(hub: Hub) -> HubFiles:
    import datasets
    from huggingface_hub import HfApi

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report each use to another host
    datasets.config.USE_PARQUET_EXPORT = False  # and ask a third one about it
    api = HfApi()
    about = api.dataset_info(hub.path, revision=hub.revision)
    if about.gated:
        api.auth_check(hub.path, repo_type="dataset")
    assert about.sha is not None
    config = datasets.load_dataset_builder(hub.path, hub.config, revision=about.sha).config
    if hub.split not in config.data_files:
        raise InputError(f"{hub.path} has no split {hub.split!r}; it has {', '.join(map(str, config.data_files))}")
    defaults = {}
    if hasattr(config, "sample_by"):
        defaults["documents"] = {"document": "file"}.get(config.sample_by, config.sample_by)
    return HubFiles(about.sha, [str(url) for url in config.data_files[hub.split]], defaults)


def display_name(url: str) -> str:
    """Without the commit, so that a file is the same file to the user from one commit to the next."""
    return re.sub(r"^hf://datasets/([^@]+)@\w+/", r"\1/", url)
