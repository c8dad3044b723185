"""Finds where two trees of state differ, bit for bit."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import values
from .._native import address, ffi
from ..errors import UnsupportedError
from ..paths import Path
from ..standard_types import is_record
from . import containers, memory, subclasses
from .pieces import local_of
from .tensors import is_wrapper, needs_pickle

_RUN_BYTES = 16 << 20


def snapshot(tree: Any, copied_bytes: int = 0) -> Any:
    """New containers around the same leaves, so that a loader which pops items does not change them.

    Plain tensors of up to `copied_bytes` are copied, for a loader that computes in the memory it is given.
    """
    if isinstance(tree, dict):
        return {key: snapshot(item, copied_bytes) for key, item in tree.items()}
    if type(tree) is torch.Tensor and not needs_pickle(tree) and 0 < tree.nbytes <= copied_bytes:
        return tree.detach().clone()
    return [snapshot(item, copied_bytes) for item in tree] if type(tree) is list else tree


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
            below = (*path, key if type(key) in (int, str) else repr(key))
            yield from differences(item, actual[key], same_data, below) if key in actual else [below]
    elif isinstance(expected, containers.SEQUENCES):
        if containers.kind_of(expected) != containers.kind_of(actual) or len(expected) != len(actual):
            yield path
            return
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from differences(*pair, same_data, (*path, index))
    elif isinstance(expected, torch.Tensor):
        if not (isinstance(actual, torch.Tensor) and _same_tensor(expected, actual)):
            yield path
    elif not same_data(expected, actual):
        yield path


def equal(first: Any, second: Any) -> bool:
    both_ways = ((first, second), (second, first))
    return all(next(differences(*pair, is_same_data), None) is None for pair in both_ways)


def checksum(tensor: Any) -> int | None:
    """Of this rank's elements, or None if they are not plain ones."""
    local = local_of(tensor)
    if not isinstance(local, torch.Tensor) or is_wrapper(local) or needs_pickle(local) or local.is_meta:
        return None
    crc = 0
    for run in memory.as_bytes(local).view(-1).split(_RUN_BYTES):
        on_host = run.cpu()
        crc = zlib.crc32(ffi.buffer(address(on_host.data_ptr()), on_host.nbytes), crc)
    return crc
