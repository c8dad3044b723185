"""The plug-in for dcp.load."""

import dataclasses
import functools
import io
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from ...checkpoint import Checkpoint
from ...errors import Error, InvalidError, MismatchError, NotFoundError
from ...job import log
from ...options import RootOptions
from ...records import Info
from ...root import Root
from ...series import open_series
from .. import creating, subclasses
from ..fence import Fence
from ..pieces import Box
from ..saved import Node
from ..tensors import dense, is_wrapper, torch_dtype
from .flat import Flat
from .saving import StorageWriter
from .target import CheckpointId, Target

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclasses.dataclass
class _Source:
    root: Root
    checkpoint: Checkpoint
    flat: Flat


class _Batch:
    """Items that are fetched together, and then handed to the planner."""

    def __init__(self, source: _Source, planner: dcp.LoadPlanner) -> None:
        self._source, self._planner = source, planner
        self._reader = source.flat.reader()
        self._values: list[tuple[dcp.ReadItem, Any]] = []
        self._tensors: list[tuple[dcp.ReadItem, torch.Tensor]] = []
        self.addresses: set[int] = set()

    def add_value(self, item: dcp.ReadItem) -> None:
        node = self._source.flat.nodes[item.storage_index.fqn]
        self._values.append((item, creating.create(self._reader, node, node.origin)))

    def add_tensor(self, item: dcp.ReadItem, target: torch.Tensor) -> None:
        key = item.storage_index.fqn
        node, offset = self._source.flat.nodes[key], tuple(item.storage_offsets)
        if not (node.is_tensor or node.subclass) or target.shape != item.lengths:
            raise MismatchError(f"{key} was not saved as a tensor that fits {tuple(target.shape)}")
        self._tensors.append((item, target))
        if node.entry and not is_wrapper(target):
            self._reader.read(node.entry, Box(dense(target, key), offset))
            self.addresses.update([target.data_ptr()] if target.numel() else [])
        else:
            saved = self._part(node, (offset, tuple(item.lengths)), target)
            self._reader.later(node.origin, functools.partial(subclasses.copy_into, target, saved))

    def _part(self, node: Node, region: subclasses.Region, target: torch.Tensor) -> torch.Tensor:
        """A box of the saved tensor in new host memory, where that or the target is a subclass."""
        if node.entry:
            part = torch.empty(region[1], dtype=torch_dtype(node.entry.dtype, node.name), device="cpu")
            self._reader.read(node.entry, Box(part, region[0]))
            return part
        assert node.subclass is not None
        # The target's own recipe serves where the saved one cannot be built without a pickle.
        live = (
            subclasses.flatten(target)[0].resized(region[1], tuple(node.subclass["shape"]))
            if is_wrapper(target)
            else None
        )
        if not (live and subclasses.settings(live.stored()) == subclasses.settings(node.subclass)):
            live = subclasses.Recipe.load(node.subclass, node.name, self._reader.saved.allow_pickle)
        built = (
            None
            if creating.shards_disagree(node)
            else creating.build_region(self._reader, node, live, region, "cpu")
        )
        if built is None:
            raise MismatchError(f"{node.name} {creating.CANNOT_CUT}")
        return built

    def run(self) -> None:
        gpus = {target.get_device() for _, target in self._tensors if target.is_cuda}
        self._reader.fetch(Fence(self._source.root, before_steps=False).stream(gpus))
        self._reader.warn()
        for item, target in self._tensors:
            self._planner.commit_tensor(item, target)
        for item, value in self._values:
            # The planner unpickles whatever it is given, so it gets a pickle made here, never stored bytes.
            pickled = io.BytesIO()
            torch.save(value, pickled)
            pickled.seek(0)
            self._planner.load_bytes(item, pickled)


class StorageReader(dcp.StorageReader):
    """Loads `step`, a checkpoint by name, what DCP's `checkpoint_id` says, or else the latest."""

    def __init__(
        self,
        root: CheckpointId | None = None,
        step: int | str | None = None,
        *,
        allow_pickle: bool = False,
        **options: "Unpack[RootOptions]",
    ) -> None:
        #: The checkpoint of the last load that succeeded on this rank.
        self.loaded: Info | None = None
        self._target = self._given = Target.given(root, step, options.get("template"))
        self._checkpoint_id: CheckpointId | None = None
        self._options = options
        self._allow_pickle = allow_pickle
        self._source: _Source | None = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: CheckpointId) -> bool:
        return StorageWriter.validate_checkpoint_id(checkpoint_id)

    def reset(self, checkpoint_id: CheckpointId | None = None) -> None:
        self._target, self._checkpoint_id = self._given.at(checkpoint_id), checkpoint_id

    def _open(self) -> tuple[Root, Checkpoint]:
        target = self._target
        root = open_series(target.url, target.name, {**self._options, "template": target.template})
        return root, root.open(target.step if target.name is None else target.name)

    def exists(self) -> bool:
        """Whether there is a checkpoint to load. A damaged one, or a store that fails, raises."""
        try:
            self._open()[0].close()
        except NotFoundError:
            return False
        return True

    # With **kwargs, DCP would take a failure for a sign that the metadata is per rank, and call it again.
    def read_metadata(self) -> dcp.Metadata:
        try:
            root, checkpoint = self._open()
            self._source = _Source(root, checkpoint, Flat(checkpoint, self._allow_pickle))
            return self._source.flat.metadata(self._checkpoint_id)
        except Error as error:
            log.error("%s", error)  # Some versions of DCP drop it.
            raise

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    @property
    def _opened(self) -> _Source:
        if self._source is None:
            raise InvalidError("read_metadata comes first")
        return self._source

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        info = self._opened.checkpoint.info
        return dataclasses.replace(plan, storage_data=(info.name, info.save_id))

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        for rank, plan in enumerate(plans):
            if plan.storage_data != plans[0].storage_data:
                raise MismatchError(
                    f"ranks 0 and {rank} opened different saves, of {plans[0].storage_data[0]} and "
                    f"{plan.storage_data[0]}, as when one is committed just then. Load again"
                )
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        source, self._source = self._opened, None
        with source.root:
            batch = _Batch(source, planner)
            for item in plan.items:
                if item.type == LoadItemType.BYTE_IO:
                    batch.add_value(item)
                    continue
                target = planner.resolve_tensor(item)
                # The same address twice is a tied weight, or a buffer that is used again.
                if not is_wrapper(target) and target.data_ptr() in batch.addresses:
                    batch.run()
                    batch = _Batch(source, planner)
                batch.add_tensor(item, target)
            batch.run()
        self.loaded = source.checkpoint.info
        done: Future[None] = Future()
        done.set_result(None)
        return done
