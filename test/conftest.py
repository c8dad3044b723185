"""Fixtures for every test folder. A helper module in any of them can be imported by its name."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT / "scripts"), *sorted({str(path.parent) for path in ROOT.glob("test/*/*.py")})]

import release_build  # noqa: E402
import s3_server  # noqa: E402

s3_server.isolate(os.environ)


def pytest_collection_modifyitems(config, items):
    if os.environ.get("S3CKPT_TEST_FULL") != "1" and not config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_s3") and s3_server.best_kind() == "moto":
        pytest.skip("moto stands in for MinIO")


@contextlib.contextmanager
def skip_if_unavailable():
    try:
        yield
    except s3_server.UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def build():
    """The build folder, which S3CKPT_BUILD overrides. `make test-programs` fills it."""
    return ROOT / os.environ.get("S3CKPT_BUILD", "build")


@pytest.fixture(scope="session")
def minio():
    """The shared s3_server.Server: .endpoint, .env, .client. To kill one, use `start_server`."""
    with s3_server.Server(s3_server.best_kind()) as server:
        yield server


@pytest.fixture
def bucket(minio):
    """The name of a fresh bucket on `minio`."""
    return minio.new_bucket()


@pytest.fixture
def start_server():
    """start_server(kind="minio", tls=False) gives this test its own s3_server.Server, already started."""
    with contextlib.ExitStack() as servers:

        def start(kind="minio", **options):
            with skip_if_unavailable():
                return servers.enter_context(s3_server.Server(kind, **options))

        yield start


@pytest.fixture(scope="session")
def program():
    """program("rclone") or program("s5cmd") is the path of that client."""

    def find(name):
        with skip_if_unavailable():
            return s3_server.setup("program", name)

    return find


@pytest.fixture(scope="session")
def gpt2():
    """A shared folder, not to be changed, with openai-community/gpt2's model.safetensors and config.json."""
    return s3_server.setup("gpt2")


@pytest.fixture(scope="session")
def released():
    """The release, built from git history, as a release_build.Release: .build, .env, .cli() and .python()."""
    try:
        return release_build.Release(s3_server.setup("released"))
    except s3_server.UnavailableError:
        pytest.skip("the released commit is not in this checkout's git history")


@pytest.fixture
def one_processor():
    """What the test starts sees one processor, and so takes 8 connections for a nearby store."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    yield
    os.sched_setaffinity(0, allowed)


@pytest.fixture(scope="session")
def cli(build, minio):
    """cli("ls", root) runs the command against `minio`, and returns the CompletedProcess, with text.

    It must exit with `status`, unless that is None. `env` is laid over the environment, where None unsets.
    Other keywords go to subprocess.run.
    """

    def run(*arguments, status=0, env=None, **options):
        variables = {**os.environ, **minio.env, **(env or {})}
        defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "timeout": 120}
        done = subprocess.run(
            [build / "bin/s3ckpt", *map(str, arguments)],
            env={name: str(value) for name, value in variables.items() if value is not None},
            **(defaults | options),
        )
        assert status in (None, done.returncode), f"{done.args} exited with {done.returncode}:\n{done.stderr}"
        return done

    return run
