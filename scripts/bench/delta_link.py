"""Times the way from a save on two FSDP2 ranks to the model of a follower, which is a third process."""

import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from s3_server import BUCKET
from s3ckpt.torch import Checkpointer
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

ROOT = f"s3://{BUCKET}/run"
RANKS, POLL_SECONDS, PATIENCE_SECONDS = 2, 0.02, 300


def weights_at(trained: Path, step: int, other: str = "usual") -> Any:
    """The steps go to and fro between two snapshots. The usual ones differ in 2% of their elements."""
    return load_file(trained / f"{other if step % 2 else 'first'}.safetensors")


def publish(
    rank: int, folder: str, pretrained: Path, trained: Path, options: dict[str, Any], steps: int, turn: Any
) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(f"{folder}/store", RANKS), rank=rank, world_size=RANKS
    )
    model = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.bfloat16)
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    with Checkpointer(ROOT, keep=2, **options) as checkpoints:
        for step in range(steps + 1):
            for name, whole in weights_at(trained, step).items():
                model.get_parameter(name).data.to_local().copy_(whole.chunk(RANKS)[rank])
            turn.wait()
            checkpoints.save(step, {"model": model}).wait()
            turn.wait()
    dist.destroy_process_group()


def seconds_to_follower(pretrained: Path, trained: Path, options: dict[str, Any], steps: int) -> list[float]:
    """Gives a time for each step after the first."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("spawn")
    turn = context.Barrier(RANKS + 1, timeout=PATIENCE_SECONDS)
    model, times = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.bfloat16), []
    with tempfile.TemporaryDirectory() as folder, Checkpointer(ROOT) as checkpoints:
        arguments = (folder, pretrained, trained, options, steps, turn)
        ranks = [
            context.Process(target=publish, args=(rank, *arguments), daemon=True) for rank in range(RANKS)
        ]
        for process in ranks:
            process.start()
        follower = iter(checkpoints.follow({"model": model}, poll=POLL_SECONDS, timeout=PATIENCE_SECONDS))
        for step in range(steps + 1):
            turn.wait()
            start = time.perf_counter()
            followed = next(follower)
            times.append(time.perf_counter() - start)
            if followed != step or not all(
                torch.equal(model.get_parameter(name), tensor)
                for name, tensor in weights_at(trained, step).items()
            ):
                raise SystemExit(f"the follower does not hold step {step}")
            turn.wait()
        for process in ranks:
            process.join()
    return times[1:]
