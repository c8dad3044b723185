"""Against the released commit: we read all that it writes, and it reads ours or asks for an upgrade."""

import json
import random
import shutil
from pathlib import Path

import differing
import increments
import pytest
import s3ckpt
import specimens
import weights
from launch import Cluster

#: Prints every entry of a step in hex, by name and rank, as one rank of a world of some size sees them.
DUMP = """
import json, sys, s3ckpt
root, step, rank, world_size = sys.argv[1], *map(int, sys.argv[2:])
with s3ckpt.Root(root, rank=rank, world_size=world_size, run_id=s3ckpt.new_run_id()) as opened:
    with opened.open(step) as checkpoint:
        state, found = s3ckpt.State(), {}
        for listed in checkpoint.entries():
            for owner in [box[0] for box in checkpoint.boxes(listed.name)] if listed.per_rank else [None]:
                entry = checkpoint.find(listed.name, owner)
                data = found[f"{entry.name} {owner}"] = bytearray(entry.bytes)
                address = int(s3ckpt._native.ffi.cast("uintptr_t", s3ckpt._native.ffi.from_buffer(data)))
                state.add_tensor(entry.name, address, entry.dtype, entry.shape, owner=data, from_rank=owner)
        checkpoint.read(state)
        checkpoint.verify()
print(json.dumps({name: data.hex() for name, data in found.items()}))
"""
SPECIMENS = {f"{each.name} {specimens.own_rank(each)}": each.data for each in specimens.specimens()}


def dump(released, root, step, rank=0, world_size=1, package=None):
    """With `package`, that folder takes the place of the released package."""
    done = released.python(DUMP, root, step, rank, world_size, env=package and {"PYTHONPATH": str(package)})
    return {name: bytes.fromhex(data) for name, data in json.loads(done.stdout).items()}


def unowned(held):
    return {f"{name} None": data for name, data in held.items()}


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def ours(request):
    return request.config.rootpath / "python"


def save_as_released(released, module, root):
    """Runs the `save` of one of our modules of specimens with the released package."""
    here = [
        str(released.folder / "python"),
        *(str(Path(__file__).parents[1] / name) for name in ("format", "cli")),
    ]
    released.python(f"import sys; sys.path[:0] = {here}; import {module}; {module}.save(sys.argv[1])", root)


def test_we_read_every_specimen_that_it_writes(released, ours, cli, tmp_path):
    save_as_released(released, "specimens", tmp_path / "root")
    assert dump(released, tmp_path / "root", 100, package=ours) == SPECIMENS
    cli("restore", tmp_path / "root/imported", tmp_path / "back")
    assert files_in(tmp_path / "back") == specimens.files()


def test_we_read_the_one_copy_that_it_keeps_of_those_that_differ(released, ours, tmp_path):
    save_as_released(released, "differing", tmp_path)
    assert dump(released, tmp_path, 2, 2, differing.RANKS, ours) == unowned(differing.restored(2, None))


def test_it_reads_every_specimen_that_we_write_with_compatible_compression(released, tmp_path):
    specimens.save(tmp_path / "root", "compatible")
    assert dump(released, tmp_path / "root", 100) == SPECIMENS
    released.cli("restore", tmp_path / "root/imported", tmp_path / "back")
    assert files_in(tmp_path / "back") == specimens.files()


def test_it_reads_tied_tensors_that_we_store_once(released, tmp_path):
    data, state = bytearray(random.Random(0).randbytes(3_000_000)), s3ckpt.State()
    address = int(s3ckpt._native.ffi.cast("uintptr_t", s3ckpt._native.ffi.from_buffer(data)))
    for name in "abc":
        state.add_tensor(name, address, "u8", [len(data)], owner=data, flags=s3ckpt.Flags.TIED)
    with s3ckpt.Root(tmp_path / "root", compression="off") as root:
        assert root.save(1, state).wait().stored_bytes == len(data)
    assert dump(released, tmp_path / "root", 1) == unowned(dict.fromkeys("abc", data))
    released.cli("restore", tmp_path / "root", tmp_path / "back")
    assert (tmp_path / "back/model.safetensors").read_bytes().endswith(3 * data)


