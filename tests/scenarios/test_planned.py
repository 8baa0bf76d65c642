"""Leaving, spares, and the end of a run."""

import signal

import pytest

from tests.support.cluster import wait_until


@pytest.mark.parametrize("way", ["signal", "drain"])
def test_a_planned_leave_loses_nothing(cluster, way):
    cluster.arguments = ["in_place"]  # A step could not be replayed.
    a, b, c = cluster.start("a", "b", "c")
    a.await_commit(contributors=3)
    if way == "signal":
        b.signal(signal.SIGTERM)
    else:
        assert cluster.convoy("drain", "b").stdout == "b has left.\n"
    assert b.wait() == 0
    assert b.last["event"] == "left"
    assert cluster.states()["b"] == "left"
    batches = [batch for step in cluster.finish(a, c) for batch in step["batches"]]
    assert batches == list(range(len(batches)))
    assert (a.last["discarded"], a.last["replays"]) == (0, 0)


def test_the_last_holder_hands_its_state_over_before_it_leaves(cluster):
    (a,) = cluster.start("a hold_ms=60000 delay_ms=100")
    a.await_commit(step=1)
    b = cluster.worker("b")
    wait_until(lambda: cluster.states().get("b") == "joining", "b to wait")
    a.await_commit(step=a.last["step"] + 2)
    a.signal(signal.SIGTERM)
    assert a.wait() == 0
    assert cluster.finish(b)[a.last["step"] - 1]["tag"] == a.last["tag"]


def test_a_spare_steps_in_at_once(cluster):
    a, b, c = cluster.start("a", "b", "c", max_replicas=2)
    a.await_commit()
    wait_until(
        lambda: cluster.states() == {"a": "training", "b": "training", "c": "spare"}, "c to be a spare"
    )
    a.kill()
    history = cluster.finish(b, c)
    assert sum(step["contributors"] != 2 for step in history) <= 1
    assert "healed to step" not in c.log


@pytest.mark.parametrize("point", ["compute", "reduce", "vote"])
def test_a_death_in_the_last_step_leaves_the_rest_to_finish_and_nobody_starts_over(cluster, point):
    cluster.arguments = ["steps=10"]
    a, b, c = cluster.start("a", f"b fault=kill-{point}@9", "c")
    assert [a.wait(), b.wait(), c.wait()] == [0, -signal.SIGKILL, 0]
    assert (a.last["event"], a.last["step"], a.last["hash"]) == ("finished", 10, c.last["hash"])
    assert c.last["event"] == "finished"
    late = cluster.worker("b")
    assert late.wait() == 0
    assert [event["event"] for event in late.events] == ["late"]
    assert "the run has finished without this replica" in late.log


def test_a_replica_that_is_restarted_in_the_last_step_is_late(cluster):
    cluster.arguments = ["steps=3"]
    a, b = cluster.start("a fault=stop-compute@2", "b fault=kill-compute@1", heartbeat_timeout_ms=60000)
    a.await_stopped()
    b.wait()
    b = cluster.worker("b", heartbeat_timeout_ms=60000)
    wait_until(lambda: cluster.states()["b"] == "joining", "b to wait")
    a.signal(signal.SIGCONT)
    assert [a.wait(), b.wait()] == [0, 0]
    assert [a.last["event"], b.last["event"], b.commits] == ["finished", "late", []]


def test_a_replica_that_wakes_after_the_end_is_late(cluster):
    cluster.arguments = ["steps=10"]
    a, b = cluster.start("a", "b fault=stop-compute@5", heartbeat_timeout_ms=700)
    assert a.wait() == 0
    b.signal(signal.SIGCONT)
    assert b.wait() == 0
    assert (b.last["event"], b.last["step"]) == ("late", 5)


def test_a_finished_job_can_be_run_again_under_the_same_names(cluster):
    cluster.arguments = ["steps=5"]
    runs = set()
    for _ in range(2):
        for worker in cluster.start("a", "b"):
            assert worker.wait() == 0
            assert (worker.last["event"], len(worker.commits)) == ("finished", 5)
            runs.add(worker.last["tag"].split("-")[0])
    assert len(runs) == 2
