"""Trains a small language model with FSDP2, and goes on where it left off however it was stopped.

    pip install torchdata
    torchrun --standalone --nproc-per-node 2 examples/torch_train.py s3://bucket/run

On SIGTERM or SIGUSR1 it saves the step that it has reached, and exits with status 75. After SIGKILL it takes
up from the last whole checkpoint. Either way it gets the losses of an unbroken run, in spite of dropout and
shuffling. It runs on GPUs if there are any, and needs torch 2.6 or later.
"""

import argparse
import os
import signal
import sys
from typing import Any

import torch
import torch.distributed as dist
from s3ckpt.torch import Checkpointer, PerRank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DistributedSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

WORDS, WIDTH, TRY_AGAIN = 256, 64, 75
STOP_SIGNALS = [signal.SIGTERM, signal.SIGUSR1]


def build_model(device: str) -> nn.Module:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS)).to(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for unit in (*blocks, model):
        fully_shard(unit, mesh=mesh)
    return model


def ignore_stop_signals(_worker: int) -> None:
    """torchrun signals the loader's workers too, and a worker's death would end its rank before the save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def train(root: str, steps: int, every: int, workers: int, device: str) -> int:
    model = build_model(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    text = torch.arange(4 * WORDS) % WORDS
    dataset = TensorDataset(text, (7 * text + 1) % WORDS)
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    loader = StatefulDataLoader(
        dataset,
        batch_size=32,
        sampler=sampler,
        num_workers=workers,
        worker_init_fn=ignore_stop_signals,
        generator=torch.Generator(),  # or iter(loader) would draw from the generator that dropout uses
    )
    torch.manual_seed(1 + dist.get_rank())
    on_gpu = device == "cuda"
    random = torch.cuda.default_generators[torch.cuda.current_device()] if on_gpu else torch.default_generator
    state: dict[str, Any] = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "epoch": 0,
        # On another number of ranks these two start afresh, with a warning.
        "loader": PerRank(loader, optional=True),
        "random": PerRank(random, optional=True),
    }

    with Checkpointer(root, keep=3, preempt_on=STOP_SIGNALS) as checkpoints:
        step = checkpoints.resume(state) or 0
        say(f"starting after step {step}")
        while step < steps:
            sampler.set_epoch(state["epoch"])
            for words, following in loader:
                loss = nn.functional.cross_entropy(model(words.to(device)), following.to(device))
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
                if step == steps:
                    break
            else:
                state["epoch"] += 1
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
    parser.add_argument("--workers", type=int, default=0, help="processes that load data for each rank")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    status = train(arguments.root, arguments.steps, arguments.every, arguments.workers, device)
    dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
