"""The durable store."""

import json
import random
import re
import shutil
import signal
import subprocess
import time

import pytest
from safetensors import safe_open

from tests.support.cluster import BIN, ROOT, wait_until


@pytest.fixture
def store(tmp_path, cluster):
    folder = tmp_path / "a store, ü"
    cluster.settings = {"checkpoint_dir": folder, "checkpoint_every": 10}
    cluster.arguments = ["adam"]
    return folder


def listing(cluster, store, verb="list"):
    result = cluster.convoy("checkpoint", verb, "--json", str(store))
    return [(item["step"], item["state"]) for item in json.loads(result.stdout)["checkpoints"]]


def alone(cluster, *arguments, **settings):
    """Runs a worker without a lighthouse, to its end."""
    worker = cluster.worker("", *arguments, lighthouse="", **settings)
    worker.wait()
    return worker


def three_checkpoints(cluster, store):
    for steps in (10, 20, 30):
        assert alone(cluster, f"steps={steps}").popen.returncode == 0
    return sorted(store.iterdir())


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_that_dies_whole_resumes_by_itself(cluster, store, ranks):
    cluster.settings |= {"heartbeat_timeout_ms": 700, "start_replicas": 2}
    first = [*cluster.ranks("a", ranks), *cluster.ranks("b", ranks)]
    wait_until(lambda: store.exists() and len(listing(cluster, store)) >= 3, "checkpoints")
    for worker in first:
        worker.signal(signal.SIGSTOP)
    for worker in first:
        worker.kill()
    newest = max(step for step, state in listing(cluster, store, "verify") if state == "verified")
    second = [*cluster.ranks("a", ranks), *cluster.ranks("b", ranks)]
    cluster.finish(*second)
    assert {worker.events[0]["step"] for worker in second} == {newest}
    assert newest % 10 == 0
    assert not any("saved step" in worker.log for worker in first[:ranks])  # One replica writes.


def test_the_store_beats_a_survivor_that_is_further_behind(cluster, store):
    a, b = cluster.start("a fault=stop-compute@5", "b", heartbeat_timeout_ms=700)
    b.await_log("saved step [2-9]0")
    b.kill()
    a.signal(signal.SIGCONT)
    assert int(a.await_log(r"resumed at step (\d+)")[1]) >= 20
    cluster.finish(a)


def test_a_joiner_heals_from_a_peer_rather_than_the_store(cluster, store):
    (a,) = cluster.start("a")
    a.await_log("saved step")
    b = cluster.worker("b")
    cluster.finish(a, b)
    assert "resumed" not in b.log


def test_the_end_is_saved_and_only_the_newest_are_kept(cluster, store):
    cluster.arguments += ["steps=55", "delay_ms=20"]
    (store / "notes").mkdir(parents=True)
    a, b = cluster.start("a", "b", checkpoint_keep=2)
    assert [a.wait(), b.wait()] == [0, 0]
    steps = [step for step, state in listing(cluster, store, "verify") if state == "verified"]
    assert (steps[0], len(steps), len(list(store.iterdir()))) == (55, 2, 3)
    again = cluster.worker("a")
    assert again.wait() == 0
    assert [(event["event"], event["hash"]) for event in again.events] == [("finished", a.last["hash"])]


def test_the_end_is_saved_even_if_the_writer_dies(cluster, store):
    cluster.arguments += ["steps=5"]
    a, b, c = cluster.start("a", "b", "c spin_after=4")
    c.await_(lambda: len(c.commits) == 5, "the last step")
    c.kill()
    assert [a.wait(), b.wait()] == [0, 0]
    assert listing(cluster, store, "verify") == [(5, "verified")]


def test_a_save_that_is_lost_with_its_writer_is_made_up_for(cluster, store):
    _, b, c = cluster.start("a", "b", "c spin_after=99", checkpoint_every=100)
    c.await_(lambda: len(c.commits) == 100, "the step that it should save")
    c.kill()
    assert 100 < int(b.await_log(r"saved step (\d+)")[1]) < 105


def test_the_last_replica_to_leave_saves(cluster, store):
    a, b, c = cluster.start("a", "b", "c", checkpoint_every=0)
    a.await_commit(contributors=3)
    c.signal(signal.SIGTERM)
    assert c.wait() == 0
    assert listing(cluster, store) == []
    cluster.finish(a, b)
    assert listing(cluster, store, "verify") == [(max(a.last["step"], b.last["step"]), "verified")]


