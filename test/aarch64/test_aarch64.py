"""The C tests and the command for aarch64, under qemu. This shows nothing of memory ordering."""

import json
import os
import subprocess

import pytest
import s3_server
from outside import CHECKOUT, incremental_job, main_job

pytestmark = pytest.mark.full
TESTS = sorted(path.stem for path in CHECKOUT.glob("test/c/test_*.c"))


@pytest.fixture
def emulated(minio):
    sysroot = s3_server.setup("arm64")
    return os.environ | minio.env | {"QEMU_LD_PREFIX": str(sysroot)}


@pytest.mark.parametrize("name", TESTS)
def test_a_c_test(build, emulated, bucket, minio, name):
    variables = emulated | {
        "S3CKPT_TEST_S3": f"s3://{bucket}",
        "S3CKPT_TEST_S3_KIND": minio.kind,
        "S3CKPT_TEST_FULL": "",
    }
    command = ["qemu-aarch64", build / "aarch64/test" / name]
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, errors="replace", timeout=900
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "PASSED" in done.stderr


@pytest.fixture
def command(build, tmp_path):
    command = tmp_path / "s3ckpt"
    command.write_text(f'#!/bin/sh\nexec qemu-aarch64 {build}/aarch64/bin/s3ckpt "$@"\n')
    command.chmod(0o755)
    return command


def test_an_incremental_run_on_aarch64_goes_on_here(command, cli, emulated, bucket, tmp_path):
    root = f"s3://{bucket}/run"
    incremental_job(command, root, tmp_path, emulated)
    done = cli("save", tmp_path / "tuned", root, "--step", 3, "--incremental", "--json")
    assert json.loads(done.stdout)["stored_bytes"] == 0


def test_what_the_command_saves_on_aarch64_restores_here(command, cli, emulated, bucket, tmp_path):
    root = f"s3://{bucket}/run"
    main_job(command, root, tmp_path, emulated)
    cli("restore", root, tmp_path / "here")
    assert (tmp_path / "here/model.safetensors").read_bytes() == (
        tmp_path / "model/model.safetensors"
    ).read_bytes()
