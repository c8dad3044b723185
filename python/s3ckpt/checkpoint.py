"""Looks into one checkpoint, on this rank alone."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from ._native import Owner, Struct, address, call, callback, ffi, lib, string
from .errors import InvalidError, MismatchError
from .records import Entry, Info
from .state import DTYPES, Flags, State

Box = tuple[int, tuple[int, ...], tuple[int, ...]]


class Checkpoint:
    """Comes from Root.open, or is lent to the `prepare` of Root.restore."""

    def __init__(self, handle: Any, owner: Owner, *, borrowed: bool = False) -> None:
        self._pointer = handle
        self._owner = owner
        self._borrowed = borrowed
        self.info = Info.from_c(lib.s3ckpt_checkpoint_info(handle))

    @property
    def _handle(self) -> Any:
        if self._pointer is None:
            raise InvalidError(f"the checkpoint {self.info.name} is closed")
        return self._pointer

    @property
    def closed(self) -> bool:
        return self._pointer is None

    def close(self) -> None:
        if self._owner.inherited:
            return
        with self._owner.lock:
            handle, self._pointer = self._pointer, None
            if handle is not None and not self._borrowed:
                lib.s3ckpt_checkpoint_close(handle)

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def entries(self) -> list[Entry]:
        """Sorted by name."""
        with self._owner.lock:
            count = lib.s3ckpt_checkpoint_count(self._handle)
            return [Entry.from_c(lib.s3ckpt_checkpoint_entry(self._handle, index)) for index in range(count)]

    def find(self, name: str, rank: int | None = None) -> Entry | None:
        """With `rank`, that rank's copy of an entry that is per rank or differs, or None if it held none."""
        with self._owner.lock:
            entry = lib.s3ckpt_checkpoint_find(self._handle, string(name))
            if entry and (entry.per_rank or entry.differs) and rank is not None:
                found = ffi.new("s3ckpt_entry **")
                call(lib.s3ckpt_checkpoint_find_rank, self._handle, string(name), rank, found)
                entry = found[0]
            return Entry.from_c(entry) if entry else None

    def boxes(self, name: str) -> list[Box]:
        """The (rank, offset, extent) that an entry was saved in. A per-rank entry gives only its ranks."""
        found: list[Box] = []

        def visit(_user: Any, rank: int, offset: Any, extent: Any) -> None:
            ndim = entry.ndim if offset else 0
            found.append((rank, tuple(offset[i] for i in range(ndim)), tuple(extent[i] for i in range(ndim))))

        visitor = callback("void(void *, int, int64_t *, int64_t *)", visit)
        with self._owner.lock:
            entry = lib.s3ckpt_checkpoint_find(self._handle, string(name))
            if not entry:
                raise MismatchError(f"the checkpoint {self.info.name} has no entry {name}")
            call(
                lambda _: lib.s3ckpt_checkpoint_boxes(self._handle, entry, visitor, ffi.NULL) or lib.S3CKPT_OK
            )
        return found

    def read(self, state: State, stream: int = 0) -> None:
        with self._owner.lock:
            call(lib.s3ckpt_checkpoint_read, self._handle, state.handle, address(stream))

    def read_bytes(self, entries: Iterable[Entry], rank: int | None = None) -> dict[str, bytearray]:
        """Reads blobs, files and values, undecoded. To read `rank`'s copies, take entries from `find`."""
        state, found = State(), {}
        for entry in entries:
            data = found[entry.name] = bytearray(entry.bytes)
            if entry.per_rank:
                state.add_blob(entry.name, data, entry.kind, flags=Flags.PER_RANK, from_rank=rank)
            else:
                state.add_blob(entry.name, data, entry.kind, from_rank=rank)
        if found:
            self.read(state)
        return found

    def verify(self, *, quick: bool = False) -> None:
        """Raises DamagedError unless every byte is sound, or with `quick`, every object is there."""
        with self._owner.lock:
            call(lib.s3ckpt_checkpoint_verify, self._handle, quick, ffi.NULL, ffi.NULL)

    def export(
        self,
        destination: str | os.PathLike[str],
        *,
        select: Sequence[str] = (),
        exclude: Sequence[str] = (),
        strip_prefix: str | None = None,
        dtype: str | None = None,
        overwrite: bool = False,
        max_shard_bytes: int | None = None,
    ) -> None:
        """Writes safetensors and files to a folder or an s3:// prefix. `select` and `exclude` are globs."""
        if dtype is not None and dtype not in DTYPES:
            raise InvalidError(f'an export converts to "f32", "bf16" or "f16", not {dtype!r}')
        options = Struct(
            "export_options",
            select=list(select),
            select_count=len(select),
            exclude=list(exclude),
            exclude_count=len(exclude),
            strip_prefix=strip_prefix,
            dtype=dtype and DTYPES[dtype],
            overwrite=overwrite,
            max_shard_bytes=max_shard_bytes,
        )
        with self._owner.lock:
            call(lib.s3ckpt_export, self._handle, string(destination), options.pointer)
