"""Checks the CUDA and NCCL paths on this host's GPU, and times them. It needs only the standard library."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from tests.support.cluster import BIN, BUILD, Cluster, Process, environment

PATIENCE = 180


def nvidia_folders() -> list[str]:
    """Where PyTorch's packages keep CUDA's libraries, for a host that has no others."""
    found = importlib.util.find_spec("nvidia")
    roots = found.submodule_search_locations if found else None
    return [str(folder) for root in roots or () for folder in sorted(Path(root).glob("*/lib"))]


def conformance(_cluster: Cluster) -> str:
    for backend in ("nccl", "socket"):
        command = [str(BIN / "test-conformance"), backend, "cuda"]
        done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, f"{backend}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return "device tensors over nccl and over socket"


def kill_and_heal(cluster: Cluster, command: Sequence[object], **settings: object) -> str:
    """The replicas share the first GPU, which NCCL allows if they seem to be on different hosts."""

    def start(name: str) -> Process:
        return cluster.spawn(
            name, command, lighthouse=cluster.address, replica=name, NCCL_HOSTID=name, **settings
        )

    def await_step(process: Process, contributors: int, after: int) -> int:
        def find() -> int | None:
            fitting = (e for e in process.events if e["contributors"] == contributors and e["step"] > after)
            return next((int(event["step"]) for event in fitting), None)

        return process.await_(find, f"a step with {contributors} replicas", PATIENCE)

    survivor, victim = start("a"), start("b")
    step = await_step(victim, 2, 0)
    victim.kill()
    step = await_step(survivor, 1, step)
    returned = start("b")
    step = await_step(returned, 2, step)
    await_step(survivor, 2, step)
    hashes = [{e["state_hash"] for e in each.events if e["step"] == step} for each in (survivor, returned)]
    assert hashes[0] == hashes[1], hashes
    assert "states differ" not in survivor.log, survivor.log
    return f"equal states at step {step}"


def heal_in_c(cluster: Cluster) -> str:
    return kill_and_heal(cluster, [BIN / "train-cuda", 10**9], backend="nccl")


def heal_in_pytorch(cluster: Cluster) -> str:
    return kill_and_heal(cluster, [sys.executable, Path(__file__).with_name("trainer.py")])


def timings(cluster: Cluster, width: int = 4096, size: int = 256 << 20) -> str:
    process = cluster.spawn("measure", [BIN / "measure-gpu", width, size], lighthouse=cluster.address)
    assert process.popen.wait(900) == 0, process.log
    result = process.last
    ours, bare, our_copy, bare_copy = (
        median(result[name]) for name in ("our_step_ms", "bare_step_ms", "our_copy_ms", "bare_copy_ms")
    )
    return (
        f"a step takes {ours:.3f} ms, and {bare:.3f} ms on bare NCCL ({ours / bare - 1:+.1%}"
        f"{'; the replicas share one GPU' if result['gpus'] == 1 else ''});"
        f" a snapshot runs at {bare_copy / our_copy:.0%} of a pinned copy's {size / bare_copy / 1e6:.1f} GB/s"
        f"\n{json.dumps(result)}"
    )


def run(check: Callable[[Cluster], str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        try:
            try:
                cluster.start_lighthouse()
                outcome = check(cluster)
            finally:
                cluster.close()
        except (AssertionError, subprocess.TimeoutExpired):
            print(f"FAILED  {check.__name__}\n{traceback.format_exc()}", flush=True)
            return False
    print(f"passed  {check.__name__}: {outcome}", flush=True)
    return True


def main() -> int:
    checks = {check.__name__: check for check in (conformance, heal_in_c, heal_in_pytorch, timings)}
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(checks)}; by default all"
    )
    names = parser.parse_args().names or list(checks)
    if unknown := [name for name in names if name not in checks]:
        parser.error(f"there is no check {unknown[0]}; there are {', '.join(checks)}")
    folders = [os.environ.get("LD_LIBRARY_PATH", ""), *nvidia_folders()]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "PYTHONPATH": str(BUILD / "python")}
    alone = environment(backend="nccl")
    probe = subprocess.run([BIN / "worker", "steps=1", "cuda"], env=alone, capture_output=True, text=True)
    if probe.returncode:
        print(f"gpu-check: {probe.stderr.strip().removeprefix('worker: ')}", file=sys.stderr)
        return 1
    return int(not all([run(checks[name]) for name in names]))


if __name__ == "__main__":
    sys.exit(main())
