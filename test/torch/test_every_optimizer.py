"""Every optimizer in optimizer_zoo continues from a checkpoint bit for bit, but for those listed here."""

import collections
import re
import warnings

import pytest
import s3ckpt
import torch
from launching import launch
from outside import CHECKOUT
from s3ckpt.torch import Checkpointer
from training import assert_same

pytestmark = pytest.mark.full

#: Before there is any state, and then after the warm-ups, between two updates of a preconditioner.
SAVED_AT = (0, 13)
FURTHER_STEPS = 8
#: Each launch takes one part of the optimizers, to stay well within its time limit.
PARTS = 2

#: These fail without any checkpoint, with an error that holds these words.
NEED_A_GPU = {
    "torchao.CPUOffloadOptimizer": "only supports CUDA",
    "pytorch_optimizer.CPUOffloadOptimizer": "requires CUDA",
}
FAIL_IN_BF16 = {
    "bitsandbytes.PytorchLARS": "AssertionError",
    "pytorch_optimizer.Adai": "the weights are not finite",
    "pytorch_optimizer.LoRARite": "not implemented for 'BFloat16'",
    "pytorch_optimizer.TRAC": "expected both vectors to have same dtype",
}
#: Their state holds objects of these classes. They are refused, and exact with allow_pickle=True.
NEED_PICKLE = {
    "pytorch_optimizer.APOLLO": "GaLoreProjector",
    "pytorch_optimizer.Conda": "GaLoreProjector",
    "pytorch_optimizer.Fira": "GaLoreProjector",
    "pytorch_optimizer.GaLore": "GaLoreProjector",
    "pytorch_optimizer.ScalableShampoo": "PreConditioner",
}


def unbroken_run(zoo, name, kind, dtype):
    state = zoo.new_state(name, kind, dtype, seed=0)
    history = [zoo.train_one_step(state) for _ in range(SAVED_AT[-1] + FURTHER_STEPS)]
    assert all(weight.isfinite().all() for weight in history[-1]), "the weights are not finite"
    assert not all(map(torch.equal, history[-1], history[SAVED_AT[-1] - 1])), "the weights do not move"
    return history


def check_resumption(zoo, name, kind, dtype, unbroken, root, allow_pickle):
    with Checkpointer(root, allow_pickle=allow_pickle) as checkpoints:
        state = zoo.new_state(name, kind, dtype, seed=0)
        for step in range(SAVED_AT[-1] + 1):
            if step in SAVED_AT:
                checkpoints.save(step, state, blocking=True)
            assert_same(zoo.train_one_step(state), unbroken[step], f"step {step + 1} of the run that saves")
        for saved in SAVED_AT:
            fresh = zoo.new_state(name, kind, dtype, seed=1)
            checkpoints.restore(fresh, saved)
            for step in range(saved, saved + FURTHER_STEPS):
                assert_same(zoo.train_one_step(fresh), unbroken[step], f"step {step + 1}, resumed at {saved}")


def outcome_of(zoo, name, kind, dtype, folder):
    """What happened, and the error that went with it."""
    try:
        unbroken = unbroken_run(zoo, name, kind, dtype)
    except Exception as error:
        return "does not run", repr(error).replace("\\", "")
    try:
        try:
            check_resumption(zoo, name, kind, dtype, unbroken, folder / name, allow_pickle=False)
        except s3ckpt.UnsupportedError as error:
            check_resumption(zoo, name, kind, dtype, unbroken, folder / f"{name}-pickled", allow_pickle=True)
            return "needs pickle", str(error)
    except Exception as error:
        return "fails", repr(error)[:400]
    return "exact", ""


def sweep(_rank, dtype, part, folder):
    import optimizer_zoo as zoo  # Its packages take seconds to import, and patch PyTorch.

    warnings.simplefilter("ignore")
    found = list(zoo.discover().items())
    return {name: outcome_of(zoo, name, kind, dtype, folder) for name, kind in found[part::PARTS]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_every_optimizer_continues_as_an_unbroken_run_does(dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    outcomes = {}
    for part in range(PARTS):
        outcomes |= launch(1, sweep, dtype, part, tmp_path)[0]

    broken = NEED_A_GPU | (FAIL_IN_BF16 if dtype == torch.bfloat16 else {})
    expected = {name: ("needs pickle", words) for name, words in NEED_PICKLE.items()}
    expected |= {name: ("does not run", words) for name, words in broken.items()}
    assert expected.keys() <= outcomes.keys()
    surprises = []
    for name, (outcome, error) in outcomes.items():
        wanted, words = expected.get(name, ("exact", ""))
        if outcome != wanted or words not in error:
            surprises.append(f"{name} ({wanted}?): {outcome} {error}")
    assert not surprises, "\n".join(surprises)

    section = (CHECKOUT / "docs/pytorch.md").read_text().split("## Optimizers\n")[1].split("\n## ")[0]
    assert all(f"`{name.partition('.')[2]}`" in section for name in expected)
    if dtype == torch.float32:
        found = collections.Counter(name.partition(".")[0] for name in outcomes)
        exact = found - collections.Counter(name.partition(".")[0] for name in expected)
        rows = re.findall(r"^\| `(\w+).* \| (\d+) \| (\d+) \|$", section, re.MULTILINE)
        assert rows == [(package, str(found[package]), str(exact[package])) for package in found]
