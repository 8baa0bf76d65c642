"""`convoy run`, and the command line as a whole."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import BIN, environment, wait_until

CONVOY, WORKER = BIN / "convoy", BIN / "worker"


def convoy(*arguments):
    return subprocess.run(
        [CONVOY, *map(str, arguments)], env=environment(), capture_output=True, text=True, timeout=90
    )


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["launch"], 'there is no command "launch"'),
        (["run", "--", "true"], "run needs --replicas and a program"),
        (["run", "--replicas", "2"], "run needs --replicas and a program"),
        (["run", "--replicas", "0", "true"], '--replicas is "0"; it must be a whole number from 1 to 1024'),
        (["run", "--replicas", "2", "--kill-every", "soon", "true"], '--kill-every is "soon"'),
        (["run", "--replicas", "1", "--kill-every", "1", "true"], "needs two replicas or more"),
        (["status", "--colour"], "unrecognized option '--colour'"),
        (["drain"], "drain takes the name of one replica"),
    ],
)
def test_wrong_usage_is_explained(arguments, message):
    result = convoy(*arguments)
    assert result.returncode == 2
    assert message in result.stderr


def test_draining_an_unknown_replica_fails(cluster):
    result = cluster.convoy("drain", "nobody")
    assert result.returncode == 1
    assert "there is no live replica named nobody" in result.stderr


def test_output_is_labelled_line_by_line():
    script = 'printf "one $RANK of $WORLD_SIZE\\n"; echo oops >&2; printf "no end"'
    result = convoy("run", "--replicas", 2, "--ranks", 2, "--", "sh", "-c", script)
    assert result.returncode == 0
    labels = [(f"[replica-{replica}/{rank}]", rank) for replica in range(2) for rank in range(2)]
    expected = [line for label, rank in labels for line in (f"{label} no end", f"{label} one {rank} of 2")]
    assert sorted(result.stdout.splitlines()) == expected
    assert "[replica-1/0] oops\n" in result.stderr


def test_a_program_that_always_fails_is_given_up_on():
    result = convoy("run", "--replicas", 2, "--max-restarts", 2, "--", "sh", "-c", "exit 3")
    assert result.returncode == 1
    assert re.findall(r"restarting replica-0 in (\d+) ms", result.stderr) == ["100", "200"]
    assert result.stderr.count("replica-1 exited with status 3") == 3


def test_a_missing_program_is_named():
    result = convoy("run", "--replicas", 2, "--", "/no/such/program")
    assert result.returncode == 1
    assert result.stderr.count("cannot run /no/such/program: No such file or directory") == 1


def test_a_failure_after_training_is_reported_and_does_not_train_again():
    result = convoy("run", "--replicas", 2, "--", "sh", "-c", '"$0" steps=3; exit 5', WORKER)
    assert result.returncode == 1
    assert "failed after it had finished training" in result.stderr
    assert result.stdout.count('"event": "commit"') == 6


def test_a_job_that_cannot_reach_min_replicas_any_more_is_stopped():
    script = '[ "$CONVOY_REPLICA" = replica-0 ] && exit 1; exec "$0"'
    command = ["env", "CONVOY_MIN_REPLICAS=2", "sh", "-c", script, WORKER]
    result = convoy("run", "--replicas", 2, "--max-restarts", 4, "--", *command)
    assert result.returncode == 1
    assert "the job needs 2 replicas and has 1 left" in result.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_succeeds_through_rehearsed_kills(ranks):
    options = ["--replicas", 3, "--ranks", ranks, "--kill-every", 0.3, "--max-restarts", 0]
    result = convoy("run", *options, "--", WORKER, "steps=300", "delay_ms=10")
    assert result.returncode == 0, result.stderr
    assert "as --kill-every asks" in result.stderr
    assert "healed to step" in result.stderr
    assert "falling back" not in result.stderr
    assert len(set(re.findall(r'"finished".*"step": 300, "tag": "(\S+)"', result.stdout))) == 1


def test_launchers_can_share_a_lighthouse_and_a_job(cluster):
    command = [CONVOY, "run", "--replicas", 1, "--", WORKER, "steps=20"]
    launchers = [cluster.spawn("run", command, lighthouse=cluster.address, min_replicas=2) for _ in range(2)]
    assert [launcher.wait() for launcher in launchers] == [0, 0]
    assert list(cluster.states().values()) == ["finished", "finished"]


def test_sigterm_is_passed_on_and_shows_in_the_exit_status(cluster):
    launcher = cluster.spawn("run", [CONVOY, "run", "--replicas", 2, "--", WORKER])
    launcher.await_log("starts with 2")
    launcher.signal(signal.SIGTERM)
    assert launcher.wait() == 128 + signal.SIGTERM
    assert launcher.log.count("left the job") == 2


@pytest.mark.parametrize("victim", ["launcher", "replica"])
def test_nothing_is_orphaned(cluster, victim):
    """One grandchild drops its environment, and another its process group, as torchrun's workers do."""
    script = "env -i sleep 600 & setsid sh -c 'echo pids $PPID $0 $$ >&2; exec sleep 600' $! & wait"
    launcher = cluster.spawn(
        "run", [CONVOY, "run", "--replicas", 1, "--max-restarts", 0, "--", "sh", "-c", script]
    )
    pids = [int(pid) for pid in launcher.await_log(r"pids (\d+) (\d+) (\d+)\n").groups()]
    os.kill(launcher.popen.pid if victim == "launcher" else pids[0], signal.SIGKILL)
    assert launcher.wait() != 0
    wait_until(lambda: not any(map(is_running, pids)), "the children to end")
