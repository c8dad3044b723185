"""An incremental run, as test/golden/incremental-1 holds it. What `tensors` gives may never change."""

import contextlib
import shutil
import sys
from pathlib import Path

import numpy as np
import s3ckpt
from specimens import noise
from weights import FORMS, weights

RANKS, STEPS = 2, (1, 2, 3, 4)
DRIFTING = ("bf16", "f32", "f16", "f8_e4m3")


def drifted(name, step):
    """At each step after the first, about one element in a hundred moves, most of them by one unit."""
    elements = weights(name)[:8192]
    for each in range(2, step + 1):
        dice = np.frombuffer(noise(f"{name} {each}", 2 * len(elements)), "<u2").astype(np.int64)
        moves = np.where(dice < 100, dice - 50, np.where(dice < 650, dice % 2 * 2 - 1, 0))
        elements = (elements + moves).astype(elements.dtype)
    return elements


def tensors(step):
    """Each tensor's dtype and elements."""
    return {
        **{name: (FORMS[name][0], drifted(name, step)) for name in DRIFTING},
        "frozen": ("i64", np.frombuffer(noise("frozen", 8000), "<i8")),
        "rests after 2": ("bf16", drifted("bf16", min(step, 2))[::-1].copy()),
        "thaws at 3": ("u8", np.frombuffer(noise(f"thaws {step >= 3}", 600), "u1")),
        "dense": ("f32", np.frombuffer(noise(f"dense {step}", 2048), "<u4")),
        "zeros": ("f32", np.zeros(1000, "<u4")),
    }


def state_of(held, rank=0, ranks=1):
    state = s3ckpt.State()
    for name, (dtype, whole) in held.items():
        start, end = (len(whole) * each // ranks for each in (rank, rank + 1))
        box = {"offset": [start], "extent": [end - start]}
        state.add_tensor(name, whole[start:].ctypes.data, dtype, whole.shape, owner=whole, **box)
    return state


@contextlib.contextmanager
def launch(root, ranks=1, **options):
    """Gives a function that saves a step on every rank, and returns their reports. It has their `roots`."""
    options = {"incremental": True, "world_size": ranks, "run_id": s3ckpt.new_run_id(), **options}
    with contextlib.ExitStack() as stack:
        roots = [stack.enter_context(s3ckpt.Root(root, rank=rank, **options)) for rank in range(ranks)]

        def save_step(step, held=None, **how):
            held = held or tensors(step)
            jobs = [each.save(step, state_of(held, rank, ranks), **how) for rank, each in enumerate(roots)]
            return [job.wait() for job in jobs]

        save_step.roots = roots
        yield save_step


def save(root, steps=STEPS, **options):
    with launch(root, RANKS, **options) as save_step:
        for step in steps:
            save_step(step)
    shutil.rmtree(Path(root, ".s3ckpt"), ignore_errors=True)


def assert_holds(root, step, held=None, ranks=1):
    """Reads the step in so many shards, and verifies it."""
    held = held or tensors(step)
    found = {name: (dtype, np.full_like(whole, 7)) for name, (dtype, whole) in held.items()}
    with s3ckpt.Root(root) as opened, opened.open(step) as checkpoint:
        for rank in range(ranks):
            checkpoint.read(state_of(found, rank, ranks))
        checkpoint.verify()
    for name, (_, whole) in held.items():
        assert np.array_equal(found[name][1], whole), (step, name)


if __name__ == "__main__":
    save(sys.argv[1])
