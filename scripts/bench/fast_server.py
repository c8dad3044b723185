"""Just enough S3 to benchmark a client, in memory and with no checks.

It either throws large bodies away, which leaves the client as the only limit, or keeps them and behaves as
AWS is reported to: TLS, a delay before each reply, a limit to what one connection carries, and a rare stall.
"""

import argparse
import contextlib
import itertools
import mmap
import socket
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import tls_stream

ALWAYS_KEPT_BYTES = 4 << 20  # metadata, which a save reads back
STEP_BYTES = 1 << 20
STALL_ONE_IN, STALL_SECONDS = 200, 5
CHECKSUM = "x-amz-checksum-crc32c"


@dataclass
class Body:
    size: int
    data: memoryview | None


@dataclass
class Object:
    parts: dict[int, Body] = field(default_factory=dict)
    modified: float = field(default_factory=time.time)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())

    def views(self, start: int, end: int) -> list[memoryview]:
        found = []
        for _, part in sorted(self.parts.items()):
            if start < part.size and end > 0 and part.data is not None:
                found.append(part.data[max(start, 0) : end])
            start, end = start - part.size, end - part.size
        return found


def xml(name: str, *children: str, **leaves: object) -> str:
    text = "".join(f"<{key}>{escape(str(value))}</{key}>" for key, value in leaves.items())
    return f"<{name}>{text}{''.join(children)}</{name}>"


