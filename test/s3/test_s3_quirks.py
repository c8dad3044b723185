"""The ways that stores differ, played in front of a real server. None needs a flag."""

import re
import urllib.parse
from xml.sax.saxutils import escape

import pytest
from fault_proxy import Reply, edit, error, flip_request, lose_reply
from store_shell import PART, StoreError, noise

pytestmark = pytest.mark.real_s3

SMALL, LARGE = noise(100_000), noise(2 * PART + 1000)
WRITES = "PutObject CreateMultipartUpload UploadPart CompleteMultipartUpload"


def checksum_headers(request):
    return [name for name in request.headers if name.startswith("x-amz-checksum")]


def page(keys=(), folders=(), more=None, extra=""):
    body = "".join(f"<Contents><Key>{escape(key)}</Key><Size>1</Size></Contents>" for key in keys)
    body += "".join(f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>" for key in folders)
    body += f"<IsTruncated>{str(more is not None).lower()}</IsTruncated>{extra}"
    body += f"<NextContinuationToken>{more}</NextContinuationToken>" if more else ""
    return Reply(body=f"<ListBucketResult>{body}</ListBucketResult>".encode())


@pytest.fixture
def ignore_checksums(resign):
    def fault(request):
        for name in checksum_headers(request):
            del request.headers[name]
        if request.operation == "CompleteMultipartUpload":
            request.body = re.sub(rb"<ChecksumCRC32C>.*?</ChecksumCRC32C>", b"", request.body)
        resign(request)

    return fault


def test_data_carries_a_crc_and_no_slow_digest(store, proxy):
    store.upload("large", LARGE)
    store.put("bulk", SMALL, bulk=True)
    for request in proxy.seen("UploadPart") + proxy.seen("PutObject"):
        assert request.headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"
        assert checksum_headers(request) == ["x-amz-checksum-crc32c"]
        assert not {"content-md5", "expect", "content-encoding", "transfer-encoding"} & set(request.headers)
    (complete,) = proxy.seen("CompleteMultipartUpload")
    assert complete.body.count(b"<ChecksumCRC32C>") == 3
    assert complete.headers["content-type"] == "application/xml"


REFUSALS = {
    "NotImplemented": 501,
    "InvalidArgument": 400,
    "SignatureDoesNotMatch": 403,
    "BadDigest": 400,
}


@pytest.mark.parametrize("code", REFUSALS)
@pytest.mark.parametrize("first", ["put", "upload"])
def test_a_store_that_refuses_checksums_gets_md5(store, proxy, stored, code, first):
    refusal = error(REFUSALS[code], code)
    proxy.on("*", lambda request: refusal(request) if checksum_headers(request) else None, times=None)
    proxy.on("PutObject UploadPart", flip_request, times=2)
    getattr(store, first)("first", SMALL, bulk=True)
    store.upload("large", LARGE, threads=3)
    store.put("bulk", SMALL, bulk=True)
    assert (stored("first"), store.load("large"), stored("bulk")) == (SMALL, LARGE, SMALL)
    assert store.last.requests == 1


def test_bytes_that_differ_from_their_checksum_never_get_in_with_md5(store, proxy):
    with pytest.raises(StoreError, match="changed while being saved"):
        store.put("k", SMALL, bulk=True, wrong_crc=True)
    assert store.list() == []
    assert all(checksum_headers(request) for request in proxy.seen("PutObject"))


def test_checksums_only_when_required(connect, proxy, tmp_path):
    (tmp_path / "config").write_text("[default]\nrequest_checksum_calculation = when_required")
    for env in (
        {"AWS_REQUEST_CHECKSUM_CALCULATION": "WHEN_REQUIRED"},
        {"AWS_CONFIG_FILE": tmp_path / "config"},
    ):
        store = connect(env)
        store.put("small", SMALL)
        store.upload("parts", SMALL)
        assert store.load("small") == store.load("parts") == SMALL
    store = connect({"AWS_RESPONSE_CHECKSUM_VALIDATION": "when_required"})
    assert store.load("small") == SMALL
    assert not any(checksum_headers(request) for request in proxy.requests)
    assert all("content-md5" in request.headers for request in proxy.requests if request.method == "PUT")
    with pytest.raises(StoreError, match=r"AWS_REQUEST_CHECKSUM_CALCULATION .* when_supported"):
        connect({"AWS_REQUEST_CHECKSUM_CALCULATION": "never"})


def test_a_store_that_refuses_checksums_only_on_parts(store, proxy, stored, ignore_checksums):
    proxy.on("CreateMultipartUpload", ignore_checksums)
    proxy.on(
        "UploadPart", lambda r: error(400, "InvalidRequest")(r) if checksum_headers(r) else None, times=None
    )
    store.upload("k", LARGE, threads=3)
    assert stored("k") == LARGE


def test_a_store_that_refuses_checksums_only_in_complete(store, proxy, stored, ignore_checksums):
    proxy.on("CompleteMultipartUpload", lambda r: error(400, "MalformedXML")(r) if b"CRC" in r.body else None)
    proxy.on(WRITES, ignore_checksums, times=None)
    store.upload("k", LARGE)
    assert stored("k") == LARGE


@pytest.mark.parametrize("write", ["put", "upload"])
def test_a_store_that_ignores_checksums_keeps_no_flipped_bit(store, proxy, stored, ignore_checksums, write):
    proxy.on(WRITES, ignore_checksums, times=None)
    proxy.on("PutObject UploadPart", flip_request, times=2)
    getattr(store, write)("k", LARGE, bulk=True)
    assert stored("k") == LARGE


def test_a_store_that_ignores_checksums_gets_each_byte_once(store, proxy, ignore_checksums):
    proxy.on(WRITES, ignore_checksums, times=None)
    store.upload("k", LARGE, threads=3)
    assert proxy.count("UploadPart") == 3


def test_cloudflare_google_and_backblaze(store, proxy, stored):
    """Equal parts, no conditional write, and an Accept-Encoding that changes on the way."""

    def play(request):
        request.headers["accept-encoding"] = "identity,gzip(gfe)"
        return error(501, "NotImplemented")(request) if "if-none-match" in request.headers else None

    proxy.on("*", play, times=None)
    proxy.on("PutObject", error(429, "TooManyRequests"), skip=1)  # one write a second per key
    store.put("note", b"1")
    store.put("note", b"2")
    store.upload("k", LARGE, threads=3)
    assert (stored("note"), store.load("k")) == (b"2", LARGE)
    assert sorted(request.size for request in proxy.seen("UploadPart")) == [1000, PART, PART]


def test_a_store_that_wants_the_bucket_in_the_host(connect, proxy, stored, bucket, resign):
    def virtual_only(request):
        if not request.headers["host"].startswith(f"{bucket}.store.test:"):
            return error(400, "PathStyleRequestNotAllowed")(request)
        request.target = f"/{bucket}{request.target}"
        return resign(request)

    proxy.on("*", virtual_only, times=None)
    store = connect({"no_proxy": "*"}, endpoint=f"http://store.test:{proxy.port}")
    store.put("k", SMALL)
    assert (stored("k"), store.list(), len(proxy.requests)) == (SMALL, ["k"], 3)


def test_a_store_that_ignores_ranges(store, proxy, resign):
    def ignore(request):
        del request.headers["range"]
        resign(request)

    store.put("k", SMALL)
    proxy.on("GetObject", ignore, times=None)
    assert store.get("k", 50_000, 100) == SMALL[50_000:50_100]
    with pytest.raises(StoreError, match="damaged"):
        store.get("k", 99_999, 2)


def test_upload_ids_and_etags_are_opaque(store, proxy, stored, resign):
    def decorate(request):
        if "uploadId" in request.query:
            assert request.query["uploadId"].startswith("a/b+c= d&")
            request.target = request.target.replace("a%2Fb%2Bc%3D%20d%26", "")
            request.body = request.body.replace(b"&lt;&amp;", b"")
        resign(request)
        reply = request.forward()
        reply.body = reply.body.replace(b"<UploadId>", b"<UploadId>a/b+c= d&amp;")
        reply.headers["etag"] = "<&" + reply.headers.get("etag", "")
        return reply

    proxy.on(WRITES, decorate, times=None)
    store.upload("k", SMALL)
    assert stored("k") == SMALL


def test_a_store_that_accepts_complete_twice(store, proxy, stored):
    proxy.on("CompleteMultipartUpload", lose_reply)
    proxy.on("CompleteMultipartUpload", lambda _: Reply(body=b"<CompleteMultipartUploadResult/>"))
    store.upload("k", SMALL)
    assert stored("k") == SMALL


def test_odd_keys_come_back_as_they_went(store, minio, bucket):
    keys = sorted(
        ["a b", "a+b", "a%20b", "a&<b>'\"", "é/模型", "a?b#c=d", "tab\tkey", "bell\akey", "cr\rkey", "~*"]
    )
    for key in keys:
        store.put(key, key.encode())
    minio.client.put_object(Bucket=bucket, Key="run/made-by-a-console/")
    assert store.list() == keys
    assert [store.load(key).decode() for key in keys] == keys
    store.remove(keys)
    assert store.list() == []


@pytest.mark.full
def test_real_pages_and_batches(store, proxy):
    store.put("k", b"", count=1100, threads=8)
    keys = store.list()
    assert (keys, proxy.count("ListObjectsV2")) == (sorted(f"k{i}" for i in range(1100)), 2)
    store.remove(keys)
    assert (store.list(), proxy.count("DeleteObjects"), proxy.count("DeleteObject")) == ([], 2, 0)


def test_pages_may_be_short_empty_and_unsorted(store, proxy):
    pages = {None: page(["run/z"], more="1+%2F="), "1+%2F=": page(more="2"), "2": page(["run/m", "run/a"])}
    proxy.on("ListObjectsV2", lambda request: pages[request.query.get("continuation-token")], times=None)
    assert store.list() == ["a", "m", "z"]


def test_a_store_with_only_the_older_listing(store, proxy):
    pages = {None: page(["run/a"], more="", extra="<NextMarker>run/a</NextMarker>"), "run/a": page(["run/b"])}
    proxy.on("ListObjectsV2", lambda request: pages[request.query.get("marker")], times=None)
    assert store.list() == ["a", "b"]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda _: page(more=""), "where to go on"),
        (lambda _: page(more="same"), "never ends"),
        (lambda r: page(more=str((int(r.query.get("continuation-token", 0)) + 1) % 5)), "never ends"),
        (lambda _: page(["other/k"]), "not asked for"),
        (lambda _: Reply(body=b"<ListBucketResult/>"), "whether it is complete"),
        (lambda _: Reply(body=b"<ListAllMyBucketsResult/>"), "not the XML"),
    ],
)
def test_a_listing_that_cannot_be_trusted_is_an_error(store, proxy, answer, words):
    proxy.on("ListObjectsV2", answer, times=None)
    with pytest.raises(StoreError, match=words):
        store.list()


