import subprocess
import sys

PROGRAMS = {
    "good": "echo 'success: a'; echo 'skip: b'",
    "fails": "echo 'failure: a ['; echo 'failure: b ['; exit 2",
    "crashes": "echo 'success: a'; kill -SEGV $$",
    "leaks": "echo 'success: a'; exit 23",
    "silent": "true",
    "hangs": "sleep 600",
}


def test_every_way_to_go_wrong_counts_as_a_failure(pytestconfig, tmp_path):
    for name, body in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command = [sys.executable, pytestconfig.rootpath / "scripts/run_tests.py", "--logs", tmp_path / "logs"]
    command += ["--timeout", "3", "--jobs", "2", "--pytest", "no-report", "true", "--"]
    done = subprocess.run([*command, *(tmp_path / name for name in PROGRAMS)], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "3 passed, 7 failed, 1 skipped"
    assert done.returncode == 1
