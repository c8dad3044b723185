"""The golden checkpoints of a Checkpointer. `PYTHONPATH=python python FILE ROOT` adds one of a new format."""

import collections
import io
import math
import sys
from pathlib import Path

import numpy
import pytest
import torch
import trees
from launching import launch
from s3ckpt.torch import Checkpointer, PerRank
from training import assert_same

GOLDEN = sorted(Path(__file__).resolve().parents[1].glob("golden/torch-*"))
TREES = GOLDEN[0].with_name("trees-1")


def specimen(value):
    """What it gives for 1 may never change."""
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=value / 8)
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, value / 2)
        moments = {key: torch.full_like(parameter, value / 4) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(3.0 * value)} | moments
    plain = [None, True, 1.0, -math.inf, 2**70, "\0", b"\xff", bytearray(b"a"), 1j, (1,), {2}, frozenset({3})]
    plain += [{4: 5}, collections.OrderedDict(a=1), collections.Counter([6]), numpy.float32(7)]
    plain += [torch.Size([8]), torch.bfloat16, torch.device("cpu")]
    return {
        "model": model,
        "optimizer": optimizer,
        "plain": plain * value,
        "file": io.BytesIO(b"x" * value),
        "nested": [(torch.full((2,), value), {}), {7: torch.tensor(float(value))}],
        "own": PerRank(value),
    }


def view(state):
    optimizer = state["optimizer"].state_dict()
    settings = {key: optimizer["param_groups"][0][key] for key in ("lr", "betas", "params")}
    others = [state["plain"], state["file"].getvalue(), state["nested"], state["own"].value]
    return [state["model"].state_dict(), optimizer["state"], settings, *others]


@pytest.mark.parametrize("root", GOLDEN, ids=lambda path: path.name)
def test_it_restores(root):
    state = specimen(0)
    with Checkpointer(root) as checkpoints:
        assert checkpoints.resume(state) == 1
    assert_same(view(state), view(specimen(1)))


def restore_trees(rank):
    state = trees.specimen(0, rank)
    with Checkpointer(TREES) as checkpoints:
        assert checkpoints.resume(state) == 1
    assert_same(trees.view(state), trees.view(trees.specimen(1, rank)))


def test_trees_restore_on_the_ranks_that_saved_them_and_on_one():
    launch(trees.RANKS, restore_trees)
    restore_trees(0)
    with Checkpointer(TREES) as checkpoints:
        assert checkpoints.read(1, ["forms"], rank=1) == {"forms": b"text"}
        assert checkpoints.read(1, ["subclass"])["subclass"].codes.tolist() == [[1, 1], [1, 1]]


if __name__ == "__main__":
    with Checkpointer(sys.argv[1]) as saving:
        saving.save(1, specimen(1))
