"""Modules, under the names that they would have with no wrapper around any part of them."""

import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ..errors import InvalidError
from ..paths import Path, join
from ..state import Flags
from . import compare, creating, fsdp1, rehearsal, third_party
from .items import Item, Lazy, Subclass, Tensor
from .objects import check_taken, is_first_visit, report_changes
from .reader import Hold, Phase, Reader
from .saved import Node
from .tensors import is_lazy, torch_dtype
from .writer import SMALL_BYTES, Writer

#: Makes the item for a value at a path, with this hold on its memory.
Describe = Callable[[Any, Path, Hold], Item]

_WRAPPER_PARTS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_REPLICATORS = (DistributedDataParallel, DataParallel)


@dataclass(slots=True)
class Slot:
    """A parameter of the unwrapped model. FSDP1 hands an optimizer several as one tensor."""

    owner: Path
    #: Several if it is tied.
    names: list[str]
    shape: tuple[int, ...]
    slice: fsdp1.FlatSlice | None = None
    #: The submodule and the attribute that hold it, where a load may put a new parameter.
    place: tuple[torch.nn.Module, str] | None = None


@dataclass(eq=False)
class View:
    """A module as a framework's adapter has it stored."""

    module: torch.nn.Module
    #: Gives an entry's stored name, and says whether an entry of that name is stored.
    rename: Callable[[str], str] = str
    keeps: Callable[[str], bool] = lambda _name: True
    #: The files that describe it, if they are not a Hugging Face model's config.
    files: Mapping[str, bytes] | None = None
    #: Parameters whose data, or whose stand-in for the optimizer, is not where PyTorch has it.
    originals: Sequence[fsdp1.Original] = ()
    #: Runs once the weights have been restored.
    loaded: Callable[[], object] = lambda: None
    #: What the first release put before each name.
    former_prefix: str = ""


@functools.lru_cache(1 << 14)
def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPER_PARTS)


def namer(
    submodules: list[tuple[str, torch.nn.Module]], rename: Callable[[str], str] = str
) -> Callable[[str], str]:
    """DDP's part is plain "module", which only its position tells from a user's own."""
    replicators = (name for name, module in submodules if isinstance(module, _REPLICATORS))
    prefixes = sorted(
        (_without_wrappers(f"{name}.module") + "." for name in replicators), key=len, reverse=True
    )

    def canonical(name: str) -> str:
        name = _without_wrappers(name)
        for prefix in prefixes:
            if name.startswith(prefix):
                name = prefix.removesuffix("module.") + name.removeprefix(prefix)
        return rename(name)

    return canonical if prefixes or rename is not str else _without_wrappers


