"""PyTorch loops, in turns with stock DDP on Gloo and with torchft."""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench.failures import gaps_ms, watch
from bench.table import Row
from tests.support import torchft
from tests.support.cluster import Cluster, Process

OUR_LIGHTHOUSE = ", our lighthouse"
MODELS = {
    "compute": "1M parameters, batch 256",
    "large": "16M parameters, batch 4",
    "tiny": "600 tiny tensors",
}


@contextlib.contextmanager
def running(
    cluster: Cluster, system: str, model: str, workers: int, replicas: int
) -> Iterator[list[Process]]:
    first = len(cluster.processes)
    rendezvous: object = cluster.folder / f"rendezvous-{first}"
    if "torchft" in system:
        _, rendezvous = torchft.start_lighthouse(
            cluster, system.endswith(OUR_LIGHTHOUSE), "--min_replicas", 1
        )
    command = [
        sys.executable,
        Path(__file__).with_name("pytorch_loop.py"),
        system.removesuffix(OUR_LIGHTHOUSE),
        model,
        workers,
    ]
    settings = dict(lighthouse=cluster.address, job=first, OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo")
    loops = [
        cluster.spawn(system, [*command, place, replicas, rendezvous], **settings)
        for place in range(replicas)
    ]
    try:
        for loop in loops:
            loop.await_commit(step=10, contributors=replicas, patience=120)
        yield loops
    finally:
        for loop in loops:  # Or DDP would abort on seeing its peer go.
            loop.signal(signal.SIGSTOP)
        for process in cluster.processes[first:]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.popen.pid, signal.SIGKILL)
            process.wait()


def pytorch_step(cluster: Cluster) -> Iterator[Row]:
    for model, description in MODELS.items():
        times: dict[str, list[float]] = {
            system: [] for system in ("Convoy", "DDP", "DDP with bucket views", "torchft")
        }
        for system in [*times] * 2:
            with running(cluster, system, model, workers=0, replicas=2) as loops:
                times[system] += watch(loops[0], 2)
        for system, samples in times.items():
            yield Row(
                f"step, {description}: {system}",
                samples,
                "ms",
                None if system == "Convoy" else median(times["Convoy"]),
            )


def stalls_ms(cluster: Cluster, system: str, workers: int = 2) -> Iterator[float]:
    with running(cluster, system, "compute", workers, replicas=4) as loops:
        for left in (3, 2, 1):
            usual, since = median(watch(loops[0], 1.5)), time.monotonic()
            loops[left].kill()
            time.sleep(0.3)
            loops[0].await_commit(contributors=left, patience=150)
            first = next(
                event for event in loops[0].commits if event["time"] > since and event["contributors"] == left
            )
            yield max(gaps_ms(loops[0], since, first["time"] + 1e-3)) - usual


def pytorch_stall(cluster: Cluster) -> Iterator[Row]:
    for system in ("Convoy", "torchft, no wrapper"):
        yield Row(
            f"stall after kill -9, with loader workers: {system}", list(stalls_ms(cluster, system)), "ms"
        )


def torchft_stall(cluster: Cluster) -> Iterator[Row]:
    for workers in (0, 2):
        theirs = median(stalls_ms(cluster, "torchft, no wrapper", workers))
        ours = list(stalls_ms(cluster, "torchft, no wrapper" + OUR_LIGHTHOUSE, workers))
        yield Row(f"stall of torchft on our lighthouse, {workers} loader workers", ours, "ms", theirs)
