"""The nodes of a live state. Each can name its entries for a save, and plan its own restore."""

import abc
import functools
from collections.abc import MutableMapping, MutableSequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from .. import standard_types, values
from ..paths import Key, Path, join, order
from ..state import Flags
from . import containers, creating, making, memory, plain, subclasses
from .markers import PerRank, Scoped
from .pieces import Pieces, is_dtensor, pieces_of
from .reader import Hold, Phase, Reader
from .saved import Node
from .tensors import ORDINARY, dense
from .writer import Writer


class Item(abc.ABC):
    #: Whether it is planned before its siblings, whose tensors may have been views of its own.
    goes_first = False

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
        if node is None and reader.saved.dcp and plain.is_hollow(self.value):
            return self.value
        if not reader.has(node, path) or node is None:
            return self.value
        has_items = containers.kind_of(self.value) or standard_types.is_record(type(self.value))
        is_users_container = has_items and not self.internal and reader.meshes is not None
        if is_users_container and any(_holds_object(reader, child) for child in node.children.values()):
            what = "held modules or other objects at the save, which would come back as their state dicts"
            reader.inexact(path, what, "Add them before restoring")
        saved = creating.create(reader, node, path)
        if reader.saved.dcp:
            saved = plain.unflattened(self.value, saved)
        return (
            plain.adopted(self.value, saved)
            if self.internal
            else plain.merged(reader, self.value, saved, path)
        )


@dataclass
class Lazy(Item):
    """A parameter or buffer that has no shape yet. Only its module's loading can give it one."""

    value: torch.Tensor
    hold: Hold

    def save(self, writer: Writer, path: Path) -> None:
        dense(self.value, join(path))

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if not reader.has(node, path) or node is None:
            return self.value
        if self.hold == Hold.INTERNAL:
            with reader.placing(device=self.value.device):
                return creating.create(reader, node, path)
        reader.use(node)
        reader.problems.append(f"{join(path)} is not initialized yet. Run a forward pass first")
        return self.value


def _replacement(reader: Reader, live: Any, node: Node, path: Path) -> Any:
    """A new tensor where the live one is: on its device and, if it is a DTensor, spread as it is."""
    like = live if is_dtensor(live) and reader.place.like is None else reader.place.like
    with reader.placing(device=live.device, like=like):
        return creating.create(reader, node, path)


@dataclass
class Tensor(Item):
    value: Any
    #: A save leaves this None for a common tensor, since its last description may serve again.
    known_pieces: Pieces | None
    hold: Hold = Hold.FIXED
    flags: Flags = Flags.NONE
    #: It takes any saved dtype, whatever the caller asked for.
    cast: bool = False
    #: A common tensor is saved as `detach` would give it.
    detach: bool = False

    @property
    def pieces(self) -> Pieces:
        assert self.known_pieces is not None
        return self.known_pieces

    def save(self, writer: Writer, path: Path) -> None:
        writer.tensor(path, self.value, self.known_pieces, self.flags, self.detach)

    def misfit(self, reader: Reader, node: Node) -> str:
        if node.subclass and not (node.is_tensor and reader.cast):
            remedy = "; cast=True takes the tensor inside it" if node.is_tensor else ""
            return f"is a plain tensor, but was saved as a {node.subclass['class']}{remedy}"
        return reader.misfit(self.pieces, node, self._casts(reader))

    def _casts(self, reader: Reader) -> bool:
        """Optimizer state keeps its saved dtype, since a fresh optimizer has none to convert it to."""
        return self.cast or (reader.cast and reader.place.like is None)

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if not reader.has(node, path) or node is None:
            return self.value
        misfit = self.misfit(reader, node)
        if self.hold == Hold.INTERNAL and self._gives_way(reader, node, misfit):
            if self.pieces.sharded or reader.place.like is not None:
                return _replacement(reader, self.value, node, path)
            return creating.create(reader, node, path)
        if misfit:
            reader.use(node)
            reader.problems.append(f"{join(path)} {misfit}")
            return self.value
        repeats = any(memory.may_repeat(box.tensor) for box in self.pieces.boxes)
        if self.hold != Hold.FIXED and (repeats or reader.is_displaced(path)):
            own = torch.empty_like(self.value).requires_grad_(self.value.requires_grad)
            reader.fill(pieces_of(own, join(path)), node, path, cast=self._casts(reader))
            return own
        reader.fill(self.pieces, node, path, self.hold, cast=self._casts(reader))
        if isinstance(self.value, torch.Tensor) and (key := creating.twin_key(reader, node)):
            reader.twins.setdefault(key, self.value)
        return self.value

    def _gives_way(self, reader: Reader, node: Node, misfit: str) -> bool:
        if reader.place.like is None:
            if not misfit or self.pieces.sharded:
                return False
            # The loader of the module whose parameter it is would convert another dtype without a word.
            is_parameter = self.value.data_ptr() in reader.place.parameters
            return not is_parameter or bool(reader.misfit(self.pieces, node, cast=True))
        if misfit or self.pieces.sharded:
            return bool(misfit)
        note, like, strides = reader.saved.note(node), reader.place.like, self.value.stride()
        if not strides or ("strides" not in note and type(like) in ORDINARY and strides == like.stride()):
            return False
        return making.strides_for(note, self.pieces.shape, like) not in (None, strides)


