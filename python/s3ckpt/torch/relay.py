"""Restores what several GPUs hold alike: each reads a share into place, and NCCL broadcasts it from there."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ..state import Flags
from .parts import Part, TensorPart
from .ranks import Ranks
from .reader import Reader
from .writer import SMALL_BYTES

#: A larger tensor is shared out in runs of rows, so that one rank need not read it all.
_SHARE_BYTES = 128 << 20


def _nccl_groups(ranks: Ranks, meshes: Iterable[Any]) -> dict[str, Any]:
    """The trainer's groups that this rank is in, by a text that is the same on all their members."""
    groups = [ranks.group]
    for mesh in meshes:
        # A mesh has no groups on a rank outside it, or if it was made without a backend.
        with contextlib.suppress(RuntimeError, AttributeError, IndexError, AssertionError):
            groups += [mesh.get_group(axis) for axis in range(mesh.ndim)]
    return {
        f"{group.group_name} {dist.get_process_group_ranks(group)}": group
        for group in groups
        if isinstance(group, dist.ProcessGroup)
        and group.size() > 1
        and "cuda:nccl" in dist.get_backend_config(group)
    }


def _can_relay(part: Part, reader: Reader) -> bool:
    if not isinstance(part, TensorPart) or part.flags != Flags.NONE or part.from_rank is not None:
        return False
    tensor = part.tensor
    if not (tensor.is_cuda and tensor.is_contiguous() and tensor.nbytes > SMALL_BYTES):
        return False
    entry = reader.saved.checkpoint.find(part.name)
    return entry is not None and not entry.differs and tensor.get_device() == torch.cuda.current_device()


def _shares(part: TensorPart) -> Iterator[TensorPart]:
    rows = max(1, _SHARE_BYTES * len(part.tensor) // part.tensor.nbytes)
    for start in range(0, len(part.tensor), rows):
        offset = (part.offset[0] + start, *part.offset[1:])
        yield replace(part, tensor=part.tensor[start : start + rows], offset=offset)


class Relay:
    """Making one is a collective, as is `run`. A rank whose plan has failed has no reader."""

    def __init__(self, ranks: Ranks, reader: Reader | None) -> None:
        #: What this rank reads itself.
        self.parts: list[Part] = list(reader.parts) if reader else []
        self._ranks = ranks
        self._broadcasts: list[tuple[Any, list[tuple[torch.Tensor, int]]]] = []
        if ranks.size == 1:
            return
        held: dict[str, Any] = {}
        groups: dict[str, Any] = {}
        if reader:
            held = {part.identity(): part for part in self.parts if _can_relay(part, reader)}
            groups = _nccl_groups(ranks, reader.meshes or ()) if held else {}
        claims = [f"{identity}\0{name}" for identity in held for name in ("", *groups)]
        counts = {
            claim: count for claim, (_, count) in zip(claims, ranks.replicas("relay", claims), strict=True)
        }
        # A group serves a tensor if its members are exactly the holders. So all of them pick the same.
        teams = defaultdict(list)
        for identity in sorted(held):
            for name, group in sorted(groups.items()):
                if counts[f"{identity}\0"] == counts[f"{identity}\0{name}"] == group.size():
                    teams[name].append(held[identity])
                    break
        relayed = {id(part) for parts in teams.values() for part in parts}
        self.parts = [part for part in self.parts if id(part) not in relayed]
        for name, parts in sorted(teams.items()):
            self._share_out(groups[name], [share for part in parts for share in _shares(part)])

    def _share_out(self, group: Any, shares: list[TensorPart]) -> None:
        loads, broadcasts = [0] * group.size(), []
        for share in sorted(shares, key=lambda share: -share.tensor.nbytes):
            reader = loads.index(min(loads))
            loads[reader] += share.tensor.nbytes
            broadcasts.append((share.tensor.view(-1).view(torch.uint8), reader))  # NCCL lacks some dtypes.
            if reader == group.rank():
                self.parts.append(share)
        self._broadcasts.append((group, broadcasts))

    def run(self) -> None:
        """Call it once every rank has read its parts."""
        broadcasts, self._broadcasts, self.parts = self._broadcasts, [], []
        for group, tensors in broadcasts:
            self._ranks.broadcast_tensors(group, tensors)
