"""Collects the entries and the outline of one save."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .. import values
from ..errors import UnsupportedError
from ..paths import Key, Path, join
from ..state import Flags
from . import containers, memory, subclasses
from .making import tensor_note
from .outline import Outline
from .parts import CONTAINERS, LAYOUTS, MODE, OUTLINES, SUBCLASSES, WRAPPED, BytesPart, Part, TensorPart
from .pieces import Pieces
from .ranks import Census
from .tensors import addressable

#: The size up to which the library keeps each rank's copy of a tensor that differs.
SMALL_BYTES = 64 << 10


class _Context(NamedTuple):
    """What the items around an entry say about it."""

    per_rank: bool = False
    #: It is inside a Scoped, so its name already tells which ranks hold it.
    scoped: bool = False
    #: The parameter whose optimizer state it is.
    beside: torch.Tensor | None = None


@dataclass(slots=True)
class _Thing:
    """A name that this rank holds. Ranks that hold it in different forms must each store their own."""

    name: str
    form: str
    context: _Context
    content: BytesPart | Pieces | subclasses.Parts | None = None
    flags: Flags = Flags.NONE

    def facts(self) -> tuple[str, str]:
        """Ranks share the first if they hold its name, and the second if they also hold it in its form."""
        name = f"\0{self.name}" if self.context.per_rank else self.name
        return name, f"{name}\0{self.form}"

    def is_large(self) -> bool:
        pieces = self.content
        return isinstance(pieces, Pieces) and (
            pieces.sharded or math.prod(pieces.shape) * pieces.dtype.itemsize > SMALL_BYTES
        )


class Writer:
    """Items describe themselves to it, the ranks take a census of `facts`, and `finish` gives the parts."""

    def __init__(self, *, local: bool, overlap: bool, allow_pickle: bool) -> None:
        #: Whether the first release would misread an entry.
        self.needs_feature = False
        self._context = _Context(per_rank=local)
        self._local = local
        self._overlap = overlap
        self._allow_pickle = allow_pickle
        self._things: list[_Thing] = []
        self._notes: dict[str, Any] = {}
        self._objects: dict[int, str] = {}
        self._memory: list[tuple[str, torch.Tensor]] = []
        self._parts: list[Part] = []
        self._layouts: dict[str, Any] = {}

    @contextlib.contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        """Sets fields of the context for the entries that are added inside the block."""
        before, self._context = self._context, self._context._replace(**changes)
        try:
            yield
        finally:
            self._context = before

    def note(self, name: str, fields: Mapping[str, Any]) -> None:
        if fields:
            self._notes.setdefault(name, {}).update(fields)

    def _bytes(self, name: str, value: object) -> BytesPart:
        flags = Flags.PER_RANK if self._context.per_rank else Flags.MAY_DIFFER
        if type(value) is bytes:
            return BytesPart(name, flags, value, "blob")
        return BytesPart(name, flags, values.encode(value, name, allow_pickle=self._allow_pickle), "value")

    def value(self, path: Path, value: object) -> None:
        part = self._bytes(join(path), value)
        self._things.append(_Thing(part.name, part.kind, self._context, part))

    def branch(self, path: Path, marker: str | None = None) -> None:
        """Adds a name with others under it. `marker` says that it is a list, a tuple or an empty dict."""
        form = "sequence" if marker in ("list", "tuple") else "branch"
        self._things.append(_Thing(join(path), form, self._context))
        if marker:
            self._parts.append(self._bytes(CONTAINERS + join(path), marker))

    def container(self, path: Path, container: Any, keys: list[Key]) -> None:
        kind = containers.kind_of(container)
        self.branch(path, kind if kind != "dict" or not keys else None)
        if type(container) is not dict or len(keys) > 1:
            self.note(join(path), containers.note_of(container, keys, join(path)))

    def object(self, path: Path, value: object) -> None:
        """Notes that what is at `path` came from an object's state_dict, and is no data of the user's."""
        name = join(path)
        if not self._context.scoped:
            self.note(name, {"object": values.class_name(type(value))})
        if (first := self._objects.setdefault(id(value), name)) != name:
            self.note(name, {"same_as": first})

    def file(self, name: str, data: bytes) -> None:
        self._parts.append(BytesPart(name, Flags.MAY_DIFFER, data, "file"))

    def _add(
        self, name: str, value: Any, form: str, content: Pieces | subclasses.Parts, flags: Flags
    ) -> None:
        flags = flags & ~Flags.CAPTURE_NOW if flags and not self._overlap else flags
        self._things.append(_Thing(name, form, self._context, content, flags))
        self.note(name, tensor_note(value, self._context.beside))

    def tensor(self, path: Path, value: Any, pieces: Pieces, flags: Flags) -> None:
        """`value` is the live tensor, or None if the pieces alone describe it."""
        name = join(path)
        self._add(name, value, f"{pieces.dtype}{pieces.shape}", pieces, flags)
        if pieces.boxes:
            self._memory.append((name, pieces.boxes[0].tensor))

    def subclass(self, path: Path, value: torch.Tensor, parts: subclasses.Parts, flags: Flags) -> None:
        leaves = [(leaf, pieces.shape) for leaf, pieces in (parts.placed or {}).items()]
        self._add(join(path), value, repr([subclasses.settings(parts.recipe.stored()), leaves]), parts, flags)
        self.needs_feature |= not parts.transparent
        for leaf, tensor in parts.local.items():
            self._memory.append((join((*path, *leaf)), tensor))
            if leaf and not tensor.is_contiguous():
                self.note(join((*path, *leaf)), tensor_note(tensor, None))

    def facts(self) -> tuple[list[str], str]:
        """What the other ranks may hold too, and a text that is equal on ranks with equal outlines."""
        for cluster in memory.clusters([tensor for _, tensor in self._memory]):
            first, start = self._memory[cluster[0]]
            for name, tensor in (self._memory[index] for index in cluster):
                place = [first, tensor.data_ptr() - start.data_ptr(), list(memory.strides_of(tensor))]
                self.note(name, {"memory": place})
        shared = [thing for thing in self._things if not thing.context.per_rank]
        facts = [fact for thing in self._things for fact in thing.facts()]
        facts += [f"{thing.name}\0" for thing in shared if thing.is_large()]
        unscoped = [(thing.name, thing.form) for thing in shared if not thing.context.scoped]
        return facts, json.dumps([unscoped, self._notes])

    def finish(self, census: Census) -> list[Part]:
        own = set()
        for thing in self._things:
            per_rank = thing.context.per_rank
            holders, alike = map(census.count, thing.facts())
            if not per_rank:
                if holders < census.size and not thing.context.scoped:
                    own.add(thing.name)
                per_rank = alike < holders and self._keeps_own_form(thing, census)
            if alike < holders and isinstance(thing.content, BytesPart):
                name = f"{thing.name}/{join([WRAPPED[thing.content.kind]])}"
                thing.content = replace(thing.content, name=name)
            self._store(thing, per_rank)
        if self._layouts:
            self._parts.append(BytesPart(LAYOUTS, Flags.PER_RANK, values.encode(self._layouts), "value"))
        if self._local:
            self._parts.append(BytesPart(MODE, Flags.NONE, values.encode("local"), "value"))
        self._add_outline(frozenset(own), census.rank, census.alike, census.size)
        return self._parts

    def _keeps_own_form(self, thing: _Thing, census: Census) -> bool:
        """Large tensors of different shapes are most likely undeclared shards, which the commit refuses."""
        if thing.is_large() and census.count(f"{thing.name}\0") == census.count(thing.name):
            return False
        is_shard = isinstance(thing.content, subclasses.Parts) or getattr(thing.content, "sharded", False)
        if not is_shard:
            form = thing.content.kind if isinstance(thing.content, BytesPart) else "leaf"
            self.note(thing.name, {"varies": "branch" if thing.content is None else form})
        return True

    def _add_outline(self, own: frozenset[str], rank: int, alike: Sequence[int], size: int) -> None:
        """With several ranks even an empty outline tells something: that they all held the same names."""
        if rank == alike[0] and (self._notes or size > 1):
            outline = Outline(self._notes, own, list(alike) if len(alike) < size else [])
            self._parts.append(BytesPart(f"{OUTLINES}#{rank}", Flags.NONE, outline.encode(), "blob"))

    def _store(self, thing: _Thing, per_rank: bool) -> None:
        content = thing.content
        if isinstance(content, BytesPart):
            self._parts.append(replace(content, flags=Flags.PER_RANK) if per_rank else content)
        elif isinstance(content, Pieces):
            self._store_tensor(thing.name, content, thing.flags, per_rank)
        elif content is not None:
            self._store_subclass(thing, content, per_rank)

    def _store_tensor(self, name: str, pieces: Pieces, flags: Flags, per_rank: bool) -> None:
        if per_rank:
            self._own_copy(name, pieces, flags & Flags.CAPTURE_NOW | Flags.PER_RANK)
        elif pieces.unplaced:
            raise UnsupportedError(f'{name} {pieces.unplaced}, or save with mode="local"')
        else:
            for box in pieces.boxes:
                self._parts.append(TensorPart(name, flags, addressable(box.tensor), pieces.shape, box.offset))

    def _store_subclass(self, thing: _Thing, parts: subclasses.Parts, per_rank: bool) -> None:
        per_rank = per_rank or parts.placed is None
        for leaf, pieces in parts.leaves(per_rank).items():
            self._store_tensor("/".join([thing.name, *map(join, zip(leaf))]), pieces, thing.flags, per_rank)
        fields = values.encode(parts.stored(per_rank, self._allow_pickle))
        flags = Flags.PER_RANK if per_rank else Flags.MAY_DIFFER
        self._parts.append(BytesPart(SUBCLASSES + thing.name, flags, fields, "value"))

    def _own_copy(self, name: str, pieces: Pieces, flags: Flags) -> None:
        if pieces.sharded:
            self._layouts[name] = pieces.layout()
        held = [addressable(box.tensor) for box in pieces.boxes]
        if len(held) == 1:
            tensor = held[0]
        elif held:
            tensor = torch.cat([box.reshape(-1) for box in held])
        else:
            tensor = torch.empty(0, dtype=pieces.dtype, device="cpu")
        self._parts.append(TensorPart(name, flags, tensor, tuple(tensor.shape), (0,) * tensor.ndim))
