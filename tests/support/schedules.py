"""Random schedules, and PyTorch's own lowering."""

import itertools
import random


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


def as_csv(rows) -> str:
    return "".join(",".join(cell or "" for cell in row) + "\n" for row in rows)


def parse_for_pytorch(rows):
    from torch.distributed.pipelining.schedules import _Action

    return [[_Action.from_str(cell) for cell in row] for row in rows]


def lower_in_pytorch(actions, microbatches: int, max_active_stages: int):
    from torch.distributed.pipelining import schedules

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
    return list(schedules._add_send_recv(sharded, owners.__getitem__, len(owners)).values())


def csv_from_pytorch(lowered) -> str:
    """Without what releases of PyTorch differ on: WAIT_REDUCE_GRAD, and the order of neighbouring RESHARDs."""
    rows = []
    for row in lowered:
        rows.append([])
        actions = (action for action in row if not str(action).endswith("WAIT_REDUCE_GRAD"))
        for reshards, run in itertools.groupby(actions, lambda action: str(action).endswith("RESHARD")):
            rows[-1] += map(str, sorted(run, key=lambda action: action.stage_index) if reshards else run)
    return as_csv(rows)
