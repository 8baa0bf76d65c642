"""One of two replicas on a slow link.

Usage: slow_loop.py ADDRESS allreduce MIB | diloco | torchft LIGHTHOUSE
"""

import importlib
import json
import sys
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

import convoy.torch
from convoy.torch.tensors import Compression

# A fragment of 4 MiB takes 175 ms at 200 Mbit/s, and has 250 ms.
FRAGMENTS, PERIOD, DELAY, STEP_SECONDS, SYNCS = 2, 10, 5, 0.05, 14
model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(FRAGMENTS)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
gradients = [torch.randn_like(parameter) for parameter in model.parameters()]


def allreduce(mebibytes: int) -> dict[str, list[float]]:
    kinds: list[Compression] = [None, "bf16", "int8", "fp8"]
    times: dict[str, list[float]] = {str(kind): [] for kind in kinds}
    values = torch.rand(mebibytes << 18, generator=torch.Generator().manual_seed(0))
    mean = torch.zeros_like(values)
    with convoy.torch.join(nn.Linear(1, 1)) as job:
        for step in job.steps(8 * len(kinds)):
            kind = kinds[step.index % len(kinds)]
            step.allreduce(torch.zeros(1)).wait()
            start = time.perf_counter()
            step.allreduce(values, out=mean, compression=kind).wait()
            assert step.commit()
            times[str(kind)].append(1000 * (time.perf_counter() - start))
            assert (mean - values).abs().max() < 0.07
            mean.zero_()
    return {kind: samples[1:] for kind, samples in times.items()}


def shares(steps: Iterable[object]) -> dict[str, list[float]]:
    """Compute is a sleep, as it is for a processor that waits for a GPU, and the inner optimizer."""
    starts, busy = [], []
    optimize: Any = torch.optim.SGD(model.parameters(), lr=0.1).step  # The same, without torchft's hooks.
    for _ in steps:
        starts.append(time.perf_counter())
        time.sleep(STEP_SECONDS)
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimize()
        busy.append(time.perf_counter() - starts[-1])
        optimizer.zero_grad()
        optimizer.step()
    rounds = range(2 * PERIOD, len(starts) - PERIOD, PERIOD)
    return {
        "percent": [100 * sum(busy[at : at + PERIOD]) / (starts[at + PERIOD] - starts[at]) for at in rounds]
    }


def ours() -> dict[str, list[float]]:
    with convoy.torch.diloco(
        model, optimizer, sync_every=FRAGMENTS * PERIOD, fragments=list(model), sync_delay=DELAY
    ) as job:
        return shares(job.steps(SYNCS * PERIOD))


def theirs(lighthouse: str) -> dict[str, list[float]]:
    peer, host = importlib.import_module("peer"), sys.argv[1]
    manager = peer.manager(
        lighthouse,
        host,
        model.state_dict,
        model.load_state_dict,
        host,
        60,
        min_replica_size=2,
        use_async_quorum=False,
        init_sync=False,
    )
    outer = [torch.optim.SGD(layer.parameters(), lr=0.7, momentum=0.9, nesterov=True) for layer in model]
    diloco = importlib.import_module("torchft.local_sgd").DiLoCo
    with diloco(
        manager,
        list(model),
        optimizer,
        outer,
        FRAGMENTS * PERIOD,
        pin_memory=False,
        fragment_sync_delay=DELAY,
    ):
        result = shares(range(SYNCS * PERIOD))
    assert manager.current_step() == SYNCS
    manager.shutdown()
    return result


what = sys.argv[2]
print(
    json.dumps(
        allreduce(int(sys.argv[3]))
        if what == "allreduce"
        else ours()
        if what == "diloco"
        else theirs(sys.argv[3])
    )
)
