"""Who gets in, on every listener, and what is encrypted."""

import contextlib
import hmac
import re
import signal
import socket
import ssl
import struct
import subprocess

import grpc
import pytest

from tests.support.cluster import BIN, wait_until
from tests.support.web import TOKEN, dashboard_of, fetch


def address_of(text):
    host, _, port = text.removeprefix("http://").rpartition(":")
    return host, int(port)


def test_http_needs_the_token_for_all_but_health(cluster):
    (a,), base = cluster.start("a"), dashboard_of(cluster.lighthouse)
    a.await_commit()
    assert fetch(f"{base}/health", None) == (200, "ok\n")
    for method, path in (
        ("GET", "/"),
        ("GET", "/status"),
        ("GET", "/metrics"),
        ("POST", "/kill"),
        ("POST", "/drain"),
    ):
        for token in (None, "wrong", TOKEN[:-1]):
            # A page of another site can have the browser send cookies, and can choose the query.
            status, body = fetch(
                f"{base}{path}?replica=a&token={TOKEN.replace(' ', '+')}",
                token,
                method,
                Cookie=f"token={TOKEN}",
            )
            assert status == 401 and '"jobs": [' not in body and "convoy_job" not in body
    assert fetch(f"{base}/kill?replica=a")[0] == fetch(f"{base}/kill?replica=a", method="OPTIONS")[0] == 405
    assert fetch(f"{base}/kill?replica=b", method="POST") == (
        400,
        "there is no live replica named b; `convoy status` lists them",
    )
    a.await_commit()
    assert fetch(f"{base}/drain?replica=a", method="POST")[0] == 200
    assert a.wait() == 0 and a.last["event"] == "left"


def test_grpc_needs_the_token_and_refuses_large_messages(cluster):
    method = "/convoy.Lighthouse/Attend"
    status_command = b"\x22\x00"
    with grpc.insecure_channel(cluster.address, [("grpc.enable_http_proxy", 0)]) as channel:

        def call(token, message=status_command):
            proof = (
                [("convoy-proof", hmac.new(token.encode(), method.encode(), "sha256").hexdigest())]
                if token
                else []
            )
            return list(channel.stream_stream(method)(iter([message]), metadata=proof, timeout=40))

        assert b'{"jobs": []}' in call(TOKEN)[0]
        for token in (None, "wrong"):
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                call(token)
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            call(TOKEN, bytes(65 << 10))


def greeting(group, secret, sender, receiver):
    head = struct.pack("<8sQII", b"convoy1", group, sender, receiver)
    return head + hmac.new(secret.encode(), head, "sha256").hexdigest().encode()


def test_an_old_quorums_secret_opens_no_snapshot(cluster):
    cluster.settings = {"heartbeat_timeout_ms": 30000}
    (a,) = cluster.start("a fault=tell")
    a.await_commit()
    b = cluster.worker("b", "fault=stop-heal")  # So that a is left serving.
    b.await_stopped()
    a.await_log(r"group \d+ of 2.*\n")
    old, current = re.findall(r"tell: group \d+ of \d has (\w+)", a.log)
    snapshots = re.findall(r"tell: snapshots at (\S+)", a.log)[0]
    wait_until(lambda: fetch(f"http://{snapshots}/snapshot", current)[0] == 200, "the snapshot")
    assert [fetch(f"http://{snapshots}/snapshot", secret)[0] for secret in (None, old, TOKEN)] == [401] * 3
    b.signal(signal.SIGCONT)
    cluster.finish(a, b)


def test_an_old_quorums_secret_opens_no_link(cluster):
    cluster.settings = {"heartbeat_timeout_ms": 30000}
    (a,) = cluster.start("a fault=tell")
    a.await_commit()
    cluster.worker("b", "fault=stop-open").await_stopped()
    a.await_log(r"group \d+ of 2.*\n")
    (_, old, _), (group, current, links) = re.findall(r"tell: group (\d+) of \d has (\w+) at (\S+)", a.log)
    for secret in (old, TOKEN, "", current):
        with socket.create_connection(address_of(links), 40) as link:
            link.sendall(greeting(int(group), secret, 1, 0))
            assert link.recv(88) == (greeting(int(group), current, 0, 1) if secret == current else b"")


