"""The main job, outside the checkout, from each way to install."""

import os
import shutil
import sys

import pytest
from outside import CHECKOUT, main_job, run, steps_in

SHARED = "$(pkg-config --cflags --libs s3ckpt)"
STATIC = (
    "$(pkg-config --cflags s3ckpt) $(pkg-config --variable=libdir s3ckpt)/libs3ckpt.a -pthread -ldl "
    "$(pkg-config --libs $(pkg-config --print-requires-private s3ckpt))"
)
# What is tested here is the packaging, and this builds four times faster.
QUICKLY = {"CFLAGS": "-O0"}


def test_what_is_installed(prefix):
    version = run(prefix / "bin/s3ckpt", "--version", cwd=prefix).split()[-1]
    assert {str(path.relative_to(prefix)) for path in prefix.rglob("*") if path.is_file()} == {
        "bin/s3ckpt",
        "include/s3ckpt.h",
        "lib/libs3ckpt.a",
        "lib/libs3ckpt.so",
        "lib/libs3ckpt.so.0",
        f"lib/libs3ckpt.so.{version}",
        "lib/pkgconfig/s3ckpt.pc",
        "share/bash-completion/completions/s3ckpt",
        "share/doc/s3ckpt/LICENSE",
        "share/man/man1/s3ckpt.1",
    }
    assert "soname: [libs3ckpt.so.0]" in run("readelf", "--dynamic", "lib/libs3ckpt.so", cwd=prefix)


def test_uninstall_leaves_no_file(prefix, tmp_path):
    shutil.copytree(prefix, tmp_path / "usr", symlinks=True)
    run("make", "uninstall", "PREFIX=/usr", f"DESTDIR={tmp_path}", cwd=CHECKOUT)
    assert not [path for path in tmp_path.rglob("*") if not path.is_dir()]


@pytest.mark.parametrize("target", ["install", "uninstall"])
def test_ldconfig_runs_only_for_a_folder_that_the_loader_searches(build, tmp_path, target):
    (tmp_path / "system/lib").mkdir(parents=True)
    (tmp_path / "link").symlink_to("system")
    listing = f"{tmp_path}/link/lib: (from /etc/ld.so.conf:1)"
    scripts = {"id": "echo 0", "ldconfig": f'if [ $# = 0 ]; then touch "$0.ran"; else echo "{listing}"; fi'}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("private", "system"):
        variables = f"BUILD={os.path.relpath(build, CHECKOUT)}", f"PREFIX={tmp_path / name}"
        run("make", target, *variables, cwd=CHECKOUT, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
        assert (tmp_path / "ldconfig.ran").exists() == (name == "system")


def test_the_installed_command(installed, bucket, tmp_path):
    main_job("s3ckpt", f"s3://{bucket}/run", tmp_path, installed)


@pytest.mark.parametrize("linking", [SHARED, STATIC], ids=["shared", "static"])
def test_a_trainer_built_against_the_install(installed, bucket, tmp_path, linking):
    for source in CHECKOUT.glob("examples/trainer*"):
        shutil.copy(source, tmp_path)
    where, root = {"cwd": tmp_path, "env": installed}, f"s3://{bucket}/run"
    run("sh", "-c", f"cc -O1 trainer*.c {linking} -lm -o trainer", **where)
    assert ("libs3ckpt" in run("ldd", "trainer", **where)) == (linking == SHARED)
    run("./trainer", root, "--steps", 30, "--every", 10, "--keep", 3, "--ranks", 2, **where)
    run("./trainer", root, "--steps", 50, "--every", 10, "--keep", 3, **where)
    assert steps_in("s3ckpt", root, **where) == [30, 40, 50]


@pytest.fixture
def sources(tmp_path):
    unwanted = shutil.ignore_patterns(".*", "build", "_built", "__pycache__", "*.egg-info")
    return shutil.copytree(CHECKOUT, tmp_path / "sources", ignore=unwanted)


def wheel_from_the_sdist(sources):
    run(sys.executable, "-m", "build", "--outdir", "../dist", cwd=sources, env=QUICKLY)
    (wheel,) = sources.parent.glob("dist/s3ckpt-*-py3-none-linux_*.whl")
    return wheel


def git_url(sources):
    run("git", "init", cwd=sources)
    run("git", "add", ".", cwd=sources)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All", cwd=sources)
    return f"git+file://{sources}"


@pytest.mark.parametrize("package", [wheel_from_the_sdist, pytest.param(git_url, marks=pytest.mark.full)])
def test_pip_install(minio, bucket, tmp_path, sources, package):
    venv, root = tmp_path / "venv", f"s3://{bucket}/run"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run(*pip, "install", "--no-cache-dir", package(sources), cwd=tmp_path, env=QUICKLY)
    shutil.rmtree(sources)

    main_job(venv / "bin/s3ckpt", root, tmp_path, minio.env)
    script = f"import s3ckpt; print(s3ckpt.__file__, *[item.step for item in s3ckpt.Root('{root}').list()])"
    file, *steps = run(venv / "bin/python", "-c", script, cwd=tmp_path, env=minio.env).split()
    assert steps == ["10", "100", "1000"]
    assert file.startswith(str(venv))
    assert os.path.exists(file.replace("__init__.py", "py.typed"))
    assert list(venv.glob("lib/*/site-packages/s3ckpt-*.dist-info/licenses/LICENSE"))
