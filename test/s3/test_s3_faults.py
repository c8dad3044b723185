"""Faults in front of a real server. Each ends in exact data or a clear error."""

import email.utils
import itertools
import threading
import time

import pytest
import s3_server
from fault_proxy import (
    FaultProxy,
    Reply,
    at_random,
    cut,
    delay,
    edit,
    endless,
    error,
    error_body,
    flip_reply,
    flip_request,
    hold,
    lose_reply,
    stall,
    stall_midway,
    truncate,
)
from store_shell import MIB, PART, StoreError, noise

pytestmark = pytest.mark.real_s3

SMALL, LARGE = noise(100_000), noise(PART + 1000)


def failure_of(action, *arguments, **options):
    with pytest.raises(StoreError) as failure:
        action(*arguments, **options)
    return failure.value


def exercise(store, stored):
    store.put("small", SMALL)
    store.upload("large", LARGE, threads=2)
    assert stored("small") == store.load("small") == SMALL
    assert stored("large") == LARGE
    assert store.get("large", 7, PART) == LARGE[7 : 7 + PART]
    assert store.list() == ["large", "small"]
    store.remove(["large", "small"])
    assert store.list() == []


EVERY_STEP = (
    "PutObject CreateMultipartUpload UploadPart CompleteMultipartUpload GetObject ListObjectsV2 DeleteObjects"
)
TRANSIENT = {
    "500": error(500, "InternalError"),
    "bare 502": error(502),
    "503": error(503, "SlowDown"),
    "504 page": lambda _: Reply(504, body=b"<html><body>Gateway Time-out<hr></body></html>"),
    "408": error(408),
    "429": error(429),
    "499": error(499, "ClientDisconnected"),
    "RequestTimeout": error(400, "RequestTimeout"),
    "IncompleteBody": error(400, "IncompleteBody"),
    "200 with an error": error(200, "InternalError"),
    "200 from a portal": lambda _: Reply(200, body=b"<html>Please sign in</html>"),
    "cut": cut,
    "lost reply": lose_reply,
    "truncated": truncate,
}


@pytest.mark.parametrize("name", TRANSIENT)
def test_every_operation_survives(store, proxy, stored, open_uploads, name):
    rules = [proxy.on(operation, TRANSIENT[name], times=2) for operation in EVERY_STEP.split()]
    exercise(store, stored)
    assert all(rule.hits for rule in rules)
    assert open_uploads() == []


def test_one_request_in_five_fails(store, proxy, stored):
    proxy.on("*", at_random(0.2, seed=3), times=None)
    for _ in range(4):
        exercise(store, stored)
    assert any(request.status != 200 for request in proxy.requests)


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        (error(403, "AccessDenied"), "denied", "allow s3:PutObject"),
        (error(400, "KeyTooLongError"), "io", "400 KeyTooLongError"),
        (error(507, "XMinioStorageFull"), "io", "store is full"),
        (error(400, "XMinioAdminBucketQuotaExceeded"), "io", "store is full"),
        (error(403, "QuotaExceeded"), "io", "store is full"),
        (error(404, "NoSuchUpload"), "io", "lifecycle"),
    ],
)
def test_what_no_retry_cures_fails_at_once_and_aborts(
    store, proxy, open_uploads, bucket, fault, status, words
):
    proxy.on("UploadPart", fault, skip=1, times=None)
    failure = failure_of(store.upload, "large", LARGE)
    assert (failure.status, proxy.count("UploadPart")) == (status, 2)
    assert failure.message.startswith(f"UploadPart 2 of s3://{bucket}/run/large: ")
    assert words in failure.message
    assert (failure.reply.operation, failure.reply.request_id) == ("UploadPart", "PROXY1")
    assert open_uploads() == []


