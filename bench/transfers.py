"""A healthy job: all-reduces, empty steps and heals, each beside bare sockets."""

import json
import sys
from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import Any

from bench.table import Peer, Row
from tests.support.cluster import BIN, ROOT, Cluster

KIB, MIB = 1 << 10, 1 << 20
LINKS = {"tcp": "TCP", "socket": "one host"}


def size_name(size: int) -> str:
    return f"{size / MIB:.3g} MiB" if size >= MIB else f"{size / KIB:.3g} KiB" if size >= KIB else f"{size} B"


def measure(cluster: Cluster, *arguments: object, **settings: object) -> Any:
    job = f"job-{len(cluster.processes)}"
    process = cluster.spawn(
        "measure", [BIN / "measure", *arguments], lighthouse=cluster.address, job=job, **settings
    )
    assert process.popen.wait() == 0, process.log
    return json.loads(process.out_path.read_text())


def allreduce(cluster: Cluster) -> Iterator[Row]:
    for processes, (backend, link) in product((2, 4), LINKS.items()):
        extra_kib = 0
        for size in (8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB):
            result = measure(cluster, "allreduce", processes, size, backend=backend)
            scale, unit = (1000, "ms") if size >= MIB else (1, "µs")
            yield Row(
                f"mean from C, {size_name(size)}, {processes} replicas, {link}",
                [time / scale for time in result["ours_us"]],
                unit,
                median(result["raw_us"]) / scale if backend == "tcp" else None,
            )
            extra_kib = max(extra_kib, result["extra_kib"])
        yield Row("    most memory beyond the buffers", [extra_kib / KIB], "MiB")


def gloo(cluster: Cluster) -> Iterator[Row]:
    for processes in (2, 4):
        for size in (8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB):
            ours = measure(cluster, "allreduce", processes, size, backend="gloo")["ours_us"]
            command = [
                sys.executable,
                ROOT / "bench/gloo_peer.py",
                cluster.folder / f"store-{processes}-{size}",
            ]
            peers = [
                cluster.spawn("gloo", [*command, rank, processes, size], GLOO_SOCKET_IFNAME="lo")
                for rank in range(processes)
            ]
            assert not any(peer.popen.wait() for peer in peers), peers[0].log
            name = f"all-reduce mean on gloo, {size_name(size)}, {processes} processes"
            yield Row(name, ours, "µs", peers=[Peer("stock Gloo", peers[0].last["us"], 1)])


def step(cluster: Cluster) -> Iterator[Row]:
    for processes, (backend, link) in product((2, 4), LINKS.items()):
        result = measure(cluster, "step", processes, 0, backend=backend)
        bare = median(result["raw_us"]) if backend == "tcp" else None
        yield Row(f"empty step from C, {processes} replicas, {link}", result["ours_us"], "µs", bare)


def heal(cluster: Cluster) -> Iterator[Row]:
    extra_kib = 0
    for tensors, size in ((2, MIB), (341, 3 * MIB), (10000, 16 * KIB)):
        results = [measure(cluster, "heal", tensors, size) for _ in range(5)]
        name = f"heal, {tensors} tensors of {size_name(size)}"
        yield Row(
            name,
            [result["ours_ms"] for result in results],
            "ms",
            median(result["raw_ms"] for result in results),
        )
        extra_kib = max(extra_kib, *(result["extra_kib"] for result in results))
    yield Row("most memory beyond the state and one snapshot", [extra_kib / KIB], "MiB")
