"""Starts a lighthouse for stock torchft."""

import contextlib
import socket
import sys
from pathlib import Path

from tests.support.cluster import BIN, Cluster, Process


def start_lighthouse(cluster: Cluster, ours: bool, *flags: object) -> tuple[Process, str]:
    """Ours or its own, with the same flags. Returns its address too."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    own = [BIN / "convoy", "lighthouse", "--torchft", "--http", "127.0.0.1:0"]
    program = own if ours else [Path(sys.executable).with_name("torchft_lighthouse")]
    server = cluster.spawn("for-torchft", [*program, "--bind", f"{host}:{port}", *flags])

    def listens() -> bool:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection((host, port)):
            return "listening on" in server.log
        return False

    server.await_(listens, "listening")
    return server, f"{host}:{port}"
