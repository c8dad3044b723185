"""Notes what a tensor is besides its elements, and makes empty tensors that are the same again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import values
from . import memory
from .outline import Note
from .pieces import is_dtensor, local_of, local_shape
from .tensors import is_parameter, is_wrapper


def _placements(tensor: Any) -> list[Any]:
    """For each dimension of a DTensor's mesh, [] if it is replicated and else [dim, split factor]."""
    return [
        [placement.dim, getattr(placement, "split_factor", 1)] if hasattr(placement, "dim") else []
        for placement in (tensor.placements if is_dtensor(tensor) else ())
    ]


def _mesh_names(mesh: Any) -> list[str]:
    return list(mesh.mesh_dim_names or [""] * mesh.ndim)


def tensor_note(tensor: Any, beside: torch.Tensor | None) -> Note:
    """Only what is unusual is noted. For optimizer state, the usual is to be like the parameter."""
    if not isinstance(tensor, torch.Tensor):
        return {}
    note: dict[str, Any] = {}
    follows = beside is not None and beside.shape == tensor.shape
    if is_dtensor(tensor):
        if not (follows and is_dtensor(beside) and beside.placements == tensor.placements):  # type: ignore[union-attr,attr-defined]
            note |= {"placements": _placements(tensor), "mesh": _mesh_names(tensor.device_mesh)}  # type: ignore[attr-defined]
    elif type(tensor) in (torch.Tensor, torch.nn.Parameter):
        if tensor.ndim and is_dtensor(beside):
            note["placements"] = []
        usual = (
            beside.stride() == tensor.stride() if follows and beside is not None else tensor.is_contiguous()
        )
        if not usual:
            note["strides"] = list(tensor.stride())
    elif not is_wrapper(tensor) and isinstance(tensor.detach(), type(tensor)):
        note["class"] = values.class_name(type(tensor))
    if is_parameter(tensor):
        note["parameter"] = True
    if tensor.requires_grad and tensor.is_leaf:
        note["requires_grad"] = True
    return note


@dataclass(frozen=True)
class Spread:
    """How a DTensor lies over the ranks."""

    mesh: Any
    placements: Sequence[Any]

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
        return torch.empty(local_shape(shape, self.mesh, self.placements), dtype=dtype, device=device)

    def wrap(self, local: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        from torch.distributed._tensor import DTensor  # type: ignore[attr-defined]

        strides = torch.empty(tuple(shape), device="meta").stride()
        wrapped: torch.Tensor = DTensor.from_local(
            local, self.mesh, self.placements, run_check=False, shape=torch.Size(shape), stride=strides
        )
        return wrapped


def _placement(fields: Sequence[int]) -> Any:
    from torch.distributed._tensor import Replicate, Shard  # type: ignore[attr-defined]

    if not fields:
        return Replicate()
    dim, split = fields
    if split == 1:
        return Shard(dim)
    from torch.distributed.tensor import placement_types

    return placement_types._StridedShard(dim, split_factor=split)


def spread_for(note: Note, shape: Sequence[int], like: Any, meshes: Sequence[Any]) -> Spread | None:
    """How to spread a saved tensor over one of today's meshes, or None if it is to be whole.

    `like` is the parameter, for optimizer state, or else None.
    """
    saved = note.get("placements")
    if like is not None:
        if not is_dtensor(like) or saved == [] or (saved is None and not shape):
            return None
        mesh = like.device_mesh
        if saved is not None and len(saved) == mesh.ndim:
            return Spread(mesh, tuple(map(_placement, saved)))
        if tuple(like.shape) == tuple(shape):
            return Spread(mesh, like.placements)
        return Spread(mesh, [_placement([])] * mesh.ndim)
    fitting = [mesh for mesh in meshes if _mesh_names(mesh) == note.get("mesh")]
    return Spread(fitting[0], tuple(map(_placement, saved))) if saved and len(fitting) == 1 else None


def strides_for(note: Note, shape: Sequence[int], like: Any) -> tuple[int, ...] | None:
    """The strides that a plain tensor had, or its parameter's. None stands for row-major order."""
    strides = note.get("strides")
    if strides is None and type(local_of(like)) in (torch.Tensor, torch.nn.Parameter) and like.shape == shape:
        strides = like.stride()
    if strides is None or len(strides) != len(shape) or not all(type(n) is int and n >= 0 for n in strides):
        return None
    return None if memory.may_repeat_elements(shape, strides) else tuple(strides)


def empty(
    note: Note, shape: Sequence[int], dtype: torch.dtype, device: Any, like: Any = None
) -> torch.Tensor:
    if strides := strides_for(note, shape, like):
        return torch.empty_strided(tuple(shape), strides, dtype=dtype, device=device)
    return torch.empty(tuple(shape), dtype=dtype, device=device)


def finished(tensor: torch.Tensor, note: Note) -> torch.Tensor:
    """The same memory as a Parameter, or as a tensor that takes gradients, if the saved one was."""
    learns = note.get("requires_grad", False) and (tensor.is_floating_point() or tensor.is_complex())
    if note.get("parameter"):
        return torch.nn.Parameter(tensor, learns)
    return tensor.detach().requires_grad_() if learns else tensor
