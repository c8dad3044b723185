"""Joins restored plain data with the live data that it replaces."""

import collections
import copy
import functools
import operator
import re
import sys
from collections.abc import Container
from typing import Any

import torch

from .. import standard_types
from ..paths import Path
from . import compare, containers, memory
from .pieces import whole
from .reader import Claim, Hold, Phase, Reader
from .saved import Node

_REFILLED = (list, set, collections.deque)


def is_hollow(value: Any) -> bool:
    return isinstance(value, dict) and all(map(is_hollow, value.values()))


def unflattened(live: Any, saved: Any) -> Any:
    """Takes from the live value what DCP drops: empty dicts, and the type of a dict and of its keys."""
    if isinstance(live, list) and isinstance(saved, list):
        return [*map(unflattened, live, saved), *saved[len(live) :]]
    if not (isinstance(live, dict) and isinstance(saved, dict)):
        return saved
    keys = {str(key): key for key in live}
    numbered = bool(live) and all(type(key) is int for key in live)
    rebuilt = copy.copy(live)
    rebuilt.clear()
    for spelled, value in saved.items():
        key = (
            int(spelled)
            if numbered and re.fullmatch("-?[0-9]+", str(spelled))
            else keys.get(spelled, spelled)
        )
        rebuilt[key] = unflattened(live.get(key), value)
    for key, value in live.items():
        if key not in rebuilt and is_hollow(value):
            rebuilt[key] = value
    return rebuilt


def adopted(live: Any, saved: Any) -> Any:
    """The saved data, with the factories of the live defaultdicts, which are code and so were not stored."""
    if not (isinstance(live, dict) and isinstance(saved, dict)):
        return saved
    for key in saved.keys() & live.keys():
        saved[key] = adopted(live[key], saved[key])
    if type(live) is collections.defaultdict and type(saved) is dict:
        return collections.defaultdict(live.default_factory, saved)
    return saved


def _is_pending(value: Any, planned: Container[int]) -> bool:
    if isinstance(value, torch.Tensor) or id(value) in planned:
        return True
    value = vars(value) if standard_types.is_record(type(value)) else value
    items = value.values() if isinstance(value, dict) else value if containers.kind_of(value) else ()
    return any(_is_pending(item, planned) for item in items)


def is_same(first: Any, second: Any, planned: Container[int] = ()) -> bool:
    """For two results of a plan. Tensors, and the objects whose ids are `planned`, are yet to be filled."""
    return first is second or (
        not (_is_pending(first, planned) or _is_pending(second, planned))
        and compare.is_same_data(first, second)
    )


def _array(reader: Reader, live: Any, saved: Any, path: Path) -> Any:
    """A NumPy array is filled in place as a loose tensor is, unless something else needs its memory."""
    fits = (live.shape, live.dtype) == (saved.shape, saved.dtype)
    if not fits or not live.flags.writeable or live.dtype.kind not in "biufc":
        return saved
    if reader.is_displaced(path):
        reader.seen[id(live)] = None  # Its other names have made no claim on its memory.
        return saved
    # PyTorch has neither negative strides nor all of NumPy's dtypes, so the claim is on the bytes, in order.
    upward = live[(*(slice(None, None, -1 if step < 0 else 1) for step in live.strides), None)]
    claimed = torch.from_numpy(upward.view("u1"))
    if memory.may_repeat(claimed):
        return saved
    if claimed.numel():
        reader.claims.append(Claim(path, Hold.LOOSE, Node(path), whole(claimed).boxes[0]))
    reader.seen[id(live)] = saved
    reader.later(path, functools.partial(operator.setitem, live, ..., saved), Phase.COPIES)
    return live


def _is_frozen(record: Any) -> bool:
    return bool(getattr(getattr(record, "__dataclass_params__", None), "frozen", False))


def merged(reader: Reader, live: Any, saved: Any, path: Path, *, keys_count: bool = True) -> Any:
    """A mutable container, record, array or random generator stays the same object, for whoever holds it.

    Where `keys_count`, which is outside any sequence, a string key that the saved dict lacks is missing.
    """
    if id(live) in reader.seen:
        return live if is_same(reader.seen[id(live)], saved, reader.seen) else saved
    if type(live) is type(saved) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _array(reader, live, saved, path)
    update = standard_types.generator_setter(live, saved)
    is_alike = type(live) is type(saved) and getattr(live, "maxlen", None) == getattr(saved, "maxlen", None)
    is_record = is_alike and standard_types.is_record(type(live))
    is_dict = is_record or (isinstance(live, dict) and isinstance(saved, dict))
    is_tuple = type(live) is tuple or (isinstance(live, tuple) and hasattr(live, "_fields"))
    if not (update or is_dict or (is_alike and (is_tuple or type(live) in _REFILLED))):
        return saved
    is_immutable = is_tuple or (is_record and _is_frozen(live))
    if not is_immutable:
        reader.seen[id(live)] = saved
    if is_dict:
        target, contents = (vars(live), dict(vars(saved))) if is_record else (live, dict(saved))
        for key, value in target.items():
            if key in contents:
                below = (*path, key if type(key) in (str, int) else repr(key))
                contents[key] = merged(reader, value, contents[key], below, keys_count=keys_count)
            elif isinstance(key, str) and keys_count:
                reader.has(None, (*path, key))
                contents[key] = value
        if is_immutable:
            return standard_types.to_record(type(live), contents)
        update = functools.partial(containers.refill, target, contents)
    elif update is None:
        contents = dict(enumerate(saved))
        for index, value in zip(contents, () if type(live) is set else live, strict=False):
            contents[index] = merged(reader, value, contents[index], (*path, index), keys_count=False)
        if is_immutable:
            return containers.filled(live, contents)
        update = functools.partial(containers.refill, live, contents)
    reader.later(path, update, Phase.DATA)
    return live
