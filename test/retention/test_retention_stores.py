"""Retention of real saves on real servers. test/c/test_retain_*.c go through the rules one by one."""

import concurrent.futures
import contextlib
import email.utils
import json
import os
import re
import shlex
import subprocess
import threading
import time
from pathlib import Path

import pytest
from fault_proxy import FaultProxy, error, hold
from retention_runs import Run, read_step

ROOT = Path(__file__).resolve().parents[2]
DENIED = error(403, "AccessDenied")


@contextlib.contextmanager
def held(proxy, operation, action, key=""):
    """Runs the action up to that request, which goes on once the block ends. Gives the action's future."""
    release = threading.Event()
    rule = proxy.on(operation, hold(release), key=key)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(action)
        try:
            while not rule.hits:
                assert not future.done(), future.result()
                time.sleep(0.01)
            yield future
        finally:
            release.set()
    future.result()


def test_run_beside_run2(run, cli, tmp_path):
    run2 = Run(cli, run.server, run.bucket, tmp_path, "run2")
    inner = Run(cli, run.server, run.bucket, tmp_path, "run/ablation")
    run2.save(1, 2)
    inner.save(1, 2)
    others = run2.keys() + inner.keys()
    run.save(9900, 10000, flags=["--keep", 1])
    run("prune", "--keep", 1, "--grace", 0)
    assert run.folders() == {"10000steps", "ablation"}
    assert run2.keys() + inner.keys() == others


@pytest.mark.parametrize(
    ("flags", "left", "latest"),
    [(["--rewind"], {"600steps", "700steps"}, 700), ([], {"1000steps", "1100steps", "700steps"}, 1100)],
)
def test_rollback_from_1100_to_500(run, flags, left, latest):
    run.save(500, 1000, 1100)
    run.save(600, flags=["--keep", 2, *flags])
    run.save(700, flags=["--keep", 2])
    assert run.folders() == left
    assert run.latest() == latest


def test_keep_1_with_a_save_in_flight(run, proxy):
    run.save(1, 2)
    with held(proxy, "PutObject", lambda: run.save(3, via=proxy), key="manifest"):
        run("prune", "--keep", 1)
        assert run.states() == [("2steps", "committed"), ("3steps", "incomplete")]
    assert run.latest() == 3


def test_a_save_that_is_swept_as_it_commits_fails_and_leaves_the_last(run, proxy):
    run.save(1)
    with held(
        proxy, "PutObject", lambda: run.save(2, flags=["--keep", 1], via=proxy, status=1), key="manifest"
    ):
        run("prune", "--keep", 1, "--grace", 0)
    assert run.folders() == {"1steps"}


def test_a_commit_that_overtakes_the_sweep_stays(run, proxy):
    with FaultProxy(run.server.endpoint) as other, contextlib.ExitStack() as saving:
        saving.enter_context(held(other, "PutObject", lambda: run.save(1, via=other), key="manifest"))
        with held(
            proxy, "PutObject", lambda: run("prune", "--keep", 1, "--grace", 0, via=proxy), key="deleting"
        ):
            saving.close()
    assert run.latest() == 1
    assert not run.keys("1steps/deleting")


def test_a_pin_that_comes_before_the_mark_holds(run, proxy):
    run.save(1, 2)
    with held(proxy, "PutObject", lambda: run("prune", "--keep", 1, via=proxy), key="deleting"):
        run("pin", "--step", 1)
    run("verify", "--step", 1)
    assert not run.keys("1steps/deleting")


def test_a_pin_that_comes_too_late_says_so(run, proxy):
    run.save(1, 2)
    with held(proxy, "PutObject", lambda: run("pin", "--step", 1, via=proxy, status=3), key="pin$"):
        run("prune", "--keep", 1)
    assert run.folders() == {"2steps"}


def test_rm_of_the_keeper_stops_the_prune(run, proxy):
    run.save(1, 2)
    with held(proxy, "PutObject", lambda: run("prune", "--keep", 1, via=proxy), key="deleting"):
        run("rm", "--step", 2, "--yes")
    assert run.latest() == 1


def test_a_failed_prune_does_not_fail_its_save(run, proxy):
    run.save(1)
    proxy.on("DeleteObjects DeleteObject", DENIED, times=None)
    assert "AccessDenied" in run.save(2, flags=["--keep", 1], via=proxy).stderr
    run.save(3, flags=["--keep", 1])
    assert run.folders() == {"3steps"}


def test_a_listing_that_fails_deletes_nothing(run, proxy):
    run.save(1, 2, 3)
    before = run.keys()
    proxy.on("ListObjectsV2", lambda r: DENIED(r) if r.query["prefix"] == "run/3steps/" else None, times=None)
    assert "AccessDenied" in run("prune", "--keep", 1, via=proxy, status=1).stderr
    assert run.keys() == before


