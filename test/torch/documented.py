"""Runs the examples of docs/integrations.md and its pages as they stand, and kills them."""

import json
import os
import signal
import time

import pytest
import s3ckpt
from launching import launch
from outside import blocks


def run_example(word, root, **names):
    pages = ("docs/integrations.md", "docs/frameworks/lightning.md", "docs/frameworks/transformers.md")
    (source,) = (block for page in pages for block in blocks(page, "python") if word in block)
    assert len(source.splitlines()) < 10
    exec(source.replace("s3://bucket/run", root), names)
    return names


def steps_in(root):
    with s3ckpt.Root(root) as opened:
        return [item.step for item in opened.list() if item.state == "committed"]


def die_after(root, step):
    deadline = time.monotonic() + 60
    while steps_in(root) != [step - 200, step - 100, step]:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def _in_folder(_rank, folder, train, *arguments):
    folder.mkdir()
    os.chdir(folder)
    return train(*arguments)


def killed_and_resumed(train, root, tmp_path):
    """`train(root, die_at)` returns its first step and its final state. Each run has an empty folder."""
    with pytest.raises(AssertionError, match=r"exit codes \[-9\]"):
        launch(1, _in_folder, tmp_path / "killed", train, root, 450, backend=None)
    assert steps_in(root) == [200, 300, 400]
    [(first, resumed)] = launch(1, _in_folder, tmp_path / "resumed", train, root, None, backend=None)
    [(_, unbroken)] = launch(1, _in_folder, tmp_path / "whole", train, f"{root}-whole", None, backend=None)
    assert first == 401
    assert steps_in(root) == [800, 900, 1000]
    return resumed, unbroken


def listed(cli, root):
    return [item["name"] for item in json.loads(cli("ls", root, "--json").stdout)]
