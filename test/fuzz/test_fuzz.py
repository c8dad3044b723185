"""A short run of each fuzz target, from its seeds. `make fuzz` is the long one."""

import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RUNS = 5000
# Well below what a run reaches, and above what one does that is stopped at a checksum.
LEAST_EDGES = {
    "catalog": 120,
    "chunk": 120,
    "config": 200,
    "delta": 200,
    "index": 80,
    "manifest": 60,
    "reply": 140,
    "restore": 500,
    "safetensors": 80,
    "url": 200,
}


@pytest.mark.parametrize("name", sorted(path.stem.removeprefix("fuzz_") for path in HERE.glob("fuzz_*.c")))
def test_short_run(build, tmp_path, name):
    command = [HERE / "run", build / f"fuzz/fuzz_{name}", tmp_path, f"-runs={RUNS}", "-seed=1"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    runs, edges = map(int, re.search(r"(\d+) runs, (\d+) edges", done.stdout).groups())
    assert runs >= RUNS
    assert edges >= LEAST_EDGES[name]
