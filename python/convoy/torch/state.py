"""What a joiner must receive, as the library's save and load callbacks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convoy._native import ffi, lib
from convoy.errors import ConvoyError
from convoy.manager import Manager
from convoy.torch import tagged, tensors
from convoy.torch.listing import Listing
from convoy.torch.parts import Part


class State:
    def __init__(self, parts: list[Part], parameters: Sequence[Tensor], device: torch.device) -> None:
        self._parts, self._device = parts, device
        self._sharded = [parameter for parameter in parameters if tensors.is_sharded(parameter)]
        self._lent: list[object] = []  # To the library, until the call in which it asked returns.
        # By part, where the library can read and write the part's own tensors. Those seldom move.
        self._direct: dict[str, tuple[Listing, Tensor]] = {}
        for part in parts:  # So that what cannot be sent is refused now, not at the first failure.
            self._list(part)
        self.take_back()

    def take_back(self) -> None:
        """Follows each call to the library that may save or load."""
        if self._lent:
            self._lent.clear()
            for part in self._parts:
                part.forget()

    def _list(self, part: Part) -> tuple[Listing, Tensor]:
        """The part's tensors as they are now, and its description."""
        value = part.save()
        self._lent.append(value)
        direct = self._direct.pop(part.name, None)
        if direct is None or not direct[0].describes(value):
            named = tagged.encode(value, part.name, self._sharded)
            description = named.pop(tagged.DESCRIPTION)
            direct = Listing(named), description
            self._lent += [named, direct]
            if not part.in_place or any(value.get(name) is not tensor for name, tensor in named.items()):
                return direct
        self._direct[part.name] = direct
        return direct

    def _save(self, part: Part, state: Any) -> int:
        listing, description = self._list(part)
        lib.convoy_state_put_all(state, listing.native, len(listing.native))
        return int(lib.convoy_state_put(state, tagged.DESCRIPTION.encode(), tensors.view(description)))

    def _load(self, part: Part, state: Any) -> int:
        def find(name: str) -> Tensor:
            found = lib.convoy_state_find(state, name.encode())
            if not found:
                raise ConvoyError(f"this replica tracks {part.name}, but the job does not", "mismatch")
            return tensors.of(found)

        self._lent.append(part)
        if part.name in self._direct:
            listing, ours = self._list(part)
            if part.name in self._direct and tensors.contents(ours) == tensors.contents(
                find(tagged.DESCRIPTION)
            ):
                torch.autograd.graph.increment_version(part.save().values())
                return int(lib.convoy_state_get_all(state, listing.native, len(listing.native)))
        part.load(tagged.decode(find, self._sharded, borrow=part.in_place, gpu=self._device))
        return int(lib.CONVOY_OK)

    def track(self, manager: Manager) -> None:
        for part in self._parts:
            self._track(manager, part)

    def _track(self, manager: Manager, part: Part) -> None:
        callbacks = {
            "save": manager.keep_callback(
                "convoy_status (*)(void *, convoy_state *)",
                lambda _, state: self._save(part, state),
                lib.CONVOY_FAILED,
            ),
            "load": manager.keep_callback(
                "convoy_status (*)(void *, const convoy_state *)",
                lambda _, state: self._load(part, state),
                lib.CONVOY_FAILED,
            ),
            "local": part.local,
        }
        manager.check(
            lib.convoy_track_callbacks(
                manager.handle, part.name.encode(), ffi.new("convoy_state_callbacks *", callbacks)
            )
        )
