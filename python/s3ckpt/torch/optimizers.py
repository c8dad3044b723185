"""Optimizers, with their state under the names of their parameters, sharded as those are."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..job import log
from ..paths import Key, Path, join
from ..state import Flags
from .items import Item
from .modules import Slot
from .pieces import Pieces, is_dtensor, pieces_of
from .ranks import fingerprint
from .reader import Reader
from .saved import Node
from .tensors import torch_dtype
from .writer import Writer

#: Where state that belongs to no parameter goes.
_SHARED = "shared_state"


class _Held(NamedTuple):
    """A tensor that the optimizer updates, with its index in the optimizer's state dict."""

    tensor: torch.Tensor
    number: int
    slots: list[Slot]


def _key(optimizer: Path, owner: Path, name: Key) -> str:
    """Parameters of the "model" beside the optimizer go by their own names, others by their whole paths."""
    beside = owner[: len(optimizer) - 1] == optimizer[:-1]
    within = owner[len(optimizer) - 1 :] if beside else owner
    return str(name) if within == ("model",) else ".".join(map(str, (*within, name)))


def _pieces(slot: Slot, tensor: torch.Tensor, where: str) -> Pieces:
    if slot.slice and tuple(tensor.shape) == (slot.slice.flat_length,):
        return slot.slice.cut(tensor, where)
    return pieces_of(tensor, where)


class Optimizer(Item):
    """`slots` is complete only once the whole state has been surveyed."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        packed: dict[str, Any],
        path: Path,
        slots: Mapping[int, list[Slot]],
        describe: Callable[[Any, Path, Flags], Item],
    ) -> None:
        self.optimizer = optimizer
        self._packed = packed
        self._path = path
        self._slots = slots
        self._describe = describe

    @functools.cached_property
    def _groups(self) -> list[list[_Held]]:
        return [
            [
                _Held(tensor, number, self._slots.get(id(tensor)) or [Slot((), [], tuple(tensor.shape))])
                for tensor, number in zip(live["params"], packed["params"], strict=True)
            ]
            for live, packed in zip(self.optimizer.param_groups, self._packed["param_groups"], strict=True)
        ]

    def _key(self, held: _Held, slot: Slot) -> Key:
        """A parameter that is nowhere else in the state has only its position to go by."""
        return _key(self._path, slot.owner, slot.names[0]) if slot.names else held.number

    def _keys(self, group: list[_Held]) -> list[Key]:
        return [self._key(held, slot) for held in group for slot in held.slots]

    def group_identities(self) -> list[str]:
        """They tell a group from those of other pipeline stages, whose optimizers have the same name."""
        prints = (
            fingerprint(repr((index, self._keys(group)))).hex() for index, group in enumerate(self._groups)
        )
        return [f"{join(self._path)}/{digits}" for digits in prints]

    def save(self, writer: Writer, path: Path) -> None:
        writer.container((*path, "state"), "dict")
        writer.container((*path, "param_groups"), "list")
        shared = dict(self._packed["state"])
        for group, packed, identity in zip(
            self._groups, self._packed["param_groups"], self.group_identities(), strict=True
        ):
            for key, value in (packed | {"params": self._keys(group)}).items():
                if key != "param_names":
                    where = (*path, "param_groups", writer.group_numbers[identity], key)
                    self._describe(value, where, Flags.CAPTURE_NOW).save(writer, where)
            for held in group:
                self._save_state(writer, held, shared.pop(held.number, {}), path)
        rest = {key: value for key, value in self._packed.items() if key not in ("state", "param_groups")}
        for key, value in (rest | ({_SHARED: shared} if shared else {})).items():
            self._describe(value, (*path, key), Flags.CAPTURE_NOW).save(writer, (*path, key))

    def _save_state(self, writer: Writer, held: _Held, state: dict[Key, Any], path: Path) -> None:
        for slot in held.slots:
            for key, value in state.items():
                where = (*path, "state", self._key(held, slot), key)
                if isinstance(value, torch.Tensor):
                    writer.tensor(where, _pieces(slot, value, join(where)), Flags.MUST_MATCH)
                else:
                    self._describe(value, where, Flags.MUST_MATCH).save(writer, where)

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if not reader.has(node, path) or node is None:
            return self.optimizer
        saved = reader.children(node)
        if not reader.has(saved.get("param_groups"), (*path, "param_groups")):
            return self.optimizer
        groups = [
            reader.create(group, group.origin) for group in reader.children(saved["param_groups"]).values()
        ]
        if not all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups):
            reader.problems.append(f"{join(path)} is an optimizer, but was not saved as one")
            return self.optimizer
        group_of = {key: group for group in groups for key in group["params"]}
        states = reader.children_like(saved.get("state"), group_of)
        state_of = {key if type(key) is int else child.origin[-1]: child for key, child in states.items()}

        rest = {
            key: reader.create(child, (*path, key))
            for key, child in saved.items()
            if key not in ("state", "param_groups")
        }
        packed = self._packed | {"state": rest.pop(_SHARED, {}), "param_groups": []} | rest
        for index, (group, live) in enumerate(zip(self._groups, self._packed["param_groups"], strict=True)):
            sources = [] if group else [other for other in groups[index : index + 1] if not other["params"]]
            for held in group:
                keys = [self._saved_key(reader, node, held, slot, group_of) for slot in held.slots]
                sources += [group_of[key] for key in keys if key is not None]
                state = self._packed["state"].get(held.number, {})
                if any(key is not None for key in keys):
                    state = _plan_state(
                        reader, held, [None if k is None else state_of.get(k) for k in keys], state
                    )
                if state:
                    packed["state"][held.number] = state
            packed["param_groups"].append(_settings(reader, live, sources, (*path, "param_groups", index)))
        reader.later(functools.partial(self._load, packed))
        return self.optimizer

    def _saved_key(
        self, reader: Reader, node: Node, held: _Held, slot: Slot, saved: Mapping[Key, Any]
    ) -> Key | None:
        """What the parameter was called when it was saved. It follows the renaming of its module's keys."""
        candidates: list[Key] = []
        for name in slot.names:
            if source := reader.saved.find((*slot.owner, name)):
                candidates += [_key(node.origin, source.origin[:-1], source.origin[-1]), source.origin[-1]]
        candidates += [*(_key(self._path, slot.owner, name) for name in slot.names), held.number]
        key = next((key for key in candidates if key in saved), None)
        if key is None:
            reader.has(None, (*self._path, "state", self._key(held, slot)))
        return key

    def _load(self, packed: dict[Any, Any]) -> None:
        tensors = {held.number: held.tensor for group in self._groups for held in group}
        states = [(tensors[number], state) for number, state in packed["state"].items() if number in tensors]
        for tensor, state in states:
            state.update({key: _beside(tensor, value) for key, value in state.items()})
        for live, group in zip(self._packed["param_groups"], packed["param_groups"], strict=True):
            for key, value in live.items():
                if isinstance(value, torch.Tensor):
                    group[key] = torch.as_tensor(group[key], dtype=value.dtype, device=value.device)
        self.optimizer.load_state_dict(packed)
        # That casts all state to its parameter's dtype, which would round fp32 moments of bf16 weights.
        for tensor, state in states:
            loaded = self.optimizer.state.get(tensor, {})
            for key, value in state.items():
                now = loaded.get(key)
                if key != "step" and isinstance(value, torch.Tensor) and isinstance(now, torch.Tensor):
                    loaded[key] = now if now.dtype == value.dtype else value.to(now.device)


