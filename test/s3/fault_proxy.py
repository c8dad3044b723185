"""An HTTP proxy that stands before a real S3 server and plays faults. It needs only Python itself.

    with FaultProxy(minio.endpoint) as proxy:          # point AWS_ENDPOINT_URL at proxy.endpoint
        proxy.on("UploadPart", error(503, "SlowDown"), times=3)
        proxy.on("PutObject", lose_reply, key="manifest")
        proxy.on("*", at_random(0.2, seed=1), times=None)
        ...
        assert proxy.count("UploadPart") == 7

A fault is a function of a Request. It returns a Reply, or None to have the request forwarded as it now is.
It may call request.forward() itself, change what that returns, or block. Alone:

    python3 test/s3/fault_proxy.py http://127.0.0.1:9000 --fail 0.2
"""

import argparse
import contextlib
import dataclasses
import email.utils
import http.client
import random
import re
import socket
import socketserver
import ssl
import struct
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterable

HOST = "127.0.0.1"


@dataclasses.dataclass
class Reply:
    """Header names are lower case. Content-Length is added where it is missing."""

    status: int = 200
    headers: dict = dataclasses.field(default_factory=dict)
    body: bytes = b""
    stream: Iterable[bytes] | None = (
        None  # sent in place of the body, with no length unless a header gives one
    )
    close: bool = False


class CutError(Exception):
    """Raised by a fault to reset the connection without a reply."""


class Request:
    def __init__(self, proxy, handler, method, target, headers):
        self.proxy, self._handler = proxy, handler
        self.method, self.target, self.headers = method, target, headers
        self.connection = handler.client_address  # tells connections apart
        self.address = handler.connection.getsockname()[0]  # that the client chose
        self.resumed = getattr(handler.connection, "session_reused", False)  # its TLS session
        self.time = time.monotonic()
        self.size = self._unread = int(headers.get("content-length", 0))
        self.status = None  # of the reply, once there is one
        self._body = None
        url = urllib.parse.urlsplit(target)
        self.query = dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True))
        self.bucket, _, self.key = urllib.parse.unquote(url.path)[1:].partition("/")
        self.operation = self._operation()

    def _operation(self):
        if "uploadId" in self.query:
            names = {"PUT": "UploadPart", "POST": "CompleteMultipartUpload", "DELETE": "AbortMultipartUpload"}
            return names.get(self.method, "ListParts")
        if "uploads" in self.query:
            return "CreateMultipartUpload" if self.method == "POST" else "ListMultipartUploads"
        names = {"delete": "DeleteObjects", "versioning": "GetBucketVersioning", "list-type": "ListObjectsV2"}
        plain = self.method.title() + ("Object" if self.key else "Bucket")
        return next((name for word, name in names.items() if word in self.query), plain)

    def read(self, size):
        """The next piece of the body, for a fault that takes it slowly."""
        if self.headers.pop("expect", None):
            self._handler.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        piece = self._handler.rfile.read(size)
        self._unread -= len(piece)
        with self.proxy.lock:
            self.proxy.bytes_received += len(piece)
        if len(piece) < size:
            raise CutError
        return piece

    @property
    def body(self):
        """Read from the client at first use."""
        if self._body is None:
            self._body = self.read(self._unread)
        return self._body

    @body.setter
    def body(self, value):
        self._body = value

    def forward(self):
        """The server's reply. While the server is down, the client's connection is cut."""
        body = self.body
        upstream = http.client.HTTPConnection(self.proxy.upstream, timeout=120)
        try:
            upstream.putrequest(self.method, self.target, skip_host=True, skip_accept_encoding=True)
            for name, value in self.headers.items():
                upstream.putheader(name, str(len(body)) if name == "content-length" else value)
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # it may refuse before reading
                upstream.endheaders(body)
            response = upstream.getresponse()
            dropped = {"transfer-encoding", "connection", "content-length" if self.method != "HEAD" else ""}
            headers = {k.lower(): v for k, v in response.getheaders() if k.lower() not in dropped}
            return Reply(response.status, headers, response.read())
        except (OSError, http.client.HTTPException) as problem:
            raise CutError from problem
        finally:
            upstream.close()


