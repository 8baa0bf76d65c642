"""A synchronous training job, as one of its processes sees it."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from convoy._native import ffi, lib
from convoy.errors import ConvoyError
from convoy.torch import parts, tensors
from convoy.torch import replica as replicas
from convoy.torch.base import BaseJob, Option
from convoy.torch.buffers import Buffers
from convoy.torch.gradients import Gradients
from convoy.torch.step import Step


class Job(BaseJob):
    """Make one with `join`, and use it in a `with` block."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        scheduler: Any = None,
        scaler: Any = None,
        extra: MutableMapping[str, Any] | None = None,
        group: dist.ProcessGroup | None = None,
        *,
        in_place: bool = False,
        bucket_bytes: int = 0,
        sync_buffers: bool = True,
        compression: tensors.Compression = None,
        error_feedback: bool = False,
        replica: str | None = None,
        **options: Option,
    ) -> None:
        """Tracks the state of all that it is given. The process meets the others in `steps`.

        `optimizer` and `scheduler` may be lists. `extra` maps names to tensors, plain data or objects with a
        `state_dict`. `group` holds this replica's ranks, and by default is all of torch.distributed.
        `in_place` saves a copy of the gradients, but a failure may then discard the step.
        The other options are the library's, such as `min_replicas` or `checkpoint_dir`.
        """
        super().__init__(model, optimizer, scheduler, scaler, extra, group, replica, options)
        overlap = not replicas.wrappers(model)  # DDP changes gradients after they are computed.
        buckets = {
            "in_place": in_place,
            "bucket_bytes": bucket_bytes,
            **tensors.compressing(compression, error_feedback),
        }
        self._buffers = Buffers(self._manager, self._model) if sync_buffers else None
        self._gradients = Gradients(self._manager, self._trained_parameters(), buckets, overlap)
        self._step: Step | None = None

    def _parts(self, outside: list[Tensor], others: list[parts.Part]) -> list[parts.Part]:
        return [*parts.model_parts(self._model), parts.parameters_part(outside), *others]

    def steps(self, count: int | None = None) -> Iterator[Step]:
        """Yields steps until the run has committed `count` in all, and clears the gradients before each.

        If this replica leaves, or the run has finished without it, it raises `convoy.Departure`.
        """
        self._open(count)
        manager, native = self._manager, ffi.new("convoy_step *")
        while True:
            if self._step is not None and not self._step._over:
                raise ConvoyError(f"step {self._step.index} was begun, but step.commit() was not called")
            status = lib.convoy_next_step(manager.handle, native)
            self._state.take_back()
            if manager.check(status) == lib.CONVOY_FINISHED:
                return
            self._check_parameters()
            self._step = Step(manager, native, self._gradients, self._buffers)
            yield self._step

    def _expected_batches(self, count: int) -> list[int]:
        ahead = ffi.new("uint64_t[]", count)
        later = ffi.unpack(ahead, lib.convoy_look_ahead(self._manager.handle, ahead, count))
        return [*(self._step.batches if self._step else ()), *later]

    def __exit__(self, *failure: Any) -> None:
        if self._step is not None:
            self._step._end(lib.CONVOY_DISCARDED)
        self._gradients.remove_hooks()
        super().__exit__(*failure)


join = Job
