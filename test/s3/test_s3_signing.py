"""URLs and signatures, computed and compared with botocore's. Nothing here is sent."""

import datetime
import random
import urllib.parse

import boto3
import botocore.auth
import pytest
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.utils import percent_encode, percent_encode_sequence
from store_shell import StoreError

KEYS = {"access_key_id": "AKIDEXAMPLE", "secret_access_key": "wJalr/K7MDENG+bPxRfi"}
PIECES = [*" +%/&=?#;:,@$!*'()[]{}<>\"\\^`|~._-\t\n", "//", "..", "/../", "/./", "%20", "%2F", "%zz"]
PIECES += ["a", "Z", "0", "1000steps", "é", "e\u0301", "模型", "🙂", "\x7f"]
PARAMETERS = [
    "prefix",
    "delimiter",
    "continuation-token",
    "list-type",
    "uploadId",
    "uploads",
    "upload-id-marker",
    "partNumber",
]


def odd_text(chance, least):
    return "".join(chance.choices(PIECES, k=chance.randint(least, 10)))


def botocore_headers(monkeypatch, method, url, headers, token, region, moment):
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: moment)
    request = AWSRequest(method, url, dict(headers))
    signer = botocore.auth.S3SigV4Auth(Credentials(*KEYS.values(), token), "s3", region)
    monkeypatch.setattr(signer, "payload", lambda _: "UNSIGNED-PAYLOAD")
    signer.add_auth(request)
    return {name.lower(): value for name, value in request.headers.items()}


@pytest.mark.parametrize(
    ("options", "base"),
    [
        ({"endpoint": "http://store.test:9000"}, "http://store.test:9000/bucket"),
        (
            {"endpoint": "https://store.test:443/s3/", "session_token": "To/k+en="},
            "https://store.test/s3/bucket",
        ),
        ({"endpoint": "http://[::1]:9000", "region": "auto"}, "http://[::1]:9000/bucket"),
        ({"region": "eu-west-3"}, "https://bucket.s3.eu-west-3.amazonaws.com"),
    ],
)
def test_signatures_equal_botocores(shell, monkeypatch, options, base):
    store = shell().open("s3://bucket", **KEYS, **options)
    chance = random.Random(base)
    for _ in range(1000):
        method, key = chance.choice(["GET", "PUT", "POST", "DELETE", "HEAD"]), odd_text(chance, 1)
        query = {
            name: odd_text(chance, 0) for name in sorted(chance.sample(PARAMETERS, chance.randint(0, 4)))
        }
        headers = dict(chance.sample([("range", "bytes=0-9"), ("x-amz-checksum-crc32c", "4+/Aaw==")], 1))
        seconds = chance.randrange(1 << 32)
        url, lines = store.call(
            "sign", method=method, key=key, query=query, headers=headers, now_ms=seconds * 1000
        )

        assert url == f"{base}/{percent_encode(key, '/~')}" + "?" * bool(query) + percent_encode_sequence(
            query
        )
        ours = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines.splitlines())}
        assert ours.pop("host") == urllib.parse.urlsplit(url).netloc
        moment = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
        token, region = options.get("session_token"), options.get("region", "us-east-1")
        assert ours == botocore_headers(monkeypatch, method, url, headers, token, region, moment)


@pytest.mark.parametrize(
    ("bucket_name", "region", "endpoint", "style", "env"),
    [
        ("plain", "eu-central-1", None, "auto", {}),
        ("dotted.name", "eu-central-1", None, "auto", {}),
        ("Old_Name", "us-west-2", None, "auto", {}),
        ("plain", "cn-north-1", None, "auto", {}),
        ("plain", "us-west-2", None, "path", {}),
        ("plain", "us-gov-west-1", None, "auto", {"AWS_USE_FIPS_ENDPOINT": "true"}),
        ("plain", "us-west-2", None, "auto", {"AWS_USE_DUALSTACK_ENDPOINT": "True"}),
        ("plain", "auto", "https://store.test", "auto", {}),
        ("plain", "auto", "https://store.test:8443", "virtual", {}),
        ("plain", "auto", "http://127.0.0.1:9000", "virtual", {}),
    ],
)
def test_urls_equal_botocores(shell, monkeypatch, bucket_name, region, endpoint, style, env):
    class NotSentError(Exception):
        pass

    def stop(request, **_):
        raise NotSentError(request.url)

    for name, value in env.items():
        monkeypatch.setenv(name, value)
    config = Config(s3={"addressing_style": style})
    client = boto3.Session(*KEYS.values(), region_name=region).client(
        "s3", endpoint_url=endpoint, config=config
    )
    client.meta.events.register("before-send", stop)
    with pytest.raises(NotSentError) as expected:
        client.get_object(Bucket=bucket_name, Key="k")

    addressing = ["auto", "path", "virtual"].index(style)
    store = shell().open(
        f"s3://{bucket_name}", **KEYS, region=region, endpoint=endpoint, addressing=addressing
    )
    assert store.call("sign", method="GET", key="k")[0] == str(expected.value)


