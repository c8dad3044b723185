"""The examples survive signals, and `pip install .` gives a working package."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import s3ckpt
from s3_server import free_ports

PROJECT = Path(__file__).resolve().parents[2]


@contextlib.contextmanager
def started(*command, **variables):
    process = subprocess.Popen(
        command,
        cwd=PROJECT,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


def torchrun(root, *arguments):
    place = ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}", "--nproc-per-node=2"]
    script = ["examples/torch_train.py", root, "--every=10", *arguments]
    return started(sys.executable, "-m", "torch.distributed.run", *place, *script)


def read_until(process, condition):
    output = ""
    while not condition(output):
        line = process.stdout.readline()
        assert line, f"it ended early:\n{output}"
        output += line
    return output


def losses(output):
    return {int(step): loss for step, loss in re.findall(r"^step (\d+): loss (.+)$", output, re.MULTILINE)}


def number(words, output):
    return int(re.search(rf"{words} after step (\d+)", output)[1])


def committed(root):
    return [item.step for item in s3ckpt.Root(root).list() if item.state == "committed"]


def slurm_job(root, *arguments):
    return started(
        "bash",
        "examples/torch_train.sbatch",
        root,
        *arguments,
        PATH=f"{Path(__file__).parent}/slurm:{Path(sys.executable).parent}:{os.environ['PATH']}",
        SLURM_JOB_ID="42",
        SLURM_JOB_NODELIST="here",
        SLURM_NTASKS="2",
        MASTER_PORT=str(free_ports(1)[0]),
    )


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.full)])
def test_training_survives_sigterm_sigkill_and_a_requeue(root, workers):
    arguments = "--steps=150", f"--workers={workers}"
    with torchrun(root, *arguments) as process:
        first = read_until(process, lambda output: "step 3:" in output)
        process.terminate()
        first += process.stdout.read()
    stopped = number("stopped", first)
    assert stopped == max(losses(first)) == committed(root)[-1]

    with torchrun(root, *arguments) as process:
        second = read_until(process, lambda output: f"step {stopped + 25}:" in output)
        ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        assert len(ranks) == 2
        for rank in ranks:
            os.kill(int(rank), signal.SIGKILL)
        second += process.stdout.read()
    assert (number("starting", second), process.returncode) == (stopped, 1)
    survivor = committed(root)[-1]

    with slurm_job(root, *arguments, "--every=10") as process:
        third = read_until(process, lambda output: f"step {max(losses(second)) + 2}:" in output)
        os.kill(int(re.search(r"tasks \d+ (\d+)", third)[1]), signal.SIGUSR1)
        third += process.stdout.read()
    assert (number("starting", third), process.returncode) == (survivor, 0)
    assert number("stopped", third) == committed(root)[-1]
    assert third.endswith("scontrol requeue 42\n")

    with slurm_job(f"{root}-undisturbed", *arguments, "--every=1000") as process:
        undisturbed = process.stdout.read()
    assert (process.returncode, "requeue" in undisturbed) == (0, False)
    assert set(losses(first + second + third)) == set(range(1, number("stopped", third) + 1))
    for output in (first, second, third):
        assert losses(output).items() <= losses(undisturbed).items()


def pip_install(source, target, *options, **variables):
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        target,
        *options,
        source,
    ]
    subprocess.run(command, check=True, env=os.environ | variables)


def check_installation(folder, root):
    def run(*command):
        return subprocess.check_output(
            command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, text=True
        )

    script = (
        "import s3ckpt, sys; state = s3ckpt.State(); state.add_value('a', 1);"
        f"s3ckpt.Root({root!r}).save(7, state); print(s3ckpt.__file__, 'torch' in sys.modules)"
    )
    assert run(sys.executable, "-c", script).split() == [str(folder / "s3ckpt/__init__.py"), "False"]
    assert "7steps" in run(folder / "bin/s3ckpt", "ls", root)
    assert (folder / "s3ckpt/py.typed").exists() and (folder / "s3ckpt/torch/checkpointer.py").exists()
    assert not re.search("torch|python|cuda", run("readelf", "--dynamic", "s3ckpt/_built/libs3ckpt.so"))


def test_pip_installs_the_library_and_the_command(root, tmp_path):
    pip_install(PROJECT, tmp_path, "--no-build-isolation", "--no-index")
    check_installation(tmp_path, root)


@pytest.mark.full
def test_a_source_archive_holds_all_that_the_build_needs(root, tmp_path):
    unwanted = shutil.ignore_patterns(".*", "build", "_built", "*.egg-info")
    shutil.copytree(PROJECT, tmp_path / "source", ignore=unwanted)
    script = "from setuptools import build_meta; build_meta.build_sdist('..')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "source", check=True, capture_output=True)
    (archive,) = tmp_path.glob("*.tar.gz")
    pip_install(archive, tmp_path / "site", "--no-build-isolation", "--no-index", S3CKPT_BUILD="build")
    check_installation(tmp_path / "site", root)
