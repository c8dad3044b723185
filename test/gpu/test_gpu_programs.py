"""Real tensors through simulated GPU memory, and the programs meant for real hardware."""

import filecmp
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def output(*command, **env):
    command = [*map(str, command)]
    return subprocess.run(
        command, env=os.environ | env, check=True, stdout=subprocess.PIPE, text=True, timeout=300
    ).stdout


def test_gpt2_goes_from_the_gpu_to_s3_and_back(build, gpt2, minio, bucket, tmp_path):
    original, copy = Path(gpt2) / "model.safetensors", tmp_path / "copy.safetensors"
    counts = output(build / "test/gpu_round_trip", original, f"s3://{bucket}/gpt2", copy, **minio.env)
    assert filecmp.cmp(original, copy, shallow=False)
    copy.unlink()

    with original.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        size = original.stat().st_size - file.tell()
    assert [*map(int, counts.split())] == [len(header.keys() - {"__metadata__"}), size, size]


def test_the_benchmark_runs_to_its_end(build, tmp_path):
    lines = output(build / "test/gpu_bench", tmp_path, 4).splitlines()
    assert "simulated GPU" in lines[0]
    assert len(lines) == 7


def run_kit(folder, *arguments, before=(), **env):
    """The exit status, the output and the result's parts, of the kit in that folder."""
    command = [*before, folder / "gpu-kit/run", *arguments]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | env, stdout=subprocess.PIPE, text=True, timeout=1500
    )
    result = folder / "gpu-kit-result.json"
    return done.returncode, done.stdout, json.loads(result.read_text())["parts"] if result.exists() else None


@pytest.fixture
def folder(build, tmp_path):
    shutil.copytree(build / "gpu-kit-here", tmp_path / "a folder/gpu-kit")
    return tmp_path / "a folder"


def test_the_kit_skips_without_a_gpu(folder):
    status, text, parts = run_kit(folder, CUDA_VISIBLE_DEVICES="")
    assert (status, text[:9], parts) == (0, "skipped: ", None)


def test_the_kit_finds_the_nccl_of_pip_and_names_each_test_that_it_skips(folder):
    status, text, parts = run_kit(folder, "--simulated", "test", "test_gpu_ranks", CUDA_SIM_DEVICES="1")
    assert status == 3
    assert parts["test_gpu_ranks"] == {"outcome": "passed", "tests": 5}
    assert len(re.findall(r"^\*\*\* SKIPPED: test_gpu_ranks: \w+: it needs \d GPUs$", text, re.M)) == 6

    shutil.rmtree(folder / "gpu-kit/simulator/nvidia")
    status, text, _ = run_kit(folder, "--simulated", "test", "test_gpu_ranks", S3CKPT_TEST_NCCL="/nowhere")
    assert status == 3
    assert (
        "*** SKIPPED: test_gpu_ranks: one_rank_saves_and_restores_over_nccl: there is no GPU, or libnccl"
        in text
    )


def test_the_kit_saves_to_its_own_server_and_fails_a_stage_that_runs_out_of_time(folder):
    status, _, parts = run_kit(folder, "--simulated", "bench", "4", AWS_PROFILE="of another account")
    assert (status, len(parts["gpu_bench"]["figures"])) == (0, 7)
    status, text, _ = run_kit(folder, "--simulated", "--seconds=1", "test", "test_gpu_race")
    assert status == 1 and "*** FAILED: test_gpu_race: time ran out" in text


@pytest.mark.full
def test_the_whole_kit_is_small_and_runs_on_the_simulator_with_no_network(build, tmp_path):
    offline = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not (build / "gpu-kit.tar.gz").exists() or subprocess.run([*offline, "true"]).returncode:
        pytest.skip("it needs `make gpu-kit`, and a network namespace")
    output("tar", "-xzf", build / "gpu-kit.tar.gz", "-C", tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 40 << 20
    binaries = [path for path in files if path.read_bytes()[:4] == b"\x7fELF"]
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", output("objdump", "-T", *binaries)))) <= 28
    kit = tmp_path / "gpu-kit"
    without_cffi = {"PYTHONPATH": f"{kit / 'python'}:{kit / 'cffi'}"}
    assert output(
        sys.executable, "-S", "-c", "import s3ckpt; print(s3ckpt.__file__)", **without_cffi
    ).startswith(str(kit))

    python = output(ROOT / "scripts/setup-torch", "usual").strip()
    status, _, parts = run_kit(tmp_path, "--simulated", "--seconds=1400", before=offline, PYTHON=python)
    skipped = {part["reason"] for part in parts.values() if part["outcome"] != "passed"}
    assert status == 3 and all(reason == "it needs a GPU" or "not installed" in reason for reason in skipped)
    assert all(
        parts[name]["outcome"] == "passed" for name in ("test_gpu_ranks", "gpu_bench", "train: snapshot")
    )
