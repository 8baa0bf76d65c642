"""The examples, and programs outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.cluster import BIN, BUILD, ROOT, environment


def run(*command, **options):
    options.setdefault("env", environment())
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def test_three_replicas_match_one_process(tmp_path):
    trainer = [BIN / "train-fashion", "--steps", 20, "--json", "--save"]
    alone = run(*trainer, tmp_path / "alone", "--batches-per-step", 3, env=environment(OMP_NUM_THREADS=1))
    together = run(BIN / "convoy", "run", "--replicas", 3, "--", *trainer, tmp_path / "together")
    lines = [json.loads(line) for line in re.findall(r"\[replica-1\] (.*)", together)]
    assert [line.get("batches") for line in lines] == [
        json.loads(line).get("batches") for line in alone.splitlines()
    ]
    assert lines[12] | {"tag": "", "state_hash": ""} == dict(
        step=12, tag="", contributors=3, batches=[36, 37, 38], state_hash=""
    )
    assert lines[-1]["test_accuracy"] > 0.6
    weights = [np.fromfile(tmp_path / name, np.float32) for name in ("alone", "together")]
    np.testing.assert_allclose(*weights, rtol=0, atol=1e-6)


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
