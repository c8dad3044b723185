"""A save with enough parts to start raw, and to outrun a nearby store."""

import os
import shutil

import pytest
from folders import MIB, data_files, make_folder

pytestmark = pytest.mark.usefixtures("one_processor")

SIZE = 320 * MIB


@pytest.fixture
def save_zeros(tmp_path, root):
    """The arguments of such a save."""
    folder = make_folder(tmp_path / "in", {"zeros": b""})
    os.truncate(folder / "zeros", SIZE)
    yield ("save", folder, root, "--step", 1, "--part-size", "5MiB")
    shutil.rmtree(root)


def test_auto_stores_no_zeros_even_while_it_sends_raw(cli, save_zeros, root):
    cli(*save_zeros)
    assert [path for checkpoint in root.iterdir() for path in data_files(checkpoint)] == []
    cli("verify", root)


def test_it_touches_only_the_buffers_that_its_connections_need(peak_memory, save_zeros):
    assert 0 < peak_memory(*save_zeros, "--compress", "off", "--memory", "2GiB") < SIZE / 2
