"""A lighthouse that crashes, restarts or pauses, and networks that split."""

import signal
import time

import pytest

OUTAGES = [1.5, pytest.param(10, marks=pytest.mark.unsanitized)]


def interrupt(cluster, how):
    if how == "kill":
        cluster.lighthouse.kill()
    else:
        cluster.lighthouse.signal(signal.SIGSTOP)
        cluster.lighthouse.await_stopped()


def resume(cluster, how):
    if how == "kill":
        cluster.start_lighthouse()
    else:
        cluster.lighthouse.signal(signal.SIGCONT)


@pytest.mark.parametrize("seconds", OUTAGES)
@pytest.mark.parametrize("how", ["kill", "pause"])
def test_a_healthy_job_trains_through_an_outage(cluster, how, seconds):
    cluster.settings = {"heartbeat_timeout_ms": 700}
    a, b, c = cluster.start("a", "b", "c")
    a.await_commit()
    interrupt(cluster, how)
    for _ in range(10):
        time.sleep(seconds / 10)
        a.await_commit(contributors=3)
    resume(cluster, how)
    d = cluster.worker("d")
    d.await_commit(contributors=4)
    assert "is out" not in cluster.lighthouse.log
    cluster.finish(a, b, c, d)
    assert [(w.last["discarded"], w.last["replays"]) for w in (a, b, c)] == [(0, 0)] * 3


@pytest.mark.parametrize("seconds", OUTAGES)
@pytest.mark.parametrize("how", ["kill", "pause"])
def test_a_death_during_an_outage_waits_for_the_lighthouse(cluster, how, seconds):
    a, b, c = cluster.start("a", "b", "c", heartbeat_timeout_ms=700)
    a.await_commit()
    interrupt(cluster, how)
    b.kill()
    time.sleep(seconds)
    resume(cluster, how)
    a.await_commit(contributors=2)
    assert "a is out" not in cluster.lighthouse.log
    assert "c is out" not in cluster.lighthouse.log
    cluster.finish(a, c)
    assert a.last["discarded"] == c.last["discarded"] == 0


def test_a_run_finishes_without_its_lighthouse(cluster):
    a, b = cluster.start("a steps=100 delay_ms=10", "b steps=100")
    a.await_commit()
    cluster.lighthouse.kill()
    assert [a.wait(), b.wait()] == [0, 0]
    assert a.last["event"] == b.last["event"] == "finished"


@pytest.mark.parametrize("min_replicas", [1, 3])
def test_one_history_goes_on_after_a_split_of_two_and_two(hosts, min_replicas):
    workers = hosts.start("a", "b", "c", "d", heartbeat_timeout_ms=700, min_replicas=min_replicas)
    a, _, c, _ = workers
    a.await_commit(contributors=4)
    hosts.network.cut(["lighthouse", "a", "b"], ["c", "d"])
    if min_replicas == 1:
        a.await_commit(contributors=2)
    else:
        a.await_log("waiting for 3 replicas; 2 are here")
    hosts.network.mend()
    c.await_commit(contributors=4)
    assert min(step["contributors"] for step in hosts.finish(*workers)) >= min_replicas


def test_forks_that_both_trained_meet_in_one_history(hosts):
    """Each half reaches a lighthouse in turn, and so goes on by itself."""
    workers = hosts.start("a", "b", "c", "d", heartbeat_timeout_ms=700)
    a, _, c, _ = workers
    a.await_commit(contributors=4)
    hosts.network.cut(["lighthouse", "a", "b"], ["c", "d"])
    a.await_commit(contributors=2)
    hosts.lighthouse.kill()
    hosts.network.cut(["a", "b"], ["lighthouse", "c", "d"])
    hosts.start_lighthouse()
    forks = {worker.await_commit(contributors=2)["tag"] for worker in (c, a)}
    hosts.network.mend()
    for worker in workers:
        worker.await_commit(contributors=4)
    assert len(forks & {step["tag"] for step in hosts.finish(*workers)}) == 1


def test_when_two_cannot_reach_each_other_only_one_is_left_out(hosts):
    a, b, c, d = hosts.start("a", "b", "c", "d", heartbeat_timeout_ms=700)
    a.await_commit(contributors=4)
    hosts.network.cut(["a"], ["b"])
    c.await_commit(contributors=3)
    assert hosts.lighthouse.await_log(r"(\w) is out: its links keep failing")[1] in "ab"
    assert hosts.lighthouse.log.count("is out") == 1
    hosts.network.mend()
    c.await_commit(contributors=4)
    assert min(step["contributors"] for step in hosts.finish(a, b, c, d)) == 3


def test_a_job_that_is_cut_off_from_its_lighthouse_loses_nothing(hosts):
    workers = hosts.start("a", "b", "c", heartbeat_timeout_ms=700)
    workers[0].await_commit()
    hosts.network.cut(["lighthouse"], ["a", "b", "c"])
    time.sleep(2)
    workers[0].await_commit(contributors=3)
    assert "is out" not in hosts.lighthouse.log
    hosts.network.mend()
    hosts.finish(*workers)
    assert all(worker.last["discarded"] == 0 for worker in workers)