def test_a_refusal_is_heard_when_it_cuts_the_upload(store, proxy):
    def refuse_unread(request):
        if "expect" not in request.headers:
            raise ConnectionResetError
        return error(403, "AccessDenied")(request)

    store.list()
    proxy.on("PutObject", refuse_unread, times=None)
    assert failure_of(store.put, "large", LARGE, bulk=True).status == "denied"
    assert proxy.bytes_received == 0


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"url": "s3://absent-bucket/run"}, "io", 'no bucket "absent-bucket"'),
        (
            {"access_key_id": "unknown", "secret_access_key": "hunter2"},
            "denied",
            "does not know the access key",
        ),
        ({"secret_access_key": "hunter2"}, "denied", "Check the secret access key"),
    ],
)
def test_wrong_settings_are_not_retried(shell, minio, bucket, options, status, words):
    right = {
        "url": f"s3://{bucket}",
        "access_key_id": minio.access_key,
        "secret_access_key": minio.secret_key,
    }
    store = shell(minio.env).open(**right | options)
    for action in (store.list, lambda: store.load("k"), lambda: store.put("k", SMALL)):
        failure = failure_of(action)
        # A wrong secret looks like a refused checksum header, until the request fails without it too.
        ambiguous = failure.reply.code == "SignatureDoesNotMatch" and action != store.list
        assert (failure.status, failure.reply.requests) == (status, 1 + ambiguous)
        assert words in failure.message
        assert "hunter2" not in failure.message


def test_only_a_missing_key_is_not_found(store, proxy):
    assert failure_of(store.load, "absent").status == "not found"
    proxy.on("GetObject ListObjectsV2", lambda _: Reply(404, body=b"<html>Not Found</html>"), times=2)
    assert failure_of(store.load, "absent").status == failure_of(store.list).status == "io"
    proxy.on("ListObjectsV2", error(404, "NoSuchKey"))
    assert failure_of(store.list).status == "io"
    proxy.on("GetObject", error(403, "AccessDenied"))
    failure = failure_of(store.load, "absent")
    assert failure.status == "denied"
    assert "s3:ListBucket" in failure.message


def test_an_endpoint_without_a_server_is_soon_given_up(connect, proxy):
    closed = f"http://127.0.0.1:{s3_server.free_ports(1)[0]}"
    stores = [connect({"no_proxy": "*"}, endpoint=url) for url in (closed, "http://unknown.test")]
    stores += [connect({"http_proxy": closed, "no_proxy": ""})]
    for store in stores:
        store.send("list", prefix="")
    for store in stores:
        failure = failure_of(store.receive)
        assert failure.status == "io"
        assert "has never answered" in failure.message
        assert 1 < failure.reply.requests < 12


def test_https_to_a_plain_server_is_soon_given_up(connect, minio):
    failure = failure_of(connect(endpoint=minio.endpoint.replace("http:", "https:")).list)
    assert (failure.status, "right scheme" in failure.message) == ("io", True)


@pytest.mark.parametrize("seconds", [3.2, pytest.param(7, marks=pytest.mark.full)])
def test_a_first_request_gets_the_patience_of_any_other(connect, minio, stack, seconds):
    def outage(fault):
        return lambda request: (
            fault(request) if request.time < request.proxy.requests[0].time + seconds else None
        )

    faults = [outage(error(503)), outage(error(502)), outage(cut), delay(seconds)]
    gateways = [stack.enter_context(FaultProxy(minio.endpoint)) for _ in faults]
    stores = [connect(endpoint=gateway.endpoint) for gateway in gateways]
    for gateway, fault, store in zip(gateways, faults, stores, strict=True):
        gateway.on("*", fault, times=None)
        store.send("list", prefix="folder/")
    assert [store.receive() for store in stores] == [[]] * len(stores)
    assert stores[-1].last.requests == 1


def test_a_silent_endpoint_is_tried_for_the_time_that_was_set(connect, proxy):
    proxy.on("*", stall, times=None)
    store = connect(stall_seconds=0.1, retry_seconds=0.5)
    assert "has never answered" in failure_of(store.list).message
    assert store.last.requests > 1


def test_an_outage_outlasts_the_retries_or_the_deadline(connect, proxy):
    proxy.on("*", error(500, "InternalError"), times=None)
    failure = failure_of(connect(retry_seconds=0.3).list)
    assert (failure.status, failure.reply.http_status, failure.reply.code) == ("io", 500, "InternalError")
    assert "kept failing" in failure.message
    failure = failure_of(connect().list, deadline=0.3)
    assert failure.status == "timeout"
    assert "500 InternalError" in failure.message


def test_a_stalled_request_can_be_cancelled(store, proxy, open_uploads):
    proxy.on("UploadPart", stall)
    assert failure_of(store.upload, "large", LARGE, deadline=1).status == "timeout"
    assert open_uploads() == []


def test_retry_after_is_honoured(store, proxy):
    proxy.on("ListObjectsV2", error(503, "SlowDown", {"retry-after": "1"}))
    store.list("folder/")
    first, second = proxy.requests
    assert second.time - first.time >= 1
    assert second.headers["x-amz-date"] > first.headers["x-amz-date"]


