"""Everyday types of the standard library and of NumPy, taken apart into plain data and put together again."""

import argparse
import collections
import dataclasses
import datetime
import pathlib
import random
import sys
import types
from collections.abc import Callable
from typing import Any

from .errors import UnsupportedError

_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set, tuple)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_HOOKS = ("__new__", "__del__", "__slots__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


def is_record(kind: type) -> bool:
    """Whether an instance is nothing but its attributes: a namespace, or an ordinary dataclass."""
    return kind in NAMESPACES or (
        dataclasses.is_dataclass(kind)
        and not any(vars(base).get(hook) for base in kind.__mro__[:-1] for hook in _HOOKS)
    )


def to_record(kind: Any, attributes: dict[str, Any]) -> Any:
    """It runs no code of the class."""
    record = kind.__new__(kind)
    vars(record).update(attributes)
    return record


def _to_random(state: tuple[Any, ...]) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _from_datetime(moment: datetime.datetime) -> str:
    if moment.fold or not isinstance(moment.tzinfo, datetime.timezone | None):
        raise UnsupportedError("a datetime in a named time zone needs allow_pickle=True. Convert it to UTC")
    return moment.isoformat()


#: For each type: its tag, the function that takes it apart, and the one that puts it together.
TYPES: list[tuple[type, str, Callable[[Any], Any], Callable[[Any], Any]]] = [
    (pathlib.PosixPath, "$path", str, pathlib.PosixPath),
    (pathlib.PurePosixPath, "$purepath", str, pathlib.PurePosixPath),
    (argparse.Namespace, "$namespace", vars, lambda fields: argparse.Namespace(**fields)),
    (types.SimpleNamespace, "$simplenamespace", vars, lambda fields: types.SimpleNamespace(**fields)),
    (
        collections.deque,
        "$deque",
        lambda queue: [list(queue), queue.maxlen],
        lambda both: collections.deque(*both),
    ),
    (range, "$range", lambda span: [span.start, span.stop, span.step], lambda three: range(*three)),
    (random.Random, "$random", random.Random.getstate, _to_random),
    (datetime.datetime, "$datetime", _from_datetime, datetime.datetime.fromisoformat),
    (datetime.date, "$date", datetime.date.isoformat, datetime.date.fromisoformat),
    (
        datetime.timedelta,
        "$timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda three: datetime.timedelta(*three),
    ),
]


def factory_name(mapping: collections.defaultdict[Any, Any]) -> str | None:
    """The name of a defaultdict's factory, if that is a built-in type."""
    return next((name for name, kind in _FACTORIES.items() if kind is mapping.default_factory), None)


def to_defaultdict(fields: list[Any]) -> collections.defaultdict[Any, Any]:
    factory, items = fields
    return collections.defaultdict(_FACTORIES[factory], items)


def from_generator(value: Any) -> list[Any] | None:
    """[class, state, seed sequence] of NumPy's Generator or RandomState, or None for anything else."""
    module = sys.modules.get("numpy.random")
    if module is None or type(value) not in (module.Generator, module.RandomState):
        return None
    if type(value) is module.RandomState:
        state, seeds = value.get_state(legacy=False), None
    else:
        state, seeds = value.bit_generator.state, getattr(value.bit_generator, "seed_seq", None)
    if state["bit_generator"] not in _BIT_GENERATORS:
        return None
    return [
        type(value).__name__,
        state,
        seeds.state if seeds and type(seeds) is module.SeedSequence else None,
    ]


def to_generator(fields: list[Any]) -> Any:
    import numpy.random

    kind, state, seeds = fields
    if state["bit_generator"] not in _BIT_GENERATORS or (seeds and seeds["pool_size"] > 1 << 16):
        raise ValueError("this is no generator of NumPy's")
    bits = getattr(numpy.random, state["bit_generator"])(numpy.random.SeedSequence(**seeds) if seeds else 0)
    if kind == "Generator":
        bits.state = state
        return numpy.random.Generator(bits)
    legacy = numpy.random.RandomState(bits)
    legacy.set_state(state)
    return legacy


def generator_setter(live: Any, saved: Any) -> Callable[[], object] | None:
    """If both are random generators of one kind, a function that gives `live` the state of `saved`."""
    if type(live) is not type(saved):
        return None
    if type(live) is random.Random:
        return lambda: live.setstate(saved.getstate())
    ours, theirs = from_generator(live), from_generator(saved)
    if not (ours and theirs and ours[1]["bit_generator"] == theirs[1]["bit_generator"]):
        return None
    if ours[0] == "RandomState":
        return lambda: live.set_state(theirs[1])
    return lambda: live.bit_generator.__setstate__(saved.bit_generator.__getstate__())
