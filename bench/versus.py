"""A healthy job's calls from Python, in turns with torchft's and stock Gloo's in the same processes."""

import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench.table import Peer, Row
from bench.transfers import KIB, LINKS, MIB, measure, size_name
from tests.support.cluster import Cluster, Event

WIDTHS = {"float32": 4, "bfloat16": 2}
SIZES = {2: (8, 4 * KIB, MIB, 16 * MIB, 256 * MIB), 3: (4004, 4_000_012), 5: (4004, 40_000_076)}


def run_loops(cluster: Cluster, replicas: int, *arguments: object) -> list[Event]:
    job = f"job-{len(cluster.processes)}"
    command = [sys.executable, Path(__file__).with_name("versus_loop.py"), cluster.folder / job]
    settings = dict(lighthouse=cluster.address, job=job, GLOO_SOCKET_IFNAME="lo")
    loops = [
        cluster.spawn("versus", [*command, place, replicas, *arguments], **settings)
        for place in range(replicas)
    ]
    assert not any(loop.popen.wait(500) for loop in loops), "".join(loop.log[-2000:] for loop in loops)
    return loops[0].events


def scaled(seconds: list[float], unit: str) -> list[float]:
    return [each * {"ms": 1e3, "µs": 1e6}[unit] for each in seconds]


def python_step(cluster: Cluster) -> Iterator[Row]:
    for replicas in SIZES:
        (times,) = run_loops(cluster, replicas, "step")
        bare = median(measure(cluster, "step", replicas, 0)["raw_us"])
        peers = [Peer("torchft", scaled(times["torchft"], "µs"), 10)]
        for backend, link in LINKS.items():
            name = f"empty step from Python, {replicas} replicas, {link}"
            yield Row(name, scaled(times[backend], "µs"), "µs", bare if backend == "tcp" else None, peers)


def python_allreduce(cluster: Cluster) -> Iterator[Row]:
    for replicas, sizes in SIZES.items():
        cases = [(size, dtype) for size in sizes for dtype in WIDTHS if size >= MIB or dtype == "float32"]
        names = (f"{dtype}:{size // WIDTHS[dtype]}" for size, dtype in cases)
        for (size, dtype), times in zip(
            cases, run_loops(cluster, replicas, "allreduce", *names), strict=True
        ):
            unit = "ms" if size >= MIB else "µs"
            (bare,) = scaled([median(measure(cluster, "allreduce", replicas, size)["raw_us"]) / 1e6], unit)
            for backend, link in LINKS.items():
                goal = 10 if size < MIB else 2 if backend == "tcp" else 4
                yield Row(
                    f"mean from Python, {size_name(size)} of {dtype}, {replicas} replicas, {link}",
                    scaled(times[backend], unit),
                    unit,
                    bare if backend == "tcp" else None,
                    [
                        Peer("torchft", scaled(times["torchft"], unit), goal),
                        Peer("stock Gloo", scaled(times["stock Gloo"], unit)),
                    ],
                )


def python_heal(cluster: Cluster) -> Iterator[Row]:
    for tensors, size, goals in ((341, 3 * MIB, (2, 1)), (10_000, KIB, (10, 10))):
        (times,) = run_loops(cluster, 2, "heal", tensors, size)
        best = min(("4", "16"), key=lambda chunks: median(times[chunks]))
        yield Row(
            f"heal from Python, {tensors} tensors of {size_name(size)}",
            scaled(times["ours"], "ms"),
            "ms",
            median(measure(cluster, "heal", tensors, size)["raw_ms"] for _ in range(3)),
            [
                Peer("torchft", scaled(times["0"], "ms"), goals[0]),
                Peer("torchft, best chunking", scaled(times[best], "ms"), goals[1]),
                Peer("torchft, PGTransport in place", scaled(times["gloo"], "ms"), goals[1]),
            ],
        )
