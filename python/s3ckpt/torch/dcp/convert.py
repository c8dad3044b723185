"""Turns a checkpoint that DCP wrote by itself into one of s3ckpt's."""

import io
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType

from ...errors import NotFoundError
from ...options import IfExists, RootOptions
from ...paths import join
from ...root import new_run_id
from ..tensors import as_numbers
from .target import CheckpointId, Target
from .upload import Save, Seat, Share, path_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BATCH_BYTES = 256 << 20


def _batches(metadata: dcp.Metadata, limit: int) -> list[list[dcp.ReadItem]]:
    """An item for each value and each saved chunk. A batch passes the limit only with a single chunk."""
    batches: list[list[dcp.ReadItem]] = [[]]
    total, nothing = 0, torch.Size([0])
    for key, stored in metadata.state_dict_metadata.items():
        if not isinstance(stored, TensorStorageMetadata):
            index = MetadataIndex(key)
            batches[-1].append(dcp.ReadItem(LoadItemType.BYTE_IO, index, nothing, index, nothing, nothing))
            continue
        for chunk in stored.chunks:
            size = math.prod(chunk.sizes) * stored.properties.dtype.itemsize
            if total and total + size > limit:
                batches.append([])
                total = 0
            total += size
            index, origin = MetadataIndex(key, chunk.offsets), torch.Size([0] * len(chunk.sizes))
            batches[-1].append(dcp.ReadItem(LoadItemType.TENSOR, index, origin, index, origin, chunk.sizes))
    return batches


class _Collector(dcp.DefaultLoadPlanner):
    """Takes what a reader delivers into a share."""

    def __init__(self, metadata: dcp.Metadata, share: Share) -> None:
        super().__init__()
        self.share = share
        self._tensors: dict[str, Any] = metadata.state_dict_metadata
        self._paths = metadata.planner_data

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.share.add_pickled(path_of(read_item.storage_index.fqn, self._paths), value)

    def resolve_tensor(self, read_item: dcp.ReadItem) -> torch.Tensor:
        dtype = self._tensors[read_item.storage_index.fqn].properties.dtype
        return torch.empty(read_item.lengths, dtype=dtype, device="cpu")

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: torch.Tensor) -> None:
        key, offset = read_item.storage_index.fqn, read_item.storage_index.offset
        self.share.add_tensor(path_of(key, self._paths), tensor, self._tensors[key].size, offset or ())


def _add_side_files(share: Share, folder: Path, allow_pickle: bool) -> dict[str, Any]:
    """Adds what a framework wrote beside DCP's files, and returns the metrics that go with it.

    Lightning keeps all but the model and the optimizers in meta.pt, whose keys become the checkpoint's.
    """
    metrics = {}
    for file in sorted(folder.rglob("*")):
        name = str(file.relative_to(folder))
        if name == "meta.pt":
            rest = torch.load(file, map_location="cpu", weights_only=False)
            if isinstance(rest, dict) and "pytorch-lightning_version" in rest:
                for key, value in rest.items():
                    share.state.add_value(join((key,)), value, allow_pickle=allow_pickle)
                metrics["resumable"] = "lr_schedulers" in rest
                continue
        if file.is_file() and name != ".metadata" and file.suffix != ".distcp":
            share.state.add_blob(name, file.read_bytes(), "file")
    return metrics


def convert_dcp(
    source: CheckpointId | dcp.StorageReader,
    root: CheckpointId,
    step: int | str,
    *,
    metrics: Mapping[str, Any] | None = None,
    if_exists: IfExists = "refuse",
    allow_pickle: bool = False,
    **options: "Unpack[RootOptions]",
) -> None:
    """Saves a DCP folder, or what a reader of DCP's reads, as `step`, in this process alone.

    Reading DCP's files runs whatever code they hold, so the source must be trusted. It holds `memory_budget`
    bytes of tensors at a time, by default 256 MiB, or one saved shard if that is larger.
    """
    side_files, numbers = Share(allow_pickle), as_numbers(metrics)
    if isinstance(source, str | os.PathLike):
        if not os.path.isfile(os.path.join(source, ".metadata")):
            raise NotFoundError(f"{source} has no .metadata file, so it is no finished checkpoint of DCP's")
        numbers = _add_side_files(side_files, Path(source), allow_pickle) | numbers
        source = dcp.FileSystemReader(source)
    metadata = source.read_metadata()
    source.set_up_storage_reader(metadata, True)
    target = Target.given(root, step, options.get("template"))
    save = Save(target, options, numbers, if_exists, rewind=False)
    batches = _batches(metadata, options.get("memory_budget") or _BATCH_BYTES)

    # Each batch goes up as the share of one rank.
    run_id, receipts = new_run_id(), []
    for rank, items in enumerate(batches):
        collector = _Collector(metadata, Share(allow_pickle) if rank else side_files)
        source.read_data(dcp.LoadPlan(items), collector).wait()
        report = save.upload(Seat(run_id, rank, len(batches)), collector.share)
        if report.skipped:
            return
        receipts.append(report.receipt)
    save.commit(Seat(run_id, 0, len(batches)), receipts, metadata)
