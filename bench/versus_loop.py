"""One replica that holds Convoy, torchft and stock Gloo, and times them in turns. It prints lines of JSON.

Usage: versus_loop.py STORE_FILE PLACE REPLICAS step | allreduce DTYPE:COUNT... | heal TENSORS BYTES_EACH
"""

import contextlib
import importlib
import itertools
import json
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import convoy.torch

peer = importlib.import_module("peer")
PLACE, REPLICAS, WHAT, ARGUMENTS = int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], sys.argv[5:]
ROUNDS = 5
job_numbers = itertools.count()

torch.set_num_threads(1)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=PLACE, world_size=REPLICAS)
alone: Any = [dist.new_group([place]) for place in range(REPLICAS)][PLACE]


@contextlib.contextmanager
def convoy_steps(model: nn.Module, backend: str = "tcp") -> Iterator[Iterator[convoy.torch.Step]]:
    name = f"{os.environ['CONVOY_JOB']}-{next(job_numbers)}"
    with convoy.torch.join(
        model, group=alone, job=name, replica=str(PLACE), backend=backend, start_replicas=REPLICAS
    ) as job:
        yield job.steps()
        dist.barrier()


@contextlib.contextmanager
def torchft_lighthouse() -> Iterator[str]:
    server = None if PLACE else peer.torchft.coordination.LighthouseServer("127.0.0.1:0", REPLICAS)
    ports = [server and server.address().rpartition(":")[2]]
    dist.broadcast_object_list(ports)
    yield f"127.0.0.1:{ports[0]}"
    dist.barrier()
    if server:
        server.shutdown()


@contextlib.contextmanager
def torchft_manager(lighthouse: str, model: nn.Module, **options: Any) -> Iterator[Any]:
    manager = peer.manager(
        lighthouse, f"replica_{PLACE}", model.state_dict, model.load_state_dict, gloo_timeout=60, **options
    )
    yield manager
    dist.barrier()
    manager.shutdown(wait=False)


def in_turns(name: str, systems: dict[str, Callable[[], float]], rounds: int = ROUNDS) -> None:
    """The first round warms up. A time is that of the slowest replica."""
    seconds: dict[str, list[float]] = {system: [] for system in systems}
    for system in [*systems] * (rounds + 1):
        slowest = torch.tensor(systems[system](), dtype=torch.float64)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        seconds[system].append(slowest.item())
    print(json.dumps({"case": name} | {system: times[1:] for system, times in seconds.items()}), flush=True)


