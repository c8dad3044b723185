"""The adapters for Hugging Face's Trainer. docs/frameworks/transformers.md is the manual."""

from .frameworks.transformers import TrainerCheckpoints
from .frameworks.transformers_folders import CheckpointCallback

__all__ = ["CheckpointCallback", "TrainerCheckpoints"]
