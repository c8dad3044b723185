"""Sharded training checkpoints in S3 or a directory. This layer needs no PyTorch; s3ckpt.torch does."""

from . import _native
from .checkpoint import Checkpoint
from .errors import (
    CancelledError,
    DamagedError,
    DeadlineError,
    DeniedError,
    DeviceError,
    Error,
    ExistsError,
    InProgressError,
    InvalidError,
    MismatchError,
    NoMemoryError,
    NotFoundError,
    PrunedError,
    StoreError,
    TooNewError,
    UnknownOutcomeError,
    UnsupportedError,
)
from .folders import restore_folder, save_folder
from .follower import Follower
from .job import Job
from .options import Collective, Policy, S3Options
from .records import Entry, Info, Item, Limits, Progress, Report, Spread
from .root import Root, new_run_id
from .state import Flags, State

__version__ = _native.text(_native.lib.s3ckpt_version())

__all__ = [
    "CancelledError",
    "Checkpoint",
    "Collective",
    "DamagedError",
    "DeadlineError",
    "DeniedError",
    "DeviceError",
    "Entry",
    "Error",
    "ExistsError",
    "Flags",
    "Follower",
    "InProgressError",
    "Info",
    "InvalidError",
    "Item",
    "Job",
    "Limits",
    "MismatchError",
    "NoMemoryError",
    "NotFoundError",
    "Policy",
    "Progress",
    "PrunedError",
    "Report",
    "Root",
    "S3Options",
    "Spread",
    "State",
    "StoreError",
    "TooNewError",
    "UnknownOutcomeError",
    "UnsupportedError",
    "new_run_id",
    "restore_folder",
    "save_folder",
]