def test_checkpoints_can_go_by_the_clock(cluster, store):
    (a,) = cluster.start("a", checkpoint_every=0, checkpoint_seconds=1)
    step = int(a.await_log(r"saved step (\d+)")[1])
    assert a.commits[step - 1]["time"] - a.commits[0]["time"] > 0.9


DAMAGES = {
    "a flipped bit in the data": (
        lambda path: flip(path / "rank-0.safetensors", -100),
        "fail their checksum",
    ),
    "a flipped bit in the header": (
        lambda path: flip(path / "rank-0.safetensors", 300),
        "header fails its checksum",
    ),
    "a shard cut short": (
        lambda path: subprocess.run(["truncate", "-s", "-9", path / "rank-0.safetensors"]),
        "but its header describes",
    ),
    "an empty shard": (lambda path: (path / "rank-0.safetensors").write_bytes(b""), "cut short"),
    "a missing shard": (lambda path: (path / "rank-0.safetensors").unlink(), "No such file"),
    "another's shard": (
        lambda path: shutil.copy(min(path.parent.iterdir()) / "rank-0.safetensors", path),
        "not the shard",
    ),
    "a missing manifest": (lambda path: (path / "manifest.json").unlink(), "manifest.json: No such file"),
    "a torn manifest": (lambda path: (path / "manifest.json").write_text('{"format'), "it is not JSON"),
    "a huge manifest": (
        lambda path: subprocess.run(["truncate", "-s", "1T", path / "manifest.json"]),
        "larger than 1 MiB",
    ),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(cluster, store, damage):
    spoil, message = DAMAGES[damage]
    spoil(three_checkpoints(cluster, store)[-1])
    verified = cluster.convoy("checkpoint", "verify", str(store))
    assert verified.returncode == 1
    assert message in verified.stdout
    worker = alone(cluster, "steps=25", checkpoint_keep=1)
    assert message in worker.log
    assert worker.events[0]["step"] == 20
    cluster.check_one_state()
    assert listing(cluster, store, "verify") == [(30, "damaged"), (25, "verified")]


def test_all_ranks_pass_over_a_checkpoint_in_which_one_shard_is_damaged(cluster, store):
    for steps in (10, 20):
        assert [rank.wait() for rank in cluster.ranks("a", 2, f"steps={steps}")] == [0, 0]
    flip(max(store.iterdir()) / "rank-1.safetensors", -1)
    ranks = cluster.ranks("a", 2)
    cluster.finish(*ranks)
    assert [rank.events[0]["step"] for rank in ranks] == [10, 10]


@pytest.mark.parametrize("with_lighthouse", [False, True])
def test_if_no_checkpoint_is_usable_that_is_an_error(cluster, store, with_lighthouse):
    for checkpoint in three_checkpoints(cluster, store):
        flip(checkpoint / "rank-0.safetensors", -1)
    for worker in cluster.start("a", "b") if with_lighthouse else [alone(cluster)]:
        assert worker.wait() == 22
        assert f"no checkpoint in {store} is usable" in worker.log
        assert not worker.commits


def test_another_model_or_a_later_format_is_refused_and_nothing_is_touched(cluster, store):
    checkpoints = three_checkpoints(cluster, store)
    worker = alone(cluster, "ballast=5")
    assert worker.popen.returncode == 17
    assert 'tracks "ballast" as u8[5], but the checkpoint has u8[16384]' in worker.log
    ranks = cluster.ranks("a", 2)
    assert 17 in [rank.wait() for rank in ranks]
    assert "saved by replicas of 1 ranks, but this one has 2" in ranks[0].log + ranks[1].log
    manifest = checkpoints[-1] / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    assert "format version 2, and this Convoy reads only 1" in alone(cluster).log
    assert sorted(store.iterdir()) == checkpoints


def test_a_folder_that_cannot_be_used_is_refused_at_once(cluster, store):
    store.write_text("a file")
    assert f"cannot write to the checkpoint folder {store}: Not a directory" in alone(cluster).log
    assert "need a folder; set CONVOY_CHECKPOINT_DIR" in alone(cluster, checkpoint_dir="").log


def test_a_full_disk_is_reported_and_training_goes_on(cluster, store):
    if subprocess.run(
        ["unshare", "--mount", "mount", "-t", "tmpfs", "none", store.parent], capture_output=True
    ).returncode:
        pytest.skip("a small file system needs root")
    store.mkdir()
    script = """mount -t tmpfs -o size=1500k none "$CONVOY_CHECKPOINT_DIR"
                "$0"/worker ballast=1000000 steps=10
                "$0"/worker ballast=1000000 steps=45; echo "status $?" >&2
                "$0"/convoy checkpoint verify --json"""
    process = cluster.spawn("full", ["unshare", "--mount", "sh", "-c", script, BIN], **cluster.settings)
    assert process.wait() == 0
    assert f"cannot write the checkpoint of step 20 to {store}: No space left on device" in process.log
    assert "status 23" in process.log  # The end could not be saved.
    assert (process.events[-2]["event"], process.events[-2]["step"]) == ("finished", 45)
    assert [(item["step"], item["state"]) for item in process.last["checkpoints"]] == [(10, "verified")]


@pytest.mark.unsanitized
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_hundred_kills_of_the_whole_job_in_the_middle_of_saves(cluster, store, ranks):
    """Each start must be from a whole checkpoint, no older than any that was reported as saved."""
    cluster.settings |= {
        "checkpoint_every": 1,
        "checkpoint_keep": 1,
        "start_replicas": 2,
        "heartbeat_timeout_ms": 200,
    }
    cluster.arguments += ["ballast=2000000"]
    chance, newest, torn = random.Random(ranks), 0, 0
    for turn in range(100):
        workers = [*cluster.ranks("a", ranks, job=turn), *cluster.ranks("b", ranks, job=turn)]
        first = workers[0].await_(lambda first=workers[0]: first.events, "its first step")[0]
        assert first["step"] == newest
        wait_until(
            lambda step=newest: any(int(path.name[5:14]) > step for path in store.glob("*.partial-*")),
            "a save",
        )
        time.sleep(chance.uniform(0, 0.01))
        for worker in workers:
            worker.popen.kill()
        for worker in workers:
            worker.wait()
        found = listing(cluster, store, "verify")
        assert "damaged" not in dict(found).values()
        torn += any(state == "partial" for _, state in found)
        previous, newest = newest, max((step for step, state in found if state == "verified"), default=0)
        assert newest >= previous
        assert all(
            int(step) <= newest for worker in workers for step in re.findall(r"saved step (\d+)", worker.log)
        )
    print(f"{torn} of 100 kills left a partial checkpoint")
    assert torn >= 20
    cluster.finish(*cluster.ranks("a", ranks), *cluster.ranks("b", ranks))


def test_python_reads_a_checkpoint_and_the_commands_describe_it(cluster, store):
    newest = three_checkpoints(cluster, store)[-1]
    with safe_open(newest / "rank-0.safetensors", "numpy") as file:
        assert sorted(file.keys()) == ["adam/first", "ballast", "model"]
        assert file.get_tensor("model")[1] == 30
        assert (file.metadata()["convoy.version"], file.metadata()["convoy.cursor"]) == ("1", "30")
    assert listing(cluster, store) == [(30, "complete"), (20, "complete"), (10, "complete")]
    assert listing(cluster, min(store.iterdir()), "verify") == [(10, "verified")]
    shown = cluster.convoy("checkpoint", "show", checkpoint_dir=store).stdout
    tensors = "adam/first f32[1000] ballast u8[16384] model i64[2]"
    assert " ".join(shown.split()) == f"{newest.name} complete 30 batches 0.0 MiB {tensors}"
    assert (
        "cannot list the checkpoint folder"
        in cluster.convoy("checkpoint", "list", str(store / "none")).stderr
    )


def test_a_checkpoint_of_format_1_still_resumes(cluster, store):
    shutil.copytree(ROOT / "tests/data/format-1", store)
    worker = alone(cluster, "steps=4", "gradient=8", "ballast=16")
    assert (worker.events[0]["step"], worker.events[0]["hash"]) == (3, "bc32a86b9b672ca7")
    assert worker.commits[0]["batches"] == [4]  # A lost replica had returned it.
