from contextlib import closing

import pytest

from reelqa.cluster import ClusterOptions
from tests.cluster import faults
from tests.object_storage import set_endpoint


@pytest.fixture(scope="package")
def worker_home(tmp_path_factory):
    return tmp_path_factory.mktemp("worker")


@pytest.fixture(scope="package")
def joined(worker_home, s3_server):
    """A worker with its own caches, which was started elsewhere and outlives each command."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_endpoint(monkeypatch, s3_server.endpoint)
        monkeypatch.setenv("XDG_CACHE_HOME", str(worker_home))
        monkeypatch.setenv("HF_HUB_CACHE", str(worker_home / "hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setenv("TMPDIR", str(worker_home))
        cluster = faults.Cluster(worker_home, workers=1)
    with closing(cluster):
        yield ClusterOptions(scheduler=cluster.address)