def test_complete_may_send_whitespace_for_longer_than_a_stall(connect, proxy, stored):
    def pieces(request, pauses, ending):
        for _ in range(pauses):
            yield b" \n"
            time.sleep(0.2)
        yield ending or request.forward().body

    proxy.on("CompleteMultipartUpload", lambda r: Reply(stream=pieces(r, 1, error_body("InternalError"))))
    proxy.on("CompleteMultipartUpload", lambda r: Reply(stream=pieces(r, 11, None)))
    connect(stall_seconds=0.5).upload("k", SMALL)
    assert (stored("k"), proxy.count("CompleteMultipartUpload")) == (SMALL, 2)


@pytest.mark.full
def test_a_complete_that_only_claims_success_fails(store, proxy, open_uploads):
    proxy.on("CompleteMultipartUpload", lambda _: Reply(body=b"   "), times=None)
    assert "not the XML" in failure_of(store.upload, "k", SMALL).message
    assert store.list() == open_uploads() == []


def test_a_lost_reply_to_complete_is_settled_by_reading_back(store, proxy, stored):
    proxy.on("CompleteMultipartUpload", lose_reply)
    store.upload("k", SMALL)
    assert stored("k") == SMALL
    assert [request.status for request in proxy.seen("CompleteMultipartUpload")] == [None, 404]


def test_an_older_object_of_the_same_size_is_not_taken_for_ours(store, proxy):
    store.upload("k", noise(len(SMALL), seed=1))
    proxy.on("CompleteMultipartUpload", error(404, "NoSuchUpload"))
    assert failure_of(store.upload, "k", SMALL).reply.code == "NoSuchUpload"


def test_a_request_given_up_on_may_land_later(connect, proxy, stored):
    late = threading.Event()
    proxy.on("UploadPart", hold(late))
    proxy.on("CompleteMultipartUpload", lambda _: late.set())
    connect(stall_seconds=0.5).upload("k", SMALL)
    assert stored("k") == SMALL


@pytest.mark.parametrize(
    ("operation", "bulk"), [("PutObject", False), ("PutObject", True), ("UploadPart", True)]
)
def test_a_bit_flipped_on_the_way_up(store, proxy, stored, operation, bulk):
    write = store.put if operation == "PutObject" else store.upload
    proxy.on(operation, flip_request, times=2)
    write("once", SMALL, bulk=bulk)
    assert (stored("once"), store.last.retries) == (SMALL, 2)
    proxy.on(operation, flip_request, times=None)
    assert "never matched their checksum" in failure_of(write, "always", SMALL, bulk=bulk).message
    assert store.list() == ["once"]


def test_a_bit_flipped_on_the_way_down(store, proxy):
    store.put("k", SMALL)
    proxy.on("GetObject", flip_reply, times=2)
    assert store.load("k") == SMALL
    proxy.on("GetObject", flip_reply, times=None)
    assert failure_of(store.load, "k").status == "damaged"


@pytest.mark.parametrize("fault", [truncate, stall_midway])
def test_a_broken_range_resumes_where_it_stopped(connect, proxy, fault):
    store = connect(stall_seconds=0.5)
    store.put("k", SMALL)
    proxy.on("GetObject", fault, times=2)
    assert store.get("k", 1000, 8000) == SMALL[1000:9000]
    ranges = {request.headers["range"] for request in proxy.seen("GetObject")}
    assert ranges == {"bytes=1000-8999", "bytes=5000-8999", "bytes=7000-8999"}


def test_two_objects_are_never_spliced(store, proxy, minio, bucket):
    def replace(_):
        minio.client.put_object(Bucket=bucket, Key="run/k", Body=noise(len(SMALL), seed=1))

    store.put("k", SMALL)
    proxy.on("GetObject", truncate)
    proxy.on("GetObject", replace)
    assert "was replaced" in failure_of(store.get, "k", 0, 1000).message


@pytest.mark.parametrize(
    "header", ["bytes 0-99/100000", "bytes 10-119/100000", "bytes 10-108/100000", "junk", None]
)
def test_a_wrong_range_never_reaches_the_destination(store, proxy, header):
    store.put("k", SMALL)
    headers = {"etag": '"e"'} | ({"content-range": header} if header else {})
    proxy.on("GetObject", lambda _: Reply(206, headers, b"x" * 100))
    assert store.get("k", 10, 100) == SMALL[10:110]


