"""usage: build_native.py BUILD DESTINATION

Puts the built library and command in the package, with cffi's reading of the public header.
"""

import contextlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import cffi

HEADER = Path(__file__).resolve().parent.parent / "lib/include/s3ckpt.h"


def declarations(header: str) -> str:
    # cffi knows the standard types, and cannot parse the system's headers.
    header = re.sub(r"#include <.*>", "", header)
    preprocess = [*shlex.split(os.environ.get("CC", "cc")), "-E", "-P", "-D__attribute__(x)="]
    return subprocess.check_output([*preprocess, "-x", "c", "-"], input=header, text=True)


def main(build: Path, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    for built in (build / "lib/libs3ckpt.so", build / "bin/s3ckpt"):
        # Writing over a library would crash the processes that have it mapped.
        (destination / built.name).unlink(missing_ok=True)
        shutil.copy(built, destination)
    ffi = cffi.FFI()
    ffi.cdef(declarations(HEADER.read_text()))
    ffi.set_source("header", None)
    with contextlib.redirect_stdout(io.StringIO()):
        ffi.emit_python_code(str(destination / "header.py"))
    (destination / "__init__.py").touch()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
