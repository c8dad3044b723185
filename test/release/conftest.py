import os
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path.append(str(CHECKOUT / "python"))

from outside import run  # noqa: E402


@pytest.fixture(scope="session")
def prefix(tmp_path_factory, build):
    """What `make install` gives, staged under DESTDIR and then moved into place, as a package is."""
    folder = tmp_path_factory.mktemp("install")
    prefix, stage = folder / "prefix", folder / "stage"
    run(
        "make",
        "install",
        f"BUILD={os.path.relpath(build, CHECKOUT)}",
        f"PREFIX={prefix}",
        f"DESTDIR={stage}",
        cwd=CHECKOUT,
    )
    assert not prefix.exists()
    (stage / prefix.relative_to("/")).rename(prefix)
    assert not [path for path in stage.rglob("*") if not path.is_dir()]
    return prefix


@pytest.fixture
def installed(prefix, minio):
    """The variables of a shell that uses that install, and the test's server."""
    return minio.env | {
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
        "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig",
        "LD_LIBRARY_PATH": f"{prefix}/lib",
    }
