"""Every released format, and what this build writes, as the library and the independent reader see them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import reader
import s3ckpt
import specimens
from specimens import DTYPES, own_rank

GOLDEN = sorted(Path(__file__).resolve().parents[1].glob("golden/[0-9]*"))
KINDS = ["blob", "value", "file", "tensor"]


@pytest.fixture(scope="module", params=[*(path.name for path in GOLDEN), "fresh"])
def root(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    if request.param == "fresh":
        specimens.save(folder, "compatible")
    else:
        shutil.copytree(GOLDEN[0].with_name(request.param), folder, dirs_exist_ok=True)
    return folder


def test_the_specimens_have_every_dtype_and_a_golden_copy():
    assert DTYPES == s3ckpt.state.DTYPES
    assert GOLDEN[0].name == "1"


def test_the_library_restores_every_entry(root):
    state, targets = s3ckpt.State(), []
    with s3ckpt.Root(root) as opened, opened.open() as checkpoint:
        for specimen in specimens.specimens():
            name, kind, dtype, shape, data, _ = specimen
            entry = checkpoint.find(name, own_rank(specimen))
            assert (entry.kind, entry.dtype, entry.shape) == (kind, dtype, shape), name
            targets.append(np.full(len(data), 0xAA, np.uint8))
            if kind == "tensor":
                address = targets[-1].ctypes.data
                state.add_tensor(name, address, dtype, shape, owner=None, from_rank=own_rank(specimen))
            else:
                state.add_blob(name, memoryview(targets[-1]), kind, from_rank=own_rank(specimen))
        checkpoint.read(state)
        checkpoint.verify()
        assert {entry.name for entry in checkpoint.entries()} == {each.name for each in specimens.specimens()}
    for specimen, target in zip(specimens.specimens(), targets, strict=True):
        assert target.tobytes() == specimen.data, specimen.name


def test_the_library_lists_them_and_restores_the_folder(root, tmp_path):
    with s3ckpt.Root(root) as opened:
        listed = {
            item.name: (item.state, item.world_size, item.pinned, item.metadata) for item in opened.list()
        }
    assert listed == {
        "100steps": ("committed", 3, True, {"loss": 2.5}),
        "imported": ("committed", 1, False, {}),
    }
    s3ckpt.restore_folder(root, tmp_path, "imported")
    found = {
        str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    }
    assert found == specimens.files()


def test_an_empty_checkpoint_of_the_first_release_still_opens():
    with s3ckpt.Root(GOLDEN[0].with_name("empty-1")) as opened, opened.open() as checkpoint:
        checkpoint.verify()
        assert (checkpoint.info.step, list(checkpoint.entries())) == (0, [])


def test_the_independent_reader_gets_the_same(root):
    checkpoint = reader.latest(root)
    for specimen in specimens.specimens():
        form, data = checkpoint.read(specimen.name, own_rank(specimen))
        assert form == (KINDS.index(specimen.kind), DTYPES[specimen.dtype], specimen.shape), specimen.name
        assert data == specimen.data, specimen.name
    every = [f"{word} {number}" for word in ("codec", "mode") for number in range(4)]
    assert set(checkpoint.seen) >= {*every, "width 1", "width 2", "width 4", "width 8", "block 1"}
    assert reader.Checkpoint(root / "imported").read("a.bias")[1] == specimens.noise("bias", 8)
