"""What the library tells about saves, restores and checkpoints, copied out of its structs."""

import json
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta, timezone
from typing import Any, Literal, TypeVar

from . import values
from ._native import NO_STEP, ffi, lib, text
from .errors import Error
from .options import Policy

_Record = TypeVar("_Record")

Kind = Literal["blob", "value", "file", "tensor"]
KINDS: tuple[Kind, ...] = ("blob", "value", "file", "tensor")


def _copy(record: type[_Record], source: Any, **converted: Any) -> _Record:
    """Fields that are not given have the same name in C."""
    for each in fields(record):  # type: ignore[arg-type]
        if each.name not in converted:
            value = getattr(source, each.name)
            converted[each.name] = text(value) if isinstance(value, ffi.CData) else value
    return record(**converted)


def _step(step: int) -> int | None:
    return None if step == NO_STEP else step


@dataclass(frozen=True)
class Spread:
    """One figure across the ranks."""

    min: float
    max: float
    mean: float
    median: float
    deviation: float
    slowest_rank: int


@dataclass(frozen=True)
class Report:
    """One save or restore, on this rank. The stages overlap, so their times do not add up."""

    name: str
    step: int | None
    skipped: bool
    bytes: int
    stored_bytes: int
    metadata_bytes: int
    requests: int
    retries: int
    seconds: float
    blocked_seconds: float
    copy_seconds: float
    transfer_seconds: float
    commit_seconds: float
    ranks: Spread
    warnings: tuple[str, ...]
    receipt: str

    @staticmethod
    def from_c(report: Any) -> "Report":
        warnings = tuple(text(report.warnings).splitlines())
        ranks = _copy(Spread, report.ranks)
        return _copy(Report, report, step=_step(report.step), ranks=ranks, warnings=warnings)

    def __str__(self) -> str:
        if self.skipped:
            return f"{self.name}: skipped, since it exists"
        return (
            f"{self.name}: {self.bytes / 1e6:,.1f} MB ({self.stored_bytes / 1e6:,.1f} MB stored) in "
            f"{self.seconds:.2f} s; blocked {self.blocked_seconds:.2f} s, copy {self.copy_seconds:.2f} s, "
            f"transfer {self.transfer_seconds:.2f} s, commit {self.commit_seconds:.2f} s; "
            f"{self.requests} requests, {self.retries} retries; slowest rank {self.ranks.slowest_rank}"
        )


def _metadata(stored: str) -> dict[str, Any]:
    try:
        decoded = values.decode(stored.encode(errors="surrogateescape"))
    except Error:
        decoded = None
    # Other writers may store any JSON object, with keys that only look like tags.
    return decoded if isinstance(decoded, dict) else dict(json.loads(stored or "{}"))


@dataclass(frozen=True)
class Info:
    """What a checkpoint's manifest says."""

    name: str
    name_template: str
    save_id: str
    step: int | None
    timeline: int
    committed: datetime | None
    world_size: int
    bytes: int
    stored_bytes: int
    metadata: dict[str, Any]
    upload_seconds: Spread
    #: Its save applied this policy.
    policy: Policy | None = field(default=None, kw_only=True)
    #: An incremental checkpoint keeps part of its bytes in the folders of these names.
    needs: tuple[str, ...] = field(default=(), kw_only=True)

    @staticmethod
    def from_c(info: Any) -> "Info":
        epoch = datetime.fromtimestamp(0, timezone.utc)
        return _copy(
            Info,
            info,
            step=_step(info.step),
            committed=epoch + timedelta(milliseconds=info.committed_ms) if info.committed_ms else None,
            metadata=_metadata(text(info.metadata)),
            upload_seconds=_copy(Spread, info.upload_seconds),
            policy=Policy.from_c(info.policy) if info.policy else None,
            needs=tuple(text(info.needs[i].name) for i in range(info.need_count)),
        )


@dataclass(frozen=True)
class Item(Info):
    """A checkpoint in a listing. Without a readable manifest, it has only what the keys tell."""

    state: Literal["committed", "incomplete", "damaged"]
    pinned: bool
    deleted: bool
    reason: str
    freed_bytes: int

    @staticmethod
    def from_c(item: Any) -> "Item":
        state = ("committed", "incomplete", "damaged")[item.condition]
        return _copy(Item, item, state=state, **vars(Info.from_c(item.info)))


@dataclass(frozen=True)
class Entry:
    """One entry of a checkpoint. What is not a tensor shows as one dimension of "u8"."""

    name: str
    kind: Kind
    per_rank: bool
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    stored_bytes: int
    boxes: int
    #: The ranks' copies differed, and each is kept.
    differs: bool = False
    #: The ranks' copies differed, and only the lowest rank's is kept.
    one_of_differing: bool = False

    @staticmethod
    def from_c(entry: Any) -> "Entry":
        """It names the fields, since `_copy` is slow and a restore reads every entry."""
        return Entry(
            name=text(entry.name),
            kind=KINDS[entry.kind],
            per_rank=entry.per_rank,
            dtype=text(lib.s3ckpt_dtype_name(entry.dtype)),
            shape=tuple(entry.shape[0 : entry.ndim]),
            bytes=entry.bytes,
            stored_bytes=entry.stored_bytes,
            boxes=entry.boxes,
            differs=entry.differs,
            one_of_differing=entry.one_of_differing,
        )
