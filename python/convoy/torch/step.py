"""One attempt at a training step."""

from typing import Any, Literal, SupportsFloat

import torch
from torch import Tensor

from convoy._native import ffi, lib
from convoy.errors import ConvoyError
from convoy.manager import Future, Manager
from convoy.torch import tensors
from convoy.torch.buffers import Buffers
from convoy.torch.gradients import LATE, Gradients

Reduction = Literal["sum", "mean", "min", "max"]
_REDUCTIONS = {"sum": lib.CONVOY_SUM, "mean": lib.CONVOY_MEAN, "min": lib.CONVOY_MIN, "max": lib.CONVOY_MAX}


class Mean:
    """A metric's mean over all batches of a step. Use it as a float once the step has committed."""

    def __init__(self) -> None:
        self._value: float | None = None

    def __float__(self) -> float:
        if self._value is None:
            raise ConvoyError("a mean is known only after step.commit() has returned True")
        return self._value

    def __format__(self, specification: str) -> str:
        return format(float(self), specification)

    def __repr__(self) -> str:
        return "Mean(not committed)" if self._value is None else repr(self._value)


class Step:
    index: int
    """Counts from 0. A discarded step comes again under the same index."""
    batches: list[int]
    """This replica's batch numbers. There are none on a spare, or on a joiner in its first step."""
    retries: int
    member: int
    """This replica's place among the step's `member_count`, as collectives count them."""
    member_count: int
    rank: int
    ranks: int
    is_leader: bool
    """True in one process of the job. If that one is lost, the commit makes it another."""

    def __init__(self, manager: Manager, native: Any, gradients: Gradients, buffers: Buffers | None) -> None:
        self._manager, self._gradients, self._buffers = manager, gradients, buffers
        self.index, self.retries = native.index, native.retries
        self.batches = ffi.unpack(native.batches, native.batch_count)
        self.member, self.member_count = native.member, native.member_count
        self.rank, self.ranks = native.rank, native.ranks
        self._leads = bool(native.is_leader)
        self.is_leader = self._leads and self.rank == 0
        self._first_batch = self.batches[0] if self.batches else None
        self._active, self._backwards_left = set(self.batches), len(self.batches)
        self._weights: list[float | None] = []
        self._has_weight = self._over = False
        self._metrics: list[tuple[Mean, float]] = []
        self._futures: list[Future] = []
        gradients.begin()
        if buffers:
            buffers.begin()

    def _handle(self) -> Any:
        if self._over:
            raise ConvoyError(f"step {self.index} is over; this call belongs before step.commit()")
        return self._manager.handle

    def backward(self, loss: Tensor, weight: SupportsFloat | None = None) -> None:
        """`loss.backward()`, which in the last batch also sends gradients as they become ready.

        Call it once a batch. With `weight`, the loss is a mean over that many samples or tokens, and the
        step's mean is over all of them.
        """
        self._handle()
        if self._gradients.any_sent or (self._has_weight and weight is not None):
            raise ConvoyError(
                LATE if self._gradients.any_sent else "a weight must come before the step's first mean"
            )
        self._weights.append(None if weight is None else float(weight))
        if (weight is None) != (self._weights[0] is None):
            raise ConvoyError("give step.backward() a weight in all of a step's batches, or in none")
        scaled = loss if weight is None else loss * float(weight)
        self._backwards_left -= 1
        if self._backwards_left == 0:
            self._gradients.last_backward(scaled, self._settle_weight)
        else:
            torch.autograd.backward(scaled)

    def _settle_weight(self) -> None:
        weights = [weight for weight in self._weights if weight is not None]
        if weights and not self._has_weight:
            self._manager.check(lib.convoy_set_weight(self._handle(), sum(weights)))
        self._has_weight = True

    def mean(self, total: SupportsFloat) -> Mean:
        """Averages a metric over the step's batches. Pass its sum over this replica's: 0 if it has none.

        Every replica must call it equally often, so call it outside the loop over the batches.
        """
        self._handle()
        self._metrics.append((Mean(), float(total.detach() if isinstance(total, Tensor) else total)))
        return self._metrics[-1][0]

    def skip(self, batch: int) -> None:
        """Gives up one of `batches`, in place of its backward pass. It is used up, but is in no mean."""
        self._manager.check(lib.convoy_skip_batch(self._handle(), batch))
        self._backwards_left -= batch in self._active
        self._active.discard(batch)

    def veto(self, reason: str) -> None:
        """Makes every replica discard this step."""
        self._manager.check(lib.convoy_veto(self._handle(), reason.encode(errors="replace")))

    def commit(self) -> bool:
        """True: `.grad` holds the mean on every replica, so update the model. False: change nothing."""
        manager, handle = self._manager, self._handle()
        self._settle_weight()
        self._gradients.finish()
        if self._buffers:
            self._buffers.finish(self._leads)
        if self._metrics:
            own = ffi.new("double[]", [len(self._active), *(total for _, total in self._metrics)])
            sums = ffi.new("double[]", len(own))
            manager.in_flight += [own, sums]
            views = (
                ffi.new("convoy_tensor *", (numbers, len(own), lib.CONVOY_F64)) for numbers in (own, sums)
            )
            manager.check(lib.convoy_allreduce(handle, *views, lib.CONVOY_SUM, ffi.NULL))
        status = lib.convoy_commit(handle)
        self._end(status)
        manager.in_flight.clear()
        committed = manager.check(status) == lib.CONVOY_OK
        if self._buffers:
            self._buffers.conclude(committed)
        if not committed:
            self._gradients.clear()
            return False
        self._gradients.take_means()
        self.is_leader = self.rank == 0 and manager.progress().batches[0] == self._first_batch
        for place, (mean, _) in enumerate(self._metrics, 1):
            mean._value = sums[place] / sums[0] if sums[0] else float("nan")
        return True

    def _end(self, status: int) -> None:
        if not self._over:
            self._over = True
            for future in self._futures:
                future._settle(status)

    def _issue(
        self,
        kind: int,
        source: Tensor | None,
        target: Tensor | None,
        reduction: Reduction = "sum",
        peer: int = 0,
        compression: tensors.Compression = None,
        residual: Tensor | None = None,
    ) -> Future:
        handle = self._handle()
        if self._gradients.any_sent:
            raise ConvoyError(
                "gradients have begun to leave; issue collectives before the last step.backward(),"
                " or use loss.backward()"
            )
        if reduction not in _REDUCTIONS:
            raise ValueError(f"there is no reduction {reduction!r}; there are {', '.join(_REDUCTIONS)}")
        if reduction == "mean":
            self._settle_weight()
        *views, kept = [
            ffi.NULL if tensor is None else tensors.view(tensor) for tensor in (source, target, residual)
        ]
        code = tensors.compressing(compression, residual is not None)["compression"]
        request = ffi.new(
            "convoy_collective *",
            (kind, lib.CONVOY_ACROSS_REPLICAS, *views, _REDUCTIONS[reduction], peer, code, kept),
        )
        slot = ffi.new("convoy_future **")
        self._manager.in_flight += [source, target, residual]
        self._manager.check(lib.convoy_issue(handle, request, slot))
        self._futures.append(Future(self._manager, slot[0]))
        return self._futures[-1]

    # The plain collectives, across replicas. They behave as in the C header convoy/collectives.h.

    def allreduce(
        self,
        tensor: Tensor,
        reduction: Reduction = "mean",
        out: Tensor | None = None,
        compression: tensors.Compression = None,
        residual: Tensor | None = None,
    ) -> Future:
        """Without `out` it works in place, and the loss of a replica may then discard the step."""
        return self._issue(
            lib.CONVOY_ALLREDUCE, tensor, tensor if out is None else out, reduction, 0, compression, residual
        )

    def broadcast(self, tensor: Tensor, root: int) -> Future:
        return self._issue(lib.CONVOY_BROADCAST, tensor, tensor, peer=root)

    def allgather(self, tensor: Tensor, out: Tensor) -> Future:
        return self._issue(lib.CONVOY_ALLGATHER, tensor, out)

    def reduce_scatter(self, tensor: Tensor, out: Tensor, reduction: Reduction = "mean") -> Future:
        return self._issue(lib.CONVOY_REDUCE_SCATTER, tensor, out, reduction)

    def alltoall(self, tensor: Tensor, out: Tensor) -> Future:
        return self._issue(lib.CONVOY_ALLTOALL, tensor, out)

    def send(self, tensor: Tensor, peer: int) -> Future:
        return self._issue(lib.CONVOY_SEND, tensor, None, peer=peer)

    def receive(self, tensor: Tensor, peer: int) -> Future:
        return self._issue(lib.CONVOY_RECEIVE, None, tensor, peer=peer)
