"""FullyShardedDataParallel's flat parameters, as pieces of the parameters that went into them.

Its own state dicts gather every unit on every rank and cut it again. Reading the flat shards where they lie
takes no collective and no copy, and the same cuts serve the optimizer's state.
"""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..errors import UnsupportedError
from .pieces import Box, Pieces, sharded
from .tensors import dense, is_instance

_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def is_unit(module: torch.nn.Module) -> bool:
    return is_instance(module, "FullyShardedDataParallel", "torch.distributed.fsdp")


def flat_boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """The (offset, extent) of the boxes that make up a range of a row-major tensor, in order."""
    if start < stop and not shape:
        yield [], []
        return
    while start < stop:
        sizes = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        offset = [start // size % length for size, length in zip(sizes, shape, strict=True)]
        dim = next(dim for dim, size in enumerate(sizes) if start % size == 0 and start + size <= stop)
        count = min((stop - start) // sizes[dim], shape[dim] - offset[dim])
        yield offset, [1] * dim + [count, *shape[dim + 1 :]]
        start += count * sizes[dim]


@dataclass(frozen=True)
class FlatSlice:
    """`count` elements of a parameter, from its element `first`, which lie at `start` of a flat tensor."""

    shape: tuple[int, ...]
    #: The dimensions, outermost in memory first: channels-last weights are flattened as they lie.
    order: tuple[int, ...]
    first: int
    count: int
    start: int
    flat_length: int

    def cut(self, flat: torch.Tensor, where: str) -> Pieces:
        flat, at, boxes = dense(flat, where), self.start, []
        back = [self.order.index(dim) for dim in range(len(self.shape))]
        for offset, extent in flat_boxes(
            [self.shape[d] for d in self.order], self.first, self.first + self.count
        ):
            view = flat[at : at + math.prod(extent)].view(extent).permute(back)
            boxes.append(Box(view, tuple(offset[dim] for dim in back)))
            at += view.numel()
        return sharded(self.shape, flat.dtype, boxes)


@dataclass(frozen=True)
class Original:
    """A parameter as it was before flattening."""

    #: Each (module, attribute) that it goes by; several if it is tied.
    places: list[tuple[torch.nn.Module, str]]
    shape: tuple[int, ...]
    #: None if the parameter still holds its own data.
    pieces: Pieces | None
    #: What an optimizer holds for it, and where it lies in that; None if that is the whole parameter.
    optimized: torch.Tensor
    slice: FlatSlice | None


def originals(unit: Any, where: str) -> Iterator[Original]:
    if unit._handle is None:
        return
    flat = unit._handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        raise UnsupportedError(
            f"{where} combines FullyShardedDataParallel with tensor parallelism, which s3ckpt does not "
            "support. Use fully_shard (FSDP2)"
        )
    shard = getattr(flat, "_local_shard", flat)
    for index, (info, part) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        shape = tuple(flat._shapes[index])
        order = list(range(len(shape)))
        if hasattr(flat, "_contiguities") and not flat._contiguities[index]:
            order.sort(key=flat._strides[index].__getitem__, reverse=True)
        numbers = (part.intra_param_start_idx, part.numel_in_shard, part.offset_in_shard)
        first, count, start = numbers if part.in_shard else (0, 0, 0)
        found = FlatSlice(shape, tuple(order), first, count, start, shard.numel())
        places = [(info.module, info.param_name)] + [
            (tied.module, tied.param_name)
            for tied in flat._shared_param_infos
            if tied.prim_module is info.module and tied.prim_param_name == info.param_name
        ]
        if flat._params is None:
            yield Original(places, shape, found.cut(shard, where), flat, found)
        else:
            alone = replace(found, start=0, flat_length=count) if unit._handle.uses_sharded_strategy else None
            yield Original(places, shape, found.cut(shard, where), flat._params[index], alone)


def drop_gathered(unit: Any) -> None:
    """After a forward pass with no backward one, a unit would use its gathered weights again."""
    handle = unit._handle
    if handle is not None and hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
        handle.reshard(True)
        handle._prefetched = False


@contextlib.contextmanager
def without_hooks(units: list[torch.nn.Module]) -> Iterator[None]:
    """Lets state_dict and load_state_dict see buffers and extra state, without FSDP's gathering."""
    before = [(unit, name, vars(unit)[name]) for unit in units for name in _HOOKS]
    try:
        for unit, name, hooks in before:
            vars(unit)[name] = OrderedDict((key, hook) for key, hook in hooks.items() if not _is_fsdps(hook))
        yield
    finally:
        for unit, name, hooks in before:
            vars(unit)[name] = hooks


def _is_fsdps(hook: object) -> bool:
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith("torch.distributed.fsdp.")
