"""Plug-ins for torch.distributed.checkpoint (DCP). docs/integrations.md is the manual."""

from .convert import convert_dcp
from .loading import StorageReader
from .saving import StorageWriter

__all__ = ["StorageReader", "StorageWriter", "convert_dcp"]
