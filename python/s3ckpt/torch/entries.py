"""Turns a writer's record into this rank's entries and outline, in the light of what the others hold."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import values
from ..errors import UnsupportedError
from ..paths import Path, join
from ..state import Flags
from . import memory, subclasses
from .making import tensor_note
from .outline import Outline
from .parts import LAYOUTS, MODE, OUTLINES, SUBCLASSES, WRAPPED, BytesPart, Part, TensorPart
from .pieces import Pieces, pieces_of
from .ranks import Census
from .tensors import addressable
from .writer import SMALL_BYTES, Blob, Context, Writer


@dataclass(slots=True)
class _Thing:
    """A name that this rank holds. Ranks that hold it in different forms must each store their own."""

    name: str
    form: str
    context: Context
    content: BytesPart | Pieces | subclasses.Parts | None
    flags: Flags
    #: Which tensors of the writer's `memory` are its own.
    held: range

    def facts(self) -> tuple[str, str]:
        """Ranks share the first if they hold its name, and the second if they also hold it in its form."""
        name = f"\0{self.name}" if self.context.per_rank else self.name
        return name, f"{name}\0{self.form}"

    def is_large(self) -> bool:
        pieces = self.content
        return isinstance(pieces, Pieces) and (
            pieces.sharded or math.prod(pieces.shape) * pieces.dtype.itemsize > SMALL_BYTES
        )


class Entries:
    """The ranks take a census of `facts`, and `finish` then gives the parts."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._things: list[_Thing] = []
        self._notes: dict[str, Any] = {name: dict(note) for name, note in writer.notes.items()}
        self._memory: list[tuple[str, torch.Tensor]] = []
        self._parts: list[Part] = [self._bytes(*extra) for extra in writer.extras]
        self._layouts: dict[str, Any] = {}
        start = 0
        for (path, context, flags, beside, stop, look), recorded in zip(
            writer.things, writer.contents, strict=True
        ):
            name = join(path)
            if isinstance(recorded, torch.Tensor):
                tensor = recorded.detach() if look[0] else recorded
                recorded = pieces_of(tensor, name)
                self._note(name, tensor_note(tensor, writer.parameters[beside]))
            form, content = self._look_into(path, name, context, recorded)
            self._things.append(_Thing(name, form, context, content, flags, range(start, stop)))
            start = stop

    def _note(self, name: str, fields: Any) -> None:
        if fields:
            self._notes.setdefault(name, {}).update(fields)

    @staticmethod
    def _bytes(name: str, flags: Flags, blob: Blob) -> BytesPart:
        return BytesPart(name, flags, b"", blob.kind, source=blob.number)

    def _look_into(
        self, path: Path, name: str, context: Context, content: str | Blob | Pieces | subclasses.Parts
    ) -> tuple[str, BytesPart | Pieces | subclasses.Parts | None]:
        if isinstance(content, str):
            return content, None
        if isinstance(content, Blob):
            flags = Flags.PER_RANK if context.per_rank else Flags.MAY_DIFFER
            return content.kind, self._bytes(name, flags, content)
        if isinstance(content, subclasses.Parts):
            for leaf, tensor in content.local.items():
                self._memory.append((join((*path, *leaf)), tensor))
                if leaf and not tensor.is_contiguous():
                    self._note(join((*path, *leaf)), tensor_note(tensor, None))
            leaves = [(leaf, pieces.shape) for leaf, pieces in (content.placed or {}).items()]
            return repr([subclasses.settings(content.recipe.stored()), leaves]), content
        if content.boxes:
            self._memory.append((name, content.boxes[0].tensor))
        return f"{content.dtype}{content.shape}", content

    def facts(self) -> tuple[list[str], str]:
        """What the other ranks may hold too, and a text that is equal on ranks with equal outlines."""
        for cluster in sorted(memory.clusters([tensor for _, tensor in self._memory])):
            first, start = self._memory[cluster[0]]
            for name, tensor in (self._memory[index] for index in cluster):
                place = [first, tensor.data_ptr() - start.data_ptr(), list(memory.strides_of(tensor))]
                self._note(name, {"memory": place})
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
        if self._writer.local:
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
            self._note(thing.name, {"varies": "branch" if thing.content is None else form})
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
            self._store_tensor(thing, thing.name, content, per_rank)
        elif content is not None:
            self._store_subclass(thing, content, per_rank)

    def _store_tensor(self, thing: _Thing, name: str, pieces: Pieces, per_rank: bool) -> None:
        if per_rank:
            self._own_copy(thing, name, pieces)
        elif pieces.unplaced:
            raise UnsupportedError(f'{name} {pieces.unplaced}, or save with mode="local"')
        else:
            for box in pieces.boxes:
                tensor = addressable(box.tensor)
                part = TensorPart(name, thing.flags, tensor, pieces.shape, box.offset, sources=thing.held)
                self._parts.append(part)

    def _store_subclass(self, thing: _Thing, parts: subclasses.Parts, per_rank: bool) -> None:
        per_rank = per_rank or parts.placed is None
        for leaf, pieces in parts.leaves(per_rank).items():
            self._store_tensor(thing, "/".join([thing.name, *map(join, zip(leaf))]), pieces, per_rank)
        fields = values.encode(parts.stored(per_rank, self._writer.allow_pickle))
        flags = Flags.PER_RANK if per_rank else Flags.MAY_DIFFER
        self._parts.append(BytesPart(SUBCLASSES + thing.name, flags, fields, "value"))

    def _own_copy(self, thing: _Thing, name: str, pieces: Pieces) -> None:
        if pieces.sharded:
            self._layouts[name] = pieces.layout()
        held = [addressable(box.tensor) for box in pieces.boxes]
        if len(held) == 1:
            tensor = held[0]
        elif held:
            tensor = torch.cat([box.reshape(-1) for box in held])
        else:
            tensor = torch.empty(0, dtype=pieces.dtype, device="cpu")
        shape, offset = tuple(tensor.shape), (0,) * tensor.ndim
        self._parts.append(TensorPart(name, Flags.PER_RANK, tensor, shape, offset, sources=thing.held))