@dataclasses.dataclass
class Rule:
    operations: str
    fault: Callable
    key: str
    times: int | None
    skip: int
    hits: int = 0


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def setup(self):
        if self.server.proxy.tls:
            self.request = self.server.proxy.tls.wrap_socket(
                self.request, server_side=True, do_handshake_on_connect=False
            )
        super().setup()

    def handle(self):
        proxy = self.server.proxy
        with proxy.lock:
            proxy.sockets.add(self.connection)
        try:
            while line := self.rfile.readline().decode("latin-1"):
                method, target, _ = line.split(" ")
                headers = {k.lower(): v for k, v in http.client.parse_headers(self.rfile).items()}
                if not self.serve(Request(proxy, self, method, target, headers)):
                    break
        except (CutError, OSError, ValueError):
            with contextlib.suppress(OSError):
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        finally:
            with proxy.lock:
                proxy.sockets.discard(self.connection)

    def finish(self):
        super().finish()
        self.connection.close()

    def serve(self, request):
        reply = request.proxy.answer(request)
        close = reply.close or "expect" in request.headers
        if not close:
            _ = request.body
        request.status = reply.status
        headers = {"date": email.utils.formatdate(usegmt=True), **reply.headers}
        if reply.stream is None:
            headers.setdefault("content-length", len(reply.body))
        chunked = "content-length" not in headers
        if chunked:
            headers["transfer-encoding"] = "chunked"
        lines = [f"HTTP/1.1 {reply.status} -", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        self.wfile.write("\r\n".join(lines).encode("latin-1"))
        if request.method != "HEAD":
            for piece in filter(None, [reply.body] if reply.stream is None else reply.stream):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece) if chunked else piece)
            if chunked:
                self.wfile.write(b"0\r\n\r\n")
        return not close


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 256


class _Server6(_Server):
    address_family = socket.AF_INET6


class FaultProxy:
    """With no upstream, it is a stand-in server whose rules give every reply. `tls` is (certificate, key)."""

    def __init__(self, upstream=None, *, port=0, hosts=(HOST,), tls=None, receive_buffer=None):
        self.upstream = upstream and urllib.parse.urlsplit(upstream).netloc
        self.lock = threading.Lock()
        self.stopping = threading.Event()
        self.rules, self.requests, self.sockets = [], [], set()
        self.bytes_received = 0  # of request bodies
        self.tls = tls and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if tls:
            self.tls.load_cert_chain(*tls)
        self._servers = []
        for host in hosts:
            server = (_Server6 if ":" in host else _Server)((host, port), _Handler)
            if receive_buffer:
                server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
            server.proxy, port = self, server.server_address[1]
            self._servers.append(server)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.port = port
        self.endpoint = f"{'https' if tls else 'http'}://{hosts[0]}:{port}"

    def on(self, operations, fault, *, key="", times=1, skip=0):
        """Plays `fault` on these space-separated operations, or "*", where the key matches the regex.

        It lets `skip` of them by, then acts `times` times, or always if that is None. Rules act in the order
        they were added, until one gives a reply. The returned rule counts its `hits`.
        """
        rule = Rule(operations, fault, key, times, skip)
        with self.lock:
            self.rules.append(rule)
        return rule

    def clear(self):
        """Forgets the rules and the record of requests."""
        with self.lock:
            self.rules, self.requests, self.bytes_received = [], [], 0

    def seen(self, operation):
        return [request for request in self.requests if request.operation == operation]

    def count(self, operation):
        return len(self.seen(operation))

    def _takes(self, rule, request):
        if rule.operations != "*" and request.operation not in rule.operations.split():
            return False
        with self.lock:
            if not re.search(rule.key, request.key) or rule.hits == rule.times:
                return False
            rule.skip -= 1
            rule.hits += rule.skip < 0
            return rule.skip < 0

    def answer(self, request):
        with self.lock:
            self.requests.append(request)
        try:
            for rule in list(self.rules):
                if self._takes(rule, request) and (reply := rule.fault(request)):
                    return reply
            return request.forward() if self.upstream else Reply(404)
        finally:
            if request._body and len(request._body) > 1 << 20:
                request.body = b""  # the record of requests outlives them

    def close(self):
        self.stopping.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()
        with self.lock:
            for connection in self.sockets:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def error_body(code, message="played by the proxy", extra=""):
    fields = f"<Code>{code}</Code><Message>{message}</Message><RequestId>PROXY1</RequestId>{extra}"
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<Error>{fields}</Error>'.encode()


