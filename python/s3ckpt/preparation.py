"""Lets a Python function be the `prepare` callback of a restore or a follower."""

from collections.abc import Callable
from typing import Any

from ._native import Owner, callback, describe, ffi, lib
from .checkpoint import Checkpoint
from .errors import Error
from .state import State

Prepare = Callable[[Checkpoint, State], None]


class Preparation:
    """It keeps the memory that `prepare` described alive, until `prepare` runs again."""

    def __init__(self, prepare: Prepare, owner: Owner, rank: int) -> None:
        # The callback must not refer to this object, or the memory would wait for a collection.
        lent: list[State] = []
        failures: list[Error] = []

        def prepare_c(_user: Any, handle: Any, state: Any, error: Any) -> int:
            lent[:], failures[:] = [State(state)], []
            try:
                with Checkpoint(handle, owner, borrowed=True) as checkpoint:
                    prepare(checkpoint, lent[0])
            except BaseException as failure:
                status = failure.status if isinstance(failure, Error) else lib.S3CKPT_CANCELLED
                if error:
                    error[0] = ffi.new("s3ckpt_error *", {"status": status, "rank": rank})[0]
                    error.message = describe(failure)[: len(error.message) - 1]
                if not isinstance(failure, Error):
                    raise
                failures.append(failure)
                return status
            return int(lib.S3CKPT_OK)

        signature = "s3ckpt_status(void *, s3ckpt_checkpoint *, s3ckpt_state *, s3ckpt_error *)"
        self.callback = callback(signature, prepare_c, lib.S3CKPT_CANCELLED)
        self._failures = failures

    def raise_own(self, error: Error) -> None:
        """If `prepare` caused the error, raises its exception, with the whole message and the traceback."""
        if self._failures and self._failures[0].status == error.status:
            raise self._failures[0] from self._failures[0].__cause__
