"""What a joiner must receive, as the library's save and load callbacks."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from convoy._native import ffi, lib
from convoy.errors import ConvoyError
from convoy.manager import Manager
from convoy.torch import tagged, tensors


@dataclass
class Part:
    name: str
    save: Callable[[], object]
    load: Callable[[Any], object]
    local: bool = False  # Free to differ between replicas.
    copies: bool = False  # `load` copies tensors into its own, so they need not be copied for it.


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return "no such tensor"
    part = tensors.local(value)
    dense = torch.empty_like(part, device="meta")
    return f"{value.dtype}{list(part.shape)}" + (
        "" if dense.is_contiguous() else f" with strides {dense.stride()}"
    )


def _layout(value: object) -> object:
    return (value.dtype, value.shape, value.stride()) if type(value) in (Tensor, nn.Parameter) else object()  # type: ignore[attr-defined]


def _check_alike(ours: dict[str, object], theirs: dict[str, object], what: str) -> None:
    """Strides count too, since gradients are averaged as they lie in memory."""
    for name in ours | theirs:
        if _layout(ours.get(name)) == _layout(theirs.get(name)):  # Far quicker than describing them.
            continue
        here, there = _describe(ours.get(name)), _describe(theirs.get(name))
        if here != there:
            raise ConvoyError(
                f'this replica has "{name}" of {what} as {here}, but the job has {there}', "mismatch"
            )


def _copied_part(name: str, what: str, save: Callable[[], dict[str, Any]]) -> Part:
    def load(theirs: dict[str, Any]) -> None:
        ours = save()
        _check_alike(ours, theirs, what)
        with torch.no_grad():
            for key, parameter in ours.items():
                parameter.copy_(theirs[key])

    return Part(name, save, load, copies=True)


def model_parts(model: nn.Module) -> list[Part]:
    """Parameters are replicated. The rest of the state dict may differ, and its load runs the hooks."""

    def split(whole: dict[str, Any], parameters: bool) -> dict[str, Any]:
        return {name: value for name, value in whole.items() if isinstance(value, nn.Parameter) == parameters}

    def load_buffers(theirs: dict[str, object]) -> None:
        whole = model.state_dict(keep_vars=True)
        _check_alike(split(whole, False), theirs, "the model")
        whole.update(theirs)
        model.load_state_dict(whole)

    return [
        _copied_part("model", "the model", lambda: split(model.state_dict(keep_vars=True), True)),
        Part("buffers", lambda: split(model.state_dict(keep_vars=True), False), load_buffers, local=True),
    ]


def parameters_part(parameters: Sequence[Tensor]) -> Part:
    """For those that an optimizer trains but the model does not have."""
    named = {str(index): parameter for index, parameter in enumerate(parameters)}
    return _copied_part("parameters", "the parameters outside the model", named.copy)


def optimizer_part(name: str, optimizer: torch.optim.Optimizer) -> Part:
    def load(state: dict[str, Any]) -> None:
        optimizer.load_state_dict(state)
        # That casts floats to their parameter's type, which would round f32 moments of bf16 weights.
        for ours, theirs in zip(optimizer.param_groups, state["param_groups"], strict=True):
            for parameter, number in zip(ours["params"], theirs["params"], strict=True):
                for key, value in state["state"].get(number, {}).items():
                    if isinstance(value, Tensor) and key in optimizer.state[parameter]:
                        optimizer.state[parameter][key] = value.to(optimizer.state[parameter][key].device)

    return Part(name, optimizer.state_dict, load)


def extra_part(extra: MutableMapping[str, Any]) -> Part:
    def save() -> object:
        return {
            name: value.state_dict() if hasattr(value, "state_dict") else value
            for name, value in extra.items()
        }

    def load(theirs: dict[str, Any]) -> None:
        for name in extra.keys() - theirs.keys():
            raise ConvoyError(f'this replica has "{name}" in `extra`, but the job does not', "mismatch")
        for name, value in theirs.items():
            ours: Any = extra.get(name)
            if hasattr(ours, "load_state_dict"):
                ours.load_state_dict(value)
            elif isinstance(ours, Tensor) and _describe(ours) == _describe(value):
                ours.detach().copy_(value)
            elif isinstance(ours, list) and isinstance(value, list):
                ours[:] = value  # The program may hold it by another name.
            elif isinstance(ours, dict | set) and type(value) is type(ours):
                ours.clear()
                ours.update(value)
            else:
                extra[name] = value

    return Part("extra", save, load, local=True)


class State:
    def __init__(self, parts: list[Part], parameters: Sequence[Tensor], device: torch.device) -> None:
        self._parts, self._device = parts, device
        self._sharded = [parameter for parameter in parameters if tensors.is_sharded(parameter)]
        self.lent: list[object] = []  # To the library, until the call in which it asked returns.
        for part in parts:  # So that what cannot be sent is refused now, not at the first failure.
            tagged.encode(part.save(), part.name, self._sharded)

    def track(self, manager: Manager) -> None:
        for part in self._parts:
            self._track(manager, part)

    def _track(self, manager: Manager, part: Part) -> None:
        def save(_context: object, state: object) -> int:
            named = tagged.encode(part.save(), part.name, self._sharded)
            self.lent.append(named)
            for name, tensor in named.items():
                lib.convoy_state_put(state, name.encode(), tensors.view(tensor, name))
            return int(lib.CONVOY_OK)

        def load(_context: object, state: object) -> int:
            def find(name: str) -> Tensor:
                found = lib.convoy_state_find(state, name.encode())
                if not found:
                    raise ConvoyError(f"this replica tracks {part.name}, but the job does not", "mismatch")
                return tensors.of(found)

            part.load(tagged.decode(find, self._sharded, borrow=part.copies, gpu=self._device))
            return int(lib.CONVOY_OK)

        callbacks = {
            "save": manager.keep_callback(
                "convoy_status (*)(void *, convoy_state *)", save, lib.CONVOY_FAILED
            ),
            "load": manager.keep_callback(
                "convoy_status (*)(void *, const convoy_state *)", load, lib.CONVOY_FAILED
            ),
            "local": part.local,
        }
        manager.check(
            lib.convoy_track_callbacks(
                manager.handle, part.name.encode(), ffi.new("convoy_state_callbacks *", callbacks)
            )
        )
