import pytest

from tests.support import network
from tests.support.cluster import Cluster


def run_cluster(cluster):
    try:
        cluster.start_lighthouse()
        yield cluster
    finally:
        for process in cluster.processes[:12]:
            print(f"--- {process.log_path}\n{process.log[-3000:]}")
        cluster.close()


@pytest.fixture
def cluster(tmp_path):
    yield from run_cluster(Cluster(tmp_path))


@pytest.fixture
def hosts(tmp_path):
    """A cluster in which each replica has a network namespace of its own."""
    if not network.available():
        pytest.skip("partitions need root, network namespaces and nftables")
    yield from run_cluster(Cluster(tmp_path, network.Network()))
