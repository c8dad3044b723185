"""Real tensors through simulated GPU memory, and the programs meant for real hardware."""

import filecmp
import json
import os
import subprocess
from pathlib import Path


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
    assert len(lines) == 5


def test_the_kit_runs_from_another_folder_and_skips_without_a_gpu(build, tmp_path):
    output("cp", "-r", build / "gpu-kit", tmp_path)
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert output(tmp_path / "gpu-kit/run", "test", **hidden).startswith("skipped: ")
    assert output(tmp_path / "gpu-kit/run", "bench", **hidden).startswith("skipped: ")

    simulated = output(
        tmp_path / "gpu-kit/run", "test", "test_transfer", LD_LIBRARY_PATH=str(build / "test/sim")
    )
    assert "OK ] device_copies_match_the_model" in simulated
