"""DiLoCo and LocalSGD, as convoy/diloco.h describes them."""

from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from convoy._native import ffi, lib
from convoy.errors import ConvoyError
from convoy.torch import parts, tensors
from convoy.torch.base import BaseJob, Option


@dataclass
class InnerStep:
    index: int
    """Counts from 0. Those before a vetoed sync come again."""
    batches: list[int]
    """At least one."""
    is_leader: bool


def _places(parameters: dict[str, Tensor], fragments: Sequence[nn.Module | Iterable[Tensor]]) -> list[int]:
    places: dict[int, set[int]] = {}
    for place, fragment in enumerate(fragments):
        for parameter in fragment.parameters() if isinstance(fragment, nn.Module) else fragment:
            places.setdefault(id(parameter), set()).add(place)
    for name, parameter in parameters.items():
        if len(found := places.get(id(parameter), set())) != 1:
            raise ValueError(f"{name} must be in one fragment, but it is in {len(found)}")
    return [min(places[id(parameter)]) for parameter in parameters.values()]


class DiLoCo(BaseJob):
    """Make one with `diloco`, and use it in a `with` block."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        scheduler: Any = None,
        scaler: Any = None,
        extra: MutableMapping[str, Any] | None = None,
        group: dist.ProcessGroup | None = None,
        *,
        sync_every: int,
        fragments: int | Sequence[nn.Module | Iterable[Tensor]] = 1,
        sync_delay: int = 0,
        mix: float = 0,
        outer_lr: float | None = 0.7,
        outer_momentum: float = 0.9,
        compression: tensors.Compression = None,
        error_feedback: bool = False,
        bucket_bytes: int = 0,
        replica: str | None = None,
        **options: Option,
    ) -> None:
        """`optimizer` is the inner one. The job steps `scheduler`, so that it keeps to the index of the step.

        `fragments` is a number of equal parts, or a module or list of parameters for each.
        Without `outer_lr` the weights are averaged, as in LocalSGD. The rest is as for `join`.
        """
        super().__init__(model, optimizer, scheduler, scaler, extra, group, replica, options)
        count = fragments if isinstance(fragments, int) else len(fragments)
        if min(sync_every, count) < 1 or sync_delay < 0 or (outer_lr is not None and outer_lr <= 0):
            raise ValueError(
                "sync_every, fragments and outer_lr must be positive, and sync_delay not negative"
            )
        self._period = max(sync_every // count, 1)
        self._places = (
            ffi.NULL
            if isinstance(fragments, int)
            else ffi.new("uint32_t[]", _places(self._trained_parameters(), fragments))
        )
        outer = lib.CONVOY_OUTER_NESTEROV if outer_momentum else lib.CONVOY_OUTER_SGD
        self._options = {
            "size": ffi.sizeof("convoy_diloco_options"),
            "sync_every": sync_every,
            "fragments": count,
            "fragment_of": self._places,
            "sync_delay": sync_delay,
            "mix": mix,
            "bucket_bytes": bucket_bytes,
            **tensors.compressing(compression, error_feedback),
            **(
                {"outer": outer, "outer_rate": outer_lr, "outer_momentum": outer_momentum}
                if outer_lr
                else {"outer": lib.CONVOY_OUTER_AVERAGE}
            ),
        }
        self._diloco = ffi.new("convoy_diloco **")
        self._batches: list[int] = []

    def _parts(self, outside: list[Tensor], others: list[parts.Part]) -> list[parts.Part]:
        """The library tracks the parameters that are trained."""
        frozen = [parameter for parameter in self._parameters.values() if not parameter.requires_grad]
        _, buffers = parts.model_parts(self._model)
        return [
            replace(parts.parameters_part(frozen), name="frozen"),
            buffers,
            *(replace(part, local=True) for part in others),
        ]

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensors.local(parameter) for name, parameter in self._trained_parameters().items()}

    def _create(self) -> None:
        described = []
        for name, part in self._weights().items():
            if part.stride() != torch.empty_like(part, device="meta").stride():
                raise TypeError(f"{name} must be dense, but its strides are {part.stride()}")
            flat = part if part.is_contiguous() else part.as_strided((part.numel(),), (1,))
            described.append((ffi.new("char[]", f"model/{name}".encode()), tensors.view(flat, name)[0]))
        parameters, options = (
            ffi.new("convoy_parameter[]", described),
            ffi.new("convoy_diloco_options *", self._options),
        )
        self._manager.check(
            lib.convoy_diloco_create(self._manager.handle, parameters, len(described), options, self._diloco)
        )

    def steps(self, count: int | None = None) -> Iterator[InnerStep]:
        """Yields inner steps, and clears the gradients before each. Step the optimizer once in each.

        After the last, the model has the global weights. Departures are as in `Job.steps`.
        """
        self._open(count, self._period)
        self._create()
        weights = self._weights()  # Holding them keeps the library's pointers valid, whatever the model does.
        addresses, native = [part.data_ptr() for part in weights.values()], ffi.new("convoy_inner_step *")
        while True:
            status = lib.convoy_diloco_next(self._diloco[0], native)
            self._state.take_back()
            if self._manager.check(status) == lib.CONVOY_FINISHED:
                return
            if native.index % self._period == 0:
                self._check_parameters()
                if addresses != [part.data_ptr() for part in self._weights().values()]:
                    raise ConvoyError("a parameter has moved since the loop began; change it in place")
            for scheduler in self._schedulers.values():
                while scheduler.last_epoch < native.index:
                    scheduler.step()
            for parameter in self._parameters.values():
                parameter.grad = None
            self._batches = ffi.unpack(native.batches, native.batch_count)
            yield InnerStep(native.index, self._batches, bool(native.is_leader) and self._replica.rank == 0)

    def veto(self, reason: str) -> None:
        """Makes every replica discard the next sync. Call it before that is due."""
        self._manager.check(lib.convoy_veto(self._manager.handle, reason.encode(errors="replace")))

    def global_weights(self) -> dict[str, Tensor]:
        """Copies of this rank's, in f32, by name."""
        if not self._diloco[0]:
            raise ConvoyError(
                "there are global weights only from the first step to the end of the `with` block"
            )
        return {
            name: tensors.over(
                lib.convoy_diloco_global(self._diloco[0], index), part.numel(), torch.float32, part.device
            )
            .as_strided(part.shape, part.stride())
            .clone()
            for index, (name, part) in enumerate(self._weights().items())
        }

    def _expected_batches(self, count: int) -> list[int]:
        ahead = ffi.new("uint64_t[]", count)
        return [
            *self._batches,
            *ffi.unpack(ahead, lib.convoy_diloco_look_ahead(self._diloco[0], ahead, count)),
        ]

    def __exit__(self, *failure: Any) -> None:
        try:
            super().__exit__(*failure)
        finally:
            lib.convoy_diloco_destroy(self._diloco[0])
            self._diloco[0] = ffi.NULL


diloco = DiLoCo


def local_sgd(model: nn.Module, *arguments: Any, sync_every: int, **options: Any) -> DiLoCo:
    """Averages the weights every `sync_every` steps. It takes the arguments of `diloco`."""
    return DiLoCo(model, *arguments, sync_every=sync_every, outer_lr=None, **options)
