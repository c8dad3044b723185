"""What `make dist` leaves, in a root file system that has glibc 2.28 and no other library or program."""

import json
import os
import re
import shutil
import subprocess
import tarfile
import zipfile

import pytest
import s3_server
from outside import incremental_job, main_job, run

pytestmark = pytest.mark.full
MACHINE = os.uname().machine
DEBIAN, RED_HAT = "etc/ssl/certs/ca-certificates.crt", "etc/pki/tls/certs/ca-bundle.crt"
GLIBC = r"(ld-linux.*|lib(c|m|dl|pthread|rt|util|resolv|nss_files|nss_dns))\.so\.\d"
LIBRARIES = {"curl", "jansson", "libisal", "libxml2", "libzstd", "openssl"}


def the(build, pattern):
    (path,) = (build / "dist").glob(pattern)
    return path


@pytest.fixture
def wheel(build):
    return the(build, f"s3ckpt-*-py3-none-manylinux_2_28_{MACHINE}.whl")


@pytest.fixture
def tarball(build):
    return the(build, f"s3ckpt-*-linux-{MACHINE}.tar.gz")


@pytest.fixture(scope="module")
def server():
    with s3_server.Server(tls=True) as server:
        yield server


class Bare:
    """The root file system. `folder` is the working folder inside it, as seen from outside."""

    def __init__(self, top, server):
        self.top, self.folder, self.server = top, top / "work", server
        self.mounts = ["/proc", "/dev"]
        self.env = server.env | {
            "AWS_CA_BUNDLE": "",
            "REQUESTS_CA_BUNDLE": "",
            "HOME": "/work",
            "TMPDIR": "/work",
        }
        glibc = s3_server.setup("conda", "glibc-2.28", f"sysroot_linux-{MACHINE.removeprefix('x86_')}=2.28")
        for path in (self.folder, top / "lib64"):
            path.mkdir(parents=True)
        for library in glibc.glob("*/sysroot/lib64/*"):
            if re.fullmatch(GLIBC, library.name):
                shutil.copy(library, top / "lib64")
        (top / "lib").symlink_to("lib64")

    def trust_the_server(self, place):
        (self.top / place).parent.mkdir(parents=True)
        shutil.copy(self.server.ca_bundle, self.top / place)

    def program(self, path):
        """Returns a script that runs this program inside."""
        mounts = "".join(f"mkdir -p .{mount} && mount --rbind {mount} .{mount} && " for mount in self.mounts)
        inside = f'cd {self.top} && {mounts}exec unshare --root=. --wd=/work {path} "$@"'
        script = self.top.parent / path.replace("/", "-")
        script.write_text(f"#!/bin/sh\nexec unshare -rm sh -c '{inside}' sh \"$@\"\n")
        script.chmod(0o755)
        return script


@pytest.fixture
def bare(tmp_path, server):
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("this user may not make a mount namespace")
    return Bare(tmp_path / "top", server)


@pytest.mark.parametrize("place", [DEBIAN, RED_HAT])
def test_the_command_does_the_main_job_over_tls(bare, tarball, server, place):
    run("tar", "-xzf", tarball, "--strip-components=1", cwd=bare.top)
    command, root = bare.program("/bin/s3ckpt"), f"s3://{server.new_bucket()}/run"
    refused = subprocess.run([command, "ls", root], env=os.environ | bare.env, capture_output=True, text=True)
    assert refused.returncode != 0
    assert "AWS_CA_BUNDLE" in refused.stderr
    bare.trust_the_server(place)
    main_job(command, root, bare.folder, bare.env)


def test_the_command_saves_incrementally_follows_and_copies(bare, tarball, server):
    run("tar", "-xzf", tarball, "--strip-components=1", cwd=bare.top)
    bare.trust_the_server(DEBIAN)
    incremental_job(bare.program("/bin/s3ckpt"), f"s3://{server.new_bucket()}/run", bare.folder, bare.env)


