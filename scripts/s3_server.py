"""Local S3 servers for tests, benchmarks and the demo. Only `Server.client` needs more than Python itself."""

import argparse
import concurrent.futures
import contextlib
import functools
import hashlib
import json
import os
import random
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from ceph_cluster import Cluster

PROGRAMS = {
    "minio": "minio",
    "seaweedfs": "weed",
    "garage": "garage",
    "ceph": "radosgw",
    "moto": "moto_server",
}
HOST = "127.0.0.1"
REGION = "us-east-1"
BUCKET = "s3ckpt"
START_SECONDS = 120
MOTO_NOTICE = (
    "MinIO cannot be had, so moto stands in. It checks no signatures and keeps nothing over a restart: "
    "tests of wrong keys, TLS, restarts, other servers and clients, and PyTorch are skipped."
)

# The kernel ends a server with the thread that started it, so this one, which lasts, starts them all.
_starter = concurrent.futures.ThreadPoolExecutor(1)


class UnavailableError(Exception):
    """A program cannot be installed on this machine."""


@functools.cache
def setup(*arguments: str) -> Path:
    """Runs scripts/setup, and returns the path that it prints."""
    command = [str(Path(__file__).with_name("setup")), *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode == 3:
        raise UnavailableError(
            f"{arguments[-1]} needs {'apt-get' if 'radosgw' in arguments else 'micromamba, mamba or conda'}"
        )
    done.check_returncode()
    return Path(done.stdout.strip())


def best_kind() -> str:
    try:
        setup("program", "minio")
    except UnavailableError:
        return "moto"
    return "minio"


def isolate(environment: MutableMapping[str, str]) -> None:
    """Hides the user's own AWS variables, files and instance role, and keeps loopback off any proxy."""
    for name in [name for name in environment if name.startswith("AWS_")]:
        del environment[name]
    environment.update(
        AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull, AWS_EC2_METADATA_DISABLED="true"
    )
    others = environment.get("no_proxy") or environment.get("NO_PROXY")
    direct = f"{HOST},localhost" + (f",{others}" if others else "")
    environment.update(no_proxy=direct, NO_PROXY=direct)


def client_variables(endpoint: str, access_key: str, secret_key: str) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": access_key,
        "AWS_SECRET_ACCESS_KEY": secret_key,
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def make_certificate(folder: Path) -> tuple[Path, Path]:
    """Writes a self-signed certificate for loopback and its key, under the names that MinIO looks for."""
    request = f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 365
        -subj /CN=localhost -addext subjectAltName=IP:{HOST},DNS:localhost
        -keyout private.key -out public.crt"""
    subprocess.run(request.split(), cwd=folder, capture_output=True, check=True)
    return folder / "public.crt", folder / "private.key"


def free_ports(count: int) -> list[int]:
    """From below the ephemeral range, so that no outgoing connection takes one during a restart."""
    ports: list[int] = []
    while len(ports) < count:
        port = random.SystemRandom().randrange(15000, 32000)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((HOST, port))
            if port not in ports:
                ports.append(port)
    return ports


def spawn(command: list[str], **options: Any) -> "subprocess.Popen[Any]":
    """Starts a process that cannot outlive this one."""
    guarded = ["setpriv", "--pdeathsig", "KILL", *command]
    return _starter.submit(lambda: subprocess.Popen(guarded, **options)).result()


class Server:
    """One server on loopback, with the bucket `BUCKET`. As a context manager it starts and stops.

    After `kill`, `start` brings it back with the same port, keys and data. So does a new Server on the same
    `folder`. With no folder, it uses a temporary one that `stop` removes. Ceph keeps its data in memory, in a
    `cluster` that outlasts `kill` but not `stop`.
    """

    def __init__(self, kind: str = "minio", *, tls: bool = False, folder: Path | None = None) -> None:
        if tls and kind != "minio":
            raise ValueError("only MinIO is set up for TLS")
        self.kind, self.tls = kind, tls
        self.program = str(setup("program", PROGRAMS[kind]))
        self._temporary = folder is None
        self.folder = Path(folder or tempfile.mkdtemp(prefix=f"s3ckpt-{kind}-")).resolve()
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        settings = self.folder / "settings.json"
        if not settings.exists():
            # Garage takes keys of this form only.
            fresh = ["GK" + secrets.token_hex(12), secrets.token_hex(32), free_ports(8)]
            settings.touch(0o600)
            settings.write_text(json.dumps(fresh))
        self.access_key, self.secret_key, self._ports = json.loads(settings.read_text())
        self.port: int = self._ports[0]
        self.endpoint = f"{'https' if tls else 'http'}://{HOST}:{self.port}"
        self.ca_bundle = self.folder / "certs" / "public.crt"
        self.log = self.folder / "server.log"
        self.process: subprocess.Popen[Any] | None = None
        if kind == "ceph":
            self.cluster = Cluster(Path(self.program).parents[2], self.folder / "data", HOST, self._ports)

    @property
    def env(self) -> dict[str, str]:
        """The variables that point a client here, to lay over os.environ."""
        trust = {"AWS_CA_BUNDLE": str(self.ca_bundle)} if self.tls else {}
        return client_variables(self.endpoint, self.access_key, self.secret_key) | trust

    @functools.cached_property
    def client(self) -> Any:
        """A boto3 client."""
        import boto3
        from botocore.config import Config

        config = Config(
            s3={"addressing_style": "path"},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        return boto3.Session(self.access_key, self.secret_key, region_name=REGION).client(
            "s3", endpoint_url=self.endpoint, config=config, verify=str(self.ca_bundle) if self.tls else None
        )

    def new_bucket(self) -> str:
        name = "test-" + secrets.token_hex(6)
        self.client.create_bucket(Bucket=name)
        return name

    def _spawn(self, command: list[str], variables: Mapping[str, str]) -> "subprocess.Popen[Any]":
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("MINIO_", "LD_PRELOAD"))}
        isolate(environment)
        with self.log.open("ab") as log:
            return spawn(
                command,
                env={**environment, **variables},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def start(self) -> None:
        command, variables = getattr(self, f"_{self.kind}_command")()
        self.process = self._spawn([self.program, *command], variables)
        deadline = time.monotonic() + START_SECONDS
        while not self._ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                tail = self.log.read_text(errors="replace")[-3000:]
                self.stop()
                raise RuntimeError(f"{self.kind} did not start on {self.endpoint}. Its log ends:\n{tail}")
            time.sleep(0.1)

    def kill(self) -> None:
        """Ends it as a crash would."""
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def restart(self) -> None:
        self.kill()
        self.start()

    def stop(self) -> None:
        self.kill()
        if self.kind == "ceph":
            self.cluster.stop()
        if self._temporary:
            shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _request(self, method: str, path: str) -> str:
        """The HTTP status of a signed request with no body."""
        command = ["curl", "-q", "--silent", "--noproxy", "*", "--max-time", "20", "--output", os.devnull]
        command += ["--write-out", "%{http_code}", "--aws-sigv4", f"aws:amz:{REGION}:s3", "--config", "-"]
        command += ["--header", f"x-amz-content-sha256: {hashlib.sha256().hexdigest()}", "--request", method]
        command += ["--cacert", str(self.ca_bundle)] if self.tls else []
        keys = f"user = {self.access_key}:{self.secret_key}"
        return subprocess.run(
            [*command, f"{self.endpoint}/{path}"], input=keys, capture_output=True, text=True, check=False
        ).stdout

    def _ready(self) -> bool:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, self.port)):
                return False
        if self.kind == "garage" and not self._garage_prepare():
            return False
        return self._request("PUT", BUCKET) in ("200", "409")

    def _minio_command(self) -> tuple[list[str], Mapping[str, str]]:
        certs = self.ca_bundle.parent if self.tls else self.folder / "no-certs"
        if self.tls and not self.ca_bundle.exists():
            certs.mkdir(exist_ok=True)
            make_certificate(certs)
        return ["server", "--quiet", "--address", f"{HOST}:{self.port}", "--certs-dir", str(certs), "data"], {
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_CI_CD": "on",  # no large buffers up front
        }

    def _seaweedfs_command(self) -> tuple[list[str], Mapping[str, str]]:
        keys = {"accessKey": self.access_key, "secretKey": self.secret_key}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{x}.port{y}" for x in ("s3", "master", "volume", "filer") for y in ("", ".grpc")]
        command = f"""server -dir=data -ip={HOST} -ip.bind={HOST} -master.telemetry=false -master.peers=none
            -master.volumeSizeLimitMB=256 -volume.max=1000 -volume.minFreeSpace=0 -filer -s3
            -s3.config=s3.json -s3.ip.bind={HOST} -s3.port.iceberg=0
            -s3.localSocket=s3.sock -filer.localSocket=filer.sock"""
        ports = [f"-{name}={port}" for name, port in zip(names, self._ports, strict=True)]
        return command.split() + ports, {}

    def _garage_command(self) -> tuple[list[str], Mapping[str, str]]:
        (self.folder / "garage.toml").write_text(f"""
            metadata_dir = "meta"
            data_dir = "data"
            db_engine = "sqlite"
            replication_factor = 1
            rpc_bind_addr = "{HOST}:{self._ports[1]}"
            rpc_public_addr = "{HOST}:{self._ports[1]}"
            rpc_secret = "{self.secret_key}"
            [s3_api]
            s3_region = "{REGION}"
            api_bind_addr = "{HOST}:{self.port}"
        """)
        return ["-c", "garage.toml", "server"], {}

    def garage(self, words: str, check: bool = False) -> "subprocess.CompletedProcess[str]":
        """Runs Garage's own command against this server."""
        command = [self.program, "-c", "garage.toml", *words.split()]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=check)

    def _garage_prepare(self) -> bool:
        garage = self.garage
        allow = f"key allow --create-bucket {self.access_key}"
        if garage(allow).returncode:
            garage(f"layout assign -z local -c 1T {garage('node id -q').stdout[:16]}")
            garage("layout apply --version 1")
            garage(f"key import --yes {self.access_key} {self.secret_key}")
        return garage(allow).returncode == 0

    def _ceph_command(self) -> tuple[list[str], Mapping[str, str]]:
        self.cluster.start(self._spawn, self.access_key, self.secret_key)
        return ["-f"], self.cluster.variables

    def _moto_command(self) -> tuple[list[str], Mapping[str, str]]:
        return ["--host", HOST, "--port", str(self.port)], {}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/s3-server",
        description=f"Runs COMMAND with AWS_* pointing at a new local S3 server with the bucket {BUCKET}, "
        "then stops the server. With no COMMAND, prints the variables and serves until interrupted.",
    )
    parser.add_argument("--kind", choices=PROGRAMS, help="default: minio, or moto where that cannot be had")
    parser.add_argument("--tls", action="store_true", help="serve HTTPS, and set AWS_CA_BUNDLE")
    parser.add_argument("--dir", type=Path, help="keep port, keys and data here, to start again with them")
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    kind = arguments.kind or best_kind()
    if kind == "moto" and not arguments.kind:
        print(f"s3-server: {MOTO_NOTICE}", file=sys.stderr)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Server(kind, tls=arguments.tls, folder=arguments.dir) as server:
            assert server.process
            variables = server.env | {
                "S3CKPT_TEST_S3": f"s3://{BUCKET}",
                "S3CKPT_TEST_S3_KIND": kind,
                "S3CKPT_TEST_S3_PID": str(server.process.pid),
            }
            if command:
                isolate(os.environ)
                status = subprocess.run(command, env=os.environ | variables, check=False).returncode
                return status if status >= 0 else 128 - status
            print("\n".join(f"export {k}={shlex.quote(v)}" for k, v in variables.items()), flush=True)
            server.process.wait()
            return 1
    except KeyboardInterrupt:
        return 130
    except (UnavailableError, RuntimeError, ValueError, OSError) as error:
        print(f"s3-server: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
