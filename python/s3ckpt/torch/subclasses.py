"""Tensor subclasses that keep their data in inner tensors, such as quantized weights and optimizer state.

They are taken apart and rebuilt with `__tensor_flatten__` and `__tensor_unflatten__`. The plain tensors at
the bottom are the leaves. To learn which part of each leaf belongs to a shard, the whole tensor is built on
the meta device and sliced by the subclass's own code, so a layout that cannot be cut is never guessed at.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import values
from ..errors import UnsupportedError
from ..paths import Path
from .pieces import Box, Pieces, frame_of, is_dtensor, local_of, pieces_of, sharded, whole
from .tensors import DTYPE_NAMES, dense, is_wrapper

Leaves = Mapping[Path, torch.Tensor]
#: The offset and the extent of a box.
Region = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Recipe:
    """How to build a subclass around its leaves."""

    kind: Any
    context: Any
    shape: tuple[int, ...]
    #: By attribute: the recipe of an inner subclass, or None for a leaf.
    inner: dict[str, "Recipe | None"]

    def build(self, leaves: Leaves, at: Path = ()) -> torch.Tensor:
        parts = {
            name: recipe.build(leaves, (*at, name)) if recipe else leaves[(*at, name)]
            for name, recipe in self.inner.items()
        }
        strides = torch.empty(self.shape, device="meta").stride()
        built: torch.Tensor = self.kind.__tensor_unflatten__(
            parts, self.context, torch.Size(self.shape), strides
        )
        return built

    def resized(self, old: tuple[int, ...], new: tuple[int, ...]) -> "Recipe":
        """The recipe for a tensor of another shape. A context may repeat the shape."""

        def swap(value: Any) -> Any:
            if type(value) is dict:
                return {key: swap(item) for key, item in value.items()}
            if type(value) not in (list, tuple, torch.Size):
                return value
            is_shape = all(type(item) is int for item in value) and tuple(value) == old
            return type(value)(new if is_shape else map(swap, value))

        inner = {name: recipe and recipe.resized(old, new) for name, recipe in self.inner.items()}
        return replace(self, context=swap(self.context), shape=swap(self.shape), inner=inner)

    def stored(self, allow_pickle: bool = False) -> dict[str, Any]:
        """The recipe as plain data. A context that is not plain data can still be compared, by its text."""
        fields: dict[str, Any] = {"class": values.class_name(self.kind), "shape": list(self.shape)}
        try:
            fields["context"] = values.encode(self.context).decode()
        except UnsupportedError:
            fields["text"] = re.sub(" at 0x[0-9a-f]+", "", repr(self.context))
            with contextlib.suppress(UnsupportedError):
                fields["pickle"] = values.encode(self.context, allow_pickle=allow_pickle).decode()
        inner = {name: recipe and recipe.stored(allow_pickle) for name, recipe in self.inner.items()}
        return fields | {"inner": inner}

    @staticmethod
    def load(fields: Mapping[str, Any], where: str, allow_pickle: bool) -> "Recipe":
        name = fields["class"]
        kind = values.find_class(name, torch.Tensor, may_import=allow_pickle)
        if not hasattr(kind, "__tensor_unflatten__"):
            raise UnsupportedError(f"{where} is a {name}, which is not defined here. Import its module first")
        if not (encoded := fields.get("context") or fields.get("pickle")):
            raise UnsupportedError(
                f"{where} is a {name} whose settings are not plain data. Restore it into a tensor of that "
                "kind, or save and load it with allow_pickle=True"
            )
        context = values.decode(encoded.encode(), where, allow_pickle=allow_pickle)
        inner = {
            key: part and Recipe.load(part, where, allow_pickle) for key, part in fields["inner"].items()
        }
        return Recipe(kind, context, tuple(fields["shape"]), inner)


def settings(fields: Mapping[str, Any]) -> list[Any]:
    """What must be equal in two stored recipes, for the leaves of one to mean the same in the other."""
    inner = {name: part and settings(part) for name, part in fields["inner"].items()}
    return [fields["class"], fields["shape"], fields.get("context") or fields.get("text"), inner]


def leaf_paths(fields: Mapping[str, Any]) -> list[Path]:
    return [
        (name, *rest)
        for name, part in fields["inner"].items()
        for rest in (leaf_paths(part) if part else [()])
    ]


def flatten(tensor: Any, at: Path = ()) -> tuple[Recipe, dict[Path, torch.Tensor]]:
    names, context = tensor.__tensor_flatten__()
    inner: dict[str, Recipe | None] = dict.fromkeys(names)
    leaves = {}
    for name in names:
        part = getattr(tensor, name)
        if is_wrapper(part):
            inner[name], below = flatten(part, (*at, name))
            leaves.update(below)
        else:
            leaves[(*at, name)] = part
    return Recipe(type(tensor), context, tuple(tensor.shape), inner), leaves


def on_meta(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def cut(recipe: Recipe, leaves: Leaves, region: Region) -> dict[Path, Region] | None:
    """The region of each leaf that makes up a region of the whole, or None if the subclass cannot say.

    The leaves are contiguous meta tensors of the whole.
    """
    try:
        part = recipe.build(leaves)
        for dim, (start, length) in enumerate(zip(*region, strict=True)):
            if length != recipe.shape[dim]:
                part = torch.ops.aten.slice.Tensor(part, dim, start, start + length)
        sliced = flatten(part)[1]
    except Exception:  # Each subclass has its own way to say that it cannot be sliced here.
        return None
    regions = {}
    for path, leaf in leaves.items():
        piece = sliced.get(path)
        if piece is None or piece.ndim != leaf.ndim:
            return None
        is_view = piece.untyped_storage()._cdata == leaf.untyped_storage()._cdata
        if piece.shape != leaf.shape and not (is_view and piece.stride() == leaf.stride()):
            return None
        start = int(piece.storage_offset()) if is_view else 0
        offset = tuple(
            start // step % max(size, 1) for size, step in zip(leaf.shape, leaf.stride(), strict=True)
        )
        regions[path] = offset, tuple(piece.shape)
    return regions


def _grown(leaf: torch.Tensor, extent: tuple[int, ...], shape: tuple[int, ...]) -> torch.Tensor:
    """The leaf of the whole tensor, supposing that it grows in step with the shard."""
    sizes = list(leaf.shape)
    for dim, (part, full) in enumerate(zip(extent, shape, strict=True) if sizes else ()):
        axis = dim if leaf.ndim == len(shape) else 0
        sizes[axis] = sizes[axis] * full // part
    return on_meta(sizes, leaf.dtype)


def place(
    recipe: Recipe, leaves: Leaves, offset: tuple[int, ...], shape: tuple[int, ...]
) -> dict[Path, Pieces] | None:
    """Where a shard's leaves lie in those of the whole tensor, or None if that cannot be told."""
    if recipe.shape == shape:
        return {path: whole(leaf) for path, leaf in leaves.items()}
    full, region = recipe.resized(recipe.shape, shape), (offset, recipe.shape)
    guess = {path: _grown(leaf, recipe.shape, shape) for path, leaf in leaves.items()}
    first = cut(full, guess, region)
    if first is None:
        return None
    # A leaf that slicing leaves alone, such as a table of codes, is the same for the whole as for a shard.
    constant = {path for path, leaf in guess.items() if first[path][1] == tuple(leaf.shape)}
    guess.update({path: on_meta(leaves[path].shape, leaves[path].dtype) for path in constant})
    regions = cut(full, guess, region)
    if regions is None or any(regions[path][1] != tuple(leaf.shape) for path, leaf in leaves.items()):
        return None
    return {
        path: whole(leaf)
        if path in constant
        else sharded(guess[path].shape, leaf.dtype, [Box(leaf, regions[path][0])])
        for path, leaf in leaves.items()
    }


