import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from lmkiln.flows.server import processes
from lmkiln.storage.workspace import Workspace

gc.set_threshold(50_000)  # as the command does
_OF_THE_USER = ("PREFECT_API", "MLFLOW_TRACKING", "LMKILN_WORKSPACE", "LMKILN_SCRATCH", "AWS_", "GOOGLE_", "AZURE_")
for name in [name for name in os.environ if name.startswith(_OF_THE_USER)]:
    del os.environ[name]
_SITE = str(Path(__file__).parent / "support/site")
_prefect_home = tempfile.TemporaryDirectory()
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",  # the same for Google
    LMKILN_SCRATCH=f"{_prefect_home.name}/scratch",
    PREFECT_HOME=_prefect_home.name,
    PREFECT_PROFILES_PATH=f"{_prefect_home.name}/profiles.toml",
    OMP_NUM_THREADS="1",  # several test processes share the machine
    PYTHONPATH=os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")])),
)


@pytest.fixture(scope="session")
def prefect_api(tmp_path_factory):
    """One real server for many tests, since each start takes many seconds."""
    home = Workspace(tmp_path_factory.mktemp("prefect"))
    with processes.prefect_server(
        home, processes.LOOPBACK, processes.claim_port(processes.LOOPBACK, None), ui=False
    ) as server:
        yield f"{server.url}/api"


@pytest.fixture
def prefect(prefect_api, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_api)
    return prefect_api


@pytest.fixture
def site():
    from support.web import Site, serving

    with serving(Site()) as server:
        yield server


@pytest.fixture(scope="session")
def moto_url(tmp_path_factory):
    from support import s3

    with s3.moto(tmp_path_factory.mktemp("moto")) as url:
        yield url


@pytest.fixture(scope="session")
def seaweedfs_url(tmp_path_factory):
    from support import needs, s3

    needs(shutil.which("weed"), "SeaweedFS is not installed")
    with s3.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as url:
        yield url


@pytest.fixture
def cloud(request, tmp_path, monkeypatch):
    """An empty workspace in a bucket: on SeaweedFS for a slow test, and else on moto."""
    from support import s3
    from support.buckets import InBucket

    server = request.getfixturevalue("seaweedfs_url" if request.node.get_closest_marker("slow") else "moto_url")
    with s3.Proxy(server) as proxy:
        for name, value in s3.environment(proxy.url).items():
            monkeypatch.setenv(name, value)
        yield InBucket(tmp_path, server, proxy)


@pytest.fixture(params=["folder", "bucket"])
def shared(request, tmp_path):
    """An empty workspace in each kind of store."""
    from support.buckets import Shared

    return request.getfixturevalue("cloud") if request.param == "bucket" else Shared(tmp_path)


_LONGEST_FIRST = ("deployments", "test_project.py", "simulated_gpu", "flows", "modeling")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Give a worker whole files, and all of `deployments`, which share servers. Long ones must not start last."""
    paths = {item: item.path.relative_to(config.rootpath / "tests") for item in items}
    for item, path in paths.items():
        item.add_marker(pytest.mark.xdist_group("deployments" if path.parts[0] == "deployments" else str(path)))
    order = {name: index for index, name in enumerate(_LONGEST_FIRST)}
    items.sort(key=lambda item: order.get(paths[item].parts[0], len(order)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
