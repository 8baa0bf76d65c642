"""State dicts as JSON and a list of named tensors. Nothing is pickled, and every type comes back as it was.

Plain JSON would turn integer keys into strings and tuples into lists. So only None, booleans, integers,
strings and lists stand for themselves, and anything else is an object whose first key is a tag.

The JSON is two lines: the tensors' layouts, of which a large state has few, and then the value. No list or
tuple is made for each tensor, since thousands of those set off Python's full garbage collection.
"""

import json
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convoy.torch import tensors

_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "Size": torch.Size, "set": set, "frozenset": frozenset}
_FACTORIES: dict[str, Any] = {"dict": dict, "list": list, "int": int, "float": float}
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _COLLECTIONS).items()}

DESCRIPTION = "(structure)"  # The name of the tensor of bytes that holds the JSON.


class Encoder:
    def __init__(self, sharded: Sequence[Tensor]) -> None:
        self._sharded = sharded
        self.tensors: dict[str, Tensor] = {}
        self.layouts: dict[tuple[object, ...], int] = {}
        self._sent_as_is: dict[object, int] = {}  # Layouts whose tensors need no conversion.

    def _spread_of(self, tensor: Any, path: str) -> int:
        """A mesh cannot be written down, so a DTensor names a parameter that is spread as it is."""
        candidate: Any
        for index, candidate in enumerate(self._sharded):
            if candidate.placements == tensor.placements and candidate.device_mesh == tensor.device_mesh:
                return index
        raise TypeError(f"{path} is a DTensor that is spread unlike any parameter, which Convoy cannot track")

    def _convert(self, tensor: Tensor, name: str, path: str) -> int:
        part = tensors.local(tensor).detach()
        tensors.require_plain(part, path)
        dense = part.resolve_conj().contiguous()
        stride = part.stride() if dense is part else torch.empty_like(part, device="meta").stride()
        layout: list[object] = [part.is_cuda, str(part.dtype), part.shape, stride]
        self.tensors[name] = dense if dense.dtype in tensors.DTYPES else tensors.as_bytes(dense)
        if tensors.is_sharded(tensor):
            layout += [self._spread_of(tensor, path), tensor.shape, tensor.stride()]
            if part.dtype in tensors.DTYPES and (place := tensors.layout_in_whole(tensor)) is not None:
                self.tensors[f"{name}@shard"] = place  # For `convoy checkpoint export`.
        # By content, so that equal states have equal descriptions whatever the classes of their tensors.
        number = self.layouts.setdefault(tuple(layout), len(self.layouts))
        if self.tensors[name] is part and (key := tensors.layout_of(tensor)):
            self.tensors[name], self._sent_as_is[key] = tensor, number
        return number

    def _tensor(self, tensor: Tensor, path: str) -> object:
        name = path.partition("/")[2] or "value"
        while name in self.tensors or name == DESCRIPTION:
            name += "'"
        layout = self._sent_as_is.get(tensors.layout_of(tensor))
        if layout is None:
            layout = self._convert(tensor, name, path)
        else:
            self.tensors[name] = tensor
        return {"tensor": name, "layout": layout}

    def _pairs(self, mapping: dict[object, object], path: str) -> object:
        return [
            [key if type(key) is str else self.encode(key, f"{path} (a key)") for key in mapping],
            [self.encode(item, f"{path}/{key}") for key, item in mapping.items()],
        ]

    def encode(self, value: Any, path: str) -> object:
        kind = type(value)
        if kind in tensors.PLAIN or isinstance(value, Tensor):
            return self._tensor(value, path)
        if value is None or kind in (bool, int, str):
            return value
        if isinstance(value, float):  # Schedules that are computed with NumPy give its subclass.
            return {"float": value.hex()}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind is torch.dtype:
            return {"dtype": str(value)}
        if kind in _MAPPINGS.values():
            return {_TAGS[kind]: self._pairs(value, path)}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [value.default_factory.__name__, self._pairs(value, path)]}
        if kind is list or kind in _COLLECTIONS.values():
            items = [self.encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            return (
                items
                if kind is list
                else {_TAGS[kind]: sorted(items, key=repr) if kind in (set, frozenset) else items}
            )
        raise TypeError(
            f"{path} is a {kind.__module__}.{kind.__qualname__}, which Convoy cannot send to another replica"
        )


def encode(value: object, name: str, sharded: Sequence[Tensor]) -> dict[str, Tensor]:
    """Contiguous tensors by name, which share memory with those in `value` where they can."""
    encoder = Encoder(sharded)
    tagged = encoder.encode(value, name)
    text = "\n".join(
        json.dumps(line, separators=(",", ":"), check_circular=False)
        for line in (list(encoder.layouts), tagged)
    )
    return {**encoder.tensors, DESCRIPTION: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the state has the unknown type {name}")
    return dtype


def decode(
    find: Callable[[str], Tensor],
    sharded: Sequence[Tensor],
    borrow: bool = False,
    gpu: torch.device = tensors.CPU,
) -> Any:
    """`find` gives flat tensors by name. With `borrow`, the result may share their memory. Otherwise those
    that were on a GPU go to `gpu`."""

    first_line, _, second_line = tensors.contents(find(DESCRIPTION)).partition(b"\n")
    layouts = json.loads(first_line)

    def tensor(
        name: str, on_gpu: bool, dtype: str, shape: list[int], stride: list[int], *spread: Any
    ) -> Tensor:
        flat, kind = find(name), _dtype(dtype)
        part = (
            (flat if flat.dtype == kind else flat.clone().view(kind)).view(shape)
            if flat.numel()
            else torch.empty(shape, dtype=kind)
        )
        if not borrow or part.stride() != tuple(stride):
            part = torch.empty_strided(
                shape, stride, dtype=kind, device=gpu if on_gpu else tensors.CPU
            ).copy_(part)
        return tensors.sharded_like(sharded[spread[0]], part, *spread[1:]) if spread else part

    def untag(tagged: dict[str, Any]) -> object:
        if "tensor" in tagged:
            return tensor(tagged["tensor"], *layouts[tagged["layout"]])
        ((tag, content),) = tagged.items()
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(zip(*content, strict=True)))
        if tag == "defaultdict":
            return defaultdict(_FACTORIES[content[0]], zip(*content[1], strict=True))
        return (_COLLECTIONS | {"float": float.fromhex, "bytes": bytes.fromhex, "dtype": _dtype})[tag](
            content
        )

    return json.loads(second_line, object_hook=untag)
