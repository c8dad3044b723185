"""PyTorch's dtypes and memory, in the library's terms."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import values
from .._native import address, ffi
from ..errors import UnsupportedError
from ..state import MAX_DIMS, Flags, State, TensorEntry

#: The types of most tensors. Asking for them first spares a large state many slow `isinstance` calls.
ORDINARY = (torch.Tensor, torch.nn.Parameter)

_NAMES = {
    "bool": "bool",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "complex32": "c32",
    "complex64": "c64",
    "complex128": "c128",
    "float8_e4m3fn": "f8_e4m3",
    "float8_e4m3fnuz": "f8_e4m3_fnuz",
    "float8_e5m2": "f8_e5m2",
    "float8_e5m2fnuz": "f8_e5m2_fnuz",
    "float8_e8m0fnu": "f8_e8m0",
    "float4_e2m1fn_x2": "f4_e2m1_x2",
}
DTYPE_NAMES = {getattr(torch, theirs): ours for theirs, ours in _NAMES.items() if hasattr(torch, theirs)}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_ALL_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}

values.register(torch.Size, "$torch.size", list, torch.Size)
values.register(type(torch.__version__), "$torch.version", str, type(torch.__version__))
values.register(torch.device, "$torch.device", str, torch.device)
values.register(torch.dtype, "$torch.dtype", lambda dtype: str(dtype).split(".")[1], _ALL_DTYPES.__getitem__)


def torch_dtype(name: str, where: str) -> torch.dtype:
    if name not in _DTYPES:
        raise UnsupportedError(f"{where} is of {name}, which torch {torch.__version__} lacks")
    dtype: torch.dtype = _DTYPES[name]
    return dtype


def _reduce(tensor: torch.Tensor) -> list[Any]:
    flat = dense(tensor, "a tensor inside plain data").resolve_conj().resolve_neg().cpu().contiguous()
    return [flat.dtype, list(flat.shape), bytes(ffi.buffer(address(flat.data_ptr()), flat.nbytes))]


def _rebuild(fields: list[Any]) -> torch.Tensor:
    dtype, shape, data = fields
    if dtype not in DTYPE_NAMES or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError("a tensor's bytes do not fit its shape")
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ffi.memmove(address(tensor.data_ptr()), data, len(data))
    return tensor


# DCP hands over a tuple as one value, whatever it holds.
values.register(torch.nn.Parameter, "$torch.tensor", _reduce, _rebuild)
values.register(torch.Tensor, "$torch.tensor", _reduce, _rebuild)


def as_numbers(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    """A metric that is a tensor or a NumPy scalar becomes a number, so that `keep_best` can rank by it."""
    return {key: value.item() if hasattr(value, "item") else value for key, value in (metrics or {}).items()}


def is_instance(value: object, kind: str, *modules: str) -> bool:
    """Like isinstance for a special class, without importing it: torch.distributed takes seconds to load."""
    if type(value) in ORDINARY:
        return False
    for module in modules:
        if (found := getattr(sys.modules.get(module), kind, None)) is not None and isinstance(value, found):
            return True
    return False


def _is_pending(tensor: object) -> bool:
    return is_instance(tensor, "AsyncCollectiveTensor", "torch.distributed._functional_collectives")


def is_wrapper(tensor: object) -> bool:
    """Whether it is a subclass that keeps its data in inner tensors, and can name them."""
    return (
        type(tensor) not in ORDINARY
        and isinstance(tensor, torch.Tensor)
        and hasattr(tensor, "__tensor_flatten__")
        and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        and not (_is_pending(tensor) or tensor.is_nested)
    )


def is_parameter(tensor: Any) -> bool:
    return type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter)


def is_lazy(tensor: Any) -> bool:
    return type(tensor) not in ORDINARY and torch.nn.parameter.is_lazy(tensor)


def needs_pickle(tensor: torch.Tensor) -> str:
    """Why a tensor cannot be stored as plain elements, or an empty string if it can."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is sparse, nested or quantized. Store its dense parts instead"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not _is_pending(tensor):
        return f"is a {type(tensor).__name__}, whose memory s3ckpt cannot see. Store its plain parts instead"
    if tensor.dtype not in DTYPE_NAMES:
        return f"is of {tensor.dtype}, which cannot be stored. Convert it"
    if tensor.ndim > MAX_DIMS:
        return f"has {tensor.ndim} dimensions, and the most is {MAX_DIMS}. Reshape it"
    return ""


def dense(tensor: torch.Tensor, where: str) -> torch.Tensor:
    """A view that keeps the storage alive, of a tensor that has plain elements in memory."""
    if _is_pending(tensor):
        tensor = tensor.wait()  # type: ignore[attr-defined]
    if is_lazy(tensor):
        problem = "is not initialized yet. Run a forward pass first"
    elif tensor.is_meta:
        problem = "is on the meta device. Give it memory first, with to_empty"
    elif reason := needs_pickle(tensor):
        problem = f"{reason}, or give allow_pickle=True to a Checkpointer"
    elif tensor.numel() and not tensor.untyped_storage().nbytes():
        problem = "has had its storage freed"
    else:
        return tensor.detach()
    raise UnsupportedError(f"{where} {problem}")


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether the library can work on the tensor's own memory."""
    on_cuda = tensor.is_cuda and torch.version.hip is None
    return (tensor.is_cpu or on_cuda) and not tensor.is_conj() and not tensor.is_neg()


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy of it that the library can read."""
    return tensor if is_addressable(tensor) else tensor.resolve_conj().resolve_neg().cpu()


def box_entry(
    name: str,
    tensor: torch.Tensor,
    shape: Sequence[int],
    offset: Sequence[int],
    flags: Flags = Flags.NONE,
    **placement: Any,
) -> TensorEntry:
    """An addressable tensor as the box at `offset` of one of `shape`. The rest is State.add_tensor's."""
    is_whole = tensor.shape == shape and not any(offset)
    return TensorEntry(
        name,
        DTYPE_NAMES[tensor.dtype],
        shape,
        offset=None if is_whole else offset,
        extent=None if is_whole else tensor.shape,
        strides=None if tensor.is_contiguous() else tensor.stride(),
        flags=flags,
        **placement,
    )


def add_box(state: State, name: str, tensor: torch.Tensor, *box: Any, **placement: Any) -> None:
    """It takes the arguments of `box_entry`."""
    state.owners.append(tensor)
    state.add_entry(box_entry(name, tensor, *box, **placement), tensor.data_ptr())
