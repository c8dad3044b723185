"""A DeepSpeed engine as a model, an optimizer and the rest. See docs/frameworks/deepspeed.md.

ZeRO keeps fp32 masters and optimizer state in flat partitions. Each is a range of elements of some
parameters, as FSDP1's flat parameters are, and is stored under those parameters' names.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..errors import InvalidError, UnsupportedError
from ..paths import Key, Path, join
from ..torch import memory
from ..torch.adapting import Adapted
from ..torch.fsdp1 import FlatSlice, Original
from ..torch.items import Item
from ..torch.modules import Describe, Slot, View
from ..torch.pieces import Pieces, pieces_of
from ..torch.reader import Hold, Reader
from ..torch.saved import Node
from ..torch.third_party import is_engine
from ..torch.writer import Writer
from . import check_version

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class _Master(NamedTuple):
    """A tensor that the inner optimizer updates, and where each parameter lies in it, if it is flat."""

    group: int
    tensor: torch.Tensor
    parameters: list[tuple[Any, FlatSlice | None]]


def _slice(shape: Any, at: int, low: int, length: int, flat: torch.Tensor, start: int = 0) -> FlatSlice:
    """For a parameter at `at` of a buffer, whose `length` elements from `low` lie at `start` of `flat`."""
    first, stop = max(at, low), min(at + torch.Size(shape).numel(), low + length)
    numbers = (first - at, stop - first, start + first - low) if first < stop else (0, 0, 0)
    return FlatSlice(tuple(shape), tuple(range(len(shape))), *numbers, flat.numel())


def _of_buffers(groups: Any, buffers: Any, owned: Any, masters: Any) -> Iterator[_Master]:
    """Each group's parameters are views of one buffer, and its master mirrors the part `owned` of that."""
    for index, (group, buffer, part, master) in enumerate(zip(groups, buffers, owned, masters, strict=True)):
        if any(each.untyped_storage().data_ptr() != buffer.untyped_storage().data_ptr() for each in group):
            raise UnsupportedError("DeepSpeed's parameters have been moved out of its flat buffers")
        low, length = part.storage_offset(), part.numel()
        yield _Master(
            index, master, [(p, _slice(p.shape, p.storage_offset(), low, length, master)) for p in group]
        )


def _own_parts(zero: Any, partitions: Any) -> list[torch.Tensor]:
    return [
        parts[dist.get_rank(group)]
        for parts, group in zip(partitions, zero.real_dp_process_group, strict=True)
    ]


def _of_stage_1_or_2(zero: Any) -> Iterator[_Master]:
    owned = _own_parts(zero, zero.parallel_partitioned_bit16_groups)
    return _of_buffers(zero.bit16_groups, zero.bit16_groups_flat, owned, zero.single_partition_of_fp32_groups)


def _of_bf16(zero: Any) -> Iterator[_Master]:
    owned = _own_parts(zero, zero.bf16_partitioned_groups)
    return _of_buffers(zero.bf16_groups, zero.bf16_groups_flat, owned, zero.fp32_groups_flat_partition)


def _of_fused(outer: Any) -> Iterator[_Master]:
    return _of_buffers(
        outer.fp16_groups, outer.fp16_groups_flat, outer.fp16_groups_flat, outer.fp32_groups_flat
    )


def _of_unfused(outer: Any) -> Iterator[_Master]:
    for index, pair in enumerate(zip(outer.fp16_groups, outer.fp32_groups, strict=True)):
        yield from (_Master(index, master, [(p, None)]) for p, master in zip(*pair, strict=True))


def _partition(parameter: Any, flat: torch.Tensor, start: int = 0) -> FlatSlice:
    """ZeRO-3 pads each parameter, and gives every rank an equal range of it."""
    length = parameter.ds_tensor.ds_numel
    low = dist.get_rank(parameter.ds_process_group) * length
    return _slice(parameter.ds_shape, 0, low, length, flat, start)


def _of_stage_3(zero: Any) -> Iterator[_Master]:
    for index, (group, master) in enumerate(
        zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True)
    ):
        found, start = _Master(zero.sub_group_to_group_id[index], master, []), 0
        for parameter in group:
            found.parameters.append((parameter, _partition(parameter, master, start)))
            start += parameter.ds_tensor.ds_numel
        yield found


#: By the exact class of the engine's optimizer, since a subclass may keep further state.
_LAYOUTS: dict[str, Callable[[Any], Iterator[_Master]]] = {
    "DeepSpeedZeroOptimizer": _of_stage_1_or_2,
    "DeepSpeedZeroOptimizer_Stage3": _of_stage_3,
    "BF16_Optimizer": _of_bf16,
    "FP16_Optimizer": _of_fused,
    "FP16_UnfusedOptimizer": _of_unfused,
}