def test_endless_replies_are_cut_off(store, proxy):
    def endless_error(_):
        return Reply(403, stream=itertools.repeat(b"x" * 4096))

    store.put("k", SMALL)
    proxy.on("GetObject", endless, times=2)
    assert store.get("k", 5, 100) == SMALL[5:105]
    assert failure_of(store.load, "k", limit=MIB).status == "damaged"
    proxy.on("ListObjectsV2", endless)
    assert store.list() == ["k"]
    proxy.on("CreateMultipartUpload", endless, times=None)
    assert "too long" in failure_of(store.upload, "other", SMALL).message
    proxy.on("PutObject", endless_error)
    assert failure_of(store.put, "k", SMALL).status == "denied"
    proxy.on("GetObject", lambda _: Reply(headers={f"x-{i}": "y" * 1000 for i in range(100)}))
    assert store.load("k") == SMALL


def test_a_reply_that_drips_for_ever_ends(connect, proxy):
    def drip():
        while not proxy.stopping.wait(0.02):
            yield b" "

    proxy.on("ListObjectsV2", lambda _: Reply(stream=drip()), times=None)
    assert failure_of(connect(stall_seconds=0.2, retry_seconds=0.2).list).status == "io"


def test_entities_are_not_expanded(store, proxy, stand_in):
    bystander = stand_in(lambda _: Reply(body=b"fetched"))
    doctype = f'<!DOCTYPE r [<!ENTITY k SYSTEM "{bystander.endpoint}/x">]><ListBucketResult'.encode()
    store.put("k", b"")
    proxy.on("ListObjectsV2", edit(lambda body: body.replace(b"<ListBucketResult", doctype)), times=None)
    assert "not the XML" in failure_of(store.list).message
    assert bystander.requests == []


@pytest.mark.parametrize("status", [301, 302, 307])
def test_credentials_do_not_follow_a_redirect(store, proxy, stand_in, status):
    elsewhere = stand_in(lambda _: Reply())
    proxy.on("*", error(status, headers={"location": elsewhere.endpoint, "x-amz-bucket-region": "a.test/"}))
    assert "Redirects are not followed" in failure_of(store.list).message
    assert elsewhere.requests == []


def test_secrets_that_a_store_echoes_stay_out_of_messages(connect, proxy):
    store = connect(access_key_id="id", secret_access_key="the-secret-key", session_token="t0ken" * 200)
    proxy.on("*", error(400, "InvalidToken", message="bad the-secret-key and " + "t0ken" * 200), times=None)
    said = " ".join([failure_of(store.list).message, *store.log])
    assert "InvalidToken" in said
    assert "the-secret-key" not in said
    assert "t0ken" not in said


@pytest.mark.parametrize(
    "refusal",
    [
        error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-3"}),
        error(307, "TemporaryRedirect", {"x-amz-bucket-region": "eu-west-3"}),
        error(400, "AuthorizationHeaderMalformed", extra="<Region>eu-west-3</Region>"),
        error(400, headers={"x-amz-bucket-region": "eu-west-3"}),
    ],
)
def test_the_region_is_discovered_once(store, proxy, refusal):
    proxy.on("*", lambda r: None if "/eu-west-3/" in r.headers["authorization"] else refusal(r), times=None)
    store.put("k", SMALL)
    assert store.load("k") == SMALL
    assert (len(proxy.requests), store.call("facts")["region"]) == (3, "eu-west-3")


@pytest.mark.parametrize("code", ["RequestTimeTooSkewed", None])
@pytest.mark.parametrize("skew", [-7200, 7200])
def test_the_clock_is_corrected(shell, minio, stand_in, code, skew):
    def answer(request):
        now = time.time() + skew
        signed = email.utils.mktime_tz((*time.strptime(request.headers["x-amz-date"], "%Y%m%dT%H%M%SZ"), 0))
        headers = {"date": email.utils.formatdate(now, usegmt=True), "etag": '"e"'}
        return error(403, code, headers)(request) if abs(signed - now) > 900 else Reply(200, headers)

    server = stand_in(answer)
    store = shell(minio.env).open("s3://bucket", endpoint=server.endpoint)
    store.put("a", b"")
    store.put("b", b"")
    assert [request.status for request in server.requests] == [403, 200, 200]
    assert store.call("facts")["now_ms"] / 1000 == pytest.approx(time.time() + skew, abs=30)
