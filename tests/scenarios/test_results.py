"""What a committed step holds. The worker checks every result against the step's batches."""

import signal

import pytest


def test_replicas_are_equal_before_the_first_step(cluster):
    workers = cluster.start("a", "b", "c")  # Each draws its own random weights.
    cluster.finish(*workers)
    firsts = [worker.events[0] for worker in workers]
    assert [(event["event"], event["step"]) for event in firsts] == [("begin", 0)] * 3
    assert len({event["hash"] for event in firsts}) == 1


@pytest.mark.parametrize("weights", ["tokens=0", "tokens=1"])
def test_reductions_are_exact_at_three_at_two_and_with_one_healing(cluster, weights):
    cluster.arguments = ["extremes", weights]
    a, b, c = cluster.start("a", "b", "c")
    a.await_commit(contributors=3)
    c.kill()
    a.await_commit(contributors=2)
    c = cluster.worker("c")
    cluster.finish(a, b, c)
    assert c.commits[0]["contributors"] == 2
    assert c.commits[1]["contributors"] == 3


def test_a_spare_changes_no_reduction(cluster):
    cluster.arguments = ["extremes"]
    history = cluster.finish(*cluster.start("a", "b", "c", max_replicas=2))
    assert {step["contributors"] for step in history} == {2}


def test_nobody_applies_an_aborted_result_that_one_back_end_calls_whole(cluster):
    cluster.arguments = ["gradient=2000000"]
    a, b, c = cluster.start("a fault=lie", "b", "c fault=stop-reduce@3")
    c.await_stopped()
    cluster.lighthouse.signal(
        signal.SIGSTOP
    )  # So that the back end sees the failure before the manager does.
    c.kill()
    a.await_log("fault: lie")
    cluster.lighthouse.signal(signal.SIGCONT)
    assert cluster.finish(a, b)[3]["contributors"] == 2


def test_a_replica_that_committed_another_step_under_the_same_number_heals(cluster):
    cluster.settings = {"batches_per_step": 6, "heartbeat_timeout_ms": 700}
    cluster.arguments = ["delay_ms=300"]
    a, b, c = cluster.start("a fault=commit-alone@2", "b", "c")
    b.await_(lambda: b.events and b.last["discarded"], "trying the step again without a")
    a.signal(signal.SIGCONT)
    a.await_log("healed to step")
    history = cluster.finish(b, c, a)
    assert a.commits[2]["step"] == 2
    assert a.commits[2]["tag"] != history[2]["tag"] == b.commits[2]["tag"]


def test_a_fixed_global_batch_is_the_same_through_failures(cluster):
    cluster.settings = {"batches_per_step": 5}
    a, b, c = cluster.start("a", "b", "c fault=kill-compute@5")
    c.wait()
    history = cluster.finish(a, b, cluster.worker("c"))
    assert [step["batches"] for step in history] == [
        list(range(5 * i, 5 * i + 5)) for i in range(len(history))
    ]


def test_every_replica_discards_a_step_that_one_vetoes(cluster):
    cluster.arguments = ["steps=12"]
    workers = cluster.start("a", "b veto_once=4", "c")
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert [worker.last["discarded"] for worker in workers] == [3, 3, 3]
    history = cluster.history(workers[0].last)
    assert [batch for step in history for batch in step["batches"]] == list(range(36))


def test_endless_discarding_ends_in_an_error_that_gives_the_reason(cluster):
    cluster.arguments = ["bad_batch=7"]
    for worker in cluster.start("a", "b", "c", max_discards=12):
        assert worker.wait() == 24
        assert (
            "step 2 was discarded 12 times in a row (max_discards); this replica vetoed it: the mean is not"
            in worker.log
        )


def test_a_batch_that_always_fails_can_be_skipped(cluster):
    cluster.arguments = ["bad_batch=7", "skip_after=3", "steps=6"]
    a, b, c = cluster.start("a", "b", "c")
    assert [a.wait(), b.wait(), c.wait()] == [0, 0, 0]
    assert a.last["discarded"] == 3
    assert "skipping batch 7" in b.log
    assert cluster.history(a.last)[2]["batches"] == [6, 7, 8]
