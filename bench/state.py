"""What looking after the state costs a healthy job: checkpoints and audits."""

import shutil
from collections.abc import Iterator
from statistics import median

from bench.table import Row
from bench.transfers import KIB, MIB, measure, size_name
from tests.support.cluster import Cluster


def save(cluster: Cluster) -> Iterator[Row]:
    for tensors, size in ((256, 4 * MIB), (10_000, KIB), (100_000, KIB)):
        results = []
        for _ in range(5):
            store = cluster.folder / "store"
            results.append(measure(cluster, "save", tensors, size, checkpoint_dir=store, checkpoint_every=1))
            shutil.rmtree(store)
        name = f"save, {tensors} tensors of {size_name(size)}"
        copy_ms = median(result["copy_ms"] for result in results)
        yield Row(f"{name}: training held", [result["held_ms"] for result in results], "ms", copy_ms)
        yield Row(f"{name}: on disk after", [result["saved_ms"] for result in results], "ms")
        yield Row(f"{name}: beyond one copy", [result["extra_kib"] / KIB for result in results], "MiB")


def audit(cluster: Cluster) -> Iterator[Row]:
    for tensors, size in ((2, MIB), (256, 4 * MIB), (10_000, KIB)):
        result = measure(cluster, "audit", tensors, size)
        name = f"audit, {tensors} tensors of {size_name(size)}"
        yield Row(f"{name}: each", [result["each_ms"]], "ms")
        yield Row(f"{name}: share of the time", [100 * result["share"]], "%")