@pytest.fixture
def inside(bare, wheel):
    """Installs the wheel in the root file system, and returns a script that runs Python there."""
    python = s3_server.setup("conda", "python-oldest", "python=3.10", "pip", "cffi")
    bare.mounts.append(python)
    bare.trust_the_server(DEBIAN)
    shutil.copy(wheel, bare.folder)
    where = {"cwd": bare.folder, "env": bare.env}
    inside = bare.program(f"{python}/bin/python")
    assert run(inside, "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))", **where) == "glibc 2.28\n"
    run(inside, "-m", "pip", "install", "--no-index", "--user", wheel.name, **where)
    return inside


def test_the_wheel_installs_and_does_the_main_job_over_tls(bare, inside, server):
    where, root = {"cwd": bare.folder, "env": bare.env}, f"s3://{server.new_bucket()}/run"
    main_job(bare.program("/work/.local/bin/s3ckpt"), root, bare.folder, bare.env)
    script = f"""
import ssl, s3ckpt
with s3ckpt.Root({root!r}, keep=2) as root:
    state = s3ckpt.State()
    state.add_blob("b", bytes(range(256)) * 100_000)
    root.save(2000, state).wait()
    print(*[item.step for item in root.list()])
    with root.open() as checkpoint:
        checkpoint.export("out")
"""
    assert run(inside, "-c", script, **where) == "1000 2000\n"
    assert (bare.folder / "out/blobs/b.bin").read_bytes() == bytes(range(256)) * 100_000


def test_the_wheel_saves_incrementally_follows_and_copies(bare, inside, server, cli):
    where, root = {"cwd": bare.folder, "env": bare.env}, f"s3://{server.new_bucket()}/run"
    incremental_job(bare.program("/work/.local/bin/s3ckpt"), root, bare.folder, bare.env)
    script = f"""
import random, ssl, s3ckpt
blob, seen = bytearray(random.randbytes(8 << 20)), bytearray(8 << 20)
state = s3ckpt.State()
state.add_blob("b", blob)
with s3ckpt.Root("{root}-python", incremental=True) as trainer, s3ckpt.Root(trainer.url) as reader:
    follower = reader.follow(lambda checkpoint, wanted: wanted.add_blob("b", seen))
    for step in (1, 2):
        blob[step] ^= 1
        saved = trainer.save(step, state).wait()
        follower.fetch(60)
        follower.apply()
        print(saved.stored_bytes >> 20, seen == blob)
"""
    assert run(inside, "-c", script, **where) == "8 True\n1 True\n"
    # This system's OpenSSL gives the same digests as the bundled one, so it finds every chunk unchanged.
    cli("save", bare.folder / "tuned", root, "--step", 3, "--incremental", env=server.env)
    assert json.loads(cli("ls", root, "--json", env=server.env).stdout)[2]["stored_bytes"] == 0


def test_the_bundled_libraries_cannot_clash(wheel, tmp_path):
    """The library shows none of their symbols, and asks for none that another library could supply."""
    zipfile.ZipFile(wheel).extractall(tmp_path)
    where = {"cwd": tmp_path / "s3ckpt/_built"}
    for file in ("libs3ckpt.so", "s3ckpt"):
        dynamic = run("readelf", "--dynamic", file, **where)
        needed = re.findall(r"NEEDED.*\[(.*)\]", dynamic)
        assert needed
        assert all(re.fullmatch(GLIBC, name) for name in needed)
        assert "PATH" not in dynamic
    symbols = [line.split()[-2:] for line in run("nm", "--dynamic", "libs3ckpt.so", **where).splitlines()]
    assert len(symbols) > 100
    own = r"s3ckpt_.*|S3CKPT_.*|.*@GLIBC_2\..*|_ITM_.*|__gmon_start__"
    assert [name for _, name in symbols if not re.fullmatch(own, name)] == []


def test_the_licences_come_with_the_wheel_and_the_command(build, wheel, tarball):
    with tarfile.open(tarball) as archive:
        in_tarball = [archive.extractfile(item).read() for item in archive if "/licences/" in item.name]
    with zipfile.ZipFile(wheel) as archive:
        in_wheel = [archive.read(name) for name in archive.namelist() if "/licences/" in name]
    licences = {path.stem: path.read_bytes() for path in (build / "dist/licences").iterdir()}
    assert set(licences) == LIBRARIES
    assert all(b"Copyright" in text for text in licences.values())
    assert sorted(in_tarball) == sorted(in_wheel) == sorted(licences.values())
