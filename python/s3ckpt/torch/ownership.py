"""Optimizers that give each parameter to one rank, as distributed Muon does, after a change of world size.

The restore cannot know the new owners, so it lends every rank all the state. At a later save, a copy that its
rank has not updated is stale if another rank has updated its own, and is left out.
"""

import json
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch


def _stamp(state: Any) -> list[Any]:
    """It changes when a step writes to a tensor of the state, or replaces an item."""
    items = state.values() if isinstance(state, Mapping) else [state]
    return [(id(item), item._version if isinstance(item, torch.Tensor) else None) for item in items]


class Loans:
    def __init__(self, optimizer: Any, parameters: list[torch.Tensor]) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._stamps = {id(tensor): self._stamp(tensor) for tensor in parameters}

    def __bool__(self) -> bool:
        return bool(self._stamps)

    def _stamp(self, parameter: torch.Tensor) -> list[Any]:
        return _stamp(getattr(self._optimizer(), "state", {}).get(parameter))

    def is_stale(self, parameter: torch.Tensor) -> bool:
        return self._stamps.get(id(parameter)) == self._stamp(parameter)

    def is_updated(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._stamps and not self.is_stale(parameter)


_loans: "weakref.WeakKeyDictionary[Any, Loans]" = weakref.WeakKeyDictionary()


def lend(optimizer: Any, parameters: list[torch.Tensor]) -> None:
    _loans[optimizer] = Loans(optimizer, parameters)


def loans(optimizer: Any) -> Loans:
    return _loans.get(optimizer) or Loans(optimizer, [])


class Agreement(NamedTuple):
    """What the ranks' optimizers settle among themselves before a save."""

    #: The index of each parameter group of an optimizer, among those of all ranks.
    group_numbers: Mapping[str, int]
    #: The names of the lent state that some rank has updated.
    updated: frozenset[str]

    @staticmethod
    def of(each_rank: list[bytes]) -> "Agreement":
        """Each rank gives the identities of its groups, and the names of the loans that it has updated."""
        numbers: dict[str, int] = {}
        counts: dict[str, int] = defaultdict(int)
        updated: set[str] = set()
        for identities, names in map(json.loads, dict.fromkeys(each_rank)):
            updated.update(names)
            for identity in identities:
                if identity not in numbers:
                    optimizer = identity.rpartition("/")[0]
                    numbers[identity] = counts[optimizer]
                    counts[optimizer] += 1
        return Agreement(numbers, frozenset(updated))
