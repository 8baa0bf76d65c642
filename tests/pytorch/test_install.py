"""The wheel, in an environment of its own that borrows only PyTorch and its like from ours."""

import os
import re
import shutil
import site
import subprocess
import sys

import pytest

from tests.support.cluster import ROOT, environment

IMPORTS = """
import importlib, sys
for name in sys.argv[2:]:
    importlib.import_module(name)
import convoy, grpc, torch
from concurrent.futures import ThreadPoolExecutor
server = grpc.server(ThreadPoolExecutor(1))
port = server.add_insecure_port("127.0.0.1:0")
server.start()
with convoy.torch.join(torch.nn.Linear(1, 1), lighthouse=sys.argv[1], job=" ".join(sys.argv[2:])) as job:
    for step in job.steps(2):
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        grpc.channel_ready_future(channel).result(30)
        assert step.commit()
server.stop(0).wait()
print(convoy.__file__)
"""


@pytest.mark.timeout(600)
def test_the_wheel_carries_all_it_needs_and_trains_through_kills(tmp_path, lighthouse):
    subprocess.run([ROOT / "dev", "wheel"], check=True)
    (wheel,) = (ROOT / "build/dist").glob("convoy_ft-*-py3-none-manylinux*.whl")
    variables = environment(PATH=f"{tmp_path}/venv/bin:{os.environ['PATH']}")
    del variables["PYTHONPATH"]

    def run(*command):
        result = subprocess.run(
            list(map(str, command)), cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr[-4000:]
        return result.stdout + result.stderr

    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(
        "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    )
    run("python", "-m", "pip", "install", "--no-index", wheel)
    (licences,) = packages.glob("convoy_ft-*.dist-info/licenses")
    assert {"LICENSE", "libcurl4", "libgrpc-dev", "LGPL-2.1"} <= {path.name for path in licences.rglob("*")}
    for binary in ("libconvoy.so", "convoy"):
        outside = re.findall(r"(\S+) => /(?:usr/)?lib", run("ldd", packages / "convoy" / binary))
        assert {name.split(".")[0] for name in outside} <= {
            "libc",
            "libm",
            "libstdc++",
            "libgcc_s",
            "libz",
            "libresolv",
        }

    for order in (
        ["convoy", "grpc", "torch"],
        ["torch", "grpc", "convoy"],
        ["grpc", "convoy", "ssl", "torch"],
    ):
        assert str(packages) in run("python", "-c", IMPORTS, lighthouse.address, *order)

    shutil.copy(ROOT / "examples/pytorch/fashion.py", tmp_path)
    shutil.copy(ROOT / "examples/pytorch/train_ddp.py", tmp_path / "train.py")
    with subprocess.Popen(
        ["convoy", "run", "--replicas=3", "--kill-every=1", "--", "python", "train.py", "1000000"],
        cwd=tmp_path,
        env=variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            assert any("healed to step" in line for line in job.stderr)
        finally:
            job.terminate()
            job.communicate()
