"""Optimizers, with their state under the names of their parameters, sharded as those are."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .. import values
from ..paths import Key, Path, join, order
from . import compare, creating, flat_state, loading, ownership, positions, schedulers
from .items import Container, Item
from .modules import Slot
from .objects import check_class, is_first_visit, report_changes
from .ranks import fingerprint
from .reader import Phase, Reader
from .saved import Node
from .third_party import Partitioned
from .writer import Writer

#: Where state that belongs to no parameter goes.
_SHARED = "shared_state"
#: Settings that a scheduler adds to the groups. One that is new since the save keeps them.
_SCHEDULERS_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}

#: Makes the item for a value of a state_dict. A dict always becomes a Container, with an item for each key.
Describe = Callable[[Any, Path], Item]


class _Held(NamedTuple):
    """A tensor that the optimizer updates, with its index in the optimizer's state dict."""

    tensor: torch.Tensor
    number: int
    slots: list[Slot]


class _Group(NamedTuple):
    """A saved parameter group."""

    node: Node
    keys: list[Key]


def _key(optimizer: Path, owner: Path, name: Key) -> str:
    """Parameters of the "model" beside the optimizer go by their own names, others by their whole paths."""
    if len(optimizer) == 1 and owner == ("model",):
        return str(name)
    beside = owner[: len(optimizer) - 1] == optimizer[:-1]
    within = owner[len(optimizer) - 1 :] if beside else owner
    return str(name) if within == ("model",) else ".".join(map(str, (*within, name)))


def is_standard(optimizer: Any, packed: Any) -> bool:
    """Whether a state dict has PyTorch's usual form, in which the parameters are numbers."""
    try:
        counts = [
            [len(group["params"]) for group in each]
            for each in (packed["param_groups"], optimizer.param_groups)
        ]
        return isinstance(packed["state"], Mapping) and counts[0] == counts[1]
    except (KeyError, TypeError, AttributeError):
        return False


