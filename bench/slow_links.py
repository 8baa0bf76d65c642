"""Two replicas in network namespaces, each of which can send at a limited rate."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.table import Peer, Row
from tests.support import network
from tests.support.cluster import Cluster, Process

LOOP = Path(__file__).with_name("slow_loop.py")


@contextlib.contextmanager
def limited(folder: Path, megabits: int) -> Iterator[Cluster]:
    links = network.Network()
    cluster = Cluster(folder, links)
    try:
        cluster.start_lighthouse()
        for host in "ab":
            links.limit(host, megabits)
        yield cluster
    finally:
        cluster.close()


def run_pair(cluster: Cluster, *arguments: object, **settings: object) -> Process:
    assert cluster.network
    loops = [
        cluster.spawn(
            host,
            [sys.executable, LOOP, cluster.network.address(host), *arguments],
            host,
            lighthouse=cluster.address,
            job=f"job-{len(cluster.processes) - place}",
            start_replicas=2,
            OMP_NUM_THREADS=1,
            GLOO_SOCKET_IFNAME="eth0",
            **settings,
        )
        for place, host in enumerate("ab")
    ]
    assert not any(loop.popen.wait(600) for loop in loops), loops[0].log[-3000:] + loops[1].log[-3000:]
    return loops[0]


def compression(outer: Cluster) -> Iterator[Row]:
    with limited(outer.folder, 1000) as cluster:
        for backend in ("socket", "gloo"):
            for mebibytes in (4, 64):
                times = run_pair(cluster, "allreduce", mebibytes, backend=backend).last
                for kind, samples in times.items():
                    line_ms = (mebibytes << 20) * 8 / 1e6 / {"None": 1, "bf16": 2}.get(kind, 4)
                    yield Row(
                        f"mean of {mebibytes} MiB at 1 Gbit/s on {backend}, as {kind.replace('None', 'f32')}",
                        samples,
                        "ms",
                        line_ms,
                    )


def diloco(outer: Cluster) -> Iterator[Row]:
    def waiting(*arguments: object, **settings: object) -> list[float]:
        return [100 - percent for percent in run_pair(cluster, *arguments, **settings).last["percent"]]

    with limited(outer.folder, 200) as cluster:
        ours = {backend: waiting("diloco", backend=backend) for backend in ("socket", "gloo")}
        address = cluster.address.replace(cluster.address.rpartition(":")[2], "29510")
        program = Path(sys.executable).with_name("torchft_lighthouse")
        cluster.spawn("torchft", [program, "--min_replicas", 2, "--bind", address])
        peers = [Peer("torchft", waiting("torchft", address))]
        for backend, samples in ours.items():
            yield Row(f"time of DiLoCo on {backend} that is not compute", samples, "%", peers=peers)
