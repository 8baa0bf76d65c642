"""Random faults on real processes. Usage: python -m tests.support.chaos [FAULTS [FIRST_SEED]]

It takes CONVOY_BACKEND from the environment. With nccl, the tensors are on the GPU.
"""

import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support import network
from tests.support.cluster import Cluster, wait_until

HEARTBEAT_TIMEOUT = 0.5
FAULTS_PER_JOB = 100
# The errors that a replica may end with: a sibling died, or it began a run of its own while the job was
# hidden from a restarted lighthouse.
EXCUSES = {24: "rank", 17: "two runs never merge"}


class Chaos:
    """One job. Faults overlap, in bursts; after each burst the whole job must train again."""

    def __init__(self, cluster, seed):
        self.cluster, self.random = cluster, random.Random(seed)
        self.rank_count = 2 if seed % 3 == 2 else 1
        self.names = [f"r{index}" for index in range(self.random.randint(4, 8))]
        self.faults, self.undo, self.slowest = Counter(), [], 0
        cluster.settings = {
            "heartbeat_timeout_ms": int(1000 * HEARTBEAT_TIMEOUT),
            "min_replicas": self.random.choice([1, len(self.names) // 2 + 1]),
            "batches_per_step": self.random.choice([0, 0, 11]),
        }
        if seed % 2:
            cluster.settings |= {"checkpoint_dir": cluster.folder / "store", "checkpoint_every": 20}
        cluster.arguments = ["delay_ms=5", "gradient=40000", "ballast=300000", "adam"]
        cluster.settings["backend"] = backend = os.environ.get("CONVOY_BACKEND", "socket")
        cluster.arguments += ["cuda"] * (backend == "nccl")
        cluster.arguments += self.random.choice([[], [], ["read"], ["in_place", "gather"]])
        self.replicas = {name: cluster.ranks(name, self.rank_count) for name in self.names}

    @property
    def workers(self):
        return [worker for ranks in self.replicas.values() for worker in ranks]

    def restart_the_dead(self):
        for name, ranks in self.replicas.items():
            if all(worker.alive for worker in ranks):
                continue
            for worker in ranks:  # As a launcher would.
                worker.kill()
                status = worker.popen.returncode
                excused = status in EXCUSES and re.search(f"error: .*{EXCUSES[status]}", worker.log)
                assert status == -signal.SIGKILL or excused, worker.log
            self.replicas[name] = self.cluster.ranks(name, self.rank_count)

    def inject(self):
        cluster, victim = self.cluster, self.random.choice(self.workers)
        kind = self.random.choice(
            ["kill", "kill", "stop", "lighthouse"] + ["partition"] * bool(cluster.network)
        )
        if kind == "lighthouse" and not cluster.lighthouse.alive:
            kind = "kill"
        self.faults[kind] += 1
        if kind == "kill":
            victim.kill()
        elif kind == "stop":
            victim.signal(signal.SIGSTOP)
            self.undo.append(lambda: victim.signal(signal.SIGCONT))
        elif kind == "lighthouse":
            cluster.lighthouse.kill()
            self.undo.append(cluster.start_lighthouse)
        else:
            hosts = self.random.sample(
                [*self.names, "lighthouse"], self.random.randint(2, len(self.names) + 1)
            )
            middle = self.random.randrange(1, len(hosts))
            cluster.network.cut(hosts[:middle], hosts[middle:])
            self.undo.append(cluster.network.mend)

    def burst(self, count):
        for _ in range(count):
            self.inject()
            time.sleep(self.random.choice([0, 0.002, 0.01, 0.05, 0.2, 1.5 * HEARTBEAT_TIMEOUT]))
            if self.undo and self.random.random() < 0.5:
                self.undo.pop(0)()
            if self.random.random() < 0.7:
                self.restart_the_dead()
        while self.undo:
            self.undo.pop(0)()

    def await_whole_job(self):
        since = time.monotonic()

        def all_train_together():
            self.restart_the_dead()
            lasts = [worker.events[-1] if worker.events else {} for worker in self.workers]
            return all(
                last.get("time", 0) > since and last["contributors"] == len(self.names) for last in lasts
            )

        wait_until(all_train_together, "all replicas to train together", patience=90)
        self.slowest = max(self.slowest, time.monotonic() - since)

    def check_for_leaks(self):
        """A process that has been through many regroups must look like one that has been through few."""
        usages = [worker.usage() for worker in self.workers]
        for name, slack in (("descriptors", 8), ("threads", 4)):
            assert max(usage[name] for usage in usages) <= min(usage[name] for usage in usages) + slack, (
                usages
            )

    def run(self, faults):
        self.await_whole_job()
        while (left := faults - self.faults.total()) > 0:
            self.burst(min(left, self.random.randint(1, 8)))
            self.await_whole_job()
        self.check_for_leaks()
        assert not any(
            "differs" in process.log or "damaged" in process.log for process in self.cluster.processes
        )
        return self.cluster.finish(*self.workers)


def run_job(folder, seed, faults):
    cluster = Cluster(folder, network.Network() if network.available() else None)
    try:
        cluster.start_lighthouse()
        chaos = Chaos(cluster, seed)
        history = chaos.run(faults)
    finally:
        cluster.close()
    shape = f"{len(chaos.names)} replicas of {chaos.rank_count}"
    outcome = f"{len(history)} steps, whole again within {chaos.slowest:.1f} s"
    print(f"seed {seed}: {shape}, {dict(sorted(chaos.faults.items()))}, {outcome}", flush=True)
    return chaos.faults


def main(total=2000, first_seed=0):
    if not network.available():
        print("No partitions: they need root, network namespaces and nftables.")
    faults = Counter()
    for seed, done in enumerate(range(0, total, FAULTS_PER_JOB), first_seed):
        folder = Path(tempfile.mkdtemp(prefix=f"convoy-chaos-{seed}-"))
        faults += run_job(folder, seed, min(total - done, FAULTS_PER_JOB))
        shutil.rmtree(folder)  # The logs of a job that fails stay behind.
    print(f"Passed: {faults.total()} faults, {dict(faults)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
