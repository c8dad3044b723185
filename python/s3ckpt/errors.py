"""One exception for each status of the C library. Most are also the built-in one that fits."""


class Error(Exception):
    """The message says what failed, where, and what to do. Details that do not apply are None."""

    status = 8
    rank: int | None = None
    operation: str | None = None
    key: str | None = None
    http_status: int | None = None
    s3_code: str | None = None
    request_id: str | None = None
    system_error: int | None = None
    #: Whether a Checkpointer's restore failed after it had begun to change the state.
    partly_written = False


class InvalidError(Error, ValueError):
    """A wrong argument, option or setting."""

    status = 1


class UnsupportedError(InvalidError, TypeError):
    """Something in the state cannot be stored or loaded, or only with `allow_pickle=True`."""


class NotFoundError(Error, FileNotFoundError):
    """There is no such checkpoint."""

    status = 2


class ExistsError(Error, FileExistsError):
    """The checkpoint or file is already there."""

    status = 3


class MismatchError(Error, ValueError):
    """Ranks disagree, or the state does not fit the checkpoint, in which case the names are given."""

    status = 4
    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


class DamagedError(Error):
    """Stored bytes are missing, malformed or fail their checksum."""

    status = 5


class TooNewError(Error):
    """The checkpoint was written by a newer s3ckpt."""

    status = 6


class DeniedError(Error, PermissionError):
    """Credentials are missing or wrong, or lack a permission."""

    status = 7


class StoreError(Error, OSError):
    """The store or the file system failed."""

    status = 8


class DeviceError(Error, RuntimeError):
    """The GPU driver or a collective failed."""

    status = 9


class DeadlineError(Error, TimeoutError):
    """A deadline passed, and the operation has failed."""

    status = 10


class CancelledError(Error):
    """The operation was cancelled or superseded."""

    status = 11


class UnknownOutcomeError(Error):
    """The save may or may not be committed."""

    status = 12


class NoMemoryError(Error, MemoryError):
    """Out of memory or threads."""

    status = 13


class PrunedError(Error):
    """The checkpoint was deleted while it was being read."""

    status = 14


class InProgressError(Error, TimeoutError):
    """A wait ran out of time. The save goes on."""

    status = 15


BY_STATUS = {kind.status: kind for kind in Error.__subclasses__()}
