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
class Limits:
    """A save's seconds, split by what it was waiting for."""

    copy: float = 0
    processors: float = 0
    network: float = 0
    throttling: float = 0
    cap: float = 0
    earlier_saves: float = 0
    commit: float = 0


@dataclass(frozen=True)
class Progress:
    """How much of a save has reached the store, in bytes before compression, on the ranks counted."""

    bytes_done: int
    bytes_total: int
    world_size: int
    ranks_counted: int
    slowest_rank: int
    slowest_fraction: float
    #: This is the lowest rank that should have been heard from, and has not.
    silent_rank: int | None
    #: The oldest of the ranks' figures is this old.
    age_seconds: float

    @staticmethod
    def from_c(progress: Any) -> "Progress":
        return _copy(
            Progress, progress, silent_rank=progress.silent_rank if progress.silent_rank >= 0 else None
        )

    @property
    def fraction(self) -> float:
        return self.bytes_done / self.bytes_total if self.bytes_total else self.slowest_fraction

    def __str__(self) -> str:
        words = f"{self.fraction:.0%} of {self.bytes_total / 1e6:,.1f} MB sent"
        if self.ranks_counted > 1:
            words += f"; rank {self.slowest_rank} is the slowest, at {self.slowest_fraction:.0%}"
        return words if self.silent_rank is None else f"{words}; no word from rank {self.silent_rank}"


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
    failed: bool = False
    #: For a save that succeeded, this names the largest of `limits`, and `advice` says what to change.
    limited_by: str = ""
    advice: str = ""
    limits: Limits = Limits()
    store_wait_seconds: float = 0.0
    spare_bytes: int = 0
    overlapped_bytes: int = 0

    @staticmethod
    def from_c(report: Any) -> "Report":
        warnings = tuple(text(report.warnings).splitlines())
        ranks = _copy(Spread, report.ranks)
        limits = _copy(Limits, report.limits)
        return _copy(Report, report, step=_step(report.step), ranks=ranks, warnings=warnings, limits=limits)

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """Every number in it, under names such as "seconds" and "limits/network"."""
        figures = {**vars(self), "warnings": len(self.warnings)}
        for group in ("ranks", "limits") if self.limited_by else ("ranks",):
            figures |= {f"{group}/{name}": value for name, value in vars(figures[group]).items()}
        if self.seconds:
            figures["bytes_per_second"] = self.bytes / self.seconds
        return {
            prefix + name: int(value) if isinstance(value, bool) else value
            for name, value in figures.items()
            if isinstance(value, int | float)
        }

    def __str__(self) -> str:
        if self.skipped:
            return f"{self.name}: skipped, since it exists"
        if self.failed:
            return f"{self.name}: failed after {self.seconds:.2f} s"
        overlapped = f", {self.overlapped_bytes / 1e6:,.1f} MB overlapped" if self.overlapped_bytes else ""
        return (
            f"{self.name}: {self.bytes / 1e6:,.1f} MB "
            f"({self.stored_bytes / 1e6:,.1f} MB stored{overlapped}) in "
            f"{self.seconds:.2f} s; blocked {self.blocked_seconds:.2f} s, copy {self.copy_seconds:.2f} s, "
            f"transfer {self.transfer_seconds:.2f} s, commit {self.commit_seconds:.2f} s; "
            f"{self.requests} requests, {self.retries} retries; slowest rank {self.ranks.slowest_rank}"
        ) + (f"; limited by {self.limited_by}: {self.advice}" if self.limited_by else "")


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
    #: An unfinished save has this, once it has run for some seconds.
    progress: Progress | None = None

    @staticmethod
    def from_c(item: Any) -> "Item":
        state = ("committed", "incomplete", "damaged")[item.condition]
        progress = Progress.from_c(item.progress) if item.progress else None
        return _copy(Item, item, state=state, progress=progress, **vars(Info.from_c(item.info)))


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
