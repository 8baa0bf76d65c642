"""PyTorch jobs in real processes, with real signals."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.gpu.check import kill_and_heal
from tests.support.cluster import BIN, ROOT, environment

HERE, EXAMPLES = Path(__file__).parent, ROOT / "examples/pytorch"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


def trainer(cluster, name, *words, **settings):
    settings = {
        "lighthouse": cluster.address,
        "replica": name,
        "OMP_NUM_THREADS": 1,
        **cluster.settings,
        **settings,
    }
    cluster.workers.append(cluster.spawn(name, [sys.executable, HERE / "trainer.py", *words], **settings))
    return cluster.workers[-1]


def run(*command, **settings):
    result = subprocess.run(
        list(map(str, command)), env=environment(**settings), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def test_weights_and_buffers_match_stock_ddp(cluster, tmp_path):
    """With accumulation and clipping throughout. TEST_COMPILER=inductor takes the real, slow compiler."""
    settings = dict(lighthouse=cluster.address, start_replicas=2, OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo")
    command = [tmp_path / "rendezvous", os.environ.get("TEST_COMPILER", "aot_eager")]
    pair = [
        cluster.spawn(
            "parity", [sys.executable, HERE / "parity.py", place, *command], replica=place, **settings
        )
        for place in range(2)
    ]
    for process in pair:
        assert process.popen.wait(170) == 0, process.log
        distances = {event["variant"]: event["distance"] for event in process.events}
        print(distances)
        assert max(distances["f32"], distances["compiled"], distances["mixed"]) < 1e-6
        assert distances["bf16"] <= 2**-7
        assert process.log.count("spans several replicas") == 2
        assert "nothing ties their models together" in process.log


def test_schedule_weights_and_moments_are_equal_after_a_join_a_discard_and_a_kill(cluster):
    """The hash covers the model with its buffers, the optimizer and a warm-up schedule."""
    cluster.settings = {"heartbeat_timeout_ms": 60000}
    a, b = (trainer(cluster, name, "veto", "workers", start_replicas=2) for name in "ab")
    a.await_commit(step=50)
    c = trainer(cluster, "c", "workers")
    c.await_commit(contributors=3)
    b.kill()
    a.await_commit(contributors=2, patience=3)  # Its loader's workers live on for longer.
    history = cluster.finish(a, c)
    assert a.last["discarded"] == 1
    assert [step["rate"] for step in history] == pytest.approx(
        [1e-3 * (0.01 + 0.99e-4 * (1 + step["step"])) for step in history]
    )
    assert c.events[0]["hash"] == a.commits[c.events[0]["step"] - 1]["hash"]
    assert "convoy INFO: healed to step" in c.log
    assert "convoy INFO: left the job" in c.log
    assert "fell through" not in c.log
    assert "differs" not in cluster.lighthouse.log


def test_heartbeats_go_on_without_the_interpreter_and_ctrl_c_ends_a_wait(cluster):
    cluster.settings = {"heartbeat_timeout_ms": 700, "min_replicas": 2}
    a, b = trainer(cluster, "a", "hog"), trainer(cluster, "b")
    a.await_(lambda: len(a.commits) == 5, "the step in which it holds the lock")
    time.sleep(0.2)
    cluster.lighthouse.kill()  # Which gives the library something to log meanwhile.
    cluster.start_lighthouse()
    a.await_commit(step=7)
    assert "is out" not in cluster.lighthouse.log
    b.kill()
    a.await_log("waiting for 2 replicas")
    a.signal(signal.SIGINT)
    assert a.wait() == -signal.SIGINT
    assert a.log.endswith("KeyboardInterrupt\n")


def test_sharded_replicas_under_torchrun_name_themselves_heal_and_export(cluster):
    store, exported = cluster.folder / "store", cluster.folder / "whole.safetensors"

    def start():
        settings = dict(
            lighthouse=cluster.address, OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo", checkpoint_dir=store
        )
        return cluster.spawn("torchrun", [*TORCHRUN, HERE / "trainer.py", "sharded"], **settings)

    def ranks_of(launcher):
        children = Path(f"/proc/{launcher.popen.pid}/task/{launcher.popen.pid}/children")
        return list(map(int, children.read_text().split()))

    first = start()
    first.await_commit(step=3, patience=90)
    second = start()
    second.await_commit(step=second.await_commit(contributors=2, patience=90)["step"] + 5)
    assert len(cluster.states()) == 2
    os.kill(ranks_of(first)[1], signal.SIGKILL)
    second.await_commit(contributors=1)
    assert first.wait() != 0
    for pid in ranks_of(second):
        os.kill(pid, signal.SIGTERM)
    assert second.wait() == 0, second.log
    hashes = {}
    for event in first.events + second.events:
        assert hashes.setdefault((event["tag"], event["rank"]), event["hash"]) == event["hash"]

    assert cluster.convoy("checkpoint", "export", str(store), str(exported)).returncode == 0
    whole, parts = load_file(exported), [load_file(path) for path in sorted(store.glob("*/rank-*"))]
    for name in ("model/0.weight", "model/2.bias", "optimizer/state/0/exp_avg"):
        assert torch.equal(whole[name], torch.cat([part[name] for part in parts]))
    assert second.last["heals"] == 1
    assert "differs" not in cluster.lighthouse.log


@pytest.mark.parametrize(
    ("launcher", "example"), [([sys.executable], "train_ddp.py"), (TORCHRUN, "train_hsdp.py")]
)
def test_the_fashion_examples_learn(launcher, example):
    output = run(
        BIN / "convoy",
        "run",
        "--replicas",
        2,
        "--",
        *launcher,
        EXAMPLES / example,
        150,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert min(map(float, re.findall(r"test accuracy ([\d.]+)", output))) > 0.8


def test_the_language_model_example_learns(tmp_path):
    """On a tiny model of random weights, so that nothing is downloaded."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(
        models.WordLevel(
            {word: place for place, word in enumerate(["<end>", "one", "two", "three"])}, "<end>"
        )
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(tmp_path)
    GPT2LMHeadModel(
        GPT2Config(vocab_size=4, n_embd=64, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    ).save_pretrained(tmp_path)
    (tmp_path / "text").write_text("one two three\r\n\r\ntwo three\r\n" * 9)
    example = [
        EXAMPLES / "train_language_model.py",
        tmp_path / "text",
        "--model",
        tmp_path,
        "--save",
        tmp_path / "out",
    ]
    losses = re.findall(
        r"loss ([\d.]+)",
        run(BIN / "convoy", "run", "--replicas", 2, "--", sys.executable, *example, HF_HUB_OFFLINE=1),
    )
    assert len(losses) == 50
    assert float(losses[-1]) < 0.7 * float(losses[0])
    assert (tmp_path / "out/model.safetensors").exists()


def test_our_gloo_heals_a_replica_in_a_process_that_has_loaded_pytorchs(cluster):
    command = [sys.executable, ROOT / "tests/gpu/trainer.py", "cpu"]
    assert "equal states" in kill_and_heal(cluster, command, backend="gloo", OMP_NUM_THREADS=1)
