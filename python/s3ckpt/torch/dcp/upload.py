"""A save in two halves: each rank uploads what DCP gave it, and one commits with all their receipts."""

import contextlib
import dataclasses
import io
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

from ... import values
from ...errors import InvalidError, UnsupportedError
from ...options import IfExists, RootOptions
from ...paths import RESERVED, Path, join
from ...records import Report
from ...root import Root
from ...state import Flags, State
from .. import subclasses
from ..fence import Fence
from ..parts import CONTAINERS, DCP, SUBCLASSES
from ..tensors import DTYPE_NAMES, add_box, addressable, dense, is_wrapper
from .target import Target


@dataclasses.dataclass(frozen=True)
class Seat:
    """One rank's place in one save."""

    run_id: str
    rank: int
    world_size: int


def path_of(key: str, paths: Any) -> Path:
    """`paths` is the planner's map from flat keys to nested ones, which a custom planner may not keep."""
    path = tuple(paths.get(key, ())) if isinstance(paths, Mapping) else ()
    path = path if path and ".".join(map(str, path)) == key else (key,)
    if path[0] == RESERVED:
        raise InvalidError(f"the key {RESERVED!r} is s3ckpt's own")
    return path


class Share:
    """What one rank uploads."""

    def __init__(self, allow_pickle: bool) -> None:
        self.state = State()
        self.gpus: set[int] = set()
        self._allow_pickle = allow_pickle
        self._recipes: set[str] = set()

    def add_tensor(self, path: Path, tensor: torch.Tensor, shape: Iterable[int], at: Iterable[int]) -> None:
        if is_wrapper(tensor):
            return self._add_subclass(path, tensor, tuple(shape), tuple(at))
        tensor = addressable(dense(tensor, join(path)))
        self.gpus.update([tensor.get_device()] if tensor.is_cuda else [])
        add_box(self.state, join(path), tensor, tuple(shape), tuple(at), Flags.TIED)

    def _add_subclass(
        self, path: Path, tensor: torch.Tensor, shape: tuple[int, ...], at: tuple[int, ...]
    ) -> None:
        """Of a leaf that all shards share, only the first shard's copy is stored.

        Each shard's recipe has a checksum of those leaves, and the commit refuses recipes that differ.
        """
        recipe, leaves = subclasses.flatten(tensor)
        fields = recipe.resized(recipe.shape, shape).stored(self._allow_pickle) | {
            "dtype": DTYPE_NAMES[tensor.dtype]
        }
        if subclasses.is_transparent(tensor, leaves):
            self.add_tensor(path, next(iter(leaves.values())), shape, at)
        elif (placed := subclasses.place(recipe, leaves, at, shape)) is None:
            raise UnsupportedError(
                f"{join(path)} is a {type(tensor).__name__} whose shards cannot be joined into a whole. "
                "Save it with s3ckpt.torch.Checkpointer, which keeps each rank's own"
            )
        else:
            self.state.require(values.FEATURE)
            for leaf, pieces in placed.items():
                if not pieces.sharded and recipe.shape != shape:
                    fields[f"checksum of {join(leaf)}"] = zlib.crc32(values.encode(leaves[leaf]))
                if pieces.sharded or not any(at):
                    self.add_tensor((*path, *leaf), leaves[leaf], pieces.shape, pieces.boxes[0].offset)
        if (name := SUBCLASSES + join(path)) not in self._recipes:
            self._recipes.add(name)
            self.state.add_value(name, fields, flags=Flags.MUST_MATCH)

    def add_pickled(self, path: Path, pickled: io.BytesIO) -> None:
        """The bytes must be trusted, as those that this process's planner has just made are."""
        name = join(path)
        try:
            value = torch.load(io.BytesIO(pickled.getvalue()), map_location="cpu", weights_only=False)
        except Exception as error:
            raise UnsupportedError(f"{name} is not in the form of torch.save: {error}") from error
        if type(value) is bytes:
            self.state.add_blob(name, value)
        else:
            self.state.add_value(name, value, allow_pickle=self._allow_pickle)


#: The root of the last save that succeeded, with what it was opened from. DCP's users make a new writer for
#: each save, so the process keeps the root. A save takes it out, so that no two threads share it.
_idle: list[tuple[object, Root]] = []


@contextlib.contextmanager
def _launched(url: str, seat: Seat, options: RootOptions) -> Iterator[Root]:
    """Gives a root for this seat. The last save's serves again, with its connections, if nothing changed."""
    place = url if "://" in url else os.path.abspath(url)
    origin = (os.getpid(), place, seat.rank, seat.world_size, options, dict(os.environ))
    try:
        known, root = _idle.pop()
    except IndexError:
        known, root = None, None
    if root is None or known != origin:
        root = Root(url, **dataclasses.asdict(seat), **options)
    try:
        root.relaunch(seat.run_id)
        yield root
    except BaseException:
        root.close()
        raise
    _idle[:] = [(origin, root)]


@dataclasses.dataclass(frozen=True)
class Save:
    """Plain data, since DCP may pickle it into another process."""

    target: Target
    options: RootOptions
    metrics: Mapping[str, Any] | None
    if_exists: IfExists
    rewind: bool

    def _run(self, seat: Seat, share: Share, **half: Any) -> Report:
        target = self.target
        options: RootOptions = {**self.options, "template": target.template}
        with _launched(target.url, seat, options) as root:
            return root.save(
                target.step,
                share.state,
                name=target.name,
                if_exists=self.if_exists,
                rewind=self.rewind,
                blocking=True,
                stream=Fence(root, before_steps=False).stream(share.gpus),
                **half,
            ).wait()

    def upload(self, seat: Seat, share: Share) -> Report:
        return self._run(seat, share, upload_only=True)

    def commit(self, seat: Seat, receipts: list[str], metadata: Metadata) -> Report:
        """It adds what the names of the entries cannot tell."""
        notes = Share(allow_pickle=False)
        paths = [path_of(key, metadata.planner_data) for key in metadata.state_dict_metadata]
        for holder in {path[:at] for path in paths for at, key in enumerate(path) if type(key) is int}:
            notes.state.add_value(CONTAINERS + join(holder), "list")
        notes.state.add_value(DCP, True)
        return self._run(seat, notes, receipts=receipts, metadata=self.metrics)
