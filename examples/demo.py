"""Trains three replicas on Fashion-MNIST, kills one, and reports what that cost."""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

BIN = Path(__file__).parents[1] / "build/bin"
STEPS, KILL_AT, VICTIM = 1500, 500, "replica-1"


@dataclass
class Replica:
    pid: int = 0
    commit_times: dict[int, float] = field(default_factory=dict)
    state_hash: str = ""
    accuracy: float | None = None
    heal_ms: float | None = None


def follow(line: str, replicas: dict[str, Replica]) -> None:
    """Takes note of one line from `convoy run`, and shows it unless it is one of the many steps."""
    if started := re.search(r"started (\S+) as process (\d+)", line):
        replicas[started[1]].pid = int(started[2])
    if healed := re.match(r"\[(\S+)\].* healed .* in ([\d.]+) ms", line):
        replicas[healed[1]].heal_ms = float(healed[2])
    if not (printed := re.match(r"\[(\S+)\] (\{.*)", line)):
        print(line, end="", flush=True)
        return
    replica, record = replicas[printed[1]], json.loads(printed[2])
    if "test_accuracy" in record:
        replica.accuracy = record["test_accuracy"]
        return
    replica.commit_times[record["step"]] = time.monotonic()
    replica.state_hash = record["state_hash"]
    if (record["step"] + 1) % 250 == 0:
        print(f"[{printed[1]}] step {record['step'] + 1}: state {replica.state_hash}", flush=True)


def gaps_ms(replica: Replica, steps: range) -> list[float]:
    return [
        1000 * (after - before) for before, after in pairwise(replica.commit_times[step] for step in steps)
    ]


def report(replicas: dict[str, Replica]) -> bool:
    survivors = [replica for name, replica in replicas.items() if name != VICTIM]
    usual = statistics.median(gaps_ms(survivors[0], range(KILL_AT)))
    longest = max(gap for replica in survivors for gap in gaps_ms(replica, range(KILL_AT - 1, KILL_AT + 10)))
    hashes = {replica.state_hash for replica in replicas.values()}
    accuracy = min(replica.accuracy or 0 for replica in replicas.values())
    print(f"\nSurvivors stalled  {max(longest - usual, 0):.1f} ms beyond a normal step of {usual:.1f} ms")
    print(f"Heal took          {replicas[VICTIM].heal_ms} ms")
    print(f"State hashes       {'equal' if len(hashes) == 1 else 'DIFFERENT'}: {', '.join(hashes)}")
    print(f"Test accuracy      {accuracy:.1%}")
    return len(hashes) == 1 and accuracy >= 0.85 and replicas[VICTIM].heal_ms is not None


def main() -> int:
    trainer = [str(BIN / "train-fashion"), "--steps", str(STEPS), "--step-delay-ms", "2", "--json"]
    command = [str(BIN / "convoy"), "run", "--replicas", "3", "--", *trainer]
    print("$", *(Path(word).name for word in command), flush=True)
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("CONVOY_") or name in ("CONVOY_TOKEN", "CONVOY_BACKEND")
    }
    replicas: dict[str, Replica] = defaultdict(Replica)
    killed = False
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=variables
    ) as run:
        for line in run.stdout or ():
            follow(line, replicas)
            if not killed and KILL_AT in replicas[VICTIM].commit_times:
                killed = True
                print(f"\n$ kill -9 {replicas[VICTIM].pid}  # {VICTIM}, at step {KILL_AT}\n", flush=True)
                os.kill(replicas[VICTIM].pid, signal.SIGKILL)
    return run.returncode or int(not report(replicas))


if __name__ == "__main__":
    sys.exit(main())
