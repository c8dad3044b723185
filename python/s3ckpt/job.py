"""A save in flight."""

import logging
from typing import Any

from ._native import Owner, call, ffi, lib
from .records import Report

log = logging.getLogger("s3ckpt")


def log_report(verb: str, report: Report) -> None:
    for warning in report.warnings:
        log.warning("%s", warning)
    log.info("%s %s", verb, report)


class Job:
    """It may be used from any thread, and outlive its root. Dropping it does not stop the save.

    In a forked child, every method raises InvalidError.
    """

    def __init__(self, handle: Any, owners: list[object]) -> None:
        self._handle = ffi.gc(handle, lib.s3ckpt_job_free)
        self._process = Owner("this save was started before a fork; only the parent can follow it")
        self._owners = owners
        self._report: Report | None = None

    def done(self) -> bool:
        """Whether the save has ended, well or not. This also lets go of memory that it has captured."""
        self._process.check()
        ended = bool(lib.s3ckpt_job_done(self._handle))
        if self._owners and (ended or lib.s3ckpt_job_captured(self._handle)):
            self._owners = []
        if ended and self._report is None:
            self._report = Report.from_c(lib.s3ckpt_job_report(self._handle))
            log_report("save of", self._report)
        return ended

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
