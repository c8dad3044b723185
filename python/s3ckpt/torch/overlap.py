"""Finds the GPU memory that only an optimizer's step changes, which may be copied during the next passes."""

import bisect
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import InvalidError
from . import memory
from .tensors import ORDINARY

#: An optimizer's tensors are watched between so many of its steps, and overlap a save after the first gap.
_GAPS_WATCHED = 3

#: A tensor of an optimizer's, and one with elements of its own: the same, or one inside it.
_Pair = tuple[torch.Tensor, torch.Tensor]


def _leaves(tensor: Any) -> Iterator[torch.Tensor]:
    if type(tensor) in ORDINARY:
        yield tensor
    elif isinstance(tensor, torch.Tensor) and hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _leaves(getattr(tensor, name))


def _parameters(optimizer: Any) -> list[Any]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _tensors_of(optimizer: Any) -> list[_Pair]:
    held = _parameters(optimizer)
    held += [item for state in optimizer.state.values() if isinstance(state, dict) for item in state.values()]
    pairs = []
    for tensor in held:
        local = getattr(tensor, "_local_tensor", tensor)
        if type(local) in ORDINARY:
            pairs.append((tensor, local))
        else:
            pairs += [(tensor, leaf) for leaf in _leaves(local)]
    return [pair for pair in pairs if pair[1].is_cuda and not pair[1].is_inference()]


def _version(pair: _Pair) -> int:
    """PyTorch raises it with every change in place that it sees."""
    return int(pair[0]._version + pair[1]._version)


@dataclass
class _Habits:
    gaps: int = 0
    #: The versions of its tensors when its last step ended, by their ids.
    versions: dict[int, int] | None = None
    #: The ids of its tensors that something other than a step has changed.
    restless: set[int] = field(default_factory=set)
    #: The ids of its parameters that had a gradient at its last step. Someone else may update the rest.
    updated: set[int] = field(default_factory=set)
    captured: bool = False

    def allow_overlap(self, optimizer: Any) -> bool:
        """A graph's replay runs no hook, and a schedule-free optimizer's `train` follows a save at once."""
        capturable = any(group.get("capturable") for group in optimizer.param_groups)
        return self.gaps > 0 and not (self.captured or capturable or hasattr(optimizer, "eval"))


class Steps:
    """What has been seen of the optimizers whose steps pass PyTorch's hooks."""

    def __init__(self) -> None:
        self._habits: weakref.WeakKeyDictionary[Any, _Habits] = weakref.WeakKeyDictionary()

    def before(self, optimizer: Any, capturing: bool) -> None:
        habits = self._habits.setdefault(optimizer, _Habits())
        habits.captured |= capturing
        versions, habits.versions = habits.versions, None
        if versions is not None:
            now = {id(pair[1]): _version(pair) for pair in _tensors_of(optimizer)}
            habits.restless.update(key for key, version in now.items() if versions.get(key) != version)
            habits.gaps += 1

    def after(self, optimizer: Any) -> None:
        if not (habits := self._habits.get(optimizer)):
            return
        habits.updated = {id(each) for each in _parameters(optimizer) if each.grad is not None}
        if habits.gaps < _GAPS_WATCHED:
            habits.versions = {id(pair[1]): _version(pair) for pair in _tensors_of(optimizer)}

    def excuse(self) -> None:
        """Changes since the last steps say nothing of the trainer's habits, as after a restore."""
        for habits in self._habits.values():
            habits.versions = None

    def watch(self) -> "Watch":
        steady, others = [], set()
        for optimizer, habits in list(self._habits.items()):
            pairs = _tensors_of(optimizer)
            if habits.allow_overlap(optimizer):
                idle = set(map(id, _parameters(optimizer))) - habits.updated
                steady += [(pair, habits) for pair in pairs if id(pair[0]) not in idle]
                others |= habits.restless
            else:
                others.update(id(leaf) for _, leaf in pairs)
        return Watch([each for each in steady if id(each[0][1]) not in others])


class Watch:
    """The memory that one save copies late. It must not change before the fence."""

    def __init__(self, steady: list[tuple[_Pair, _Habits]]) -> None:
        self._by_start = {
            leaf.data_ptr(): (leaf.nbytes, pair, habits)
            for pair, habits in steady
            if (leaf := pair[1]).layout is torch.strided and memory.length(leaf) == leaf.nbytes
        }
        self._starts = sorted(self._by_start)
        self._late: list[tuple[_Pair, int, torch.UntypedStorage, int, _Habits]] = []
        self._lock = threading.Lock()
        self._changed: list[str] = []

    def may_wait(self, address: int, length: int) -> bool:
        start = address
        if start not in self._by_start:
            if not (at := bisect.bisect(self._starts, address)):
                return False
            start = self._starts[at - 1]
        size, pair, habits = self._by_start[start]
        if address + length > start + size:
            return False
        storage = pair[1].untyped_storage()  # Resizing it frees its memory, and raises no version.
        self._late.append((pair, _version(pair), storage, storage.data_ptr(), habits))
        return True

    def end(self) -> None:
        """Compares the versions, once: at the fence, or when the library has read everything."""
        with self._lock:
            late, self._late, self._by_start = self._late, [], {}
            for pair, version, storage, address, habits in late:
                if _version(pair) != version or storage.data_ptr() != address:
                    habits.restless.add(id(pair[1]))
                    self._changed.append(f"{pair[0].dtype}{list(pair[0].shape)}")

    def confirm(self) -> None:
        self.end()
        if self._changed:
            raise InvalidError(
                f"{len(self._changed)} of an optimizer's tensors, such as one of {self._changed[0]}, changed "
                "between the save and the next step, so the copy may be wrong. Call fence() before such a "
                "change, or turn overlap off. Later saves copy these tensors at once"
            )
