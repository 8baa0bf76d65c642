"""What failures cost the survivors, as seen in the times of their commits. Settings are the defaults."""

import random
import signal
import time
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from bench.table import Row
from tests.support.cluster import Cluster, Process

NAMES = ("a", "b", "c", "d")


def start(cluster: Cluster, delay_ms: int) -> list[Process]:
    """Four replicas with 1 MiB of gradients and as much state. The first is never harmed."""
    cluster.arguments = [f"delay_ms={delay_ms}", f"gradient={1 << 18}", f"ballast={1 << 20}"]
    cluster.settings = {"job": f"job-{len(cluster.processes)}", "backend": "tcp"}
    workers = cluster.start(*NAMES)
    workers[0].await_commit(step=3)
    return workers


def gaps_ms(worker: Process, since: float, until: float) -> list[float]:
    """Between commits, for the steps that overlap this span of time."""
    times = [event["time"] for event in worker.commits]
    return [1000 * (end - begin) for begin, end in pairwise(times) if end > since and begin < until]


def watch(worker: Process, seconds: float) -> list[float]:
    since = time.monotonic()
    time.sleep(seconds)
    return gaps_ms(worker, since, since + seconds)


def stalls_ms(cluster: Cluster, delay_ms: int, number: signal.Signals, count: int) -> list[float]:
    workers = start(cluster, delay_ms)
    usual = median(watch(workers[0], 2))
    stalls = []
    for turn in range(count):
        place = 1 + turn % 3
        workers[place].await_commit(contributors=4)
        time.sleep(random.uniform(0.1, 0.5))
        since = time.monotonic()
        workers[place].signal(number)
        time.sleep(0.3)  # So that watching does not take a core from them.
        workers[0].await_commit(contributors=3)
        first = next(
            event for event in workers[0].commits if event["time"] > since and event["contributors"] == 3
        )
        stalls.append(max(gaps_ms(workers[0], since, first["time"])) - usual)
        workers[place].kill()
        workers[place] = cluster.worker(NAMES[place])
    cluster.finish(*workers)
    return stalls


def stall(cluster: Cluster) -> Iterator[Row]:
    for delay_ms in (0, 100):
        yield Row(
            f"stall after kill -9, {delay_ms} ms of compute",
            stalls_ms(cluster, delay_ms, signal.SIGKILL, 21),
            "ms",
        )
    yield Row(
        "stall after a freeze (heartbeat timeout 2,000 ms)", stalls_ms(cluster, 0, signal.SIGSTOP, 9), "ms"
    )


def churn(cluster: Cluster) -> Iterator[Row]:
    workers = start(cluster, 100)
    calm = watch(workers[0], 10)
    before, since = workers[0].last, time.monotonic()
    for turn in range(30):
        place = 1 + turn % 3
        time.sleep(max(0, since + 2 * turn + random.uniform(0, 0.1) - time.monotonic()))
        workers[place].kill()
        workers[place] = cluster.worker(NAMES[place])
    time.sleep(2)
    after, rough = workers[0].last, gaps_ms(workers[0], since, time.monotonic())
    cluster.finish(*workers)
    committed, discarded = after["step"] - before["step"], after["discarded"] - before["discarded"]
    yield Row("a kill every 2 s: attempts that commit", [100 * committed / (committed + discarded)], "%")
    yield Row(
        "a kill every 2 s: step rate kept", [100 * len(rough) / sum(rough) * sum(calm) / len(calm)], "%"
    )


def outage(cluster: Cluster) -> Iterator[Row]:
    workers = start(cluster, 10)
    calm = watch(workers[0], 12)
    since = time.monotonic()
    cluster.lighthouse.kill()
    time.sleep(10)
    cluster.start_lighthouse()
    time.sleep(2)
    rough = gaps_ms(workers[0], since, time.monotonic())
    last = workers[0].last
    cluster.finish(*workers)
    yield Row(
        "lighthouse down for 10 s: steps discarded or replayed", [last["discarded"] + last["replays"]], ""
    )
    yield Row(
        "lighthouse down for 10 s: step rate kept",
        [100 * len(rough) / sum(rough) * sum(calm) / len(calm)],
        "%",
    )
    yield Row("step time before the outage", calm, "ms")
    yield Row("step time in the outage and the restart", rough, "ms")