class Module(Item):
    goes_first = True

    def __init__(
        self,
        value: torch.nn.Module | View,
        path: Path,
        describe: Describe,
        is_common: Callable[[Any], bool] | None = None,
    ) -> None:
        """A save gives `is_common`, which tells the tensors that it need not look into yet."""
        self.view = view = value if isinstance(value, View) else View(value)
        self.module = module = view.module
        self._value = value
        #: By the id of the tensor that an optimizer would hold.
        self.slots: dict[int, list[Slot]] = defaultdict(list)
        self.children: dict[str, Item] = {}
        #: The parameters and buffers, by name.
        self._own: dict[str, Any] = {}
        submodules = list(module.named_modules(remove_duplicate=False))
        one_of_each_class = {type(each): each for _, each in submodules}.values()
        third_party.refuse_engines(one_of_each_class, path)
        unit_classes = {type(each) for each in one_of_each_class if fsdp1.is_unit(each)}
        self._units = list(dict.fromkeys(unit for _, unit in submodules if type(unit) in unit_classes))
        # This comes before any look at the parameters, since it makes FSDP2 put its sharded ones back.
        # Detaching a DTensor costs more than all else that a save does with it.
        keeps_vars = (
            is_common is not None and not self._units and _only_detaches(submodules, one_of_each_class)
        )
        with fsdp1.without_hooks(self._units):
            self._state = module.state_dict(keep_vars=True) if keeps_vars else module.state_dict()
        self._canonical = canonical = namer(submodules, view.rename)
        self._prefixes = [prefix for prefix, _ in submodules]
        self._keys = {canonical(key): key for key in self._state}
        if len(self._keys) != len(self._state):
            raise InvalidError(f"{join(path)} has keys that are the same without their wrappers' parts")
        self._add_flattened(submodules, canonical, path)
        flags = self._find_tensors(submodules, canonical, path)
        third_party.refuse_placeholders(self._own, path)
        self._keys = {name: key for name, key in self._keys.items() if view.keeps(name)}
        self.children = {name: child for name, child in self.children.items() if view.keeps(name)}
        for name, key in self._keys.items():
            hold = Hold.FIXED if name in flags else Hold.INTERNAL
            entry, attached = self._state[key], keeps_vars and name in flags
            if attached and is_common and not is_common(entry):
                entry, attached = entry.detach(), False
            self.children[name] = child = describe(entry, (*path, name), hold)
            if attached and type(child) is Tensor:
                child.detach = True
            if flags.get(name) and isinstance(child, Tensor | Subclass):
                child.flags = flags[name]
                if isinstance(child, Tensor):
                    # FSDP1's mixed precision changes the dtype of buffers at the first forward pass.
                    child.cast = bool(self._units)

    def _add_flattened(
        self, submodules: list[tuple[str, torch.nn.Module]], canonical: Callable[[str], str], path: Path
    ) -> None:
        prefixes = defaultdict(list)
        for prefix, submodule in submodules if self._units or self.view.originals else ():
            prefixes[submodule].append(prefix)
        originals: Iterable[fsdp1.Original] = self.view.originals
        if self._units:
            self._keys = {name: key for name, key in self._keys.items() if not name.endswith("_flat_param")}
            originals = (each for unit in self._units for each in fsdp1.originals(unit, join(path)))
        for original in originals:
            places = (f"{prefix}.{name}" for holder, name in original.places for prefix in prefixes[holder])
            names = list(dict.fromkeys(map(canonical, places)))
            self.slots[id(original.optimized)].append(Slot(path, names, original.shape, original.slice))
            if original.pieces:
                for name in names:
                    self._keys.pop(name, None)
                    self.children[name] = Tensor(None, original.pieces)

    def _find_tensors(
        self, submodules: list[tuple[str, torch.nn.Module]], canonical: Callable[[str], str], path: Path
    ) -> dict[str, Flags]:
        """Gives the parameters their slots, and returns the flags of parameters and buffers by name."""
        flags = {}
        for prefix, submodule in submodules:
            for attribute, buffer in submodule._buffers.items():
                name = canonical(f"{prefix}.{attribute}")
                flags[name], self._own[name] = Flags.MAY_DIFFER, buffer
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
                flags[name], self._own[name] = Flags.NONE, parameter
                if not (slots := self.slots[id(parameter)]):
                    shape = () if is_lazy(parameter) else tuple(parameter.shape)
                    slots.append(Slot(path, [], shape, None, (submodule, attribute)))
                slots[0].names.append(name)
        return flags

    def save(self, writer: Writer, path: Path) -> None:
        writer.object(path, self.module)
        writer.branch(path, None if self.children else "dict")
        for name, child in self.children.items():
            child.save(writer, (*path, name))

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if node is not None and not is_first_visit(reader, self.module, node, path):
            return self._value
        saved = {str(name): child for name, child in reader.children(node).items()}
        if self.view.former_prefix and saved.keys().isdisjoint(self.children):
            saved = {name.removeprefix(self.view.former_prefix): child for name, child in saved.items()}
        for slots in self.slots.values():
            for slot in slots:
                # A file from elsewhere may hold a tied weight under only one of its names.
                if present := next((saved[name] for name in slot.names if name in saved), None):
                    saved.update({name: saved.get(name, present) for name in slot.names})
        reader.weights.update({(*path, name): child for name, child in saved.items()})
        handed, dropped = self._left_to_the_module(reader, saved)
        planned = {}
        with reader.placing(linked=True):
            for name, child in self.children.items():
                if name not in handed and name not in dropped:
                    planned[name] = child.plan(reader, saved.get(name), (*path, name))
        with reader.placing(device=self._device(reader)):
            planned |= {name: creating.create(reader, saved[name], (*path, name)) for name in handed}
        reader.expect(node, in_module=True)
        if node is not None and not node.foreign:
            load = functools.partial(self._load, reader, path, planned, bool(handed or dropped))
            reader.later(path, load, Phase.MODULES)
            reader.later(path, self.view.loaded, Phase.MODULES)
        return self._value

    def _device(self, reader: Reader) -> torch.device:
        tensors = (value for value in self._state.values() if isinstance(value, torch.Tensor))
        return next((tensor.device for tensor in tensors), reader.place.device)

    def _key(self, name: str) -> str:
        """The key that load_state_dict takes for an entry, which the module may not have yet."""
        if name in self._keys:
            return self._keys[name]
        pairs = ((self._canonical(f"{prefix}.x")[:-1], prefix) for prefix in reversed(self._prefixes))
        start, prefix = max(
            (pair for pair in pairs if name.startswith(pair[0])), key=lambda pair: len(pair[0])
        )
        return f"{prefix}.{name.removeprefix(start)}".lstrip(".").replace("_checkpoint_wrapped_module.", "")

    def _left_to_the_module(self, reader: Reader, saved: dict[str, Node]) -> tuple[list[str], list[str]]:
        """Where names or shapes do not fit, finds out whether the module's own loading mends that.

        It returns the saved entries to hand over as they are, and the live ones that need no saved entry.
        """
        absent = [name for name in self.children if name not in saved]
        misfits = [name for name in saved if name in self._own and self._is_misfit(reader, name, saved[name])]
        extra = [name for name, node in saved.items() if name not in self.children and reader.is_unused(node)]
        reader.wants_findings |= bool(misfits)
        if reader.findings is None or self._units or not (misfits or extra):
            return [], []
        outcome = self._rehearse(reader, saved, [*misfits, *extra], absent)
        if outcome is None:
            return [], []
        after = {self._canonical(key): value for key, value in outcome.state.items()}
        missing, refused = ({*map(self._canonical, keys)} for keys in (outcome.missing, outcome.unexpected))
        dropped = [name for name in absent if name not in missing and not self._is_sharded(name)]
        # An entry that loading takes must show up again, under its own name or in the place of an absent one.
        handed = [name for name in misfits if _has_form(reader, after.get(name), saved[name])]
        taken = [name for name in extra if name not in refused and (name in after or dropped)]
        return handed + taken, dropped if taken else []

    def _is_sharded(self, name: str) -> bool:
        child = self.children[name]
        return isinstance(child, Tensor) and child.pieces.sharded

    def _is_misfit(self, reader: Reader, name: str, node: Node) -> bool:
        child = self.children.get(name)
        if node.foreign or node.subclass or not node.is_tensor or child is None or self._is_sharded(name):
            return False
        return isinstance(child, Lazy) or (isinstance(child, Tensor) and bool(child.misfit(reader, node)))

    def _rehearse(
        self, reader: Reader, saved: dict[str, Node], odd: list[str], absent: list[str]
    ) -> rehearsal.Outcome | None:
        """A hook may look at small entries beside the odd ones, so those are real. The rest are zeros."""
        holders = {name.rpartition(".")[0] for name in (*odd, *absent)}
        names = [name for name in (*self._keys, *odd) if name in saved and not name.endswith("_extra_state")]
        state, real = self._new_state(), []
        for name in names:
            entry = saved[name].entry if saved[name].is_tensor else None
            if name.rpartition(".")[0] in holders and (entry is None or entry.bytes <= SMALL_BYTES):
                real += [] if saved[name].foreign else [name]
            elif entry:
                zero = torch.zeros((), dtype=torch_dtype(entry.dtype, entry.name), device="cpu")
                state[self._key(name)] = zero.expand(reader.saved.shape(entry))
        state.update(
            zip(map(self._key, real), creating.peek(reader.saved, [saved[n] for n in real]), strict=True)
        )
        return rehearsal.rehearse(self.module, state, lambda at: self._canonical(f"{at}.x")[:-2] in holders)

    def _new_state(self) -> Any:
        """An empty state dict that has the versions of the submodules, which their loading asks for."""
        state = copy.copy(self._state)
        state.clear()
        return state

    def _load(self, reader: Reader, path: Path, planned: dict[str, Any], reshapes: bool) -> None:
        """Parameters and buffers are already in place. This is for hooks, extra state and other entries."""
        state = self._new_state()
        for name, value in planned.items():
            # Copying a subclass onto itself may quantize it again, and FSDP1 has no key for its parameters.
            in_place = isinstance(self.children.get(name), Subclass) and self._is_own_memory(name)
            if not in_place and (name in self._keys or name not in self.children):
                state[self._key(name)] = value
        hooked = tuple(self._canonical(f"{at}.x")[:-1] for at in _hooked(self.module))
        given = {
            name: compare.snapshot(value, compare.digest)
            for name, value in (() if self._units else planned.items())
            if not self._is_in_place(name, value) or (name.startswith(hooked) and name in self._own)
        }
        before = {
            name: compare.snapshot(self._state[self._keys[name]]) for name in given if name in self._keys
        }
        third_party.load_quantization(self.module, state)
        for unit in self._units:
            fsdp1.drop_gathered(unit)
        takes_strict = "strict" in inspect.signature(self.module.load_state_dict).parameters
        with fsdp1.without_hooks(self._units):
            self.module.load_state_dict(state, **({"strict": False} if takes_strict else {}))
        if not given:
            return
        now = {self._canonical(key): value for key, value in self.module.state_dict().items()}
        tensors, extra = {}, {}
        for name, value in given.items():
            saved = planned[name]
            if reshapes and name not in now:
                continue  # A hook that renames an entry leaves nothing to compare.
            if not isinstance(saved, torch.Tensor):
                extra[name] = value
            elif name.endswith("_extra_state"):
                # It may be a pickle, as Transformer Engine's is, whose bytes need not repeat.
                report_changes(reader, path, compare.differences({name: value}, now), lenient=True)
            else:
                dtype = getattr(now.get(name), "dtype", saved.dtype)
                tensors[name] = saved.to(dtype) if reader.cast and dtype != saved.dtype else value
        report_changes(reader, path, compare.differences(tensors, now))
        check_taken(reader, path, extra, before, {name: now[name] for name in extra if name in now})

    def _is_own_memory(self, name: str) -> bool:
        """Whether the entry of the state dict is the parameter's own memory, and not a copy."""
        child, own = self.children[name], self._own.get(name)
        return (
            isinstance(child, Tensor | Subclass)
            and own is not None
            and compare.is_same_memory(child.value, own)
        )

    def _is_in_place(self, name: str, value: Any) -> bool:
        """Anything else reaches the module only if load_state_dict takes it."""
        child = self.children.get(name)
        if isinstance(child, Tensor) and child.value is None:
            return True  # It lies in a flat partition, and the module shows only a placeholder.
        return value is getattr(child, "value", None) and self._is_own_memory(name)