def test_it_reads_ours_where_spare_copies_were_stored_and_none_had_to_be_kept(released, tmp_path):
    differing.save(tmp_path)
    assert dump(released, tmp_path, 1, 2, differing.RANKS) == unowned(differing.restored(1, None))


@pytest.mark.parametrize("shape", [(24, 40), (700, 300)], ids=["small", "large"])
def test_ranks_of_either_version_resume_from_the_others(released, build, minio, bucket, shape):
    url = f"s3://{bucket}/run"
    with Cluster(released.build, url, minio.env) as old, Cluster(build, url, minio.env) as new:
        for step, (writers, readers) in enumerate([(old, new), (new, old), (old, new)], 1):
            writers.launch(4, shape=shape, keep=1).save(step, seed=100 * step, grid=(1, 2))
            resumed = readers.launch(3, shape=shape)
            assert resumed.restore() == (step, 100 * step)
            assert resumed.items() == [[f"{step}steps", "committed"]]


def save_with_python_trees(root):
    with s3ckpt.Root(root) as opened:
        for step in (1, 2):
            state = s3ckpt.State()
            state.add_blob("notes", b"%d" % step)
            if step == 2:
                state.require("python-trees")
            opened.save(step, state).wait()


FALL_BACK = "import sys, s3ckpt; s3ckpt.Root(sys.argv[1]).restore(None, lambda *_: None, fallback=True)"


@pytest.mark.parametrize(
    ("save", "feature"),
    [
        (differing.save, "differing-copies"),
        (weights.save, "exponent-codec"),
        (save_with_python_trees, "python-trees"),
    ],
)
def test_it_asks_for_an_upgrade_and_deletes_nothing_that_we_need(released, cli, tmp_path, save, feature):
    root, upgrade = tmp_path / "root", f'requires the feature "{feature}"; upgrade s3ckpt'
    save(root)
    ours = files_in(root / "2steps")
    assert upgrade in released.python(FALL_BACK, root, status=1).stderr
    assert upgrade in released.cli("restore", root, tmp_path / "back", status=1).stderr
    assert upgrade in released.cli("verify", root, status=1).stderr
    assert upgrade in released.cli("rm", root / "2steps", status=1).stderr

    (tmp_path / "file").write_text("data")
    for step in (3, 4):
        released.cli("save", tmp_path / "file", root, "--step", step, "--keep", 1)
    released.cli("prune", root, "--keep", 1, "--grace", 0)
    assert sorted(path.parent.name for path in root.glob("*/manifest-*")) == ["2steps", "4steps"]
    assert files_in(root / "2steps") == ours
    cli("verify", root / "2steps")


@pytest.mark.parametrize("place", ["directory", "bucket"])
def test_it_does_no_harm_to_an_incremental_root(released, cli, minio, bucket, monkeypatch, tmp_path, place):
    root = tmp_path / "root" if place == "directory" else f"s3://{bucket}/run"
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    increments.save(root, compression="compatible")
    old = released.cli
    for step in increments.STEPS:
        assert (
            'requires the feature "incremental"' in old("rm", root, "--step", step, "--yes", status=1).stderr
        )
    (tmp_path / "file").write_text("data")
    # Our own save over a base leaves that below a manifest which the release can read.
    cli("save", tmp_path / "file", root, "--step", 1, "--overwrite", "--compress", "compatible")
    old("save", tmp_path / "file", root, "--step", 2, "--overwrite")
    for step in (5, 6):
        old("save", tmp_path / "file", root, "--step", step, "--keep", 1, "--grace", 0)
    old("prune", root, "--keep", 1, "--grace", 0)
    for step in (1, 2):
        old("rm", root, "--step", step, "--yes", status=1)
    assert "5steps" not in cli("ls", root).stdout
    for step in (3, 4):
        increments.assert_holds(root, step)


def test_a_released_program_on_our_library_sizes_and_gets_its_own_copies(released, build, tmp_path):
    shutil.copytree(released.folder / "python", tmp_path / "python")
    shutil.copy(build / "lib/libs3ckpt.so", tmp_path / "python/s3ckpt/_built")
    differing.save(tmp_path / "root")
    for rank in range(differing.RANKS):
        found = dump(released, tmp_path / "root", 2, rank, differing.RANKS, tmp_path / "python")
        assert found == unowned(differing.restored(2, rank))
