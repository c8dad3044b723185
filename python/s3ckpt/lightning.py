"""The adapter for Lightning. docs/frameworks/lightning.md is the manual."""

from .frameworks.lightning import CheckpointIO

__all__ = ["CheckpointIO"]
