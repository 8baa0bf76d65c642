"""Replicas of several ranks. In every step the worker checks that its ranks are in the same attempt."""

import signal

import pytest


def start_pairs(cluster, *names):
    return [cluster.ranks(name, 2, start_replicas=len(names)) for name in names]


def test_all_shards_of_a_slow_heal_come_from_one_step(cluster):
    cluster.arguments = ["ballast=2000000"]
    (a,) = start_pairs(cluster, "a")
    a[0].await_commit(step=5)
    b = [
        cluster.worker("b", RANK=0, WORLD_SIZE=2),
        cluster.worker("b", "fault=throttle", RANK=1, WORLD_SIZE=2),
    ]
    cluster.finish(*a, *b)
    step = b[0].events[0]["step"]
    for rank in range(2):
        assert b[rank].events[0]["step"] == step
        assert b[rank].events[0]["hash"] == a[rank].commits[step - 1]["hash"]
    assert b[0].events[0]["hash"] != b[1].events[0]["hash"]


def test_no_rank_applies_a_heal_that_failed_for_another(cluster):
    b = cluster.ranks("b", 2)
    b[0].await_commit()
    a = [cluster.worker("a", RANK=0, WORLD_SIZE=2), cluster.worker("a", "fault=flip", RANK=1, WORLD_SIZE=2)]
    a[0].await_commit()
    c = cluster.ranks("c", 2)
    cluster.finish(*a, *b, *c)
    assert "the heal from a failed" in c[1].log
    assert [rank.last["heals"] for rank in c] == [1, 1]


@pytest.mark.parametrize("point", ["compute", "reduce", "vote"])
def test_when_one_rank_dies_its_siblings_exit_and_the_others_keep_the_step(cluster, point):
    cluster.settings = {"start_replicas": 3}
    a, b = cluster.ranks("a", 2), cluster.ranks("b", 2)
    sibling = cluster.worker("c", RANK=0, WORLD_SIZE=2)
    cluster.worker("c", f"fault=kill-{point}@5", RANK=1, WORLD_SIZE=2)
    assert sibling.wait() == 24
    assert "rank 1" in sibling.log.splitlines()[-1]
    cluster.finish(*a, *b, *cluster.ranks("c", 2))
    assert [rank.last["discarded"] for rank in a + b] == [0] * 4


def test_a_replica_with_one_frozen_rank_is_put_out_and_heals_whole(cluster):
    cluster.settings = {"heartbeat_timeout_ms": 700}
    a, b = start_pairs(cluster, "a", "b")
    a[0].await_commit(contributors=2)
    b[1].signal(signal.SIGSTOP)
    a[0].await_commit(step=a[0].await_commit(contributors=1)["step"] + 3)
    b[1].signal(signal.SIGCONT)
    b[0].await_log("healed to step")
    cluster.finish(*a, *b)


def test_one_rank_asking_to_leave_takes_the_whole_replica_along(cluster):
    a, b = start_pairs(cluster, "a", "b")
    a[0].await_commit(contributors=2)
    b[1].signal(signal.SIGTERM)
    assert [rank.wait() for rank in b] == [0, 0]
    assert [(rank.last["event"], rank.last["step"]) for rank in b] == [("left", b[0].last["step"])] * 2
    cluster.finish(*a)


def test_slurms_variables_give_the_rank(cluster):
    ranks = [cluster.worker("a", "steps=3", SLURM_PROCID=rank, SLURM_STEP_NUM_TASKS=2) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert ranks[0].last["tag"] == ranks[1].last["tag"]
    assert ranks[0].last["hash"] != ranks[1].last["hash"]
