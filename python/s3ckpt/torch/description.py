"""A rank's entries in the library's terms, kept from one save for the next."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .. import values
from ..state import Flags, State, TensorEntry
from . import memory
from .parts import BytesPart, Part, Replica, TensorPart
from .tensors import box_entry
from .writer import Writer

#: Says whether the GPU memory at an address, of so many bytes, may be copied as late as the fence.
MayWait = Callable[[int, int], bool]


@dataclass(slots=True)
class _Tensor:
    entry: TensorEntry
    flags: int
    #: It starts at `offset` in this tensor of the writer's `memory`, and reaches over `length` bytes.
    source: int
    offset: int
    length: int


@dataclass
class Described:
    state: State
    #: The GPUs that hold any of it.
    gpus: set[int]
    #: Its GPU memory: what the stream waits for at the save, and what only at the fence.
    early: list[torch.Tensor]
    late: list[torch.UntypedStorage]


def _locate(part: TensorPart, held: Sequence[torch.Tensor]) -> int | None:
    """Which of the writer's tensors the part is a view of. It is None for a copy."""
    storage, start = part.tensor.untyped_storage()._cdata, part.tensor.data_ptr()
    for source in part.sources:
        tensor = held[source]
        if tensor.untyped_storage()._cdata == storage and 0 <= start - tensor.data_ptr() < memory.length(
            tensor
        ):
            return source
    return None


class Description:
    """It keeps no tensor alive. Tensors may move between saves, and plain data may change."""

    def __init__(self, writer: Writer, parts: list[tuple[Part, Replica]]) -> None:
        """Copies that had to be made join the writer's `memory`, and then no later save fits."""
        self._signature = writer.signature()
        self._blobs = [(part, replica) for part, replica in parts if isinstance(part, BytesPart)]
        self._tensors: list[_Tensor] = []
        for part, replica in parts:
            if isinstance(part, TensorPart):
                self._add(part, replica, writer.memory)
        self._lengths = [memory.length(tensor) for tensor in writer.memory]
        self._sharing = memory.sharing(_addresses(writer), self._lengths)
        self._on_gpu = [tensor.is_cuda for tensor in writer.memory]
        self._gpus = {tensor.get_device() for tensor in itertools.compress(writer.memory, self._on_gpu)}

    def _add(self, part: TensorPart, replica: Replica, held: list[torch.Tensor]) -> None:
        tensor = part.tensor
        source = _locate(part, held) if tensor.numel() else -1
        if source is None:
            source, self._signature = len(held), None
            held.append(tensor)
        entry = box_entry(part.name, tensor, part.shape, part.offset, part.flags, replica=replica)
        offset = 0 if source < 0 else tensor.data_ptr() - held[source].data_ptr()
        self._tensors.append(_Tensor(entry, int(part.flags), source, offset, memory.length(tensor)))

    def fits(self, writer: Writer) -> bool:
        return (
            self._signature is not None
            and writer.signature() == self._signature
            and memory.sharing(_addresses(writer), self._lengths) == self._sharing
        )

    def of(self, writer: Writer, may_wait: MayWait | None) -> Described:
        """`writer` is the one that it was made from, or one that it fits."""
        state, now = State(), int(Flags.CAPTURE_NOW)
        # An empty tensor's source is -1.
        addresses, on_gpu, late = [*_addresses(writer), 0], [*self._on_gpu, False], set()
        for each in self._tensors:
            address = addresses[each.source] + each.offset
            if may_wait and on_gpu[each.source] and may_wait(address, each.length):
                late.add(each.source)
                state.add_entry(each.entry, address, each.flags)
            else:
                state.add_entry(each.entry, address, each.flags | now)
        for part, replica in self._blobs:
            part.add_to(state, replica, writer.blobs)
        if writer.needs_feature:
            state.require(values.FEATURE)
        early = [tensor for index, tensor in enumerate(writer.memory) if on_gpu[index] and index not in late]
        # A tensor may be given other memory while the old is being read, so its storage is held.
        storages = list(map(torch.Tensor.untyped_storage, writer.memory))
        state.owners += storages
        return Described(state, self._gpus, early, [storages[index] for index in late])


def _addresses(writer: Writer) -> list[int]:
    return list(map(torch.Tensor.data_ptr, writer.memory))
