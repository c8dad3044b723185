"""The nodes of a live state. Each can name its entries for a save, and plan its own restore."""

import abc
import copy
import functools
import re
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from ..paths import Key, Path, order
from ..state import Flags
from .markers import PerRank, Scoped
from .pieces import Pieces
from .reader import Reader
from .saved import Node
from .writer import Writer


class Item(abc.ABC):
    @abc.abstractmethod
    def save(self, writer: Writer, path: Path) -> None: ...

    @abc.abstractmethod
    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        """Returns what is to stand in this item's place: the same object, if it is restored in place."""


@dataclass
class Plain(Item):
    """Data with no tensor in it. It gives way to whatever was saved, tensors included.

    Here and below, `internal` marks what came from a state_dict(). That takes the form that was saved, and is
    built anew rather than changed.
    """

    value: Any
    internal: bool

    def save(self, writer: Writer, path: Path) -> None:
        writer.value(path, self.value)

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if node is None and reader.saved.dcp and _is_hollow(self.value):
            return self.value
        if not reader.has(node, path) or node is None:
            return self.value
        saved = reader.create(node, path)
        if reader.saved.dcp:
            saved = _unflattened(self.value, saved)
        return saved if self.internal else _merged(reader, self.value, saved, path)


def _is_hollow(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_hollow, value.values()))


def _unflattened(live: Any, saved: Any) -> Any:
    """Takes from the live value what DCP drops: empty dicts, and the type of a dict and of its keys."""
    if isinstance(live, list) and isinstance(saved, list):
        return [*map(_unflattened, live, saved), *saved[len(live) :]]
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
        rebuilt[key] = _unflattened(live.get(key), value)
    for key, value in live.items():
        if key not in rebuilt and _is_hollow(value):
            rebuilt[key] = value
    return rebuilt


def _merged(reader: Reader, live: Any, saved: Any, path: Path) -> Any:
    """A dict stays the same object. A string key that the saved one lacks is missing, not dropped."""
    if not (isinstance(live, dict) and isinstance(saved, dict)):
        return saved
    for key, value in live.items():
        if key in saved:
            saved[key] = _merged(
                reader, value, saved[key], (*path, key if type(key) in (str, int) else repr(key))
            )
        elif isinstance(key, str):
            reader.has(None, (*path, key))
            saved[key] = value
    reader.later(functools.partial(_refill, live, saved))
    return live


def _refill(live: dict[Any, Any], contents: dict[Any, Any]) -> None:
    live.clear()
    for key, value in contents.items():
        live[key] = value


@dataclass
class Tensor(Item):
    value: Any
    pieces: Pieces
    flags: Flags
    internal: bool = False
    cast: bool = False

    def save(self, writer: Writer, path: Path) -> None:
        writer.tensor(path, self.pieces, self.flags)

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if not reader.has(node, path) or node is None:
            return self.value
        if self.internal and not self.pieces.sharded and not reader.is_alike(self.pieces, node):
            return reader.create(node, path)
        reader.fill(self.pieces, node, path, cast=self.cast)
        return self.value


@dataclass
class Dict(Item):
    value: MutableMapping[Key, Any]
    children: dict[Key, Item]
    internal: bool

    def save(self, writer: Writer, path: Path) -> None:
        if path and not self.children:
            writer.container(path, "dict")
        for key, child in self.children.items():
            child.save(writer, (*path, key))

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        saved = reader.children_like(node, self.children)
        keys = sorted(self.children, key=order)
        planned = {key: self.children[key].plan(reader, saved.get(key), (*path, key)) for key in keys}
        if not self.internal:
            changed = {key: value for key, value in planned.items() if value is not self.value[key]}
            if changed:
                reader.later(functools.partial(self.value.update, changed))
            return self.value
        added = [key for key in saved if key not in planned and reader.has(saved[key], (*path, key))]
        return {key: planned[key] for key in self.value} | {
            key: reader.create(saved[key], (*path, key)) for key in added
        }


@dataclass
class Sequence(Item):
    value: list[Any] | tuple[Any, ...]
    children: list[Item]
    internal: bool

    def save(self, writer: Writer, path: Path) -> None:
        writer.container(path, "list" if isinstance(self.value, list) else "tuple")
        for index, child in enumerate(self.children):
            child.save(writer, (*path, index))

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        saved, children = reader.children(node), self.children
        if self.internal and node is not None and isinstance(self.value, list):
            children = [*children, *[Plain(None, True)] * len(saved)][: len(saved)]
        planned = [
            child.plan(reader, saved.get(index), (*path, index)) for index, child in enumerate(children)
        ]
        if isinstance(self.value, tuple):
            return getattr(self.value, "_make", tuple)(planned)
        if self.internal:
            return planned
        reader.later(functools.partial(self.value.__setitem__, slice(None), planned))
        return self.value


@dataclass
class Stateful(Item):
    """An object that gives its state, and takes it back through `load`."""

    value: Any
    state: Item
    load: Any

    def save(self, writer: Writer, path: Path) -> None:
        self.state.save(writer, path)

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if reader.has(node, path):
            reader.later(functools.partial(self.load, self.state.plan(reader, node, path)))
        return self.value


@dataclass
class OwnCopy(Item):
    marker: PerRank
    inner: Item

    def save(self, writer: Writer, path: Path) -> None:
        with writer.per_rank():
            self.inner.save(writer, path)

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if self.marker.optional and (node is None or node.foreign):
            reader.has(node, path)
            reader.tolerated.append(reader.missing.pop())
        else:
            reader.later(
                functools.partial(setattr, self.marker, "value", self.inner.plan(reader, node, path))
            )
        return self.marker


@dataclass
class Scope(Item):
    marker: Scoped
    inner: Item

    def save(self, writer: Writer, path: Path) -> None:
        self.inner.save(writer, (*path, self.marker.scope))

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        scope = self.marker.scope
        planned = self.inner.plan(reader, reader.children(node).get(scope), (*path, scope))
        reader.later(functools.partial(setattr, self.marker, "value", planned))
        return self.marker
