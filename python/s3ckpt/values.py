"""Plain Python data as tagged JSON, and back. docs/values.md lists the tags."""

import base64
import collections
import enum
import importlib
import io
import json
import math
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any

from . import standard_types
from .errors import DamagedError, Error, TooNewError, UnsupportedError

#: What a checkpoint names in `requires` if it uses a tag, key or tensor that the first release lacks.
FEATURE = "python-trees"

_ENCODERS: dict[type, tuple[str, Callable[[Any], Any]]] = {}
_DECODERS: dict[str, Callable[[Any], Any]] = {}
_NUMPY_KINDS = "biufc"
#: The tags that name a class, each with the base that such a class has.
_BASES = {"$enum": enum.Enum, "$namedtuple": tuple, "$dataclass": object}


def register(kind: type, tag: str, reduce: Callable[[Any], Any], rebuild: Callable[[Any], Any]) -> None:
    """Stores objects of exactly this type as `{tag: reduce(object)}`, where that is plain data.

    `reduce` raises UnsupportedError for an object that it cannot describe, which then needs a pickle.
    """
    _ENCODERS[kind] = tag, reduce
    _DECODERS[tag] = rebuild


def _to_base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _pairs(mapping: dict[Any, Any]) -> list[list[Any]]:
    return [[key, value] for key, value in mapping.items()]


def _from_numpy(value: Any) -> list[Any] | None:
    """[dtype, shape, bytes] of a numeric array; a scalar has no shape."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
        return None
    if value.dtype.kind not in _NUMPY_KINDS:
        return None
    shape = list(value.shape) if type(value) is numpy.ndarray else None
    return [value.dtype.str, shape, _to_base64(value.tobytes())]


def _to_numpy(fields: list[Any]) -> Any:
    import numpy

    dtype, shape, data = fields
    if numpy.dtype(dtype).kind not in _NUMPY_KINDS:
        raise ValueError(f"{dtype!r} is not a numeric dtype")
    flat = numpy.frombuffer(_from_base64(data), dtype)
    return flat.reshape(())[()] if shape is None else flat.reshape(shape).copy()


register(tuple, "$tuple", list, tuple)
register(set, "$set", lambda items: sorted(items, key=repr), set)
register(frozenset, "$frozenset", lambda items: sorted(items, key=repr), frozenset)
register(bytes, "$bytes", _to_base64, _from_base64)
register(bytearray, "$bytearray", _to_base64, lambda text: bytearray(_from_base64(text)))
register(
    io.BytesIO,
    "$bytesio",
    lambda file: _to_base64(file.getvalue()),
    lambda text: io.BytesIO(_from_base64(text)),
)
register(complex, "$complex", lambda number: [number.real, number.imag], lambda parts: complex(*parts))
register(collections.OrderedDict, "$ordered", _pairs, collections.OrderedDict)
register(collections.Counter, "$counter", _pairs, lambda pairs: collections.Counter(dict(pairs)))
_DECODERS.update(
    {
        "$dict": dict,
        "$float": lambda word: {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}[word],
        "$int": lambda digits: int(digits, 16),
        "$str": lambda text: _from_base64(text).decode(errors="surrogatepass"),
        "$numpy": _to_numpy,
    }
)
for _kind, _name, _reduce, _rebuild in standard_types.TYPES:
    register(_kind, _name, _reduce, _rebuild)
_DECODERS.update(
    {"$defaultdict": standard_types.to_defaultdict, "$numpy.random": standard_types.to_generator}
)

_LATER_TAGS = [tag for _, tag, _, _ in standard_types.TYPES]
_LATER_TAGS += ["$defaultdict", "$numpy.random", *_BASES, "$torch.version"]
_LATER_TAG = re.compile(b'{"(%s)":' % "|".join(map(re.escape, _LATER_TAGS)).encode())


def needs_feature(encoded: bytes | bytearray | memoryview) -> bool:
    """Whether the value has a tag that the first release cannot read. Quotes in strings are escaped."""
    return _LATER_TAG.search(encoded) is not None


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find_class(name: str, base: type, *, may_import: bool = False) -> Any:
    """The subclass of `base` that has this name, or None. Importing runs code, so it needs leave."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    if found is None and may_import:
        try:
            found = importlib.import_module(module)
        except ImportError:
            return None
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, base) else None


def _by_class(value: Any) -> tuple[str, list[Any]] | None:
    """An enum member, a named tuple or a dataclass, if its class can be found again by its name."""
    name = class_name(type(value))
    if find_class(name, object) is not type(value):
        return None
    if isinstance(value, enum.Enum) and type(value).__members__.get(value.name) is value:
        return "$enum", [name, value.name]
    if isinstance(value, tuple) and hasattr(value, "_fields") and not getattr(value, "__dict__", None):
        return "$namedtuple", [name, dict(zip(value._fields, value, strict=True))]
    return ("$dataclass", [name, vars(value)]) if standard_types.is_record(type(value)) else None


