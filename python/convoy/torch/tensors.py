"""PyTorch tensors as libconvoy sees them. Nothing here copies."""

import sys
from typing import Any

import torch
from torch import Tensor

from convoy._native import ffi, lib

DTYPES: dict[torch.dtype, int] = {
    torch.float32: lib.CONVOY_F32,
    torch.float64: lib.CONVOY_F64,
    torch.float16: lib.CONVOY_F16,
    torch.bfloat16: lib.CONVOY_BF16,
    torch.int32: lib.CONVOY_I32,
    torch.int64: lib.CONVOY_I64,
    torch.uint8: lib.CONVOY_U8,
}
_TORCH_DTYPES = {number: dtype for dtype, number in DTYPES.items()}


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. That module is slow to import, and there can be none unless someone has."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, and any other tensor itself."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def sharded_like(model: Any, part: Tensor, shape: Any = None, stride: Any = None) -> Tensor:
    """A DTensor that is spread as `model` is."""
    from torch.distributed.tensor import DTensor

    shape, stride = (model.shape, model.stride()) if shape is None else (torch.Size(shape), tuple(stride))
    return DTensor.from_local(part, model.device_mesh, model.placements, shape=shape, stride=stride)


def require_plain(tensor: Tensor, name: str) -> None:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError(
            f"{name} must be a dense tensor on the CPU,"
            f" but it is {tensor.layout} {tensor.dtype} on {tensor.device}"
        )


def as_bytes(tensor: Tensor) -> Tensor:
    """Of a contiguous tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def view(tensor: Tensor, name: str = "a collective's tensor") -> Any:
    """A `convoy_tensor *`, which does not keep the tensor alive."""
    require_plain(tensor, name)
    if tensor.dtype not in DTYPES or not tensor.is_contiguous() or is_sharded(tensor):
        kinds = ", ".join(str(dtype).removeprefix("torch.") for dtype in DTYPES)
        raise TypeError(f"{name} must be a contiguous local tensor of {kinds}")
    shape = tuple(tensor.shape) if tensor.dim() <= lib.CONVOY_MAX_DIMENSIONS else ()
    return ffi.new(
        "convoy_tensor *",
        (ffi.cast("void *", tensor.data_ptr()), tensor.numel(), DTYPES[tensor.dtype], len(shape), shape),
    )


def over(address: Any, count: int, dtype: torch.dtype) -> Tensor:
    """A flat tensor on the library's memory. It keeps `address` alive."""
    if not count:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(ffi.buffer(address, count * dtype.itemsize), dtype=dtype)


def of(tensor: Any) -> Tensor:
    """The flat tensor that a `convoy_tensor *` views."""
    return over(tensor.data, tensor.count, _TORCH_DTYPES[tensor.dtype])
