"""Requests that are much slower than their peers are sent again, before any stall timeout passes."""

import dataclasses
import threading

import pytest
from fault_proxy import CutError, FaultProxy, cut, delay, stall, stall_midway
from store_shell import MIB, noise

pytestmark = pytest.mark.real_s3

DATA = noise(MIB)
PEERS = 8


@pytest.fixture
def store(connect):
    return connect(stall_seconds=1000)


def trickle(request):
    """Sends the reply at 50 kB/s, so that it is never silent."""
    reply = request.forward()

    def pieces():
        for at in range(0, len(reply.body), 1000):
            yield reply.body[at : at + 1000]
            request.proxy.stopping.wait(0.02)

    return dataclasses.replace(
        reply, stream=pieces(), headers=reply.headers | {"content-length": len(reply.body)}
    )


@pytest.mark.parametrize("fault", [stall, stall_midway, trickle])
def test_a_slow_read_goes_on_over_a_new_connection(store, proxy, fault):
    store.put("k", DATA)
    for _ in range(PEERS):
        store.get("k", 0, MIB)
    proxy.clear()
    proxy.on("GetObject", fault)
    assert store.get("k", 0, MIB) == DATA
    first, second = proxy.requests
    assert first.connection != second.connection
    assert (second.headers["range"] == first.headers["range"]) == (fault is stall)


def test_a_silent_read_is_sent_again_even_without_peers(store, proxy):
    store.put("k", DATA)
    proxy.on("GetObject", stall)
    assert store.load("k") == DATA


def test_a_slow_listing_is_sent_again_only_once(store, proxy):
    for _ in range(PEERS):
        store.list("folder/")
    proxy.on("ListObjectsV2", stall)
    proxy.on("ListObjectsV2", delay(1.3), times=None)
    assert store.list("folder/") == []
    assert store.last.requests == 2


def test_a_slow_part_is_aborted_before_it_is_sent_again(connect, minio, stack, stored):
    # The server's kernel must not take the whole part, which it could then read even after a reset.
    proxy = stack.enter_context(FaultProxy(minio.endpoint, receive_buffer=65536))
    store = connect(endpoint=proxy.endpoint, stall_seconds=1000)
    resent, aborted = threading.Event(), threading.Event()

    def read_late(request):
        resent.wait(60)
        try:
            _ = request.body
        except (CutError, ConnectionResetError):
            aborted.set()
        raise CutError

    for _ in range(PEERS):
        store.upload("usual", DATA)
    proxy.clear()
    proxy.on("UploadPart", read_late)
    proxy.on("UploadPart", lambda _: resent.set())
    store.upload("k", noise(5 * MIB))
    first, second = proxy.seen("UploadPart")
    assert first.connection != second.connection
    assert aborted.wait(20)
    assert stored("k") == noise(5 * MIB)


def test_a_slow_start_of_an_upload_is_sent_again_and_leaves_nothing_open(store, proxy, stored, open_uploads):
    def land_unheard(request):
        request.forward()
        return stall(request)

    proxy.on("CreateMultipartUpload", land_unheard)
    store.upload("k", DATA)
    assert stored("k") == DATA
    assert open_uploads() == []


def test_a_small_write_is_never_dropped_for_being_slow(store, proxy):
    store.put("usual", b"x", count=PEERS)
    store.put("usual", b"x", count=PEERS, bulk=True)
    proxy.on("PutObject", delay(1.3))
    store.put("k", b"x")
    assert store.last.requests == 1


def test_a_store_that_slows_down_as_a_whole_gets_few_extra_requests(store, proxy):
    store.put("usual", b"x", count=PEERS, bulk=True)
    proxy.on("PutObject", delay(1.5), times=None)
    store.put("k", b"x", count=32, threads=32, bulk=True)
    assert store.last.retries <= 8 + 32 / 20


def test_a_late_copy_of_a_part_may_change_its_etag(store, proxy, stored):
    """Under KMS every copy has its own ETag. Here the client holds one that the store has replaced."""

    def outdated(request):
        reply = request.forward()
        reply.headers["etag"] = f'"{"0" * 32}"'
        return reply

    proxy.on("UploadPart", cut)
    proxy.on("UploadPart", outdated)
    store.upload("k", DATA)
    assert stored("k") == DATA
    assert [request.status for request in proxy.seen("CompleteMultipartUpload")] == [400, 200]
