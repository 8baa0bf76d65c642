"""Trains the same model under stock DDP and under Convoy, and prints how far apart the states end.
Usage: parity.py PLACE RENDEZVOUS_FILE COMPILER_BACKEND, in two processes."""

import contextlib
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import convoy.torch

PLACE, STEPS, ACCUMULATED = int(sys.argv[1]), 8, 2


class Run:
    def __init__(self, variant):
        torch.manual_seed(0)
        self.variant, self.dtype = variant, torch.bfloat16 if variant == "bf16" else torch.float32
        self.model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 4)).to(
            self.dtype
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        self.scaler = torch.amp.GradScaler(
            "cpu", init_scale=256, growth_interval=3, enabled=variant == "mixed"
        )

    def compiled(self, model):
        return torch.compile(model, backend=sys.argv[3]) if self.variant == "compiled" else model

    def loss(self, model, batch):
        inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(batch)).to(self.dtype)
        with torch.autocast("cpu", torch.float16, enabled=self.variant == "mixed"):
            return self.scaler.scale((model(inputs) - inputs[:, :4]).square().mean())

    def update(self):
        self.scaler.unscale_(self.optimizer)
        assert nn.utils.clip_grad_norm_(self.model.parameters(), 0.1) > 0.1
        self.scaler.step(self.optimizer)
        self.scaler.update()


def under_ddp(run):
    wrapper = DistributedDataParallel(run.model)
    model = run.compiled(wrapper)
    for step in range(STEPS):
        run.optimizer.zero_grad()
        for turn in range(ACCUMULATED):
            with wrapper.no_sync() if turn + 1 < ACCUMULATED else contextlib.nullcontext():
                (run.loss(model, (2 * step + PLACE) * ACCUMULATED + turn) / ACCUMULATED).backward()
        run.update()
    for buffer in run.model.buffers():  # As its next forward pass would.
        dist.broadcast(buffer, 0)
    return run.model.state_dict()


def under_convoy(run):
    model = run.compiled(run.model)
    options = dict(job=run.variant, batches_per_step=2 * ACCUMULATED, bucket_bytes=2048)
    with convoy.torch.join(model, run.optimizer, scaler=run.scaler, group=alone, **options) as job:
        for step in job.steps(STEPS):
            for batch in step.batches:
                step.backward(run.loss(model, batch))
            assert step.commit()
            run.update()
    return run.model.state_dict()


dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=PLACE, world_size=2)
alone = [dist.new_group([place]) for place in range(2)][PLACE]
for variant in ("f32", "mixed", "bf16", "compiled"):
    theirs, ours = under_ddp(Run(variant)), under_convoy(Run(variant))
    distance = max(float((ours[name] - theirs[name]).abs().max()) for name in theirs)
    print(json.dumps({"variant": variant, "distance": distance}), flush=True)
for group in (alone, None):  # Either the wrapper is wider than the group, or the group has two names.
    try:
        convoy.torch.join(DistributedDataParallel(nn.Linear(1, 1)), group=group)
    except convoy.ConvoyError as error:
        print(error, file=sys.stderr)
try:
    convoy.torch.join(nn.Linear(1, 1), replica="both")
except convoy.ConvoyError as error:
    print(error, file=sys.stderr)
dist.destroy_process_group()
# PyTorch aborts if a thread of its Gloo lets go of a tensor while the interpreter is shutting down.
os._exit(0)
