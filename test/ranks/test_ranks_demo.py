"""The demo, as a terminal shows it."""

import contextlib
import os
import pty
import re
import subprocess
from pathlib import Path

import pytest

DEMO = Path(__file__).resolve().parents[2] / "scripts/demo"


@pytest.mark.full
def test_the_demo_shows_progress_rates_and_compression(build, minio, bucket):
    ours, theirs = pty.openpty()
    variables = os.environ | minio.env | {"TERM": "xterm"}
    shown = ""
    with subprocess.Popen(
        [DEMO, build, f"s3://{bucket}"], stdout=theirs, stderr=theirs, env=variables
    ) as demo:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while piece := terminal.read(4096):
                shown += piece.decode()
    assert demo.returncode == 0, shown
    assert re.search(r"rank 0 restored its 85 MiB of [23]00steps in [\d.]+ s, at \d+ MiB/s", shown)
    assert re.search(r"saving \[=+ *\] \d+% of 256(\.0)? MiB, [\d.]+ MiB/s", shown)
    size, stored = map(float, re.findall(r"([\d.]+) MiB", re.search("saved 500steps.*", shown)[0])[:2])
    assert stored < 0.8 * size
    assert "byte for byte" in shown