def start_lighthouse_with_200_descriptors(cluster):
    command = [BIN / "convoy", "lighthouse", "--bind", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    lighthouse = cluster.spawn("lighthouse", ["prlimit", "--nofile=200", *command])
    cluster.address = lighthouse.await_log(r"listening on (\S+)\n")[1]
    return lighthouse


@pytest.mark.parametrize("port", ["control", "dashboard"])
def test_a_burst_that_could_take_every_descriptor_does_not_end_the_listening(cluster, port):
    lighthouse = start_lighthouse_with_200_descriptors(cluster)
    crowded = address_of(cluster.address if port == "control" else dashboard_of(lighthouse))
    with contextlib.ExitStack() as stack:
        lighthouse.signal(signal.SIGSTOP)
        lighthouse.await_stopped()
        for _ in range(300):
            stack.enter_context(socket.create_connection(crowded))
        lighthouse.signal(signal.SIGCONT)
        wait_until(
            lambda: lighthouse.usage()["descriptors"] >= (200 if port == "dashboard" else 130), "the crowd"
        )
        assert cluster.convoy("status").returncode != 0
    wait_until(lambda: lighthouse.usage()["descriptors"] < 50, "the crowd to go")
    cluster.finish(*cluster.start("a", "b"))
    assert fetch(f"{dashboard_of(lighthouse)}/status")[0] == 200


def test_connections_beyond_the_limit_are_closed_and_idle_ones_delay_nobody(cluster):
    lighthouse = start_lighthouse_with_200_descriptors(cluster)
    a, b = cluster.start("a", "b")
    a.await_commit(contributors=2)
    with contextlib.ExitStack() as stack:
        for _ in range(10):
            slow = stack.enter_context(socket.create_connection(address_of(dashboard_of(lighthouse))))
            slow.sendall(b"GET /status HTTP/1.1\r\nHost")
        crowd = []
        while len(crowd) < 250:
            connection = stack.enter_context(socket.create_connection(address_of(cluster.address), 40))
            crowd.append(bool(connection.recv(1)))  # A server of HTTP/2 speaks first.
        assert 80 < sum(crowd) < 200 - 64 and not crowd[-1]
        b.kill()
        a.await_commit(contributors=1)
        assert fetch(f"{dashboard_of(lighthouse)}/status")[0] == 200
    cluster.finish(a, cluster.worker("c"))


def make_certificate(folder, name, host="IP:127.0.0.1"):
    chain, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -addext"
    subprocess.run(
        [*command.split(), f"subjectAltName={host}", "-out", chain, "-keyout", key],
        check=True,
        capture_output=True,
    )
    return chain, key


@pytest.fixture
def secured(cluster):
    chain, key = make_certificate(cluster.folder, "lighthouse")
    chain.write_bytes(b"A comment, as some tools add\r\n" + chain.read_bytes().replace(b"\n", b"\r\n"))
    cluster.lighthouse.kill()
    cluster.start_lighthouse(tls_cert=chain, tls_key=key)
    cluster.settings = {"tls_ca": chain}
    return cluster


def test_control_the_dashboard_and_snapshots_use_tls(secured):
    chain, key = make_certificate(secured.folder, "replica", "DNS:elsewhere")
    a = secured.worker("a", "fault=tell", "ballast=20000000")
    a.await_commit()
    b = secured.worker("b", "ballast=20000000", tls_cert=chain, tls_key=key)
    b.await_commit(contributors=2)
    with pytest.raises(ConnectionError):
        fetch(f"http://{re.findall(r'tell: snapshots at (.*)', a.log)[0]}/snapshot")
    a.kill()
    c = secured.worker("c", "ballast=20000000")
    assert c.await_commit(contributors=2)["heals"] == 1
    base, trusting = (
        dashboard_of(secured.lighthouse),
        ssl.create_default_context(cafile=secured.settings["tls_ca"]),
    )
    assert base.startswith("https://") and fetch(f"{base}/status", context=trusting)[0] == 200
    assert fetch(f"{base}/status", "wrong", context=trusting)[0] == 401
    assert "job default: training" in secured.convoy("status", **secured.settings).stdout
    assert "set CONVOY_TLS_CA" in secured.convoy("status").stderr
    secured.finish(b, c)


def test_a_joiner_takes_no_snapshot_from_a_server_with_another_key(secured):
    secured.worker("a", "fault=impostor").await_commit()
    secured.worker("b").await_log("the heal from a failed: .*(pinned|public key)")


def test_a_lighthouse_that_cannot_prove_itself_is_refused(secured):
    other, _ = make_certificate(secured.folder, "other")
    untrusted = secured.worker("a", tls_ca=other)
    misnamed = secured.worker("b", lighthouse=secured.address.replace("127.0.0.1", "localhost"))
    assert [untrusted.wait(), misnamed.wait()] == [18, 18]
    assert "certificate verify failed" in untrusted.log and "is not in peer certificate" in misnamed.log


def test_wrong_certificate_files_are_named(cluster):
    (chain, key), (_, other_key) = (make_certificate(cluster.folder, name) for name in "ab")
    for given, message in (
        ((chain, other_key), "is not that of the first certificate"),
        ((key, key), "holds no certificate"),
        ((chain, chain), "holds no unencrypted private key"),
        ((chain, ""), "only the certificate is given"),
        ((cluster.folder / "missing", key), "missing: No such file"),
    ):
        assert message in cluster.convoy("lighthouse", tls_cert=given[0], tls_key=given[1]).stderr
