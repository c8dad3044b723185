"""How the command reaches a bucket: mistyped roots, public buckets, Requester Pays, narrow policies."""

import json
import subprocess

import pytest
from fault_proxy import FaultProxy, error

NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
MISTYPED = {
    "arn:aws:s3:::bucket/run": "is an ARN",
    "arn:aws-cn:s3:cn-north-1:123456789012:accesspoint/train": "is an ARN",
    "s3//bucket/run": "mistyped URL",
    "S3;//bucket/run": "mistyped URL",
    "s3:bucket/run": "mistyped URL",
    "s3:\\\\bucket\\run": "mistyped URL",
    "gs:/bucket/run": "mistyped URL",
    "bucket.s3.eu-west-1.amazonaws.com/run": "mistyped URL",
    "s3:/bucket/run": "lacks a slash",
    "job/s3:/bucket/run": "joined to a local path",
    "s3://bucket/run ": "ends in a space",
    "s3://bucket/run/\xa0": "ends in a space",
    "run\r": "ends in a space",
    " s3://bucket/run": "starts with a space",
    "\ufeffs3://bucket/run": "starts with a space",
    "s3://bucket/run\u200e": "ends in a space",
    "\u202as3://bucket/run": "starts with a space",
    "s3\uff1a//bucket/run": "mistyped URL",
    "s3 //bucket/run": "mistyped URL",
    '"s3://bucket/run"': "quote",
    's3://bucket/run"': "quote",
}


def test_a_mistyped_url_never_becomes_a_folder(cli, model, root, save_steps, out):
    save_steps(root, 1)
    out.mkdir()
    for url, words in MISTYPED.items():
        for command in (["save", model, url, "--step", 1], ["restore", root, url]):
            done = cli(*command, cwd=out, status=None)
            assert (done.returncode != 0, words in done.stderr) == (True, True), done
    assert list(out.iterdir()) == []
    for path in ("s3/run", "./s3//other", "./arn:x", "space /", "12:30/run", "s3-runs//a", "\u2010run\u2030"):
        cli("save", model, path, "--step", 1, cwd=out)
        assert (out / path / "1steps").is_dir()


@pytest.mark.real_s3
def test_a_public_bucket_needs_no_keys(cli, minio, bucket, save_steps, model, out):
    url = f"s3://{bucket}/run"
    save_steps(url, 1)
    assert "--no-sign-request" in cli("ls", url, env=NO_KEYS, status=1).stderr
    assert "anonymous" in cli("ls", url, "--no-sign-request", status=1).stderr
    resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:ListBucket", "s3:GetObject"],
        "Resource": resources,
    }
    minio.client.put_bucket_policy(
        Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    )
    cli("restore", url, out, "--no-sign-request", env=NO_KEYS)
    subprocess.run(["diff", "-r", model, out], check=True)


def test_every_request_accepts_the_charges(cli, minio, bucket, save_steps, out):
    url = f"s3://{bucket}/run"
    with FaultProxy(minio.endpoint) as proxy:
        pays = ["--endpoint-url", proxy.endpoint, "--request-payer", "requester"]
        save_steps(url, 1, 2, options=[*pays, "--keep", 1])
        cli("restore", url, out, *pays)
        cli("doctor", url, *pays)
        assert {request.headers.get("x-amz-request-payer") for request in proxy.requests} == {"requester"}
        assert all("x-amz-request-payer" in request.headers["authorization"] for request in proxy.requests)
        proxy.clear()
        cli("ls", url, *pays[:2])
        assert {request.headers.get("x-amz-request-payer") for request in proxy.requests} == {None}


@pytest.mark.real_s3
@pytest.mark.parametrize("history", ["save", "Enabled save", "save Enabled", "Enabled save Suspended"])
def test_prune_knows_of_versions_without_the_permission_to_ask(cli_json, minio, bucket, save_steps, history):
    for event in history.split():
        if event == "save":
            save_steps(f"s3://{bucket}", 1, 2)
        else:
            minio.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": event})
    with FaultProxy(minio.endpoint) as proxy:
        proxy.on("GetBucketVersioning", error(403, "AccessDenied"), times=None)
        items = cli_json("prune", f"s3://{bucket}", "--keep", 1, "--endpoint-url", proxy.endpoint)
    assert any(item["freed_bytes"] for item in items) == (history == "save")


def test_the_aws_files_are_found_without_home(build, minio, bucket, tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("another /etc/passwd needs a mount namespace")
    (tmp_path / "passwd").write_text(f"root:x:0:0::{tmp_path}:/bin/sh\n")
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        f"[default]\naws_access_key_id = {minio.access_key}\naws_secret_access_key = {minio.secret_key}\n"
    )
    script = 'mount --bind "$0" /etc/passwd && exec env -i AWS_EC2_METADATA_DISABLED=true "$@"'
    command = [build / "bin/s3ckpt", "ls", f"s3://{bucket}", "--endpoint-url", minio.endpoint]
    subprocess.run(["unshare", "-rm", "sh", "-c", script, tmp_path / "passwd", *command], check=True)
