"""The servers and links that contestants run against. Each run gets a new one."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import s3_server

Variables = dict[str, str]
Place = Callable[[], AbstractContextManager[Variables]]

LINK_BYTES_PER_SECOND = 125e6
OUTER_NAMESPACE = "S3CKPT_BENCH_OUTER_NAMESPACE"


def network_namespace() -> str:
    return os.readlink("/proc/self/ns/net")


def in_own_namespace() -> bool:
    return os.environ.get(OUTER_NAMESPACE, network_namespace()) != network_namespace()


def enter_own_namespace() -> None:
    """Starts this program again where only loopback exists, if it may, so that its link is ours to cap."""
    if in_own_namespace():
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "ip", "link", "set", "lo", "up"], capture_output=True).returncode == 0:
        os.environ[OUTER_NAMESPACE] = network_namespace()
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv])


@contextlib.contextmanager
def minio(tls: bool = False) -> Iterator[Variables]:
    with tempfile.TemporaryDirectory() as folder, s3_server.Server(tls=tls, folder=Path(folder)) as server:
        yield server.env


@contextlib.contextmanager
def capped() -> Iterator[Variables]:
    assert in_own_namespace(), "the machine's own loopback is not ours to cap"
    bucket = f"rate {8 * LINK_BYTES_PER_SECOND:.0f}bit burst 512kb latency 200ms"
    with minio() as variables:
        subprocess.run(f"tc qdisc add dev lo root tbf {bucket}".split(), check=True)
        try:
            yield variables
        finally:
            subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


@contextlib.contextmanager
def fast_server(*options: str) -> Iterator[Variables]:
    command = [sys.executable, str(Path(__file__).with_name("fast_server.py")), *options]
    with s3_server.spawn(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield s3_server.client_variables(process.stdout.readline().strip(), "any", "any")
        finally:
            process.kill()


@contextlib.contextmanager
def nowhere() -> Iterator[Variables]:
    yield {}


tls: Place = partial(minio, tls=True)
discarding: Place = partial(fast_server, "--discard")


def like_aws(size: int) -> Place:
    """For a contestant that stores about `size` bytes."""
    return partial(fast_server, "--latency", "0.030", "--rate", "85e6", "--reserve", str(size))
