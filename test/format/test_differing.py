"""Copies that differ between ranks, as the package, the command and the independent reader see them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import differing
import pytest
import reader
import s3ckpt
from differing import RANKS, STEPS, copies, restored

GOLDEN = Path(__file__).resolve().parents[1] / "golden/differing-1"
KEPT = {"halves", "notes", "replicated notes", "stage"}


@pytest.fixture(scope="module", params=["golden", "fresh"])
def root(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    if request.param == "fresh":
        differing.save(folder)
    else:
        shutil.copytree(GOLDEN, folder, dirs_exist_ok=True)
    return folder


def read(checkpoint, entries, rank=None):
    """The tensors are of bytes, so they can be read as blobs."""
    return checkpoint.read_bytes([replace(entry, kind="blob") for entry in entries], rank)


@pytest.mark.parametrize("step", STEPS)
def test_each_rank_gets_its_own_and_any_reader_can_ask_for_it(root, step):
    for rank in range(RANKS):
        place = {"rank": rank, "world_size": RANKS, "run_id": s3ckpt.new_run_id()}
        with s3ckpt.Root(root, **place) as opened, opened.open(step) as checkpoint:
            assert read(checkpoint, checkpoint.entries()) == restored(step, rank)
    with s3ckpt.Root(root) as opened, opened.open(step) as checkpoint:
        checkpoint.verify()
        entries = checkpoint.entries()
        assert {entry.name for entry in entries if entry.differs} == (KEPT if step == 2 else set())
        assert {entry.name for entry in entries if entry.one_of_differing} == {"large"}
        assert read(checkpoint, entries) == restored(step, None)
        for rank in range(RANKS):
            own = [checkpoint.find(name, rank) for name in copies(step, rank)]
            assert read(checkpoint, own, rank) == {
                name: restored(step, rank)[name] for name in copies(step, rank)
            }
        assert (checkpoint.find("stage", 0) is None) == (step == 2)


def test_a_restore_on_another_world_size_names_what_is_not_its_own(root):
    def prepare(checkpoint, state):
        for entry in checkpoint.entries():
            state.add_blob(entry.name, bytearray(entry.bytes))

    with s3ckpt.Root(root) as opened:
        dropped, borrowed = opened.restore(2, prepare).warnings
    assert dropped.startswith('"large" differed')
    assert borrowed.startswith('"halves", "notes", "replicated notes", "stage" differed')


@pytest.mark.parametrize("step", STEPS)
def test_the_independent_reader_gets_the_same(root, step):
    checkpoint = reader.Checkpoint(root / f"{step}steps")
    assert checkpoint.manifest["requires"] == (["differing-copies"] if step == 2 else [])
    assert checkpoint.entries["large"].difference == reader.ONE_KEPT
    for rank in (None, *range(RANKS)):
        assert {name: checkpoint.read(name, rank)[1] for name in checkpoint.entries} == restored(step, rank)


def test_inspect_shows_what_differed(root, cli):
    entries = json.loads(cli("inspect", root, "--json", "--norms").stdout)["entries"]
    assert {entry["name"] for entry in entries if entry["differs"]} == KEPT
    assert {entry["name"] for entry in entries if entry["one_of_differing"]} == {"large"}
    table = cli("inspect", root).stdout
    assert (table.count("differs by rank"), table.count("one of differing copies")) == (len(KEPT), 1)


def test_an_export_takes_the_lowest_ranks_copy_or_the_one_asked_for(root, cli, tmp_path):
    said = cli("restore", root, tmp_path / "whole", "--select", "replicated*", "--select", "halves").stderr
    assert '"halves", "replicated notes" differed' in said
    assert (tmp_path / "whole/blobs/replicated notes.bin").read_bytes() == restored(2, None)[
        "replicated notes"
    ]
    assert (tmp_path / "whole/model.safetensors").read_bytes().endswith(restored(2, None)["halves"])

    slicing = ["--rank", 2, "--world-size", RANKS]
    said = cli("restore", root, tmp_path / "own", "--select", "notes", "--select", "halves", *slicing).stderr
    assert "differed" not in said
    assert (tmp_path / "own/blobs/notes.bin").read_bytes() == restored(2, 2)["notes"]
    stored = (tmp_path / "own/model.safetensors").read_bytes()
    assert stored[8 + int.from_bytes(stored[:8], "little") :] == restored(2, 2)["halves"][-16:]


def test_the_setting_decides_about_large_replicas(tmp_path):
    def save(**setting):
        run_id = s3ckpt.new_run_id()
        roots = [
            s3ckpt.Root(tmp_path, rank=rank, world_size=2, run_id=run_id, **setting) for rank in range(2)
        ]
        jobs = []
        for opened in roots:
            state = s3ckpt.State()
            state.add_blob("w", bytes([opened.rank]) * 70_000, replica=(opened.rank, 2))
            jobs.append(opened.save(1, state))
        return jobs, roots

    jobs, _roots = save()
    for job in jobs:
        with pytest.raises(s3ckpt.MismatchError, match='differing_replicas to "first"'):
            job.wait()
    jobs, roots = save(differing_replicas="first")
    assert all('"w" differs' in job.wait().warnings[0] for job in jobs)
    with roots[1].open() as checkpoint:
        assert checkpoint.read_bytes(checkpoint.entries()) == {"w": bytes(70_000)}
    with pytest.raises(s3ckpt.InvalidError, match="'fail', 'first'"):
        save(differing_replicas="last")
