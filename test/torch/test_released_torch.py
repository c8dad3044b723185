"""Against the released package: we resume from what it writes, and it from ours, or it asks for an upgrade.

The functions that take a rank run with either package.
"""

import os
import pickle

import pytest
import s3ckpt
import test_golden_torch as golden
import torch
import trees
from launching import launch
from s3ckpt.torch import Checkpointer, PerRank
from training import assert_same, local_view, new_state, train

pytestmark = pytest.mark.full

KINDS = ("ddp", "fsdp1", "fsdp2")
#: The keys of the trees that need nothing but an outline, which the release passes over.
READABLE = {"outline"}


def run(kind, seed):
    state = new_state(kind, seed)
    return state, state | {"random": PerRank(torch.default_generator), "more": golden.specimen(1 - seed)}


def save_runs(_rank, folder, compression="auto"):
    for kind in KINDS:
        state, whole = run(kind, 0)
        train(state, 2)
        with Checkpointer(f"{folder}/{kind}", compression=compression) as checkpoints:
            checkpoints.save(2, whole | {"step": 2})


def resume_runs(_rank, folder):
    for kind in KINDS:
        train(unbroken := run(kind, 0)[0], 2)
        state, whole = run(kind, 1)
        with Checkpointer(f"{folder}/{kind}") as checkpoints:
            assert checkpoints.resume(whole) == 2
        state["step"] = whole["step"]
        assert_same(golden.view(whole["more"]), golden.view(golden.specimen(1)))
        assert train(state, 2) == train(unbroken, 2)
        assert_same(local_view(state), local_view(unbroken))


def save_trees(rank, folder):
    for key, value in trees.specimen(1, rank).items():
        with Checkpointer(f"{folder}/{key}") as checkpoints:
            checkpoints.save(1, {key: 0})
            checkpoints.save(2, {key: value if key != "outline" else trees.specimen(1, 0)[key]})


def fall_back(_rank, folder):
    """What each of the trees gives a reader that would rewind past damage."""
    outcomes = {}
    for key in os.listdir(folder):
        with Checkpointer(f"{folder}/{key}") as checkpoints:
            try:
                checkpoints.restore(state := {key: None}, fallback=True)
                outcomes[key] = state[key]
            except s3ckpt.Error as error:
                outcomes[key] = f"{type(error).__name__}: {error}"
    return outcomes


LAUNCH = """
import pickle, sys, launching, s3ckpt, test_released_torch as cases
assert s3ckpt.__file__.startswith(sys.argv[1])
calls = zip(sys.argv[2::2], sys.argv[3::2])
results = [launching.launch(2, getattr(cases, name), folder) for name, folder in calls]
print(pickle.dumps(results).hex())
"""


def test_both_ways(released, tmp_path):
    launch(2, save_runs, tmp_path / "ours", "compatible")
    launch(trees.RANKS, save_trees, tmp_path / "trees")
    calls = ["resume_runs", tmp_path / "ours", "save_runs", tmp_path / "its", "fall_back", tmp_path / "trees"]
    path = os.pathsep.join([released.env["PYTHONPATH"], os.path.dirname(__file__)])
    done = released.python(LAUNCH, released.folder, *calls, env={"PYTHONPATH": path})
    launch(2, resume_runs, tmp_path / "its")

    for outcomes in pickle.loads(bytes.fromhex(done.stdout))[-1]:
        assert outcomes.keys() == trees.specimen(0, 0).keys()
        for key in outcomes.keys() - READABLE:
            assert outcomes[key].startswith("TooNewError") and "upgrade s3ckpt" in outcomes[key], key
        assert_same(outcomes["outline"]["columns"], trees.specimen(1, 0)["outline"].state["columns"])
        assert_same(outcomes["outline"]["window"], [torch.ones(2)])
