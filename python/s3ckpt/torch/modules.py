"""Modules, under the names that they would have with no wrapper around any part of them."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import UninitializedParameter
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ..errors import InvalidError
from ..paths import Path, join
from ..state import Flags
from . import fsdp1
from .items import Item, Tensor
from .pieces import pieces_of
from .reader import Reader
from .saved import Node
from .writer import Writer

_WRAPPER_PARTS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


@dataclass
class Slot:
    """A parameter of the unwrapped model. FSDP1 hands an optimizer several as one tensor."""

    owner: Path
    #: Several if it is tied.
    names: list[str]
    shape: tuple[int, ...]
    slice: fsdp1.FlatSlice | None = None


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPER_PARTS)


def _namer(submodules: list[tuple[str, torch.nn.Module]]) -> Callable[[str], str]:
    """DDP's part is plain "module", which only its position tells from a user's own."""
    replicators = (
        name for name, module in submodules if isinstance(module, DistributedDataParallel | DataParallel)
    )
    prefixes = sorted(
        (_without_wrappers(f"{name}.module") + "." for name in replicators), key=len, reverse=True
    )

    def canonical(name: str) -> str:
        name = _without_wrappers(name)
        for prefix in prefixes:
            if name.startswith(prefix):
                name = prefix.removesuffix("module.") + name.removeprefix(prefix)
        return name

    return canonical


class Module(Item):
    """`describe` makes the item for an entry that is neither a parameter nor a buffer."""

    def __init__(self, module: torch.nn.Module, path: Path, describe: Callable[[Any, Path], Item]) -> None:
        self.module = module
        #: By the id of the tensor that an optimizer would hold.
        self.slots: dict[int, list[Slot]] = defaultdict(list)
        self.children: dict[str, Item] = {}
        submodules = list(module.named_modules(remove_duplicate=False))
        self._units = list(dict.fromkeys(unit for _, unit in submodules if fsdp1.is_unit(unit)))
        # This comes before any look at the parameters, since it makes FSDP2 put its sharded ones back.
        with fsdp1.without_hooks(self._units):
            self._state = module.state_dict()
        canonical = _namer(submodules)
        self._keys = {canonical(key): key for key in self._state}
        if len(self._keys) != len(self._state):
            raise InvalidError(f"{join(path)} has keys that are the same without their wrappers' parts")
        self._add_flattened(submodules, canonical, path)
        flags = self._find_tensors(submodules, canonical, path)
        for name, key in self._keys.items():
            value = self._state[key]
            if name in flags and isinstance(value, torch.Tensor):
                # FSDP1's mixed precision changes the dtype of buffers at the first forward pass.
                cast = bool(self._units) and Flags.MAY_DIFFER in flags[name]
                self.children[name] = Tensor(
                    value, pieces_of(value, join((*path, name))), flags[name], cast=cast
                )
            else:
                self.children[name] = describe(value, (*path, name))

    def _add_flattened(
        self, submodules: list[tuple[str, torch.nn.Module]], canonical: Callable[[str], str], path: Path
    ) -> None:
        prefixes = defaultdict(list)
        for prefix, submodule in submodules:
            prefixes[submodule].append(prefix)
        for unit in self._units:
            self._keys = {name: key for name, key in self._keys.items() if not name.endswith("_flat_param")}
            for original in fsdp1.originals(unit, join(path)):
                places = (
                    f"{prefix}.{name}" for holder, name in original.places for prefix in prefixes[holder]
                )
                names = list(dict.fromkeys(map(canonical, places)))
                self.slots[id(original.optimized)].append(
                    Slot(path, names, original.pieces.shape, original.slice)
                )
                for name in names:
                    self._keys.pop(name, None)
                    self.children[name] = Tensor(None, original.pieces, Flags.MUST_MATCH)

    def _find_tensors(
        self, submodules: list[tuple[str, torch.nn.Module]], canonical: Callable[[str], str], path: Path
    ) -> dict[str, Flags]:
        """Gives the parameters their slots, and returns the flags of parameters and buffers by name."""
        flags = {}
        for prefix, submodule in submodules:
            for attribute in submodule._buffers:
                flags[canonical(f"{prefix}.{attribute}")] = Flags.MAY_DIFFER | Flags.CAPTURE_NOW
            for attribute, parameter in submodule._parameters.items():
                name = canonical(f"{prefix}.{attribute}")
                if parameter is None or name in self.children:
                    continue
                if attribute == "_flat_param":
                    if id(parameter) in self.slots:
                        continue
                    raise InvalidError(
                        f"{join(path)} is inside FullyShardedDataParallel. Pass the wrapper itself"
                    )
                flags[name] = Flags.MUST_MATCH
                if not self.slots[id(parameter)]:
                    shape = () if isinstance(parameter, UninitializedParameter) else tuple(parameter.shape)
                    self.slots[id(parameter)].append(Slot(path, [], shape))
                self.slots[id(parameter)][0].names.append(name)
        return flags

    def save(self, writer: Writer, path: Path) -> None:
        if not self.children:
            writer.container(path, "dict")
        for name, child in self.children.items():
            child.save(writer, (*path, name))

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        saved = dict(reader.children(node))
        for slots in self.slots.values():
            for slot in slots:
                # A file from elsewhere may hold a tied weight under only one of its names.
                if present := next((saved[name] for name in slot.names if name in saved), None):
                    saved.update({name: saved.get(name, present) for name in slot.names})
        planned = {
            name: child.plan(reader, saved.get(name), (*path, name)) for name, child in self.children.items()
        }
        reader.claim(node)
        if node is not None and not node.foreign:
            reader.later(functools.partial(self._load, planned))
        return self.module

    def _load(self, planned: dict[str, Any]) -> None:
        """The tensors are already in place. This is for hooks, extra state, and copies handed out."""
        state = copy.copy(self._state)
        state.clear()
        state.update({key: planned[name] for name, key in self._keys.items()})
        if not self._units:
            self.module.load_state_dict(state)
            return
        for unit in self._units:
            fsdp1.drop_gathered(unit)
        with fsdp1.without_hooks(self._units):
            self.module.load_state_dict(state, strict=False)
