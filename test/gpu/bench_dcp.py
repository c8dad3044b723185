"""The training time lost per save, for s3ckpt and for DCP's async_save, to one directory."""

import argparse
import shutil
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from s3ckpt.torch import Checkpointer

Finish = Callable[[], object]


class Training:
    def __init__(self, device: str, mib: int) -> None:
        # Weights and Adam's two moments take 12 bytes a parameter.
        width = 2048 if device == "cuda" else 256
        layers = [torch.nn.Linear(width, width) for _ in range(max(1, (mib << 20) // (12 * width * width)))]
        self.model = torch.nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.batch = torch.randn(width, width, device=device)

    def steps(self, count: int) -> float:
        loss = 0.0
        for _ in range(count):
            self.optimizer.zero_grad()
            error = self.model(self.batch).square().mean()
            error.backward()
            self.optimizer.step()
            loss = error.item()
        return loss

    def seconds(self, count: int, save: Callable[[int], Finish], rounds: int) -> float:
        """The median time of a save and the steps after it. The first round only warms up."""
        times = []
        for number in range(rounds + 1):
            start = time.perf_counter()
            finish = save(number)
            self.steps(count)
            times.append(time.perf_counter() - start)
            finish()
        return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mib", type=int, default=4096, help="size of the state")
    parser.add_argument("--steps", type=int, default=50, help="timed after each save")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("skipped: PyTorch finds no GPU")
        return
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    training = Training(options.device, options.mib)
    state = {"model": training.model, "optimizer": training.optimizer}

    def timed(save: Callable[[int], Finish]) -> float:
        return training.seconds(options.steps, save, options.rounds)

    # One writer for all rounds lets DCP reuse its pinned staging buffers.
    writer = dcp.FileSystemWriter(options.folder / "dcp", cache_staged_state_dict=options.device == "cuda")

    def save_with_dcp(_: int) -> Finish:
        return dcp.async_save(state, storage_writer=writer, no_dist=True).result

    plain = timed(lambda _: lambda: None)
    theirs = timed(save_with_dcp)
    shutil.rmtree(options.folder / "dcp")
    with Checkpointer(str(options.folder / "s3ckpt"), keep=1) as checkpoints:
        ours = timed(lambda number: checkpoints.save(number, state).wait)
    print(f"PyTorch {torch.__version__} on {options.device}: {options.steps} plain steps take {plain:.2f} s")
    print(f"lost per save, s3ckpt         {1e3 * (ours - plain):8.1f} ms")
    print(f"lost per save, DCP async_save {1e3 * (theirs - plain):8.1f} ms")


if __name__ == "__main__":
    main()
