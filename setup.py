"""Builds the C library and the command into the package. The rest is in pyproject.toml."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
BUILD = os.environ.get("S3CKPT_BUILD", "build")
# `make dist` sets this to the folder of the libraries that it links in.
BUNDLE = os.environ.get("S3CKPT_BUNDLE")


class BuildWithLibrary(build_py):
    def run(self):
        super().run()
        package = ROOT / "python" if self.editable_mode else Path(self.build_lib).resolve()
        subprocess.run(["make", "-C", ROOT, f"-j{os.cpu_count()}", f"BUILD={BUILD}", "all"], check=True)
        script = ROOT / "python/build_native.py"
        subprocess.run([sys.executable, script, ROOT / BUILD, package / "s3ckpt/_built"], check=True)
        if BUNDLE:
            shutil.copytree(Path(BUNDLE, "licences"), package / "s3ckpt/_built/licences")


class PlatformDistribution(Distribution):
    def has_ext_modules(self):
        return True


class AnyPythonWheel(bdist_wheel):
    """The library is loaded at run time, so one wheel serves every Python on a platform."""

    def get_tag(self):
        platform = super().get_tag()[2]
        return "py3", "none", platform.replace("linux", "manylinux_2_28") if BUNDLE else platform


setup(
    version=re.search(r'S3CKPT_VERSION "(.+)"', (ROOT / "lib/include/s3ckpt.h").read_text())[1],
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": AnyPythonWheel},
    options={"build": {"build_base": f"{BUILD}/python"}},
)
