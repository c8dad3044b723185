"""The policy that saves record, and prunes that apply it or warn of it."""

import json
import shutil

import pytest
import tampering
from folders import snapshot

BEST = ["--keep", 2, "--keep-best", 1, "--metric", "loss"]


def manifest_of(folder):
    return next(folder.glob("manifest*"))


@pytest.fixture
def save(cli, tmp_path):
    """Saves steps with these losses. Only the last save has the rules, and pins hold its own prune back."""
    (tmp_path / "file").write_text("data")

    def run(root, losses, *rules, template=()):
        *earlier, last = losses
        for step in earlier:
            cli("save", tmp_path / "file", root, "--step", step, "--set", f"loss={losses[step]}", *template)
            cli("pin", root, "--step", step, *template)
        cli(
            "save",
            tmp_path / "file",
            root,
            "--step",
            last,
            "--set",
            f"loss={losses[last]}",
            *rules,
            *template,
        )
        for step in earlier:
            cli("unpin", root, "--step", step, *template)

    return run


def test_a_prune_with_no_rule_applies_each_runs_own(cli, cli_json, names, save, bucket):
    top = f"s3://{bucket}"
    save(f"{top}/best", {1: 5, 2: 1, 3: 4, 4: 3, 5: 2}, *BEST)
    save(f"{top}/team/every", {10: 1, 15: 1, 25: 1}, "--keep", 1, "--keep-every", 10)
    save(f"{top}/none", {1: 1, 2: 1})
    done = cli("prune", "-r", top, "-q")
    assert names(f"{top}/best") == ["2steps", "4steps", "5steps"]
    assert names(f"{top}/team/every") == ["10steps", "25steps"]
    assert names(f"{top}/none") == ["1steps", "2steps"]
    (warning,) = done.stderr.splitlines()
    assert f"warning: {top}/none is left alone" in warning
    recorded = {"keep": 2, "keep_best": 1, "metric": "loss", "maximize": False}
    assert [item["policy"] for item in cli_json("ls", f"{top}/best")] == [None, None, recorded]
    assert '"keep_best": 1' in cli("inspect", f"{top}/best").stdout


def test_the_policy_is_that_of_the_latest_checkpoint_with_one(cli, cli_json, names, save, root, tmp_path):
    save(root, {100: 1}, "--keep", 9)
    save(root, {7: 1}, "--keep", 3, "--rewind")
    save(root, {8: 1, 9: 1, 10: 1})
    shutil.copytree(root / "100steps", root / "200steps")
    cli("save", tmp_path / "file", root, "--name", "final", "--keep", 20)
    before = snapshot(root)
    planned = cli_json("prune", root, "--dry-run")
    assert snapshot(root) == before
    assert cli_json("prune", root) == planned
    assert sorted(names(root)) == ["10steps", "200steps", "8steps", "9steps", "final"]


def test_each_series_of_a_root_has_its_own(cli, cli_json, names, save, root):
    save(root, {1: 1, 2: 1, 3: 1}, "--keep", 2, template=["--template", "a{step}"])
    save(root, {1: 1, 2: 1}, "--keep", 1, template=["--template", "b{step}"])
    rows = cli_json("prune", root)
    assert sorted((row["name"], row["deleted"]) for row in rows) == [
        ("a1", True),
        ("a2", False),
        ("a3", False),
        ("b1", True),
        ("b2", False),
    ]
    assert sorted(names(root)) == ["a2", "a3", "b2"]


def test_explicit_rules_apply_and_warn_of_what_the_policy_would_keep(cli, names, save, root):
    losses = {1: 5, 2: 1, 3: 4, 4: 3, 5: 2}
    save(root, losses, *BEST)
    assert cli("prune", root, "--keep", 4).stderr == ""
    worst = cli("prune", root, "--keep", 1, "--keep-best", 1, "--metric", "loss", "--maximize").stderr
    assert f"do not keep 2steps, 4steps in {root}, which the policy recorded in 5steps would keep" in worst
    assert names(root) == ["3steps", "5steps"]


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: {"policy": policy | {"keep_monthly": 12}},
        lambda policy: {"policy": policy | {"keep": 0}},
        lambda policy: {"policy": "newest"},
        lambda policy: {"format": 2},
    ],
    ids=["a new rule", "a bad value", "no object", "a new format"],
)
def test_a_policy_that_cannot_be_read_hides_earlier_ones(cli, save, root, change):
    save(root, {1: 1, 2: 1, 3: 1}, "--keep", 1)
    save(root, {4: 1}, "--keep", 9)
    manifest = manifest_of(root / "4steps")
    tampering.change(manifest, **change(json.loads(manifest.read_text())["policy"]))
    before = snapshot(root)
    assert "cannot read the policy of 4steps" in cli("prune", root).stderr
    assert snapshot(root) == before


def test_a_trainers_short_grace_does_not_let_a_job_sweep_its_save_in_flight(cli, names, save, root):
    save(root, {1: 1}, "--keep", 1, "--grace", 0)
    save(root, {2: 1})
    manifest_of(root / "2steps").unlink()
    cli("prune", root)
    assert names(root) == ["1steps", "2steps"]
    cli("prune", root, "--grace", 0)
    assert names(root) == ["1steps"]


@pytest.mark.parametrize("options", [[], ["-q"], ["--json"], ["--keep", 1], ["-r"], ["-r", "-q"]])
def test_a_root_that_holds_nothing_is_warned_of(cli, bucket, root, options):
    for url in (f"s3://{bucket}/mistyped", root):
        assert "warning: there are no checkpoints" in cli("prune", url, *options).stderr


def test_the_released_pruner_and_reader_ignore_the_policy(released, names, save, root, out):
    save(root, {1: 1, 2: 1}, *BEST, "--compress", "compatible")
    released.cli("restore", root, out)
    released.cli("prune", root, "--keep", 1)
    assert names(root) == ["2steps"]
