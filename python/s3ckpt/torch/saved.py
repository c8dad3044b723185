"""A checkpoint's entries as a tree, under their new names, as one rank sees them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import values
from ..checkpoint import Checkpoint
from ..errors import InvalidError
from ..paths import RESERVED, Key, Path, join, split
from ..records import Entry
from .parts import CONTAINERS, DCP, LAYOUTS, MODE

Rename = Mapping[str, str] | Callable[[str], str]


def renamer(rename: Rename | None) -> Callable[[str], str]:
    """In a map from old names to new, the longest one that ends at a "/" or "." of the name counts."""
    if callable(rename):
        return rename
    table = dict(rename or {})

    def apply(name: str) -> str:
        for end in range(len(name) if table else 0, 0, -1):
            if (end == len(name) or name[end] in "/.") and name[:end] in table:
                return table[name[:end]] + name[end:]
        return name

    return apply


@dataclass(eq=False)
class Node:
    #: Its path in the checkpoint, before any renaming.
    origin: Path
    entry: Entry | None = None
    children: dict[Key, "Node"] = field(default_factory=dict)
    container: str | None = None
    #: It holds only per-rank entries, of another world size.
    foreign: bool = True
    #: A piece of a stored value has no entry of its own, and is already decoded.
    decoded: list[Any] = field(default_factory=list)

    @property
    def is_tensor(self) -> bool:
        return self.entry is not None and self.entry.kind == "tensor" and not self.children

    def entries(self) -> Iterator[Entry]:
        if self.entry:
            yield self.entry
        for child in self.children.values():
            yield from child.entries()


class Saved:
    """Holds the entries whose new path is `wanted`. Per-rank ones are `rank`'s, or else foreign."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        rank: int | None,
        wanted: Callable[[Path], bool],
        rename: Rename | None,
        allow_pickle: bool,
    ) -> None:
        self.info = checkpoint.info
        self.rank = rank
        self.root = Node((), foreign=False)
        #: The names of all that a state can use, which is the same on every rank.
        self.names: list[str] = []
        self.local = False
        #: It came through DCP, which turns the keys of dicts into strings, and drops empty dicts.
        self.dcp = False
        self._allow_pickle = allow_pickle
        self._build(checkpoint, wanted, renamer(rename))

    def _build(
        self, checkpoint: Checkpoint, wanted: Callable[[Path], bool], rename: Callable[[str], str]
    ) -> None:
        small, containers = [], []
        for entry in checkpoint.entries():
            name = entry.name.removeprefix(CONTAINERS)
            self.local |= name == MODE
            self.dcp |= name == DCP
            if entry.kind == "file" or (name.startswith(f"{RESERVED}/") and name != LAYOUTS):
                continue
            if name == entry.name != LAYOUTS:
                self.names.append(name)
            path = split(rename(name)) if name != LAYOUTS else ()
            foreign = entry.per_rank and self.rank is None
            if path and not wanted(path):
                continue
            own = entry if foreign or not entry.per_rank else checkpoint.find(entry.name, self.rank)
            if own is None:
                continue
            if own.kind != "tensor" and not foreign:
                small.append(own)
            if name != entry.name:
                containers.append((self._node(path, split(name), foreign), entry.name))
            elif path:
                node = self._node(path, split(name), foreign)
                if node.entry:
                    raise InvalidError(
                        f"rename gives both {node.entry.name} and {name} the name {join(path)}"
                    )
                node.entry = own
        self._bytes = checkpoint.read_bytes(small, self.rank)
        self._layouts = self._decode(LAYOUTS) if LAYOUTS in self._bytes else {}
        for node, name in containers:
            node.container = self._decode(name) if name in self._bytes else None

    def _node(self, path: Path, origin: Path, foreign: bool) -> Node:
        node = self.root
        for depth, key in enumerate(path, 1):
            if key not in node.children:
                node.children[key] = Node(origin[: max(len(origin) - len(path) + depth, 1)])
            node = node.children[key]
            node.foreign &= foreign
        return node

    def find(self, path: Path) -> Node | None:
        node: Node | None = self.root
        for key in path:
            node = node.children.get(key) if node else None
        return node

    def _decode(self, name: str) -> Any:
        return values.decode(self._bytes[name], name, allow_pickle=self._allow_pickle)

    def value(self, entry: Entry) -> Any:
        return self._decode(entry.name) if entry.kind == "value" else bytes(self._bytes[entry.name])

    def layout(self, entry: Entry) -> Any:
        """Of a per-rank tensor that was a shard; see Pieces.layout."""
        return self._layouts.get(entry.name) if entry.per_rank else None

    def shape(self, entry: Entry) -> tuple[int, ...]:
        """Of the whole tensor."""
        layout = self.layout(entry)
        return tuple(layout[0]) if layout else entry.shape