def new_memory(size: int) -> memoryview:
    # A bytearray would fault its pages in while holding the interpreter's lock.
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class Reserve:
    """Memory touched beforehand. First touches can cost a virtual machine more than the transfer itself."""

    def __init__(self, size: int) -> None:
        self.left = new_memory(size + 1)  # a mapping cannot be empty
        for at in range(0, size, mmap.PAGESIZE):
            self.left[at] = 1
        self.lock = threading.Lock()

    def take(self, size: int) -> memoryview:
        with self.lock:
            if size <= len(self.left):
                taken, self.left = self.left[:size], self.left[size:]
                return taken
        return new_memory(size)


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.options = options
        self.reserve = Reserve(options.reserve)
        self.objects: dict[str, Object] = {}
        self.uploads: dict[str, Object] = {}
        self.upload_ids = itertools.count(1)
        self.replies = itertools.count()
        self.tls = options.tls and tls_stream.new_context(*options.tls)


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: Any, **__: Any) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def setup(self) -> None:
        super().setup()
        if self.server.tls:
            self.rfile.close()
            self.rfile = self.wfile = tls_stream.TlsStream(self.server.tls, self.connection)  # type: ignore[assignment]
        time.sleep(self.server.options.latency)  # the handshake

    def handle_expect_100(self) -> bool:
        time.sleep(self.server.options.latency)
        return super().handle_expect_100()

    def pace(self, began: float, moved: int) -> None:
        if self.server.options.rate:
            time.sleep(max(0, began + moved / self.server.options.rate - time.monotonic()))

    def receive(self) -> Body:
        size, began = int(self.headers.get("Content-Length", 0)), time.monotonic()
        if self.server.options.discard and size > ALWAYS_KEPT_BYTES:
            # MSG_TRUNC has the kernel drop the bytes without copying them.
            left, nowhere = size - len(self.rfile.read1(STEP_BYTES)), bytearray(STEP_BYTES)
            while left and (
                got := self.connection.recv_into(nowhere, min(left, STEP_BYTES), socket.MSG_TRUNC)
            ):
                left -= got
            return Body(int(self.headers.get("x-amz-decoded-content-length", size)), None)
        if not size:
            return Body(0, None)
        data = self.server.reserve.take(size)
        for at in range(0, size, STEP_BYTES):
            step = data[at : at + STEP_BYTES]
            if self.rfile.readinto(step) < len(step):
                raise ConnectionError("the client gave this body up")
            self.pace(began, at + len(step))
        return Body(size, data)

    def reply(self, status: int, body: str | list[memoryview] = "", **headers: object) -> None:
        views = [memoryview(body.encode())] if isinstance(body, str) else body
        stalls = next(self.server.replies) % STALL_ONE_IN == self.server.options.first_stall
        time.sleep(self.server.options.latency + stalls * STALL_SECONDS)
        self.send_response(status)
        for name, value in ({"Content_Length": sum(map(len, views)), "ETag": '"0"'} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        if checksum := self.headers.get(CHECKSUM):
            self.send_header(CHECKSUM, checksum)  # as AWS does; a client that misses it may turn to MD5
        self.end_headers()
        began, moved = time.monotonic(), 0
        for view in views if self.command != "HEAD" else []:
            for at in range(0, len(view), STEP_BYTES):
                moved += min(STEP_BYTES, len(view) - at)
                self.pace(began, moved)
                self.wfile.write(view[at : at + STEP_BYTES])

    def listing(self, query: dict[str, str]) -> str:
        prefix, items = query.get("prefix", ""), {}
        for key, found in sorted(self.server.objects.copy().items()):
            if not key.startswith(prefix):
                continue
            name, slash, _ = key[len(prefix) :].partition("/")
            if slash and query.get("delimiter"):
                items[name + slash] = xml("CommonPrefixes", Prefix=prefix + name + slash)
            else:
                modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(found.modified))
                items[key] = xml("Contents", Key=key, Size=found.size, LastModified=modified, ETag='"0"')
        return xml("ListBucketResult", *items.values(), IsTruncated="false", KeyCount=len(items))

    def serve_bucket(self, query: dict[str, str]) -> None:
        if "delete" in query:
            self.reply(501, xml("Error", Code="NotImplemented"))
        elif "uploads" in query:
            self.reply(200, xml("ListMultipartUploadsResult", IsTruncated="false"))
        else:
            self.reply(200, self.listing(query))

    def serve_read(self, found: Object | None) -> None:
        if not found:
            self.reply(404, xml("Error", Code="NoSuchKey"))
        elif wanted := self.headers.get("Range"):
            first, last = wanted.removeprefix("bytes=").split("-")
            start, end = int(first), min(int(last or found.size) + 1, found.size)
            self.reply(206, found.views(start, end), Content_Range=f"bytes {start}-{end - 1}/{found.size}")
        else:
            size = found.size if self.command == "HEAD" else sum(map(len, found.views(0, found.size)))
            self.reply(
                200, found.views(0, found.size), Content_Length=size, Last_Modified=self.date_time_string()
            )

    def serve(self) -> None:
        url, body = urlsplit(self.path), self.receive()
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        key = unquote(url.path[1:].partition("/")[2])
        objects, uploads, upload_id = self.server.objects, self.server.uploads, query.get("uploadId")
        if not key:
            self.serve_bucket(query)
        elif self.command in ("GET", "HEAD"):
            self.serve_read(objects.get(key))
        elif self.command == "DELETE":
            (uploads if upload_id else objects).pop(upload_id or key, None)
            self.reply(204)
        elif "uploads" in query:
            uploads[upload_id := str(next(self.server.upload_ids))] = Object()
            self.reply(200, xml("InitiateMultipartUploadResult", Key=key, UploadId=upload_id))
        elif upload_id and self.command == "POST":
            objects[key] = uploads.pop(upload_id)
            self.reply(200, xml("CompleteMultipartUploadResult", Key=key, ETag='"0"'))
        elif upload_id:
            uploads[upload_id].parts[int(query["partNumber"])] = body
            self.reply(200)
        elif source := self.headers.get("x-amz-copy-source"):
            objects[key] = objects[unquote(source).lstrip("/").partition("/")[2]]
            self.reply(200, xml("CopyObjectResult", ETag='"0"'))
        else:
            objects[key] = Object({1: body})
            self.reply(200)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--discard", action="store_true")
    parser.add_argument("--latency", type=float, default=0, help="seconds")
    parser.add_argument("--rate", type=float, default=0, help="bytes a second on one connection")
    parser.add_argument("--reserve", type=int, default=0, help="bytes of memory to have ready for bodies")
    parser.add_argument("--tls", type=Path, nargs=2, metavar=("CERTIFICATE", "KEY"))
    parser.add_argument("--first-stall", type=int, help="the number of the first reply that stalls")
    server = Server(parser.parse_args())
    print(f"{'https' if server.tls else 'http'}://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
