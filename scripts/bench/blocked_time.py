"""How long an asynchronous Checkpointer.save blocks its caller, against a plain copy of the same tensors.

usage: blocked_time.py ROOT        SCALE, in the environment, scales the 1 GB of state
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from s3ckpt.torch import Checkpointer
from torch.distributed.fsdp import fully_shard

LAUNCHES = 3
WARM_SAVES = 2
#: For each gigabyte. It stands for the training between a resume and the first save.
SECONDS_AFTER_RESUME = 3


def seconds(
    action: Callable[..., object], *arguments: object, clock: Callable[[], float] = time.perf_counter
) -> float:
    start = clock()
    action(*arguments)
    return clock() - start


def row(label: object, times: list[list[float]], pairs: list[tuple[list[float], list[float]]]) -> str:
    cells = [str(label), *(f"{1000 * statistics.median(each):.0f} ms" for each in times)]
    for ours, base in pairs:
        ratios = [one / other for one, other in zip(ours, base, strict=True)]
        cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    return f"| {' | '.join(cells)} |"


def against_a_copy(root: str, size: int, count: int) -> str:
    state = {f"layer{index}": torch.randn(size // count // 4) for index in range(count)}
    # The plain copy is the fastest that PyTorch has: into memory that is already mapped, on all its threads.
    copies = [torch.zeros_like(tensor) for tensor in state.values()]

    def copy() -> None:
        for target, source in zip(copies, state.values(), strict=True):
            target.copy_(source)

    plain: list[list[float]] = [[], []]
    blocked: list[list[float]] = [[], []]
    for _ in range(LAUNCHES):
        with Checkpointer(root) as checkpoints:
            checkpoints.resume(state)
            time.sleep(SECONDS_AFTER_RESUME * size / 1e9)
            for step in range(WARM_SAVES + 1):
                plain[step > 0].append(seconds(copy))
                time.sleep(0.05)  # PyTorch's threads spin for a while after their work.
                blocked[step > 0].append(seconds(checkpoints.save, step, state))
                checkpoints.wait()
                checkpoints.remove(step)
    return row(count, [plain[0] + plain[1], *blocked], [*zip(blocked, plain, strict=True)])


def describing(root: str) -> str:
    """The tensors are tiny, so that only the work for each of them counts."""
    layers = [torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(9))) for _ in range(32)]
    model = torch.nn.Sequential(*layers, *(torch.nn.Linear(8, 8, bias=False) for _ in range(3)))
    for part in (*layers, model):
        fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 8)).sum().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer, "random": torch.default_generator}
    times: list[list[float]] = [[], []]
    for _ in range(7):
        with Checkpointer(root) as checkpoints:
            for step in (0, 1):
                times[step].append(seconds(checkpoints.save, step, state, clock=time.thread_time))
                checkpoints.wait()
                checkpoints.remove(step)
    return row(len(list(model.parameters())), times, [(times[1], times[0])])


def main(root: str) -> None:
    size = int(1e9 * float(os.environ.get("SCALE", "1")))
    print(f"### Time blocked by an asynchronous save, {size / 1e9:g} GB of CPU tensors from PyTorch\n")
    print(f"The first save comes {SECONDS_AFTER_RESUME * size / 1e9:g} s after `resume`.\n")
    print(
        "| tensors | plain copy | first save | warm save | "
        "first / copy; target ≤ 2× | warm / copy; target ≤ 1.2× |"
    )
    print("|---|---|---|---|---|---|")
    for count in (64, 512):
        print(against_a_copy(f"{root}/{count}", size, count), flush=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print("\n### Processor time of the thread that saves a model under FSDP2, with AdamW\n")
    print("| parameters | first save | warm save | warm / first |")
    print("|---|---|---|---|")
    print(describing(f"{root}/described"))
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
