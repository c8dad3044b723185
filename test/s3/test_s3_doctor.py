"""What `s3ckpt doctor` finds, and that it leaves nothing behind."""

import email.utils
import json
import time

import pytest
from fault_proxy import error

pytestmark = pytest.mark.real_s3

CHECKS = [
    "credentials",
    "endpoint",
    "write",
    "list",
    "read",
    "multipart",
    "abort",
    "checksums",
    "delete",
    "versioning",
    "clock",
    "gpu",
]


@pytest.fixture
def doctor(cli, proxy, bucket):
    """Runs it through the proxy, and returns the checks that did not pass, by name."""

    def run(status, env=None, root=None):
        variables = {"AWS_ENDPOINT_URL": proxy.endpoint} | (env or {})
        done = cli("doctor", root or f"s3://{bucket}/run", "--json", env=variables, status=status)
        run.names = [check["name"] for check in json.loads(done.stdout)]
        return {check["name"]: check for check in json.loads(done.stdout) if check["verdict"] != "ok"}

    return run


@pytest.fixture
def leftovers(minio, bucket, open_uploads):
    def find():
        objects = minio.client.list_objects_v2(Bucket=bucket).get("Contents", [])
        return [item["Key"] for item in objects] + open_uploads()

    return find


def test_a_sound_store(doctor, leftovers):
    assert doctor(0) == {}
    assert (doctor.names, leftovers()) == (CHECKS, [])


def test_a_directory(doctor, tmp_path):
    assert doctor(0, root=tmp_path) == {}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("operations", "check", "permission"),
    [
        ("PutObject CreateMultipartUpload", "write", "s3:PutObject"),
        ("ListObjectsV2", "list", "s3:ListBucket"),
        ("GetObject", "read", "s3:GetObject"),
        ("ListMultipartUploads", "abort", "s3:ListBucketMultipartUploads"),
        ("AbortMultipartUpload", "abort", "s3:AbortMultipartUpload"),
        ("DeleteObject DeleteObjects", "delete", "s3:DeleteObject"),
    ],
)
def test_each_missing_permission_is_named(doctor, proxy, leftovers, operations, check, permission):
    proxy.on(operations, error(403, "AccessDenied"), times=None)
    found = doctor(1)
    assert list(found) == [check]
    assert f"allow {permission} " in found[check]["remedy"]
    assert all(key.rpartition("/")[0] in found[check]["detail"] for key in leftovers())


@pytest.mark.parametrize(
    ("env", "root", "check", "words"),
    [
        ({"AWS_ACCESS_KEY_ID": None}, None, "credentials", "Set AWS_ACCESS_KEY_ID"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, None, "access", "Check the secret access key"),
        ({}, "s3://absent-bucket", "endpoint", "create it"),
    ],
)
def test_one_cause_is_reported_once(doctor, env, root, check, words):
    found = doctor(1, env, root)
    assert list(found) == [check]
    assert words in found[check]["remedy"]


def test_warnings_do_not_fail_it(doctor, proxy, resign, minio, bucket):
    def lag(request):
        resign(request)
        reply = request.forward()
        reply.headers["date"] = email.utils.formatdate(time.time() - 180, usegmt=True)
        return reply

    minio.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    proxy.on("*", lag, times=None)
    found = doctor(0, {"AWS_SESSION_TOKEN": "temporary"})
    assert {name: check["verdict"] for name, check in found.items()} == dict.fromkeys(
        ["credentials", "versioning", "clock"], "warning"
    )
    assert "ahead of the store" in found["clock"]["detail"]


def test_a_missing_key_must_not_look_denied(doctor, proxy):
    def hide(request):
        reply = request.forward()
        return error(403, "AccessDenied")(request) if reply.status == 404 else reply

    proxy.on("GetObject", hide, times=None)
    assert "without s3:ListBucket, a missing key is denied" in doctor(1)["read"]["remedy"]
