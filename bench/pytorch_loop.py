"""One training loop under Convoy, DDP on Gloo, or torchft. It prints the time of each commit until killed.

Usage: pytorch_loop.py SYSTEM MODEL LOADER_WORKERS PLACE REPLICAS RENDEZVOUS
"""

import importlib
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import convoy.torch

SYSTEM, MODEL, WORKERS, PLACE, REPLICAS = sys.argv[1], sys.argv[2], *map(int, sys.argv[3:6])
RENDEZVOUS = sys.argv[6]
# The width and number of layers, and the batch size.
WIDTH, LAYERS, BATCH = {
    "compute": (512, 4, 256),
    "large": (2048, 4, 4),
    "tiny": (16, 300, 4),
    "small": (64, 2, 4),
    "paced": (512, 4, 4),  # It sleeps for 100 ms in each forward pass, as a loop that waits for a GPU would.
}[MODEL]

torch.manual_seed(0)
torch.set_flush_denormal(True)
model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
if MODEL == "paced":
    model.register_forward_hook(lambda *_: time.sleep(0.1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
data: Any = torch.randn(100_000 // WIDTH * BATCH, WIDTH)


def stock_batches() -> Iterator[torch.Tensor]:
    if not WORKERS:
        return itertools.repeat(data[:BATCH])
    sampler = (number % len(data) for number in itertools.count())
    return iter(DataLoader(data, BATCH, sampler=sampler, num_workers=WORKERS))


def under_convoy() -> Iterator[tuple[int, int]]:
    with convoy.torch.join(model, optimizer, start_replicas=REPLICAS) as job:
        loader = job.loader(data, BATCH, num_workers=WORKERS)
        for step in job.steps():
            for batch in step.batches:
                step.backward(model(loader[batch] if WORKERS else data[:BATCH]).square().mean())
            if step.commit():
                optimizer.step()
                yield step.index, step.member_count


def under_ddp(as_views: bool) -> Iterator[tuple[int, int]]:
    dist.init_process_group("gloo", init_method=f"file://{RENDEZVOUS}", rank=PLACE, world_size=REPLICAS)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_views)
    for index, inputs in enumerate(stock_batches()):
        optimizer.zero_grad()
        wrapped(inputs).square().mean().backward()
        optimizer.step()
        yield index, REPLICAS


def under_torchft(with_wrapper: bool) -> Iterator[tuple[int, int]]:
    peer = importlib.import_module("peer")
    torchft = peer.torchft

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    def save() -> dict[str, Any]:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    manager = peer.manager(
        RENDEZVOUS, f"replica_{PLACE}", save, load, gloo_timeout=float(os.environ["GLOO_TIMEOUT"])
    )
    wrapped = torchft.DistributedDataParallel(manager, model) if with_wrapper else model
    managed = torchft.Optimizer(manager, optimizer)
    for inputs in stock_batches():
        before = manager.current_step()
        managed.zero_grad()
        wrapped(inputs).square().mean().backward()
        if not with_wrapper:
            for work in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
                work.wait()
        managed.step()
        if manager.current_step() > before:
            yield manager.current_step() - 1, manager.num_participants()


LOOPS: dict[str, Callable[[], Iterator[tuple[int, int]]]] = {
    "Convoy": under_convoy,
    "DDP": lambda: under_ddp(False),
    "DDP with bucket views": lambda: under_ddp(True),
    "torchft": lambda: under_torchft(True),
    # The wrapper of torchft 0.2.0 fails an assertion when a peer dies, so stalls are measured without it.
    "torchft, no wrapper": lambda: under_torchft(False),
}
for index, contributors in LOOPS[SYSTEM]():
    event = {"event": "commit", "step": index, "contributors": contributors, "time": time.monotonic()}
    print(json.dumps(event | {"sum": [*model[-1].parameters()][-1].detach().sum().item()}), flush=True)
