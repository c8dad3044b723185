"""Whole saves, prunes and restores through the command: on each real store, and through faults."""

import concurrent.futures
import json
import os
import subprocess
import threading
import time

import pytest
from fault_proxy import (
    FaultProxy,
    at_random,
    cut,
    delay,
    edit,
    error,
    flip_reply,
    flip_request,
    lose_reply,
    truncate,
)
from store_shell import MIB, noise

pytestmark = pytest.mark.real_s3

PARTS = ("--part-size", "5MiB", "--compress", "off")


@pytest.fixture
def model(tmp_path):
    """model(MiB) makes the folder to save."""

    def make(size):
        (tmp_path / "model").mkdir()
        (tmp_path / "model/weights.bin").write_bytes(noise(size * MIB))
        (tmp_path / "model/a b+é.json").write_text('{"layers": 12}')
        return tmp_path / "model"

    return make


@pytest.fixture
def restores(cli, tmp_path):
    """Whether the latest checkpoint is the saved folder, byte for byte."""

    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    def check(root, env=None):
        cli("restore", root, tmp_path / "restored", env=env)
        return files(tmp_path / "restored") == files(tmp_path / "model")

    return check


def steps(cli, root, env=None):
    return [(item["step"], item["state"]) for item in json.loads(cli("ls", root, "--json", env=env).stdout)]


@pytest.mark.parametrize(
    ("kind", "tls"),
    [
        ("minio", True),
        ("garage", False),
        *(pytest.param(kind, False, marks=pytest.mark.full) for kind in ("seaweedfs", "ceph")),
    ],
)
def test_each_store(cli, build, start_server, model, restores, kind, tls):
    server = start_server(kind, tls=tls)
    bucket, env = server.new_bucket(), server.env
    root, folder = f"s3://{bucket}/run", model(11)
    variables = (
        os.environ | env | {"S3CKPT_TEST_S3": f"s3://{server.new_bucket()}", "S3CKPT_TEST_S3_KIND": kind}
    )
    suite = subprocess.run([build / "test/test_store"], env=variables, capture_output=True, text=True)
    assert suite.returncode == 0, suite.stdout + suite.stderr
    assert "OK ] S3: " in suite.stdout

    verdicts = {
        check["name"]: check["verdict"] for check in json.loads(cli("doctor", root, "--json", env=env).stdout)
    }
    assert [name for name in verdicts if verdicts[name] != "ok"] == ["checksums"] * (
        kind in ("seaweedfs", "ceph")
    )
    for step in (9, 10, 100):
        cli("save", folder, root, "--step", step, *PARTS, env=env)
    cli("prune", root, "--keep", 2, env=env)
    assert steps(cli, root, env) == [(10, "committed"), (100, "committed")]
    keys = [item["Key"] for item in server.client.list_objects_v2(Bucket=bucket)["Contents"]]
    assert {key.split("/")[1] for key in keys} - {".s3ckpt"} == {"10steps", "100steps"}
    assert restores(root, env)
    if tls:
        plain = env | {"AWS_ENDPOINT_URL": server.endpoint.replace("https", "http")}
        assert "start the endpoint with https://" in cli("ls", root, env=plain, status=1).stderr


def test_one_request_in_five_fails(cli, proxy, bucket, open_uploads, model, restores):
    root, folder, env = f"s3://{bucket}/run", model(21), {"AWS_ENDPOINT_URL": proxy.endpoint}
    proxy.on("*", at_random(0.2, seed=5), times=None)
    for step in (9, 10, 100, 1000):
        cli("save", folder, root, "--step", step, "--keep", 3, *PARTS, env=env)
    assert steps(cli, root, env) == [(step, "committed") for step in (10, 100, 1000)]
    assert restores(root, env)
    assert sum(request.status in (None, 500, 503) for request in proxy.requests) >= 10
    assert open_uploads() == []


