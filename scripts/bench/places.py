"""The servers and links that contestants run against. Each run gets a new one."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import s3_server
from fast_server import STALL_ONE_IN

Variables = dict[str, str]
Place = Callable[[], AbstractContextManager[Variables]]

LINK_BYTES_PER_SECOND = 125e6
SYSTEM_BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")
ONE_CERTIFICATE = "S3CKPT_BENCH_CERTIFICATE"
OUTER_NAMESPACE = "S3CKPT_BENCH_OUTER_NAMESPACE"
RAM_DISK = Path("/dev/shm")
SCRATCH_BYTES = 8e9


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor = model[1] if model else os.uname().machine
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {processor} with {memory:.0f} GiB, shared by client and server"


def choose_scratch(scale: float) -> str:
    """Puts temporary files on a RAM disk if there is room, and describes that and the machine."""
    in_ram = RAM_DISK.is_dir() and shutil.disk_usage(RAM_DISK).free > SCRATCH_BYTES * scale
    if in_ram:
        tempfile.tempdir = str(RAM_DISK)
    return f"{machine()}. Files and MinIO's data are on {'a RAM disk' if in_ram else 'disk'}."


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


@contextlib.contextmanager
def like_aws(size: int, first_stall: int | None = None) -> Iterator[Variables]:
    """Has room for about `size` bytes. Clients trust the system's bundle and the server's certificate."""
    with tempfile.TemporaryDirectory() as folder:
        certificate, key = s3_server.make_certificate(Path(folder))
        bundle = Path(folder, "bundle.pem")
        bundle.write_bytes(SYSTEM_BUNDLE.read_bytes() + certificate.read_bytes())
        options = ["--latency", "0.030", "--rate", "85e6", "--reserve", str(size)]
        options += ["--tls", str(certificate), str(key)]
        options += [] if first_stall is None else ["--first-stall", str(first_stall)]
        with fast_server(*options) as variables:
            trust = {"AWS_CA_BUNDLE": bundle, "SSL_CERT_FILE": bundle, ONE_CERTIFICATE: certificate}
            yield variables | {name: str(path) for name, path in trust.items()}


def stalling(size: int, rounds: int) -> list[Place]:
    """One server for each round. Their first stalls are spread evenly, so that no contestant is lucky."""
    return [partial(like_aws, size, (2 * n + 1) * STALL_ONE_IN // (2 * rounds)) for n in range(rounds)]
