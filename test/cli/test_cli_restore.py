"""A restore under stress: interruptions, damage, a full disk, and what is already in the folder."""

import os
import resource
import shutil
import signal
import subprocess
import time

import pytest
from folders import (
    MIB,
    data_files,
    flip_byte,
    make_folder,
    make_model,
    noise,
    safetensors_bytes,
    snapshot,
)

PARTIAL = ".s3ckpt-partial"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def units_written(out):
    journal = out / PARTIAL / "journal"
    return sum(journal.read_bytes()[12::8]) if journal.exists() else 0


@pytest.fixture(params=["model.safetensors", "pytorch_model.bin"])
def large(request, cli, bucket, tmp_path):
    content = safetensors_bytes({"odd start": ("U8", [3], b"abc"), "w": ("F32", [12 * MIB], noise(48 * MIB))})
    folder = make_folder(tmp_path / "large", {request.param: content})
    cli("save", folder, f"s3://{bucket}", "--step", 1, "--compress", "off")
    return folder


@pytest.fixture
def begin_restore(start, bucket, out):
    def begin():
        process = start("restore", f"s3://{bucket}", out, "--limit-rate", "24MiB", "--connections", 1)
        wait_until(lambda: units_written(out) >= 2)
        return process

    return begin


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_restore_resumes(cli_json, begin_restore, large, bucket, out, number):
    process = begin_restore()
    process.send_signal(number)
    assert process.wait(30) == -number
    assert os.listdir(out) == [PARTIAL]
    written = units_written(out)
    unfinished = out / PARTIAL / "0"
    flip_byte(unfinished, 8 * MIB * (out / PARTIAL / "journal").read_bytes()[12::8].index(1))

    result = cli_json("restore", f"s3://{bucket}", out)
    assert -(-result["resumed_bytes"] // (8 * MIB)) == written - 1
    assert snapshot(out) == snapshot(large)


def test_another_restore_neither_joins_nor_reuses_one(cli, cli_json, begin_restore, large, bucket, out):
    process = begin_restore()
    process.send_signal(signal.SIGSTOP)
    assert "another restore" in cli("restore", f"s3://{bucket}", out, status=1).stderr
    process.kill()
    process.wait()
    flip_byte(next(large.iterdir()), MIB)
    cli("save", large, f"s3://{bucket}", "--step", 1, "--overwrite")
    assert cli_json("restore", f"s3://{bucket}", out)["resumed_bytes"] == 0
    assert snapshot(out) == snapshot(large)


def test_a_restore_that_stopped_while_naming_its_files_resumes(cli_json, start, cli, bucket, tmp_path, out):
    folder = make_folder(tmp_path / "in", {"a": b"first", "empty": b"", "z": noise(24 * MIB)})
    cli("save", folder, f"s3://{bucket}", "--step", 1)
    process = start("restore", f"s3://{bucket}", out, "--limit-rate", "16MiB", "--connections", 1)
    wait_until(lambda: units_written(out) >= 1)
    (out / "z").write_text("came meanwhile")
    assert "z already exists" in process.communicate(timeout=60)[1]
    assert ((out / "a").read_text(), (out / "z").read_text()) == ("first", "came meanwhile")
    (out / "z").unlink()
    assert cli_json("restore", f"s3://{bucket}", out)["written_bytes"] == 0
    assert snapshot(out) == snapshot(folder)


def test_existing_files_are_replaced_only_when_asked(cli, save_steps, model, root, out):
    save_steps(root, 1)
    before = snapshot(make_folder(out, {"model.safetensors": b"mine", "other": b"mine"}))
    assert "--overwrite" in cli("restore", root, out, status=1).stderr
    assert snapshot(out) == before
    cli("restore", root, out, "--overwrite")
    assert snapshot(out) == snapshot(model) | {"other": before["other"]}


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "..%2Fescaped", "%2E%2E/escaped", "{}"])
def test_a_stored_name_cannot_leave_the_folder(cli, save_sample, tmp_path, root, out, name):
    assert save_sample(root, name.format(str(tmp_path / "escaped").replace("/", "%2F")))
    assert "not a path inside" in cli("restore", root, out, status=1).stderr
    assert os.listdir(tmp_path) == ["root"]
    cli("restore", root, out, "--exclude", "*escaped")


