"""Data parallelism on Fashion-MNIST.

convoy run --replicas 3 --kill-every 10 -- python train_ddp.py [STEPS]
"""

import logging
import signal
import sys

import fashion
import torch
from torch.nn.functional import cross_entropy

import convoy.torch

logging.basicConfig(level=logging.INFO, format="%(message)s")
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 5000
model = fashion.make_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

with convoy.torch.join(model=model, optimizer=optimizer, scheduler=scheduler) as job:
    signal.signal(signal.SIGTERM, lambda *_: job.leave())  # When preempted, finish the step and go.
    loader = job.loader(fashion.load("train"), batch_size=128)
    for step in job.steps(steps):
        total = 0.0
        for batch in step.batches:
            images, labels = loader[batch]
            loss = cross_entropy(model(images), labels)
            step.backward(loss, weight=len(labels))
            total += loss.item()
        mean_loss = step.mean(total)
        if step.commit():
            optimizer.step()
            scheduler.step()
            if step.is_leader and step.index % 100 == 0:
                print(f"step {step.index}: loss {mean_loss:.3f}")

print(f"test accuracy {fashion.accuracy(model):.4f}")