def _of_class(tag: str, fields: list[Any], where: str, allow_pickle: bool) -> Any:
    name, contents = fields
    kind = find_class(name, _BASES[tag], may_import=allow_pickle)
    if kind is None:
        raise UnsupportedError(f"{where} holds a {name}, which is not defined here. Import its module first")
    if tag == "$enum" and contents in kind.__members__:
        return kind.__members__[contents]
    if tag == "$namedtuple" and tuple(contents) == getattr(kind, "_fields", None):
        return tuple.__new__(kind, contents.values())
    if tag == "$dataclass" and standard_types.is_record(kind):
        return standard_types.to_record(kind, contents)
    raise UnsupportedError(f"{where} holds a {name} with {contents!r}, which that class no longer has")


def _is_json_text(text: str) -> bool:
    return "\0" not in text and (text.isascii() or not any("\ud800" <= c <= "\udfff" for c in text))


def _is_json_key(key: object) -> bool:
    return type(key) is str and not key.startswith("$") and _is_json_text(key)


def _tag(value: Any, where: str, allow_pickle: bool) -> Any:
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is int:
        return value if -(2**63) <= value < 2**63 else {"$int": f"{value:x}"}
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if kind is str:
        return value if _is_json_text(value) else {"$str": _to_base64(value.encode(errors="surrogatepass"))}
    if kind is list:
        return [_tag(item, f"{where}[{index}]", allow_pickle) for index, item in enumerate(value)]
    if kind is collections.defaultdict and (factory := standard_types.factory_name(value)):
        return {"$defaultdict": [factory, _tag(dict(value), where, allow_pickle)]}
    if kind in (dict, collections.defaultdict):
        items = [(key, _tag(item, f"{where}[{key!r}]", allow_pickle)) for key, item in value.items()]
        if all(map(_is_json_key, value)):
            return dict(items)
        return {"$dict": [[_tag(key, f"a key of {where}", allow_pickle), item] for key, item in items]}
    if (fields := _from_numpy(value)) is not None:
        return {"$numpy": fields}
    try:
        reduced = _reduced(value)
    except UnsupportedError as refusal:
        if not allow_pickle:
            raise UnsupportedError(f"{where}: {refusal}") from None
        reduced = None
    if reduced:
        return {reduced[0]: _tag(reduced[1], where, allow_pickle)}
    return {"$pickle": _to_base64(_pickled(value, where, allow_pickle))}


def _reduced(value: Any) -> tuple[str, Any] | None:
    if type(value) in _ENCODERS:
        tag, reduce = _ENCODERS[type(value)]
        return tag, reduce(value)
    if generator := standard_types.from_generator(value):
        return "$numpy.random", generator
    return _by_class(value)


def _pickled(value: object, where: str, allow_pickle: bool) -> bytes:
    kind = f"{type(value).__module__}.{type(value).__qualname__}"
    if not allow_pickle:
        raise UnsupportedError(
            f"{where} is a {kind}, which is not plain data. Convert it, give it state_dict and "
            "load_state_dict methods, or pass allow_pickle=True when saving and when loading"
        )
    try:
        return pickle.dumps(value, protocol=5)
    except Exception as error:
        raise UnsupportedError(f"{where} is a {kind}, which cannot be pickled: {error}") from error


def encode(value: object, where: str = "the value", *, allow_pickle: bool = False) -> bytes:
    """`where` names the value in errors."""
    try:
        return json.dumps(_tag(value, where, allow_pickle), separators=(",", ":"), allow_nan=False).encode()
    except RecursionError:
        if not allow_pickle:
            raise UnsupportedError(f"{where} contains itself, or is nested too deeply") from None
    return json.dumps({"$pickle": _to_base64(_pickled(value, where, True))}, separators=(",", ":")).encode()


def _unpickled(data: bytes, where: str, allow_pickle: bool) -> Any:
    if not allow_pickle:
        raise UnsupportedError(
            f"{where} was pickled, and loading it would run code from the checkpoint. If you trust whoever "
            "could have written it, pass allow_pickle=True"
        )
    try:
        return pickle.loads(data)
    except Exception as error:
        raise UnsupportedError(f"{where} cannot be unpickled here: {error!r}") from error


def decode(data: bytes | bytearray, where: str = "the value", *, allow_pickle: bool = False) -> Any:
    def untag(fields: dict[str, Any]) -> Any:
        tag = next(iter(fields), "")
        if len(fields) != 1 or not tag.startswith("$"):
            return fields
        if tag == "$pickle":
            return _unpickled(_from_base64(fields[tag]), where, allow_pickle)
        if tag in _BASES:
            return _of_class(tag, fields[tag], where, allow_pickle)
        if tag not in _DECODERS:
            remedy = "Import s3ckpt.torch first" if tag.startswith("$torch.") else "Upgrade s3ckpt"
            raise TooNewError(f"{where} holds the unknown tag {tag}. {remedy}")
        return _DECODERS[tag](fields[tag])

    try:
        return json.loads(data, object_hook=untag)
    except Error:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError) as error:
        raise DamagedError(f"{where} is not well-formed tagged JSON: {error!r}") from error
