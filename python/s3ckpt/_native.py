"""The C library, and the rules for calling it. cffi releases the GIL during every call."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import errors

BUILT = Path(__file__).resolve().parent / "_built"
LATEST = NO_STEP = -1

try:
    from ._built import header as _header

    ffi: Any = _header.ffi
    lib: Any = ffi.dlopen(str(BUILT / "libs3ckpt.so"))
except (ImportError, OSError) as _error:
    raise ImportError(
        f"s3ckpt cannot load its C library: {_error}. In the source folder, run `scripts/setup build` for "
        "the system's libraries, then `pip install .`"
    ) from _error


class _Raised(threading.local):
    """What a callback raised. It cannot cross the C frames, so it waits here until they have returned."""

    exception: BaseException | None = None


_raised = _Raised()


def _keep(_kind: object, exception: BaseException, _traceback: object) -> None:
    if _raised.exception is None:
        _raised.exception = exception


def callback(signature: str, function: Any, failure: Any = None) -> Any:
    """For the calling thread only. If `function` raises, C sees `failure`, and `call` then raises it."""
    return ffi.callback(signature, function, error=failure, onerror=_keep)


def while_waiting(function: Callable[[], object]) -> Any:
    """An `interrupted` callback that calls `function`. Signal handlers run in it, so Ctrl-C raises."""

    def ask(_user: Any) -> bool:
        function()
        return _raised.exception is not None

    return callback("bool(void *)", ask, True)


def call(function: Any, *arguments: Any) -> None:
    """Calls a function whose last parameter is the error, and raises that."""
    error = ffi.new("s3ckpt_error *")
    status = function(*arguments, error)
    raised, _raised.exception = _raised.exception, None
    if raised is not None:
        raise raised
    if status != lib.S3CKPT_OK:
        raise _exception(status, error)


class Owner:
    """The process that made an object, and a lock for that process's threads.

    In a forked child it raises instead of locking, since the thread that held the lock may be gone.
    """

    def __init__(self, inherited_message: str) -> None:
        self._message = inherited_message
        self._process = (os.getpid(), _forks)
        self._lock = threading.RLock()

    @property
    def inherited(self) -> bool:
        return self._process != (os.getpid(), _forks)

    def check(self) -> None:
        if self.inherited:
            raise errors.InvalidError(self._message)

    @property
    def lock(self) -> threading.RLock:
        self.check()
        return self._lock


# A descendant can have the pid of an ancestor that has ended, so forks are counted too.
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


def _exception(status: int, error: Any) -> errors.Error:
    message = text(error.message) or text(lib.s3ckpt_status_name(status))
    exception = errors.BY_STATUS.get(status, errors.Error)(message)
    exception.rank = error.rank if error.message[0] != b"\0" and error.rank >= 0 else None
    exception.http_status = error.http_status or None
    exception.system_error = error.system_error or None
    for field in ("operation", "key", "s3_code", "request_id"):
        setattr(exception, field, text(getattr(error, field)) or None)
    return exception


def describe(exception: BaseException) -> bytes:
    """An exception as a C message, for the other ranks."""
    kind = "" if isinstance(exception, errors.Error) else f"{type(exception).__name__}: "
    return f"{kind}{exception}".replace("\0", " ").encode(errors="replace")


def text(pointer: Any) -> str:
    return "" if pointer == ffi.NULL else str(ffi.string(pointer).decode(errors="surrogateescape"))


def string(value: str | os.PathLike[str] | None) -> Any:
    if value is None:
        return ffi.NULL
    encoded = os.fspath(value).encode(errors="surrogateescape")
    if b"\0" in encoded:
        raise errors.InvalidError(f"{value!r} holds a NUL character")
    return ffi.new("char[]", encoded)


def address(value: int) -> Any:
    return ffi.cast("void *", value)


class Struct:
    """A size-prefixed C struct that keeps alive what it points to. Fields given as None stay zero."""

    def __init__(self, kind: str, /, **fields: Any) -> None:
        self.pointer = ffi.new(f"s3ckpt_{kind} *")
        self.pointer.struct_size = ffi.sizeof(self.pointer[0])
        self._alive: list[Any] = []
        for name, value in fields.items():
            if value is None:
                continue
            try:
                setattr(self.pointer, name, value if type(value) in (int, tuple) else self._convert(value))
            except (TypeError, OverflowError, IndexError) as error:
                raise errors.InvalidError(f"{name} cannot be {value!r}: {error}") from None

    def _convert(self, value: Any) -> Any:
        if isinstance(value, list):
            value = ffi.new("char *[]", [self._convert(item) for item in value])
        elif isinstance(value, str) or hasattr(type(value), "__fspath__"):
            value = string(value)
        self._alive.append(value)
        return value.pointer if isinstance(value, Struct) else value


def choice(option: str, value: str, **constants: int) -> int:
    """The C constant that a word stands for."""
    if value not in constants:
        raise errors.InvalidError(f"{option} is one of {', '.join(map(repr, constants))}, not {value!r}")
    return constants[value]