def test_links_in_the_folder_are_not_followed(cli, tmp_path, root, out):
    cli("save", make_folder(tmp_path / "in", {"sub/a": b"new", "b": b"new"}), root, "--step", 1)
    outside = make_folder(tmp_path / "outside", {"b": b"old"})
    before = snapshot(outside)
    out.mkdir()
    (out / "b").symlink_to(outside / "b")
    (out / "sub").symlink_to(outside)
    assert "link" in cli("restore", root, out, "--overwrite", status=1).stderr
    (out / "sub").unlink()
    cli("restore", root, out, "--overwrite")
    assert snapshot(outside) == before
    assert snapshot(out) == snapshot(tmp_path / "in")


@pytest.mark.parametrize("files", [["values.json"], ["a", "a/b"]])
def test_paths_that_collide_are_refused(cli, save_sample, root, out, files):
    assert save_sample(root, *files)
    assert f"both be written to {files[0]}" in cli("restore", root, out, status=1).stderr
    assert not out.exists()


def test_damage_leaves_nothing_and_fallback_takes_the_older(
    cli, cli_json, save_steps, model, tmp_path, root, out
):
    save_steps(root, 1)
    cli("save", make_model(tmp_path / "newer", seed=2), root, "--step", 2)
    flip_byte(data_files(root / "2steps")[0], 100_000)
    message = cli("restore", root, out / "deep", status=1).stderr
    assert "wte" in message
    assert "--fallback" in message
    assert not out.exists()
    assert cli_json("restore", root, out, "--fallback")["step"] == 1
    assert snapshot(out) == snapshot(model)


def test_free_space_is_checked_first(cli, on_small_disk, tmp_path, root, out):
    cli("save", make_model(tmp_path / "in", rows=1000), root, "--step", 1)
    done = on_small_disk(out, 's3ckpt restore "$1" "$0"; echo $?; ls -A "$0"', root)
    assert done.stdout == "1\n"
    assert "has 1 MiB free, and the restore needs 4 MiB" in done.stderr


def test_a_failed_write_gives_no_file_its_name(cli, save_steps, root, out):
    save_steps(root, 1)
    done = cli(
        "restore",
        root,
        out,
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)),
    )
    assert "File too large" in done.stderr
    assert os.listdir(out) == [PARTIAL]


def test_a_tensor_needs_far_less_memory_than_its_size(peak_memory, tmp_path, root, out):
    size = 512 * MIB
    header = b'{"w": {"dtype": "F32", "shape": [%d], "data_offsets": [0, %d]}}' % (size // 4, size)
    folder = make_folder(tmp_path / "in", {"model.safetensors": len(header).to_bytes(8, "little") + header})
    os.truncate(folder / "model.safetensors", 8 + len(header) + size)
    for command in (
        ("save", folder, root, "--step", 1, "--compress", "on"),
        ("restore", root, out, "--dtype", "bf16", "--no-sync"),
        ("inspect", root, "--norms"),
    ):
        assert 0 < peak_memory(*command, "--memory", "64MiB") < size / 4
    assert (out / "model.safetensors").stat().st_size > size / 2
    shutil.rmtree(out)


def test_a_large_file_goes_past_the_page_cache_unless_told_not_to_wait(cli, tmp_path, root):
    if subprocess.check_output(["stat", "-fc%T", tmp_path], text=True).strip() not in ("ext2/ext3", "xfs"):
        pytest.skip("this file system may have no direct writes")
    folder = make_folder(tmp_path / "in", {"large": noise(21 * MIB + 1)})
    cli("save", folder, root, "--step", 1)
    cached = []
    for out, options in ((tmp_path / "direct", []), (tmp_path / "cached", ["--no-sync"])):
        cli("restore", root, out, *options)
        cached.append(int(subprocess.check_output(["fincore", "-bno", "RES", out / "large"])) // MIB)
        assert snapshot(out) == snapshot(folder)
    assert cached[0] <= 2 < cached[1]
