"""The package comes from python/, where `make python` has put the library."""

import os
import sys
from pathlib import Path

import pytest

PACKAGE = str(Path(__file__).resolve().parents[2] / "python")
sys.path.insert(0, PACKAGE)
os.environ.update(
    PYTHONPATH=os.pathsep.join([PACKAGE, str(Path(__file__).parent)]),
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
)


@pytest.fixture
def root(minio, bucket, monkeypatch):
    """An empty root on MinIO, which the environment points to."""
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    return f"s3://{bucket}/run"


@pytest.fixture
def checkpoints(root):
    from s3ckpt.torch import Checkpointer

    with Checkpointer(root) as opened:
        yield opened
