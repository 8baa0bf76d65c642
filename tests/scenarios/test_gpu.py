"""The CUDA and NCCL code, against the doubles in tests/doubles."""

import re
import signal
import subprocess
import sys
import tarfile

import pytest

from tests.gpu import check
from tests.support.cluster import BIN, BUILD, ROOT, environment

DOUBLES = BUILD / "doubles"
pytestmark = pytest.mark.skipif(not DOUBLES.exists(), reason="built without the CUDA toolkit and NCCL")


@pytest.fixture
def gpus(cluster, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(DOUBLES))
    monkeypatch.setenv("TMPDIR", str(cluster.folder))
    cluster.settings = {"backend": "nccl", "heartbeat_timeout_ms": 1000}
    cluster.arguments = ["cuda", "extremes"]
    return cluster


def with_fault(cluster, name, fault, **settings):
    return cluster.worker(name, start_replicas=3, NCCL_DOUBLE_FAULT=fault, NCCL_DOUBLE_AT=20, **settings)


@pytest.mark.parametrize(
    "backend, arguments",
    [("nccl", []), ("nccl", ["read"]), ("nccl", ["in_place", "gather"]), ("socket", ["read"]), ("gloo", [])],
)
def test_device_state_trains_through_a_kill_and_heals(gpus, backend, arguments):
    gpus.settings["backend"] = backend
    gpus.arguments += [*arguments, "gradient=20000", "ballast=3000001"]
    a, b, c = gpus.start("a", "b", "c")
    c.await_commit(10, contributors=3)
    c.kill()
    a.await_commit(contributors=2)
    returned = gpus.worker("c")
    assert returned.await_commit(contributors=3)["heals"] == 1
    gpus.finish(a, b, returned)
    assert "differ" not in a.log


@pytest.mark.parametrize("fault, inits", [("", 0), ("no-shrink", 1)])
def test_survivors_shrink_their_communicator_or_else_make_a_new_one(gpus, fault, inits):
    a, b, c = with_fault(gpus, "a", ""), with_fault(gpus, "b", fault), with_fault(gpus, "c", "")
    c.await_commit(5, contributors=3)
    c.signal(signal.SIGSTOP)
    assert a.await_commit(contributors=2)["discarded"] == 0
    assert (a.log.count("shrink to 2"), a.log.count("init of 2")) == (1, inits)
    gpus.finish(a, b)


def test_nobody_applies_garbage_that_nccl_reported_as_a_success(gpus):
    workers = with_fault(gpus, "a", ""), with_fault(gpus, "b", "garbage"), with_fault(gpus, "c", "")
    workers[1].await_log("regrouping: NCCL failed: remote process")
    gpus.finish(*workers)  # Each has checked every mean that it applied.


def test_a_collective_that_hangs_without_an_error_meets_its_deadline(gpus):
    gpus.settings["stall_timeout_ms"] = 1500
    workers = [with_fault(gpus, name, "stall" if name == "b" else "") for name in "abc"]
    workers[1].await_log("nccl double: fault")
    gpus.finish(*workers)
    assert any("NCCL has not finished a collective in 15" in worker.log for worker in workers)


@pytest.mark.unsanitized
def test_an_abort_that_never_returns_ends_that_replica_and_no_other(gpus):
    gpus.settings["stall_timeout_ms"] = 3000
    a, b, c = with_fault(gpus, "a", ""), with_fault(gpus, "b", "stall stuck-abort"), with_fault(gpus, "c", "")
    b.await_log("nccl double: fault")
    c.kill()
    assert b.wait() == 23
    assert "error: NCCL did not abort within 3000 ms" in b.log
    a.await_commit(25, contributors=1)
    gpus.finish(a)


