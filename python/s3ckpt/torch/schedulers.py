"""Keeps schedulers, which know parameter groups only by position, in step with groups that have moved."""

from collections.abc import Sequence
from typing import Any

import torch

from ..paths import Path, join
from . import loading, plain
from .reader import Reader

#: The lists in which PyTorch's schedulers keep one item for each group.
_BY_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}
#: Those that may have as many items by chance.
_BY_PHASE = {"_schedule_phases", "_milestones"}


def _follow(state: Any, sources: Sequence[int], saved_count: int) -> bool:
    """Rearranges the lists that go by group. False if another list might do so too, and would change."""
    items = state.items() if isinstance(state, dict) else enumerate(state)
    followed = True
    for key, value in list(items):
        is_nested = isinstance(value, dict) or key == "_schedulers"
        if is_nested:
            followed &= _follow(value, sources, saved_count)
        elif isinstance(value, list | tuple) and len(value) == saved_count and key not in _BY_PHASE:
            moved = [value[source] for source in sources]
            if key in _BY_GROUP:
                state[key] = moved
            elif len(moved) != len(value) or not all(map(plain.is_same, moved, value)):
                followed = False
    return followed


def _state(optimizer: Any) -> object:
    return getattr(optimizer, "state", optimizer)


def follow_groups(
    reader: Reader, optimizer: Any, path: Path, sources: Sequence[int] | None, count: int
) -> None:
    """Live group i was group `sources[i]` of `count`. It is None if the groups cannot be matched so."""
    if sources == list(range(count)):
        return
    reader.warnings["has its parameter groups in other positions than at the save"].append(join(path))
    for where, holder, state in reader.given.values():
        # A wrapper around an optimizer, or an adapter's twin of one, has the same state.
        held = loading.held_by(holder, torch.optim.Optimizer)
        if not any(found is optimizer or _state(found) is _state(optimizer) for found in held):
            continue
        is_known = isinstance(holder, torch.optim.lr_scheduler.LRScheduler) and isinstance(state, dict)
        if not (sources is not None and is_known and _follow(state, sources, count)):
            what = f"goes by the positions of the parameter groups of {join(path)}, which have changed"
            reader.inexact(where, what, "List the groups as they were at the save")
