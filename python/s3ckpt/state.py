"""Names memory for a save or a restore."""

import enum
from collections.abc import Sequence
from typing import Any

from . import values
from ._native import Struct, address, describe, ffi, lib, string, text
from .errors import InvalidError, NoMemoryError
from .paths import has_coded_key
from .records import KINDS, Kind

MAX_DIMS = 8

#: The C library's dtypes, by its own names for them, such as "bf16".
DTYPES: dict[str, int] = {
    text(lib.s3ckpt_dtype_name(code)): code for code in ffi.typeof("s3ckpt_dtype").elements
}


class Flags(enum.IntFlag):
    """s3ckpt.h says what each means."""

    NONE = 0
    PER_RANK = lib.S3CKPT_PER_RANK
    OPTIONAL = lib.S3CKPT_OPTIONAL
    CAPTURE_NOW = lib.S3CKPT_CAPTURE_NOW
    MUST_MATCH = lib.S3CKPT_MUST_MATCH
    MAY_DIFFER = lib.S3CKPT_MAY_DIFFER
    TIED = lib.S3CKPT_TIED


def _placement(flags: Flags, replica: tuple[int, int], from_rank: int | None) -> dict[str, Any]:
    bits = int(flags) if from_rank is None else int(flags) | lib.S3CKPT_FROM_RANK
    return {"flags": bits, "replica": replica[0], "replicas": replica[1], "from_rank": from_rank}


class TensorEntry:
    """A box of a tensor in the C library's terms. It may be added to one state after another."""

    __slots__ = ("_struct", "data", "fields", "flags", "has_coded_key", "name")

    def __init__(
        self,
        name: str,
        dtype: str,
        shape: Sequence[int],
        *,
        offset: Sequence[int] | None,
        extent: Sequence[int] | None,
        strides: Sequence[int] | None,
        flags: Flags,
        replica: tuple[int, int] = (0, 0),
        from_rank: int | None = None,
    ) -> None:
        if dtype not in DTYPES:
            raise InvalidError(f"{name}: the dtype is one of {', '.join(DTYPES)}, not {dtype!r}")
        if len(shape) > MAX_DIMS:
            raise InvalidError(f"{name} has {len(shape)} dimensions, and the most is {MAX_DIMS}. Reshape it")
        box = {}
        for field, numbers in (("offset", offset), ("extent", extent), ("strides", strides)):
            if numbers is not None:
                if len(numbers) != len(shape):
                    raise InvalidError(f"{name}: {field} {tuple(numbers)} does not fit shape {tuple(shape)}")
                box[field] = ffi.new("int64_t[]", list(numbers))
        placement = _placement(flags, replica, from_rank)
        self._struct = Struct(
            "tensor", dtype=DTYPES[dtype], ndim=len(shape), shape=tuple(shape), **box, **placement
        )
        self.fields, self.data, self.flags = self._struct.pointer, 0, placement["flags"]
        self.name, self.has_coded_key = string(name), has_coded_key(name)


class State:
    """Entries by name. `replica=(i, k)` says that this is copy i of k alike ones.

    What the C library refuses is not raised at once. It fails the save or restore, so that every rank hears.
    """

    def __init__(self, handle: Any = None) -> None:
        if handle is None:
            created = ffi.new("s3ckpt_state **")
            if lib.s3ckpt_state_new(created) != lib.S3CKPT_OK:
                raise NoMemoryError("out of memory")
            handle = ffi.gc(created[0], lib.s3ckpt_state_free)
        self.handle = handle
        #: Whatever owns the memory. A save holds these until it has captured them.
        self.owners: list[object] = []

    def add_tensor(
        self,
        name: str,
        data: int,
        dtype: str,
        shape: Sequence[int],
        *,
        owner: object,
        offset: Sequence[int] | None = None,
        extent: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        flags: Flags = Flags.NONE,
        replica: tuple[int, int] = (0, 0),
        from_rank: int | None = None,
    ) -> None:
        """Adds one box of a tensor of `shape`, at the host or GPU address `data`."""
        box = {"offset": offset, "extent": extent, "strides": strides}
        entry = TensorEntry(name, dtype, shape, **box, flags=flags, replica=replica, from_rank=from_rank)
        self.owners.append(owner)
        self.add_entry(entry, data)

    def add_entry(self, entry: TensorEntry, data: int, flags: int | None = None) -> None:
        """The caller sees to `owners`. `flags` replaces the entry's own."""
        if data != entry.data:
            entry.fields.data, entry.data = address(data), data
        if flags is not None and flags != entry.flags:
            entry.fields.flags = entry.flags = flags
        if entry.has_coded_key:
            self.require(values.FEATURE)
        lib.s3ckpt_add_tensor(self.handle, entry.name, entry.fields)

    def add_blob(
        self,
        name: str,
        data: bytes | bytearray | memoryview,
        kind: Kind = "blob",
        *,
        flags: Flags = Flags.NONE,
        replica: tuple[int, int] = (0, 0),
        from_rank: int | None = None,
    ) -> None:
        """To restore into, `data` is a bytearray of the stored length."""
        memory = ffi.from_buffer(data)
        blob = Struct(
            "blob",
            data=memory,
            length=len(memory),
            kind=KINDS.index(kind),
            **_placement(flags, replica, from_rank),
        )
        self.owners.append(memory)
        if has_coded_key(name) or (kind == "value" and values.needs_feature(data)):
            self.require(values.FEATURE)
        lib.s3ckpt_add_blob(self.handle, string(name), blob.pointer)

    def add_value(
        self, name: str, value: object, *, flags: Flags = Flags.NONE, allow_pickle: bool = False
    ) -> None:
        """Adds plain data to save."""
        self.add_blob(name, values.encode(value, name, allow_pickle=allow_pickle), "value", flags=flags)

    def require(self, feature: str) -> None:
        """Says that the entries use a feature of docs/format.md, which older releases then refuse to read."""
        lib.s3ckpt_state_require(self.handle, string(feature))

    def fail(self, reason: BaseException) -> None:
        """For a rank that could not gather its state: saving this one tells the other ranks why."""
        lib.s3ckpt_state_fail(self.handle, describe(reason))
