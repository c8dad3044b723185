"""Incremental checkpoints, as the command saves, lists, verifies, prunes and removes them."""

import os
import shutil
import time

import pytest
from folders import data_files, flip_byte, make_folder, noise, snapshot

FROZEN = noise(2_500_000)
HOLDER = "0123456789abcdef0123456789abcdef-00000000-00000000"


def files_at(step):
    """The log changes at every other step."""
    return {"frozen": FROZEN, "adapter": noise(3000, step), "log": noise(2000, 100 + step // 2)}


@pytest.fixture
def save(cli, tmp_path):
    def run(root, *steps, options=()):
        for step in steps:
            shutil.rmtree(tmp_path / "source", ignore_errors=True)
            source = make_folder(tmp_path / "source", files_at(step))
            done = cli("save", source, root, "--step", step, "--incremental", *options)
        return done

    return run


@pytest.fixture
def assert_restores(cli, tmp_path):
    def run(root, step):
        shutil.rmtree(tmp_path / "back", ignore_errors=True)
        cli("restore", root, tmp_path / "back", "--step", step)
        assert {path.name: path.read_bytes() for path in (tmp_path / "back").iterdir()} == files_at(step)

    return run


@pytest.fixture
def column(cli_json):
    return lambda root, field: {item["step"]: item[field] for item in cli_json("ls", root)}


def save_id(folder):
    return next(folder.glob("*/data")).parent.name


@pytest.mark.parametrize("place", ["directory", "bucket"])
def test_pruning_keeps_what_is_needed_and_ls_says_why(
    cli, save, column, assert_restores, root, bucket, place
):
    root = root if place == "directory" else f"s3://{bucket}/run"
    save(root, 1, 2, 3, 4, 5, options=("--keep", 1))
    assert column(root, "needs") == {1: [], 4: ["1steps"], 5: ["1steps", "4steps"]}
    assert column(root, "reason") == {1: "needed by 5steps", 4: "needed by 5steps", 5: ""}
    assert column(root, "stored_bytes")[5] < 4000
    assert "needed by" in cli("prune", root, "--keep", 1, "--grace", 0).stdout
    for step in (1, 4, 5):
        assert_restores(root, step)


def test_a_chain_goes_in_one_prune_once_nothing_needs_it(cli, save, names, model, root):
    save(root, 1, 2, 3)
    cli("pin", root, "--step", 3)
    cli("save", model, root, "--step", 4, "--keep", 1)
    assert names(root) == ["1steps", "2steps", "3steps", "4steps"]
    cli("unpin", root, "--step", 3)
    cli("prune", root, "--keep", 1)
    assert [path.name for path in root.glob("[0-9]*")] == ["4steps"]


def test_rm_refuses_to_break_another(cli, save, names, root):
    save(root, 1, 2, 3)
    before = snapshot(root)
    assert "since 3steps needs its data" in cli("rm", root, "--step", 2, "--yes", status=1).stderr
    assert snapshot(root) == before
    save(root, 2, options=["--rewind"])
    cli("rm", root, "--after", 0, "--yes")
    assert names(root) == []


def test_a_base_stays_when_its_name_is_saved_over(cli, cli_json, save, assert_restores, model, root):
    save(root, 1, 2)
    cli("save", model, root, "--step", 1, "--overwrite")
    cli("prune", root, "--keep", 1, "--grace", 0)
    assert_restores(root, 2)
    assert [item["reason"] for item in cli_json("ls", root) if item["state"] == "incomplete"] == [
        "needed by 2steps"
    ]
    assert "needs its data" in cli("rm", root, "--step", 1, "--yes", status=1).stderr
    cli("rm", root, "--step", 2, "--yes")
    cli("prune", root, "--keep", 1)
    assert len(list(root.glob("1steps/manifest-*"))) == 1


def test_a_step_that_is_saved_over_does_not_build_on_itself(save, column, assert_restores, root):
    save(root, 1, 2)
    save(root, 2, options=["--overwrite"])
    assert column(root, "needs")[2] == ["1steps"]
    save(root, 1, options=["--overwrite", "--rewind"])
    assert column(root, "needs")[1] == []
    assert_restores(root, 2)


@pytest.mark.parametrize("harm", ["gone", "shortened", "flagged", "marked", "no manifest"])
def test_a_save_whose_base_is_unsound_is_written_whole(cli, save, column, assert_restores, root, harm):
    save(root, 1, 2)
    base, (data,) = root / "1steps", data_files(root / "1steps")
    if harm == "gone":
        shutil.rmtree(base)
    elif harm == "shortened":
        os.truncate(data, 1000)
    elif harm == "flagged":
        flip_byte(data, 1_000_000)
        cli("verify", root, status=1)
    elif harm == "marked":
        (base / f"deleting-{save_id(base)}-00000000").touch()
    else:
        next(base.glob("manifest-*")).unlink()
    assert "3steps is written whole" in save(root, 3).stderr
    assert column(root, "needs")[3] == []
    assert_restores(root, 3)
    assert not list(root.glob("*/hold-*"))


def test_verify_names_every_checkpoint_that_relies_on_a_damaged_object(cli, cli_json, save, column, root):
    save(root, 1, 2, 3, 4)
    (data,) = data_files(root / "2steps")
    whole = data.read_bytes()
    data.write_bytes(bytes(len(whole)))
    (finding,) = cli_json("verify", root, "--step", 3, status=1)["damaged"]
    assert (finding["key"], finding["entries"]) == (str(data.relative_to(root)), ["log"])
    assert finding["checkpoints"] == ["3steps", "2steps"]
    assert "3steps relies on" in cli("verify", root, "--step", 2, status=1).stdout
    assert column(root, "state") == {1: "committed", 2: "damaged", 3: "damaged", 4: "committed"}

    data.write_bytes(whole)
    for step in (2, 3):
        cli("verify", root, "--step", step)
    assert set(column(root, "state").values()) == {"committed"}


def test_a_checkpoint_whose_base_is_lost_does_not_count_as_kept(cli, save, column, model, root):
    cli("save", model, root, "--step", 0)
    save(root, 1, 2)
    data_files(root / "1steps")[0].unlink()
    cli("prune", root, "--keep", 1)
    assert column(root, "state") == {0: "committed", 1: "damaged", 2: "damaged"}
    assert "falling back to 0steps" in cli("restore", root, root.parent / "back", "--fallback").stderr


def test_a_folder_copied_without_its_base_says_what_it_lacks(cli, save, column, assert_restores, root, out):
    save(root, 1, 2)
    copy = root.with_name("copy")
    shutil.copytree(root / "2steps", copy / "2steps")
    assert "needs data from 1steps/" in column(copy, "reason")[2]
    assert "needs the folders of 1steps" in cli("restore", copy, out, status=1).stderr
    assert "damaged: 1steps/" in cli("verify", copy, "--quick", status=1).stdout
    shutil.copytree(root / "1steps", copy / "1steps")
    assert column(copy, "state") == {1: "committed", 2: "committed"}
    assert_restores(copy, 2)


@pytest.mark.parametrize("oddity", ["unreadable dependent", "renamed dependent", "base without manifest"])
def test_a_base_is_kept_even_for_an_odd_dependent(cli, save, model, root, oddity):
    save(root, 1, 2)
    if oddity == "unreadable dependent":
        flip_byte(next(root.glob("2steps/manifest-*")), 20)
    elif oddity == "renamed dependent":
        (root / "2steps").rename(root / "backup")
    else:
        cli("pin", root, "--step", 2)
        next(root.glob("1steps/manifest-*")).unlink()
    before = snapshot(root / "1steps")
    cli("save", model, root, "--step", 3, "--keep", 1, "--grace", 0)
    cli("prune", root, "--keep", 1, "--grace", 0)
    cli("rm", root, "--step", 1, "--yes", status=1)
    assert snapshot(root / "1steps") == before


def test_a_hold_keeps_a_chain_until_it_expires(cli, save, names, model, root):
    save(root, 1, 2)
    hold = root / f"2steps/hold-{save_id(root / '2steps')}-{HOLDER}"
    hold.touch()
    cli("save", model, root, "--step", 3, "--keep", 1)
    assert "a save in flight builds on it" in cli("prune", root, "--keep", 1).stdout
    assert "a save in flight" in cli("rm", root, "--step", 2, "--yes", status=1).stderr
    assert names(root) == ["1steps", "2steps", "3steps"]
    os.utime(hold, (time.time() - 25 * 3600,) * 2)
    cli("prune", root, "--keep", 1)
    assert [path.name for path in root.glob("[0-9]*")] == ["3steps"]


def test_a_named_checkpoint_cannot_be_incremental(cli, model, root):
    assert "stands alone" in cli("save", model, root, "--name", "final", "--incremental", status=2).stderr