@dataclass
class Subclass(Item):
    """A tensor that keeps its data in inner tensors, or a DTensor around one."""

    value: Any
    parts: subclasses.Parts
    hold: Hold = Hold.FIXED
    flags: Flags = Flags.NONE

    def save(self, writer: Writer, path: Path) -> None:
        writer.subclass(path, self.value, self.parts, self.flags)

    def _pairs(self, node: Node) -> list[tuple[Pieces, Node]]:
        leaves = self.parts.leaves("layout" in (node.subclass or ()))
        return [(pieces, node.find(leaf) or Node(leaf)) for leaf, pieces in leaves.items()]

    def misfit(self, reader: Reader, node: Node) -> str:
        parts, saved = self.parts, node.subclass
        kind = parts.recipe.kind.__name__
        if saved is None:
            if not (parts.transparent and reader.cast):
                remedy = "; cast=True fills the tensor inside it" if parts.transparent else ""
                return f"is a {kind}, but was not saved as one{remedy}"
        else:
            live = parts.stored("layout" in saved)
            same_shards = reader.saved.rank is not None and saved.get("sharding") == parts.sharding
            if (
                saved.get("layout") != live.get("layout")
                or ("layout" not in saved and parts.placed is None)
                or (creating.shards_disagree(node) and not same_shards)
            ):
                return creating.CANNOT_CUT
            if subclasses.settings(saved) != subclasses.settings(live):
                return f"is {subclasses.settings(live)}, but was saved as {subclasses.settings(saved)}"
        problems = (
            reader.misfit(pieces, leaf, reader.cast and parts.transparent)
            for pieces, leaf in self._pairs(node)
        )
        return next(filter(None, problems), "")

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if not reader.has(node, path) or node is None:
            return self.value
        misfit = self.misfit(reader, node)
        if (misfit and self.hold == Hold.INTERNAL) or (not misfit and reader.is_displaced(path)):
            return _replacement(reader, self.value, node, path)
        reader.use(node)
        if misfit:
            reader.problems.append(f"{join(path)} {misfit}")
        for pieces, leaf in () if misfit else self._pairs(node):
            reader.fill(pieces, leaf, path, self.hold, cast=reader.cast)
        return self.value


