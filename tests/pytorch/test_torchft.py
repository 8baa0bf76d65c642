"""Stock torchft against our lighthouse. Its rules are put to torchft's own too, which is the judge."""

import json
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc
import pytest

from tests.support import torchft
from tests.support.cluster import ROOT, wait_until

either = pytest.mark.parametrize("ours", [True, False], ids=["ours", "theirs"])


@pytest.fixture
def ask():
    from torchft._torchft import LighthouseClient

    def start(address, name, /, **fields):
        client = LighthouseClient(f"http://{address}", timedelta(seconds=10))
        clients.append(client)  # Its connection stays open.
        if fields.get("beat"):
            return client.heartbeat(name)
        return pool.submit(client.quorum, name, timedelta(seconds=20), **fields)

    clients = []
    with ThreadPoolExecutor(8) as pool:
        yield start


def names(future):
    return [member.replica_id for member in future.result().participants]


def still_waits(future):
    time.sleep(0.4)
    return not future.done()


@either
def test_quorums_are_sorted_and_their_id_rises_only_with_a_change(cluster, ask, ours):
    _, address = torchft.start_lighthouse(cluster, ours, "--min_replicas", 2, "--quorum_tick_ms", 10)
    b = ask(address, "b", step=7, address="here", store_address="there", world_size=3, data={"key": [1]})
    assert still_waits(b)
    first = ask(address, "a").result()
    member = first.participants[1]
    assert names(b) == ["a", "b"] and abs(first.created.seconds - time.time()) < 30
    assert (member.step, member.address, member.store_address, member.world_size) == (7, "here", "there", 3)
    assert member.data == {"key": [1]}

    c = ask(address, "c")
    assert still_waits(c)
    a, b = ask(address, "a", shrink_only=True), ask(address, "b")
    assert names(a) == names(b) == ["a", "b"] and a.result().quorum_id == first.quorum_id
    assert still_waits(c)
    a, b = ask(address, "a"), ask(address, "b")
    assert names(a) == names(c) == ["a", "b", "c"] and c.result().quorum_id == first.quorum_id + 1


@either
def test_a_straggler_is_waited_for_and_a_minority_gets_nothing(cluster, ask, ours):
    flags = ["--min_replicas", 1, "--join_timeout_ms", 1000, "--heartbeat_timeout_ms", 60000]
    _, address = torchft.start_lighthouse(cluster, ours, *flags)
    for name in "abc":
        ask(address, name, beat=True)
    a = ask(address, "a")
    time.sleep(1)
    assert still_waits(a)
    assert names(ask(address, "b")) == names(a) == ["a", "b"]
    since, (a, c) = time.monotonic(), (ask(address, "a"), ask(address, "c"))
    assert names(a) == names(c) == ["a", "c"] and time.monotonic() - since > 0.9


@either
def test_bad_requests_are_refused_and_a_failed_commit_renews_the_id(cluster, ours):
    _, address = torchft.start_lighthouse(cluster, ours, "--min_replicas", 1)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        quorum = channel.unary_unary("/torchft.LighthouseService/Quorum")
        with pytest.raises(grpc.RpcError, match="(?s)INVALID_ARGUMENT.*missing requester"):
            quorum(b"")
        healthy, failed = b"\x0a\x03\x0a\x01a", b"\x0a\x05\x0a\x01a\x40\x01"
        ids = [reply[2 : reply.index(b"\x0a\x01a") - 2] for reply in map(quorum, (healthy, healthy, failed))]
        assert ids[0] == ids[1] != ids[2]


def test_a_restart_never_hands_out_an_id_again(cluster, ask):
    ids = [ask(torchft.start_lighthouse(cluster, True)[1], "a").result().quorum_id for _ in range(2)]
    assert ids[1] > ids[0] + 1000


def test_it_is_opt_in_and_touches_no_other_job(cluster, ask):
    with pytest.raises(RuntimeError, match="(?i)unimplemented|not implemented"):
        ask(cluster.address, "a").result()
    _, cluster.address = torchft.start_lighthouse(cluster, True)
    worker = cluster.worker("a")
    worker.await_commit()
    assert names(ask(cluster.address, "a")) == ["a"]
    for wrong, reason in (("x" * 300, "255 bytes"), ("x" * 5000, "4 KiB"), ("line\nbreak", "printable")):
        with pytest.raises(RuntimeError, match=reason):
            ask(cluster.address, wrong).result()
    assert [job["protocol"] for job in json.loads(cluster.convoy("status", "--json").stdout)["jobs"]] == [
        "convoy",
        "torchft",
    ]
    assert "both have a replica a" in cluster.convoy("kill", "a").stderr
    assert cluster.worker("b", job="torchft").wait() == 18
    cluster.finish(worker)


def test_stock_torchft_trains_through_a_kill_and_a_heal(cluster):
    server, cluster.address = torchft.start_lighthouse(cluster, True, "--heartbeat_timeout_ms", 600_000)

    def start(place):
        command = [
            sys.executable,
            ROOT / "bench/pytorch_loop.py",
            "torchft, no wrapper",
            "small",
            0,
            place,
            3,
            cluster.address,
        ]
        return cluster.spawn(
            f"torchft-{place}", command, OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo", GLOO_TIMEOUT=5
        )

    a, b, c = map(start, range(3))
    a.await_commit(contributors=3, patience=120)
    c.signal(signal.SIGSTOP)  # One that is only slow keeps its place.
    time.sleep(1)
    c.signal(signal.SIGCONT)
    c.await_commit(contributors=3)
    assert "is out" not in server.log
    c.kill()
    a.await_commit(contributors=2)
    assert "is out: its connection closed" in server.log
    c = start(2)
    step = c.await_commit(contributors=3, patience=120)["step"]
    sums = [
        wait_until(lambda p=p: [e["sum"] for e in p.commits if e["step"] == step], "that step")
        for p in (a, b, c)
    ]
    assert sums[0] == sums[1] == sums[2]

    name = next(name for name in cluster.states() if name.startswith("replica_1"))
    assert "no way to drain" in cluster.convoy("drain", name).stderr
    assert cluster.convoy("kill", name).returncode == 0
    assert b.wait() and "an operator killed this replica" in b.log
    cluster.processes.remove(b)  # torchft may crash as it exits.
    a.await_commit(contributors=2)
