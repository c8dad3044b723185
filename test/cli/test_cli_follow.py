"""`s3ckpt follow` keeps a folder at the latest checkpoint."""

import json
import os
import signal

import pytest
from folders import MIB, make_folder, make_model, snapshot

QUICKLY = ("--poll", "0.02s")


def test_it_follows_a_run_and_fetches_only_what_changed(cli, start, bucket, tmp_path, out):
    root, model = f"s3://{bucket}/run", make_model(tmp_path / "model", rows=1024)
    follower = start("follow", root, out, "--json", "--until", 4, *QUICKLY)
    earlier = []
    for step in (1, 2, 3, 4):
        make_folder(model, {f"note{step}": b"new", "config.json": b'{"step": %d}' % step})
        (model / f"note{step - 1}").unlink(missing_ok=True)
        cli("save", model, root, "--step", step, "--incremental", "--keep", 1)
        result = json.loads(follower.stdout.readline())
        assert (result["step"], result["path"]) == (step, str(out.resolve()))
        assert (result["fetched_bytes"] > MIB) == (step == 1)
        assert snapshot(out) == snapshot(model)
        # A reader that followed the link before the change still has all of its version.
        assert not earlier or snapshot(earlier[-1][0]) == earlier[-1][1]
        earlier.append((out.resolve(), snapshot(out)))
    assert follower.wait(60) == 0
    assert sorted(os.listdir(tmp_path / ".out.s3ckpt")) == ["3", "4", "lock"]


def test_the_command_gets_names_as_text_and_may_fail(cli, model, root, tmp_path):
    out, template = tmp_path / "a b/$(exit)", "x{step}"
    cli("save", model, root, "--step", 7, "--template", template)
    script = 'echo "$S3CKPT_STEP $S3CKPT_NAME"; ls "$S3CKPT_DIR"; exit 3'
    for _ in ("the first time", "again, over its own link"):
        done = cli(
            "follow", root, f"{out}/", "--until=latest", "-q", "--select=config.json", "--exec", script
        )
        assert done.stdout == "7 x7\nconfig.json\n"
        assert "exited with status 3" in done.stderr
        assert os.listdir(out) == ["config.json"]


def test_it_waits_alone_and_ends_on_a_signal(cli, start, save_steps, root, out):
    out.mkdir()
    save_steps(root, 1)
    follower = start("follow", root, out, *QUICKLY)
    assert "is now 1steps" in follower.stdout.readline()
    assert "another follower" in cli("follow", root, out, status=1).stderr
    follower.terminate()
    assert follower.wait(60) == -signal.SIGTERM
    assert (out / "config.json").exists()
    cli("follow", root, out, "--idle", "0.1s")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["root", "model"], 1, "in the way"),
        (["root", "model/config.json"], 1, "in the way"),
        (["root", "."], 2, "a name of its own"),
        (["root", "s3://bucket/out"], 2, "local path"),
        (["root", "out", "--select", "nothing"], 1, "no entry matches"),
        (["absent", "out", "--idle", "0.1s"], 3, "no checkpoint came"),
    ],
)
def test_what_cannot_work_is_refused(cli, save_steps, model, root, tmp_path, arguments, status, words):
    save_steps(root, 1)
    before = snapshot(model)
    assert words in cli("follow", *arguments, status=status, cwd=tmp_path).stderr
    assert snapshot(model) == before
    assert not (tmp_path / "out").exists()