def _beside(parameter: Any, value: Any) -> Any:
    """State with a shape of its own, such as Adafactor's, must be a DTensor if its parameter is."""
    if not (is_dtensor(parameter) and type(value) is torch.Tensor and value.ndim):
        return value
    return type(parameter).from_local(value.to(parameter.device), parameter.device_mesh, run_check=False)


def _settings(
    reader: Reader, live: dict[str, Any], sources: list[dict[str, Any]], path: Path
) -> dict[str, Any]:
    """A parameter group, with the settings of the saved groups that its parameters were in."""
    distinct = [
        {key: value for key, value in source.items() if key not in ("params", "param_names")}
        for source in {id(source): source for source in sources}.values()
    ]
    for other in distinct[1:] if reader.strict else ():
        keys = [k for k, v in other.items() if not isinstance(v, torch.Tensor) and distinct[0].get(k) != v]
        if keys:
            reader.problems.append(
                f"{join(path)} joins parameters that were saved with different {', '.join(keys)}; "
                "strict=False takes those of the first"
            )
            break
    return live | (distinct[0] if distinct else {})


def _plan_state(
    reader: Reader, held: _Held, nodes: list[Node | None], live: dict[Key, Any]
) -> dict[Key, Any]:
    """Creates the state that was saved for one tensor, and no other."""
    first_slice = held.slots[0].slice
    if first_slice and not first_slice.flat_length:
        return {}  # FSDP1 never gives this rank a gradient for it, so its `step` would fall behind.
    found: dict[Key, list[tuple[Slot, Node]]] = {}
    for slot, node in zip(held.slots, nodes, strict=True):
        for key, child in reader.children(node).items():
            found.setdefault(key, []).append((slot, child))
    state = {}
    for key, pairs in found.items():
        slot, first = pairs[0]
        if (
            first.is_tensor
            and first.entry
            and key != "step"
            and reader.saved.shape(first.entry) == slot.shape
        ):
            state[key] = _shaped_like(
                held, live.get(key), torch_dtype(first.entry.dtype, first.entry.name), len(pairs)
            )
            for slot, node in pairs:
                reader.fill(_pieces(slot, state[key], join(node.origin)), node, node.origin)
        else:
            copies = [reader.create(node, node.origin) for _, node in pairs]
            state[key] = copies[0]
            if len(copies) > 1:
                reader.later(functools.partial(_warn_unless_equal, copies, first))
    return state


def _shaped_like(held: _Held, live: Any, dtype: torch.dtype, saved_slots: int) -> torch.Tensor:
    """Memory for state that is sharded as its parameter is. What is already there is used again."""
    flat = held.slots[0].slice
    shape = (flat.flat_length,) if flat else tuple(held.tensor.shape)
    fits = isinstance(live, torch.Tensor) and tuple(live.shape) == shape and live.dtype == dtype
    if fits and saved_slots == len(held.slots):
        tensor: torch.Tensor = live
        return tensor
    if flat:
        return torch.zeros(shape, dtype=dtype, device=held.tensor.device)
    return torch.empty_like(held.tensor, dtype=dtype, requires_grad=False)


def _warn_unless_equal(copies: list[Any], node: Node) -> None:
    if any(bool(torch.as_tensor(copy != copies[0]).any()) for copy in copies[1:]):
        log.warning(
            "%s differs from that of other parameters in its flat parameter, which now share it",
            join(node.origin),
        )
