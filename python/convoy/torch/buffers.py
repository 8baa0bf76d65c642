"""Gives every replica the leader's buffers, such as BatchNorm's statistics, as DDP does with rank 0's."""

import torch
from torch import Tensor, nn

from convoy._native import ffi, lib
from convoy.manager import Manager
from convoy.torch import tensors

_ALIGNMENT = 16


class Buffers:
    """A broadcast could not be replayed, so this is a sum to which only the leader adds. The first byte
    tells whether the leader lasted to the commit. If not, the step leaves the buffers as they were."""

    def __init__(self, manager: Manager, model: nn.Module) -> None:
        self._manager = manager
        places = {
            f"{prefix}.{name}".lstrip("."): (module, name)
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
        }
        saved = model.state_dict(keep_vars=True) if places else {}
        self._places = [place for key, place in places.items() if key in saved]
        self._layout: list[tuple[torch.Size, torch.dtype]] | None = None

    def _current(self) -> list[Tensor]:
        """A module may have replaced a buffer since the last look."""
        return [tensors.local(getattr(module, name)).detach() for module, name in self._places]

    def _allocate(self, buffers: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        sizes = [-(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT for buffer in buffers]
        whole = torch.zeros(_ALIGNMENT + sum(sizes), dtype=torch.uint8, device=buffers[0].device)
        pieces = whole[_ALIGNMENT:].split_with_sizes(sizes)
        return whole, [
            piece[: buffer.nbytes].view(buffer.dtype).view(buffer.shape)
            for piece, buffer in zip(pieces, buffers, strict=True)
        ]

    def begin(self) -> None:
        if not self._places:
            return
        buffers = self._current()
        layout = [(buffer.shape, buffer.dtype) for buffer in buffers]
        if layout != self._layout:
            self._layout = layout
            self._before, self._own, self._sum = (self._allocate(buffers) for _ in range(3))
        torch._foreach_copy_(self._before[1], buffers)

    def finish(self, leads: bool) -> None:
        if not self._places:
            return
        if leads:
            torch._foreach_copy_(self._own[1], self._current())
            self._own[0][0] = 1
        else:
            self._own[0].zero_()
        views = tensors.view(self._own[0]), tensors.view(self._sum[0])
        self._manager.check(lib.convoy_allreduce(self._manager.handle, *views, lib.CONVOY_SUM, ffi.NULL))

    def conclude(self, committed: bool) -> None:
        if self._places:
            torch._foreach_copy_(
                self._current(), self._sum[1] if committed and self._sum[0][0] else self._before[1]
            )
