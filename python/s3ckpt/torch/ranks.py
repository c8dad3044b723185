"""The ranks that share a checkpoint, and their collectives, which run only on the calling thread."""

import hashlib
import struct
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, PrefixStore

from .._native import address, ffi
from ..errors import DeadlineError, DeviceError, InvalidError

_Result = TypeVar("_Result")

_DEFAULT_SECONDS = 1800.0
_SIGNAL_CHECK = timedelta(seconds=0.1)
_PRINT_BYTES = 8
_SUMMARY = struct.Struct("<Q16s")

_side_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def _host_group(group: Any, timeout: timedelta) -> Any:
    """A group that can carry host memory. Beside an NCCL-only one, that also spares waiting for the GPU."""
    if any(device.type == "cpu" for device in group._device_types):
        return group
    if group not in _side_groups:
        store = PrefixStore("s3ckpt", dist.distributed_c10d._get_process_group_store(group))
        _side_groups[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    return _side_groups[group]


def _tensor(data: bytes | memoryview) -> torch.Tensor:
    """A copy, since a collective that was given up on may still write to it."""
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    ffi.memmove(address(tensor.data_ptr()), data, len(data))
    return tensor


def _memory(tensor: torch.Tensor) -> memoryview:
    return memoryview(ffi.buffer(address(tensor.data_ptr()), tensor.nbytes))


def fingerprint(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=_PRINT_BYTES).digest()


class _Polled:
    """NCCL's own wait returns at once, or with a timeout aborts the trainer's communicator."""

    def __init__(self, works: list[Any]) -> None:
        self._works = works

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in reversed(self._works))

    def wait(self, _timeout: timedelta) -> None:
        if not self.is_completed():
            time.sleep(0.001)
            raise RuntimeError("a broadcast has not finished")
        for work in self._works:
            work.wait()


class Census(NamedTuple):
    rank: int
    size: int
    #: The ranks whose summary is this rank's, in order.
    alike: list[int]
    #: How many ranks share one of this rank's facts.
    count: Callable[[str], int]