@pytest.mark.parametrize("space", ["+", "%20"])
def test_a_store_that_encodes_listings_but_for_folders(shell, minio, proxy, space):
    """As older Ceph does. Its token stays as it is."""
    key = urllib.parse.quote("a+b/c d+e").replace("%20", space)
    pages = {
        None: page([key], ["a+b/x+y/"], "t+%41", "<EncodingType>url</EncodingType>"),
        "t+%41": page(["a+b/%41"]),
    }
    proxy.on("ListObjectsV2", lambda request: pages[request.query.get("continuation-token")], times=None)
    store = shell(minio.env).open("s3://bucket/a+b", endpoint=proxy.endpoint)
    assert store.list(shallow=True) == ["%41", "c d+e", "x+y/"]


def test_a_sibling_with_a_longer_name_is_not_listed(store, minio, bucket):
    minio.client.put_object(Bucket=bucket, Key="run-old/k")
    minio.client.create_multipart_upload(Bucket=bucket, Key="run-old/k")
    assert store.list() == store.uploads() == []


def undeleted(*keys):
    errors = "".join(f"<Error><Key>{key}</Key><Code>InternalError</Code></Error>" for key in keys)
    return lambda _: Reply(body=f"<DeleteResult>{errors}</DeleteResult>".encode())


