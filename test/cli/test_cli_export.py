"""A restore into an s3:// prefix: it sends while it reads, and it resumes."""

import signal
import threading

import pytest
from fault_proxy import FaultProxy, error, stall
from folders import MIB, data_files, flip_byte, make_folder, noise, stored

BOOKMARK = "large.s3ckpt-partial"


def files_of(seed):
    return {"a": noise(100, seed), "empty": b"", "large": noise(17 * MIB, seed)}


def content(server, bucket):
    """Every object's bytes. It fails if an upload is open."""
    return {
        key: server.client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in stored(server, bucket)
    }


@pytest.fixture
def proxy(minio):
    with FaultProxy(minio.endpoint) as proxy:
        yield proxy


@pytest.fixture
def save(cli, tmp_path, root):
    def run(step, files=None):
        files = files or files_of(step)
        cli("save", make_folder(tmp_path / f"in{step}", files), root, "--step", step, "--compress", "off")
        return files

    return run


@pytest.fixture
def export(cli, proxy, root, bucket):
    def run(*options, status=0):
        through = {"AWS_ENDPOINT_URL": proxy.endpoint}
        return cli(
            "restore", root, f"s3://{bucket}", "--connections", 1, *options, status=status, env=through
        )

    return run


@pytest.fixture
def fail_half_way(export, proxy):
    """The small files and two of the three parts arrive."""

    def run(*options):
        proxy.on("UploadPart", error(403, "AccessDenied"), skip=2, times=None)
        assert "AccessDenied" in export(*options, status=1).stderr
        proxy.clear()

    return run


def sent(proxy):
    return [request.query["partNumber"] for request in proxy.seen("UploadPart")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_export_sends_only_the_rest(save, start, export, proxy, minio, root, bucket, number):
    files, reached = save(1), threading.Event()
    proxy.on("UploadPart", lambda request: reached.set() or stall(request), skip=2)
    process = start(
        "restore", root, f"s3://{bucket}", "--connections", 1, env={"AWS_ENDPOINT_URL": proxy.endpoint}
    )
    assert reached.wait(60)
    process.send_signal(number)
    assert process.wait(30) == -number
    assert stored(minio, bucket)["large"] == "open upload"

    proxy.clear()
    assert "16.0 MiB were left by an earlier try" in export().stdout
    assert sent(proxy) == ["3"]
    assert proxy.count("PutObject") == 0
    assert content(minio, bucket) == files
    assert "already exists" in export(status=1).stderr


def test_another_step_of_the_same_sizes_is_never_kept(save, export, fail_half_way, minio, bucket):
    save(1)
    fail_half_way()
    files = save(2)
    assert "already exists" in export(status=1).stderr
    export("--overwrite")
    assert content(minio, bucket) == files


def test_an_interrupted_overwrite_does_not_keep_the_old_files(save, export, proxy, minio, bucket):
    save(1)
    export()
    files = save(2)
    proxy.on("PutObject", error(403, "AccessDenied"), skip=1, times=None)
    export("--overwrite", status=1)
    proxy.clear()
    export("--overwrite")
    assert content(minio, bucket) == files


def test_a_file_that_came_meanwhile_is_not_taken_for_ours(save, export, fail_half_way, proxy, minio, bucket):
    files = save(1)
    fail_half_way()
    minio.client.put_object(Bucket=bucket, Key="a", Body=bytes(100))
    assert "/a already exists" in export(status=1).stderr
    export("--overwrite")
    assert sent(proxy) == ["3"]
    assert content(minio, bucket) == files


@pytest.mark.parametrize("mishap", ["aborted", "unlistable", "garbled"])
def test_an_upload_that_cannot_be_resumed_begins_anew(
    save, export, fail_half_way, proxy, minio, bucket, mishap
):
    files = save(1)
    fail_half_way()
    (upload,) = minio.client.list_multipart_uploads(Bucket=bucket)["Uploads"]
    if mishap == "unlistable":
        proxy.on("ListParts", error(403, "AccessDenied"), times=None)
    else:
        minio.client.abort_multipart_upload(Bucket=bucket, Key="large", UploadId=upload["UploadId"])
    if mishap == "garbled":
        minio.client.put_object(Bucket=bucket, Key=BOOKMARK, Body=b"\xff \0\n")
    export()
    assert sent(proxy) == ["1", "2", "3"]
    assert content(minio, bucket) == files


@pytest.mark.parametrize("operation", ["CompleteMultipartUpload", "DeleteObject"])
def test_an_export_that_failed_at_its_very_end_sends_nothing(save, export, proxy, minio, bucket, operation):
    files = save(1)
    proxy.on(operation, error(403, "AccessDenied"), times=None)
    export(status=int(operation != "DeleteObject"))
    assert BOOKMARK in stored(minio, bucket)
    proxy.clear()
    export()
    assert sent(proxy) == []
    assert content(minio, bucket) == files


def test_a_file_with_a_bookmarks_name_survives(save, export, minio, bucket):
    files = save(1, files_of(1) | {BOOKMARK: b"mine"})
    export()
    assert content(minio, bucket) == files


def test_damage_leaves_no_upload(save, export, fail_half_way, minio, root, bucket):
    save(1)
    fail_half_way()
    last = data_files(root / "1steps")[-1]
    flip_byte(last, last.stat().st_size - 1000)
    assert "checksum" in export(status=1).stderr
    assert set(stored(minio, bucket)) == {"a", "empty"}


def test_parts_are_sent_while_others_are_still_being_read(cli, proxy, minio, tmp_path, bucket):
    files, source, sending = files_of(1), f"s3://{minio.new_bucket()}", threading.Event()
    cli("save", make_folder(tmp_path / "in", files), source, "--step", 1, "--compress", "off")

    def keep_the_end_back(request):
        if int(request.headers["range"].rpartition("-")[2]) > 16 * MIB and not sending.wait(30):
            return error(403, "AccessDenied")(request)

    proxy.on("GetObject", keep_the_end_back, key="/data/", times=None)
    proxy.on("UploadPart", lambda _: sending.set())
    cli("restore", source, f"s3://{bucket}", env={"AWS_ENDPOINT_URL": proxy.endpoint})
    assert content(minio, bucket) == files


@pytest.mark.full
@pytest.mark.parametrize("kind", ["seaweedfs", "garage", "ceph", "moto"])
def test_other_servers_resume_too(save, cli, start_server, root, kind):
    files, server = save(1), start_server(kind)
    bucket = server.new_bucket()
    with FaultProxy(server.endpoint) as proxy:
        proxy.on("UploadPart", error(403, "AccessDenied"), skip=2, times=None)
        for status in (1, 0):
            through = server.env | {"AWS_ENDPOINT_URL": proxy.endpoint}
            cli("restore", root, f"s3://{bucket}", "--connections", 1, status=status, env=through)
            assert sent(proxy) == (["1", "2", "3"] if status else ["3"])
            proxy.clear()
    assert content(server, bucket) == files
