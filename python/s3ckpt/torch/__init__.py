"""Checkpoints for PyTorch. docs/pytorch.md is the manual."""

from .checkpointer import Checkpointer
from .markers import PerRank, Scoped, Shard
from .reader import Restored

__all__ = ["Checkpointer", "PerRank", "Restored", "Scoped", "Shard"]
