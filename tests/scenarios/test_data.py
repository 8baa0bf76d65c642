"""Which samples go into which step."""


def test_a_thousand_samples_are_each_used_once_at_three_replicas_then_two_then_three(cluster):
    cluster.arguments = ["samples=1000", "delay_ms=20"]
    a, b, c = cluster.start("a", "b", "c fault=kill-compute@10")
    a.await_commit(contributors=2)
    c = cluster.worker("c")
    a.await_commit(step=80, contributors=3)
    history = cluster.finish(a, b, c)
    assert [history[index]["contributors"] for index in (9, 10, -1)] == [3, 2, 3]
    tags = {step["tag"] for step in history}
    shares = [
        event
        for worker in cluster.workers
        for event in worker.commits
        if event["tag"] in tags and event["own"]
    ]
    first_epoch = [event["samples"] for event in shares if event["own"][0] < 143]
    assert sorted(sample for share in first_epoch for sample in share) == list(range(1000))
    assert sorted(map(len, first_epoch)) == [6] + [7] * 142


def test_the_look_ahead_holds_while_the_members_stay(cluster):
    cluster.arguments = ["steps=12"]
    a, b, _ = cluster.start("a", "b", "c fault=kill-compute@5", batches_per_step=5)
    assert [a.wait(), b.wait()] == [0, 0]
    assert [b.commits[step]["ahead"] for step in (0, 6, 10, 11)] == [
        [7, 8, 12, 13],
        [38, 39, 43, 44],
        [58, 59],
        [],
    ]
