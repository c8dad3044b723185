"""The header from C++ and CUDA, and the MPI example, all built against the install."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from outside import CHECKOUT, blocks, run, steps_in
from safetensors.numpy import load_file

LINK = "$(pkg-config --cflags --libs s3ckpt)"
STRICT = "-pedantic -Wall -Wextra -Wshadow -Wconversion -Werror"
# The sanitizer reports a read of an object whose statement has ended.
CHECKED = "-fsanitize=address -fsanitize-address-use-after-scope"
NVCC = shutil.which("nvcc", path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin") or shutil.which(
    "nvcc"
)
COMPILERS = [
    pytest.param(f"g++ -x c++ -std=c++11 {STRICT} {CHECKED}", id="g++"),
    pytest.param(f"clang++ -x c++ -std=c++20 {STRICT} {CHECKED}", id="clang++"),
    pytest.param(
        f"{NVCC} -x cu -Xcompiler -Wall,-Wextra -Werror all-warnings",
        id="nvcc",
        marks=pytest.mark.skipif(
            not NVCC, reason="nvcc is missing: install the CUDA toolkit, or set CUDA_HOME"
        ),
    ),
]
# Sanitizers before gcc 14 fail to start under the wider address randomisation of newer kernels.
PROGRAM = ("setarch", "--addr-no-randomize", "./a.out")


@pytest.mark.parametrize("compiler", COMPILERS)
def test_what_the_macros_give_outlasts_its_statement(installed, tmp_path, compiler):
    where = {"cwd": tmp_path, "env": installed}
    run("sh", "-c", f'{compiler} "$0" {LINK}', CHECKOUT / "test/release/macros.cpp", **where)
    assert run(*PROGRAM, "root", **where).split() == [str(number) for number in range(6, 14)]
    assert steps_in("s3ckpt", "root", **where) == [2, 3, 4]
    assert (tmp_path / f"root/{'n' * 20}ame").is_dir()
    assert list(load_file(tmp_path / "out/model.safetensors")["w"]) == list(range(16))
    assert (tmp_path / "out/blobs/letters.bin").read_text() == "xxx"


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_readmes_example_is_cpp_too(installed, tmp_path, compiler):
    where = {"cwd": tmp_path, "env": installed | {"ASAN_OPTIONS": "detect_leaks=0"}}
    (source,) = [text for text in blocks("README.md", "c") if text.startswith("#include")]
    (tmp_path / "train").write_text(source.replace("s3://bucket/", ""))
    run("sh", "-c", f"{compiler} train {LINK}", **where)
    run(*PROGRAM, **where)
    assert steps_in("s3ckpt", "run", **where) == [800, 900, 1000]


def test_the_mpi_example_resumes_on_other_ranks(installed, tmp_path):
    # MPI listens on every interface, so it runs where there is only loopback.
    if subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
        pytest.skip("this user may not make a network namespace")
    where = {"cwd": tmp_path, "env": installed}

    def launch(compiler, ranks, steps):
        run("sh", "-c", f'{compiler} {STRICT} "$0" {LINK}', CHECKOUT / "examples/mpi.c", **where)
        job = f"ip link set lo up && mpiexec.mpich -host 127.0.0.1 -n {ranks} ./a.out root {steps}"
        return run("unshare", "-rn", "sh", "-c", job, **where)

    assert launch("mpicc.mpich", 3, 25) == "starting at step 0 on 3 ranks\n"
    assert launch("mpicxx.mpich -x c++", 2, 40) == "starting at step 25 on 2 ranks\n"
    assert steps_in("s3ckpt", "root", **where) == [25, 30, 40]
    run("s3ckpt", "restore", "root", "out", **where)
    matrix = load_file(tmp_path / "out/model.safetensors")["matrix"]
    assert np.array_equal(matrix, 40.0 * np.arange(1000 * 256).reshape(1000, 256))
