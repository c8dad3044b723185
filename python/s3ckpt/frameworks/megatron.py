"""megatron-core's sharded state dicts, taken as they are. docs/frameworks/megatron.md is the manual.

Megatron names a tensor by its `key`, wherever it lies in the dict, since the pipeline changes that place.
So do the entries here. What is not sharded is "common", and goes by its place.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
    is_main_replica,
)

from ..errors import InvalidError
from ..paths import Key, Path, join
from ..torch import creating
from ..torch.adapting import Adapted
from ..torch.items import Item
from ..torch.modules import Describe, Slot
from ..torch.pieces import Box, Pieces, sharded
from ..torch.reader import Hold, Phase, Reader
from ..torch.saved import Node
from ..torch.tensors import dense
from ..torch.writer import Writer
from . import check_version

_COMMON = "common"
#: Megatron-LM has one key for each chunk of an interleaved pipeline.
_MODEL_KEYS = re.compile(r"model[0-9]*")


def _items(tree: Any) -> list[tuple[Any, Any]]:
    return list(tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ())


def _is_megatrons(tree: Any) -> bool:
    return isinstance(tree, ShardedBase | LocalNonpersistentObject) or any(
        _is_megatrons(item) for _, item in _items(tree)
    )


def _mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(tree, dict | list):
        return change(tree)
    changed = {key: _mapped(item, change) for key, item in _items(tree)}
    return changed if isinstance(tree, dict) else list(changed.values())


def _common(tree: Any) -> dict[Any, Any]:
    """The tree without Megatron's own leaves. A list that loses items becomes a dict by index."""
    parts = {key: _common(item) if _is_megatrons(item) else item for key, item in _items(tree)}
    return {key: parts[key] for key, item in _items(tree) if not _is_megatrons(item) or parts[key]}


def _with_common(template: Any, loaded: Any, common: Any) -> Any:
    for key, value in _items(common):
        inner = dict(_items(template)).get(key)
        loaded[key] = _with_common(inner, loaded[key], value) if _is_megatrons(inner) else value
    return loaded


def _box(shard: Any, where: str) -> Box:
    if shard.data is None:
        raise InvalidError(f"{where} has no data. Call its init_data first")
    return Box(
        dense(shard.data, where)[(None,) * shard.prepend_axis_num], tuple(map(int, shard.global_offset))
    )


def _within(box: Box, shape: tuple[int, ...]) -> Box:
    return Box(
        box.tensor[tuple(slice(max(size - at, 0)) for size, at in zip(shape, box.offset, strict=True))],
        box.offset,
    )


def _zero_beyond(box: Box, shape: tuple[int, ...]) -> None:
    for dim, (size, at) in enumerate(zip(shape, box.offset, strict=True)):
        box.tensor[(slice(None),) * dim + (slice(max(size - at, 0), None),)].zero_()


