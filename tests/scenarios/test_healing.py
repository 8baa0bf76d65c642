"""Joiners, and heals that go wrong."""

import signal

import pytest


def test_a_fresh_optimizer_gets_the_moments_of_its_source(cluster):
    cluster.arguments = ["adam"]
    (a,) = cluster.start("a")
    a.await_commit(step=50)
    b = cluster.worker("b")
    cluster.finish(a, b)
    first = b.events[0]  # The hash covers the moments, which b had not allocated.
    assert first["step"] > 50
    assert first["hash"] == a.commits[first["step"] - 1]["hash"]


def test_joining_with_nothing_tracked_is_an_error(cluster):
    (a,) = cluster.start("a")
    b = cluster.worker("b", "untracked")
    assert b.wait() == 16
    assert "no state is tracked" in b.log
    cluster.finish(a)


@pytest.mark.parametrize("fault", ["flip", "short", "kill-serve", "stop-serve"])
def test_a_bad_transfer_is_refused_and_fetched_elsewhere(cluster, fault):
    cluster.settings = {"heartbeat_timeout_ms": 700}
    cluster.arguments = ["ballast=3000000"]
    (b,) = cluster.start("b")
    b.await_commit()
    a = cluster.worker("a", f"fault={fault}")
    a.await_commit()
    c = cluster.worker("c")
    c.await_log("the heal from a failed")
    c.await_log("healed to step .* from b")
    cluster.finish(b, c)
    assert b.last["discarded"] == 0


@pytest.mark.unsanitized
def test_a_hundred_bad_transfers_leave_the_sources_memory_flat(cluster):
    cluster.arguments = ["ballast=3000000"]
    (b,) = cluster.start("b")
    b.await_commit()
    a = cluster.worker("a", "fault=flip")
    a.await_commit()
    usages = []
    for _ in range(105):
        c = cluster.worker("c")
        c.await_commit(contributors=3)
        assert "the heal from a failed" in c.log
        usages.append([a.usage(), b.usage()])
        c.kill()
    for old, new in zip(usages[4], usages[-1], strict=True):
        assert new["kib"] <= old["kib"] + 1024
        assert new["descriptors"] <= old["descriptors"] + 2
        assert new["threads"] <= old["threads"] + 2
    cluster.finish(a, b)


def test_a_heal_that_outlasts_every_timeout_finishes(cluster):
    cluster.settings = {"heartbeat_timeout_ms": 600, "stall_timeout_ms": 800, "timeout_ms": 1500}
    cluster.arguments = ["ballast=8000000", "delay_ms=50"]
    a, b = cluster.start("a", "b")
    a.await_commit()
    c = cluster.worker("c", "fault=throttle")
    c.await_commit()
    assert "is out" not in cluster.lighthouse.log
    cluster.finish(a, b, c)
    assert c.last["heal_ms"] > 3000
    assert "healing: " in c.log


def test_when_the_only_holder_dies_in_a_heal_the_other_falls_back_to_its_own_state(cluster):
    cluster.settings = {"heartbeat_timeout_ms": 700}
    cluster.arguments = ["ballast=3000000"]
    b, a = cluster.start("b fault=kill-serve@6", "a fault=stop-compute@5")
    a.await_stopped()
    b.await_commit(step=20)
    a.signal(signal.SIGCONT)
    assert b.wait() == -signal.SIGKILL
    a.await_log(r"falling back from step \d+ to step 5")
    assert "falling back" in cluster.lighthouse.log
    history = cluster.finish(a)
    assert history[5]["parent"] == a.commits[4]["tag"]
    assert a.last["heals"] == 0


def test_a_job_can_hold_joiners_back(cluster):
    (a,) = cluster.start("a hold_ms=2500")
    held_from = a.await_commit()["time"]
    b = cluster.worker("b")
    cluster.finish(a, b)
    assert b.events[0]["time"] > held_from + 1


@pytest.mark.parametrize(
    ("oddity", "words"),
    [
        ("gradient=999", ["f32[999]", "f32[1000]"]),
        ("odd_type", ["i32[1000]", "f32[1000]"]),
        ("odd_order", ["(sum) of f64[1]", "(mean) of f32[1000]"]),
        ("ballast=5", ['tracks "ballast" as u8[5]', "has u8[16384]"]),
    ],
)
@pytest.mark.parametrize("running", [["b"], ["b", "c"]])
def test_a_wrong_joiner_is_told_both_sides_and_harms_nobody(cluster, running, oddity, words):
    cluster.arguments = ["extremes"]
    workers = cluster.start(*running)
    workers[0].await_commit()
    odd = cluster.worker("a-wrong-one", oddity)
    assert odd.wait() == 17
    error = odd.log.splitlines()[-1]
    assert all(word in error for word in [*words, "a-wrong-one"])
    cluster.finish(*workers)
    assert [worker.last["discarded"] for worker in workers] == [0] * len(running)
