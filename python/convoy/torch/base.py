"""What every kind of job has: a manager, tracked state and loaders."""

import os
from collections.abc import Callable, MutableMapping, Sequence
from types import TracebackType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from convoy._native import ffi, lib
from convoy.errors import ConvoyError
from convoy.manager import Manager
from convoy.torch import parts, state, tensors
from convoy.torch import replica as replicas
from convoy.torch.loader import Loader

Option = int | str | os.PathLike[str] | None
Self = TypeVar("Self", bound="BaseJob")


def _numbered(name: str, things: Any) -> dict[str, Any]:
    """None, one or several, under the names that their state goes by."""
    several = things if isinstance(things, list | tuple) else [] if things is None else [things]
    return {name + (f"-{index}" if index else ""): thing for index, thing in enumerate(several)}


class BaseJob:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        scheduler: Any,
        scaler: Any,
        extra: MutableMapping[str, Any] | None,
        group: dist.ProcessGroup | None,
        replica: str | None,
        options: dict[str, Option],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, but it is a {type(model).__name__}")
        self._model = replicas.unwrap(model)
        self._parameters: dict[str, Tensor] = dict(self._model.named_parameters())
        self._replica = replicas.find_replica(model, self._parameters.values(), group, replica)
        self._optimizers, self._schedulers = (
            _numbered("optimizer", optimizer),
            _numbered("scheduler", scheduler),
        )
        outside = self._untracked_parameters()
        self._parameters |= {f"parameters/{index}": parameter for index, parameter in enumerate(outside)}
        self._optimized = self._count_optimized()
        self._trained = [parameter.requires_grad for parameter in self._parameters.values()]
        self._device = tensors.device_of(self._trained_parameters())
        if self._device.type == "cuda" and not (options.get("backend") or os.environ.get("CONVOY_BACKEND")):
            options["backend"] = "nccl"
        self._manager = Manager({**options, "replica": self._replica.name})
        if scaler is not None:  # It sets itself up in its first call, which a joiner never makes.
            scaler.scale(torch.zeros((), device=self._device))

        others = [parts.optimizer_part(name, thing) for name, thing in self._optimizers.items()]
        for name, thing in (self._schedulers | _numbered("scaler", scaler)).items():
            others.append(parts.Part(name, thing.state_dict, thing.load_state_dict))
        others += [] if extra is None else [parts.extra_part(extra)]
        self._state = state.State(self._parts(outside, others), list(self._parameters.values()), self._device)
        self._loaders: list[Loader] = []
        self._started = False

    def _parts(self, outside: list[Tensor], others: list[parts.Part]) -> list[parts.Part]:
        """All state, given the parameters outside the model and what is neither they nor the model."""
        raise NotImplementedError

    def _expected_batches(self, count: int) -> list[int]:
        raise NotImplementedError

    def _trained_parameters(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}

    def _untracked_parameters(self) -> list[Tensor]:
        known = {id(parameter) for parameter in self._parameters.values()}
        groups = (group for optimizer in self._optimizers.values() for group in optimizer.param_groups)
        return list({id(p): p for group in groups for p in group["params"] if id(p) not in known}.values())

    def _count_optimized(self) -> int:
        return sum(
            len(group["params"])
            for optimizer in self._optimizers.values()
            for group in optimizer.param_groups
        )

    def _check_parameters(self) -> None:
        """Either change would leave a joiner, which has not been through it, with other parameters."""
        if self._count_optimized() != self._optimized or self._trained != [
            p.requires_grad for p in self._parameters.values()
        ]:
            raise ConvoyError(
                "parameters were frozen, unfrozen or added to the optimizer after join();"
                " to keep one still for some steps, set its .grad to None after the commit"
            )

    def _open(self, count: int | None, per_step: int = 1) -> None:
        if self._started:
            raise ConvoyError(
                "a job has one loop, whose count is of the whole run; take epochs from step.index"
            )
        if count is not None and not (isinstance(count, int) and 0 < count < 2**63):
            raise ValueError(
                f"the number of steps must be a whole number from 1, or None, but it is {count!r}"
            )
        if count and count % per_step:
            raise ValueError(f"a run ends with a sync, so its {count} steps must be a multiple of {per_step}")
        self._started = True
        self._manager.open((count or 0) // per_step, self._replica.rank, self._replica.ranks)
        self._state.track(self._manager)

    def loader(
        self,
        dataset: Any,
        batch_size: int,
        *,
        num_workers: int = 0,
        shuffle: bool = True,
        seed: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        split: bool = True,
        **options: Any,
    ) -> Loader:
        """Maps batch numbers to data.

        Each rank gets `batch_size` samples: its own, or the same unless `split`.
        Other options, such as `prefetch_factor` and `worker_init_fn`, go to PyTorch's DataLoader.
        """
        share = (self._replica.rank, self._replica.ranks) if split else (0, 1)
        options["num_workers"] = num_workers
        self._loaders.append(
            Loader(dataset, batch_size, shuffle, seed, collate_fn, share, self._expected_batches, options)
        )
        return self._loaders[-1]

    def leave(self) -> None:
        """Leaves once the current step has committed. Safe in a signal handler and on any thread."""
        self._manager.leave()

    def hold_joiners(self, seconds: float) -> None:
        lib.convoy_hold_joiners(self._manager.handle, round(seconds * 1000))

    @property
    def progress(self) -> dict[str, Any]:
        """The fields of the library's `convoy_progress`, such as "steps", "tag", "batches" and "heals"."""
        native = self._manager.progress()
        fields = {name: getattr(native, name) for name in dir(native) if name not in ("size", "batch_count")}
        batches = ffi.unpack(native.batches, native.batch_count) if native.batch_count else []
        return fields | {"tag": ffi.string(native.tag).decode(), "batches": batches}

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        saved = self._manager.close()
        for loader in self._loaders:
            loader.close()
        if not saved and (kind is None or not issubclass(kind, Exception)):
            raise ConvoyError("the final checkpoint could not be written; the log says why", "system")