REGIONS = ["us-west-2", "cn-north-1", "us-gov-west-1", "eusc-de-east-1", "us-iso-east-1", "us-isob-east-1"]
REGIONS += ["eu-isoe-west-1", "us-isof-south-1", "aws-global", "fips-us-east-2", "us-gov-east-1-fips"]


class StoppedError(Exception):
    """Carries the URL and signing region of a request that botocore was about to send."""


def stop_request(request, **_):
    raise StoppedError(request.url, request.headers["Authorization"].decode().split("/")[2])


@pytest.mark.parametrize("fips", ["false", "true"])
@pytest.mark.parametrize("dualstack", ["false", "true"])
def test_hosts_of_every_partition_equal_botocores(shell, monkeypatch, fips, dualstack):
    monkeypatch.setenv("AWS_USE_FIPS_ENDPOINT", fips)
    monkeypatch.setenv("AWS_USE_DUALSTACK_ENDPOINT", dualstack)
    session, store = boto3.Session(*KEYS.values()), shell()
    session.events.register("before-send", stop_request)
    for region in REGIONS:
        if region == "cn-north-1" and fips == "true":
            with pytest.raises(StoreError, match="China has no FIPS"):
                store.open("s3://bucket", region=region)
            continue
        if dualstack == "true" and region in ("eu-isoe-west-1", "us-isof-south-1"):
            continue  # botocore's rules name these hosts, but it refuses to make a client
        store.open("s3://bucket", **KEYS, region=region)
        with pytest.raises(StoppedError) as s3:
            session.client("s3", region).get_object(Bucket="bucket", Key="k")
        assert (store.call("sign", method="GET", key="k")[0], store.call("facts")["region"]) == s3.value.args
        with pytest.raises(StoppedError) as sts:
            session.client("sts", region).get_caller_identity()
        # With FIPS or dual-stack, botocore puts "aws-global" into the host, where a real region belongs.
        assert store.call("sts_url") == sts.value.args[0].replace("aws-global", "us-east-1")


@pytest.mark.parametrize(
    ("given", "canonical"),
    [
        ("s3://bucket", "s3://bucket"),
        ("s3://bucket/", "s3://bucket"),
        ("s3://bucket/run /", "s3://bucket/run "),
        ("S3://bucket/Run/", "s3://bucket/Run"),
        ("s3://bucket//a//b c%20//", "s3://bucket/a/b c%20"),
    ],
)
def test_root_spellings(shell, given, canonical):
    assert shell().open(given).call("facts")["url"] == canonical


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("", {}, "root is empty"),
        ("${CHECKPOINTS}/run", {}, "nothing has expanded"),
        ("~/run", {}, "nothing has expanded"),
        ("s3://", {}, "bucket name"),
        ("s3:///run", {}, "bucket name"),
        ("s3://key:hunter2@bucket/run", {}, "bucket name"),
        ("s3:/bucket/run", {}, "lacks a slash"),
        ("gs://bucket/run", {}, "gs:// roots are not supported"),
        ("https://key:hunter2@host/bucket", {}, "https:// roots are not supported"),
        ("s3://arn:aws:s3:us-east-1:123456789012:accesspoint/train/run", {}, "an access point ARN"),
        ("s3://arn:aws:s3:::bucket/run", {"endpoint": "http://localhost"}, "an ARN"),
        ("s3://fast--use1-az4--x-s3/run", {}, "a directory bucket"),
        ("s3://mfzwi23gnjvgw.mrap/run", {}, "Multi-Region Access Point"),
        ("s3://bucket", {"anonymous": True, **KEYS}, "not both"),
        ("s3://bucket/a/../b", {}, '".."'),
        ("s3://bucket/run\r", {}, "control character"),
        ("s3://bucket/" + "x" * 1024, {}, "1024 bytes"),
        ("s3://bucket", {"endpoint": "localhost:9000"}, "must start with http"),
        ("s3://bucket", {"endpoint": "http://localhost:99999"}, "host or port"),
        ("s3://bucket", {"endpoint": "http://key:hunter2@localhost"}, "password"),
        ("s3://bucket", {"region": "evil.test/"}, "such as us-east-1"),
        ("s3://bucket", {"profile": "absent"}, 'no profile "absent"'),
        ("s3://bucket", {"secret_access_key": "hunter2"}, "both"),
        ("s3://bucket", {"encryption": "rot13"}, "AES256"),
        ("s3://bucket", {"encryption": "AES256", "kms_key_id": "k"}, "only aws:kms"),
        ("s3://bucket", {"storage_class": "A\r\nx: y"}, "storage_class"),
        ("s3://bucket", {"ca_bundle": "/absent.pem"}, "CA bundle"),
        ("s3://bucket", {"retry_seconds": -1}, "negative"),
    ],
)
def test_bad_settings_are_refused_at_open(shell, url, options, words):
    with pytest.raises(StoreError) as failure:
        shell().open(url, **options)
    assert failure.value.status == "invalid"
    assert words in failure.value.message
    assert "hunter2" not in failure.value.message
