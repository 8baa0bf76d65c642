"""Runs a lighthouse and workers as real processes, and checks what they have done."""

import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tests.support.network import Network

ROOT = Path(__file__).parents[2]
BUILD = ROOT / os.environ.get("CONVOY_BUILD", "build")
BIN = BUILD / "bin"
PATIENCE = 40

Event = dict[str, Any]
T = TypeVar("T")


def environment(**settings: object) -> dict[str, str]:
    """Ours, without what would steer Convoy. A lower-case name stands for its CONVOY_ variable."""
    steering = ("CONVOY_", "SLURM_", "RANK", "WORLD_SIZE")
    result = {name: value for name, value in os.environ.items() if not name.startswith(steering)}
    result["CONVOY_TOKEN"] = "a token for tests"
    result["TSAN_OPTIONS"] = "ignore_noninstrumented_modules=1 halt_on_error=1"
    for name, value in settings.items():
        result[f"CONVOY_{name.upper()}" if name.islower() else name] = str(value)
    return result


def wait_until(condition: Callable[[], T | None], what: str, patience: float = PATIENCE) -> T:
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {patience} s for {what}"
        time.sleep(0.004)
    return result


class Process:
    """Its standard output is read as lines of JSON, and its standard error as a log."""

    def __init__(self, name: str, command: Sequence[object], variables: dict[str, str], stem: Path) -> None:
        self.name = name
        self.rank = int(variables.get("RANK", 0))
        self.out_path, self.log_path = stem.with_suffix(".out"), stem.with_suffix(".log")
        self._events: list[Event] = []
        self._read = 0
        with self.out_path.open("w") as out, self.log_path.open("w") as log:
            arguments = ["setpriv", "--pdeathsig=KILL", *map(str, command)]
            self.popen = subprocess.Popen(arguments, stdout=out, stderr=log, env=variables, process_group=0)

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    @property
    def events(self) -> list[Event]:
        with self.out_path.open("rb") as out:
            out.seek(self._read)
            lines = out.read().split(b"\n")[:-1]
        self._read += sum(len(line) + 1 for line in lines)
        self._events += [json.loads(line) for line in lines if line.startswith(b"{")]
        return self._events

    @property
    def commits(self) -> list[Event]:
        return [event for event in self.events if event.get("event") == "commit"]

    @property
    def last(self) -> Event:
        return self.events[-1]

    @property
    def alive(self) -> bool:
        return self.popen.poll() is None

    def await_(self, condition: Callable[[], T | None], what: str, patience: float = PATIENCE) -> T:
        def check() -> T | None:
            alive, result = self.alive, condition()
            assert result or alive, (
                f"{self.name} exited with {self.popen.returncode} before {what}:\n{self.log[-2000:]}"
            )
            return result

        return wait_until(check, f"{self.name}: {what}", patience)

    def await_log(self, pattern: str) -> re.Match[str]:
        return self.await_(lambda: re.search(pattern, self.log), f"a log line like {pattern!r}")

    def await_commit(self, step: int = 0, contributors: int = 0, patience: float = PATIENCE) -> Event:
        """Waits for a commit from now on, of at least this step and with just so many contributors."""
        now, seen = time.monotonic(), max(len(self.events) - 1, 0)

        def find() -> Event | None:
            nonlocal seen
            fresh = self.events[seen:]
            seen += len(fresh)
            fitting = (e for e in fresh if e["event"] == "commit" and e["step"] >= step and e["time"] > now)
            return next((e for e in fitting if contributors in (0, e["contributors"])), None)

        return self.await_(find, f"a commit of step {step} or later by {contributors or 'any'}", patience)

    def await_stopped(self) -> None:
        stat = Path(f"/proc/{self.popen.pid}/stat")
        self.await_(lambda: stat.read_text().rpartition(")")[2].split()[0] == "T", "being stopped")

    def signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def wait(self) -> int:
        return self.popen.wait(PATIENCE)

    def kill(self) -> None:
        self.popen.kill()
        self.wait()

    def usage(self) -> dict[str, int]:
        status = Path(f"/proc/{self.popen.pid}/status").read_text()
        fields = {name: int(value) for name, value in re.findall(r"(\w+):\s+(\d+)", status)}
        descriptors = len(os.listdir(f"/proc/{self.popen.pid}/fd"))
        return {
            "descriptors": descriptors,
            "threads": fields["Threads"],
            "kib": fields["VmRSS"],
            "peak_kib": fields["VmHWM"],
        }


