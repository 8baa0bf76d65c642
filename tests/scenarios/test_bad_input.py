"""Wrong settings, addresses, tokens and messages: each is named, and harms no running job."""

import json
import os
import random
import socket
import stat
import subprocess

import pytest

from tests.support.cluster import BIN, environment


def run_worker(*arguments, **settings):
    variables = environment(**settings)
    return subprocess.run(
        [BIN / "worker", *arguments], env=variables, capture_output=True, text=True, timeout=30
    )


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_replicas": "three"}, 'CONVOY_MIN_REPLICAS is "three"; it must be a whole number'),
        ({"min_replicas": 5000}, "min_replicas (CONVOY_MIN_REPLICAS) is 5000; it must be from 1 to 1024"),
        ({"min_replicas": 3, "max_replicas": 2}, "max_replicas (2) is below min_replicas (3)"),
        ({"heartbeat_timeout_ms": 5}, "heartbeat_timeout_ms (CONVOY_HEARTBEAT_TIMEOUT_MS) is 5"),
        ({"stall_timeout_ms": 1000}, "stall_timeout_ms (1000) is below heartbeat_timeout_ms (2000)"),
        ({"timeout_ms": 5000}, "timeout_ms (5000) must be above stall_timeout_ms (60000)"),
        ({"min_replicas": 2}, "must be 1 without a lighthouse"),
        ({"replica": "a"}, "replica a has no lighthouse"),
        ({"lighthouse": "127.0.0.1:1", "WORLD_SIZE": 2}, "need a name in common; set CONVOY_REPLICA"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "rank is 2 and ranks is 2"),
        ({"backend": "pigeon"}, "pigeon"),
        ({"log": "loud"}, 'CONVOY_LOG is "loud"'),
        ({"job": "two\nlines"}, 'job is "two?lines"'),
        ({"lighthouse": "localhost"}, '"localhost" is not an address; write host:port'),
        ({"lighthouse": "http://localhost:29510"}, "is not an address"),
        ({"lighthouse": "127.0.0.1:70000"}, "is not an address"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, message):
    result = run_worker(**settings)
    assert result.returncode == 16
    assert message in result.stderr


def test_without_a_lighthouse_a_program_trains_alone_and_says_so():
    result = run_worker("steps=5", "veto_once=2", "extremes")
    assert result.returncode == 0
    assert "trains alone" in result.stderr
    last = json.loads(result.stdout.splitlines()[-1])
    assert (last["event"], last["step"], last["discarded"]) == ("finished", 5, 3)


def test_a_host_name_that_does_not_resolve_is_named(hosts):
    """In a namespace, so that no query leaves this machine."""
    worker = hosts.worker("a", lighthouse="lighthouse.invalid:29510")
    assert worker.wait() == 19
    assert 'cannot resolve the host name "lighthouse.invalid"' in worker.log


def test_a_closed_port_is_named(closed_port):
    result = run_worker(lighthouse=closed_port, connect_timeout_ms=300)
    assert result.returncode == 19
    assert f"cannot connect to {closed_port}: Connection refused" in result.stderr


def test_a_port_where_something_else_listens_is_named(taken_port):
    result = run_worker(lighthouse=taken_port, connect_timeout_ms=300)
    assert result.returncode == 19
    assert f"what listens at {taken_port} did not answer as a lighthouse" in result.stderr


@pytest.mark.parametrize("option", ["--bind", "--http"])
def test_a_lighthouse_says_which_port_is_taken(cluster, taken_port, option):
    result = cluster.convoy(
        "lighthouse", "--bind", "127.0.0.1:0", "--http", "127.0.0.1:0", option, taken_port
    )
    assert result.returncode == 1
    assert f"cannot listen on {taken_port}: Address already in use" in result.stderr


def test_two_lighthouses_cannot_share_a_port(cluster):
    assert "Address already in use" in cluster.convoy("lighthouse", "--bind", cluster.address).stderr


def test_a_job_runs_on_ipv6_alone(cluster):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    cluster.address = "[::1]:0"
    cluster.start_lighthouse()
    cluster.finish(*cluster.start("a", "b"))


