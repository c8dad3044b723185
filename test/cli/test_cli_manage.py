"""ls, prune, pin, rm, verify, inspect, doctor and bench."""

import os
import pty
import shutil

import numpy as np
import pytest
from folders import data_files, flip_byte, make_folder, safetensors_bytes, snapshot, stored
from safetensors.numpy import save


def steps(*numbers):
    return [f"{number}steps" for number in numbers]


def test_ls_tells_the_three_states_oldest_first(cli, cli_json, save_steps, root):
    assert cli_json("ls", root) == []
    save_steps(root, 9, 10, 100, options=["--set", "loss=.5", "--set", "tag=v1", "--metadata", '{"a": [1]}'])
    data_files(root / "10steps")[0].unlink()
    next((root / "100steps").glob("manifest*")).unlink()
    items = cli_json("ls", root)
    assert [(item["name"], item["step"], item["state"]) for item in items] == [
        ("9steps", 9, "committed"),
        ("10steps", 10, "damaged"),
        ("100steps", 100, "incomplete"),
    ]
    assert items[0]["metadata"] == {"a": [1], "loss": 0.5, "tag": "v1"}
    assert items[0]["bytes"] > 64 * 4096
    assert [line.split()[:3] for line in cli("ls", root).stdout.splitlines()[1:]] == [
        [item["name"], str(item["step"]), item["state"]] for item in items
    ]


def test_one_series_is_used_whatever_its_template(cli, cli_json, names, save_steps, root, out):
    save_steps(root, 1, options=["--template", "llama-{step}"])
    save_steps(root, 2, 3)
    cli("prune", root, "--keep", 2)
    assert names(root) == ["llama-2", "llama-3"]
    assert cli_json("restore", root, out, "--step", 2)["name"] == "llama-2"


def test_with_several_series_it_asks_which(cli, names, save_steps, model, root, out):
    save_steps(root, 1, 2)
    save_steps(root, 1, 2, options=["--template", "step-{step}"])
    for command in (["restore", root, out], ["prune", root, "--keep", 1], ["save", model, root, "--step", 3]):
        asked = cli(*command, status=2).stderr
        assert "--template '{step}steps'" in asked
        assert "--template 'step-{step}'" in asked
    cli("verify", root / "step-1")
    assert names(root / "step-1") == ["step-1"]
    cli("prune", root, "--keep", 1, "--template", "step-{step}")
    assert sorted(names(root)) == ["1steps", "2steps", "step-2"]


def test_a_root_with_no_latest_offers_its_named_checkpoint(cli, model, root, out):
    cli("save", model, root, "--name", "final")
    assert "--name 'final'" in cli("restore", root, out, status=3).stderr


def test_a_dry_run_prints_the_table_of_the_real_one(cli, names, model, root):
    for step, loss in {100: 3, 150: 1, 200: 2, 250: 4, 300: 5, 350: 6}.items():
        cli("save", model, root, "--step", step, "--set", f"loss={loss}")
    cli("save", model, root, "--name", "final")
    cli("pin", root, "--step", 250)
    before = snapshot(root)
    rules = ["--keep", 1, "--keep-every", 200, "--keep-best", 1, "--metric", "loss"]
    table = cli("prune", root, *rules, "--dry-run").stdout
    assert snapshot(root) == before
    assert cli("prune", root, *rules).stdout == table
    rows = {line.split()[0]: line for line in table.splitlines()}
    assert [name for name in steps(100, 150, 200, 250, 300, 350) if " delete " in rows[name]] == steps(
        100, 300
    )
    assert "pinned" in rows["250steps"]
    assert "loss" in rows["150steps"]
    assert sorted(names(root)) == [*steps(150, 200, 250, 350), "final"]


def test_freed_bytes_are_those_of_the_deleted_objects(cli_json, save_steps, root):
    save_steps(root, 1, 2)
    size = sum(path.stat().st_size for path in (root / "1steps").rglob("*") if path.is_file())
    assert not any(row["deleted"] for row in cli_json("prune", root, "--keep", 1, "--keep-within", "1d 12h"))
    rows = cli_json("prune", root, "--keep", 1)
    assert [(row["name"], row["deleted"], row["freed_bytes"]) for row in rows] == [
        ("1steps", True, size),
        ("2steps", False, 0),
    ]


