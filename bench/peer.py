"""Stock torchft, set up as its examples do."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

torchft: Any = __import__("torchft.coordination")
_stores: list[Any] = []


def gloo(timeout: float) -> Any:
    return torchft.ProcessGroupGloo(timeout=timedelta(seconds=timeout))


def manager(
    lighthouse: str,
    name: str,
    save: Callable[[], Any],
    load: Callable[[Any], Any],
    host: str = "127.0.0.1",
    gloo_timeout: float = 5,
    pg: Any = None,
    **options: Any,
) -> Any:
    distributed: Any = dist
    _stores.append(distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False))
    return torchft.Manager(
        pg=gloo(gloo_timeout) if pg is None else pg,
        load_state_dict=load,
        state_dict=save,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=_stores[-1].port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=name,
        hostname=host,
        **{"min_replica_size": 1} | options,
    )
