"""Random schedules, and PyTorch's own lowering."""

import importlib
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any


def draw(seed: int, ranks: int, stages: int, microbatches: int, compounds: float = 0.3) -> list[list[str]]:
    """Any order that has no deadlock, with stages anywhere, split backward passes and compounds."""
    chance = random.Random(seed)
    owners = chance.sample([*range(ranks), *chance.choices(range(ranks), k=stages - ranks)], stages)
    rows: list[list[str]] = [[] for _ in range(ranks)]
    ready = [(0, "F", microbatch) for microbatch in range(microbatches)]
    while ready:
        chance.shuffle(ready)
        taken = [ready.pop()]
        rank = owners[taken[0][0]]
        partner = next((each for each in ready if each[1] in "BI" and owners[each[0]] == rank), None)
        if taken[0][1] == "F" and partner and chance.random() < compounds:
            ready.remove(partner)
            taken.append(partner)
        cells = ["".join(map(str, each)) for each in taken]
        rows[rank].append(cells[0] if len(cells) == 1 else f"({';'.join(cells)})OVERLAP_F_B")
        for stage, kind, microbatch in taken:
            if kind == "F":
                ready.append(
                    (stage + 1, "F", microbatch)
                    if stage + 1 < stages
                    else (stage, chance.choice("BI"), microbatch)
                )
            ready += [(stage, "W", microbatch)] * (kind == "I")
            ready += [(stage - 1, chance.choice("BI"), microbatch)] * (kind in "BI" and stage > 0)
    return rows


def as_csv(rows: Iterable[Iterable[str | None]]) -> str:
    return "".join(",".join(cell or "" for cell in row) + "\n" for row in rows)


def parse_for_pytorch(rows: list[list[str]]) -> Any:
    from torch.distributed.pipelining.schedules import _Action

    return [[_Action.from_str(cell) for cell in row] for row in rows]


def _in_common(row: Any) -> Iterator[Any]:
    """Releases of PyTorch differ on WAIT_REDUCE_GRAD, and on the order of neighbouring RESHARDs."""
    actions = (action for action in row if action.computation_type.name != "WAIT_REDUCE_GRAD")
    for reshards, run in itertools.groupby(actions, lambda action: action.computation_type.name == "RESHARD"):
        yield from sorted(run, key=lambda action: action.stage_index * reshards)


def lower_in_pytorch(actions: Any, microbatches: int, max_active_stages: int) -> Any:
    schedules: Any = importlib.import_module("torch.distributed.pipelining.schedules")
    parts = [
        (part, rank)
        for rank, row in enumerate(actions)
        for action in row
        for part in action.sub_actions or [action]
    ]
    owners = {part.stage_index: rank for part, rank in parts}
    sharded = {
        rank: schedules._add_reduce_grad(schedules._add_unshard_reshard(row, max_active_stages), microbatches)
        for rank, row in enumerate(actions)
    }
    sharded = {rank: list(_in_common(row)) for rank, row in sharded.items()}
    return list(schedules._add_send_recv(sharded, owners.__getitem__, len(owners)).values())


def csv_from_pytorch(lowered: Any) -> str:
    return as_csv(map(str, row) for row in lowered)
