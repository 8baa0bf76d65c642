"""One of two ranks that trace a model sharded with DTensor, split its graph and compare.

Usage: traced.py STORE RANK
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from convoy.torch.graph import split

rank = int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(6, 7), nn.LayerNorm(7), nn.GELU(), nn.Linear(7, 8), nn.Tanh(), nn.Linear(8, 4)
)
# Uneven shards, and one weight that is sharded by its columns.
sharded = {
    name: distribute_tensor(weight.detach(), mesh, [Shard(int(name == "5.weight"))])
    for name, weight in model.named_parameters()
}


def whole(part, like):
    spread = DTensor.from_local(part, mesh, like.placements, shape=like.shape, stride=like.stride())
    return spread.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial("avg")])


def forward(inputs, *parts):
    return torch.func.functional_call(
        model,
        {name: whole(part, like) for (name, like), part in zip(sharded.items(), parts, strict=True)},
        inputs,
    )


def gathers(module):
    return sum("all_gather" in str(node.target) for node in module.graph.nodes)


parts = [weight.to_local().clone().requires_grad_() for weight in sharded.values()]
for recomputes in (False, True):

    def step(*arguments, recomputes=recomputes):
        *own, inputs, incoming = arguments
        outputs = (
            checkpoint(forward, inputs, *own, use_reentrant=False) if recomputes else forward(inputs, *own)
        )
        return (*torch.autograd.grad(outputs, own, incoming.t()), outputs)

    torch.manual_seed(1 + rank)
    traced = make_fx(step)(*parts, torch.randn(5, 6), torch.randn(4, 5))
    prologue, main, epilogue = split(traced, len(parts), len(parts))
    assert gathers(traced) == len(parts) * (1 + recomputes) and gathers(prologue) == len(parts)
    assert "c10d" not in main.code and epilogue.code.count("reduce_scatter_tensor.") == len(parts), main.code
    others = torch.randn(5, 6), torch.randn(4, 5)
    expected = step(*parts, *others)
    with torch.no_grad():
        *unreduced, outputs = main(*prologue(*parts), *others)
        torch.testing.assert_close((*epilogue(*unreduced), outputs), traced(*parts, *others), rtol=0, atol=0)
        torch.testing.assert_close((*epilogue(*unreduced), outputs), expected)
dist.destroy_process_group()
# PyTorch aborts if a thread of its Gloo lets go of a tensor while the interpreter is shutting down.
os._exit(0)
