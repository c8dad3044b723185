"""Pruning and removing on a file system that is really full, and under real servers' quotas."""

import hashlib
import json
import subprocess
import time

import pytest
from botocore.exceptions import ClientError
from retention_runs import Run, write_step

FILL = {
    "blocks": 'cat /dev/zero >>"$0/filler" 2>/dev/null',
    "inodes": 'while touch "$0/filler$((n += 1))" 2>/dev/null; do :; done',
}


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("lack", FILL)
def test_prune_and_rm_free_a_full_disk(on_small_disk, tmp_path, lack, copied):
    script = f"""set -e; mount -o remount,nr_inodes=100 "$0"; fill() {{ {FILL[lack]} || true; }}
        first="$0/{"elsewhere" if copied else "run"}"
        for step in 1 2 3 4 5; do s3ckpt save "$1" "$first" --step $step -q; done
        [ -d "$0/run" ] || mv "$first" "$0/run"
        s3ckpt pin "$0/run" --step 1 -q
        fill; s3ckpt rm "$0/run" --step 5 --yes -q
        fill; s3ckpt prune "$0/run" --keep 2 -q; ls "$0/run"
        fill; s3ckpt save "$1" "$0/run" --step 6 --keep 1 -q || echo refused
        s3ckpt save "$1" "$0/run" --step 6 --keep 1 -q
        s3ckpt verify "$0/run" -q; ls "$0/run"; find "$0/run" -name 'deleting-*' -o -name '.*'"""
    done = on_small_disk(tmp_path / "disk", script, write_step(tmp_path / "model", 1))
    assert done.stdout.split() == ["1steps", "3steps", "4steps", "refused", "1steps", "6steps"]
    assert "The store is full" in done.stderr and "the next save may fit" in done.stderr


def set_minio_quota(server, bucket, size):
    url = f"{server.endpoint}/minio/admin/v3/set-bucket-quota?bucket={bucket}"
    body = json.dumps({"quota": size, "size": size, "quotatype": "hard"})
    command = ["curl", "-q", "--fail", "--silent", "--aws-sigv4", "aws:amz:us-east-1:s3", "--request", "PUT"]
    command += ["--header", f"x-amz-content-sha256: {hashlib.sha256(body.encode()).hexdigest()}"]
    keys = f"user = {server.access_key}:{server.secret_key}"
    subprocess.run([*command, "--data", body, "--config", "-", url], input=keys, text=True, check=True)


def takes_an_empty_object(run):
    try:
        run.server.client.put_object(Bucket=run.bucket, Key="probe", Body=b"")
    except ClientError:
        return False
    run.server.client.delete_object(Bucket=run.bucket, Key="probe")
    return True


def wait_until_full(run):
    """MinIO learns a bucket's size from a scan, about once a minute, and Garage too counts with a delay."""
    deadline = time.monotonic() + 240
    while takes_an_empty_object(run):
        assert time.monotonic() < deadline
        time.sleep(1)


@pytest.mark.full
@pytest.mark.real_s3
def test_prune_and_rm_free_a_bucket_over_its_quota(cli, start_server, tmp_path):
    server = start_server("minio")
    run = Run(cli, server, server.new_bucket(), tmp_path)
    run.save(1, 2, 3, 4, 5)
    run("pin", "--step", 1)
    set_minio_quota(server, run.bucket, 1000)
    wait_until_full(run)
    run("rm", "--step", 5, "--yes")
    run("prune", "--keep", 2)
    assert run.folders() == {"1steps", "3steps", "4steps"}
    refused = run.save(6, flags=["--keep", 1], status=1).stderr
    assert "The store is full" in refused and "the next save may fit" in refused
    assert run.folders() == {"1steps", "4steps"}
    assert run.latest() == 4


@pytest.mark.full
@pytest.mark.parametrize("scope", ["bucket", "user"])
def test_prune_and_rm_make_room_under_a_ceph_quota(cli, start_server, tmp_path, scope):
    server = start_server("ceph")
    run = Run(cli, server, server.new_bucket(), tmp_path)
    run.save(1, 2, 3, 4, 5, 6)
    run("pin", "--step", 1)
    # There is room for four checkpoints, so at first not even an empty object is taken.
    which = f"--quota-scope {scope}" + f" --bucket {run.bucket}" * (scope == "bucket")
    for words in ("user stats --sync-stats", f"quota set {which} --max-size 520000", f"quota enable {which}"):
        server.cluster.admin(words)
    server.restart()  # The gateway caches what a user has stored.
    with pytest.raises(ClientError, match="QuotaExceeded"):
        server.client.put_object(Bucket=run.bucket, Key="empty")

    refused = run.save(7, status=1).stderr
    assert "403 QuotaExceeded" in refused and "The store is full" in refused and "credentials" not in refused
    run("rm", "--step", 6, "--yes")
    run("prune", "--keep", 2)
    assert run.folders() == {"1steps", "4steps", "5steps"}
    run.save(7)
    assert "the next save may fit" in run.save(8, flags=["--keep", 1], status=1).stderr
    run.save(8, 9, flags=["--keep", 1])
    assert run.folders() == {"1steps", "9steps"}
    assert run.latest() == 9


@pytest.mark.full
def test_a_trainer_makes_room_under_a_garage_quota(cli, start_server, tmp_path):
    server = start_server("garage")
    # Garage's own command does not know a bucket that was made through S3 by its name.
    server.garage("bucket create limited", check=True)
    server.garage(f"bucket allow --read --write limited --key {server.access_key}", check=True)
    run = Run(cli, server, "limited", tmp_path)
    run.save(1, 2, 3)
    server.garage(f"bucket set-quotas --max-objects {len(run.keys())} limited", check=True)
    wait_until_full(run)
    refused = run.save(4, flags=["--keep", 1], status=1).stderr
    assert "403 AccessDenied" in refused and "The store is full" in refused and "credentials" not in refused
    assert run.folders() == {"3steps"}
    run.save(4, flags=["--keep", 1])
    assert run.latest() == 4
