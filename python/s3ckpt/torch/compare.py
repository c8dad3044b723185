"""Finds where two trees of state differ, bit for bit."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .. import values
from .._native import address, ffi
from ..errors import UnsupportedError
from ..paths import Key, Path
from ..standard_types import is_record
from . import containers, memory, subclasses
from .pieces import local_of
from .tensors import is_wrapper, needs_pickle

#: The words in a row of `_checksum`. It is odd, so that no change to every word can wrap around to nothing.
_ROW_WORDS = 1021


@dataclass(frozen=True)
class Digest:
    """Stands for a tensor as it was before a loader, which may compute in the memory that it is given."""

    shape: torch.Size
    dtype: torch.dtype
    checksum: int


def _checksum(tensor: torch.Tensor) -> int:
    """The words are summed by row and by column where they lie, so little has to leave a GPU."""
    flat = memory.as_bytes(tensor).view(-1)
    whole = len(flat) - len(flat) % (4 * _ROW_WORDS)
    parts = [flat[whole:]]
    if whole:
        aligned = flat[:whole].clone() if flat.storage_offset() % 4 else flat[:whole]
        rows = aligned.view(torch.int32).view(-1, _ROW_WORDS)
        parts += (rows.sum(dim, dtype=torch.int32) for dim in (0, 1))
    crc = 0
    for part in map(torch.Tensor.cpu, parts):
        crc = zlib.crc32(ffi.buffer(address(part.data_ptr()), part.nbytes), crc) if part.nbytes else crc
    return crc


def digest(value: Any) -> Any:
    """A Digest of this rank's elements of a tensor, or the value itself if it has no plain ones."""
    local = local_of(value)
    if not isinstance(local, torch.Tensor) or is_wrapper(local) or needs_pickle(local) or local.is_meta:
        return value
    return Digest(value.shape, value.dtype, _checksum(local))


def snapshot(tree: Any, keep: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """New containers around what `keep` makes of each leaf, which a loader that pops items cannot change."""
    if isinstance(tree, dict):
        return {key: snapshot(item, keep) for key, item in tree.items()}
    return type(tree)(snapshot(item, keep) for item in tree) if type(tree) in (list, tuple) else keep(tree)


def _views(tensor: Any) -> list[Any]:
    local = local_of(tensor)
    leaves = subclasses.flatten(local)[1].values() if is_wrapper(local) else [local]
    return [object() if needs_pickle(leaf) else memory.view_of(leaf) for leaf in leaves]


def is_same_memory(first: Any, second: Any) -> bool:
    return _views(first) == _views(second)


def _same_tensor(expected: Any, actual: Any) -> bool:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    expected, actual = local_of(expected), local_of(actual)
    if is_wrapper(expected) or is_wrapper(actual):
        if type(expected) is not type(actual):
            return False
        (ours, our_leaves), (theirs, their_leaves) = subclasses.flatten(expected), subclasses.flatten(actual)
        return ours.stored() == theirs.stored() and equal(our_leaves, their_leaves)
    if needs_pickle(expected) or needs_pickle(actual):
        return bool(expected.layout == actual.layout)  # The loader alone knows how to copy these.
    return memory.view_of(expected) == memory.view_of(actual) or torch.equal(
        memory.as_bytes(expected), memory.as_bytes(actual).to(expected.device)
    )


def is_same_data(first: Any, second: Any) -> bool:
    """Whether the two would be stored alike. Objects that are equal may still be pickled differently."""
    try:
        return values.encode(first, allow_pickle=True) == values.encode(second, allow_pickle=True)
    except UnsupportedError:
        return False


def _may_be_same_data(expected: Any, actual: Any) -> bool:
    if type(expected) in (int, float) and isinstance(actual, torch.Tensor) and not actual.ndim:
        return bool(actual == expected)  # Optimizers turn a step that is a number into a tensor.
    try:
        return values.encode(expected) == values.encode(actual)
    except UnsupportedError:
        return type(expected) is type(actual)  # Other objects need not have an equality.


def _step(key: Any) -> Key:
    return key if type(key) in (int, str) else repr(key)


def differences(
    expected: Any, actual: Any, same_data: Callable[[Any, Any], bool] = _may_be_same_data, path: Path = ()
) -> Iterator[Path]:
    """The paths at which `actual` lacks something of `expected`, or holds something else."""
    if expected is actual:
        return
    if type(expected) is type(actual) and is_record(type(expected)):
        expected, actual = vars(expected), vars(actual)
    if isinstance(expected, Mapping) and isinstance(actual, Mapping):
        for key, item in expected.items():
            below = (*path, _step(key))
            yield from differences(item, actual[key], same_data, below) if key in actual else [below]
    elif isinstance(expected, containers.SEQUENCES):
        if containers.kind_of(expected) != containers.kind_of(actual) or len(expected) != len(actual):
            yield path
            return
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from differences(*pair, same_data, (*path, index))
    elif isinstance(expected, Digest):
        if not (isinstance(found := digest(actual), Digest) and found == expected):
            yield path
    elif isinstance(expected, torch.Tensor):
        if not (isinstance(actual, torch.Tensor) and _same_tensor(expected, actual)):
            yield path
    elif not same_data(expected, actual):
        yield path


def leftovers(given: Any, before: Any, after: Any, path: Path = ()) -> Iterator[Path]:
    """The paths of what a loader was not given and kept from before, as one does that merges dicts."""
    if not all(isinstance(each, Mapping) for each in (given, before, after)):
        return
    for key, item in after.items():
        if key in before and key in given:
            yield from leftovers(given[key], before[key], item, (*path, _step(key)))
        elif key in before and not (isinstance(item, Mapping) and not item):
            yield (*path, _step(key))


def equal(first: Any, second: Any) -> bool:
    both_ways = ((first, second), (second, first))
    return all(next(differences(*pair, is_same_data), None) is None for pair in both_ways)
