"""Streaming DiLoCo on Fashion-MNIST, with a byte for each weight on the wire.

convoy run --replicas 3 --kill-every 10 -- python train_diloco.py [STEPS]
"""

import sys

import fashion
import torch
from torch.nn.functional import cross_entropy

import convoy.torch

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 5000
model = fashion.make_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

with convoy.torch.diloco(
    model, optimizer, scheduler, sync_every=50, fragments=2, sync_delay=5, compression="int8"
) as job:
    loader = job.loader(fashion.load("train"), batch_size=128)
    for step in job.steps(steps):
        for batch in step.batches:
            images, labels = loader[batch]
            torch.autograd.backward(cross_entropy(model(images), labels))
        optimizer.step()

print(f"test accuracy {fashion.accuracy(model):.4f}")
