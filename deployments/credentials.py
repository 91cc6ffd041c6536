"""How a Docker container gets its worker's credentials. No deployment stores them: it only names their variables."""

import os
from collections.abc import Mapping
from pathlib import Path

_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE", "AWS_REGION"),
    *("AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_EC2_METADATA_DISABLED"),
    *("GOOGLE_SERVICE_ACCOUNT_KEY", "GOOGLE_CLOUD_PROJECT"),
    *("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_SAS_TOKEN"),
    *("AZURE_STORAGE_CONNECTION_STRING", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_TENANT_ID"),
    *("HF_TOKEN", "HF_ENDPOINT"),
    *("MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
    *("MLFLOW_REGISTRY_URI", "MLFLOW_S3_ENDPOINT_URL", "LMKILN_MLFLOW_UI_URL", "LMKILN_SCRATCH_GB"),
)
_FILES = {  # the variable that names a file of credentials, and where its library looks without that
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
    "GOOGLE_APPLICATION_CREDENTIALS": "~/.config/gcloud/application_default_credentials.json",
    "HF_TOKEN_PATH": "~/.cache/huggingface/token",
}
_CONTENT_OF = "LMKILN_CONTENT_OF_"  # followed by a key of `_FILES`


def references() -> dict[str, str]:
    """Return a deployment's `env`, in which Prefect's worker replaces each reference by its own variable's value."""
    names = [*_VARIABLES, *(_CONTENT_OF + name for name in _FILES)]
    return {name: f"{{{{ ${name} }}}}" for name in names}


def files_as_variables() -> dict[str, str]:
    """Return the contents of this machine's files of credentials, as variables for the worker."""
    paths = {name: Path(os.environ.get(name) or usual).expanduser() for name, usual in _FILES.items()}
    return {_CONTENT_OF + name: path.read_text() for name, path in paths.items() if path.is_file()}


def with_files_restored(variables: Mapping[str, str], folder: Path) -> dict[str, str]:
    """In the container, write those files into a private folder. Return the variables, which then name the files."""
    restored = dict(variables)
    for name in _FILES:
        if content := restored.pop(_CONTENT_OF + name, None):
            (folder / name).write_text(content)
            restored.setdefault(name, str(folder / name))
    return restored