@pytest.mark.full
def test_one_request_in_twenty_costs_under_a_tenth_more_bytes(cli, proxy, bucket, model, restores):
    """Every twentieth request of each kind fails, after its body has been sent, so the share is exact."""
    root, folder, env = f"s3://{bucket}/run", model(200), {"AWS_ENDPOINT_URL": proxy.endpoint}

    def every_twentieth(request):
        with proxy.lock:
            place = proxy.seen(request.operation).index(request)
        return (
            (error(500, "InternalError"), lose_reply)[place // 20 % 2](request) if place % 20 == 9 else None
        )

    proxy.on("*", every_twentieth, times=None)
    saved = cli("save", folder, root, "--step", 1, "--json", *PARTS, env=env)
    assert json.loads(saved.stdout)["retries"] >= 2
    assert 1.04 < proxy.bytes_received / (200 * MIB) <= 1.1
    assert restores(root)


@pytest.mark.parametrize(
    ("operation", "key", "fault"),
    [
        ("PutObject", "manifest", lose_reply),
        ("PutObject", "manifest", flip_request),
        ("CompleteMultipartUpload", "", lose_reply),
        ("CompleteMultipartUpload", "", error(200, "InternalError")),
        ("UploadPart", "", flip_request),
        ("GetObject", "manifest", flip_reply),
        ("GetObject", "/data/", truncate),
    ],
)
def test_one_fault_at_a_telling_moment(cli, proxy, bucket, model, restores, operation, key, fault):
    root, env = f"s3://{bucket}/run", {"AWS_ENDPOINT_URL": proxy.endpoint}
    rule = proxy.on(operation, fault, key=key)
    cli("save", model(6), root, "--step", 1, *PARTS, env=env)
    assert restores(root, env)
    assert (rule.hits, steps(cli, root)) == (1, [(1, "committed")])


def test_data_that_always_arrives_flipped_is_never_restored(cli, proxy, bucket, model, tmp_path):
    root = f"s3://{bucket}/run"
    cli("save", model(2), root, "--step", 1)
    proxy.on("GetObject", flip_reply, key="/data/", times=None)
    failed = cli("restore", root, tmp_path / "restored", env={"AWS_ENDPOINT_URL": proxy.endpoint}, status=1)
    assert "checksum" in failed.stderr
    assert not (tmp_path / "restored/weights.bin").exists()


def test_a_folder_that_is_listed_though_empty_is_no_checkpoint(cli, proxy, bucket, model, restores):
    def haunt(request):
        ghost = b"<CommonPrefixes><Prefix>run/900steps/</Prefix></CommonPrefixes></ListBucketResult>"
        if request.query.get("prefix") == "run/" and "delimiter" in request.query:
            return edit(lambda body: body.replace(b"</ListBucketResult>", ghost))(request)
        return None

    root, env = f"s3://{bucket}/run", {"AWS_ENDPOINT_URL": proxy.endpoint}
    proxy.on("ListObjectsV2", haunt, times=None)
    cli("save", model(1), root, "--step", 1, "--keep", 1, env=env)
    assert steps(cli, root, env) == [(1, "committed")]
    assert restores(root, env)
    assert any("delimiter" in request.query for request in proxy.requests)


@pytest.mark.parametrize("key", ["run", "run/1steps"])
def test_an_object_named_like_a_folder_hides_no_checkpoint(cli, minio, bucket, model, key):
    """MinIO does not list what lies under such an object, so a save there must not claim success."""
    root = f"s3://{bucket}/run"
    minio.client.put_object(Bucket=bucket, Key=key, Body=b"x")
    refused = cli("save", model(1), root, "--step", 1, status=None)
    assert refused.returncode != 0
    if key == "run":
        assert "is an object, not a folder" in refused.stderr
        assert "is an object, not a folder" in cli("ls", root, status=refused.returncode).stderr


def test_the_server_is_killed_and_restarted_in_the_middle_of_a_save(cli, start_server, model, restores):
    server = start_server()
    root, folder = f"s3://{server.new_bucket()}/run", model(40)
    midway, killed = threading.Event(), threading.Event()

    def pause(_):
        midway.set()
        killed.wait(60)

    with FaultProxy(server.endpoint) as proxy, concurrent.futures.ThreadPoolExecutor() as pool:
        proxy.on("UploadPart", pause, skip=4)
        env = server.env | {"AWS_ENDPOINT_URL": proxy.endpoint}
        save = pool.submit(cli, "save", folder, root, "--step", 1, "--connections", 2, *PARTS, env=env)
        assert midway.wait(60)
        server.kill()
        killed.set()
        time.sleep(0.5)
        server.start()
        save.result()
        assert {None, 200} <= {request.status for request in proxy.seen("UploadPart")}
    assert restores(root, server.env)


@pytest.mark.usefixtures("one_processor")
@pytest.mark.parametrize("operation", ["UploadPart", "GetObject"])
def test_a_distant_store_gets_more_connections(cli, proxy, bucket, model, restores, operation):
    together, met = threading.Barrier(20), []

    def meet(_):
        together.wait(30)
        met.append(True)

    proxy.on("*", delay(0.01), times=None)
    proxy.on(operation, meet, key="/data/", times=together.parties)
    root, env = f"s3://{bucket}/run", {"AWS_ENDPOINT_URL": proxy.endpoint}
    cli("save", model(110), root, "--step", 1, *PARTS, env=env)
    assert restores(root, env)
    assert len(met) == together.parties


@pytest.mark.usefixtures("one_processor")
@pytest.mark.parametrize("operation", ["UploadPart", "GetObject"])
def test_connections_grow_once_their_rate_is_measured(cli, proxy, bucket, model, restores, operation):
    """A transfer starts on 8. Half of those may end, and the rest are held until 10 are in flight."""
    arrived, changed, met = [], threading.Condition(), []

    def hold(request):
        name = (request.target, request.headers.get("range"))
        if name[1] == "bytes=0-262143":  # This is the read-ahead, which comes before the transfer.
            return
        with changed:
            arrived.extend({name} - set(arrived))
            changed.notify_all()
            wanted = 8 if name in arrived[:4] else 4 + 10
            met.append(changed.wait_for(lambda: len(arrived) >= wanted, 15))

    proxy.on(operation, hold, key="/data/", times=None)
    root, env = f"s3://{bucket}/run", {"AWS_ENDPOINT_URL": proxy.endpoint}
    cli("save", model(90), root, "--step", 1, *PARTS, env=env)
    assert restores(root, env)
    assert all(met)


@pytest.mark.full
def test_a_real_outage_with_the_default_settings(cli, proxy, bucket, model, restores):
    """S3CKPT_TEST_OUTAGE=300 plays the full five minutes, which test_s3_retry.c covers on its own clock."""
    root, seconds = f"s3://{bucket}/run", float(os.environ.get("S3CKPT_TEST_OUTAGE", "10"))

    def outage(request):
        parts = proxy.seen("UploadPart")
        return cut(request) if len(parts) > 1 and time.monotonic() < parts[1].time + seconds else None

    proxy.on("*", outage, times=None)
    cli(
        "save",
        model(11),
        root,
        "--step",
        1,
        *PARTS,
        env={"AWS_ENDPOINT_URL": proxy.endpoint},
        timeout=seconds + 60,
    )
    assert proxy.requests[-1].time - proxy.requests[0].time > seconds
    assert restores(root)
