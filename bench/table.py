"""A measurement, and how it is printed."""

from dataclasses import dataclass
from statistics import median

HEADING = f"{'':62}{'median':>14}{'range':>20}{'beside':>15}{'ratio':>8}"


@dataclass
class Row:
    name: str
    samples: list[float]
    unit: str
    bare: float | None = None

    def __str__(self) -> str:
        middle = median(self.samples)
        spread = f"{min(self.samples):.4g} to {max(self.samples):.4g}" if len(self.samples) > 1 else ""
        beside = f"{self.bare:>15.4g}{middle / self.bare:>8.2f}" if self.bare else ""
        return f"{self.name:62}{middle:>10.4g} {self.unit:3}{spread:>20}{beside}".rstrip()
