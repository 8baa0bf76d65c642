"""A training job, as one of its processes sees it."""

import os
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from convoy._native import ffi, lib
from convoy.errors import ConvoyError
from convoy.manager import Manager
from convoy.torch import replica as replicas
from convoy.torch import state, tensors
from convoy.torch.buffers import Buffers
from convoy.torch.gradients import Gradients
from convoy.torch.loader import Loader
from convoy.torch.step import Step


def _numbered(name: str, things: Any) -> dict[str, Any]:
    """None, one or several, under the names that their state goes by."""
    several = things if isinstance(things, list | tuple) else [] if things is None else [things]
    return {name + (f"-{index}" if index else ""): thing for index, thing in enumerate(several)}


class Job:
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
        replica: str | None = None,
        **options: int | str | os.PathLike[str] | None,
    ) -> None:
        """Tracks the state of all that it is given. The process meets the others in `steps`.

        `optimizer` and `scheduler` may be lists. `extra` maps names to tensors, plain data or objects with a
        `state_dict`. `group` holds this replica's ranks, and by default is all of torch.distributed.
        `in_place` saves a copy of the gradients, but a failure may then discard the step.
        The other options are the library's, such as `min_replicas` or `checkpoint_dir`.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, but it is a {type(model).__name__}")
        self._replica = replicas.find_replica(model, group, replica)
        overlap = not replicas.wrappers(model)  # DDP changes gradients after they are computed.
        model = replicas.unwrap(model)
        self._optimizers = _numbered("optimizer", optimizer)
        self._parameters: dict[str, Tensor] = dict(model.named_parameters())
        outside = self._untracked_parameters()
        self._parameters |= {f"parameters/{index}": parameter for index, parameter in enumerate(outside)}
        self._optimized = self._count_optimized()
        trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        device = tensors.device_of(trained)
        if device.type == "cuda" and not (options.get("backend") or os.environ.get("CONVOY_BACKEND")):
            options["backend"] = "nccl"
        self._manager = Manager({**options, "replica": self._replica.name})
        if scaler is not None:  # It sets itself up in its first call, which a joiner never makes.
            scaler.scale(torch.zeros((), device=device))

        parts = [*state.model_parts(model), state.parameters_part(outside)]
        parts += [state.optimizer_part(name, thing) for name, thing in self._optimizers.items()]
        for name, thing in (_numbered("scheduler", scheduler) | _numbered("scaler", scaler)).items():
            parts.append(state.Part(name, thing.state_dict, thing.load_state_dict))
        parts += [] if extra is None else [state.extra_part(extra)]
        self._state = state.State(parts, list(self._parameters.values()), device)
        self._buffers = Buffers(self._manager, model) if sync_buffers else None
        self._trained = [parameter.requires_grad for parameter in self._parameters.values()]
        self._gradients = Gradients(self._manager, trained, in_place, bucket_bytes, overlap)
        self._step: Step | None = None
        self._loaders: list[Loader] = []
        self._started = False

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

    def steps(self, count: int | None = None) -> Iterator[Step]:
        """Yields steps until the run has committed `count` in all, and clears the gradients before each.

        If this replica leaves, or the run has finished without it, it raises `convoy.Departure`.
        """
        if self._started:
            raise ConvoyError(
                "a job has one loop, whose count is of the whole run; take epochs from step.index"
            )
        if count is not None and not (isinstance(count, int) and 0 < count < 2**63):
            raise ValueError(
                f"the number of steps must be a whole number from 1, or None, but it is {count!r}"
            )
        manager, native, self._started = self._manager, ffi.new("convoy_step *"), True
        manager.open(count or 0, self._replica.rank, self._replica.ranks)
        self._state.track(manager)
        while True:
            if self._step is not None and not self._step._over:
                raise ConvoyError(f"step {self._step.index} was begun, but step.commit() was not called")
            status = lib.convoy_next_step(manager.handle, native)
            self._state.lent.clear()
            if manager.check(status) == lib.CONVOY_FINISHED:
                return
            self._check_parameters()
            self._step = Step(manager, native, self._gradients, self._buffers)
            yield self._step

    def _expected_batches(self, count: int) -> list[int]:
        ahead = ffi.new("uint64_t[]", count)
        later = ffi.unpack(ahead, lib.convoy_look_ahead(self._manager.handle, ahead, count))
        return [*(self._step.batches if self._step else ()), *later]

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

    def __enter__(self) -> "Job":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        if self._step is not None:
            self._step._end(lib.CONVOY_DISCARDED)
        saved = self._manager.close()
        self._gradients.remove_hooks()
        for loader in self._loaders:
            loader.close()
        if not saved and (kind is None or not issubclass(kind, Exception)):
            raise ConvoyError("the final checkpoint could not be written; the log says why", "system")


join = Job
