"""Sharded, pipelined replicas in real processes."""

import ctypes
import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import schedules
from tests.support.cluster import BIN, BUILD, environment

DATA, DOUBLES = Path("/usr/share/datasets/fashion-mnist"), BUILD / "doubles"
on_gpu = pytest.param("nccl", marks=pytest.mark.skipif(not DOUBLES.exists(), reason="built without NCCL"))


def start(cluster, name, ranks, command, **settings):
    settings = dict(lighthouse=cluster.address, replica=name, WORLD_SIZE=ranks, OMP_NUM_THREADS=1, **settings)
    return [cluster.spawn(name, command, RANK=rank, **settings) for rank in range(ranks)]


@pytest.mark.parametrize("backend", ["socket", on_gpu])
def test_every_value_arrives_in_uneven_buckets_and_after_discarded_steps(cluster, backend):
    command = [BIN / "pipeline-worker", *["cuda"] * (backend == "nccl")]
    ranks = start(cluster, "a", 6, command, backend=backend, LD_LIBRARY_PATH=DOUBLES, TMPDIR=cluster.folder)
    assert [rank.wait() for rank in ranks] == [0] * 6


def export(cluster, store):
    done = cluster.convoy("checkpoint", "export", str(store), f"{store}.safetensors")
    assert done.returncode == 0, done.stderr
    return load_file(f"{store}.safetensors")


def train_unsharded(steps, batches_per_step):
    """The example's model and update in NumPy and f64, with nothing sharded and no microbatches."""
    from convoy._native import ffi, lib

    images = np.frombuffer(
        gzip.decompress((DATA / "train-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    ).reshape(-1, 784)
    labels = np.frombuffer(
        gzip.decompress((DATA / "train-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8
    )
    libc, sizes, state = ctypes.CDLL(None), [784, *[101] * 7, 10], {}
    libc.drand48.restype = ctypes.c_double
    for layer in range(8):
        libc.srand48(ctypes.c_long(layer))
        draws = np.array([libc.drand48() for _ in range(sizes[layer] * sizes[layer + 1])])
        state[f"layers.{layer}.weight"] = (2 * draws.reshape(-1, sizes[layer]) - 1) * np.sqrt(
            6 / sizes[layer]
        )
        state[f"layers.{layer}.bias"] = np.zeros(sizes[layer + 1])
    sampler, drawn = ffi.new("convoy_sampler *", (60000, 120, 1)), ffi.new("uint64_t[120]")
    for step in range(steps):
        batches = range(step * batches_per_step, (step + 1) * batches_per_step)
        samples = [
            sample
            for batch in batches
            for sample in drawn[0 : lib.convoy_batch_samples(sampler, batch, drawn)]
        ]
        values = [(images[samples] - 73.0) / 90]
        for layer in range(8):
            scores = values[-1] @ state[f"layers.{layer}.weight"].T + state[f"layers.{layer}.bias"]
            values.append(np.maximum(scores, 0))
        change = (np.exp(scores) / np.exp(scores).sum(1, keepdims=True) - np.eye(10)[labels[samples]]) / len(
            samples
        )
        for layer in reversed(range(8)):
            gradients = {"weight": change.T @ values[layer], "bias": change.sum(0)}
            change = change @ state[f"layers.{layer}.weight"] * (values[layer] > 0)
            for kind, gradient in gradients.items():
                name = f"layers.{layer}.{kind}"
                state[f"momentum/{name}"] = 0.9 * state.get(f"momentum/{name}", 0) + gradient
                state[name] -= 0.02 * (1 - step / steps) * state[f"momentum/{name}"]
    return state


@pytest.mark.unsanitized
@pytest.mark.parametrize("schedule", ["Interleaved1F1B", "LoopedBFS", "random.csv"])
def test_two_replicas_of_four_ranks_match_one_unsharded_process(cluster, schedule):
    if schedule.endswith("csv"):
        (schedule := cluster.folder / schedule).write_text(schedules.as_csv(schedules.draw(1, 2, 8, 4)))
    command = [
        BIN / "train-pipelined",
        "--steps",
        3,
        "--shards",
        2,
        "--schedule",
        schedule,
        "--max-active-stages",
        2,
    ]
    settings = dict(checkpoint_dir=cluster.folder / "store", batches_per_step=4, start_replicas=2)
    ranks = start(cluster, "a", 4, command, **settings) + start(cluster, "b", 4, command, **settings)
    assert [rank.wait() for rank in ranks] == [0] * 8
    assert "starts with 2 replicas" in cluster.lighthouse.log
    ours, expected = export(cluster, cluster.folder / "store"), train_unsharded(3, 4)
    assert ours.keys() == expected.keys()
    print(max(np.abs(ours[name] - expected[name]).max() for name in ours))
    for name in ours:
        np.testing.assert_allclose(ours[name], expected[name], rtol=0, atol=2e-6, err_msg=name)
    assert (
        "exists"
        in cluster.convoy(
            "checkpoint", "export", str(cluster.folder / "store"), f"{cluster.folder}/store.safetensors"
        ).stderr
    )


@pytest.mark.unsanitized
def test_the_job_goes_on_through_the_kill_of_one_rank_and_each_rank_heals(cluster):
    command = [BIN / "train-pipelined", "--steps", 10**6, "--shards", 2, "--width", 33]
    a, b = (start(cluster, name, 4, command, start_replicas=2) for name in "ab")

    def await_line(rank, ending):
        seen = len(rank.out_path.read_text())
        rank.await_(lambda: ending in rank.out_path.read_text()[seen:], ending)

    await_line(b[2], "with 2 replicas")
    b[1].kill()
    assert [rank.wait() for rank in b] == [24, -9, 24, 24]
    await_line(a[2], "with 1 replicas")
    b = start(cluster, "b", 4, command)
    await_line(b[2], "with 2 replicas")
    assert all("healed to step" in rank.log for rank in b)
    assert "differs" not in cluster.lighthouse.log  # The first step after a heal is audited.
    assert float(b[2].out_path.read_text().split()[3]) < 1


@pytest.mark.unsanitized
def test_peak_memory_follows_max_active_stages():
    def peak_mib(active):
        command = [
            BIN / "train-pipelined",
            "--steps",
            "2",
            "--width",
            "2048",
            "--max-active-stages",
            str(active),
        ]
        # A child of this process would start out with its peak.
        script = (
            "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]);"
            " print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        return (
            int(
                subprocess.check_output(
                    [sys.executable, "-c", script, *command], env=environment(OMP_NUM_THREADS=1)
                )
            )
            / 1024
        )

    peaks = [peak_mib(active) for active in (1, 2, 4)]
    print(peaks)
    assert np.diff(peaks) == pytest.approx([16, 32], abs=5)  # A layer has 16 MiB.
