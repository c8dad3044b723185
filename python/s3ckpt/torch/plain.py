"""Joins restored plain data with the live data that it replaces."""

import collections
import copy
import functools
import re
from collections.abc import Container
from typing import Any

import torch

from .. import standard_types
from ..paths import Path
from . import compare, containers
from .reader import Reader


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


def merged(reader: Reader, live: Any, saved: Any, path: Path, *, keys_count: bool = True) -> Any:
    """A mutable container, namespace or random generator stays the same object, for whoever holds it.

    Where `keys_count`, which is outside any sequence, a string key that the saved dict lacks is missing.
    """
    if id(live) in reader.seen:
        return live if is_same(reader.seen[id(live)], saved, reader.seen) else saved
    update = standard_types.generator_setter(live, saved)
    is_namespace = type(live) is type(saved) and type(live) in standard_types.NAMESPACES
    is_dict = is_namespace or (isinstance(live, dict) and isinstance(saved, dict))
    is_alike = type(live) is type(saved) and getattr(live, "maxlen", None) == getattr(saved, "maxlen", None)
    if not (update or is_dict or (is_alike and type(live) in (tuple, list, set, collections.deque))):
        return saved
    if type(live) is not tuple:
        reader.seen[id(live)] = saved
    if is_dict:
        target, contents = (vars(live), dict(vars(saved))) if is_namespace else (live, dict(saved))
        for key, value in target.items():
            if key in contents:
                below = (*path, key if type(key) in (str, int) else repr(key))
                contents[key] = merged(reader, value, contents[key], below, keys_count=keys_count)
            elif isinstance(key, str) and keys_count:
                reader.has(None, (*path, key))
                contents[key] = value
        update = functools.partial(containers.refill, target, contents)
    elif update is None:
        contents = dict(enumerate(saved))
        for index, value in zip(contents, () if type(live) is set else live, strict=False):
            contents[index] = merged(reader, value, contents[index], (*path, index), keys_count=False)
        if type(live) is tuple:
            return tuple(contents.values())
        update = functools.partial(containers.refill, live, contents)
    reader.later(path, update)
    return live