def _only_detaches(submodules: list[tuple[str, torch.nn.Module]], kinds: Iterable[torch.nn.Module]) -> bool:
    """Whether state_dict runs no code that could tell a parameter from its detached tensor."""
    methods = ("state_dict", "_save_to_state_dict")
    if any(
        getattr(type(each), name) is not getattr(torch.nn.Module, name) for each in kinds for name in methods
    ):
        return False
    for _, each in submodules:
        if not vars(each).keys().isdisjoint(methods):
            return False
        for hook in each._state_dict_hooks.values():
            if not str(getattr(hook, "__module__", "")).endswith("_checkpoint.checkpoint_wrapper"):
                return False
    return True


def _hooked(module: torch.nn.Module) -> Iterator[str]:
    """The prefixes of the submodules whose loading runs other code than PyTorch's own."""
    for prefix, each in module.named_modules():
        hooks = (*each._load_state_dict_pre_hooks.values(), *each._load_state_dict_post_hooks.values())
        code = (
            *(getattr(hook, "hook", hook) for hook in hooks),
            each._load_from_state_dict,
            each.load_state_dict,
        )
        if not all(str(getattr(function, "__module__", "")).startswith("torch.") for function in code):
            yield prefix


def _has_form(reader: Reader, tensor: Any, node: Node) -> bool:
    entry = node.entry
    if entry is None or not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return False
    return tuple(tensor.shape) == entry.shape and (
        reader.cast or tensor.dtype == torch_dtype(entry.dtype, entry.name)
    )
