"""The package comes from python/, where `make test-frameworks` has put the library."""

import multiprocessing
import os
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
FOLDERS = [str(CHECKOUT / name) for name in ("python", "test/frameworks")]
sys.path[:0] = FOLDERS
os.environ.update(
    PYTHONPATH=os.pathsep.join(FOLDERS),
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DS_ACCELERATOR="cpu",
    CUDA_VISIBLE_DEVICES="",
    TORCHDYNAMO_DISABLE="1",
)

import launching  # noqa: E402, F401

multiprocessing.set_forkserver_preload(["pytest", "preloaded_frameworks"])


@pytest.fixture
def root(minio, bucket, monkeypatch):
    """An empty root on MinIO, which the environment points to."""
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    return f"s3://{bucket}/run"


@pytest.fixture
def course(root, minio, tmp_path):
    from courses import Course

    return Course(root, minio, tmp_path)
