"""One process of an all-reduce mean on stock Gloo. Usage: gloo_peer.py STORE_FILE RANK PROCESSES BYTES"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

rank, processes, size = map(int, sys.argv[2:])
torch.set_num_threads(1)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=processes)
tensor = torch.ones(size // 4)
repeats = max(1, min(200, (64 << 20) // size))
times = []
for _ in range(6):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        dist.all_reduce(tensor)
        tensor /= processes
    times.append(1e6 * (time.perf_counter() - start) / repeats)
assert bool((tensor == 1).all())
print(json.dumps({"us": times[1:]}), flush=True)
dist.barrier()
os._exit(0)  # Gloo's threads can abort an interpreter that is shutting down.