def is_transparent(tensor: torch.Tensor, leaves: Leaves) -> bool:
    """Whether it only wraps a tensor of its own shape and dtype, which is then stored under its own name."""
    return [(leaf.shape, leaf.dtype) for leaf in leaves.values()] == [(tensor.shape, tensor.dtype)]


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """Between subclasses that are alike the leaves are copied, since copy_ may quantize the values again."""
    if is_wrapper(target) and type(source) is type(target):
        (ours, our_leaves), (theirs, their_leaves) = flatten(target), flatten(source)
        if ours.stored() == theirs.stored():
            for path, leaf in our_leaves.items():
                leaf.copy_(their_leaves[path])
            return
    target.copy_(source.to(target.device))


def sharding_of(value: Any) -> str:
    """It is equal for tensors that are spread alike over as many ranks."""
    return f"{tuple(value.placements)} of {tuple(value.device_mesh.shape)}" if is_dtensor(value) else ""


class Parts:
    """A live subclass, or a DTensor around one, taken apart."""

    def __init__(self, value: Any, where: str) -> None:
        local = local_of(value)
        self.frame = frame = frame_of(value, where)
        self.sharding = sharding_of(value)
        self.local_recipe, leaves = flatten(local)
        self.recipe = self.local_recipe.resized(tuple(local.shape), frame.shape)
        self.transparent = is_transparent(local, leaves)
        #: The leaves as this rank holds them, by the path of their entries under the tensor's name.
        self.local = {() if self.transparent else path: dense(leaf, where) for path, leaf in leaves.items()}
        #: Their places in the leaves of the whole tensor. Without those it can be stored only per rank.
        self.placed: dict[Path, Pieces] | None = None
        if self.transparent:
            self.placed = {(): pieces_of(value, where, self.local[()])}
        elif len(frame.boxes) == 1 and not frame.unplaced:
            self.placed = place(self.local_recipe, self.local, frame.boxes[0].offset, frame.shape)

    def leaves(self, per_rank: bool) -> dict[Path, Pieces]:
        if self.placed is not None and (self.transparent or not per_rank):
            return self.placed
        return {path: whole(leaf) for path, leaf in self.local.items()}

    def boxes(self) -> list[Box]:
        return [box for pieces in self.leaves(False).values() for box in pieces.boxes]

    def stored(self, per_rank: bool, allow_pickle: bool = False) -> dict[str, Any]:
        """The recipe as plain data, with what a restore must know about the sharding."""
        if per_rank and not self.transparent:
            return self.local_recipe.stored(allow_pickle) | {"layout": self.frame.layout()}
        fields = self.recipe.stored(allow_pickle) | {"dtype": DTYPE_NAMES.get(self.frame.dtype)}
        constants = [list(path) for path, leaf in self.leaves(per_rank).items() if not leaf.sharded]
        if constants and self.local_recipe.shape != self.frame.shape:
            fields |= {"constants": constants, "sharding": self.sharding}
        return fields
