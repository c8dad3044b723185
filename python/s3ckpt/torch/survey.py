"""Walks a user's state once, and turns it into items."""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..errors import InvalidError, UnsupportedError
from ..paths import RESERVED, Key, Path, join, order
from ..state import Flags
from . import items
from .markers import PerRank, Scoped, Shard
from .modules import Module, Slot
from .optimizers import Optimizer
from .pieces import pieces_of

_SCALARS = {bool, int, float, str, bytes, type(None)}


def _is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def _is_plain(value: object) -> bool:
    if type(value) in _SCALARS:
        return True
    if isinstance(value, torch.Tensor | torch.Generator | PerRank | Scoped | Shard) or _is_stateful(value):
        return False
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    return not isinstance(value, list | tuple) or all(map(_is_plain, value))


def _sorted_keys(keys: Iterable[Any], path: Path) -> list[Key]:
    """Every rank visits in this order, whatever its own, since state_dict methods may run collectives."""
    for key in keys:
        if type(key) not in (str, int) or key == "":
            raise UnsupportedError(
                f"{join(path) or 'the state'} has the key {key!r}. Beside tensors and objects, a key is an "
                "int or a string that is not empty"
            )
    return sorted(keys, key=order)


class Survey:
    """Calls each object's state_dict once, and changes nothing."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self.modules: dict[Path, Module] = {}
        self.optimizers: list[Optimizer] = []
        #: The indices of the CUDA devices that hold any of it.
        self.gpus: set[int] = set()
        #: The tensors of which this rank holds only a part.
        self.sharded: list[Path] = []
        self._slots: dict[int, list[Slot]] = {}
        if not isinstance(state, Mapping):
            raise InvalidError(
                f'the state is a dict, such as {{"model": model}}, not a {type(state).__name__}'
            )
        if RESERVED in state:
            raise InvalidError(f"the key {RESERVED!r} is s3ckpt's own")
        try:
            with torch.no_grad():
                self.root = self._dict(state, (), Flags.CAPTURE_NOW, False)
        except RecursionError:
            raise UnsupportedError("the state contains itself, or is nested too deeply") from None

    def _item(
        self, value: Any, path: Path, flags: Flags = Flags.CAPTURE_NOW, internal: bool = True
    ) -> items.Item:
        if _is_plain(value):
            return items.Plain(value, internal)
        if isinstance(value, torch.Tensor | Shard):
            return self._tensor(value, path, flags, internal)
        if isinstance(value, PerRank):
            return items.OwnCopy(value, self._item(value.value, path, flags, internal))
        if isinstance(value, Scoped):
            (scope,) = _sorted_keys([value.scope], path)
            return items.Scope(value, self._item(value.value, (*path, scope), flags, internal))
        if isinstance(value, torch.nn.Module):
            return self._module(value, path)
        if isinstance(value, torch.Generator):
            return items.Stateful(value, self._item(value.get_state(), path), value.set_state)
        if _is_stateful(value):
            return self._stateful(value, path)
        if isinstance(value, Mapping):
            return self._dict(value, path, flags, internal)
        children = [self._item(item, (*path, index), flags, internal) for index, item in enumerate(value)]
        return items.Sequence(value, children, internal)

    def _dict(self, value: Any, path: Path, flags: Flags, internal: bool) -> items.Dict:
        children = {
            key: self._item(value[key], (*path, key), flags, internal) for key in _sorted_keys(value, path)
        }
        return items.Dict(value, children, internal)

    def _tensor(self, value: Any, path: Path, flags: Flags, internal: bool) -> items.Item:
        pieces = pieces_of(value, join(path))
        tensor = value.tensor if isinstance(value, Shard) else value
        if isinstance(tensor, torch.nn.Parameter):
            flags = Flags.MUST_MATCH
            if tensor is value:
                self._slots.setdefault(id(value), [Slot(path[:-1], [str(path[-1])], pieces.shape)])
        return self._noted(items.Tensor(value, pieces, flags, internal), path)

    def _noted(self, item: items.Item, path: Path) -> items.Item:
        if isinstance(item, items.Tensor):
            self.gpus.update(box.tensor.get_device() for box in item.pieces.boxes if box.tensor.is_cuda)
            if item.pieces.sharded:
                self.sharded.append(path)
        return item

    def _module(self, value: torch.nn.Module, path: Path) -> Module:
        module = self.modules[path] = Module(value, path, self._item)
        for identity, slots in module.slots.items():
            self._slots.setdefault(identity, slots)
        for name, child in module.children.items():
            self._noted(child, (*path, name))
        return module

    def _stateful(self, value: Any, path: Path) -> items.Item:
        state = value.state_dict()
        if isinstance(value, torch.optim.Optimizer) and {"state", "param_groups"} <= set(state):
            tensors = (tensor for group in value.param_groups for tensor in group["params"])
            self.gpus.update(tensor.device.index for tensor in tensors if tensor.is_cuda)
            # A cycle would keep every tensor, and its GPU memory, until Python's next collection.
            describe = functools.partial(Survey._item, weakref.proxy(self))
            self.optimizers.append(Optimizer(value, state, path, self._slots, describe))
            return self.optimizers[-1]
        # Its own keys become entries even if all are plain, so that they can be missed and renamed.
        named = type(state) is dict and all(type(key) is str and key for key in state)
        inner = self._dict(state, path, Flags.CAPTURE_NOW, True) if named else self._item(state, path)
        return items.Stateful(value, inner, value.load_state_dict)
