"""A checkpoint's entries as a tree, under their new names, as one rank sees them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import values
from ..checkpoint import Checkpoint
from ..errors import InvalidError
from ..paths import RESERVED, Key, Path, join, split
from ..records import Entry
from .outline import Note, Outline, Outlines
from .parts import CONTAINERS, DCP, LAYOUTS, MODE, OUTLINES, SUBCLASSES, WRAPPED

Rename = Mapping[str, str] | Callable[[str], str]

_WRAPPED_KINDS = {f"/{join([key])}": kind for kind, key in WRAPPED.items()}


def _prefix(name: str) -> str:
    return CONTAINERS if name.startswith(CONTAINERS) else SUBCLASSES if name.startswith(SUBCLASSES) else ""


def renamer(rename: Rename | None) -> Callable[[str], str]:
    """In a map from old names to new, the longest one that ends at a "/" or "." of the name counts."""
    if callable(rename):
        return rename
    table = dict(rename or {})

    def apply(name: str) -> str:
        for end in range(len(name), 0, -1):
            if (end == len(name) or name[end] in "/.") and name[:end] in table:
                return table[name[:end]] + name[end:]
        return name

    return apply if table else str


@dataclass(eq=False)
class Node:
    #: Its path in the checkpoint, before any renaming.
    origin: Path
    entry: Entry | None = None
    children: dict[Key, "Node"] = field(default_factory=dict)
    #: "list", "tuple" or "dict", where the checkpoint says so.
    container: str | None = None
    #: For a tensor subclass, its stored recipe. The leaves are the children, or the entry itself.
    subclass: dict[str, Any] | None = None
    #: It holds only per-rank entries, of another world size.
    foreign: bool = True
    #: A piece of a stored value has no entry of its own, and is already decoded.
    decoded: list[Any] = field(default_factory=list)

    @property
    def is_tensor(self) -> bool:
        return self.entry is not None and self.entry.kind == "tensor" and not self.children

    @functools.cached_property
    def name(self) -> str:
        return join(self.origin)

    def entries(self) -> Iterator[Entry]:
        if self.entry:
            yield self.entry
        for child in self.children.values():
            yield from child.entries()

    def find(self, path: Path) -> "Node | None":
        node: Node | None = self
        for key in path:
            node = node.children.get(key) if node else None
        return node


class Saved:
    """Holds the entries whose new path is `wanted`, as saved rank `rank` had them.

    A rank of None stands for another world size. Then per-rank entries are foreign, and where ranks held
    different things under one name, the lowest rank's counts.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        rank: int | None,
        wanted: Callable[[Path], bool],
        rename: Rename | None,
        allow_pickle: bool,
    ) -> None:
        self.checkpoint = checkpoint
        self.info = checkpoint.info
        self.rank = rank
        self.allow_pickle = allow_pickle
        self.root = Node((), foreign=False)
        #: The names of all that a state can use, which is the same on every rank.
        self.names: list[str] = []
        #: By name: the saved rank whose copy this rank gets, for entries that have several.
        self.source: dict[str, int] = {}
        #: Entries that another rank's different thing under the same name hides from this rank.
        self.hidden: list[str] = []
        entries = checkpoint.entries()
        names = {entry.name for entry in entries}
        self.local = MODE in names
        #: It came through DCP, which turns the keys of dicts into strings, and drops empty dicts.
        self.dcp = DCP in names
        self._build(entries, wanted, renamer(rename))

    def _build(
        self, entries: list[Entry], wanted: Callable[[Path], bool], rename: Callable[[str], str]
    ) -> None:
        stored = self.checkpoint.read_bytes(entry for entry in entries if entry.name.startswith(OUTLINES))
        self.outlines = Outlines([Outline.decode(data, name) for name, data in stored.items()], self.rank)
        small: dict[int | None, list[Entry]] = defaultdict(list)
        marked = []
        for entry in entries:
            prefix = _prefix(entry.name)
            name = entry.name.removeprefix(prefix)
            if entry.kind == "file" or (name.startswith(f"{RESERVED}/") and name != LAYOUTS):
                continue
            if not prefix and name != LAYOUTS:
                self.names.append(name)
            wrapped = _WRAPPED_KINDS.get(name[name.rfind("/") :])
            name = name.rpartition("/")[0] if wrapped else name
            origin, renamed = split(name), rename(name)
            path = () if name == LAYOUTS else origin if renamed == name else split(renamed)
            if (path and not wanted(path)) or (own := self._copy_of(entry, name)) is None:
                continue
            if not prefix and self._is_hidden(name, wrapped or "leaf"):
                self.hidden.append(entry.name)
                continue
            foreign = entry.per_rank and entry.name not in self.source
            if own.kind != "tensor" and not foreign:
                small[self.source.get(entry.name)].append(own)
            if not path:
                continue
            node = self._node(path, origin, foreign)
            if prefix:
                marked.append((node, prefix, entry.name))
            elif node.entry and not (foreign and node.origin == origin):
                raise InvalidError(f"rename gives both {node.entry.name} and {name} the name {join(path)}")
            else:
                node.entry = own
        # Entries with one copy can come in the same read as this rank's own.
        small[self.rank] = small.pop(None, []) + (small[self.rank] if self.rank is not None else [])
        self._bytes = {
            name: data
            for rank, some in small.items()
            for name, data in self.checkpoint.read_bytes(some, rank).items()
        }
        self._layouts = self._decode(LAYOUTS) if LAYOUTS in self._bytes else {}
        for node, prefix, name in marked:
            if name in self._bytes:
                setattr(node, "container" if prefix == CONTAINERS else "subclass", self._decode(name))
        if self.outlines:
            self._settle(self.root)

    def _is_hidden(self, name: str, form: str) -> bool:
        """Whether the rank that counts held something of another form under this name."""
        return self.info.world_size > 1 and self.outlines.note(name).get("varies", form) != form

    def _copy_of(self, entry: Entry, name: str) -> Entry | None:
        """The entry with the form of this rank's copy, or None if it belongs to other ranks alone."""
        if not (entry.per_rank or entry.differs):
            return entry
        rank = self.rank
        if (
            rank is None
            and entry.per_rank
            and entry.name.startswith(name)
            and "varies" in self.outlines.note(name)
        ):
            rank = self.checkpoint.boxes(entry.name)[0][0]
        if rank is None:
            return entry
        if (own := self.checkpoint.find(entry.name, rank)) is None:
            return None if entry.per_rank else entry
        self.source[entry.name] = rank
        return own

    def _settle(self, node: Node) -> None:
        """Where one rank saved a single thing and another a container, only one of the two is kept."""
        if not (node.children or node.container):
            return
        note = self.note(node)
        hide: list[Key] = []
        if note.get("varies", "branch") != "branch":
            hide, node.container = list(node.children), None
        elif "varies" in note and "length" not in note and node.container:
            node.container = "dict"  # It was a sequence only on other ranks.
        if node.container in ("list", "tuple") and "length" in note:
            hide = [key for key in node.children if type(key) is not int or key >= note["length"]]
        elif "keys" in note:
            node.container = "dict"
        for key in hide:
            self.hidden += (entry.name for entry in node.children.pop(key).entries())
        for child in node.children.values():
            self._settle(child)

    def _node(self, path: Path, origin: Path, foreign: bool) -> Node:
        node = self.root
        for depth, key in enumerate(path, 1):
            if key not in node.children:
                node.children[key] = Node(origin[: max(len(origin) - len(path) + depth, 1)])
            node = node.children[key]
            node.foreign &= foreign
        return node

    def note(self, node: Node) -> Note:
        return self.outlines.note(node.name)

    def _decode(self, name: str) -> Any:
        return values.decode(self._bytes[name], name, allow_pickle=self.allow_pickle)

    def value(self, entry: Entry) -> Any:
        return self._decode(entry.name) if entry.kind == "value" else bytes(self._bytes[entry.name])

    def layout(self, entry: Entry) -> Any:
        """Of a per-rank tensor that was a shard; see Pieces.layout."""
        return self._layouts.get(entry.name) if entry.per_rank else None

    def shape(self, entry: Entry) -> tuple[int, ...]:
        """Of the whole tensor."""
        layout = self.layout(entry)
        return tuple(layout[0]) if layout else entry.shape
