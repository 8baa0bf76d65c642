import re
import subprocess

import pytest

from tests.support.cluster import BIN, BUILD, environment

DOUBLES = BUILD / "doubles"
on_gpu = pytest.param("nccl", marks=pytest.mark.skipif(not DOUBLES.exists(), reason="built without NCCL"))


@pytest.mark.parametrize("backend", ["socket", "gloo", on_gpu])
def test_a_replica_that_dies_in_mid_round_rejoins_between_fragments(cluster, backend):
    def start(name):
        command = [BIN / "diloco-worker", *["cuda"] * (backend == "nccl")]
        settings = dict(backend=backend, start_replicas=3, LD_LIBRARY_PATH=DOUBLES, TMPDIR=cluster.folder)
        cluster.workers.append(
            cluster.spawn(name, command, lighthouse=cluster.address, replica=name, **settings)
        )
        return cluster.workers[-1]

    a, b, c = map(start, "abc")
    c.await_commit(17, contributors=3)
    c.kill()
    a.await_commit(contributors=2)
    c = start("c")
    step = c.await_commit(contributors=3)["step"] + 30
    for worker in (a, b, c):
        worker.await_commit(step)
    cluster.check_one_state()  # The global weights and the outer momentum, by tag.
    assert (
        len({event["tag"] for worker in (a, b, c) for event in worker.commits if event["step"] == step}) == 1
    )
    assert a.last["discarded"] == 0 and [event["step"] for event in a.commits[:step]] == list(range(step))
    assert 0 < c.last["weight"] < 8
    batches = [event["batch"] for worker in (a, b, c) for event in worker.commits]
    assert len(set(batches)) == len(batches)
    assert [event["ahead"] for event in a.commits[:10]] == [event["batch"] for event in a.commits[1:11]]


@pytest.mark.unsanitized
def test_fashion_mnist_under_diloco_with_8_bits_and_kills_is_as_accurate():
    def accuracy(launch, *options):
        command = [
            BIN / "convoy",
            "run",
            "--replicas",
            "3",
            *launch,
            "--",
            BIN / "train-fashion",
            "--steps",
            "2000",
            *options,
        ]
        done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
        (result,) = set(re.findall(r"test accuracy (\S+)", done.stdout))
        return float(result), done.stderr + done.stdout

    synchronous, _ = accuracy([])
    apart, log = accuracy(
        ["--kill-every", "1"], "--sync-every", "50", "--compression", "int8", "--step-delay-ms", "2"
    )
    print(synchronous, apart)
    assert "healed to step" in log and apart > synchronous - 0.01
