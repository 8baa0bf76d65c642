import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, environment


@pytest.fixture(scope="session")
def lighthouse(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("lighthouse"))
    cluster.start_lighthouse()
    yield cluster
    cluster.close()


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)


_jobs = itertools.count()


@pytest.fixture
def replicas(lighthouse):
    """Calls `train(place, **options)` on a thread for each replica, and returns the results."""

    def run(count, train):
        common = dict(
            lighthouse=lighthouse.address,
            job=f"job-{next(_jobs)}",
            token=environment()["CONVOY_TOKEN"],
            timeout_ms=61_000,
        )
        with ThreadPoolExecutor(count) as pool:
            futures = [
                pool.submit(train, place, replica=f"r{place}", start_replicas=count, **common)
                for place in range(count)
            ]
            return [future.result() for future in futures]

    return run
