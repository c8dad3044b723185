"""Times restores along a chain of differences, each by a new reader."""

import statistics
import time
from collections.abc import Callable

import torch
from s3ckpt.torch import Checkpointer

# This gives the tensors of a step.
Weights = Callable[[int], dict[str, torch.Tensor]]


def save_chain(root: str, weights: Weights, longest_chain: int | None) -> int:
    """Saves steps from 0 on until the chain ends, and returns its last step."""
    state = {"model": {name: tensor.clone() for name, tensor in weights(0).items()}}
    step = 0
    with Checkpointer(root, incremental=True, longest_chain=longest_chain) as checkpoints:
        while True:
            for name, tensor in weights(step).items():
                state["model"][name].copy_(tensor)
            report = checkpoints.save(step, state).wait()
            if step and report.stored_bytes > report.bytes / 4:
                return step - 1
            step += 1


def seconds_to_restore(root: str, weights: Weights, steps: list[int], rounds: int) -> list[float]:
    """Gives the median for each step. The steps take turns, and every other round reverses their order."""
    model = {name: torch.ones_like(tensor) for name, tensor in weights(0).items()}
    times: list[list[float]] = [[] for _ in steps]
    turns = list(zip(steps, times, strict=True))
    for number in range(rounds):
        for step, its_times in turns[:: -1 if number % 2 else 1]:
            # All even steps have the same weights, so what the last restore left would pass the check.
            for tensor in model.values():
                tensor.fill_(1)
            start = time.perf_counter()
            with Checkpointer(root) as checkpoints:
                checkpoints.restore({"model": model}, step=step)
                its_times.append(time.perf_counter() - start)
            if not all(torch.equal(model[name], tensor) for name, tensor in weights(step).items()):
                raise SystemExit(f"step {step} was restored wrongly")
    return [statistics.median(each) for each in times]
