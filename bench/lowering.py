"""Lowering a large pipeline schedule, beside PyTorch."""

import re
import subprocess
import time
from collections.abc import Iterator

from bench.table import Peer, Row
from tests.support import schedules
from tests.support.cluster import BIN, Cluster


def lowering(cluster: Cluster) -> Iterator[Row]:
    shape = ["--ranks", "64", "--stages-per-rank", "8", "--microbatches", "256"]
    command = [str(BIN / "convoy"), "schedule", "lower"]
    lowered = subprocess.check_output([*command, "Interleaved1F1B", *shape], text=True)
    rows = [re.findall(r"\b\d+[FB]\d+", row) for row in lowered.split()]
    (path := cluster.folder / "schedule.csv").write_text(schedules.as_csv(rows))
    actions, start = schedules.parse_for_pytorch(rows), time.perf_counter()
    theirs = schedules.lower_in_pytorch(actions, 256, 3)
    peer_ms, ours = 1000 * (time.perf_counter() - start), []
    for _ in range(7):
        start = time.perf_counter()
        lowered = subprocess.check_output([*command, path], text=True)
        ours.append(1000 * (time.perf_counter() - start))
    assert lowered == schedules.csv_from_pytorch(theirs)
    yield Row(
        "lowering 64 ranks of 8 stages, 256 microbatches, file to file",
        ours,
        "ms",
        peers=[Peer("PyTorch", [peer_ms], 20)],
    )
