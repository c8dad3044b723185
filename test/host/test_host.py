"""The library in a process that has closed its standard descriptors, has few to spare, or forks."""

import json
import os
import re
import ssl
import subprocess
from pathlib import Path

import pytest
from store_shell import MIB, noise

pytestmark = pytest.mark.real_s3


@pytest.fixture(params=["directory", "s3"])
def root(request, tmp_path, bucket):
    return f"s3://{bucket}/run" if request.param == "s3" else str(tmp_path / "run")


@pytest.fixture
def run(build, minio):
    """run(setup, *words) runs a command after some shell code, with a host name as the endpoint."""
    named = {"AWS_ENDPOINT_URL": minio.endpoint.replace("127.0.0.1", "localhost")}

    def command(setup, *words, env=None):
        path = os.pathsep.join([str(build / "bin"), str(build / "test"), os.environ["PATH"]])
        done = subprocess.run(
            ["bash", "-c", f'{setup}\nexec "$@"', "-", *map(str, words)],
            env=os.environ | minio.env | named | {"PATH": path} | (env or {}),
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, f"{words} exited with {done.returncode}:\n{done.stderr}"
        return done

    return command


def folder_of(path, sizes):
    path.mkdir()
    for number, size in enumerate(sizes):
        with (path / f"{number}.bin").open("wb") as file:
            file.write(noise(min(size, 1000 + number)))
            file.truncate(size)
    return path


def same_files(a, b):
    return subprocess.run(["diff", "-r", a, b]).returncode == 0


@pytest.mark.parametrize("closed", ["0", "1", "2", "012"])
def test_text_for_a_closed_descriptor_goes_nowhere(run, root, closed):
    run("", "rough_host", "closed", root, closed)


def test_no_file_socket_or_pipe_gets_a_standard_number(run, root, minio, tmp_path):
    model, trace = folder_of(tmp_path / "model", [9 * MIB, 10]), tmp_path / "trace"
    keys = {"Version": 1, "AccessKeyId": minio.access_key, "SecretAccessKey": minio.secret_key}
    (tmp_path / "keys").write_text(json.dumps(keys))
    (tmp_path / "config").write_text(f"[profile p]\ncredential_process = cat {tmp_path}/keys\n")
    calls = "openat,socket,socketpair,pipe2,eventfd2"
    tracer = ["strace", "-ff", "-qq", "-e", calls, "-o", trace, "bash", "-c", '"$@" <&- >&- 2>&-; true', "-"]
    for words in (["save", model, root, "--step", 1, "--keep", 1], ["restore", root, tmp_path / "out"]):
        run("", *tracer, "s3ckpt", *words, "--profile", "p", env={"AWS_CONFIG_FILE": f"{tmp_path}/config"})
    assert same_files(model, tmp_path / "out")

    # Before the first placeholder, the main thread runs only the loader and setlocale.
    threads = [path.read_text().split("O_PATH", 1)[-1] for path in tmp_path.glob("trace.*")]
    lines = [line for text in threads if "libc.so" not in text for line in text.splitlines()[1:]]
    assert any("O_CREAT" in line for line in lines)
    standard = re.compile(r"^(openat|socket|eventfd2)\(.* = [012]$|\[[012], \d+\]")
    assert [line for line in lines if standard.search(line) and "O_PATH" not in line] == []


@pytest.mark.parametrize(
    ("setup", "options"),
    [
        ("ulimit -n 128", []),
        pytest.param("ulimit -n 32", [], marks=pytest.mark.full),
        pytest.param("ulimit -n 128", ["--connections", 200], marks=pytest.mark.full),
        pytest.param(
            'ulimit -n 512; for i in {10..460}; do eval "exec $i</dev/null"; done', [], marks=pytest.mark.full
        ),
    ],
    ids=["128", "32", "200 connections", "mostly taken"],
)
def test_every_command_works_with_few_descriptors(run, root, bucket, tmp_path, setup, options):
    def s3ckpt(*words):
        return run(setup, "s3ckpt", *words, *options)

    small = folder_of(tmp_path / "small", [10])
    model = folder_of(tmp_path / "model", [8 * MIB] * 34 + [10] * 150)
    for step in range(100):
        s3ckpt("save", small, root, "--step", step)
    saved = s3ckpt("save", model, root, "--step", 100)
    assert ("raise ulimit -n" in saved.stderr) == bool(options)
    assert [item["state"] for item in json.loads(s3ckpt("ls", root, "--json").stdout)] == ["committed"] * 101
    s3ckpt("verify", root)
    s3ckpt("restore", root, tmp_path / "out")
    assert same_files(model, tmp_path / "out")
    s3ckpt("restore", root, f"s3://{bucket}/out", "--select", "*1.bin")
    s3ckpt("pin", f"{root}/5steps")
    s3ckpt("rm", f"{root}/100steps", "--yes")
    s3ckpt("save", small, root, "--step", 101, "--keep", 50)
    s3ckpt("prune", root, "--keep", 1)
    s3ckpt("doctor", root)
    assert [item["step"] for item in json.loads(s3ckpt("ls", root, "--json").stdout)] == [5, 101]


@pytest.mark.parametrize("rounds", [1, pytest.param(8, marks=pytest.mark.full)])
def test_a_child_forked_during_a_save_can_use_https(run, start_server, tmp_path, rounds):
    """Parsing a real CA bundle keeps a new connection inside OpenSSL's locks for a long time."""
    server = start_server("minio", tls=True)
    system = Path(ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt")
    (tmp_path / "bundle").write_text(system.read_text() + server.ca_bundle.read_text())
    endpoint = server.endpoint.replace("127.0.0.1", "localhost")
    env = server.env | {"AWS_CA_BUNDLE": f"{tmp_path}/bundle", "AWS_ENDPOINT_URL": endpoint}
    for number in range(rounds):
        done = run("", "rough_host", "fork", f"s3://s3ckpt/run{number}", 24, env=env)
        assert done.stdout == "0 hung, 0 failed\n", done.stderr
