import contextlib

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from fault_proxy import FaultProxy
from store_shell import Shell


@pytest.fixture
def stack():
    with contextlib.ExitStack() as exits:
        yield exits


@pytest.fixture
def shell(build, tmp_path, stack):
    """shell(env) starts a Shell with these variables laid over the environment."""

    def start(env=None):
        started = Shell(build / "test/s3_shell", tmp_path, env or {})
        stack.callback(started.close)
        return started

    return start


@pytest.fixture
def proxy(minio, stack):
    return stack.enter_context(FaultProxy(minio.endpoint))


@pytest.fixture
def stand_in(stack):
    """stand_in(answer) starts a loopback server that gives every request to answer(request)."""

    def start(answer, **options):
        server = stack.enter_context(FaultProxy(**options))
        server.on("*", answer, times=None)
        return server

    return start


@pytest.fixture
def connect(shell, minio, proxy, bucket):
    """connect(**options) opens s3://BUCKET/run through the proxy."""

    def start(env=None, **options):
        variables = minio.env | {"AWS_ENDPOINT_URL": proxy.endpoint} | (env or {})
        return shell(variables).open(f"s3://{bucket}/run", **options)

    return start


@pytest.fixture
def store(connect):
    return connect()


@pytest.fixture
def stored(minio, bucket):
    """stored(key) is the object as another client reads it, bypassing the proxy."""
    return lambda key: minio.client.get_object(Bucket=bucket, Key=f"run/{key}")["Body"].read()


@pytest.fixture
def resign(minio):
    """resign(request) signs a request that a fault has altered, so that the server still takes it."""

    def sign(request):
        dropped = {"authorization", "x-amz-date", "x-amz-security-token", "content-length", "expect"}
        headers = {name: value for name, value in request.headers.items() if name not in dropped}
        altered = AWSRequest(request.method, f"http://{headers['host']}{request.target}", headers)
        signer = S3SigV4Auth(Credentials(minio.access_key, minio.secret_key), "s3", "us-east-1")
        signer.payload = lambda _: "UNSIGNED-PAYLOAD"
        signer.add_auth(altered)
        request.headers.pop("x-amz-security-token", None)
        request.headers.update((name.lower(), value) for name, value in altered.headers.items())

    return sign


@pytest.fixture
def open_uploads(minio, bucket):
    """open_uploads() is their keys. MinIO lists those of every bucket, so each is asked for its parts."""

    def find():
        keys = []
        for upload in minio.client.list_multipart_uploads(Bucket=bucket).get("Uploads", []):
            with contextlib.suppress(minio.client.exceptions.NoSuchUpload):
                minio.client.list_parts(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])
                keys.append(upload["Key"])
        return keys

    return find
