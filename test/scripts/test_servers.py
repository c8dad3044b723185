import os
import subprocess

import pytest
import s3_server
from botocore.exceptions import ClientError


@pytest.mark.parametrize(
    ("kind", "tls"),
    [
        ("minio", True),
        pytest.param("seaweedfs", False, marks=pytest.mark.full),
        pytest.param("garage", False, marks=pytest.mark.full),
        pytest.param("ceph", False, marks=pytest.mark.full),
    ],
)
def test_a_killed_server_comes_back_with_its_data(start_server, kind, tls):
    server = start_server(kind, tls=tls)
    server.client.put_object(Bucket=s3_server.BUCKET, Key="key", Body=b"kept")
    server.restart()
    assert server.client.get_object(Bucket=s3_server.BUCKET, Key="key")["Body"].read() == b"kept"


@pytest.mark.full
def test_ceph_keeps_to_loopback_and_leaves_no_daemon(start_server):
    server = start_server("ceph")
    pids = [server.process.pid, *server.cluster.process_ids]
    sockets = subprocess.run(
        ["ss", "-Hantup"], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    for pid in pids:
        assert {line.split()[4].rpartition(":")[0] for line in sockets if f"pid={pid}," in line} == {
            "127.0.0.1"
        }
    server.stop()
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


@pytest.mark.full
def test_moto_can_stand_in(start_server):
    server = start_server("moto")
    with pytest.raises(ClientError, match="NoSuchKey"):
        server.client.get_object(Bucket=s3_server.BUCKET, Key="absent")


def test_a_command_sees_only_the_server_and_keeps_its_status(pytestconfig):
    script = 'echo "${AWS_PROFILE:-none} $S3CKPT_TEST_S3_PID"; exit 7'
    done = subprocess.run(
        [pytestconfig.rootpath / "scripts/s3-server", "sh", "-c", script],
        env=os.environ | {"AWS_PROFILE": "mine"},
        capture_output=True,
        text=True,
    )
    profile, pid = done.stdout.split()
    assert (done.returncode, profile) == (7, "none")
    assert not os.path.exists(f"/proc/{pid}")
