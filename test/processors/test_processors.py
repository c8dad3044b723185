"""Under qemu, each processor gets the paths of the codec that it can run, and all write the same bytes."""

import os
import platform
import subprocess

import pytest

CASES = 5000 if os.environ.get("S3CKPT_TEST_FULL") else 400


def run(*command):
    done = subprocess.run([*map(str, command), str(CASES)], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    *paths, checksum = done.stdout.splitlines()
    return paths, checksum


@pytest.fixture(scope="module")
def written_here(build):
    return run(build / "processors" / platform.machine() / "cases")[1]


@pytest.mark.parametrize(
    ("machine", "model", "paths"),
    [
        ("aarch64", "neoverse-n1", ["NEON", "portable C"]),
        ("x86_64", "Haswell", ["AVX2", "portable C"]),
        ("x86_64", "Nehalem", ["portable C"]),
    ],
)
def test_another_processor_writes_the_same(build, written_here, machine, model, paths):
    if machine not in ("aarch64", platform.machine()):
        pytest.skip(f"the program is not cross-compiled for {machine}")
    program = build / "processors" / machine / "cases"
    assert run(f"qemu-{machine}", "-cpu", model, program) == (paths, written_here)
