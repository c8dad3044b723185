"""Fetches each new latest checkpoint of a root."""

import time
from typing import Any

from ._native import Owner, Struct, address, call, ffi, lib, string
from .checkpoint import Checkpoint
from .errors import Error, InProgressError, InvalidError, StoreError
from .job import announce, log_warnings
from .options import ReportCallback
from .preparation import Preparation
from .records import Report


class Follower:
    """Comes from Root.follow. s3ckpt.h has the contract. Every rank calls `fetch`."""

    def __init__(
        self,
        root: Any,
        owner: Owner,
        preparation: Preparation | None,
        on_report: ReportCallback | None,
        poll: float,
        **options: Any,
    ) -> None:
        if not poll > 0:
            raise InvalidError(f"poll is a number of seconds above 0, not {poll!r}")
        #: The checkpoint that was fetched last. What is read from it comes from the follower's copy.
        self.checkpoint: Checkpoint | None = None
        self._root, self._owner, self._preparation, self._poll = root, owner, preparation, poll
        self._on_report, self._trouble = on_report, ""
        self._options = Struct(
            "follow_options", prepare=preparation and preparation.callback, poll_seconds=poll, **options
        )
        opened = ffi.new("s3ckpt_follower **")
        call(lib.s3ckpt_follower_open, opened, root, ffi.NULL, self._options.pointer)
        self._pointer = opened[0]

    @property
    def closed(self) -> bool:
        return self._pointer is None

    def close(self) -> None:
        """Frees the follower's copy. On another thread, a `fetch` that is waiting then returns None."""
        if not self._owner.inherited:
            with self._owner.lock:
                handle, self._pointer = self._pointer, None
                self._hold(None)
                lib.s3ckpt_follower_close(handle or ffi.NULL)

    def _hold(self, checkpoint: Checkpoint | None) -> None:
        if self.checkpoint:
            self.checkpoint.close()
        self.checkpoint = checkpoint

    def fetch(self, timeout: float | None = None) -> Checkpoint | None:
        """Waits for a new checkpoint, and fetches it. After `timeout` seconds without one it returns None.

        It raises StoreError if the store was still failing then. The root is free for others between looks.
        """
        started = time.monotonic()
        while True:
            with self._owner.lock:
                if self.closed:
                    return None
                if self._look():
                    return self.checkpoint
                left = self._poll if timeout is None else started + timeout - time.monotonic()
                expired = ffi.new("bool *")
                if timeout is not None:
                    call(lib.s3ckpt_any_rank, self._root, left <= 0, expired)
            if expired[0] and self._trouble:
                raise StoreError(f"no checkpoint could be fetched in {timeout:g} s; {self._trouble}")
            if expired[0]:
                return None
            time.sleep(max(min(self._poll, left), 0))

    def _look(self) -> bool:
        """Looks once, and is true if that brought a checkpoint."""
        fetched = ffi.new("s3ckpt_checkpoint **")
        trouble = ""
        try:
            call(lib.s3ckpt_follower_fetch, self._pointer, 0, fetched)
        except InProgressError as error:
            trouble = str(error)
        except Error as error:
            if self._preparation:
                self._preparation.raise_own(error)
            raise
        finally:
            log_warnings(self._root)
            if fetched[0] or not lib.s3ckpt_follower_report(self._pointer):
                self._hold(Checkpoint(fetched[0], self._owner, borrowed=True) if fetched[0] else None)
        self._trouble = trouble
        return bool(fetched[0])

    @property
    def _handle(self) -> Any:
        if self.checkpoint is None:
            raise InvalidError("the follower holds no checkpoint; fetch one first")
        return self._pointer

    def apply(self, stream: int = 0) -> Report:
        """Fills the state that `prepare` described, and makes no request."""
        with self._owner.lock:
            call(lib.s3ckpt_follower_apply, self._handle, address(stream))
            report = self.report
        announce("restore", report, self._on_report)
        return report

    @property
    def report(self) -> Report:
        with self._owner.lock:
            return Report.from_c(lib.s3ckpt_follower_report(self._handle))

    def has_changed(self, name: str) -> bool:
        """Whether what was fetched of this entry differs from the fetch before."""
        with self._owner.lock:
            return bool(lib.s3ckpt_follower_changed(self._handle, string(name)))
