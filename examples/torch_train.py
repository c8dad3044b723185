"""Trains a small language model with FSDP2, and goes on where it left off however it was stopped.

    torchrun --standalone --nproc-per-node 2 examples/torch_train.py s3://bucket/run

On SIGTERM or SIGUSR1 it saves the step that it has reached, and exits with status 75. After SIGKILL it takes
up from the last whole checkpoint. It runs on GPUs if there are any, and needs torch 2.6 or later.
"""

import argparse
import os
import signal
import sys

import torch
import torch.distributed as dist
from s3ckpt.torch import Checkpointer, PerRank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WORDS, WIDTH, TRY_AGAIN = 256, 64, 75


def build_model(device: str) -> nn.Module:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS)).to(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for unit in (*blocks, model):
        fully_shard(unit, mesh=mesh)
    return model


def train(root: str, steps: int, every: int, device: str) -> int:
    model = build_model(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    data = torch.Generator().manual_seed(dist.get_rank())
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "data": PerRank(data, optional=True),
    }

    with Checkpointer(root, keep=3, preempt_on=[signal.SIGTERM, signal.SIGUSR1]) as checkpoints:
        step = checkpoints.resume(state) or 0
        say(f"starting after step {step}")
        while step < steps:
            words = torch.randint(WORDS, (32,), generator=data).to(device)
            loss = nn.functional.cross_entropy(model(words), (7 * words + 1) % WORDS)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            step += 1
            say(f"step {step}: loss {loss.item()!r}")

            if checkpoints.preempted():
                checkpoints.save(step, state, urgent=True, blocking=True)
                say(f"stopped after step {step}")
                return TRY_AGAIN
            if step % every == 0:
                checkpoints.save(step, state, metrics={"loss": loss})
        checkpoints.save(step, state, name="final", if_exists="skip")
    return 0


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("root", help="s3://bucket/prefix or a directory")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--every", type=int, default=100, help="steps between checkpoints")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    status = train(arguments.root, arguments.steps, arguments.every, device)
    dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