def _refuse_unknown(engine: Any, key: Key) -> None:
    outer, kind = engine.optimizer, type(engine.optimizer).__name__
    partitioned = [each for each in engine.module.parameters() if hasattr(each, "ds_tensor")]
    is_plain = (
        outer is None or outer is getattr(engine, "basic_optimizer", None) or kind == "DeepSpeedZeRoOffload"
    )
    uses = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
        "expert parallelism": engine.has_moe_layers,
        "NVMe offload": getattr(outer, "swap_optimizer", False)
        or any(each.ds_tensor.final_location == "nvme" for each in partitioned),
        "partial offload": getattr(outer, "partial_offload", 1) < 1 and outer.offload_optimizer,
        "offload_states without reload_states": getattr(outer, "offloaded_states", None),
        "quantized partitions": any(each.ds_tensor.dtype != each.dtype for each in partitioned),
        "random-LTD or curriculum learning": engine.random_ltd_enabled()
        or engine.curriculum_learning_enabled(),
        "Muon": any(getattr(each, "use_muon", False) for each in engine.module.parameters()),
        kind: not is_plain and kind not in _LAYOUTS,
    }
    if found := [name for name, is_used in uses.items() if is_used]:
        raise UnsupportedError(
            f"{key} is a DeepSpeed engine with {found[0]}, whose state s3ckpt cannot place. Let the engine "
            "write a folder, and save that with s3ckpt.save_folder"
        )


def _originals(module: torch.nn.Module, masters: list[_Master], key: Key) -> list[Original]:
    places = collections.defaultdict(list)
    for holder in module.modules():
        for name, parameter in holder._parameters.items():
            if parameter is not None:
                places[parameter].append((holder, name))
    held = {p: (master.tensor, part) for master in masters for p, part in master.parameters}
    if any(parameter not in places for parameter in held):
        raise UnsupportedError(
            f"the optimizer of {key} has parameters outside its model. Add them to the model"
        )

    def original(parameter: Any) -> Original:
        own = getattr(parameter, "ds_tensor", None)
        pieces = None if own is None else _partition(parameter, own).cut(own, str(key))
        shape = tuple(getattr(parameter, "ds_shape", parameter.shape))
        return Original(places[parameter], shape, pieces, *held.get(parameter, (parameter, None)))

    # An optimizer's parameters are listed in its own order, as they would be without DeepSpeed.
    return [*map(original, held), *(original(p) for p in places if p not in held and hasattr(p, "ds_tensor"))]


def _drop_gathered(engine: Any) -> None:
    """ZeRO-3 keeps whole copies of small parameters, and of those that the last pass used."""
    if engine.zero_optimization_partition_weights():
        engine.empty_partition_cache()
        for parameter in engine.module.parameters():
            parameter.ds_secondary_tensor = None


class _Group(dict[str, Any]):
    """A parameter group with other parameters. A setting that is assigned to it reaches the real one too."""

    def __init__(self, real: dict[str, Any], parameters: list[torch.Tensor]) -> None:
        super().__init__(real, params=parameters)
        self._real = real

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key != "params":
            self._real[key] = value


@functools.cache
def _twin_class(kind: type) -> type:
    """The finalizer of an offloaded optimizer frees its part in C++, which a twin only borrows."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind,), names | {"__del__": lambda _twin: None})


def _with_masters(outer: Any, masters: list[_Master], key: Key) -> torch.optim.Optimizer:
    """A twin of the inner optimizer with the same state. Between steps, ZeRO-3's own lists no parameters."""
    inner = outer.optimizer
    for master in masters:
        for name, value in inner.state.get(master.tensor, {}).items():
            is_flat = master.parameters[0][1] is not None
            if is_flat and isinstance(value, torch.Tensor) and value.shape not in ((), master.tensor.shape):
                raise UnsupportedError(
                    f"the optimizer of {key} keeps {name} for a whole partition and not by element, so it "
                    "belongs to no parameter. Let the engine write a folder, and save that with "
                    "s3ckpt.save_folder"
                )
    kind: type = type(inner)
    twin: Any = object.__new__(_twin_class(kind))
    vars(twin).update(vars(inner))
    twin._optimizer_load_state_dict_post_hooks = inner._optimizer_load_state_dict_post_hooks.copy()
    twin.param_groups = [
        _Group(group, [master.tensor for master in masters if master.group == index])
        for index, group in enumerate(inner.param_groups)
    ]

    def hand_over(loaded: Any) -> None:
        for group, settings in zip(inner.param_groups, loaded.param_groups, strict=True):
            group.update(settings, params=group["params"])
        if hasattr(outer, "_relink_hp_params_optimizer_state"):
            outer._relink_hp_params_optimizer_state()

    twin.register_load_state_dict_post_hook(hand_over)
    return twin  # type: ignore[no-any-return]


class _Fields:
    """Some attributes of an object, as a state dict."""

    def __init__(self, holder: Any, names: tuple[str, ...]) -> None:
        self._holder, self._names = holder, names

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._holder, name) for name in self._names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._names:
            setattr(self._holder, name, state[name])


class _Counters(_Fields):
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Gradients are not saved, so the run goes on at the start of an accumulation, of today's length."""
        super().load_state_dict(state)
        self._holder.micro_steps = self._holder.global_steps * self._holder.gradient_accumulation_steps()


