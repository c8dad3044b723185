"""The server's end of a TLS connection, on OpenSSL's own buffered streams.

Python's ssl module takes the interpreter's lock for every record of 16 KiB, which would make the server the
limit of every benchmark. Here one call moves a whole block.
"""

import ctypes
import functools
import socket
from pathlib import Path
from typing import Any

BUFFER_BYTES = 256 << 10
# These are the numbers behind OpenSSL's macros.
PEM, SET_READ_AHEAD, FLUSH, SET_BUFFER_SIZE, SET_SSL, CLOSE = 1, 41, 11, 117, 109, 1


@functools.cache
def _openssl() -> ctypes.CDLL:
    return ctypes.CDLL("libssl.so.3")


def _call(name: str, *arguments: Any, returns: Any = ctypes.c_void_p) -> Any:
    """Numbers are passed as wide as a pointer, which suits every argument here."""
    function = getattr(_openssl(), name)
    function.restype = returns
    return function(*(ctypes.c_void_p(x) if isinstance(x, int) else x for x in arguments))


def new_context(certificate: Path, key: Path) -> int:
    context: int = _call("SSL_CTX_new", _call("TLS_server_method"))
    for name, file in (("SSL_CTX_use_certificate_file", certificate), ("SSL_CTX_use_PrivateKey_file", key)):
        if _call(name, context, bytes(file), PEM, returns=ctypes.c_int) != 1:
            raise ValueError(f"OpenSSL cannot use {file}")
    _call("SSL_CTX_ctrl", context, SET_READ_AHEAD, 1, None)
    _call("SSL_CTX_set_default_read_buffer_len", context, BUFFER_BYTES)
    return context


class TlsStream:
    """It has those methods of a file that http.server uses."""

    closed = False

    def __init__(self, context: int, connection: socket.socket) -> None:
        def raw() -> Any:
            return _call("BIO_new_socket", connection.fileno(), 0)

        def buffered(stream: int) -> Any:
            return _call("BIO_push", _call("BIO_new", _call("BIO_f_buffer")), stream)

        session, self._out = _call("SSL_new", context), buffered(raw())
        _call("BIO_ctrl", self._out, SET_BUFFER_SIZE, BUFFER_BYTES, None)
        _call("SSL_set_bio", session, raw(), self._out)
        _call("SSL_set_accept_state", session)
        self._plain = _call("BIO_new", _call("BIO_f_ssl"))
        _call("BIO_ctrl", self._plain, SET_SSL, CLOSE, session)
        # Reading from a buffer goes on until the block is full.
        self._in = buffered(self._plain)

    def readline(self, limit: int) -> bytes:
        line = ctypes.create_string_buffer(limit)
        return line.value if _call("BIO_gets", self._in, line, limit, returns=ctypes.c_int) > 0 else b""

    def readinto(self, block: memoryview) -> int:
        into = (ctypes.c_char * len(block)).from_buffer(block)
        return max(int(_call("BIO_read", self._in, into, len(block), returns=ctypes.c_int)), 0)

    def write(self, block: bytes | memoryview) -> None:
        view = memoryview(block)
        data = bytes(view) if view.readonly else (ctypes.c_char * len(view)).from_buffer(view)
        written = _call("BIO_write", self._plain, data, len(view), returns=ctypes.c_int)
        if written != len(view) or _call("BIO_ctrl", self._out, FLUSH, 0, None, returns=ctypes.c_long) != 1:
            raise ConnectionError("the client has gone")

    def flush(self) -> None:
        pass

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            _call("BIO_free_all", self._in)