def test_keys_that_a_batch_failed_on_are_deleted_again(store, proxy):
    store.put("k", b"", count=3)
    proxy.on("DeleteObjects", undeleted("run/k0", "run/k1"), times=None)
    store.remove(["k0", "k1", "absent"])
    assert store.list() == ["k2"]
    proxy.on("DeleteObject", error(403, "AccessDenied"))
    with pytest.raises(StoreError, match=r"run/k0: 403 AccessDenied.*s3:DeleteObject"):
        store.remove(["k0", "k1"])


def test_a_reply_does_not_choose_what_is_deleted(store, proxy):
    store.put("k", b"", count=3)
    proxy.on("DeleteObjects", undeleted("run/k2"))
    store.remove(["k0", "k1"])
    assert store.list() == ["k2"]


def test_a_store_without_batch_delete(store, proxy):
    store.put("k", b"", count=4)
    proxy.on("DeleteObjects", error(501, "NotImplemented"), times=None)
    store.remove(["k0", "k1"])
    store.remove(["k2", "k3"])
    assert (store.list(), proxy.count("DeleteObjects")) == ([], 1)


def test_open_uploads_are_found_once_each_and_dated(store, proxy, minio, bucket):
    for key in ("run/d/1", "run/d/10", "run/e"):
        upload = minio.client.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]
    minio.client.upload_part(Bucket=bucket, Key="run/e", UploadId=upload, PartNumber=1, Body=b"x")
    for prefix in ("d/", "d/1"):
        assert sorted(item["key"] for item in store.uploads(prefix)) == ["d/1", "d/10"]

    proxy.on(
        "ListMultipartUploads",
        edit(lambda body: re.sub(rb"<Initiated>.*?</Initiated>", b"", body)),
        times=None,
    )
    part = minio.client.list_parts(Bucket=bucket, Key="run/e", UploadId=upload)["Parts"][0]
    times = {item["key"]: item["modified_ms"] for item in store.uploads()}
    assert times == {"d/1": 0, "d/10": 0, "e": round(part["LastModified"].timestamp() * 1000)}