def test_the_audit_finds_a_flipped_bit_on_the_gpu(gpus):
    a, b, c = gpus.start("a", "b flip_at=10", "c")
    b.await_log("the state of b differs")
    b.await_(lambda: b.commits[-1]["heals"] > b.commits[0]["heals"], "a heal")
    step = b.await_commit()["step"]
    a.await_commit(step)
    assert len({event["hash"] for worker in (a, b) for event in worker.commits if event["step"] == step}) == 1


def test_replicas_of_two_ranks_resume_device_state_from_a_checkpoint(gpus):
    gpus.settings |= {"checkpoint_dir": gpus.folder / "store", "checkpoint_every": 5}
    first = gpus.ranks("a", 2, "steps=12") + gpus.ranks("b", 2, "steps=12")
    assert [worker.wait() for worker in first[:2]] == [0, 0]
    second = gpus.ranks("c", 2, "steps=15", job="again")
    assert [worker.wait() for worker in second] == [0, 0]
    assert second[0].events[0]["step"] == 12
    gpus.check_one_state()


@pytest.mark.parametrize(
    "settings, message",
    [
        (
            {"CUDA_VISIBLE_DEVICES": ""},
            "cannot use the back end nccl: there is no GPU to use: no CUDA-capable",
        ),
        (
            {"CUDA_VISIBLE_DEVICES": "", "LD_LIBRARY_PATH": ""},
            "cannot use the back end nccl: there is no GPU",
        ),
        ({"NCCL_COMM_BLOCKING": 1}, "NCCL_COMM_BLOCKING would let a lost replica hang the others"),
    ],
)
def test_nccl_is_refused_with_a_reason(gpus, settings, message):
    done = subprocess.run(
        [BIN / "minimal"], env=environment(backend="nccl", **settings), capture_output=True, text=True
    )
    assert done.returncode and message in done.stderr, done.stderr


@pytest.mark.unsanitized
def test_the_example_learns(gpus):
    process = gpus.spawn("train", [BIN / "train-cuda", 400], backend="nccl")
    assert process.wait() == 0
    assert process.events[0]["error"] > 0.5 > 0.001 > process.last["error"]


@pytest.mark.unsanitized
def test_the_timings_run(gpus):
    assert "on bare NCCL" in check.timings(gpus, 32, 1 << 18)


@pytest.mark.unsanitized
def test_the_bundle_is_small_needs_none_of_our_libraries_and_runs_from_anywhere(gpus, tmp_path):
    archive = tmp_path / "bundle.tar.gz"
    path = f"{sys.prefix}/bin:/usr/bin:/bin"
    subprocess.run(
        [sys.executable, ROOT / "deploy/bundle.py", BUILD, archive],
        check=True,
        env=environment(PATH=path, LD_LIBRARY_PATH=""),
    )
    with tarfile.open(archive) as packed:
        assert sum(member.size for member in packed) < 64 << 20
        packed.extractall(tmp_path / "some folder", filter="data")
    bundle = tmp_path / "some folder/convoy"
    binaries = [*bundle.glob("bin/*"), *bundle.glob("lib/*"), bundle / "python/convoy/libconvoy.so"]
    listed = subprocess.check_output(["ldd", *binaries], text=True, env=environment(LD_LIBRARY_PATH=""))
    outside = {
        name for name, place in re.findall(r"(\S+)\.so\S* => (.*)", listed) if str(bundle) not in place
    }
    basics = {"libc", "libm", "libdl", "librt", "libpthread", "libresolv", "libstdc++", "libgcc_s"}
    assert outside - basics == {"libcuda", "libcudart", "libcublas", "libcublasLt", "libnccl"}

    bare = environment(PATH="/usr/bin:/bin", PYTHONPATH=bundle / "python")
    assert "passed  heal_in_c" in subprocess.check_output(
        [bundle / "gpu-check", "heal_in_c"], env=bare, text=True
    )
    script = "import ssl, convoy.manager as m; m.Manager({'backend': 'gloo'}).open(1, 0, 1)"
    subprocess.run(["python3", "-S", "-c", script], env=bare, check=True, cwd=tmp_path)
