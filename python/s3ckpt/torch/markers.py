"""Wrappers that say what the state itself cannot: how it is spread over the ranks."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch


@dataclass(eq=False)
class PerRank:
    """State that differs by rank, such as an RNG or a data loader. A restore updates `value`.

    It restores only on the world size that saved it. With `optional`, on another one it is left as it is,
    with a warning.
    """

    value: Any
    _: KW_ONLY
    optional: bool = False


@dataclass(eq=False)
class Shard:
    """`tensor` is the box at `offset` of a tensor of `global_shape`. Ranks with the same box are replicas."""

    tensor: torch.Tensor
    global_shape: Sequence[int]
    offset: Sequence[int]


@dataclass(eq=False)
class Scoped:
    """State that belongs to the ranks that give the same `scope`, which becomes one more key in its path."""

    scope: str | int
    value: Any
