"""Hands `.grad` to the library's buckets, and puts the means in its place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from convoy._native import ffi, lib
from convoy.errors import ConvoyError
from convoy.manager import Manager
from convoy.torch import tensors

LATE = (
    "a gradient changed after its bucket had left. In a step's last batch, step.backward() must be the"
    " last thing to touch gradients before the commit: use loss.backward() for earlier passes, and clip"
    " after the commit"
)


def _reached_by(loss: Tensor) -> set[int] | None:
    """The ids of the tensors whose gradients a backward pass will add to. None if there is no telling."""
    reached, seen = set(), {loss.grad_fn}
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    for node in nodes:
        kind = type(node).__name__
        if kind == "AccumulateGrad":
            reached.add(id(node.variable))
        elif "Checkpoint" in kind:
            # A reentrant one runs backward passes of its own, which the graph does not show.
            return None
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return reached if nodes else None


class Gradients:
    def __init__(
        self,
        manager: Manager,
        parameters: dict[str, Tensor],
        options: dict[str, Any],
        overlap: bool,
    ) -> None:
        self._manager, self._in_place = manager, options["in_place"]
        self._names, self._parameters = list(parameters), list(parameters.values())
        self._any_sharded = any(map(tensors.is_sharded, self._parameters))
        parts = [tensors.local(parameter) for parameter in self._parameters]
        device = tensors.device_of(parameters)
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None  # The buckets'.
        self._buckets = self._create(parts, options)
        self._means = [self._mean_of(index, part) for index, part in enumerate(parts)]
        self._strides = [tensors.local(mean).stride() for mean in self._means]
        self._can_overlap = overlap and not self._any_sharded and lib.convoy_buckets_count(self._buckets) > 1
        self._hooks: list[RemovableHandle] = []
        self._overlapping = False
        self._blank_versions: list[int] = []
        self._sent: dict[int, tuple[Tensor | None, int]] = {}  # What had left, and its version then.
        # The last step's. Each is freed as its successor arrives, so the allocator hands its memory to the
        # next. Freed all at once they go back to the system, and faulting them in again is slow.
        self._stale: dict[int, tuple[Tensor | None, int]] = {}

    def _create(self, parts: Sequence[Tensor], options: dict[str, Any]) -> Any:
        for name, part in zip(self._names, parts, strict=True):
            tensors.require_plain(part, name)
            if part.dtype not in tensors.DTYPES:
                raise TypeError(
                    f"the parameter {name} is {part.dtype}, whose gradients Convoy cannot average"
                )
        shapes = ffi.new("convoy_tensor[]", tensors.flat_views(parts))
        native = ffi.new("convoy_bucket_options *", {"size": ffi.sizeof("convoy_bucket_options"), **options})
        slot = ffi.new("convoy_buckets **")
        if lib.convoy_buckets_create(shapes, len(parts), native, slot):
            raise MemoryError(
                "there is no memory for the means of the gradients, or Convoy cannot use the GPU"
            )
        return ffi.gc(slot[0], lib.convoy_buckets_destroy)

    def _mean_of(self, index: int, part: Tensor) -> Tensor:
        # The tensor may outlive the job, so it holds on to the buckets.
        address = ffi.gc(lib.convoy_buckets_mean(self._buckets, index), lambda _, keep=self._buckets: None)
        dense = torch.empty_like(part, device="meta")
        mean = tensors.over(address, part.numel(), part.dtype, part.device).as_strided(
            part.shape, dense.stride()
        )
        parameter = self._parameters[index]
        return tensors.sharded_like(parameter, mean) if tensors.is_sharded(parameter) else mean

    @property
    def any_sent(self) -> bool:
        return bool(self._sent)

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _join_streams(self) -> None:
        """The program may be on another stream than it was in `join`."""
        if (
            self._stream is not None
            and (current := torch.cuda.current_stream(self._stream.device)) != self._stream
        ):
            self._stream.wait_stream(current)
            current.wait_stream(self._stream)

    def begin(self) -> None:
        self._join_streams()
        lib.convoy_buckets_begin(self._buckets)
        self._join_streams()
        self._stale, self._sent = self._sent, {}
        self._manager.in_flight.append(self._buckets)
        if not self._in_place or self._any_sharded:
            self.clear()
            return
        self._blank_versions = [mean._version for mean in self._means]
        for parameter, mean in zip(self._parameters, self._means, strict=True):
            parameter.grad = mean

    def _address(self, index: int, gradient: Any) -> int:
        """Where the library can read a gradient until the commit, laid out as its mean. 0 if unused."""
        if gradient is None:
            return 0
        if (
            self._blank_versions
            and gradient is self._means[index]
            and gradient._version == self._blank_versions[index]
        ):
            return 0
        if self._any_sharded and tensors.is_sharded(gradient):
            mean: Any = self._means[index]
            gradient = tensors.local(
                gradient.redistribute(placements=mean.placements)
                if gradient.placements != mean.placements
                else gradient
            )
        if gradient.layout is not torch.strided or gradient.dtype is not self._means[index].dtype:
            raise TypeError(
                f"the gradient of {self._names[index]} must be dense and of its type,"
                f" but it is {gradient.layout} {gradient.dtype}"
            )
        if gradient.stride() != self._strides[index]:
            gradient = torch.empty_like(tensors.local(self._means[index])).copy_(gradient)
        self._manager.in_flight.append(gradient)
        return int(gradient.data_ptr())

    def _send(self, index: int, parameter: Tensor) -> None:
        if not self._overlapping:
            return
        if index in self._sent:
            raise ConvoyError(f"{self._names[index]}: {LATE}")
        self._stale.pop(index, None)
        gradient = parameter.grad
        self._sent[index] = (gradient, 0 if gradient is None else gradient._version)
        address = ffi.cast("void *", self._address(index, gradient))
        self._join_streams()
        self._manager.check(lib.convoy_buckets_add(self._buckets, self._manager.handle, index, address))

    def last_backward(self, loss: Tensor, before_sending: Callable[[], None]) -> None:
        """Sends each gradient as soon as this pass is done with it."""
        reached = _reached_by(loss) if self._can_overlap else None
        if reached is None:
            torch.autograd.backward(loss)
            return
        parameter: Any
        for index, parameter in enumerate(() if self._hooks else self._parameters):
            self._hooks.append(
                parameter.register_post_accumulate_grad_hook(functools.partial(self._send, index))
            )
        before_sending()
        self._overlapping = True
        try:
            for index, parameter in enumerate(self._parameters):
                if id(parameter) not in reached:
                    self._send(index, parameter)
            torch.autograd.backward(loss)
        finally:
            self._overlapping = False

    def finish(self) -> None:
        self._stale.clear()
        gradients = [parameter.grad for parameter in self._parameters]
        for index, (sent, version) in self._sent.items():
            if gradients[index] is not sent or (sent is not None and sent._version != version):
                raise ConvoyError(f"{self._names[index]}: {LATE}")
            gradients[index] = None
        addresses = ffi.new(
            "uintptr_t[]", [self._address(index, gradient) for index, gradient in enumerate(gradients)]
        )
        self._join_streams()
        self._manager.check(
            lib.convoy_buckets_finish(self._buckets, self._manager.handle, ffi.cast("void **", addresses))
        )

    def take_means(self) -> None:
        used = ffi.buffer(lib.convoy_buckets_used(self._buckets), len(self._means))[:]
        for parameter, mean, is_used in zip(self._parameters, self._means, used, strict=True):
            parameter.grad = mean if is_used else None

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()
