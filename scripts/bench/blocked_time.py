"""How long an asynchronous Checkpointer.save blocks its caller, against a plain copy of the same tensors.

usage: blocked_time.py ROOT        SCALE, in the environment, scales the 1 GB of state
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
from s3ckpt.torch import Checkpointer

ROUNDS = 7


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def measure(root: str, size: int, count: int) -> str:
    state = {f"layer{index}": torch.randn(size // count // 4) for index in range(count)}
    # The plain copy is the fastest that PyTorch has: into memory that is already mapped, on all its threads.
    copies = [torch.zeros_like(tensor) for tensor in state.values()]

    def copy() -> None:
        for target, source in zip(copies, state.values(), strict=True):
            target.copy_(source)

    plain, blocked = [], []
    with Checkpointer(root, keep=1) as checkpoints:
        for step in range(ROUNDS + 1):
            plain.append(seconds(copy))
            blocked.append(seconds(checkpoints.save, step, state))
            checkpoints.wait()
        checkpoints.remove(ROUNDS)
    ratios = [save / base for save, base in zip(blocked[1:], plain[1:], strict=True)]
    times = (statistics.median(plain[1:]), blocked[0], statistics.median(blocked[1:]))
    cells = " | ".join(f"{1000 * each:.0f} ms" for each in times)
    return f"| {count} | {cells} | {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"


def main(root: str) -> None:
    size = int(1e9 * float(os.environ.get("SCALE", "1")))
    print(f"### Time blocked by an asynchronous save, {size / 1e9:g} GB of CPU tensors from PyTorch\n")
    print("| tensors | plain copy | first save | warm save | warm save / copy; target ≤ 1.3× |")
    print("|---|---|---|---|---|")
    for count in (64, 512):
        print(measure(f"{root}/{count}", size, count), flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
