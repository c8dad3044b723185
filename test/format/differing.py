"""What the golden checkpoints with differing copies hold. Nothing that it gives may ever change.

They were saved by: PYTHONPATH=python:test/cli python test/format/differing.py test/golden/differing-1
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import s3ckpt
from specimens import noise

RANKS = 3
#: At step 1 only "large" differs, and one copy of it is kept. At step 2 more differ, and are all kept.
STEPS = (1, 2)
HALF = 24


def copies(step, rank):
    """What the rank holds, by name."""
    own = rank if step == 2 else 0
    held = {
        "alike": noise("alike", 40),
        "halves": noise(f"halves {own}", 2 * HALF),
        "large": noise(f"large {rank}", 16) * 5000,
        "notes": noise(f"notes {own}", 5 * own),
        "replicated notes": noise(f"replicated notes {own}", 9 - own),
    }
    return held | ({"stage": b"%d" % (10 ** max(own, 1))} if rank else {})


def restored(step, rank):
    """What that rank gets back. With a rank of None, what another world size gets."""
    lowest = copies(step, 1) | copies(step, 0)
    return lowest if rank is None else lowest | copies(step, rank) | {"large": lowest["large"]}


def state_of(step, rank):
    state, held = s3ckpt.State(), copies(step, rank)

    def add(name, start, count, **more):
        array = np.frombuffer(held[name], np.uint8)
        box = {"offset": [start], "extent": [count]}
        state.add_tensor(name, array[start:].ctypes.data, "u8", array.shape, owner=array, **box, **more)

    add("alike", 0, 40, replica=(rank, RANKS))
    add("large", 0, 80_000, replica=(rank, RANKS), flags=s3ckpt.Flags.MAY_DIFFER)
    add("halves", 0, HALF, replica=(rank, RANKS))
    # At step 1, rank 2 is the first replica of one half and a later replica of the other.
    add("halves", HALF, HALF, replica=((rank + (step == 1)) % RANKS, RANKS))
    state.add_blob("notes", held["notes"])
    state.add_blob("replicated notes", held["replicated notes"], replica=(rank, RANKS))
    if rank:
        state.add_blob("stage", held["stage"], "value")
    return state


def save(root):
    run_id = s3ckpt.new_run_id()
    roots = [s3ckpt.Root(root, rank=rank, world_size=RANKS, run_id=run_id) for rank in range(RANKS)]
    for step in STEPS:
        for job in [opened.save(step, state_of(step, opened.rank)) for opened in roots]:
            job.wait()
    for opened in roots:
        opened.close()
    shutil.rmtree(Path(root, ".s3ckpt"))


if __name__ == "__main__":
    save(sys.argv[1])