def timed(action: Callable[[], object], repeats: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    return (time.perf_counter() - start) / repeats


def time_steps(jobs: dict[str, Iterator[convoy.torch.Step]], manager: Any) -> None:
    def ours(steps: Iterator[convoy.torch.Step]) -> None:
        assert next(steps).commit()

    def theirs() -> None:
        manager.start_quorum()
        assert manager.should_commit()

    systems = {backend: partial(timed, partial(ours, steps), 2000) for backend, steps in jobs.items()}
    in_turns("step", {**systems, "torchft": partial(timed, theirs, 100)})


def time_allreduce(jobs: dict[str, Iterator[convoy.torch.Step]], manager: Any, case: str) -> None:
    dtype, count = case.split(":")
    pattern = (torch.arange(int(count)) % 16).to(getattr(torch, dtype))  # All sums are exact in bf16 too.
    tensor, expected = torch.empty_like(pattern), pattern + (REPLICAS - 1)
    repeats = max(1, min(100, (32 << 20) // tensor.nbytes))

    def checked(reduce: Callable[[], object]) -> float:
        torch.add(pattern, 2 * PLACE, out=tensor)
        seconds = timed(reduce, repeats)
        assert torch.equal(tensor, expected)
        return seconds

    def ours(steps: Iterator[convoy.torch.Step]) -> float:
        step = next(steps)
        seconds = checked(lambda: step.allreduce(tensor).wait())
        assert step.commit()
        return seconds

    def theirs() -> float:
        manager.start_quorum()
        manager.wait_quorum()
        seconds = checked(lambda: manager.allreduce(tensor).wait())
        assert manager.should_commit()
        return seconds

    def stock() -> None:
        dist.all_reduce(tensor)
        tensor.div_(REPLICAS)

    systems = {backend: partial(ours, steps) for backend, steps in jobs.items()}
    in_turns(case, {**systems, "torchft": theirs, "stock Gloo": partial(checked, stock)})


def time_healthy() -> None:
    with (
        convoy_steps(nn.Module(), "tcp") as over_tcp,
        convoy_steps(nn.Module(), "socket") as on_one_host,
        torchft_lighthouse() as lighthouse,
        torchft_manager(lighthouse, nn.Module(), init_sync=False) as manager,
    ):
        jobs = {"tcp": over_tcp, "socket": on_one_host}
        if WHAT == "step":
            time_steps(jobs, manager)
        for case in ARGUMENTS:
            time_allreduce(jobs, manager, case)


def time_heals(tensors: int, size: int) -> None:
    """At step 0 both systems copy one replica's state to the other. The clock starts before either joins."""
    model = nn.ParameterList(nn.Parameter(torch.empty(size // 4), False) for _ in range(tensors))

    def checked(heal: Callable[[contextlib.ExitStack], None]) -> float:
        for number, parameter in enumerate(model):
            parameter.fill_(2 * number + PLACE)
        # A virtual machine may give idle pages back to its host, which makes a first touch far slower.
        with mmap.mmap(-1, tensors * size * 5 // 4, mmap.MAP_PRIVATE) as pages:
            pages.madvise(mmap.MADV_HUGEPAGE)
            torch.frombuffer(pages, dtype=torch.uint8).fill_(1)
            dist.barrier()
        with contextlib.ExitStack() as stack:
            seconds = timed(partial(heal, stack), 1)
        sources = {int(end) - 2 * number for number, part in enumerate(model) for end in part.aminmax()}
        everyone: list[Any] = [None] * REPLICAS
        dist.all_gather_object(everyone, sources)
        assert everyone in ([{0}] * REPLICAS, [{1}] * REPLICAS)
        return seconds

    def ours(stack: contextlib.ExitStack) -> None:
        assert next(stack.enter_context(convoy_steps(model))).commit()

    def over_http(chunks: int) -> dict[str, Any]:
        return {
            "checkpoint_transport": peer.torchft.checkpointing.HTTPTransport(timedelta(seconds=60), chunks)
        }

    def over_gloo() -> dict[str, Any]:
        """It receives straight into the model, so a heal that fails leaves a mixture there."""
        group, module = peer.gloo(60), importlib.import_module("torchft.checkpointing.pg_transport")
        transport = module.PGTransport(
            group,
            timedelta(seconds=60),
            torch.device("cpu"),
            lambda: {"user": {"default": model.state_dict()}},
        )
        return {"pg": group, "checkpoint_transport": transport}

    def theirs(options: Callable[[], dict[str, Any]]) -> float:
        def heal(stack: contextlib.ExitStack) -> None:
            manager = stack.enter_context(torchft_manager(lighthouse, model, **options()))
            manager.start_quorum()
            manager.allreduce(torch.zeros(1)).wait()  # Or the source would withdraw its state too soon.
            assert manager.should_commit()

        with torchft_lighthouse() as lighthouse:
            return checked(heal)

    systems = {str(chunks): partial(theirs, partial(over_http, chunks)) for chunks in (0, 4, 16)}
    in_turns("heal", {"ours": partial(checked, ours), **systems, "gloo": partial(theirs, over_gloo)})


if WHAT == "heal":
    time_heals(*map(int, ARGUMENTS))
else:
    time_healthy()
os._exit(0)  # torchft's threads can crash an interpreter that is shutting down.
