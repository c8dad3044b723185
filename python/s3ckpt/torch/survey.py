"""Walks a user's state once, and turns it into items."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import InvalidError, UnsupportedError
from ..paths import RESERVED, Coded, Path, join, order
from ..standard_types import is_record
from . import adapting, containers, items, loading, positions, subclasses, third_party
from .markers import PerRank, Scoped, Shard
from .modules import Module, Slot, View
from .objects import Stateful
from .optimizers import Optimizer, is_standard
from .pieces import Box, Pieces, is_dtensor, is_sharded_tensor, local_of, pieces_of
from .reader import Hold
from .tensors import ORDINARY, is_lazy, is_parameter, is_wrapper, needs_pickle

_SCALARS = {bool, int, float, str, bytes, type(None)}
_KNOWN = (torch.Tensor, torch.Generator, PerRank, Scoped, Shard, Pieces, View, adapting.Adapted)


def _is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def _is_plain(value: object) -> bool:
    if type(value) in _SCALARS:
        return True
    if isinstance(value, _KNOWN) or _is_stateful(value):
        return False
    if is_record(type(value)):
        value = vars(value)
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    return not isinstance(value, containers.SEQUENCES) or all(map(_is_plain, value))


def _is_learned(tensor: torch.Tensor) -> bool:
    """Whether an optimizer may hold it, which would not see a new tensor in its place."""
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


class Survey:
    """Calls each object's state_dict once, and changes nothing."""

    def __init__(self, state: Mapping[Any, Any], allow_pickle: bool, for_save: bool = False) -> None:
        """For a save, the pieces of common tensors are not looked at, so `gpus` and `sharded` lack them."""
        self.modules: dict[Path, Module] = {}
        self.optimizers: list[Optimizer] = []
        #: The indices of the CUDA devices that hold any of it.
        self.gpus: set[int] = set()
        #: The tensors of which this rank holds only a part.
        self.sharded: list[Path] = []
        #: The memory that the walk met, which leaves out the state of optimizers.
        self.boxes: list[tuple[Path, Box]] = []
        #: The device meshes of its DTensors, by id.
        self.meshes: dict[int, Any] = {}
        self._labels = positions.Labels()
        self._allow_pickle = allow_pickle
        self._for_save = for_save
        self._walking = True
        #: For each type that has been met, whether it is a DTensor.
        self._is_dtensor: dict[type, bool] = {}
        if not isinstance(state, Mapping):
            raise InvalidError(
                f'the state is a dict, such as {{"model": model}}, not a {type(state).__name__}'
            )
        if RESERVED in state:
            raise InvalidError(f"the key {RESERVED!r} is s3ckpt's own")
        #: As the user gave it, where the root has what the frameworks' objects in it stand for.
        self.state = state
        try:
            with torch.no_grad():
                self.root = self._container(adapting.expanded(state), (), Hold.LOOSE)
        except RecursionError:
            raise UnsupportedError("the state contains itself, or is nested too deeply") from None
        self._walking = False  # Optimizers go on describing their state, which is no parameter's memory.

    def _is_common(self, value: Any) -> bool:
        """Whether it is an ordinary tensor, or a DTensor around one, that a save need not look into yet."""
        kind = type(value)
        if kind in ORDINARY:
            return not (self._allow_pickle and needs_pickle(value))
        if kind not in self._is_dtensor:
            self._is_dtensor[kind] = is_dtensor(value)
        return self._is_dtensor[kind] and type(value._local_tensor) in ORDINARY

    def _are_common(self, fields: dict[Any, Any]) -> bool:
        for key, value in fields.items():
            if not (type(key) is str and key.isidentifier() and self._is_common(value)):
                return False
        return True

    def _item(self, value: Any, path: Path, hold: Hold) -> items.Item:
        if self._for_save and self._is_common(value):
            self._label(value, path, hold)
            return items.Tensor(value, None)
        if type(value) in ORDINARY:
            return self._tensor(value, path, hold)
        try:
            if _is_plain(value):
                return items.Plain(value, hold != Hold.LOOSE)
        except RecursionError:
            if not self._allow_pickle:
                raise
            return items.Plain(value, hold != Hold.LOOSE)
        if isinstance(value, torch.Tensor | Shard):
            return self._tensor(value, path, hold)
        if isinstance(value, Pieces):
            self._note(value.sharded, value.boxes, path)
            return items.Tensor(None, value)
        if isinstance(value, adapting.Adapted):
            return value.item(path, self._item, self._labels.slots)
        if isinstance(value, PerRank):
            return items.OwnCopy(value, self._item(value.value, path, hold))
        if isinstance(value, Scoped):
            if isinstance(containers.key_for(value.scope, path, False), Coded):
                raise UnsupportedError(f"{join(path)} has the scope {value.scope!r}. Use an int or a string")
            return items.Scope(value, self._item(value.value, (*path, value.scope), hold))
        if isinstance(value, torch.nn.Module | View):
            return self._module(value, path)
        if isinstance(value, torch.Generator):
            state = self._state(value.get_state(), path)
            return Stateful(value, state, value.get_state, value.set_state)
        if _is_stateful(value):
            return self._stateful(value, path)
        if is_record(type(value)):
            return items.Record(value, self._container(vars(value), path, hold))
        return self._container(value, path, hold)

    def _container(self, value: Any, path: Path, hold: Hold) -> items.Container:
        if isinstance(value, Mapping):
            third_party.refuse_placeholders(value, path)
            held = {containers.key_for(key, path, self._allow_pickle): item for key, item in value.items()}
            if len(held) != len(value):
                raise UnsupportedError(
                    f"{join(path) or 'the state'} has keys that are stored alike. Use strings"
                )
        else:
            held = dict(enumerate(value))
        # Every rank visits in one order, whatever its own, since state_dict methods may run collectives.
        found = {key: self._item(held[key], (*path, key), hold) for key in sorted(held, key=order)}
        return items.Container(value, {key: found[key] for key in held}, hold != Hold.LOOSE)

    def _state(self, value: Any, path: Path) -> items.Item:
        """A dict's keys become entries even if all are plain, so that they can be missed and renamed."""
        describe = self._container if type(value) is dict else self._item
        return describe(value, path, Hold.INTERNAL)

    def _label(self, value: Any, path: Path, hold: Hold) -> None:
        if hold is Hold.FIXED or not self._walking:
            return
        if is_parameter(value):
            self._labels.slots.setdefault(id(value), [Slot(path[:-1], [str(path[-1])], tuple(value.shape))])
        elif not (isinstance(value, Shard) and is_parameter(value.tensor)):
            self._labels.tensors.append((value, path))

    def _tensor(self, value: Any, path: Path, hold: Hold) -> items.Item:
        where, local = join(path), local_of(value)
        if is_lazy(value):
            return items.Lazy(value, hold)
        self._label(value, path, hold)
        if local is not value:
            self.meshes[id(value.device_mesh)] = value.device_mesh
        if (
            isinstance(value, Shard)
            or is_sharded_tensor(value)
            or (hold == Hold.LOOSE and _is_learned(value))
        ):
            hold = Hold.FIXED
        elif self._allow_pickle and not (is_dtensor(value) or is_wrapper(value)) and needs_pickle(value):
            return items.Plain(value, True)
        item: items.Tensor | items.Subclass
        if is_wrapper(local) and not is_sharded_tensor(value):
            item = items.Subclass(value, subclasses.Parts(value, where), hold)
            self._note(item.parts.frame.sharded, item.parts.boxes(), path)
        else:
            item = items.Tensor(value, pieces_of(value, where), hold)
            self._note(item.pieces.sharded, item.pieces.boxes, path)
        return item

    def _note(self, sharded: bool, boxes: list[Box], path: Path) -> None:
        self.gpus.update([box.tensor.get_device() for box in boxes if box.tensor.is_cuda])
        if self._walking:
            self.boxes += [(path, box) for box in boxes]
        if sharded:
            self.sharded.append(path)

    def _module(self, value: torch.nn.Module | View, path: Path) -> Module:
        module = self.modules[path] = Module(
            value, path, self._item, self._is_common if self._for_save else None
        )
        for identity, slots in module.slots.items():
            self._labels.slots.setdefault(identity, slots)
        for name, child in module.children.items():
            if type(child) is items.Tensor and child.value is None:
                self._note(child.pieces.sharded, child.pieces.boxes, (*path, name))
        return module

    def _stateful(self, value: Any, path: Path) -> items.Item:
        source = third_party.Partitioned(value, path) if third_party.Partitioned.fits(value) else value
        state = source.state_dict()
        if isinstance(value, torch.optim.Optimizer):
            for group in () if self._for_save else getattr(value, "param_groups", ()):
                self.gpus.update([tensor.get_device() for tensor in group["params"] if tensor.is_cuda])
            if not is_standard(value, state):
                described = self._state(state, path)
                return positions.Positional(value, described, [value], self._labels)
            # A cycle would keep every tensor, and its GPU memory, until Python's next collection.
            describe = functools.partial(Survey._state, weakref.proxy(self))
            are_common = functools.partial(Survey._are_common, weakref.proxy(self))
            self.optimizers.append(Optimizer(value, source, state, path, self._labels, describe, are_common))
            return self.optimizers[-1]
        named = type(state) is dict and all(type(key) is str and key for key in state)
        describe_state = self._container if named else self._item
        described = describe_state(state, path, Hold.INTERNAL)
        if positions.has_numbered_parameters(state):
            optimizers = loading.held_by(value, torch.optim.Optimizer)
            return positions.Positional(value, described, optimizers, self._labels)
        return Stateful(value, described, value.state_dict, value.load_state_dict)