def error(status, code=None, headers=None, **details):
    """An S3 error, or with no code a bare status. The server never sees the request."""
    return lambda _: Reply(status, dict(headers or {}), error_body(code, **details) if code else b"")


def cut(request):
    """Resets the connection once the request has arrived. The server never sees it."""
    _ = request.body
    raise CutError


def lose_reply(request):
    """The request takes effect, and the connection is reset."""
    request.forward()
    raise CutError


def stall(request):
    """Neither reads the body nor answers."""
    request.proxy.stopping.wait()
    raise CutError


def delay(seconds):
    def fault(request):
        request.proxy.stopping.wait(seconds)

    return fault


def hold(event):
    """Keeps the request until the event is set, and then lets it land, even if the client has gone."""

    def fault(request):
        _ = request.body
        while not event.wait(0.05):
            if request.proxy.stopping.is_set():
                raise CutError

    return fault


def edit(change):
    """Passes the body of the server's reply through change(bytes)."""

    def fault(request):
        reply = request.forward()
        reply.body = change(reply.body)
        return reply

    return fault


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 0x10]) + data[middle + 1 :] if data else data


def flip_request(request):
    request.body = flip(request.body)


flip_reply = edit(flip)


def truncate(request):
    """Promises the whole reply, sends half, and closes."""
    reply = request.forward()
    reply.headers.setdefault("content-length", len(reply.body))
    return dataclasses.replace(reply, body=reply.body[: len(reply.body) // 2], close=True)


def stall_midway(request):
    """Sends half of the reply, and then nothing."""
    reply = truncate(request)

    def pieces():
        yield reply.body
        request.proxy.stopping.wait()

    return dataclasses.replace(reply, stream=pieces())


def endless(request):
    """The server's reply, followed by spaces for ever."""
    reply = request.forward()

    def pieces():
        yield reply.body
        while not request.proxy.stopping.is_set():
            yield b" " * 65536

    return dataclasses.replace(reply, stream=pieces())


COMMON_FAULTS = (error(500, "InternalError"), error(503, "SlowDown"), cut, lose_reply, truncate)


def at_random(rate, seed=0, faults=COMMON_FAULTS):
    """Fails each request with this chance: by default with a 500, a 503 or a cut connection."""
    chance = random.Random(seed)
    return lambda request: chance.choice(faults)(request) if chance.random() < rate else None


def main():
    parser = argparse.ArgumentParser(description="Prints its endpoint, and proxies until interrupted.")
    parser.add_argument("upstream", help="such as http://127.0.0.1:9000")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--fail", type=float, default=0, metavar="RATE", help="share of requests that fail")
    parser.add_argument("--delay", type=float, default=0, metavar="SECONDS", help="added to every request")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with FaultProxy(arguments.upstream, port=arguments.port) as proxy, contextlib.suppress(KeyboardInterrupt):
        proxy.on("*", delay(arguments.delay), times=None)
        proxy.on("*", at_random(arguments.fail, arguments.seed), times=None)
        print(proxy.endpoint, flush=True)
        proxy.stopping.wait()


if __name__ == "__main__":
    main()
