"""Convoy keeps a data-parallel training job running while its machines fail. Start at `convoy.torch.join`."""

import importlib
from types import ModuleType

from convoy._native import ffi, lib
from convoy.errors import ConvoyError, Departure
from convoy.manager import Future

__all__ = ["ConvoyError", "Departure", "Future"]
__version__: str = ffi.string(lib.convoy_version()).decode()


def __getattr__(name: str) -> ModuleType:
    """Imports PyTorch only when `convoy.torch` is first used."""
    if name == "torch":
        return importlib.import_module("convoy.torch")
    raise AttributeError(f"module 'convoy' has no attribute {name!r}")
