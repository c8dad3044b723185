"""Where this rank's memory lies within a whole tensor, for each of PyTorch's kinds of sharding."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import InvalidError
from .markers import Shard
from .tensors import ORDINARY, dense, is_instance

_BEFORE_2_5 = torch.__version__ < "2.5"


class Box(NamedTuple):
    tensor: torch.Tensor
    offset: tuple[int, ...]


@dataclass(slots=True)
class Pieces:
    """This rank's boxes of one tensor. They are views of the live memory."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    boxes: list[Box]
    sharded: bool = True
    #: Why the boxes have no known place in the whole, so that they can be stored only per rank.
    unplaced: str = ""

    def layout(self) -> list[Any] | None:
        """What must be the same again, for a per-rank copy to be restored."""
        boxes = [[list(box.offset), list(box.tensor.shape)] for box in self.boxes]
        return [list(self.shape), boxes] if self.sharded else None


def whole(tensor: torch.Tensor) -> Pieces:
    return Pieces(tuple(tensor.shape), tensor.dtype, [Box(tensor, (0,) * tensor.ndim)], sharded=False)


def sharded(shape: Sequence[int], dtype: torch.dtype, boxes: list[Box]) -> Pieces:
    if math.prod(shape) == 0:
        return whole(torch.empty(tuple(shape), dtype=dtype, device="cpu"))
    return Pieces(tuple(shape), dtype, [box for box in boxes if box.tensor.numel()])


def is_dtensor(value: object) -> bool:
    return type(value) not in ORDINARY and is_instance(
        value, "DTensor", "torch.distributed.tensor", "torch.distributed._tensor"
    )


def is_sharded_tensor(value: object) -> bool:
    return is_instance(value, "ShardedTensor", "torch.distributed._shard.sharded_tensor")


def local_of(value: Any) -> Any:
    """This rank's part of a DTensor. Anything else is returned as it is."""
    return value._local_tensor if is_dtensor(value) else value


def frame_of(value: torch.Tensor, where: str) -> Pieces:
    """Where this rank's part lies, with meta tensors in the place of its memory."""
    return pieces_of(value, where, torch.empty(local_of(value).shape, dtype=value.dtype, device="meta"))


def pieces_of(value: Any, where: str, local: torch.Tensor | None = None) -> Pieces:
    """`value` is a tensor, a DTensor, a ShardedTensor or a Shard. `local` stands in for this rank's part."""
    if local is not None:
        return _of_dtensor(value, where, local) if is_dtensor(value) else whole(local)
    if type(value) in ORDINARY:
        return whole(dense(value, where))
    if isinstance(value, Shard):
        return _of_shard(value, where)
    if is_dtensor(value):
        return _of_dtensor(value, where)
    if is_sharded_tensor(value):
        boxes = [Box(dense(s.tensor, where), tuple(s.metadata.shard_offsets)) for s in value.local_shards()]
        return sharded(value.size(), value.dtype, boxes)
    return whole(dense(value, where))


def _of_shard(shard: Shard, where: str) -> Pieces:
    tensor = dense(shard.tensor, where)
    shape, offset = (tuple(map(operator.index, numbers)) for numbers in (shard.global_shape, shard.offset))
    fits = len(shape) == len(offset) == tensor.ndim and all(
        0 <= start <= size - extent for start, extent, size in zip(offset, tensor.shape, shape, strict=True)
    )
    if tensor.numel() and not fits:
        raise InvalidError(f"{where}: a Shard of {tuple(tensor.shape)} at {offset} lies outside {shape}")
    return sharded(shape, tensor.dtype, [Box(tensor, offset)])


#: Indices along one dimension of the whole tensor, in the order in which a rank holds them.
Runs = list[range]


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """Cuts as torch.chunk does."""
    size = -(-sum(map(len, runs)) // count)
    start, stop, taken = size * index, size * (index + 1), []
    for run in runs:
        taken.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in taken if run]


class Cut(NamedTuple):
    """One mesh dimension that shards a tensor's dimension. `split` is _StridedShard's factor, or 1."""

    parts: int
    part: int
    split: int


def held_indices(length: int, cuts: list[Cut]) -> Runs:
    runs, cuts = [range(length)], list(cuts)
    while cuts:
        cut = cuts.pop(0)
        if cut.split > 1 and cut.split == math.prod(later.parts for later in cuts):
            # FSDP2 says this of a tensor that it sharded last. For uneven sizes, only that order is right.
            cuts.append(cut._replace(split=1))
        else:
            strides = (_chunk(runs, cut.split, index) for index in range(cut.split))
            runs = [run for stride in strides for run in _chunk(stride, cut.parts, cut.part)]
    return runs


def _cuts(ndim: int, mesh: Any, placements: Sequence[Any]) -> list[list[Cut]]:
    coordinate = mesh.get_coordinate()
    cuts: list[list[Cut]] = [[] for _ in range(ndim)]
    for axis, placement in enumerate(placements):
        if _is_shard(placement):
            split = getattr(placement, "split_factor", 1)
            cuts[placement.dim].append(Cut(mesh.size(axis), coordinate[axis], split))
    return cuts


def _is_shard(placement: Any) -> bool:
    return bool(placement.is_shard() or hasattr(placement, "split_factor"))


def local_shape(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> tuple[int, ...]:
    """The shape of this rank's part of a DTensor."""
    if mesh.get_coordinate() is None:
        return (0,)
    pairs = zip(shape, _cuts(len(shape), mesh, placements), strict=True)
    return tuple(sum(map(len, held_indices(length, along))) for length, along in pairs)


def _of_dtensor(value: Any, where: str, memory: torch.Tensor | None = None) -> Pieces:
    shape, mesh = tuple(value.shape), value.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return sharded(shape, value.dtype, [])
    local = dense(value.to_local(), where) if memory is None else memory

    def unplaced(reason: str) -> Pieces:
        return Pieces(shape, value.dtype, [Box(local, tuple(coordinate))], unplaced=reason)

    for placement in value.placements:
        if not (_is_shard(placement) or placement.is_replicate()):
            return unplaced(f"is placed as {placement!r}. Redistribute it")
    cuts = _cuts(len(shape), mesh, value.placements)
    if _BEFORE_2_5 and any(sum(cut.parts > 1 for cut in along) > 1 for along in cuts):
        return unplaced(
            "is sharded twice along one dimension, in an order that torch 2.4 does not record. Upgrade it"
        )
    held = [held_indices(length, along) for length, along in zip(shape, cuts, strict=True)]
    extent = tuple(sum(map(len, runs)) for runs in held)
    if extent != tuple(local.shape) and (all(extent) or local.numel()):
        return unplaced(f"holds {tuple(local.shape)} where its placements imply {extent}. Use Shard")
    return sharded(shape, value.dtype, _boxes(local, held))


def _boxes(local: torch.Tensor, held: list[Runs]) -> list[Box]:
    along = [zip(itertools.accumulate(map(len, runs), initial=0), runs, strict=False) for runs in held]
    return [
        Box(local[tuple(slice(at, at + len(run)) for at, run in box)], tuple(run.start for _, run in box))
        for box in itertools.product(*along)
    ]
