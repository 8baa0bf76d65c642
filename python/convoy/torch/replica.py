"""Finds out which processes make up this replica."""

import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from convoy.errors import ConvoyError
from convoy.torch import tensors

_NAME_BYTES = 256


@dataclass
class Replica:
    name: str | None = None
    rank: int = 0
    ranks: int = 1


def unwrap(model: nn.Module) -> nn.Module:
    """So that the state has the same names with and without torch.compile or DDP."""
    while True:
        inner = (
            model.module if isinstance(model, DistributedDataParallel) else getattr(model, "_orig_mod", None)
        )
        if not isinstance(inner, nn.Module):
            return model
        model = inner


def wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def _gather_names(name: str, group: dist.ProcessGroup | None) -> list[str]:
    own = torch.tensor(list(name.encode()[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0")), dtype=torch.uint8)
    own = own.cuda() if dist.get_backend(group) == "nccl" else own
    names = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(names, own, group=group)
    return [bytes(item.tolist()).rstrip(b"\0").decode(errors="replace") for item in names]


def find_replica(
    model: nn.Module, parameters: Iterable[Any], group: dist.ProcessGroup | None, name: str | None
) -> Replica:
    if not dist.is_available() or not dist.is_initialized():
        return Replica(name)
    inside = set(dist.get_process_group_ranks(group or dist.group.WORLD))
    spans = [dist.get_process_group_ranks(wrapper.process_group) for wrapper in wrappers(model)]
    meshes = {parameter.device_mesh for parameter in parameters if tensors.is_sharded(parameter)}
    spans += [mesh.mesh.flatten().tolist() for mesh in meshes]
    given = name or os.environ.get("CONVOY_REPLICA", "")
    first_choice = f"{socket.gethostname()}.{os.getpid()}"
    named = sorted(set(_gather_names(given, group)) - {""})
    if any(not inside.issuperset(span) for span in spans) or (spans and len(named) > 1):
        raise ConvoyError(
            "the model's DDP wrapper or mesh spans several replicas, so one failure would stop them all;"
            " remove the wrapper, since Convoy averages the gradients, or keep it to the ranks of one replica"
        )
    if len(named) > 1:
        raise ConvoyError(
            f"the ranks of one process group are named {', '.join(named)}; pass this replica's as `group`"
        )
    if group is None and len(inside) > 1 and not spans:
        raise ConvoyError(
            f"the {len(inside)} ranks of torch.distributed would form one replica, but nothing ties their"
            " models together. For a replica per process, do not call init_process_group; otherwise wrap the"
            " model in FSDP2 or DDP, or pass `group` if you connect the ranks yourself"
        )
    agreed = named[0] if named else _gather_names(first_choice, group)[0] if len(inside) > 1 else None
    return Replica(agreed, dist.get_rank(group), len(inside))
