"""The examples, and programs outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.cluster import BIN, BUILD, ROOT, environment, wait_until


def run(*command, **options):
    options.setdefault("env", environment())
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def json_lines(text):
    return [json.loads(line) for line in re.findall(r"\{.*", text)]


def final_state(folder):
    return load_file(max(folder.iterdir()) / "rank-0.safetensors")


def test_three_replicas_match_one_process(tmp_path):
    trainer = [BIN / "train-fashion", "--steps", 20, "--json"]
    alone = run(
        *trainer,
        "--batches-per-step",
        3,
        env=environment(OMP_NUM_THREADS=1, checkpoint_dir=tmp_path / "alone"),
    )
    together = run(
        BIN / "convoy",
        "run",
        "--replicas",
        3,
        "--",
        *trainer,
        env=environment(checkpoint_dir=tmp_path / "together"),
    )
    lines = [json.loads(line) for line in re.findall(r"\[replica-1\] (.*)", together)]
    assert [line.get("batches") for line in lines] == [line.get("batches") for line in json_lines(alone)]
    assert list(lines[12]) == ["step", "tag", "contributors", "batches", "state_hash"]
    assert (lines[12]["step"], lines[12]["contributors"], lines[12]["batches"]) == (12, 3, [36, 37, 38])
    assert lines[-1]["test_accuracy"] > 0.6
    states = [final_state(tmp_path / name) for name in ("alone", "together")]
    assert states[0]["hidden.weight"].shape == (256, 784)
    for name, tensor in states[0].items():
        np.testing.assert_allclose(tensor, states[1][name], rtol=0, atol=1e-6)


@pytest.mark.unsanitized
def test_ten_kills_and_a_total_restart_do_not_change_what_is_learned(cluster, tmp_path):
    trainer = [BIN / "train-fashion", "--steps", 150, "--batches-per-step", 4, "--json", "--loss"]
    unbroken = json_lines(run(*trainer, env=environment(OMP_NUM_THREADS=1)))

    def start(name):
        settings = dict(
            lighthouse=cluster.address, replica=name, checkpoint_dir=tmp_path / "store", checkpoint_every=10
        )
        # The run must outlast ten starts, each of which unpacks the data: 3 s on a busy machine.
        return cluster.spawn(name, [*trainer, "--step-delay-ms", 250], OMP_NUM_THREADS=1, **settings)

    trainers = [start(name) for name in "abc"]
    for turn in range(11):
        for trainer_process in trainers:
            trainer_process.await_(lambda process=trainer_process: len(process.events) > 1, "two steps")
        if turn == 6:
            wait_until(lambda: any("saved step" in process.log for process in cluster.processes), "a save")
        victims = range(3) if turn == 6 else [turn % 3]
        for place in victims:
            trainers[place].kill()
        for place in victims:
            trainers[place] = start("abc"[place])
    assert [process.popen.wait(90) for process in trainers] == [0, 0, 0]
    assert sum("resumed at step" in process.log for process in cluster.processes) == 1
    steps = [event for process in cluster.processes for event in process.events if "step" in event]
    assert {event["step"] for event in steps} == set(range(150))
    assert all(event["batches"] == unbroken[event["step"]]["batches"] for event in steps)
    worst = max(abs(event["loss"] - unbroken[event["step"]]["loss"]) for event in steps)
    print("largest difference in loss:", worst)
    # Sums round differently as the shares change, which now and then tips a ReLU. That is seen as up to 5e-6,
    # with no hard bound, while the losses of neighbouring steps differ by about 0.05.
    assert worst < 1e-3


def test_weights_that_python_wrote_are_read(tmp_path):
    """With output weights of zero, the first step leaves the hidden ones as they were loaded."""
    random = np.random.default_rng(1)
    weights = {
        "output.weight": np.zeros((10, 256), np.float32),
        "hidden.weight": random.random((256, 784), np.float32),
    }
    save_file(weights, tmp_path / "weights.safetensors", metadata={"by": "python"})
    trainer = [BIN / "train-fashion", "--steps", "1", "--weights", tmp_path / "weights.safetensors"]
    run(*trainer, env=environment(checkpoint_dir=tmp_path / "store"))
    np.testing.assert_array_equal(final_state(tmp_path / "store")["hidden.weight"], weights["hidden.weight"])
    assert "f32[256, 784]" in run(BIN / "convoy", "checkpoint", "show", tmp_path / "weights.safetensors")

    for tensors, message in [
        (
            {"hidden.weight": weights["hidden.weight"].T.copy()},
            'tracks "hidden.weight" as f32[256, 784], but',
        ),
        (
            {"third.weight": np.zeros(3, np.float32)},
            'has "third.weight" as f32[3], but this program does not track it',
        ),
        ({"hidden.bias": np.zeros(256, np.int16)}, "I16, a type that Convoy does not know"),
    ]:
        save_file(tensors, tmp_path / "weights.safetensors")
        result = subprocess.run(trainer, env=environment(), capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (1, "")
        assert message in result.stderr


def test_a_missing_or_damaged_data_set_is_named(tmp_path):
    command = [BIN / "train-fashion", "--data", tmp_path]
    assert "install dataset-fashion-mnist" in subprocess.run(command, capture_output=True, text=True).stderr
    (tmp_path / "train-images-idx3-ubyte.gz").write_text("<html>")
    assert (
        "does not hold Fashion-MNIST images" in subprocess.run(command, capture_output=True, text=True).stderr
    )


@pytest.mark.unsanitized
def test_the_demo_trains_through_a_kill():
    output = run(sys.executable, ROOT / "examples/demo.py")
    assert float(re.search(r"Test accuracy +([\d.]+)%", output)[1]) >= 85
    assert re.search(r"State hashes +equal", output)
    assert re.search(r"Survivors stalled +[\d.]+ ms", output)
    assert re.search(r"Heal took +[\d.]+ ms", output)


def test_the_readme_shows_the_example_as_it_is():
    (shown,) = re.findall(r"```c\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert shown in (ROOT / "examples/minimal.c").read_text()


@pytest.mark.unsanitized
@pytest.mark.parametrize("way", ["pkg-config", "cmake"])
def test_a_program_outside_the_checkout_builds_and_trains(tmp_path, way):
    prefix = tmp_path / "prefix"
    run("cmake", "--install", BUILD, "--prefix", prefix)
    shutil.copy(ROOT / "examples/minimal.c", tmp_path / "train.c")
    manual = (ROOT / "docs/library.md").read_text()
    if way == "pkg-config":
        command = re.search(r"^cc .*", manual, re.M)[0]
        folder = next(prefix.glob("**/pkgconfig"))
        run("sh", "-c", command, cwd=tmp_path, env={**os.environ, "PKG_CONFIG_PATH": str(folder)})
    else:
        (tmp_path / "CMakeLists.txt").write_text(re.search(r"```cmake\n(.*?)```", manual, re.S)[1])
        run("cmake", ".", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
        run("cmake", "--build", ".", cwd=tmp_path)
    assert str(prefix) in run("ldd", tmp_path / "train")
    assert (
        run(prefix / "bin/convoy", "run", "--replicas", 2, "--", tmp_path / "train").count("weight 3.000")
        == 2
    )


@pytest.mark.unsanitized
def test_the_library_exports_its_api_and_nothing_else():
    exported = re.findall(r" [TDBRWV] (\w+)", run("nm", "-D", "--defined-only", BUILD / "lib/libconvoy.so"))
    headers = "".join(path.read_text() for path in (ROOT / "include/convoy").iterdir())
    assert set(exported) == set(re.findall(r"^(?!typedef)\w[\w ]* \*?(convoy_\w+)\(", headers, re.M))
