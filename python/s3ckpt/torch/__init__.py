"""Checkpoints for PyTorch. docs/pytorch.md is the manual."""

import importlib
from typing import TYPE_CHECKING, Any

from .checkpointer import Checkpointer
from .following import Follower
from .markers import PerRank, Scoped, Shard
from .restoring import Restored

if TYPE_CHECKING:
    from .dcp import StorageReader, StorageWriter, convert_dcp
else:

    def __getattr__(name: str) -> Any:
        """torch.distributed.checkpoint takes seconds to load, which only its users should pay."""
        if name in __all__:
            return getattr(importlib.import_module(".dcp", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Checkpointer",
    "Follower",
    "PerRank",
    "Restored",
    "Scoped",
    "Shard",
    "StorageReader",
    "StorageWriter",
    "convert_dcp",
]
