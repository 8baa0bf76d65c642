"""A PyTorch loop for scenarios, which prints events as the C worker does. Its settings are words."""

import copy
import ctypes
import hashlib
import json
import logging
import signal
import sys
import time

import torch
from torch import nn

import convoy.torch
from convoy.torch import tagged

logging.basicConfig(level=logging.INFO, format="%(name)s %(levelname)s: %(message)s")
words = set(sys.argv[1:])
model = nn.Sequential(nn.Linear(8, 33), nn.BatchNorm1d(33), nn.Dropout(), nn.Linear(33, 3))
if "sharded" in words:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    model = nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 3))
    whole = copy.deepcopy(model).double()
    for module in (model[0], model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=10000)
data = torch.randn(1000, 8, generator=torch.Generator().manual_seed(0))


def report(event, step, parent=""):
    state = tagged.encode(
        [thing.state_dict() for thing in (model, optimizer, scheduler)],
        "all",
        list(model.parameters()) if "sharded" in words else [],
    )
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in state.values())).hexdigest()
    own = {
        "event": event,
        "time": time.monotonic(),
        "step": step.index,
        "parent": parent,
        "hash": digest,
        "rank": step.rank,
    }
    sys.stdout.write(json.dumps(job.progress | own | {"rate": scheduler.get_last_lr()[0]}) + "\n")
    sys.stdout.flush()


def check_sharded_gradients():
    """Against the same batches through an unsharded copy."""
    whole.load_state_dict({name: value.full_tensor() for name, value in model.state_dict().items()})
    whole.zero_grad()
    reader = job.loader(data, batch_size=20, split=False)
    whole(torch.cat([reader[batch] for batch in job.progress["batches"]]).double()).square().mean().backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad.float())


with convoy.torch.join(model, optimizer, scheduler) as job:
    assert len(job._state._parts[0].save()) == len(list(model.parameters()))  # So the audit sees them all.
    signal.signal(signal.SIGTERM, lambda *_: job.leave())
    loader = job.loader(data, batch_size=10, num_workers=2 * ("workers" in words))
    for step in job.steps():
        parent = job.progress["tag"]
        if not job.progress["committed"]:
            report("begin", step)
        for batch in step.batches:
            step.backward(model(loader[batch]).square().mean())
            time.sleep(0.01)
        if "hog" in words and step.index == 5:
            ctypes.PyDLL(None).sleep(3)  # Keeps the interpreter's lock.
        if "veto" in words and step.index == 9 and not step.retries:
            step.veto("once")
        if step.commit():
            if "sharded" in words:
                check_sharded_gradients()
            optimizer.step()
            scheduler.step()
            report("commit", step, parent)
print("fell through to the code that saves the model", file=sys.stderr)