def test_grace_zero_sweeps_at_once(cli, names, save_steps, root):
    save_steps(root, 1, 2)
    next((root / "2steps").glob("manifest*")).unlink()
    cli("prune", root, "--keep", 1, "--grace", "7d")
    assert names(root) == steps(1, 2)
    cli("prune", root, "--keep", 1, "--grace", 0)
    assert names(root) == steps(1)


def test_recursive_goes_on_past_a_run_that_it_cannot_prune(cli, names, save_steps, bucket):
    top = f"s3://{bucket}/team"
    save_steps(f"{top}/a-mixed", 1, 2)
    save_steps(f"{top}/a-mixed", 1, options=["--template", "x{step}"])
    save_steps(f"{top}/b/deep", 1, 2, options=["--template", "step-{step}"])
    save_steps(f"{top}2", 1, 2)
    assert "1 of 2 runs" in cli("prune", top, "--recursive", "--keep", 1, status=1).stderr
    assert [len(names(url)) for url in (f"{top}/a-mixed", f"{top}/b/deep", f"{top}2")] == [3, 1, 2]


@pytest.mark.real_s3
def test_a_versioned_bucket_is_told_that_nothing_is_freed(cli, minio, bucket, save_steps):
    minio.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    save_steps(f"s3://{bucket}", 1, 2)
    assert cli("prune", f"s3://{bucket}", "--keep", 1).stderr.count("lifecycle") == 1


def test_rewind_makes_a_lower_step_the_latest(cli, cli_json, save_steps, model, root):
    save_steps(root, 1100)
    assert "warning" in cli("save", model, root, "--step", 500).stderr
    assert cli_json("verify", root)["step"] == 1100
    save_steps(root, 600, options=["--rewind"])
    assert cli_json("verify", root)["step"] == 600


def test_a_pin_holds_until_it_is_taken_off(cli, cli_json, names, save_steps, root):
    save_steps(root, 1, 2, 3)
    assert cli_json("pin", root, "--step", "latest") == {"name": "3steps", "pinned": True}
    cli("pin", root / "2steps")
    assert "pinned" in cli("rm", root, "--step", 2, "--yes", status=1).stderr
    cli("unpin", root, "--step", 3)
    assert "2steps is pinned" in cli("rm", root, "--after", 0, "--yes", status=1).stderr
    assert [item["pinned"] for item in cli_json("ls", root)] == [False, True, False]
    cli("unpin", root, "--name", "2steps")
    cli("prune", root, "--keep", 1)
    assert names(root) == steps(3)


@pytest.mark.parametrize(
    ("answer", "status", "left"), [("y\n", 0, [9]), ("\n", 1, [9, 10, 100]), ("\x04", 1, [9, 10, 100])]
)
def test_rm_asks_first(cli, names, save_steps, model, root, answer, status, left):
    save_steps(root, 9, 10, 100)
    cli("save", model, root, "--name", "final")
    shutil.copytree(root / "100steps", root / "100steps.backup")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer.encode())
    assert "Delete 2 checkpoints" in cli("rm", root, "--after", 9, stdin=terminal, status=status).stderr
    os.close(keyboard)
    os.close(terminal)
    assert set(names(root)) == {*steps(*left), "final", "100steps.backup"}


def test_verify_names_the_damaged_object_and_its_tensors(cli, cli_json, save_steps, root):
    save_steps(root, 1, 2, 3)
    assert cli_json("verify", root)["ok"]
    data = data_files(root / "1steps")[0]
    flip_byte(data, 100_000)
    cli("verify", root, "--step", 1, "--quick")
    (damage,) = cli_json("verify", root, "--step", 1, status=1)["damaged"]
    assert damage["key"].endswith(str(data.relative_to(root)))
    assert "wte" in damage["entries"]
    assert "  wte\n" in cli("verify", root, "--step", 1, status=1).stdout

    os.truncate(data_files(root / "2steps")[0], 10)
    assert not cli_json("verify", root, "--step", 2, "--quick", status=1)["ok"]
    flip_byte(next(root.glob("3steps/*/catalog*")), 20)
    assert "catalog" in str(cli_json("verify", root, status=1)["damaged"])
    cli("rm", root / "3steps", "--yes")


