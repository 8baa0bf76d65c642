"""FSDP2 inside each replica, and Convoy across them. Each torchrun is one replica.

convoy run --replicas 2 -- torchrun --standalone --nproc-per-node 2 train_hsdp.py [STEPS]
"""

import logging
import sys

import fashion
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

import convoy.torch

logging.basicConfig(level=logging.INFO, format="%(message)s")
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
dist.init_process_group("gloo")
model = fashion.make_model()
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

with convoy.torch.join(model=model, optimizer=optimizer) as job:
    loader = job.loader(fashion.load("train"), batch_size=64)  # For each rank.
    for step in job.steps(steps):
        for batch in step.batches:
            images, labels = loader[batch]
            step.backward(cross_entropy(model(images), labels))
        if step.commit():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

print(f"test accuracy {fashion.accuracy(model):.4f}")
dist.destroy_process_group()
