"""The parts of a job's state, and how each is read from PyTorch and put back."""

import functools
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from convoy.errors import ConvoyError
from convoy.torch import tensors


@dataclass
class Part:
    name: str
    save: Callable[[], Any]
    load: Callable[[Any], object]
    local: bool = False  # Free to differ between replicas.
    in_place: bool = False  # `save` gives tensors by name, and all that `load` does is to copy into them.
    # Drops what `save` kept for the rest of one call to the library.
    forget: Callable[[], None] = lambda: None


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return "no such tensor"
    part = tensors.local(value)
    dense = torch.empty_like(part, device="meta")
    return f"{value.dtype}{list(part.shape)}" + (
        "" if dense.is_contiguous() else f" with strides {dense.stride()}"
    )


def _check_alike(ours: dict[str, object], theirs: dict[str, object], what: str) -> None:
    """Strides count too, since gradients are averaged as they lie in memory."""
    for name in ours | theirs:
        if (layout := tensors.layout_of(ours.get(name))) and layout == tensors.layout_of(theirs.get(name)):
            continue  # Far quicker than describing them.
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

    return Part(name, save, load, in_place=True)


def _loads_in_its_own_way(module: nn.Module) -> bool:
    kind = type(module)
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks) or not all(
        method.__module__.startswith("torch.nn.modules.")
        for method in (kind.load_state_dict, kind._load_from_state_dict)
    )


def model_parts(model: nn.Module) -> list[Part]:
    """Parameters are replicated. The rest of the state dict may differ, and its load runs the hooks."""

    @functools.cache
    def halves() -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        whole = model.state_dict(keep_vars=True)
        rest = {name: value for name, value in whole.items() if not isinstance(value, nn.Parameter)}
        return whole, {name: value for name, value in whole.items() if name not in rest}, rest

    def load_buffers(theirs: dict[str, object]) -> None:
        whole, _, rest = halves()
        _check_alike(rest, theirs, "the model")
        halves.cache_clear()
        if any(map(_loads_in_its_own_way, model.modules())):
            whole.update(theirs)
            model.load_state_dict(whole)
        elif theirs:  # Its time grows with the number of keys times that of a module's children.
            model.load_state_dict(theirs, strict=False)

    return [
        _copied_part("model", "the model", lambda: halves()[1]),
        Part("buffers", lambda: halves()[2], load_buffers, local=True, forget=halves.cache_clear),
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
