"""What one rank hands to the library, before the ranks have found out which of them hold the same."""

from dataclasses import dataclass

import torch

from ..paths import RESERVED, Coded
from ..records import Kind
from ..state import Flags, State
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


@dataclass(slots=True)
class TensorPart:
    name: str
    flags: Flags
    tensor: torch.Tensor
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    #: For a restore: the saved rank whose copy is wanted, if that is not simply this rank's.
    from_rank: int | None = None

    def identity(self) -> str:
        return f"{self.name} {self.offset} {tuple(self.tensor.shape)} {self.from_rank}"

    def add_to(self, state: State, replica: tuple[int, int]) -> None:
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

    def identity(self) -> str:
        return self.name

    def add_to(self, state: State, replica: tuple[int, int]) -> None:
        # Only if every rank writes its plain data can the library keep copies that differ, at any size.
        shared = replica if self.kind == "file" or Flags.MAY_DIFFER not in self.flags else (0, 0)
        state.add_blob(self.name, self.data, self.kind, flags=self.flags, replica=shared)


Part = TensorPart | BytesPart


def add_parts(state: State, parts: list[Part], ranks: Ranks | None, topic: str) -> None:
    """With `ranks` it is a collective, which finds the replicas."""
    shared = [part for part in parts if Flags.PER_RANK not in part.flags]
    replicas = [(0, 1)] * len(shared)
    if ranks and ranks.size > 1:
        replicas = ranks.replicas(topic, [part.identity() for part in shared])
    for part, replica in zip(shared, replicas, strict=True):
        part.add_to(state, replica)
    for part in parts:
        if Flags.PER_RANK in part.flags:
            part.add_to(state, (0, 0))