class Optimizer(Item):
    """One whose state dict has PyTorch's usual form. Its parameters are named once the survey is over."""

    def __init__(
        self,
        optimizer: Any,
        source: Any,
        packed: dict[str, Any],
        path: Path,
        labels: positions.Labels,
        describe: Describe,
        are_common: Callable[[dict[Any, Any]], bool],
    ) -> None:
        """`source` gives and takes the state dict. It is the optimizer itself, or a Partitioned.

        `are_common` tells a parameter's usual state, which a save can take without items.
        """
        self.optimizer = optimizer
        #: What the ranks have agreed on for a save.
        self.agreed = ownership.Agreement({}, frozenset())
        self._source = source
        self._packed = packed
        self._path = path
        self._labels = labels
        self._slots = labels.slots
        self._describe = describe
        self._are_common = are_common

    @functools.cached_property
    def _groups(self) -> list[list[_Held]]:
        return [
            [
                _Held(tensor, number, self._slots.get(id(tensor)) or [Slot((), [], ())])
                for tensor, number in zip(live["params"], packed["params"], strict=True)
            ]
            for live, packed in zip(self.optimizer.param_groups, self._packed["param_groups"], strict=True)
        ]

    @functools.cached_property
    def _held(self) -> dict[int, _Held]:
        return {held.number: held for group in self._groups for held in group}

    @functools.cached_property
    def _rest(self) -> Container:
        """What the state dict holds besides the groups and the state of parameters."""
        shared = {key: value for key, value in self._packed["state"].items() if key not in self._held}
        rest = {key: value for key, value in self._packed.items() if key not in ("state", "param_groups")}
        return self._items(rest | ({_SHARED: shared} if shared else {}), self._path)

    def _items(self, fields: Mapping[Any, Any], path: Path) -> Container:
        described = self._describe(dict(fields), path)
        assert isinstance(described, Container)
        return described

    def _key(self, held: _Held, slot: Slot) -> Key:
        """A parameter that is nowhere else in the state has only its position to go by."""
        return _key(self._path, slot.owner, slot.names[0]) if slot.names else held.number

    @functools.cached_property
    def _keys(self) -> list[list[Key]]:
        return [[self._key(held, slot) for held in group for slot in held.slots] for group in self._groups]

    def _state_path(self, held: _Held) -> Path:
        return (*self._path, "state", self._key(held, held.slots[0]))

    def _order(self) -> list[list[str]]:
        """Named parameters may change places, unless there is further state that may go by position."""
        return self._labels.of([self.optimizer], named=bool(self._rest.children))

    @functools.cached_property
    def group_identities(self) -> list[str]:
        """They tell a group from those of other pipeline stages, whose optimizers have the same name."""
        prints = (fingerprint(repr(numbered)).hex() for numbered in enumerate(self._keys))
        return [f"{join(self._path)}/{digits}" for digits in prints]

    def updated_loans(self) -> list[str]:
        """The names of the state that was lent to every rank, and that this one has updated."""
        loans = ownership.loans(self.optimizer)
        held = self._held.values() if loans else ()
        return [join(self._state_path(each)) for each in held if loans.is_updated(each.tensor)]

    def save(self, writer: Writer, path: Path) -> None:
        writer.object(path, self.optimizer)
        writer.branch(path)
        writer.branch((*path, "state"), "dict")
        writer.branch((*path, "param_groups"), "list")
        for index, (keys, packed) in enumerate(zip(self._keys, self._packed["param_groups"], strict=True)):
            where = (*path, "param_groups", self.agreed.group_numbers[self.group_identities[index]])
            settings = {key: value for key, value in packed.items() if key != "param_names"}
            writer.note(join(where), {"position": [index, len(self._groups)]})
            _save_items(writer, self._items(settings | {"params": keys}, where), where)
        for number, held in self._held.items():
            if number in self._packed["state"]:
                self._save_state(writer, held, self._packed["state"][number])
        if any(map(any, labels := self._order())):
            writer.note(join(path), {"parameters": labels})
        for key, child in self._rest.children.items():
            child.save(writer, (*path, key))

    def _save_state(self, writer: Writer, held: _Held, state: Any) -> None:
        where = self._state_path(held)
        if held.slots[0].slice:
            # Which ranks hold this state follows from FSDP1's sharding, and is no choice of the optimizer's.
            with writer.within(scoped=True):
                for slot in held.slots:
                    below = (*self._path, "state", self._key(held, slot))
                    flat_state.save(writer, slot, self._items(state, below), below)
        elif self._is_stale_loan(held, where):
            return
        elif not isinstance(state, Mapping) or state:
            writer.beside(held.tensor)
            if type(state) is dict and self._are_common(state):
                writer.branch(where)
                for key, tensor in state.items():
                    writer.tensor((*where, key), tensor, None)
            else:
                _save_items(writer, self._describe(state, where), where)
            writer.beside(None)

    def _is_stale_loan(self, held: _Held, where: Path) -> bool:
        updated = self.agreed.updated
        return (
            bool(updated) and join(where) in updated and ownership.loans(self.optimizer).is_stale(held.tensor)
        )

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if (
            not reader.has(node, path)
            or node is None
            or not is_first_visit(reader, self.optimizer, node, path)
        ):
            return self.optimizer
        saved = reader.children(node)
        if not reader.has(saved.get("param_groups"), (*path, "param_groups")):
            return self.optimizer
        groups = _saved_groups(reader, saved["param_groups"])
        if groups is None:
            reader.use(node)
            reader.problems.append(f"{join(path)} is an optimizer, but was not saved as one")
            return self.optimizer
        group_of = {key: group for group in groups for key in group.keys}
        keys = {
            number: [self._saved_key(reader, node, held, slot, group_of) for slot in held.slots]
            for number, held in self._held.items()
        }
        sources = [
            list(
                {
                    id(group_of[k].node): group_of[k]
                    for held in live
                    for k in keys[held.number]
                    if k is not None
                }.values()
            )
            or [group for group in groups[index : index + 1] if not live and not group.keys]
            for index, live in enumerate(self._groups)
        ]
        self._check_none_dropped(reader, node, sources, {key for each in keys.values() for key in each})
        states = reader.children_like(saved.get("state"), group_of)
        self._check_order(
            reader, node, list(group_of), states, [key for each in keys.values() for key in each]
        )
        check_class(reader, self.optimizer, node, path)
        with reader.placing(linked=True):
            packed = self._plan_rest(reader, node, saved)
            lent = self._plan_states(reader, node, states, keys, packed)
            packed["param_groups"] = [
                self._plan_group(reader, index, each) for index, each in enumerate(sources)
            ]
        places = _positions(reader, sources)
        reader.closing.append(
            functools.partial(schedulers.follow_groups, reader, self.optimizer, path, *places)
        )
        settings: list[dict[str, Any]] = []
        reader.later(path, functools.partial(self._load, reader, packed, lent, settings), Phase.OPTIMIZERS)
        reader.later(path, functools.partial(loading.reset_settings, self.optimizer, settings), Phase.DATA)
        return self.optimizer

    def _saved_key(
        self, reader: Reader, node: Node, held: _Held, slot: Slot, saved: Mapping[Key, Any]
    ) -> Key | None:
        """What the parameter was called when it was saved. It follows the renaming of its module's keys."""
        candidates: list[Key] = []
        for name in slot.names:
            if source := reader.saved.root.find((*slot.owner, name)):
                candidates += [_key(node.origin, source.origin[:-1], source.origin[-1]), source.origin[-1]]
        candidates += [*(_key(self._path, slot.owner, name) for name in slot.names), held.number]
        key = next((key for key in candidates if key in saved), None)
        if key is None:
            reader.has(None, (*self._path, "state", self._key(held, slot)))
        return key

    def _check_order(
        self, reader: Reader, node: Node, then: list[Key], states: dict[Key, Node], now: list[Key | None]
    ) -> None:
        positions.check_order(reader, self._order(), node, self._path)
        # State under the first parameter alone may be that of them all, joined in order, as for LBFGS.
        if list(states) == then[:1] and now != then and set(now) == set(then):
            reader.inexact(self._path, positions.MOVED, positions.REMEDY)

    def _check_none_dropped(
        self, reader: Reader, node: Node, sources: list[list[_Group]], taken: set[Key | None]
    ) -> None:
        """A parameter without state leaves no entry unused when it is left out, so it is looked for here."""
        if reader.saved.rank is None and reader.world_size > 1:
            return  # Another rank may have it now.
        here = {
            _key(node.origin, s.owner, name)
            for slots in self._slots.values()
            for s in slots
            for name in s.names
        }
        saved = dict.fromkeys(key for each in sources for group in each for key in group.keys)
        if dropped := [str(key) for key in saved if key not in taken and (type(key) is int or key in here)]:
            what = f"lacks the parameters {', '.join(dropped)}, which it had at the save"
            reader.inexact(self._path, what, "Add them before restoring")

    def _plan_rest(self, reader: Reader, node: Node, saved: dict[Key, Node]) -> dict[Any, Any]:
        others = {key: child for key, child in saved.items() if key not in ("state", "param_groups")}
        rest = _plan_items(reader, self._rest, others, self._path)
        return self._packed | {"state": dict(rest.pop(_SHARED, {}))} | rest

    def _plan_states(
        self,
        reader: Reader,
        node: Node,
        states: dict[Key, Node],
        keys: dict[int, list[Key | None]],
        packed: dict[Any, Any],
    ) -> list[torch.Tensor]:
        """Creates the state that was saved, and no other. Returns the parameters whose state is a loan."""
        state_of = {key if type(key) is int else child.origin[-1]: child for key, child in states.items()}
        outlines, lent = reader.saved.outlines, []
        # If the saved optimizer gave each parameter to one rank, only one of its class is sure to do so too.
        same_kind = reader.saved.note(node).get("object") == values.class_name(type(self.optimizer))
        for number, held in self._held.items():
            live, nodes = (
                self._packed["state"].get(number),
                [state_of.get(key) for key in keys[number] if key is not None],
            )
            if not nodes:
                state = live
            elif held.slots[0].slice:
                pairs = [
                    (slot, state_of.get(key))
                    for slot, key in zip(held.slots, keys[number], strict=True)
                    if key is not None
                ]
                state = flat_state.plan(reader, held.tensor, held.slots, pairs, live or {})
            elif (saved := nodes[0]) is None:
                continue
            elif isinstance(self._source, Partitioned):
                if id(held.tensor) not in self._source.owned:
                    continue
                state = self._plan_state(reader, held, saved, live)
            else:
                if same_kind and outlines.is_partial(saved.name) and not outlines.is_mine(saved.name):
                    if self._held_it_then(reader, held):
                        continue
                    lent.append(held.tensor)
                state = self._plan_state(reader, held, saved, live)
            if state is not None and (not isinstance(state, Mapping) or state):
                packed["state"][number] = state
        return lent

    def _held_it_then(self, reader: Reader, held: _Held) -> bool:
        """Whether this rank had the parameter at the save. If not, it belonged to another pipeline stage."""
        slot = held.slots[0]
        node = reader.saved.root.find((*slot.owner, slot.names[0])) if slot.names else None
        return reader.saved.outlines.is_mine(node.name) if node else reader.saved.outlines.exact

    def _plan_state(self, reader: Reader, held: _Held, node: Node, live: Any) -> Any:
        where = self._state_path(held)
        if not reader.has(node, where):
            return live
        with reader.placing(like=None if torch.nn.parameter.is_lazy(held.tensor) else held.tensor):
            if reader.kind(node) != "dict":
                return creating.create(reader, node, where)
            items = self._items(live if isinstance(live, Mapping) else {}, where)
            own = {key: reader.children(node)[key] for key in creating.own_keys(reader, node)}
            return _plan_items(reader, items, own, where)

    def _plan_group(self, reader: Reader, index: int, sources: list[_Group]) -> dict[str, Any]:
        """A parameter group, with the settings of the saved groups that its parameters were in."""
        live, where = self._packed["param_groups"][index], (*self._path, "param_groups", index)
        if not sources:
            return dict(live)
        each = [
            {
                key: node
                for key, node in reader.children(group.node).items()
                if key not in ("params", "param_names")
            }
            for group in sources
        ]
        for group in sources:
            reader.use(group.node)
        if len(each) > 1:
            first, *others = (
                dict(zip(one, creating.peek(reader.saved, list(one.values())), strict=True)) for one in each
            )
            if keys := {join(key[:1]) for other in others for key in compare.differences(other, first)}:
                what = f"joins parameters that were saved with different {', '.join(sorted(keys))}"
                reader.inexact(where, what, "Keep the groups apart")
        settings = _plan_items(reader, self._items(live, where), each[0], where)
        for key, value in live.items():
            if isinstance(value, torch.Tensor) and type(settings.get(key)) in (int, float):
                reader.later(where, functools.partial(value.fill_, settings[key]), Phase.COPIES)
                settings[key] = value
        # Any other key that the saved group lacks is state that came later, such as a count of steps.
        lasting = {"params", "param_names", *_SCHEDULERS_KEYS, *getattr(self.optimizer, "defaults", ())}
        return {k: v for k, v in live.items() if k in settings or k in lasting or type(v) is str} | settings

    def _load(
        self, reader: Reader, packed: dict[Any, Any], lent: list[torch.Tensor], settings: list[dict[str, Any]]
    ) -> None:
        for live, group in zip(self.optimizer.param_groups, self._groups, strict=True):
            for index, held in enumerate(group):
                # Loading a module may have put a new parameter in the place of the optimizer's.
                place = held.slots[0].place
                if place and place[1] in place[0]._parameters:
                    live["params"][index] = place[0]._parameters[place[1]]
        expected = compare.snapshot(packed)
        with loading.exact_optimizers(self.optimizer):
            self._source.load_state_dict(packed)
        if any(compare.differences(expected, self._source.state_dict())):
            loading.put_back(self.optimizer, expected)  # Its loader is not PyTorch's, so no hook has run.
            report_changes(reader, self._path, compare.differences(expected, self._source.state_dict()))
        ownership.lend(self.optimizer, lent)
        settings += loading.settings_of(self.optimizer)