@dataclass
class Container(Item):
    """A dict, list or tuple that holds tensors or objects. It takes the items that were saved in it."""

    value: Any
    #: In the container's own order.
    children: dict[Key, Item]
    internal: bool

    def save(self, writer: Writer, path: Path) -> None:
        if path:
            writer.container(path, self.value, list(self.children))
        for key in sorted(self.children, key=order):
            self.children[key].save(writer, (*path, key))

    def plan_children(self, reader: Reader, saved: dict[Key, Node], path: Path) -> dict[Key, Any]:
        """Every rank plans in one order, whatever its own, since load_state_dict may run collectives."""
        keys = sorted(self.children, key=lambda key: (not self.children[key].goes_first, order(key)))
        # In a state_dict only strings name things. Other keys are data, which the saved state may not have.
        keys = [key for key in keys if key in saved or not self.internal or type(key) is str]
        planned = {key: self.children[key].plan(reader, saved.get(key), (*path, key)) for key in keys}
        return {key: planned[key] for key in self.children if key in planned}

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if node is None and not self.internal:
            self.plan_children(reader, {}, path)  # Each of them is missing under its own name.
            return self.value
        if not reader.has(node, path) or node is None:
            return self.value
        kind, live_kind = reader.kind(node), containers.kind_of(self.value)
        if kind is None or (kind == "dict") != (live_kind == "dict"):
            if self.internal:
                return creating.create(reader, node, path)
            reader.use(node)
            reader.inexact(path, f"is a {live_kind}, but was not saved as one", "Put None in its place")
            return self.value
        saved = reader.children_like(node, self.children)
        items = self.plan_children(reader, saved, path)
        items.update(self._grown(reader, node, saved, path))
        keys = (
            creating.in_saved_order(reader, node, list(items)) if kind == "dict" else sorted(items, key=order)
        )
        items = {key: items[key] for key in keys}
        if self.internal or kind != live_kind or not self._can_hold(len(items)):
            return creating.container(reader, node, path, items, self.value)
        return self._refilled(reader, node, path, items)

    def _can_hold(self, count: int) -> bool:
        is_mutable = isinstance(self.value, MutableMapping | MutableSequence)
        return is_mutable and count <= (getattr(self.value, "maxlen", None) or count)

    def _grown(self, reader: Reader, node: Node, saved: dict[Key, Node], path: Path) -> dict[Key, Any]:
        """Creates the saved items that the live container lacks, but for those that belong to other ranks."""
        outlines, grown = reader.saved.outlines, {}
        devices = {item.value.device for item in self.children.values() if _is_whole_tensor(item)}
        for key, child in saved.items():
            if key in self.children:
                continue
            if reader.kind(node) != "dict" or child.decoded:
                wanted = True
            elif outlines.exact:
                wanted = outlines.is_mine(child.name)
            else:
                wanted = self.internal or reader.is_unused(child)
            # Nothing but the object itself can stand for a saved module or optimizer.
            if not wanted or (not self.internal and _holds_object(reader, child)):
                continue
            if reader.has(child, (*path, key)):
                with reader.placing(
                    device=next(iter(devices))
                    if len(devices) == 1 and not self.internal
                    else reader.place.device
                ):
                    grown[key] = creating.create(reader, child, (*path, key))
        return grown

    def _refilled(self, reader: Reader, node: Node, path: Path, items: dict[Key, Any]) -> Any:
        """The live container stays the same object, unless it is also at a path that needs other items."""
        if id(self.value) in reader.seen:
            first = reader.seen[id(self.value)]
            same = list(first) == list(items) and all(
                plain.is_same(first[k], items[k], reader.seen) for k in items
            )
            return self.value if same else creating.container(reader, node, path, items, self.value)
        reader.seen[id(self.value)] = items
        is_dict = containers.kind_of(self.value) == "dict"
        own = dict(zip(self.children, self.value if is_dict else self.children, strict=True))
        contents = {
            own[key] if key in own else creating.real_key(reader, key, path): item
            for key, item in items.items()
        }
        if list(items) != list(own) or any(item is not self.value[key] for key, item in contents.items()):
            reader.later(path, functools.partial(containers.refill, self.value, contents), Phase.DATA)
        attributes = containers.attributes_in(reader.saved.note(node), node.name)
        if attributes and hasattr(self.value, "__dict__"):
            reader.later(path, functools.partial(vars(self.value).update, attributes), Phase.DATA)
        return self.value


@dataclass
class Record(Item):
    """A dataclass or a namespace that holds tensors or objects, stored as the dict of its attributes."""

    value: Any
    attributes: Container

    def save(self, writer: Writer, path: Path) -> None:
        self.attributes.save(writer, path)
        writer.note(join(path), {"class": values.class_name(type(self.value))})
        writer.needs_feature = True  # The first release would put that dict in its place.

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if node is not None and reader.is_value(node):
            return Plain(self.value, self.attributes.internal).plan(reader, node, path)
        planned = self.attributes.plan(reader, node, path)
        return self.value if planned is vars(self.value) else planned


def _is_whole_tensor(item: Item) -> TypeGuard[Tensor]:
    return isinstance(item, Tensor) and not item.pieces.sharded


def _holds_object(reader: Reader, node: Node) -> bool:
    return "object" in reader.saved.note(node) or any(
        _holds_object(reader, c) for c in node.children.values()
    )


@dataclass
class OwnCopy(Item):
    marker: PerRank
    inner: Item

    def save(self, writer: Writer, path: Path) -> None:
        with writer.within(per_rank=True):
            self.inner.save(writer, path)

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if self.marker.optional and (node is None or node.foreign):
            reader.has(node, path)
            reader.tolerated.append(reader.missing.pop())
        else:
            planned = self.inner.plan(reader, node, path)
            reader.later(path, functools.partial(setattr, self.marker, "value", planned), Phase.COPIES)
        return self.marker


@dataclass
class Scope(Item):
    marker: Scoped
    inner: Item

    def save(self, writer: Writer, path: Path) -> None:
        writer.branch(path)
        if len(path) > 1:
            writer.object(path, self.marker)
        with writer.within(scoped=True):
            self.inner.save(writer, (*path, self.marker.scope))

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        scope = self.marker.scope
        planned = self.inner.plan(reader, reader.children(node).get(scope), (*path, scope))
        reader.later(path, functools.partial(setattr, self.marker, "value", planned), Phase.COPIES)
        return self.marker
