"""PyTorch loops, in turns with stock DDP on Gloo and with torchft."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.failures import gaps_ms, watch
from bench.table import Peer, Row
from bench.transfers import LINKS
from tests.support import torchft
from tests.support.cluster import Cluster, Process

TORCHFT = "torchft, no wrapper"
MODELS = {
    "compute": "1M parameters, batch 256",
    "large": "16M parameters, batch 4",
    "tiny": "600 tiny tensors",
}


@dataclass
class Setup:
    system: str
    model: str = "small"
    workers: int = 0
    backend: str = "tcp"
    heartbeat_ms: int = 0  # 0 leaves the system's default.
    gloo_timeout: float = 60  # torchft's default.
    our_lighthouse: bool = False  # For torchft.


@contextlib.contextmanager
def running(
    cluster: Cluster, setup: Setup, replicas: int
) -> Iterator[tuple[list[Process], Callable[[int], Process]]]:
    """Yields the loops, and a way to start another in some place."""
    first = len(cluster.processes)
    rendezvous: object = cluster.folder / f"rendezvous-{first}"
    if "torchft" in setup.system:
        flags = ["--heartbeat_timeout_ms", setup.heartbeat_ms] if setup.heartbeat_ms else []
        _, rendezvous = torchft.start_lighthouse(cluster, setup.our_lighthouse, "--min_replicas", 1, *flags)

    def start(place: int) -> Process:
        program = Path(__file__).with_name("pytorch_loop.py")
        return cluster.spawn(
            setup.system,
            [sys.executable, program, setup.system, setup.model, setup.workers, place, replicas, rendezvous],
            lighthouse=cluster.address,
            job=first,
            backend=setup.backend,
            OMP_NUM_THREADS=1,
            GLOO_SOCKET_IFNAME="lo",
            GLOO_TIMEOUT=setup.gloo_timeout,
            **({"heartbeat_timeout_ms": setup.heartbeat_ms} if setup.heartbeat_ms else {}),
        )

    loops = [start(place) for place in range(replicas)]
    try:
        for loop in loops:
            loop.await_commit(step=10, contributors=replicas, patience=120)
        yield loops, start
    finally:
        for loop in loops:  # Or DDP would abort on seeing its peer go.
            loop.signal(signal.SIGSTOP)
        for process in cluster.processes[first:]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.popen.pid, signal.SIGKILL)
            process.wait()


def pytorch_step(cluster: Cluster) -> Iterator[Row]:
    peers = ("DDP", "DDP with bucket views", "torchft")
    for model, description in MODELS.items():
        setups = {backend: Setup("Convoy", model, backend=backend) for backend in LINKS}
        setups |= {system: Setup(system, model) for system in peers}
        times: dict[str, list[float]] = {name: [] for name in setups}
        for name in [*setups] * 2:
            with running(cluster, setups[name], replicas=2) as (loops, _):
                times[name] += watch(loops[0], 1.5)
        for backend, link in LINKS.items():
            beside = [Peer(system, times[system]) for system in peers]
            yield Row(f"training step, {description}, {link}", times[backend], "ms", peers=beside)


def stalls_ms(
    cluster: Cluster, setup: Setup, replicas: int, fault: int = signal.SIGKILL, runs: int = 1
) -> list[float]:
    """One for each run, in which the last replica meets the fault."""
    stalls = []
    for _ in range(runs):
        with running(cluster, setup, replicas) as (loops, _):
            usual, since = median(watch(loops[0], 0.5)), time.monotonic()
            loops[-1].signal(fault)
            time.sleep(0.3)
            loops[0].await_commit(contributors=replicas - 1, patience=150)
            first = next(
                event
                for event in loops[0].commits
                if event["time"] > since and event["contributors"] < replicas
            )
            stalls.append(max(gaps_ms(loops[0], since, first["time"] + 1e-3)) - usual)
    return stalls


def pytorch_stall(cluster: Cluster) -> Iterator[Row]:
    """Two replicas. With more, torchft's survivors wait out Gloo's timeout, or time out and exit."""
    tuned = Setup(TORCHFT, heartbeat_ms=500, gloo_timeout=0.5)
    yield Row(
        "stall after kill -9",
        stalls_ms(cluster, Setup("Convoy"), 2, runs=3),
        "ms",
        peers=[
            Peer("torchft", stalls_ms(cluster, Setup(TORCHFT), 2, runs=2), 100),
            Peer("torchft, timeouts of 500 ms", stalls_ms(cluster, tuned, 2, runs=2), 10),
        ],
    )
    for name, ours, theirs, goal in (
        ("stall after a freeze", Setup("Convoy"), Setup(TORCHFT), 10),
        ("stall after a freeze, all timeouts at 500 ms", Setup("Convoy", heartbeat_ms=500), tuned, 2),
    ):
        peers = [Peer("torchft", stalls_ms(cluster, theirs, 2, signal.SIGSTOP), goal)]
        yield Row(name, stalls_ms(cluster, ours, 2, signal.SIGSTOP, runs=2), "ms", peers=peers)


def lost_ms(cluster: Cluster, setup: Setup) -> list[float]:
    """For each 15 s, from a kill and a restart: all that the survivor's steps took beyond the usual."""
    losses = []
    with running(cluster, setup, replicas=2) as (loops, start):
        usual = median(watch(loops[0], 2))
        for _ in range(2):
            since = time.monotonic()
            loops[1].kill()
            loops[1] = start(1)
            loops[1].await_commit(contributors=2, patience=150)
            time.sleep(max(0, since + 15 - time.monotonic()))
            losses.append(sum(max(0, gap - usual) for gap in gaps_ms(loops[0], since, time.monotonic())))
    return losses


def pytorch_churn(cluster: Cluster) -> Iterator[Row]:
    yield Row(
        "time lost to each kill and rejoin, one every 15 s",
        lost_ms(cluster, Setup("Convoy", "paced")),
        "ms",
        peers=[
            Peer("torchft", lost_ms(cluster, Setup(TORCHFT, "paced")), 20),
            Peer(
                "torchft, timeouts of 500 ms",
                lost_ms(cluster, Setup(TORCHFT, "paced", heartbeat_ms=500, gloo_timeout=0.5)),
            ),
        ],
    )


def torchft_stall(cluster: Cluster) -> Iterator[Row]:
    for replicas, timeout in ((2, 60), (3, 0.5), (3, 5)):
        ours, theirs = (
            stalls_ms(cluster, Setup(TORCHFT, gloo_timeout=timeout, our_lighthouse=choice), replicas, runs=2)
            for choice in (True, False)
        )
        name = f"torchft's stall on our lighthouse, {replicas} replicas, Gloo's timeout {timeout} s"
        yield Row(name, ours, "ms", peers=[Peer("its own lighthouse", theirs, 5)])
