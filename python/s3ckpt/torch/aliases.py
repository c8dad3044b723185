"""Decides what happens where a plan would fill one piece of live memory from two saved tensors."""

import functools
from collections.abc import Iterator

import torch

from ..errors import MismatchError
from ..paths import Path, join
from . import memory
from .pieces import Box
from .reader import Claim, Hold, Phase, Reader
from .tensors import torch_dtype


def _were_so(reader: Reader, first: Claim, second: Claim) -> bool:
    """Whether the two shared memory at the save as they do now, so that their values cannot disagree."""
    ours, theirs = (claim.box.tensor for claim in (first, second))
    identical = memory.view_of(ours) == memory.view_of(theirs) and first.box.offset == second.box.offset
    if first.node is second.node:
        return identical
    then, other = (reader.saved.note(claim.node).get("memory") for claim in (first, second))
    if not (then and other and then[0] == other[0]):
        return False
    entries = [claim.node.entry for claim in (first, second) if claim.node.entry]
    if identical:
        return then == other and entries[0].dtype == entries[1].dtype
    now = [theirs.data_ptr() - ours.data_ptr(), *(list(memory.strides_of(each)) for each in (ours, theirs))]
    return now == [other[1] - then[1], then[2], other[2]]


def _conflicts(reader: Reader) -> Iterator[tuple[Claim, Claim]]:
    """Pairs of claims on the same memory, with the one that holds it more firmly first."""
    claims = reader.claims
    for cluster in memory.clusters([claim.box.tensor for claim in claims]):
        for at, low in enumerate(cluster):
            for high in cluster[at + 1 :]:
                if not memory.ranges_intersect(claims[low].box.tensor, claims[high].box.tensor):
                    break
                first, second = (claims[i] for i in sorted((low, high), key=lambda i: (-claims[i].hold, i)))
                if first.path == second.path or _were_so(reader, first, second):
                    continue
                if memory.overlap(first.box.tensor, second.box.tensor):
                    yield first, second


def _saved_values(reader: Reader, claims: tuple[Claim, ...]) -> list[torch.Tensor]:
    side, found = Reader(reader.saved, torch.device("cpu")), []
    for claim in claims:
        assert claim.node.entry is not None
        dtype = torch_dtype(claim.node.entry.dtype, claim.node.name)
        found.append(torch.empty(claim.box.tensor.shape, dtype=dtype, device="cpu"))
        side.read(claim.node.entry, Box(found[-1], claim.box.offset))
    side.fetch()
    return found


class Aliases:
    """It looks at the first plan, and then settles the second."""

    def __init__(self, first_plan: Reader) -> None:
        #: The tensors that are to get memory of their own.
        self.displaced: set[Path] = set()
        self._clashes: list[tuple[Path, Path]] = []
        self._guarded: list[tuple[Claim, Path]] = []
        self._too_small = [
            claim.path
            for claim in first_plan.claims
            if memory.may_repeat(claim.box.tensor)
            and not memory.can_hold(claim.box.tensor, *_saved_values(first_plan, (claim,)))
        ]
        for first, second in _conflicts(first_plan):
            if first.path in self.displaced or second.path in self.displaced:
                continue
            if second.hold != Hold.FIXED:
                self.displaced.add(second.path)
                if second.hold == Hold.INTERNAL:
                    self._guarded.append((first, second.path))
                continue
            targets = first.box.tensor, second.box.tensor
            if not memory.can_hold_both(targets, _saved_values(first_plan, (first, second))):
                self._clashes.append((first.path, second.path))

    def settle(self, plan: Reader) -> None:
        for path in self._too_small:
            what = "repeats its elements, as after expand, but was saved with different values for them"
            plan.inexact(path, what, "Give it memory of its own with clone")
        for kept, lost in dict.fromkeys(self._clashes):
            plan.inexact(
                lost,
                f"shares memory with {join(kept)}, but the two were saved with different values",
                "Untie them",
            )
        for claim, other in self._guarded:
            before: list[torch.Tensor] = []
            plan.later(claim.path, functools.partial(_remember, claim, before), Phase.COPIES)
            plan.later(claim.path, functools.partial(_check, plan, claim, other, before), Phase.CHECKS)


def _remember(claim: Claim, before: list[torch.Tensor]) -> None:
    before.append(memory.as_bytes(claim.box.tensor).clone())


def _check(plan: Reader, claim: Claim, other: Path, before: list[torch.Tensor]) -> None:
    """An object that was handed a new tensor may still copy it into the memory that it shares."""
    if not torch.equal(before.pop(), memory.as_bytes(claim.box.tensor)):
        what = f"shares memory with {join(other)}, whose loading overwrote it"
        if plan.strict:
            raise MismatchError(f"it {what}. Give each its own tensor")
        plan.warnings[what].append(join(claim.path))
