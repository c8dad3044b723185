"""A checkpoint's entries under the flat keys that DCP's planners use."""

import os
from typing import Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint._nested_dict import flatten_state_dict

from ...checkpoint import Checkpoint
from ...errors import MismatchError, UnsupportedError
from ...paths import Path, join
from ..creating import create
from ..reader import Reader
from ..saved import Node, Saved
from ..tensors import torch_dtype


class Flat:
    """Per-rank entries are left out, since DCP has no such thing."""

    def __init__(self, checkpoint: Checkpoint, allow_pickle: bool) -> None:
        self.saved = Saved(checkpoint, None, lambda _: True, None, allow_pickle)
        self.nodes: dict[str, Node] = {}
        self._paths: dict[str, Path] = {}
        if self.saved.local:
            raise MismatchError(
                f'{checkpoint.info.name} was saved with mode="local", which only a Checkpointer restores'
            )
        for key, child in self.saved.root.children.items():
            self._add(child, (str(key),))

    def reader(self) -> Reader:
        return Reader(self.saved, torch.device("cpu"))

    def _add(self, node: Node, path: Path) -> None:
        if node.foreign:
            return
        if node.entry and node.entry.kind == "value" and not self.saved.dcp:
            self._add_value(node, path)
        elif node.entry or node.subclass or node.container == "tuple":
            self._put(node, path)
        else:
            for key, child in node.children.items():
                self._add(child, (*path, key if node.container == "list" else str(key)))

    def _add_value(self, node: Node, path: Path) -> None:
        """A Checkpointer stores plain data whole, where DCP has a key for each leaf of a dict."""
        try:
            leaves, paths = flatten_state_dict({"": create(self.reader(), node, path)})
        except UnsupportedError:
            self._put(node, path)  # A pickle is refused only if it is asked for.
            return
        for key, leaf in leaves.items():
            self._put(Node(path, foreign=False, decoded=[leaf]), (*path, *paths[key][1:]))

    def _put(self, node: Node, path: Path) -> None:
        key = ".".join(map(str, path))
        if key in self.nodes:
            raise MismatchError(f"DCP cannot tell {join(path)} from {join(self._paths[key])}: both are {key}")
        self.nodes[key], self._paths[key] = node, path

    def metadata(self, checkpoint_id: str | os.PathLike[str] | None) -> metadata.Metadata:
        """Each tensor shows as one chunk, so that a rank asks for its box whatever the saved ones were."""
        return metadata.Metadata(
            {key: _describe(node) for key, node in self.nodes.items()},
            planner_data=dict(self._paths),
            storage_meta=metadata.StorageMeta(checkpoint_id or self.saved.info.name, self.saved.info.save_id),
        )


def _describe(node: Node) -> Any:
    if node.entry and node.is_tensor:
        shape, dtype = torch.Size(node.entry.shape), node.entry.dtype
    elif node.subclass:
        shape, dtype = torch.Size(node.subclass["shape"]), node.subclass["dtype"]
    else:
        return metadata.BytesStorageMetadata()
    return metadata.TensorStorageMetadata(
        metadata.TensorProperties(torch_dtype(dtype, node.name)),
        shape,
        [metadata.ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)],
    )
