"""Hosts in network namespaces of our own, which nftables can cut off from one another."""

import functools
import os
import subprocess
from collections.abc import Iterable


def _run(*command: str, script: str | None = None) -> None:
    subprocess.run(command, input=script, text=True, check=True, capture_output=True)


@functools.cache
def available() -> bool:
    try:
        _run(
            "unshare",
            "--net",
            "sh",
            "-c",
            "ip link add one type veth && ip link add hub type bridge && nft add table inet t",
        )
    except (OSError, subprocess.CalledProcessError):
        return False
    return os.geteuid() == 0


class Network:
    """Each host is joined to a bridge. The host "lighthouse" has the bridge itself."""

    def __init__(self) -> None:
        self._keepers: dict[str, subprocess.Popen[bytes]] = {}
        self._add_namespace("lighthouse")
        # Left to itself, a bridge changes its address as ports are added, which cuts off the earlier hosts.
        bridge = "link add hub address 02:00:00:00:00:01 type bridge"
        self._ip("lighthouse", bridge, "addr add 10.77.0.1/24 dev hub", "link set hub up")

    def _add_namespace(self, host: str) -> None:
        # The namespace lasts as long as this process, which ends when we do. So nothing is left behind.
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        keeper = self._keepers[host] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert keeper.stdout and keeper.stdout.readline()
        self._ip(host, "link set lo up")

    def _ip(self, host: str, *commands: str) -> None:
        _run(*self.enter(host), "ip", "-batch", "-", script="\n".join(commands) + "\n")

    def address(self, host: str) -> str:
        return f"10.77.0.{1 + list(self._keepers).index(host)}"

    def enter(self, host: str) -> list[str]:
        """What to put before a command to run it on `host`, which is made if need be."""
        if host not in self._keepers:
            self._add_namespace(host)
            port = f"port{len(self._keepers)}"
            add = f"link add {port} type veth peer name eth0 netns {self._keepers[host].pid}"
            self._ip("lighthouse", add, f"link set {port} master hub up")
            self._ip(host, f"addr add {self.address(host)}/24 dev eth0", "link set eth0 up")
        return ["nsenter", f"--net=/proc/{self._keepers[host].pid}/ns/net"]

    def _filter(self, host: str, blocked: Iterable[str]) -> None:
        drops = "".join(f"ip saddr {self.address(other)} drop\n" for other in blocked)
        table = f"table inet cut {{\nchain in {{\ntype filter hook input priority 0\n{drops}}}\n}}\n"
        _run(*self.enter(host), "nft", "-f", "-", script="flush ruleset\n" + table)

    def cut(self, one_side: list[str], other_side: list[str]) -> None:
        """Drops all packets between the two sides."""
        for host in one_side:
            self._filter(host, other_side)
        for host in other_side:
            self._filter(host, one_side)

    def limit(self, host: str, megabits: int) -> None:
        """Of what the host sends."""
        shape = f"tbf rate {megabits}mbit burst {max(megabits // 8, 16)}kb latency 20ms"
        _run(*self.enter(host), "tc", "qdisc", "replace", "dev", "eth0", "root", *shape.split())

    def mend(self) -> None:
        for host in self._keepers:
            self._filter(host, [])

    def close(self) -> None:
        for keeper in self._keepers.values():
            keeper.communicate()
