"""Dicts, lists and their kin, when they hold tensors or objects and so are stored item by item."""

import collections
import copy
from collections.abc import Mapping
from typing import Any

import torch

from .. import values
from ..errors import UnsupportedError
from ..paths import Coded, Key, Path, join

SEQUENCES = (list, tuple, collections.deque)


def kind_of(container: Any) -> str | None:
    """ "dict", "list" or "tuple", or None for what is no container. A deque counts as a list."""
    if isinstance(container, Mapping):
        return "dict"
    return "tuple" if isinstance(container, tuple) else "list" if isinstance(container, SEQUENCES) else None


def key_for(key: Any, path: Path, allow_pickle: bool) -> Key:
    """The part of an entry's name that stands for this key of the dict at `path`."""
    if type(key) is int or (type(key) is str and key):
        return key
    where = f"a key of {join(path) or 'the state'}"
    if any(isinstance(part, torch.Tensor) for part in (key if isinstance(key, tuple) else [key])):
        raise UnsupportedError(f"{where} is a tensor, which a new process cannot find again. Use its name")
    return Coded(values.encode(key, where, allow_pickle=allow_pickle).decode())


def note_of(container: Any, keys: list[Key]) -> dict[str, Any]:
    """What the names of its entries cannot tell: its length or the order of its keys, and its exact type."""
    note: dict[str, Any] = {"length": len(keys)}
    if isinstance(container, Mapping):
        note = {"keys": join(keys)}
    kind = type(container)
    if kind in (collections.OrderedDict, collections.defaultdict, collections.Counter, collections.deque):
        note["empty"] = values.encode(filled(container, {})).decode()
    elif kind not in (dict, list, tuple):
        note["class"] = values.class_name(kind)
    return note


def filled(example: Any, items: dict[Any, Any]) -> Any:
    """A new container of the example's type. For a sequence, only the order of `items` counts."""
    if isinstance(example, tuple):
        fits = len(getattr(example, "_fields", ())) == len(items) > 0
        return tuple.__new__(type(example), items.values()) if fits else tuple(items.values())
    if isinstance(example, collections.deque):
        return collections.deque(items.values(), example.maxlen)
    if isinstance(example, list):
        return list(items.values())
    if type(example) not in (collections.OrderedDict, collections.defaultdict, collections.Counter):
        return dict(items)
    made = copy.copy(example)
    refill(made, items)
    return made


def refill(container: Any, items: dict[Any, Any]) -> None:
    """Replaces the contents of a dict, list, set or deque."""
    container.clear()
    if isinstance(container, Mapping):
        for key, value in items.items():
            container[key] = value  # type: ignore[index]
    elif isinstance(container, set):
        container.update(items.values())
    else:
        container.extend(items.values())


def of_class(name: str, contents: Any, allow_pickle: bool) -> Any:
    """The dict, list or tuple as an instance of the named class, or None if that may not be made.

    Only a named tuple can be made without running code of its class.
    """
    kind = values.find_class(
        name, Mapping if type(contents) is dict else type(contents), may_import=allow_pickle
    )
    if kind and type(contents) is tuple and len(getattr(kind, "_fields", ())) == len(contents):
        return tuple.__new__(kind, contents)
    try:
        return kind(contents) if kind and allow_pickle else None
    except Exception:
        return None