class Cluster:
    def __init__(self, folder: Path, network: Network | None = None) -> None:
        self.folder, self.network = folder, network
        self.settings: dict[str, object] = {}  # For all workers that start from now on.
        self.arguments: list[str] = []
        self.processes: list[Process] = []
        self.workers: list[Process] = []
        self.address = f"{network.address('lighthouse') if network else '127.0.0.1'}:0"
        self.lighthouse: Process

    def spawn(
        self, name: str, command: Sequence[object], host: str = "lighthouse", /, **settings: object
    ) -> Process:
        entry = self.network.enter(host) if self.network else []
        stem = self.folder / f"{len(self.processes):04}-{re.sub(r'[^a-z0-9-]', '_', name)[:40]}"
        self.processes.append(Process(name, [*entry, *command], environment(**settings), stem))
        return self.processes[-1]

    def start_lighthouse(self, **settings: object) -> Process:
        """At the same address as the last one, if there was one."""
        command = [BIN / "convoy", "lighthouse", "--bind", self.address, "--http", "127.0.0.1:0"]
        self.lighthouse = self.spawn("lighthouse", command, **settings)
        self.address = self.lighthouse.await_log(r"listening on (\S+)\n")[1]
        return self.lighthouse

    def worker(self, name: str, /, *arguments: str, **settings: object) -> Process:
        settings = {"lighthouse": self.address, "replica": name, **self.settings, **settings}
        self.workers.append(self.spawn(name, [BIN / "worker", *self.arguments, *arguments], name, **settings))
        return self.workers[-1]

    def ranks(self, name: str, count: int, *arguments: str, **settings: object) -> list[Process]:
        return [
            self.worker(name, *arguments, RANK=rank, WORLD_SIZE=count, **settings) for rank in range(count)
        ]

    def start(self, *replicas: str, **settings: Any) -> list[Process]:
        """Starts a job. Each replica is a name, followed by any arguments of its own."""
        return [
            self.worker(*replica.split(), start_replicas=len(replicas), **settings) for replica in replicas
        ]

    def convoy(self, *arguments: str, **settings: object) -> subprocess.CompletedProcess[str]:
        entry = self.network.enter("lighthouse") if self.network else []
        variables = environment(**{"lighthouse": self.address, **settings})
        command = [*entry, str(BIN / "convoy"), *arguments]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=PATIENCE)

    def states(self) -> dict[str, str]:
        jobs = json.loads(self.convoy("status", "--json").stdout)["jobs"]
        return {replica["name"]: replica["state"] for job in jobs for replica in job["replicas"]}

    def check_one_state(self) -> None:
        hashes: dict[tuple[str, int], str] = {}
        for worker in self.workers:
            for event in worker.events:
                if event["event"] in ("begin", "commit"):
                    known = hashes.setdefault((event["tag"], worker.rank), event["hash"])
                    assert known == event["hash"], f"{worker.name} diverged at step {event['step']}"

    def history(self, last: Event) -> list[Event]:
        """The steps that lead to a state, from the first. No batch may be in two, or be passed over."""
        by_tag = {event["tag"]: event for worker in self.workers for event in worker.commits}
        steps = [by_tag[last["tag"]]]
        while steps[-1]["step"] > 0:
            steps.append(by_tag[steps[-1]["parent"]])
        batches = [batch for step in steps for batch in step["batches"]]
        assert len(set(batches)) == len(batches), "a batch was used twice"
        passed_over = set(range(max(batches))) - set(batches)
        assert all(batch > min(steps[0]["batches"]) for batch in passed_over), (
            f"batches {passed_over} were lost"
        )
        return steps[::-1]

    def finish(self, *workers: Process) -> list[Event]:
        """Checks that these reach one state, has them leave, and returns the history that they share."""
        # Past any replay after a last failure, whose returned batches would look lost.
        step = max(worker.await_commit()["step"] for worker in workers) + 2
        for worker in workers:
            worker.await_commit(step)
        tags = {event["tag"] for worker in workers for event in worker.commits if event["step"] == step}
        last = next(event for event in reversed(workers[0].commits) if event["step"] == step)
        assert all(any(event["tag"] == last["tag"] for event in worker.commits) for worker in workers), tags
        for worker in workers:
            worker.signal(signal.SIGTERM)
        for worker in workers:
            assert worker.wait() == 0, worker.log[-2000:]
        self.check_one_state()
        return self.history(last)

    def close(self) -> None:
        """Ends every process that is left, and fails if any crashed or saw a wrong result."""
        running = [process for process in self.processes if process.alive]
        for process in reversed(running):
            if process.name == "lighthouse":
                process.signal(signal.SIGCONT)
                process.signal(signal.SIGTERM)
                process.wait()
            else:
                os.killpg(process.popen.pid, signal.SIGKILL)
                process.wait()
        if self.network:
            self.network.close()
        for process in self.processes:
            status, log = process.popen.returncode, process.log
            crashed = -status in (
                signal.SIGSEGV,
                signal.SIGABRT,
                signal.SIGBUS,
                signal.SIGFPE,
                signal.SIGPIPE,
            )
            assert not crashed and not re.search("Sanitizer|runtime error|WRONG RESULT", log), log[-6000:]
