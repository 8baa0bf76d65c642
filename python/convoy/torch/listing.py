"""Named tensors as one array, which the library saves or loads in one call."""

import operator
from typing import Any

from torch import Tensor

from convoy._native import ffi
from convoy.torch import tensors

_ADDRESS, _TEXT = ffi.typeof("void *"), ffi.typeof("char[]")


class Listing:
    """It does not keep the tensors alive, so it may outlast them: ask `describes` before each later use."""

    def __init__(self, named: dict[str, Tensor]) -> None:
        self._names, self._addresses = list(named), list(map(Tensor.data_ptr, named.values()))
        self._texts = [ffi.new(_TEXT, name.encode()) for name in named]
        self._layouts: list[object] = []
        self._places: dict[Any, object] = {}
        self.native = ffi.new("convoy_parameter[]", len(named))
        known: dict[object, tuple[object, Any]] = {}
        for entry, text, address, (name, tensor) in zip(
            self.native, self._texts, self._addresses, named.items(), strict=True
        ):
            layout = tensors.layout_of(tensor)
            if layout is None or layout not in known:
                known[layout] = layout, tensors.view(tensor, name)
                self._places[tensor.device] = tensors.place(tensor.device)
            layout, view = known[layout]
            self._layouts.append(layout)
            view.data = ffi.cast(_ADDRESS, address)
            entry.name, entry.tensor = text, view[0]

    def describes(self, named: dict[str, Tensor]) -> bool:
        return (
            list(named) == self._names
            and None not in self._layouts
            and all(map(operator.eq, map(tensors.layout_of, named.values()), self._layouts))
            and list(map(Tensor.data_ptr, named.values())) == self._addresses
            and all(tensors.place(device) == place for device, place in self._places.items())
        )
