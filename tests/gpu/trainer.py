"""Trains a small model on the GPU until it is killed. With the argument "cpu" it does so without one."""

import hashlib
import json
import sys

import torch
from torch import nn

import convoy.torch

device = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cuda")
model = nn.Sequential(nn.Linear(64, 2048), nn.BatchNorm1d(2048), nn.ReLU(), nn.Linear(2048, 1024)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
with convoy.torch.join(model=model, optimizer=optimizer) as job:
    for step in job.steps():
        for batch in step.batches:
            inputs = torch.randn(32, 64, generator=torch.Generator().manual_seed(batch)).to(device)
            step.backward(model(inputs).square().mean())
        if not step.commit():
            continue
        optimizer.step()
        moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
        sums = [
            tensor.flatten().view(torch.int32).sum().item()
            for tensor in [*model.state_dict().values(), *moments]
        ]
        digest = hashlib.sha256(repr(sums).encode()).hexdigest()
        print(
            json.dumps(
                {"step": step.index, "contributors": job.progress["contributors"], "state_hash": digest}
            ),
            flush=True,
        )
