"""Reads parts of a checkpoint with no state to fill, on this rank alone."""

from collections.abc import Iterable
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..errors import InvalidError, MismatchError
from ..paths import Path, join, split
from .creating import create
from .reader import Reader
from .saved import Saved


def read_tree(
    checkpoint: Checkpoint,
    keys: Iterable[str] | None,
    *,
    rank: int | None,
    device: torch.device,
    stream: int = 0,
    allow_pickle: bool = False,
) -> dict[Any, Any]:
    """The whole tree, or the subtree at each of `keys`, by key. Per-rank entries are those of `rank`."""
    info = checkpoint.info
    if rank is not None and not 0 <= rank < info.world_size:
        raise InvalidError(f"{info.name} was saved by {info.world_size} ranks, so it has no rank {rank}")
    paths = None if keys is None else {key: split(key) for key in keys}

    def wanted(path: Path) -> bool:
        return paths is None or any(
            all(a == b for a, b in zip(path, key, strict=False)) for key in paths.values()
        )

    reader = Reader(Saved(checkpoint, rank, wanted, None, allow_pickle), device)
    if paths is None:
        tree: dict[Any, Any] = create(reader, reader.saved.root, ())
    else:
        tree = {key: _subtree(reader, path) for key, path in paths.items()}
    if reader.missing:
        error = MismatchError(_why_missing(reader))
        error.missing = tuple(reader.missing)
        raise error
    reader.fetch(stream)
    reader.warn()
    return tree


def _subtree(reader: Reader, path: Path) -> Any:
    node = reader.saved.root
    for key in path:
        if key not in (children := reader.children(node)):
            return reader.has(node if node.foreign else None, path)
        node = children[key]
    return create(reader, node, path) if reader.has(node, path) else None


def _why_missing(reader: Reader) -> str:
    info = reader.saved.info
    if absent := [name for name in reader.missing if name not in reader.foreign]:
        tops = sorted({join(split(name)[:1]) for name in reader.saved.names})
        return f"{info.name} has no {', '.join(absent)}. Its top-level keys are {', '.join(tops)}"
    return (
        f"{info.name} holds {', '.join(reader.missing)} for each of {info.world_size} ranks. Say which "
        "with rank=N, or ask for other keys"
    )