def test_inspect_shows_the_tree_and_the_sharding(cli, cli_json, save_sample, root):
    assert save_sample(root)
    result = cli_json("inspect", root, "--boxes")
    entries = {entry["name"]: entry for entry in result["entries"]}
    assert (result["world_size"], entries["seed"]["per_rank"], entries["epoch"]["kind"]) == (2, True, "value")
    assert 0 < result["upload_seconds"]["min"] <= result["upload_seconds"]["max"]
    assert entries["model/layer.weight"]["boxes"] == [
        {"rank": r, "offset": [0, 5 * r], "extent": [6, 5]} for r in (0, 1)
    ]
    lines = (
        cli("inspect", root, "--select", "optimizer", "--select", "model/l*")
        .stdout.split("SHARDING\n")[1]
        .splitlines()
    )
    assert [line[:14].rstrip() for line in lines] == [
        "model/",
        "  layer.weight",
        "optimizer/",
        "  state/",
        "    #0/",
        "      exp_avg",
        "      step",
    ]
    assert "[6, 10]" in lines[1]
    assert lines[1].endswith("2 boxes along [1]")


def test_norms_match_numpy(cli, cli_json, tmp_path, root):
    values = np.random.default_rng(0).standard_normal(700_000) * 100
    tensors = {
        str(kind): values.astype(kind) for kind in map(np.dtype, ["f8", "f4", "f2", "i8", "i4", "i2", "?"])
    }
    tensors |= {
        "broken": np.array([3, np.nan, 4, np.inf, -np.inf], "f4"),
        "complex": np.array([3 - 4j], "c8"),
    }
    packed = safetensors_bytes({"bf16": ("BF16", [2], b"\x40\x40\x80\xc0"), "f4": ("F4", [2], b"\xe5")})
    cli(
        "save",
        make_folder(tmp_path / "in", {"a.safetensors": save(tensors), "b.safetensors": packed}),
        root,
        "--step",
        1,
    )
    found = {
        e["name"]: (e["norm"], e["sum"], e["nans"], e["infinities"])
        for e in cli_json("inspect", root, "--norms")["entries"]
    }
    assert found.pop("broken") == (5, 7, 1, 2)
    assert found.pop("complex") == found.pop("bf16") == found.pop("f4") == (5, -1, 0, 0)
    for name, norms in found.items():
        wide = tensors[name].astype("f8")
        assert norms == pytest.approx((np.linalg.norm(wide), wide.sum(), 0, 0), rel=1e-10)
    assert cli("inspect", root, "--norms", "--select", "broken").stdout.split()[-4:] == ["5", "7", "1", "2"]


def test_doctor_reports_each_check_and_cleans_up(cli, cli_json, minio, bucket):
    checks = cli_json("doctor", f"s3://{bucket}/run")
    assert {"ok"} <= {check["verdict"] for check in checks} <= {"ok", "warning"}
    assert stored(minio, bucket) == {}
    assert "failed " in cli("doctor", "s3://not-made/run", status=1).stdout


def test_bench_measures_and_leaves_the_root_as_it_was(cli, cli_json, minio, bucket, save_steps):
    save_steps(f"s3://{bucket}", 1)
    before = stored(minio, bucket)
    results = {
        row["compress"]: row for row in cli_json("bench", f"s3://{bucket}", "--size", "4MiB", "--runs", 2)
    }
    assert results["on"]["stored_bytes"] < 0.75 * results["off"]["stored_bytes"]
    for row in results.values():
        for rates in (row["save_bytes_per_second"], row["restore_bytes_per_second"]):
            assert 0 < rates["min"] <= rates["median"] <= rates["max"]
    assert "\nauto " in cli("bench", f"s3://{bucket}", "--size", "1.5MB", "--compress", "auto").stdout
    assert stored(minio, bucket) == before
