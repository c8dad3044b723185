"""A save in flight."""

import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ._native import Owner, call, describe, ffi, lib, text
from .errors import Error
from .options import ReportCallback
from .records import Progress, Report

log = logging.getLogger("s3ckpt")

#: A save's progress is logged at most this often.
PROGRESS_SECONDS = 10.0


def log_warnings(root: Any) -> None:
    """Logs the C root's warnings that belong to no report."""
    line = ffi.new("char[]", 4096)
    while lib.s3ckpt_take_warning(root, line, len(line)):
        log.warning("%s", text(line))


def announce(operation: str, report: Report, on_report: ReportCallback | None) -> None:
    """Logs the report of a "save" or "restore", and offers it to the callback, which cannot fail it."""
    for warning in report.warnings:
        log.warning("%s", warning)
    log.info("%s of %s", operation, report)
    try:
        if on_report is not None:
            on_report(report.as_dict(f"{operation}/"))
    except Exception:
        log.exception("on_report failed for the %s of %s", operation, report.name)


class Confirmation:
    """A save's last check, which a thread of the library runs. The save fails if this is gone by then."""

    _numbers = itertools.count(1)
    waiting: "weakref.WeakValueDictionary[int, Confirmation]" = weakref.WeakValueDictionary()

    def __init__(self, check: Callable[[], object]) -> None:
        self.check = check
        number = next(self._numbers)
        self.waiting[number] = self
        self.options = {"confirm": _confirm, "confirm_user": ffi.cast("void *", number)}


@ffi.callback("s3ckpt_status(void *, s3ckpt_error *)", error=lib.S3CKPT_CANCELLED)  # type: ignore[untyped-decorator]
def _confirm(user: Any, error: Any) -> int:
    confirmation = Confirmation.waiting.get(int(ffi.cast("uintptr_t", user)))
    if confirmation is None:
        return int(lib.S3CKPT_CANCELLED)
    try:
        confirmation.check()
    except Exception as failure:
        error.message = describe(failure)[: len(error.message) - 1]
        return int(failure.status if isinstance(failure, Error) else lib.S3CKPT_CANCELLED)
    return int(lib.S3CKPT_OK)


class Job:
    """It may be used from any thread, and outlive its root. Dropping it does not stop the save.

    In a forked child, every method raises InvalidError.
    """

    def __init__(
        self,
        handle: Any,
        owners: list[object],
        on_report: ReportCallback | None = None,
        confirmation: Confirmation | None = None,
    ) -> None:
        self._handle = ffi.gc(handle, lib.s3ckpt_job_free)
        self._process = Owner("this save was started before a fork; only the parent can follow it")
        self._owners = owners
        self._confirmation = confirmation
        self._report: Report | None = None
        self._on_report = on_report
        self._announced = threading.Lock()
        self._started = self._logged = time.monotonic()

    def hold_only(self, owners: Sequence[object]) -> None:
        """Lets go of the state's other memory, which the caller keeps from reuse until it is captured."""
        if self._owners:
            self._owners = list(owners)

    def captured(self) -> bool:
        """Whether the library has finished reading the state's memory."""
        self._process.check()
        return bool(lib.s3ckpt_job_done(self._handle) or lib.s3ckpt_job_captured(self._handle))

    def done(self) -> bool:
        """Whether the save has ended, well or not. This also lets go of memory that it has captured."""
        self._process.check()
        ended = bool(lib.s3ckpt_job_done(self._handle))
        if self._owners and (ended or lib.s3ckpt_job_captured(self._handle)):
            self._owners = []
        if ended and self._report is None:
            self._confirmation = None
            self._report = Report.from_c(lib.s3ckpt_job_report(self._handle))
            if self._announced.acquire(blocking=False):
                announce("save", self._report, self._on_report)
        self.log_progress()
        return ended

    @property
    def progress(self) -> Progress:
        """How far the save is. After some seconds the coordinator's job counts the other ranks too."""
        self._process.check()
        return Progress.from_c(lib.s3ckpt_job_progress(self._handle))

    def log_progress(self) -> None:
        """Logs the progress of a save in flight, unless that was done a moment ago."""
        now = time.monotonic()
        if self._report is None and now - self._logged >= PROGRESS_SECONDS:
            self._logged = now
            log.info("saving for %.0f s: %s", now - self._started, self.progress)

    def wait(self, timeout: float | None = None) -> Report:
        """Returns once the save is committed, or raises its failure.

        After `timeout` seconds it raises InProgressError, a TimeoutError, and the save goes on.
        """
        self._process.check()
        try:
            call(lib.s3ckpt_job_wait, self._handle, -1.0 if timeout is None else max(timeout, 0.0))
        finally:
            self.done()
        assert self._report is not None
        return self._report

    def cancel(self) -> None:
        """Asks the save to stop, on all ranks. It may commit all the same; `wait` tells."""
        self._process.check()
        lib.s3ckpt_job_cancel(self._handle)

    @property
    def report(self) -> Report | None:
        """None until the save has ended."""
        self.done()
        return self._report
