"""Runs a trainer and a follower side by side, as in RL, where a server must keep up with the weights.

    python examples/torch_follow.py s3://bucket/run

The trainer has fp32 masters, and publishes them as bf16 after every step. The follower is another process,
which could be on another machine. It fetches everything at the first step of each chain, and otherwise only
the few weights that have changed. So the trainer asks for long chains, although they slow a cold restore.
"""

import argparse
import copy
import multiprocessing
import time

import torch
from s3ckpt.torch import Checkpointer
from torch import nn

WORDS, WIDTH = 2048, 256
TEXT = torch.arange(65) * 31 % WORDS


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WORDS)
    )


def loss_of(model: nn.Module) -> torch.Tensor:
    return nn.functional.cross_entropy(model(TEXT[:-1]).float(), TEXT[1:])


def train(root: str, steps: int, pause: float) -> None:
    masters = build_model()
    published = copy.deepcopy(masters).bfloat16()
    optimizer = torch.optim.AdamW(masters.parameters(), lr=1e-6)
    with Checkpointer(root, incremental=True, longest_chain=16, keep=2) as checkpoints:
        for step in range(1, steps + 1):
            torch.autograd.backward(loss_of(masters))
            optimizer.step()
            optimizer.zero_grad()
            published.load_state_dict(masters.state_dict())
            checkpoints.save(step, {"model": published}).wait()
            print(f"trainer: step {step}, loss {loss_of(published).item():.6f}\n", end="", flush=True)
            time.sleep(pause)


def serve(root: str, steps: int) -> None:
    model = build_model().bfloat16()
    with Checkpointer(root) as checkpoints:
        follower = checkpoints.follow({"model": model}, poll=0.05, timeout=120)
        for step in follower:
            fetched = f"fetched {follower.report.stored_bytes} of {follower.report.bytes} bytes"
            print(f"follower: step {step}, loss {loss_of(model).item():.6f}, {fetched}\n", end="", flush=True)
            if step == steps:
                return
    raise SystemExit("the trainer has stopped")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="an s3:// prefix or a directory that holds no checkpoints yet")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument(
        "--pause", type=float, default=0.3, help="the seconds that stand for a step's rollouts"
    )
    given = parser.parse_args()
    trainer = multiprocessing.get_context("spawn").Process(
        target=train, args=(given.root, given.steps, given.pause)
    )
    trainer.start()
    serve(given.root, given.steps)
    trainer.join()
    raise SystemExit(trainer.exitcode)