def _loss_scaler(engine: Any) -> Any:
    outer = engine.optimizer
    if getattr(getattr(outer, "loss_scaler", None), "dynamic", False):
        return _Fields(outer.loss_scaler, _SCALER_FIELDS)
    if getattr(getattr(outer, "loss_scale_config", None), "dynamic_loss_scale", False):
        return _Fields(outer.loss_scale_config, _SCALER_FIELDS)
    return getattr(outer, "torch_autocast_gradscaler", None) or engine.torch_autocast_z0_gradscaler


def _has_engine(reader: Reader, counters: Key) -> bool:
    return reader.saved.root.find((counters,)) is not None


@dataclasses.dataclass
class _Implied(Adapted, Item):
    """A key that the engine brings along. A checkpoint that no engine saved may lack it."""

    value: Any
    counters: Key
    inner: Item = dataclasses.field(init=False)

    def item(self, path: Path, describe: Describe, slots: Mapping[int, list[Slot]]) -> Item:
        self.inner = describe(self.value, path, Hold.LOOSE)
        return self

    def save(self, writer: Writer, path: Path) -> None:
        self.inner.save(writer, path)

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if node is None and not _has_engine(reader, self.counters):
            reader.tolerated.append(join(path))
        else:
            self.inner.plan(reader, node, path)
        return self


@dataclasses.dataclass
class _Masters(Adapted, Item):
    """The next step overwrites the weights with these, so where none were saved they take the weights."""

    masters: list[_Master]
    slots: Mapping[int, list[Slot]] = dataclasses.field(init=False)

    def item(self, path: Path, describe: Describe, slots: Mapping[int, list[Slot]]) -> Item:
        self.slots = slots
        return self

    def _each(self) -> Iterator[tuple[Slot, Pieces, bool]]:
        """With each comes whether it is the weight's own memory, as under ZeRO-3 in fp32."""
        for _, tensor, parameters in self.masters:
            for slot, (parameter, _) in zip(self.slots[id(tensor)], parameters, strict=True):
                name, weight = slot.names[0], getattr(parameter, "ds_tensor", parameter)
                pieces = slot.slice.cut(tensor, name) if slot.slice else pieces_of(tensor, name)
                yield slot, pieces, memory.ranges_intersect(weight, tensor) and weight.device == tensor.device

    def save(self, writer: Writer, path: Path) -> None:
        writer.branch(path)
        with writer.within(scoped=True):
            for slot, pieces, is_weight in self._each():
                if not is_weight:
                    writer.tensor((*path, slot.names[0]), None, pieces)

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        saved = reader.children(node)
        for slot, pieces, is_weight in self._each():
            if (weight := reader.weights.get((*slot.owner, slot.names[0]))) is None:
                continue  # The model reports it as missing, and it stays as it is.
            own = next((saved[name] for name in (weight.origin[-1], *slot.names) if name in saved), None)
            if not is_weight:
                reader.fill(pieces, own or weight, (*path, slot.names[0]), cast=reader.cast or not own)
            elif own:
                reader.use(own)
        return self


def _expand(state: dict[Any, Any], key: Key, view: View) -> None:
    engine: Any = view.module
    check_version("deepspeed")
    _refuse_unknown(engine, key)
    outer, layout = engine.optimizer, _LAYOUTS.get(type(engine.optimizer).__name__)
    masters = list(layout(outer)) if layout else []
    state[key] = dataclasses.replace(
        view,
        module=engine.module,
        originals=_originals(engine.module, masters, key),
        loaded=functools.partial(_drop_gathered, engine),
        former_prefix="module.",
    )
    if not (layout or isinstance(outer, torch.optim.Optimizer)):
        return
    prefix = "" if key == "model" else f"{key}_"

    def add(name: str, value: Any, *same: Any) -> None:
        """Where the state already holds the engine's optimizer or scheduler, that key is its name."""
        given = [own for own, held in state.items() if any(held is each for each in same)]
        if value is None or given:
            state.update(dict.fromkeys(given, value) if value is not None else {})
        elif prefix + name in state:
            raise InvalidError(f"the engine under {key} is stored with the key {prefix + name}. Rename yours")
        else:
            is_adapted = isinstance(value, Adapted)
            state[prefix + name] = value if is_adapted else _Implied(value, f"{prefix}deepspeed")

    add("optimizer", _with_masters(outer, masters, key) if layout else outer, outer, engine.basic_optimizer)
    add("scheduler", engine.lr_scheduler, engine.lr_scheduler)
    add("masters", _Masters(masters) if layout else None)
    add("loss_scaler", _loss_scaler(engine))
    add("deepspeed", _Counters(engine, _COUNTERS))


def expand(result: dict[Any, Any], state: Mapping[Any, Any]) -> None:
    """`result` starts as a copy of the user's `state`."""
    for key, value in state.items():
        view = value if isinstance(value, View) else View(value)
        if is_engine(view.module):
            _expand(result, key, view)