def _save_items(writer: Writer, item: Item, path: Path) -> None:
    """Like item.save, but without the order of a dict's keys, which would make up most of an outline."""
    if not (isinstance(item, Container) and isinstance(item.value, dict)):
        return item.save(writer, path)
    writer.branch(path)
    for key, child in item.children.items():
        child.save(writer, (*path, key))


def _plan_items(reader: Reader, live: Container, saved: dict[Key, Node], path: Path) -> dict[Any, Any]:
    """The saved items and no others, in the memory of the live ones where they fit."""
    planned = {}
    for key in [
        *(key for key in live.children if key in saved),
        *sorted(saved.keys() - live.children, key=order),
    ]:
        where = (*path, key)
        if key in live.children:
            planned[creating.real_key(reader, key, path)] = live.children[key].plan(reader, saved[key], where)
        elif reader.has(saved[key], where):
            planned[creating.real_key(reader, key, path)] = creating.create(reader, saved[key], where)
    return planned


def _saved_groups(reader: Reader, node: Node) -> list[_Group] | None:
    """None if they are not parameter groups. Looking at their parameters does not count as using them."""
    side, groups = Reader(reader.saved, torch.device("cpu")), []
    for _, group in sorted(reader.children(node).items(), key=lambda item: order(item[0])):
        params = side.children(group).get("params")
        keys = creating.create(side, params, params.origin) if params else None
        if not (isinstance(keys, list) and all(type(key) in (int, str) for key in keys)):
            return None
        groups.append(_Group(group, keys))
    return groups


def _positions(reader: Reader, sources: list[list[_Group]]) -> tuple[list[int] | None, int]:
    """Where each live group stood in the optimizer that saved it, and how many groups that one had."""
    used = sorted({group.node.origin for each in sources for group in each}, key=lambda path: order(path[-1]))

    def position(group: _Group) -> tuple[int, ...]:
        return tuple(
            reader.saved.note(group.node).get("position", (used.index(group.node.origin), len(used)))
        )

    found = [{position(group) for group in each} for each in sources]
    counts = {count for each in found for _, count in each}
    if len(counts) != 1 or any(len(each) != 1 for each in found):
        return None, len(used)
    return [each.pop()[0] for each in found], counts.pop()
