import json
import os
import secrets
import shutil
import subprocess
import time

import pytest
from folders import make_model


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "model")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def cli_json(cli):
    return lambda *arguments, **options: json.loads(cli(*arguments, "--json", **options).stdout)


@pytest.fixture
def names(cli_json):
    return lambda root: [item["name"] for item in cli_json("ls", root)]


@pytest.fixture
def save_steps(cli, model):
    def save(root, *steps, options=()):
        for step in steps:
            cli("save", model, root, "--step", step, *options)

    return save


@pytest.fixture
def on_small_disk(build):
    """Runs a shell script in which $0, a new folder, is a file system of 2 MiB."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("a small file system needs a mount namespace")

    def run(folder, script, *arguments):
        folder.mkdir()
        mounted = f'mount -t tmpfs -o size=2m none "$0" || exit; {script}'
        variables = {**os.environ, "PATH": f"{build / 'bin'}:{os.environ['PATH']}"}
        command = ["unshare", "-rm", "sh", "-c", mounted, folder, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, env=variables)

    return run


@pytest.fixture
def start(build, minio):
    """Starts the command without waiting for it."""
    started = []

    def run(*arguments, env=None, **options):
        variables = {**os.environ, **minio.env, **(env or {})}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        started.append(
            subprocess.Popen([build / "bin/s3ckpt", *map(str, arguments)], env=variables, **options)
        )
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def peak_memory(start):
    """Runs the command, which must succeed, and returns the most bytes that it had resident."""

    def run(*arguments):
        process, peak = start(*arguments), 0
        while process.poll() is None:
            with open(f"/proc/{process.pid}/status") as status:
                peak = max(
                    [peak] + [int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM")]
                )
            time.sleep(0.005)
        assert process.returncode == 0
        return peak

    return run


@pytest.fixture
def save_sample(build):
    """Two ranks save test/programs/save_sample.c's state, with these files. Returns whether they could."""

    def save(root, *files):
        run_id = secrets.token_hex(16)
        ranks = [
            subprocess.Popen([build / "test/save_sample", root, "1", rank, "2", run_id, *files])
            for rank in "01"
        ]
        return [rank.wait(60) for rank in ranks] == [0, 0]

    return save
