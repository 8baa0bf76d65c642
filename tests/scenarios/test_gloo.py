import signal

import pytest

from tests.support.cluster import BUILD

pytestmark = pytest.mark.skipif(not (BUILD / "lib/libconvoy-gloo.so").exists(), reason="built without Gloo")


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_survivors_keep_the_step_when_a_replica_is_lost_inside_gloo(cluster, blow):
    cluster.settings = {"backend": "gloo", "heartbeat_timeout_ms": 1000}
    cluster.arguments = ["delay_ms=0", "gradient=600000"]
    a, b, c = cluster.start("a", "b", "c")
    c.await_commit(3, contributors=3)
    c.signal(blow)
    assert a.await_commit(contributors=2)["discarded"] == 0
    cluster.finish(a, b)


def test_gloo_takes_the_first_interface_that_is_named(cluster):
    wrong = cluster.worker("a", backend="gloo", GLOO_SOCKET_IFNAME="nowhere0,lo")
    assert wrong.wait() == 16
    assert 'GLOO_SOCKET_IFNAME: this host has no interface "nowhere0"' in wrong.log
    cluster.arguments = ["gradient=100000"]
    cluster.finish(*cluster.start("b", "c", backend="gloo", GLOO_SOCKET_IFNAME="lo,nowhere0"))
