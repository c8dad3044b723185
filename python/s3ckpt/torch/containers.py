"""Dicts, lists and their kin, when they hold tensors or objects and so are stored item by item."""

import collections
import copy
import re
from collections.abc import Mapping
from typing import Any

import torch

from .. import standard_types, values
from ..errors import UnsupportedError
from ..job import log
from ..paths import Coded, Key, Path, join

SEQUENCES = (list, tuple, collections.deque)
_SURROGATE = re.compile("[\ud800-\udfff]")


def kind_of(container: Any) -> str | None:
    """ "dict", "list" or "tuple", or None for what is no container. A deque counts as a list."""
    if isinstance(container, Mapping):
        return "dict"
    return "tuple" if isinstance(container, tuple) else "list" if isinstance(container, SEQUENCES) else None


def key_for(key: Any, path: Path, allow_pickle: bool) -> Key:
    """The part of an entry's name that stands for this key of the dict at `path`."""
    if type(key) is int or (type(key) is str and key and (key.isascii() or not _SURROGATE.search(key))):
        return key
    where = f"a key of {join(path) or 'the state'}"
    if any(isinstance(part, torch.Tensor) for part in (key if isinstance(key, tuple) else [key])):
        raise UnsupportedError(f"{where} is a tensor, which a new process cannot find again. Use its name")
    return Coded(values.encode(key, where, allow_pickle=allow_pickle).decode())


def note_of(container: Any, keys: list[Key], name: str) -> dict[str, Any]:
    """What the names of its entries cannot tell: its length or the order of its keys, and its exact type."""
    note: dict[str, Any] = {"length": len(keys)}
    if isinstance(container, Mapping):
        note = {"keys": join(keys)}
    kind = type(container)
    if kind in (collections.OrderedDict, collections.defaultdict, collections.Counter, collections.deque):
        note["empty"] = values.encode(filled(container, {})).decode()
    elif kind not in (dict, list, tuple):
        note["class"] = values.class_name(kind)
        if attributes := _attributes(container, name):
            note["attributes"] = attributes
    return note


def _item_ids(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, Mapping) else container))


def _attributes(container: Any, name: str) -> dict[str, str]:
    """The public attributes of a subclass, encoded, but for those that only repeat its items."""
    encoded = {}
    for key, value in getattr(container, "__dict__", {}).items():
        is_item = isinstance(container, Mapping) and key in container and container[key] is value
        if key.startswith("_") or is_item or (kind_of(value) and _item_ids(value) == _item_ids(container)):
            continue
        try:
            text = values.encode(value).decode()
        except UnsupportedError:
            text = ""
        if text and '{"$torch.tensor":' not in text:
            encoded[key] = text
        else:
            log.warning(
                "the attribute %s of %s is not plain data, and is not saved. Make it an item", key, name
            )
    return encoded


def attributes_in(note: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: values.decode(str(text).encode(), name) for key, text in note.get("attributes", {}).items()}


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


def of_class(name: str, contents: Any, allow_pickle: bool, live: Any) -> Any:
    """The dict, list or tuple as an instance of the named class, or None if that may not be made.

    Named tuples and records are made without running their code. Any other class needs leave, unless it is
    that of the live container.
    """
    is_live = values.class_name(type(live)) == name
    kind: Any = type(live) if is_live else values.find_class(name, object, may_import=allow_pickle)
    if kind and type(contents) is dict and standard_types.is_record(kind):
        return standard_types.to_record(kind, contents)
    if not (kind and issubclass(kind, Mapping if type(contents) is dict else type(contents))):
        return None
    if type(contents) is tuple and len(getattr(kind, "_fields", ())) == len(contents):
        return tuple.__new__(kind, contents)
    try:
        return kind(contents) if allow_pickle or is_live else None
    except Exception:
        return None