class Ranks:
    """Ranks count within the group. `member` is false on a process outside it."""

    def __init__(self, group: Any, coordinator: int | None, distributed: bool, timeout: float | None) -> None:
        self.member, self.rank, self.size, self.coordinator = True, 0, 1, 0
        self._timeout = timedelta(seconds=timeout or _DEFAULT_SECONDS)
        self._derived: dict[str, tuple[bytes, Any]] = {}
        self._out_of_step = False
        #: The trainer's own group.
        self.group: Any = None
        if not distributed:
            return
        if not (dist.is_available() and dist.is_initialized()):
            if coordinator:
                raise InvalidError(f"the coordinator is rank {coordinator}, but there is no process group")
            return
        self.group = group = dist.group.WORLD if group is None else group
        self.member = dist.get_rank(group) >= 0
        if not self.member:
            return
        members = dist.get_process_group_ranks(group)
        if coordinator is not None and coordinator not in members:
            raise InvalidError(f"the coordinator is global rank {coordinator}, and the group holds {members}")
        self.rank, self.size = dist.get_rank(group), len(members)
        self.coordinator = 0 if coordinator is None else dist.get_group_rank(group, coordinator)
        if self.size > 1:
            self._group = _host_group(group, self._timeout)

    def _run(self, start: Callable[[], Any]) -> None:
        if self._out_of_step:
            raise DeviceError(
                "an earlier collective did not finish, so the ranks are out of step. Restart the job"
            )
        self._out_of_step = True
        deadline = time.monotonic() + self._timeout.total_seconds()
        try:
            work = start()
            while not work.is_completed() and time.monotonic() < deadline:
                try:
                    work.wait(_SIGNAL_CHECK)
                except RuntimeError:
                    continue
            work.wait(_SIGNAL_CHECK)
        except RuntimeError as error:
            if time.monotonic() < deadline:
                raise DeviceError(f"rank {self.rank} lost touch with another rank: {error}") from error
            raise DeadlineError(
                f"rank {self.rank} waited {self._timeout.total_seconds():g} s for the other ranks. Every "
                "rank of the group must make the same calls; for one rank alone, pass distributed=False"
            ) from error
        self._out_of_step = False

    def broadcast(self, data: memoryview, from_rank: int) -> None:
        tensor, options = _tensor(data), dist.BroadcastOptions()
        options.rootRank, options.timeout = from_rank, self._timeout
        self._run(lambda: self._group.broadcast([tensor], options))
        if self.rank != from_rank:
            data[:] = _memory(tensor)

    def broadcast_tensors(self, group: Any, tensors: list[tuple[torch.Tensor, int]]) -> None:
        """Each tensor comes with the rank in `group` that has it."""

        def start(tensor: torch.Tensor, from_rank: int) -> Any:
            options = dist.BroadcastOptions()
            options.rootRank = from_rank
            return group.broadcast([tensor], options)

        self._run(lambda: _Polled([start(*each) for each in tensors]))

    def all_gather(self, mine: memoryview, everyone: memoryview) -> None:
        gathered = torch.empty((self.size, len(mine)), dtype=torch.uint8, device="cpu")
        options = AllgatherOptions()
        options.timeout = self._timeout
        self._run(lambda: self._group.allgather([list(gathered)], [_tensor(mine)], options))
        everyone[:] = _memory(gathered)

    def _gather(self, mine: bytes) -> bytearray:
        everyone = bytearray(len(mine) * self.size)
        if self.size == 1 or not mine:
            everyone[:] = mine
        else:
            self.all_gather(memoryview(mine), memoryview(everyone))
        return everyone

    def all(self, mine: bool) -> bool:
        return all(self._gather(bytes([mine])))

    def derive(self, topic: str, mine: bytes, compute: Callable[[list[bytes]], _Result]) -> _Result:
        """Computes something from every rank's bytes. While none of them change, only digests travel."""
        summaries = bytes(
            self._gather(_SUMMARY.pack(len(mine), hashlib.blake2b(mine, digest_size=16).digest()))
        )
        if topic not in self._derived or self._derived[topic][0] != summaries:
            lengths = [length for length, _ in _SUMMARY.iter_unpack(summaries)]
            longest = max(lengths)
            padded = memoryview(self._gather(mine.ljust(longest, b"\0")))
            each = [bytes(padded[rank * longest :][:length]) for rank, length in enumerate(lengths)]
            self._derived[topic] = summaries, compute(each)
        result: _Result = self._derived[topic][1]
        return result

    def replicas(self, topic: str, identities: Sequence[str]) -> list[tuple[int, int]]:
        """For each thing that this rank holds: how many lower ranks hold it too, and how many do in all."""
        if self.size == 1:
            return [(0, 1)] * len(identities)
        return self.derive(topic, b"".join(map(fingerprint, identities)), self._count)

    def census(self, facts: Sequence[str], summary: str) -> Census:
        """Counts the ranks that share each of this rank's facts, and finds those with the same summary."""
        if self.size == 1:
            return Census(0, 1, [0], lambda _fact: 1)

        def compute(each: list[bytes]) -> tuple[list[int], list[tuple[int, int]]]:
            mine = each[self.rank][:_PRINT_BYTES]
            return [rank for rank, held in enumerate(each) if held.startswith(mine)], self._count(each)

        alike, counts = self.derive("census", b"".join(map(fingerprint, [summary, *facts])), compute)
        totals = {fact: total for fact, (_, total) in zip(facts, counts[1:], strict=True)}
        return Census(self.rank, self.size, alike, totals.__getitem__)

    def first_failure(self, message: str) -> tuple[int, str] | None:
        """The lowest rank that passes a message that is not empty, and its message."""

        def first(each: list[bytes]) -> tuple[int, str] | None:
            return next(((rank, text.decode()) for rank, text in enumerate(each) if text), None)

        return self.derive("failure", message.encode(errors="replace"), first)

    def _count(self, each: list[bytes]) -> list[tuple[int, int]]:
        mine = _tensor(each[self.rank]).view(torch.int64) if each[self.rank] else None
        if mine is None:
            return []
        lower, total = torch.zeros_like(mine), torch.zeros_like(mine)
        for rank, held in enumerate(each):
            if rank == self.rank:
                lower = total.clone()
            if held:
                total += torch.isin(mine, _tensor(held).view(torch.int64))
        return list(zip(lower.tolist(), total.tolist(), strict=True))
