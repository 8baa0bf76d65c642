"""Replicas whose state silently differs."""

import json
import signal

import pytest


def assert_all_agree_again(cluster, workers):
    """Between the flip and the audit one hash was wrong, so only later steps are compared."""
    step = max(
        worker.await_commit(contributors=len(workers) // (1 + workers[-1].rank))["step"] for worker in workers
    )
    for worker in workers:
        worker.await_commit(step)
    found = {
        (worker.rank, event["hash"])
        for worker in workers
        for event in worker.commits
        if event["step"] == step
    }
    assert len(found) == 1 + workers[-1].rank
    assert cluster.lighthouse.log.count("differs") == 1


@pytest.mark.parametrize("victim", "abc")
def test_a_flipped_bit_is_found_named_and_healed_from_the_majority(cluster, victim):
    workers = cluster.start(*(f"{name} flip_at=20" if name == victim else name for name in "abc"))
    cluster.lighthouse.await_log(f"the state of {victim} differs at step .* which is with the majority")
    workers["abc".index(victim)].await_log("healed to step")
    assert_all_agree_again(cluster, workers)
    assert sum("healed to step" in worker.log for worker in workers) == 1


def test_a_flip_in_one_rank_heals_that_replica(cluster):
    cluster.settings = {"start_replicas": 3}
    workers = [*cluster.ranks("a", 2), *cluster.ranks("b", 2), cluster.worker("c", RANK=0, WORLD_SIZE=2)]
    workers.append(cluster.worker("c", "flip_at=20", RANK=1, WORLD_SIZE=2))
    cluster.lighthouse.await_log("the state of c differs in rank 1")
    workers[-1].await_log("healed to step")
    assert_all_agree_again(cluster, workers)


def test_of_two_replicas_the_older_is_believed_and_the_log_says_that_this_is_a_guess(cluster):
    (b,) = cluster.start("b")
    b.await_commit()
    a = cluster.worker("a", f"flip_at={b.last['step'] + 500}")
    a.await_log("the state of a differs .* from that of b, which has run longest; there is no majority")
    a.await_log(r"(?s)differs.*healed to step")
    assert_all_agree_again(cluster, [a, b])


def test_a_joiner_that_loads_its_state_wrongly_never_commits(cluster):
    cluster.settings = {"heartbeat_timeout_ms": 700}
    cluster.arguments = ["adam"]
    (a,) = cluster.start("a")
    a.await_commit(step=3)
    b = cluster.worker("b", "forgetful")
    b.await_log("put out for 700 ms: its state differs from the others' again")
    a.await_commit()
    assert not b.commits


def test_the_run_does_not_end_on_a_state_that_differs(cluster):
    cluster.arguments = ["steps=10", "ballast=50000000"]  # So large that no audit is due by the clock.
    workers = cluster.start("a", "b", "c flip_at=8")
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert "the state of c differs at step 9" in cluster.lighthouse.log
    assert len({worker.last["hash"] for worker in workers if worker.last["event"] == "finished"}) == 1


def test_a_state_that_is_known_to_differ_is_not_saved(cluster, tmp_path):
    """The writer's state is wrong, and it is made to leave as the last holder."""
    cluster.settings = {"checkpoint_dir": tmp_path / "store", "min_replicas": 3}
    a, b, c = cluster.start("a", "b", "c flip_at=200")
    a.await_commit()
    cluster.lighthouse.kill()
    c.await_log("the replicas' states differ")
    c.signal(signal.SIGTERM)
    assert c.wait() == 23
    assert "is not saved, because the replicas' states differed" in c.log
    assert not list((tmp_path / "store").iterdir())


def test_a_fresh_checkpoint_follows_a_divergence(cluster, tmp_path):
    a, _, c = cluster.start("a", "b", "c flip_at=20", checkpoint_dir=tmp_path / "store")
    found_at = int(cluster.lighthouse.await_log(r"differs at step (\d+)")[1])
    a.await_(lambda: any("saved step" in worker.log for worker in cluster.workers), "a checkpoint")
    checkpoints = json.loads(
        cluster.convoy("checkpoint", "verify", "--json", str(tmp_path / "store")).stdout
    )["checkpoints"]
    # There are two if the others save one before c is back.
    assert min(checkpoint["step"] for checkpoint in checkpoints) > found_at
    c.await_commit(found_at + 5)
    # None, if c is out before the others have counted the vote.
    assert cluster.lighthouse.log.count("discarded: the states differ") <= 1


def test_the_audit_can_be_switched_off(cluster):
    workers = cluster.start("a steps=50", "b steps=50 flip_at=5", skip_audit=1)
    assert [worker.wait() for worker in workers] == [0, 0]
    assert workers[0].last["hash"] != workers[1].last["hash"]
