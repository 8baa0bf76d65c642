"""The lighthouse under load, in its own protocol and in torchft's."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from bench.table import Peer, Row
from tests.support import torchft
from tests.support.cluster import BIN, Cluster, Event, Process


def cpu_seconds(process: Process) -> float:
    fields = Path(f"/proc/{process.popen.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def await_event(process: Process, name: str, count: int = 1) -> Event:
    def find() -> list[Event]:
        time.sleep(0.05)
        return [event for event in process.events if event["event"] == name][count - 1 :]

    return process.await_(find, name, 300)[0]


def regroups(cluster: Cluster, load: Process, name: str) -> Iterator[Row]:
    assert load.popen.wait() == 0, load.log
    assert "silent" not in cluster.lighthouse.log
    events = [event for event in load.events if event["event"] == "regroup"]
    yield Row(f"regroup of {name}", [event["ms"] for event in events], "ms")
    yield Row("  sent for it", [event["bytes"] / 1024 for event in events], "KiB")


def streams(cluster: Cluster) -> Iterator[Row]:
    for replicas in (250, 500, 1000):
        load = cluster.spawn("load", [BIN / "load", "hold", 1, replicas, 1], lighthouse=cluster.address)
        yield from regroups(cluster, load, f"{replicas} replicas")
    load = cluster.spawn("load", [BIN / "load", "hold", 4, 1000, 12], lighthouse=cluster.address)
    await_event(load, "holding")
    time.sleep(1)
    before = cpu_seconds(cluster.lighthouse)
    time.sleep(10)
    yield Row("lighthouse with 4,000 streams", [(cpu_seconds(cluster.lighthouse) - before) / 10], "cores")
    yield Row("  its memory", [cluster.lighthouse.usage()["kib"] / 1024], "MiB")
    yield from regroups(cluster, load, "1000 replicas among those")


def turnover(cluster: Cluster) -> Iterator[Row]:
    load = cluster.spawn("load", [BIN / "load", "churn", 100_000], lighthouse=cluster.address)
    for tenths in (1, 5, 10):
        joins = await_event(load, "churned", 1 + tenths)["joins"]
        yield Row(
            f"lighthouse after {joins:,} joins and leaves", [cluster.lighthouse.usage()["kib"] / 1024], "MiB"
        )
    assert load.wait() == 0, load.log


def torchft_round(cluster: Cluster) -> Iterator[Row]:
    for replicas, rounds in ((16, 200), (256, 20), (1000, 4)):
        times: dict[bool, list[float]] = {True: [], False: []}
        for ours in (True, False) * 2:
            flags = ["--min_replicas", replicas, "--heartbeat_timeout_ms", 600_000]
            server, address = torchft.start_lighthouse(cluster, ours, *flags)
            load = cluster.spawn("load", [BIN / "load-torchft", address, replicas, rounds])
            assert load.popen.wait() == 0, load.log
            times[ours] += load.last["ms"]
            server.kill()
        yield Row(
            f"quorum round in torchft's protocol, {replicas} replicas",
            times[True],
            "ms",
            peers=[Peer("torchft's lighthouse", times[False])],
        )
