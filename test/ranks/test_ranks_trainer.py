"""examples/trainer, interrupted in every way, ends with the weights of an unbroken run."""

import json
import os
import re
import signal
import subprocess

import pytest

STEPS = 600


@pytest.fixture(scope="module")
def trainer(build, minio):
    started = []

    def start(root, *flags):
        command = [build / "examples/trainer", root, *map(str, flags)]
        process = subprocess.Popen(
            command, env={**os.environ, **minio.env}, stdout=subprocess.PIPE, text=True
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


def finish(process, status=0):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == status, output
    return output


def read_until(process, pattern):
    return next(found for line in process.stdout if (found := re.search(pattern, line)))


def committed(cli, root):
    return [
        item["step"] for item in json.loads(cli("ls", root, "--json").stdout) if item["state"] == "committed"
    ]


def last_line(output):
    assert output.splitlines()[-1].startswith("final weights")
    return output.splitlines()[-1]


@pytest.fixture(scope="module")
def unbroken(trainer, tmp_path_factory):
    return finish(trainer(tmp_path_factory.mktemp("unbroken"), "--steps", STEPS))


def test_it_learns(unbroken):
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", unbroken)]
    assert losses[-1] < losses[0] / 20


@pytest.mark.parametrize(("before", "after"), [(1, 1), (4, 3), (2, 7)])
def test_killed_in_a_save_and_resumed(trainer, unbroken, bucket, cli, before, after):
    root = f"s3://{bucket}/run"
    finish(trainer(root, "--steps", STEPS, "--ranks", before, "--die-at", 400), status=128 + signal.SIGKILL)
    output = finish(trainer(root, "--steps", STEPS, "--ranks", after))
    assert re.search("resumed at step [34]00:", output)
    assert last_line(output) == last_line(unbroken)
    assert committed(cli, root) == [400, 500, 600]


@pytest.mark.parametrize("every", [1, 10**9], ids=["with a save in flight", "with none"])
def test_sigterm_on_one_of_four_ranks_saves_and_three_resume(trainer, bucket, cli, tmp_path, every):
    root = f"s3://{bucket}/run"
    process = trainer(root, "--steps", 10**9, "--ranks", 4, "--every", every)
    victim = int(read_until(process, r"rank 2 is process (\d+)")[1])
    if every == 1:
        read_until(process, "step 3:")
    os.kill(victim, signal.SIGTERM)
    step = int(read_until(process, r"pre-empted at step (\d+)")[1])
    finish(process)
    assert committed(cli, root)[-1] == step

    output = finish(trainer(root, "--steps", step + 150, "--ranks", 3))
    assert f"resumed at step {step}:" in output
    assert last_line(output) == last_line(finish(trainer(tmp_path, "--steps", step + 150)))


def test_sigterm_on_the_launcher_is_passed_on(trainer, tmp_path):
    process = trainer(tmp_path, "--steps", 10**9, "--ranks", 2)
    read_until(process, "step 100:")
    process.terminate()
    read_until(process, "pre-empted at step")
    finish(process)


@pytest.mark.parametrize("flags", [["--steps"], ["--every", 0], ["--ranks", 65], ["--speed", 1]])
def test_wrong_usage(trainer, tmp_path, flags):
    finish(trainer(tmp_path / "run", *flags), status=2)
    assert not (tmp_path / "run").exists()
