"""PyTorch tensors as libconvoy sees them. Nothing here copies."""

import sys
from collections.abc import Sequence
from typing import Any, Literal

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
PLAIN = (Tensor, torch.nn.Parameter)
CPU = torch.device("cpu")

Compression = Literal["bf16", "int8", "fp8"] | None
_COMPRESSIONS = {
    None: 0,
    "bf16": lib.CONVOY_COMPRESS_BF16,
    "int8": lib.CONVOY_COMPRESS_INT8,
    "fp8": lib.CONVOY_COMPRESS_FP8,
}


def compressing(compression: Compression, error_feedback: bool) -> dict[str, int]:
    """The library's options of these names."""
    if compression not in _COMPRESSIONS:
        raise ValueError(f"there is no compression {compression!r}; there are 'bf16', 'int8' and 'fp8'")
    if error_feedback and not compression:
        raise ValueError("error feedback needs compression")
    return {"compression": _COMPRESSIONS[compression], "error_feedback": error_feedback}


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. That module is slow to import, and there can be none unless someone has."""
    if type(tensor) in PLAIN:
        return False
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


def layout_in_whole(tensor: Any) -> Tensor | None:
    """Where this rank's part of a DTensor begins, then the whole's shape. None unless it is whole rows."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as locate

    plain = all(
        each.is_replicate() or (type(each).__name__ == "Shard" and each.dim == 0)
        for each in tensor.placements
    )
    if not plain or not 0 < tensor.dim() <= lib.CONVOY_MAX_DIMENSIONS:
        return None
    _, offset = locate(tensor.shape, tensor.device_mesh, tensor.placements)
    return torch.tensor([offset[0] * tensor.shape[1:].numel(), *tensor.shape], device=CPU)


def device_of(parameters: dict[str, Tensor]) -> torch.device:
    names = {local(parameter).device: name for name, parameter in parameters.items()}
    if len(names) > 1:
        found = " and ".join(f"{name} is on {device}" for device, name in names.items())
        raise TypeError(f"a process must have all its parameters on one device, but {found}")
    return next(iter(names), CPU)


def require_plain(tensor: Tensor, name: str) -> None:
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError(
            f"{name} must be a dense tensor on the CPU or a CUDA GPU,"
            f" but it is {tensor.layout} {tensor.dtype} on {tensor.device}"
        )


def layout_of(tensor: Any) -> object:
    """All that describes a dense tensor but its address, as a key. None for a subclass, or anything else."""
    if type(tensor) in PLAIN and tensor.layout is torch.strided:
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.device
    return None


def contents(tensor: Tensor) -> bytes:
    """Of a contiguous tensor on the host."""
    return bytes(ffi.buffer(ffi.cast("char *", tensor.data_ptr()), tensor.nbytes))


def place(device: torch.device) -> dict[str, Any]:
    """The fields of a `convoy_tensor` that say where it is."""
    if device.type == "cpu":
        return {}
    stream = torch.cuda.current_stream(device).cuda_stream
    return {"memory": lib.CONVOY_CUDA, "stream": ffi.cast("void *", stream)}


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
    address = ffi.cast("void *", tensor.data_ptr())
    fields = (address, tensor.numel(), DTYPES[tensor.dtype], len(shape), shape)
    return ffi.new("convoy_tensor *", (*fields, *place(tensor.device).values()))


def flat_views(parts: Sequence[Tensor]) -> list[dict[str, Any]]:
    """The fields of a `convoy_tensor` for each. They must be dense, and on one device."""
    where = place(parts[0].device) if parts else {}
    return [
        {
            "data": ffi.cast("void *", part.data_ptr()),
            "count": part.numel(),
            "dtype": DTYPES[part.dtype],
            **where,
        }
        for part in parts
    ]


class _DeviceBytes:
    """PyTorch holds on to the object whose memory it takes."""

    def __init__(self, address: Any, size: int) -> None:
        self.address = address
        data = (int(ffi.cast("uintptr_t", address)), False)
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 2}


def over(address: Any, count: int, dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    """A flat tensor on the library's memory. It keeps `address` alive."""
    if not count:
        return torch.empty(0, dtype=dtype, device=device)
    if device.type == "cuda":
        return torch.as_tensor(_DeviceBytes(address, count * dtype.itemsize), device=device).view(dtype)
    return torch.frombuffer(ffi.buffer(address, count * dtype.itemsize), dtype=dtype)


def of(tensor: Any) -> Tensor:
    """The flat tensor that a `convoy_tensor *` views."""
    return over(tensor.data, tensor.count, _TORCH_DTYPES[tensor.dtype])