def leave_dead_save(run, step):
    """Objects with no manifest, and an open upload with one part."""
    with FaultProxy(run.server.endpoint) as proxy:
        proxy.on("PutObject", DENIED, key="manifest")
        proxy.on("DeleteObjects DeleteObject", DENIED, times=None)
        run.save(step, via=proxy, status=1)
    where = {"Bucket": run.bucket, "Key": next(k for k in run.keys(f"{step}steps/") if "/data/" in k)}
    upload = run.server.client.create_multipart_upload(**where)["UploadId"]
    run.server.client.upload_part(**where, UploadId=upload, PartNumber=1, Body=b"part")


@pytest.mark.real_s3
@pytest.mark.parametrize(
    "kind",
    ["minio", *(pytest.param(kind, marks=pytest.mark.full) for kind in ("seaweedfs", "garage", "ceph"))],
)
def test_dead_saves_and_their_uploads_go_by_the_stores_clock(kind, cli, minio, start_server, tmp_path):
    server = minio if kind == "minio" else start_server(kind)
    run = Run(cli, server, server.new_bucket(), tmp_path)
    server.client.create_multipart_upload(Bucket=server.new_bucket(), Key="in/another/bucket")
    run.save(1, 2)
    leave_dead_save(run, 3)
    foreign = ["run/3steps/video.mp4", run.uploads()[0].replace("run/", "run2/")]
    for key in foreign:
        server.client.create_multipart_upload(Bucket=run.bucket, Key=key)
    run("prune", "--keep", 1)
    assert run.states() == [("2steps", "committed"), ("3steps", "incomplete")]
    assert len(run.uploads()) == 3

    def two_days_on(request):
        reply = request.forward()
        reply.headers["date"] = email.utils.formatdate(time.time() + 2 * 86400, usegmt=True)
        return reply

    with FaultProxy(server.endpoint) as proxy:
        proxy.on("*", two_days_on, times=None)
        run("prune", "--keep", 1, via=proxy)
    assert run.states() == [("2steps", "committed")]
    assert run.keys() == run.keys("2steps/")
    assert sorted(run.uploads()) == foreign


def test_a_versioned_bucket_names_a_lifecycle_rule_that_the_store_takes(run):
    client = run.server.client
    client.put_bucket_versioning(Bucket=run.bucket, VersioningConfiguration={"Status": "Enabled"})
    run.save(1, 2)
    assert "NoncurrentVersionExpiration" in run("prune", "--keep", 1).stderr
    assert run.folders() == {"2steps"}
    rule = json.loads(re.search(r"```json(.*?)```", (ROOT / "docs/retention.md").read_text(), re.DOTALL)[1])
    client.put_bucket_lifecycle_configuration(Bucket=run.bucket, LifecycleConfiguration=rule)


@pytest.mark.real_s3
def test_a_root_copied_by_rclone_restores_and_prunes(run, cli, program, tmp_path):
    run.save(1, 2, 3)
    settings = {"TYPE": "s3", "PROVIDER": "Minio", "ENV_AUTH": "true", "ENDPOINT": run.server.endpoint}
    env = os.environ | run.server.env | {f"RCLONE_CONFIG_STORE_{k}": v for k, v in settings.items()}
    copy = tmp_path / "copy"
    command = [program("rclone"), "copy", "--config", "", f"store:{run.bucket}/run", copy]
    subprocess.run(command, env=env, check=True)
    next(copy.glob("1steps/manifest-*")).unlink()
    cli("prune", copy, "--keep", 1, "--grace", 0)
    assert {path.name for path in copy.glob("*steps")} == {"1steps", "3steps"}
    cli("restore", copy, tmp_path / "out")
    assert read_step(tmp_path / "out") == 3


@pytest.mark.parametrize(
    ("example", "pattern"),
    [("prune-cronjob.yaml", r"command: \[s3ckpt, (.*)\]"), ("s3ckpt-prune.service", r"ExecStart=\S+ (.*)")],
)
def test_the_example_jobs_prune(example, pattern, cli, minio, bucket, tmp_path):
    run = Run(cli, minio, bucket, tmp_path, "runs/a")
    run.save(10000, flags=["--keep", 3, "--keep-every", 10000])
    run.save(10001, 10002, 10003, 10004)
    words = re.search(pattern, (ROOT / "examples" / example).read_text())[1]
    cli(*shlex.split(words.replace(",", "").replace("s3://bucket", f"s3://{bucket}")))
    assert run.folders() == {"10000steps", "10002steps", "10003steps", "10004steps"}
