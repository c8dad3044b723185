"""Notices that parameters have changed places in an optimizer whose state goes by their positions."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..paths import Path, join
from .items import Item
from .modules import Slot
from .objects import Stateful
from .pieces import local_of
from .reader import Reader
from .saved import Node
from .writer import Writer

REMEDY = "List them as they were"
MOVED = "keeps state by the positions of its parameters, which are in another order than at the save"


def _address(tensor: Any) -> tuple[int, int] | None:
    local = local_of(tensor)
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout == torch.strided
    return (local.get_device(), local.data_ptr()) if is_plain and local.numel() else None


class Labels:
    """What tells an optimizer's parameters apart. It is complete once the whole state has been surveyed."""

    def __init__(self) -> None:
        #: By the id of the tensor that an optimizer would hold.
        self.slots: dict[int, list[Slot]] = {}
        #: The state's other tensors, which may be a parameter's memory, as after `model.state_dict()`.
        self.tensors: list[tuple[Any, Path]] = []

    def of(self, optimizers: Iterable[Any], *, named: bool = True) -> list[list[str]]:
        """Group by group: each one's name, or else the path of its memory, or else its shape."""
        groups = [group["params"] for each in optimizers for group in getattr(each, "param_groups", ())]
        paths: dict[Any, Path] = {}
        if not all(id(tensor) in self.slots for group in groups for tensor in group):
            paths = {address: path for tensor, path in self.tensors if (address := _address(tensor))}

        def labels(tensor: Any) -> list[str]:
            if names := [slot.names[0] for slot in self.slots.get(id(tensor), ()) if slot.names]:
                return names if named else [""]
            if torch.nn.parameter.is_lazy(tensor):
                return [""]
            return [join(paths.get(_address(tensor), ())) or str(list(tensor.shape))]

        return [[label for tensor in group for label in labels(tensor)] for group in groups]


def check_order(reader: Reader, now: list[list[str]], node: Node, path: Path) -> None:
    then = reader.saved.note(node).get("parameters")
    if then and then != now and sorted(map(str, sum(then, []))) == sorted(sum(now, [])):
        reader.inexact(path, MOVED, REMEDY)


def has_numbered_parameters(state: Any, depth: int = 4) -> bool:
    """Whether an optimizer's state dict, in PyTorch's usual form, is somewhere in this one."""
    if not (depth and isinstance(state, Mapping | list | tuple)):
        return False
    if isinstance(state, Mapping) and isinstance(groups := state.get("param_groups"), list):
        lists = (group.get("params", ()) for group in groups if isinstance(group, Mapping))
        return any(type(key) is int for keys in lists for key in keys)
    items = state.values() if isinstance(state, Mapping) else state
    return any(has_numbered_parameters(item, depth - 1) for item in items)


class Positional(Stateful):
    """An object whose state holds that of optimizers, in a form that does not name their parameters."""

    def __init__(self, value: Any, state: Item, optimizers: list[Any], labels: Labels) -> None:
        super().__init__(value, state, value.state_dict, value.load_state_dict)
        self._optimizers = optimizers
        self._labels = labels

    def save(self, writer: Writer, path: Path) -> None:
        writer.note(join(path), {"parameters": self._labels.of(self._optimizers)})
        super().save(writer, path)

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if node is not None:
            check_order(reader, self._labels.of(self._optimizers), node, path)
        return super().plan(reader, node, path)