def test_versioning_is_noticed(store, proxy, minio, bucket):
    assert store.call("versions") is False
    minio.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    assert store.call("versions") is True
    minio.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Suspended"})
    assert store.call("versions") is True
    proxy.on("GetBucketVersioning", error(403, "AccessDenied"))
    assert store.call("versions") is False


def test_version_ids_count_only_where_the_bucket_may_not_be_asked(store, proxy):
    proxy.on(
        "PutObject", lambda _: Reply(headers={"etag": '"e"', "x-amz-version-id": "1f"})
    )  # as Garage does
    store.put("k", b"x")
    assert store.call("versions") is False
    proxy.on("GetBucketVersioning", error(403, "AccessDenied"))
    assert store.call("versions") is True


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"encryption": "AES256"}, {"x-amz-server-side-encryption": "AES256"}),
        (
            {"kms_key_id": "alias/train"},
            {
                "x-amz-server-side-encryption": "aws:kms",
                "x-amz-server-side-encryption-aws-kms-key-id": "alias/train",
            },
        ),
    ],
)
def test_encryption_covers_every_object_and_the_class_only_data(
    connect, proxy, minio, bucket, resign, options, expected
):
    asked = []

    def encrypt(request):
        names = [name for name in request.headers if "encryption" in name]
        asked.append((request.operation, {name: request.headers.pop(name) for name in names}))
        resign(request)

    store = connect(storage_class="REDUCED_REDUNDANCY", **options)
    with pytest.raises(StoreError, match="supports the storage class and encryption"):
        store.put("refused", SMALL)  # this server has no key service
    proxy.on(WRITES, encrypt, times=None)
    store.put("manifest", SMALL)
    store.put("bulk", SMALL, bulk=True)
    store.upload("parts", SMALL)
    assert [headers for _, headers in asked] == [expected, expected, expected, {}, {}]
    classes = [item["StorageClass"] for item in minio.client.list_objects_v2(Bucket=bucket)["Contents"]]
    assert classes == ["REDUCED_REDUNDANCY", "STANDARD", "REDUCED_REDUNDANCY"]
