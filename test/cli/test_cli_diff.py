"""Comparing two checkpoints. test/ranks compares ones that were sharded differently."""

import numpy as np
import pytest
from folders import MIB, data_files, flip_byte, make_folder, safetensors_bytes
from safetensors.numpy import save_file


@pytest.fixture
def save(cli, root, tmp_path):
    def run(step, tensors, files=None, *options):
        folder = make_folder(tmp_path / f"in{step}", files or {"note": b"the same"})
        save_file(tensors, folder / "model.safetensors")
        cli("save", folder, root, "--step", step, *options)
        return root / f"{step}steps"

    return run


def test_it_names_what_was_added_removed_and_changed(cli, cli_json, save):
    ones = np.ones((2, 3), np.float32)
    same = {"same": ones * np.nan, "empty": ones[:0], "scalar": np.array(1.5)}
    a = save(1, same | {"gone": ones, "shape": ones, "type": ones, "zero": ones * 0}, {"note": b"one"})
    b = save(
        2,
        same | {"new": ones, "shape": ones.reshape(3, 2), "type": ones.view(np.int32), "zero": ones * -0.0},
        {"note": b"two"},
    )
    rows = cli_json("diff", a, b, status=1)
    changed = dict.fromkeys(["note", "shape", "type", "zero"], "changed")
    assert {row["name"]: row["change"] for row in rows} == changed | {"gone": "removed", "new": "added"}
    assert [row["after"]["shape"] for row in rows if row["name"] == "shape"] == [[3, 2]]
    shown = cli("diff", a, b, status=1).stdout
    assert "f32 [2, 3] -> f32 [3, 2]" in shown
    assert "6 differences, in 10 entries" in shown  # One is the mode of the safetensors file.
    assert cli("diff", a, b, "-q", status=1).stdout == ""
    assert "are equal" in cli("diff", a, b, "--select", "s*", "--exclude", "shape").stdout
    assert "no entry is chosen" in cli("diff", a, b, "--select", "mistyped", status=2).stderr
    assert cli_json("diff", a.parent, b) == cli_json("diff", a.parent, a.parent, "--step", 1) == []


def test_a_mode_and_an_empty_folder_are_differences(cli, cli_json, root, tmp_path):
    folder = make_folder(tmp_path / "in", {"run.sh": b"true", "note": b"text"})
    cli("save", folder, root, "--step", 1)
    (folder / "run.sh").chmod(0o755)
    (folder / "logs").mkdir()
    cli("save", folder, root, "--step", 2)
    steps = root / "1steps", root / "2steps"
    added = {row["name"] for row in cli_json("diff", *steps, status=1)}
    assert added == {".s3ckpt/executable/run.sh", ".s3ckpt/folder/logs"}
    assert cli_json("diff", *steps, "--select", "note") == []
    assert cli_json("diff", *steps, "--exclude", "run.sh", "--exclude", "logs") == []


@pytest.mark.parametrize(("mode", "attribute"), [(0o600, "private"), (0o640, "group-only")])
def test_who_may_read_a_file_is_a_difference(cli, cli_json, root, tmp_path, mode, attribute):
    folder = make_folder(tmp_path / "in", {"note": b"text"})
    for step, permissions in enumerate([0o644, mode]):
        (folder / "note").chmod(permissions)
        cli("save", folder, root, "--step", step)
    (row,) = cli_json("diff", root / "0steps", root / "1steps", status=1)
    assert (row["change"], row["name"]) == ("added", f".s3ckpt/{attribute}/note")


@pytest.mark.parametrize("place", [0, MIB - 1, MIB, -1])
def test_one_bit_in_any_window_is_found(cli_json, save, place):
    weights = np.random.default_rng(0).standard_normal((2300, 1001), np.float32)
    a = save(1, {"w": weights, "z": np.arange(3)})
    weights.reshape(-1).view(np.uint32)[place] ^= 1
    b = save(2, {"w": weights, "z": np.arange(3)}, None, "--compress", "off")
    assert [row["name"] for row in cli_json("diff", a, b, "--memory", "4MiB", status=1)] == ["w"]
    (row,) = cli_json("diff", a, b, "--memory", "4MiB", "--norms", status=1)
    assert (row["differing"], row["elements"]) == (1, weights.size)


def test_the_amounts_are_numpys(cli, cli_json, save):
    random = np.random.default_rng(0)
    old = random.standard_normal((1500, 1000), np.float32)
    new = np.where(random.random(old.shape) < 0.1, old * np.float32(1.01), old)
    before = {"moved": old, "cast": old, "broken": np.ones(4)}
    after = {"moved": new, "cast": old.astype(np.float16), "broken": np.array([1, np.nan, 1, 1])}
    a, b = save(1, before), save(2, after)
    rows = {row["name"]: row for row in cli_json("diff", a, b, "--norms", "--memory", "4MiB", status=1)}
    for name in ("moved", "cast"):
        change = after[name].astype(np.float64) - old
        norm = np.linalg.norm(change)
        wanted = [np.count_nonzero(change), abs(change).max(), norm, norm / np.linalg.norm(old.astype(float))]
        found = [rows[name][field] for field in ("differing", "largest", "norm", "relative_norm")]
        assert found == pytest.approx(wanted, rel=1e-9)
    assert (rows["broken"]["differing"], rows["broken"]["largest"]) == (1, None)
    assert "1 of 4" in cli("diff", a, b, "--norms", "--select", "broken", status=1).stdout


def test_complex_numbers_are_measured_but_not_against_real_ones(cli, cli_json, root, tmp_path):
    def values(*numbers):
        return np.array(numbers, np.float32).tobytes()

    before = {"c": ("C64", [1], values(1, 1)), "r": ("F32", [1], values(1))}
    after = {"c": ("C64", [1], values(4, 5)), "r": ("C64", [1], values(1, 0))}
    for step, tensors in enumerate([before, after]):
        folder = make_folder(tmp_path / "in", {"model.safetensors": safetensors_bytes(tensors)})
        cli("save", folder, root, "--step", step)
    rows = cli_json("diff", root / "0steps", root, "--norms", status=1)
    assert [(row.get("differing"), row.get("norm")) for row in rows] == [(1, 5), (None, None)]


def test_trouble_is_neither_equal_nor_different(cli, save, root):
    a, b = (save(step, {"w": np.arange(1000.0)}) for step in (1, 2))
    cli("diff", a, root / "3steps", status=3)
    cli("diff", root / "3steps", a, status=3)
    assert "'modle/*'" in cli("diff", a, b, "--select", "w", "--select", "modle/*", status=2).stderr
    flip_byte(data_files(b)[0], data_files(b)[0].stat().st_size // 2)
    done = cli("diff", a, b, "--json", status=2)
    assert (done.stdout, "damaged" in done.stderr) == ("", True)
