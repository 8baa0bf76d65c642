"""Replicas that die, freeze, get stuck or keep failing."""

import signal

import pytest


def assert_step_was_kept(*survivors):
    for survivor in survivors:
        assert survivor.last["discarded"] == 0
        assert "healed to step" not in survivor.log


def test_no_member_is_special(cluster):
    workers = cluster.start("a", "b", "c")
    for turn in range(3):
        workers[turn].await_commit(contributors=3)
        workers[turn].kill()
        workers[turn - 1].await_commit(contributors=2)
        workers[turn] = cluster.worker(workers[turn].name)
    cluster.finish(*workers)
    assert all(worker.last["discarded"] == 0 for worker in cluster.workers)
    assert "falling back" not in cluster.lighthouse.log


@pytest.mark.parametrize("how", ["kill", "stop"])
@pytest.mark.parametrize("point", ["compute", "reduce", "vote", "connect", "replay", "heal"])
def test_survivors_keep_the_step_wherever_a_replica_fails(cluster, how, point):
    cluster.settings = {"heartbeat_timeout_ms": 700}
    cluster.arguments = ["gradient=100000", "ballast=3000000"]
    if point == "heal":
        a, b = cluster.start("a", "b")
        a.await_commit()
        victim = cluster.worker("v", f"fault={how}-heal")
    elif point in ("connect", "replay"):  # These happen in the regroup after another's failure.
        a, b, victim, _ = cluster.start("a", "b", f"v fault={how}-{point}@5", "z fault=kill-reduce@5")
    else:
        a, b, victim = cluster.start("a", "b", f"v fault={how}-{point}@5")
    cluster.lighthouse.await_log(
        "v is out: " + ("its connection closed" if how == "kill" else "it has been silent")
    )
    assert f"fault: {how}-{point}" in victim.log
    a.await_commit(step=8, contributors=2)
    if how == "kill":
        cluster.finish(a, b)
    else:
        victim.signal(signal.SIGCONT)
        victim.await_log("healed to step")
        cluster.finish(a, b, victim)
    assert_step_was_kept(a, b)


def test_the_batches_of_a_lost_replica_come_first_in_the_next_step(cluster):
    a, _, c = cluster.start("a", "b fault=kill-compute@2", "c")
    a.await_commit(step=4)
    history = cluster.finish(a, c)
    assert [step["batches"] for step in history[:5]] == [[0, 1, 2], [3, 4, 5], [6, 8], [7, 9], [10, 11]]


@pytest.mark.parametrize("habit", ["gather", "in_place", "read"])
def test_a_step_that_cannot_be_replayed_is_discarded_without_a_trace(cluster, habit):
    cluster.arguments = [habit]
    a, b, _ = cluster.start("a", "b", "c fault=commit-alone@2", heartbeat_timeout_ms=700)
    a.await_commit(step=3)
    assert cluster.finish(a, b)[2]["batches"] == [6, 7]
    assert a.last["discarded"] == b.last["discarded"] == 1


def test_a_forked_child_does_not_hide_its_parents_death(cluster):
    a, b = cluster.start("a", "b fork", heartbeat_timeout_ms=60000)
    a.await_commit(contributors=2)
    b.kill()
    a.await_commit(contributors=1, patience=3)  # The child lives for longer.
    cluster.finish(a)


@pytest.mark.parametrize("where", ["spin_at", "spin_after"])
def test_a_stuck_training_thread_is_named_and_put_out(cluster, where):
    a, b, c = cluster.start("a", f"b {where}=5", "c", heartbeat_timeout_ms=700, stall_timeout_ms=1000)
    cluster.lighthouse.await_log("b is out: it is stuck in step")
    b.await_log("this replica was put out: it is stuck")
    cluster.finish(a, c)
    assert cluster.lighthouse.log.count("is stuck") == 1
    assert_step_was_kept(a, c)


def test_a_link_that_is_reset_once_is_rebuilt(cluster):
    a, b, c = cluster.start("a", "b fault=reset@5", "c")
    a.await_commit(step=8)
    assert "is out" not in cluster.lighthouse.log
    assert {step["contributors"] for step in cluster.finish(a, b, c)} == {3}
    assert a.last["replays"] >= 1
    assert_step_was_kept(a, b, c)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("fault=break@5", "its links keep failing"), ("veto_from=5", "it keeps vetoing the step")],
)
def test_a_replica_that_fails_every_step_is_put_out_and_told_why(cluster, fault, reason):
    a, b, c = cluster.start(f"a {fault}", "b", "c", heartbeat_timeout_ms=700)
    a.await_log(f"this replica was put out for 700 ms: {reason}")
    a.await_log(f"this replica was put out for 1400 ms: {reason}")
    assert f"a is out: {reason}" in cluster.lighthouse.log
    assert "b is out" not in cluster.lighthouse.log
    assert "c is out" not in cluster.lighthouse.log
    cluster.finish(b, c)


def test_training_waits_below_min_replicas_and_says_so(cluster):
    cluster.settings = {"min_replicas": 2}
    a, b = cluster.start("a", "b")
    a.await_commit()
    b.kill()
    a.await_log("waiting for 2 replicas; 1 is here")
    history = cluster.finish(a, cluster.worker("c"))
    assert {step["contributors"] for step in history} == {2}


def test_a_wait_ends_at_its_deadline_or_when_cancelled(cluster):
    cluster.settings = {"min_replicas": 3, "heartbeat_timeout_ms": 700, "stall_timeout_ms": 700}
    a, b = cluster.worker("a", timeout_ms=1000), cluster.worker("b")
    assert a.wait() == 20
    assert "waited 1000 ms (timeout_ms) for a quorum" in a.log
    b.await_log("waiting for 3 replicas")
    b.signal(signal.SIGINT)
    assert b.wait() == 21


@pytest.mark.unsanitized
def test_a_thousand_regroups_leak_nothing(cluster):
    cluster.arguments = ["veto_once=1", "delay_ms=0"]
    workers = cluster.start("a", "b", "c")
    watched = [*workers, cluster.lighthouse]
    workers[0].await_commit(step=200)
    before = [process.usage() for process in watched]
    workers[0].await_commit(step=workers[0].last["step"] + 1000)
    for old, new in zip(before, [process.usage() for process in watched], strict=True):
        assert new["descriptors"] <= old["descriptors"] + 4  # A regroup may be under way.
        assert new["threads"] <= old["threads"] + 3  # gRPC starts and ends a few of its own.
        assert new["kib"] <= old["kib"] + 512
    cluster.finish(*workers)
    assert cluster.lighthouse.log.count("starts with") > 1200
