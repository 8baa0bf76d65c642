"""A measurement, and how it is printed."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

HEADING = f"{'':66}{'median':>11}{'range':>26}{'limit':>10}{'ratio':>9}{'goal':>6}"


@dataclass
class Peer:
    name: str
    samples: list[float]
    goal: float = 2


@dataclass
class Row:
    """Where there are peers, less is better. `limit` is that of bare sockets, a plain copy or the link."""

    name: str
    samples: list[float]
    unit: str
    limit: float | None = None
    peers: Sequence[Peer] = ()

    def _ratio(self, peer: Peer) -> float:
        return median(peer.samples) / median(self.samples)

    def _line(self, name: str, samples: list[float]) -> str:
        spread = f"{min(samples):.4g} to {max(samples):.4g}" if len(samples) > 1 else ""
        return f"{name:66}{median(samples):>11.4g} {self.unit:5}{spread:>20}"

    def as_text(self) -> Iterator[str]:
        yield (self._line(self.name, self.samples) + (f"{self.limit:>10.4g}" if self.limit else "")).rstrip()
        for peer in self.peers:
            ratio = self._ratio(peer)
            verdict = f"{ratio:>19.2f}{peer.goal:>6g}{'  missed' if ratio < peer.goal else ''}"
            yield self._line(f"    {peer.name}", peer.samples) + verdict

    def as_json(self) -> Iterator[str]:
        for peer in self.peers:
            yield json.dumps(
                {
                    "name": f"{self.name}, against {peer.name}",
                    "ours": median(self.samples),
                    "peer": median(peer.samples),
                    "unit": self.unit,
                    "ratio": self._ratio(peer),
                    "goal": peer.goal,
                }
            )