def test_proxies_in_the_environment_are_not_used(cluster, closed_port):
    names = ["http_proxy", "https_proxy", "grpc_proxy", "all_proxy"]
    proxied = [
        "env",
        "no_proxy=",
        "NO_PROXY=",
        *(f"{name}=http://{closed_port}" for name in names),
        BIN / "worker",
        "steps=3",
    ]
    workers = [cluster.spawn(name, proxied, lighthouse=cluster.address, start_replicas=2) for name in "ab"]
    assert [worker.wait() for worker in workers] == [0, 0]
    assert sorted(worker.last["heals"] for worker in workers) == [0, 1]


def test_jobs_with_the_same_replica_names_are_kept_apart(cluster):
    first, second = cluster.start("a", "b", job="first"), cluster.start("a", "b", job="second")
    histories = [cluster.finish(*first), cluster.finish(*second)]
    assert {step["contributors"] for history in histories for step in history} == {2}
    assert histories[0][0]["hash"] != histories[1][0]["hash"]


def test_a_second_live_replica_with_the_same_name_is_refused(cluster):
    cluster.settings = {"heartbeat_timeout_ms": 700}
    a, b = cluster.start("a", "b")
    a.await_commit()
    twin = cluster.worker("a")
    assert twin.wait() == 18
    assert "job default already has a live replica named a" in twin.log
    assert {step["contributors"] for step in cluster.finish(a, b)} == {2}


def test_a_joiner_with_other_settings_or_another_token_is_refused(cluster):
    (a,) = cluster.start("a")
    a.await_commit()
    other_steps, other_token = cluster.worker("b", "steps=7"), cluster.worker("c", token="wrong")
    assert [other_steps.wait(), other_token.wait()] == [17, 18]
    assert "b has steps = 7, but it is 0 on a" in other_steps.log
    assert "refused the token; set CONVOY_TOKEN" in other_token.log
    assert "refused the token" in cluster.convoy("status", token="wrong").stderr
    cluster.finish(a)
    assert cluster.lighthouse.log.count("starts with") == 1


def test_the_token_file_is_made_on_first_use_and_is_private(cluster, tmp_path):
    cluster.settings = {"token": "", "XDG_CONFIG_HOME": tmp_path / "config"}
    cluster.lighthouse.kill()
    cluster.start_lighthouse(**cluster.settings)
    assert stat.S_IMODE((tmp_path / "config/convoy/token").stat().st_mode) == 0o600
    cluster.finish(*cluster.start("a", "b"))


def listening_ports(process):
    sockets = {os.readlink(entry.path) for entry in os.scandir(f"/proc/{process.popen.pid}/fd")}
    ports = []
    for table in ("tcp", "tcp6"):
        with open(f"/proc/{process.popen.pid}/net/{table}") as lines:
            rows = [line.split() for line in lines]
        ports += [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    assert all(host.endswith("0100007F") for host, _ in ports), "it listens beyond loopback"
    return [int(port, 16) for _, port in ports]


def test_garbage_on_every_port_harms_nobody(cluster):
    a, b = cluster.start("a", "b")
    a.await_commit()
    a.await_commit(step=5)
    ports = [port for process in (cluster.lighthouse, a, b) for port in listening_ports(process)]
    assert len(ports) == 6
    strangers = [socket.create_connection(("127.0.0.1", port)) for port in ports for _ in range(4)]
    for seed, stranger in enumerate(strangers):
        stranger.sendall(random.Random(seed).randbytes([0, 7, 88, 5000][seed % 4]))
    cluster.finish(a, b, cluster.worker("c"))  # A regroup, while they are still connected.
    assert (a.last["discarded"], a.last["replays"]) == (0, 0)
    for stranger in strangers:
        stranger.close()


def test_names_stay_text(cluster):
    name = 'ü "%s%n" \\ <b>'
    worker = cluster.worker(name, job=name)
    worker.await_commit()
    assert list(cluster.states()) == [name]
    assert f"job {name}: training" in cluster.convoy("status").stdout
    cluster.finish(worker)


@pytest.mark.unsanitized
@pytest.mark.parametrize(("delay_ms", "steps"), [(10, 100), (61000, 1)])
def test_default_settings_suit_short_and_long_steps(cluster, delay_ms, steps):
    cluster.arguments = [f"steps={steps}", f"delay_ms={delay_ms}"]
    workers = cluster.start("a", "b", "spare", max_replicas=2)
    assert [worker.popen.wait(90) for worker in workers] == [0, 0, 0]
    assert {(worker.last["event"], worker.last["discarded"]) for worker in workers} == {("finished", 0)}
    assert "is out" not in cluster.lighthouse.log
