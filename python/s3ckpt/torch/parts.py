"""What one rank hands to the library, before the ranks have found out which of them hold the same."""

from dataclasses import dataclass

import torch

from ..paths import RESERVED
from ..records import Kind
from ..state import Flags, State
from .ranks import Ranks
from .tensors import add_box

#: Bookkeeping, which docs/values.md describes.
CONTAINERS = f"{RESERVED}/containers/"
LAYOUTS = f"{RESERVED}/layouts"
MODE = f"{RESERVED}/mode"
DCP = f"{RESERVED}/dcp"


@dataclass(frozen=True)
class TensorPart:
    name: str
    flags: Flags
    tensor: torch.Tensor
    shape: tuple[int, ...]
    offset: tuple[int, ...]

    def identity(self) -> str:
        return f"{self.name} {self.offset} {tuple(self.tensor.shape)}"

    def add_to(self, state: State, replica: tuple[int, int], from_rank: int | None) -> None:
        add_box(
            state,
            self.name,
            self.tensor,
            self.shape,
            self.offset,
            self.flags,
            replica=replica,
            from_rank=from_rank,
        )


@dataclass(frozen=True)
class BytesPart:
    name: str
    flags: Flags
    data: bytes
    kind: Kind

    def identity(self) -> str:
        return self.name

    def add_to(self, state: State, replica: tuple[int, int], from_rank: int | None) -> None:
        state.add_blob(
            self.name, self.data, self.kind, flags=self.flags, replica=replica, from_rank=from_rank
        )


Part = TensorPart | BytesPart


def add_parts(
    state: State, parts: list[Part], ranks: Ranks | None, topic: str, from_rank: int | None = None
) -> None:
    """With `ranks` it is a collective, which finds the replicas. Per-rank copies are `from_rank`'s."""
    shared = [part for part in parts if Flags.PER_RANK not in part.flags]
    replicas = (
        ranks.replicas(topic, [part.identity() for part in shared]) if ranks else [(0, 1)] * len(shared)
    )
    for part, replica in zip(shared, replicas, strict=True):
        part.add_to(state, replica, None)
    for part in parts:
        if Flags.PER_RANK in part.flags:
            part.add_to(state, (0, 0), from_rank)