class _Sharded(Adapted, Item):
    """The trees under some keys of the state, which are stored together under one."""

    def __init__(self, state: Mapping[Any, Any], keys: list[Any]) -> None:
        self._state = state
        self._trees = {key: state[key] for key in keys}
        #: By the id of each factory, what it built.
        self._built: dict[int, Any] = {}
        self._tensors: dict[str, list[Any]] = {}
        self._objects: dict[str, list[Any]] = {}
        self._saved: dict[Key, Item] = {}

    def _collect(self, leaf: Any) -> None:
        if isinstance(leaf, ShardedTensorFactory):
            self._built[id(leaf)] = leaf.build()
            _mapped(self._built[id(leaf)], self._collect)
        elif isinstance(leaf, ShardedTensor):
            self._tensors.setdefault(leaf.key, []).append(leaf)
        elif isinstance(leaf, ShardedObject):
            self._objects.setdefault(leaf.unique_key.replace("/", "."), []).append(leaf)

    def _pieces(self, key: str, path: Path, boxes: list[Box] | None = None) -> Pieces:
        first, *others = shards = self._tensors[key]
        if any((each.global_shape, each.dtype) != (first.global_shape, first.dtype) for each in others):
            raise InvalidError(f"the shards of {join((*path, key))} differ in their global shape or dtype")
        boxes = [_box(each, join((*path, key))) for each in shards] if boxes is None else boxes
        return sharded(tuple(map(int, first.global_shape)), first.dtype, boxes)

    def _to_save(self, path: Path) -> Iterator[tuple[str, Any]]:
        """Replicas of a tensor share its upload, and are compared. Those of an object may be mere blanks."""
        for key in self._tensors:
            distinct = {box.offset: box for box in reversed(self._pieces(key, path).boxes)}
            yield key, self._pieces(key, path, list(distinct.values()))
        for key, replicas in self._objects.items():
            yield from ((key, each.data) for each in replicas if is_main_replica(each.replica_id))
        if common := _common(self._trees):
            yield _COMMON, common

    def item(self, path: Path, describe: Describe, slots: Mapping[int, list[Slot]]) -> Item:
        _mapped(self._trees, self._collect)
        for key, value in self._to_save(path):
            self._saved[key] = describe(value, (*path, key), Hold.INTERNAL)
        return self

    def save(self, writer: Writer, path: Path) -> None:
        writer.branch(path)
        with writer.within(scoped=True):
            for key, item in self._saved.items():
                item.save(writer, (*path, key))

    def _plan_tensor(self, reader: Reader, node: Node, key: str, path: Path) -> None:
        pieces, where = self._pieces(key, path), (*path, key)
        shape = node.entry.shape if node.entry and node.is_tensor else pieces.shape
        if (
            shape != pieces.shape
            and len(shape) == len(pieces.shape)
            and self._tensors[key][0].allow_shape_mismatch
        ):
            # The vocabulary is padded to suit the degree of tensor parallelism.
            reader.warnings["had another padding, and was cut or filled with zeros"].append(join(where))
            for box in pieces.boxes:
                reader.later(where, functools.partial(_zero_beyond, box, shape), Phase.COPIES)
            pieces = sharded(shape, pieces.dtype, [_within(box, shape) for box in pieces.boxes])
        reader.fill(pieces, node, where, Hold.FIXED, cast=reader.cast)

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        saved, made = reader.children(node), {}
        for key in (*self._tensors, *self._objects):
            if not reader.has(saved.get(key), (*path, key)):
                continue
            if key in self._tensors:
                self._plan_tensor(reader, saved[key], key, path)
            else:
                made[key] = creating.create(reader, saved[key], (*path, key))
        if _COMMON in saved:
            made[_COMMON] = creating.create(reader, saved[_COMMON], (*path, _COMMON))
        elif _COMMON in self._saved:
            reader.has(None, (*path, _COMMON))
        if not isinstance(self._state, MutableMapping):
            raise InvalidError(f"the state cannot take new values for {list(self._trees)}. Pass a dict")
        reader.later(path, functools.partial(self._load, self._state, made))
        return self

    def _load(self, state: MutableMapping[Any, Any], made: dict[str, Any]) -> None:
        """Leaves plain state dicts in the state, as Megatron's own `load` returns them."""

        def loaded(leaf: Any) -> Any:
            if isinstance(leaf, ShardedTensorFactory):
                return leaf.merge_fn(_mapped(self._built[id(leaf)], loaded))
            if isinstance(leaf, ShardedObject):
                return made.get(leaf.unique_key.replace("/", "."), leaf.data)
            if isinstance(leaf, LocalNonpersistentObject):
                return leaf.unwrap()
            return leaf.data if isinstance(leaf, ShardedTensor) else leaf

        common = {key: value for key, value in made.get(_COMMON, {}).items() if key in self._trees}
        with torch.no_grad():
            state.update(_with_common(self._trees, _mapped(self._trees, loaded), common))


def expand(result: dict[Any, Any], state: Mapping[Any, Any]) -> None:
    """`result` starts as a copy of the user's `state`."""
    groups: dict[Any, list[Any]] = {}
    for key, value in state.items():
        if _is_megatrons(value):
            # The state may itself be a model's sharded state dict.
            is_bare = isinstance(value, ShardedTensor | ShardedTensorFactory) or str(key).endswith(
                "_extra_state"
            )
            groups.setdefault("model" if is_bare or _MODEL_KEYS.fullmatch(str(key)) else key, []).append(key)
            del result[key]
    for name, keys in groups.items():
        check_version("megatron-core")
        if name in result:
            raise InvalidError(f"{keys[0]} is stored under the key {name}, which is taken. Put it in a dict")
        result[name] = _Sharded(state, keys)
