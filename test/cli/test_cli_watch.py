"""Listing many runs, metrics, and what a save says of its limits."""

import re
import time

import pytest
from fault_proxy import FaultProxy, delay, error
from folders import MIB, data_files, make_folder, noise


def samples(text):
    """By name and labels. Every line must be of the text format, and come under its own name's type."""
    found, family = {}, None
    for line in text.split("\n")[:-1]:
        if typed := re.fullmatch(r"# TYPE (s3ckpt_\w+) gauge", line):
            family = typed[1]
        elif not line.startswith("# HELP s3ckpt_"):
            label = r'\w+="((?:[^"\\]|\\[\\"n])*)"'
            name, *labels, value = re.fullmatch(rf"(\w+)\{{{label}(?:,{label})?\}} (\S+)", line).groups()
            key = (name.removeprefix("s3ckpt_"), *filter(None, labels))
            assert name == family and key not in found
            found[key] = float(value)
    return found


def test_ls_hints_at_the_runs_below_and_lists_them(cli, cli_json, save_steps, bucket):
    top = f"s3://{bucket}"
    save_steps(f"{top}/a", 1, 2)
    save_steps(f"{top}/team/b c", 7)
    assert "add -r" in cli("ls", top).stderr
    urls = [f"{top}/a/1steps", f"{top}/a/2steps", f"{top}/team/b c/7steps"]
    assert [f"{row['root']}/{row['name']}" for row in cli_json("ls", "-r", top)] == urls
    assert [line.split("  ")[0] for line in cli("ls", "-r", f"{top}/").stdout.splitlines()] == ["NAME", *urls]
    assert "no checkpoints under" in cli("ls", "-r", f"{top}/mistyped").stderr


def test_a_run_whose_name_ends_in_a_space_is_listed_and_pruned(cli, names, save_steps, root):
    save_steps(f"{root}/run /", 1, 2)
    cli("prune", "-r", root, "--keep", 1)
    assert f"{root}/run /2steps " in cli("ls", "-r", root).stdout
    assert names(f"{root}/run /") == names(f"{root}/run /2steps") == ["2steps"]


def test_a_run_that_cannot_be_listed_does_not_hide_the_others(cli, save_steps, minio, bucket):
    top = f"s3://{bucket}"
    for run in "ab":
        save_steps(f"{top}/{run}", 1)
    with FaultProxy(minio.endpoint) as proxy:
        proxy.on("GetObject", error(403, "AccessDenied"), key="a/1steps", times=None)
        done = cli("ls", "-r", top, "--prometheus", "-", "--endpoint-url", proxy.endpoint, status=1)
    assert "1 of 2 runs" in done.stderr
    found = samples(done.stdout)
    assert [found["check_success", url] for url in (top, f"{top}/a", f"{top}/b")] == [0, 0, 1]
    assert found["latest_step", f"{top}/b", "{step}steps"] == 1


def test_metrics_give_the_latest_whole_checkpoint(cli, cli_json, save_steps, tmp_path):
    root, file = tmp_path / 'say "é"\\\n', tmp_path / "s3ckpt.prom"
    label = str(root).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    began = time.time()
    save_steps(f"{root}/", 90)
    save_steps(f"{root}/", 1, options=["--rewind"])
    save_steps(f"{root}/", 2, 3)
    data_files(root / "3steps")[0].unlink()
    rows = cli_json("ls", f"{root}/", "--prometheus", file)
    found = samples(file.read_text())
    assert found["latest_step", label, "{step}steps"] == 2
    assert began - 1 < found["latest_commit_timestamp_seconds", label, "{step}steps"] < time.time() + 1
    assert [found["checkpoints", label, state] for state in ("committed", "incomplete", "damaged")] == [
        3,
        0,
        1,
    ]
    assert found["stored_bytes", label] == sum(row["stored_bytes"] for row in rows)

    planned = samples(cli("prune", f"{root}/", "--keep", 1, "-n", "--prometheus", "-").stdout)
    assert planned["checkpoints", label, "committed"] == 3
    assert ("prune_freed_bytes", label) not in planned
    rows = cli_json("prune", f"{root}/", "--keep", 1, "--prometheus", file)
    found = samples(file.read_text())
    assert (found["checkpoints", label, "committed"], found["prune_deleted_checkpoints", label]) == (1, 2)
    assert found["prune_freed_bytes", label] == sum(row["freed_bytes"] for row in rows) > 0
    assert sorted(path.name for path in tmp_path.glob("s3ckpt*")) == ["s3ckpt.prom"]


def test_metrics_of_an_empty_root_and_wrong_places_for_them(cli, root, tmp_path):
    for command in (["ls"], ["ls", "-r"], ["prune", "-r"]):
        assert (
            samples(cli(*command, root, "--prometheus", "-").stdout)["checkpoints", str(root), "committed"]
            == 0
        )
    assert "cannot write the metrics" in cli("ls", root, "--prometheus", root / "no/file", status=1).stderr
    cli("ls", root, "--prometheus", "-", "--json", status=2)
    cli("prune", root, "--prometheus", "s3://bucket/metrics", status=2)
    (tmp_path / "link").symlink_to("target")
    cli("ls", root, "--prometheus", tmp_path / "link")
    assert samples((tmp_path / "target").read_text())["check_success", str(root)] == 1


@pytest.mark.parametrize(
    ("limit", "advice", "fault", "options"),
    [
        ("cap", "--limit-rate", None, ["--limit-rate", "2MiB"]),
        ("network", "compression", ("UploadPart", delay(3)), ["--compress", "off"]),
        ("throttling", "part_size", ("UploadPart", error(503, "SlowDown", {"retry-after": "3"})), []),
        ("commit", "round trips", ("CompleteMultipartUpload", delay(3)), []),
    ],
)
def test_a_save_says_what_limited_it(cli_json, minio, bucket, tmp_path, limit, advice, fault, options):
    folder = make_folder(tmp_path / "in", {"noise": noise(6 * MIB)})
    with FaultProxy(minio.endpoint) as proxy:
        if fault:
            proxy.on(*fault, times=2)
        where = ["--endpoint-url", proxy.endpoint, "--part-size", "5MiB"]
        report = cli_json("save", folder, f"s3://{bucket}", "--step", 1, *where, *options)
    assert report["limited_by"] == limit, report
    assert advice in report["advice"]
    assert sum(report["limits"].values()) == pytest.approx(report["seconds"], rel=0.05)


def test_compressing_on_one_thread_is_charged_to_the_processors(cli_json, root, tmp_path):
    text = noise(16 * MIB).translate(bytes(range(16)) * 16)
    folder = make_folder(tmp_path / "in", {"text": text})
    limits = cli_json("save", folder, root, "--step", 1, "--compress", "on", "--threads", 1)["limits"]
    assert limits["processors"] > 0 == limits["cap"] + limits["throttling"]
