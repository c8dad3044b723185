"""What one rank hands to the library, before the ranks have found out which of them hold the same."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ..paths import RESERVED, Coded
from ..records import Kind
from ..state import Flags, State
from . import memory
from .ranks import Ranks
from .tensors import add_box

#: Bookkeeping, which docs/values.md describes.
CONTAINERS = f"{RESERVED}/containers/"
SUBCLASSES = f"{RESERVED}/subclasses/"
OUTLINES = f"{RESERVED}/outlines/"
LAYOUTS = f"{RESERVED}/layouts"
MODE = f"{RESERVED}/mode"
DCP = f"{RESERVED}/dcp"
#: One entry cannot be of two kinds. So where ranks hold different things under a name, data goes under one of
#: these keys. No key of a user's is spelled so.
WRAPPED = {kind: Coded(f'"{kind}"') for kind in ("value", "blob")}

#: Which copy this rank's is, and of how many.
Replica = tuple[int, int]


@dataclass(slots=True)
class TensorPart:
    name: str
    flags: Flags
    tensor: torch.Tensor
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    #: For a restore: the saved rank whose copy is wanted, if that is not simply this rank's.
    from_rank: int | None = None
    #: For a save: the tensors of the writer's `memory` that it may be a view of.
    sources: Sequence[int] = ()

    def identity(self) -> str:
        return f"{self.name} {self.offset} {tuple(self.tensor.shape)} {self.from_rank}"

    def add_to(self, state: State, replica: Replica) -> None:
        add_box(
            state,
            self.name,
            self.tensor,
            self.shape,
            self.offset,
            self.flags,
            replica=replica,
            from_rank=self.from_rank,
        )


@dataclass(frozen=True)
class BytesPart:
    name: str
    flags: Flags
    data: bytes
    kind: Kind
    #: If this is set, the data is that one of the writer's `blobs`.
    source: int | None = None

    def identity(self) -> str:
        return self.name

    def add_to(self, state: State, replica: Replica, blobs: Sequence[bytes] = ()) -> None:
        data = self.data if self.source is None else blobs[self.source]
        # Only if every rank writes its plain data can the library keep copies that differ, at any size.
        shared = replica if self.kind == "file" or Flags.MAY_DIFFER not in self.flags else (0, 0)
        state.add_blob(self.name, data, self.kind, flags=self.flags, replica=shared)


Part = TensorPart | BytesPart


def _ties(parts: list[Part]) -> dict[str, str]:
    """For each tensor whose boxes are all the memory of another's, a text that names them all."""
    tensors = [part for part in parts if isinstance(part, TensorPart)]
    starts = Counter(part.tensor.data_ptr() for part in tensors)
    shared = {part.name for part in tensors if starts[part.tensor.data_ptr()] > 1}
    boxes, names = defaultdict(list), defaultdict(list)
    for part in tensors:
        if part.name in shared:
            boxes[part.name].append((memory.view_of(part.tensor), part.shape, part.offset, part.flags))
    for name, held in boxes.items():
        names[tuple(held)].append(name)
    texts = {repr([sorted(tied), [box[2] for box in held]]): tied for held, tied in names.items() if tied[1:]}
    return {name: text for text, tied in texts.items() for name in tied}


def add_parts(state: State, parts: list[Part], ranks: Ranks | None, topic: str) -> None:
    for part, replica in with_replicas(parts, ranks, topic):
        part.add_to(state, replica)


def with_replicas(parts: list[Part], ranks: Ranks | None, topic: str) -> list[tuple[Part, Replica]]:
    """With `ranks` it is a collective, which finds the replicas, and whether they tie the same weights."""
    shared = [part for part in parts if Flags.PER_RANK not in part.flags]
    ties = _ties(shared) if topic == "save" else {}
    counts = [(0, 1)] * (len(shared) + len(ties))
    if ranks and ranks.size > 1:
        counts = ranks.replicas(topic, [*(part.identity() for part in shared), *ties.values()])
    replicas, tied_alike = counts[: len(shared)], dict(zip(ties.values(), counts[len(shared) :], strict=True))
    pairs = list(zip(shared, replicas, strict=True))
    disputed = {
        ties[p.name] for p, replica in pairs if p.name in ties and tied_alike[ties[p.name]] != replica
    }
    tied = {name for name, text in ties.items() if text not in disputed}
    pairs = [
        (replace(p, flags=p.flags | Flags.TIED) if p.name in tied else p, replica) for p, replica in pairs
    ]
    return pairs + [(part, (0, 0)) for part in parts if Flags.PER_RANK in part.flags]
