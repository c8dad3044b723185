"""Settings of a root. None means the C library's default, which s3ckpt.h gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypedDict

from ._native import Struct, choice, lib, text

IfExists = Literal["refuse", "skip", "replace"]
#: It gets the numbers of each save and restore, under names such as "save/seconds".
ReportCallback = Callable[[dict[str, float]], object]


@dataclass(frozen=True, kw_only=True)
class S3Options:
    """Whatever is left unset comes from the standard AWS_* variables and files."""

    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None
    access_key_id: str | None = None
    secret_access_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    ca_bundle: str | None = None
    storage_class: str | None = None
    encryption: str | None = None
    kms_key_id: str | None = None
    addressing: Literal["auto", "path", "virtual"] = "auto"
    max_bytes_per_second: int | None = None
    stall_seconds: float | None = None
    retry_seconds: float | None = None
    anonymous: bool = False
    requester_pays: bool = False

    def to_c(self) -> Struct:
        addressing = choice(
            "addressing",
            self.addressing,
            auto=lib.S3CKPT_ADDRESSING_AUTO,
            path=lib.S3CKPT_ADDRESSING_PATH,
            virtual=lib.S3CKPT_ADDRESSING_VIRTUAL,
        )
        return Struct("s3_options", **{**vars(self), "addressing": addressing})


@dataclass(frozen=True, kw_only=True)
class Policy:
    """A checkpoint is kept if any rule keeps it. Pinned and named ones, and the latest commit, always are."""

    keep: int
    keep_every: int | None = None
    keep_within: float | None = None
    keep_best: int | None = None
    metric: str | None = None
    maximize: bool = False
    grace_seconds: float | None = None

    def to_c(self) -> Struct:
        return Struct("policy", **vars(self))

    @staticmethod
    def from_c(policy: Any) -> "Policy":
        return Policy(
            keep=policy.keep,
            keep_every=policy.keep_every or None,
            keep_within=policy.keep_within or None,
            keep_best=policy.keep_best or None,
            metric=text(policy.metric) or None,
            maximize=policy.maximize,
            grace_seconds=policy.grace_seconds or None,
        )


class RootOptions(TypedDict, total=False):
    """The keywords of Root that do not concern ranks, for layers that pass them on."""

    keep: int | Policy | None
    template: str | None
    s3: S3Options | None
    timeout: float | None
    memory_budget: int | None
    part_size: int | None
    connections: int | None
    threads: int | None
    compression: Literal["auto", "on", "off", "compatible"]
    differing_replicas: Literal["fail", "first"]
    incremental: bool
    longest_chain: int | None
    on_report: ReportCallback | None


class Collective(Protocol):
    """The trainer's collectives, on host memory. They run on the calling thread, and keep a deadline."""

    rank: int
    size: int

    def broadcast(self, data: memoryview, from_rank: int) -> None: ...

    def all_gather(self, mine: memoryview, everyone: memoryview) -> None: ...
