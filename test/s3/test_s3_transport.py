"""Connections: how many, how fast, where to, through what, and how they behave in a host process."""

import contextlib
import itertools
import os
import select
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest
from botocore.utils import get_environ_proxies
from fault_proxy import Reply, at_random, error
from store_shell import MIB, StoreError, noise

KEYS = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}


def accept(request):
    echo = request.headers.get("x-amz-checksum-crc32c")
    return Reply(headers={"etag": '"e"'} | ({"x-amz-checksum-crc32c": echo} if echo else {}))


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2
        -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"""
    subprocess.run(command.split(), cwd=folder, capture_output=True, check=True)
    return folder / "certificate.pem", folder / "key.pem"


@pytest.fixture
def client(shell, certificate):
    def start(server, env=None, **options):
        variables = (
            KEYS | {"AWS_ENDPOINT_URL": server.endpoint, "AWS_CA_BUNDLE": certificate[0]} | (env or {})
        )
        return shell(variables).open("s3://bucket", **options)

    return start


class Capacity:
    """A store that serves so many requests at once, and tells the rest to slow down."""

    def __init__(self, most):
        self.most, self.busy, self.peak, self.lock = most, 0, 0, threading.Lock()

    def __call__(self, request):
        with self.lock:
            if self.busy >= self.most:
                return error(503, "SlowDown")(request)
            self.busy += 1
            self.peak = max(self.peak, self.busy)
        time.sleep(0.02)
        with self.lock:
            self.busy -= 1
        return accept(request)


def test_concurrency_backs_off_and_recovers(client, stand_in):
    capacity = Capacity(4)
    store = client(stand_in(capacity))
    store.put("k", b"x", bulk=True, count=100, threads=32)
    store.put("k", b"x", bulk=True, count=200, threads=32)
    assert store.last.retries < 70
    capacity.most = 1000
    store.put("k", b"x", bulk=True, count=600, threads=32)
    assert capacity.peak >= 16


def test_connections_are_kept_and_spread_over_the_addresses(client, stand_in):
    together = threading.Barrier(32, timeout=30)

    def gather(request):
        together.wait()
        return accept(request)

    addresses = [f"127.0.0.{i}" for i in range(1, 5)]
    server = stand_in(gather, hosts=addresses)
    store = client(server, {"no_proxy": "*"}, endpoint=f"http://spread.test:{server.port}")
    store.put("k", b"x", count=96, threads=32)
    assert len({request.connection for request in server.requests}) == 32
    assert len({request.address for request in server.requests}) >= 3


def reply_and_close(request):
    """Reads the body and announces the close, since either lapse would now and then reset the connection."""
    _ = request.body
    return Reply(headers={"etag": '"e"', "connection": "close"}, close=True)


def test_new_connections_share_a_lookup_and_still_spread(client, stand_in):
    server = stand_in(reply_and_close, hosts=[f"127.0.0.{i}" for i in range(1, 5)])
    store = client(server, {"no_proxy": "*"}, endpoint=f"http://spread.test:{server.port}")
    start = time.monotonic()
    store.put("k", b"x", count=150, threads=1)
    assert store.last.retries == 0
    # An answer serves 64 connections or 5 seconds.
    assert 3 <= store.call("lookups") <= 3 + (time.monotonic() - start) // 5
    assert len({request.address for request in server.requests[1:64]}) == 4


def test_shared_addresses_keep_both_families(client, stand_in):
    try:
        server = stand_in(reply_and_close, hosts=["127.0.0.1", "::1"])
    except OSError:
        pytest.skip("this machine has no IPv6 on loopback")
    store = client(server, {"no_proxy": "*"}, endpoint=f"http://localhost:{server.port}")
    store.put("k", b"x", count=40, threads=1)
    assert ({request.address for request in server.requests}, store.last.retries) == ({"127.0.0.1", "::1"}, 0)


def test_an_address_that_is_down_is_passed_over(client, stand_in):
    server = stand_in(accept)
    store = client(server, {"no_proxy": "*"}, endpoint=f"http://spread.test:{server.port}")
    store.put("k", b"x", count=16, threads=16)
    assert store.last.retries == 0


def test_ranks_share_the_rate_of_writes(client, stand_in):
    server = stand_in(accept)
    store = client(server, world_size=150)
    start = time.monotonic()
    store.put("data", b"x", bulk=True, count=8, threads=8)
    store.put("note", b"x", count=8, threads=8)
    assert time.monotonic() - start > 15 * 150 / 3500


def test_a_slow_link_is_no_stall(client, stand_in):
    """The kernel takes this body at once, and the server then draws it out over several stall times."""

    def sip(request):
        for _ in range(request.size // 65536):
            request.read(65536)
            time.sleep(0.04)
        return accept(request)

    server = stand_in(sip, receive_buffer=65536)
    store = client(server, stall_seconds=0.8)
    store.put("k", noise(3 * MIB), bulk=True)
    assert len(server.requests) == 1


def test_the_bandwidth_cap_holds_across_workers_and_is_no_stall(connect):
    store = connect(max_bytes_per_second=MIB, stall_seconds=0.5)
    start = time.monotonic()
    store.put("k", noise(MIB // 8), bulk=True, count=8, threads=8)
    middle = time.monotonic()
    assert store.get("k0", 0, MIB // 8) == noise(MIB // 8)
    assert middle - start > 0.9
    assert time.monotonic() - middle > 0.05


@pytest.mark.real_s3
def test_one_failure_in_twenty_costs_under_a_tenth_more_bytes(store, proxy):
    proxy.on("*", at_random(0.05, seed=1), times=None)
    store.put("k", noise(128 << 10), bulk=True, count=400, threads=8)
    assert store.last.retries >= 10
    assert proxy.bytes_received <= 1.1 * 400 * (128 << 10)


def test_certificates_are_verified(client, stand_in, certificate, tmp_path):
    server = stand_in(accept, tls=certificate)
    (tmp_path / "config").write_text(f"[default]\nca_bundle = {certificate[0]}")
    client(server, {"AWS_CA_BUNDLE": None, "AWS_CONFIG_FILE": tmp_path / "config"}).put("k", b"x")
    unknown = client(server, {"AWS_CA_BUNDLE": None})
    misnamed = client(server, {"no_proxy": "*"}, endpoint=f"https://other.test:{server.port}")
    for store in (unknown, misnamed):
        with pytest.raises(StoreError, match=r"certificate.*AWS_CA_BUNDLE"):
            store.put("k", b"x")
        assert store.last.requests == 1
    assert len(server.requests) == 1


def test_new_connections_reuse_the_bundle_and_the_session(client, stand_in, certificate, tmp_path):
    server = stand_in(accept, tls=certificate)
    bundle = tmp_path / "bundle.pem"
    bundle.write_bytes(certificate[0].read_bytes())
    store = client(server, ca_bundle=str(bundle))
    server.on("*", error(500, "InternalError"), skip=1, times=3)
    server.rules.reverse()
    store.put("k", b"x")
    bundle.write_text("no certificate")
    store.put("k", b"x")
    assert len({request.connection for request in server.requests}) == 4
    assert [request.resumed for request in server.requests] == [False, False, True, True, True]
    store.put("k", b"x", count=32, threads=16)
    assert store.last.retries == 0
    with pytest.raises(StoreError, match=r"invalid: .*AWS_CA_BUNDLE"):
        client(server, ca_bundle=str(bundle)).put("k", b"x")


def test_an_http_proxy_is_used_unless_excepted(client, stand_in):
    server, web_proxy = stand_in(accept), stand_in(accept)
    env = {"http_proxy": None, "HTTP_PROXY": web_proxy.endpoint, "no_proxy": None, "NO_PROXY": None}
    client(server, env).put("proxied", b"x")
    client(server, env | {"NO_PROXY": "127.0.0.1"}).put("direct", b"x")
    assert [request.target for request in web_proxy.requests] == [f"{server.endpoint}/bucket/proxied"]
    assert [request.target for request in server.requests] == ["/bucket/direct"]


def test_no_proxy_agrees_with_botocore(client, stand_in, monkeypatch):
    server, web_proxy = stand_in(accept), stand_in(accept)
    monkeypatch.setenv("HTTP_PROXY", web_proxy.endpoint)
    monkeypatch.delenv("http_proxy", raising=False)
    hosts = ["s3.store.test", ".store.test", "STORE.test", "ore.test", "127.0.0.1"]
    lists = [f"a.test, {host}{port} ,b" for host in hosts for port in ("", f":{server.port}", ":1")]
    for name, value in [*(("no_proxy", each) for each in [*lists, "*", ""]), ("http_proxy", "")]:
        monkeypatch.setenv(name, value)
        for url in (server.endpoint, f"http://s3.store.test:{server.port}"):
            web_proxy.requests.clear()
            client(server, endpoint=url).put("k", b"x")
            assert bool(web_proxy.requests) == ("http" in get_environ_proxies(url)), (name, value, url)


def test_https_goes_through_a_tunnel(client, stand_in, certificate, stack):
    server = stand_in(accept, tls=certificate)
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    asked = []

    def tunnel():
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", server.port)) as far:
            asked.append(near.recv(4096))
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with contextlib.suppress(OSError):
                while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                    (far if source is near else near).sendall(data)

    threading.Thread(target=tunnel, daemon=True).start()
    env = {"https_proxy": f"http://127.0.0.1:{listener.getsockname()[1]}", "no_proxy": None, "NO_PROXY": None}
    client(server, env).put("k", b"x")
    assert asked[0].startswith(f"CONNECT 127.0.0.1:{server.port} ".encode())
    assert len(server.requests) == 1


@pytest.mark.parametrize("port", ["refusing", pytest.param("no-port", marks=pytest.mark.full)])
def test_a_proxys_password_stays_out_of_messages(client, stand_in, certificate, port):
    port = stand_in(error(407)).port if port == "refusing" else port
    env = {"https_proxy": f"http://me:hunter2@127.0.0.1:{port}", "no_proxy": None, "NO_PROXY": None}
    store = client(stand_in(accept, tls=certificate), env)
    with pytest.raises(StoreError, match="PROXY") as failure:
        store.put("k", b"x")
    assert "hunter2" not in " ".join([failure.value.message, *store.log])


def test_a_forked_child_leaves_the_connection_alone(client, stand_in, certificate):
    invalid = 1
    server = stand_in(accept, tls=certificate)
    store = client(server)
    store.put("before", b"x")
    assert store.call("fork") == invalid
    store.put("after", b"x")
    assert [request.key for request in server.requests] == ["before", "after"]
    assert len({request.connection for request in server.requests}) == 1


def test_connections_do_not_survive_exec(client, stand_in):
    server = stand_in(accept)
    store = client(server)
    store.put("k", b"x")
    process = Path(f"/proc/{store.process.pid}")
    rows = [line.split() for line in (process / "net/tcp").read_text().splitlines()]
    sockets = {f"socket:[{row[9]}]" for row in rows if row[2].endswith(f":{server.port:04X}")}
    (fd,) = [link.name for link in (process / "fd").iterdir() if os.readlink(link) in sockets]
    assert int((process / "fdinfo" / fd).read_text().split("flags:")[1].split()[0], 8) & os.O_CLOEXEC


def test_a_connection_closed_under_a_write_raises_no_signal(client, stand_in, certificate):
    attempts = itertools.count()

    def hang_up(request):
        if next(attempts) < 4:
            raise ConnectionResetError
        return accept(request) if request.body else None

    store = client(stand_in(hang_up, tls=certificate))
    store.put("k", noise(8 * MIB), bulk=True)
    assert store.last.retries == 4


def test_exit_while_threads_are_in_tls(client, stand_in, certificate):
    server = stand_in(lambda _: Reply(headers={"etag": '"e"'}, body=b"x", close=True), tls=certificate)
    # The later delays are for a slow or busy machine, where the first ones end before any request.
    for delay in [0.02 * attempt for attempt in range(8)] + [0.3, 0.6, 1.2, 2.4, 5, 10]:
        if delay > 0.2 and server.requests:
            break
        store = client(server)
        store.send("exit", key="k", threads=8, after=delay)
        assert store.process.wait(30) == 0
    assert server.requests
