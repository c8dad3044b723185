"""Incremental saves and following, on SmolLM2-135M-Instruct as train_snapshots.py trained it.

usage: delta.py BUILD [PART...]        the parts are lora, sizes, speed, chain and link
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import fireworks_delta_compression as fireworks
import peft
import places
import report
import s3_server
import torch
import zstd
from contest import Table, Target
from delta_chain import save_chain, seconds_to_restore
from delta_link import ROOT, seconds_to_follower, weights_at
from s3ckpt.torch import Checkpointer
from safetensors.torch import load_file
from train_snapshots import STAGES, batches
from transformers import AutoModelForCausalLM

SCALE = float(os.environ.get("SCALE", "1"))
ROUNDS = 15 if SCALE >= 1 else 1
LONG_CHAIN = 16
# A part gives its title, the lines of its table, and its targets.
Result = tuple[str, list[list[str]], list[Target]]
Weights = dict[str, torch.Tensor]


def stored_by_second_save(state: dict[str, Any], change: Callable[[], object]) -> int:
    """Every object of the second checkpoint counts."""
    with tempfile.TemporaryDirectory() as root, Checkpointer(root, incremental=True) as checkpoints:
        checkpoints.save(1, state).wait()
        change()
        checkpoints.save(2, state).wait()
        return sum(path.stat().st_size for path in Path(root, "2steps").rglob("*") if path.is_file())


def cpu_seconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


class Parts:
    def __init__(self, build: Path) -> None:
        self.build, self.pretrained, self.trained = (
            build,
            s3_server.setup("smollm2"),
            s3_server.setup("snapshots"),
        )

    def weights(self, name: str) -> Weights:
        tensors = list(load_file(self.trained / f"{name}.safetensors").items())
        return {key: tensor.clone() for key, tensor in tensors[-max(int(len(tensors) * SCALE), 2) :]}

    def lora(self) -> Result:
        base = AutoModelForCausalLM.from_pretrained(self.pretrained, dtype=torch.float32)
        model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer, data = torch.optim.AdamW(trainable, lr=1e-4), batches(self.pretrained)

        def step() -> None:
            batch = next(data)
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        size = sum(parameter.nbytes for parameter in trainable)
        lines, targets = [["state", "all of it, MB", "trainable, MB", "stored, MB"]], []
        frozen = sum(parameter.nbytes for parameter in model.parameters()) - size
        states: list[tuple[str, dict[str, Any], int]] = [
            ("the model", {"model": model}, size),
            ("the model and AdamW", {"model": model, "optimizer": optimizer}, 3 * size),
        ]
        for name, state, changing in states:
            stored = stored_by_second_save(state, step)
            lines.append([name, *(f"{each / 1e6:.2f}" for each in (frozen + changing, changing, stored))])
            targets.append(Target(f"{name}, to the trainable state", stored / changing, 1.05, at_most=True))
        return "A LoRA save after the first", lines, targets

    def sizes_at(self, stage: str) -> tuple[float, dict[str, float]]:
        old, new = self.weights("first"), self.weights(stage)
        pairs = [(old[name], new[name]) for name in old]
        flips = [a.view(torch.int16) ^ b.view(torch.int16) for a, b in pairs]
        sizes = {"XOR with zstd": sum(len(zstd.compress(each.numpy().tobytes(), 1, 1)) for each in flips)}
        for arc in ("arc_v2", "arc_v3"):
            sizes[arc] = sum(
                fireworks.delta_compress(src=a, dst=b, compression_format=arc)[0].nbytes for a, b in pairs
            )
        sizes["s3ckpt"] = stored_by_second_save({"model": old}, lambda: [a.copy_(b) for a, b in pairs])
        raw = sum(each.nbytes for each in flips)
        changed = sum(int(each.count_nonzero()) for each in flips)
        return 200 * changed / raw, {name: 100 * size / raw for name, size in sizes.items()}

    def sizes(self) -> Result:
        lines, targets = [["changed, %", "s3ckpt", "XOR with zstd", "arc_v2", "arc_v3"]], []
        for stage, _, _ in STAGES:
            changed, sizes = self.sizes_at(stage)
            lines.append([f"{changed:.2f}", *(f"{sizes[name]:.3f}" for name in lines[0][1:])])
            for peer, bound in (("XOR with zstd", 0.45), ("arc_v3", 1)):
                ratio = sizes["s3ckpt"] / sizes[peer]
                targets.append(Target(f"at {changed:.1f}%, to {peer}", ratio, bound, at_most=True))
        return "A difference in bf16, % of the raw size", lines, targets

    def rates_of_arc(self, old: Weights, new: Weights) -> list[float]:
        made: dict[str, Any] = {}
        arc = {"compression_format": "arc_v2"}

        def encode() -> None:
            made.update({name: fireworks.delta_compress(src=old[name], dst=new[name], **arc) for name in old})

        def apply() -> None:
            for name, (difference, checksum) in made.items():
                fireworks.delta_decompress(
                    src=old[name], compressed_diff=difference, checksum=checksum, **arc
                )

        return [
            sum(each.nbytes for each in old.values()) / 1e9 / cpu_seconds(phase) for phase in (encode, apply)
        ]

    def speed(self) -> Result:
        old, new = self.weights("first"), self.weights("usual")
        command = [
            self.build / "bench/delta_speed",
            *(self.trained / f"{name}.safetensors" for name in ("first", "usual")),
        ]
        samples: dict[str, list[list[float]]] = {"s3ckpt": [], "memcpy of all at once": [], "arc_v2": []}
        for _ in range(ROUNDS):
            figures = dict(map(str.split, subprocess.check_output(command, text=True).splitlines()))
            samples["s3ckpt"].append([1 / float(figures[f"{phase}_cpu"]) for phase in ("save", "restore")])
            samples["memcpy of all at once"].append([1 / float(figures["copy_cpu"])] * 2)
            samples["arc_v2"].append(self.rates_of_arc(old, new))
        rates = {
            name: list(map(statistics.median, zip(*runs, strict=True))) for name, runs in samples.items()
        }
        lines = [["", "encoding, GB/s", "applying, GB/s"]]
        lines += [[name, *(f"{rate:.2f}" for rate in both)] for name, both in rates.items()]
        targets = [
            Target(f"{phase}, to {peer}", rates["s3ckpt"][index] / rates[peer][index], bound)
            for peer, bound in (("memcpy of all at once", 0.5), ("arc_v2", 10))
            for index, phase in enumerate(("encoding", "applying"))
        ]
        return "Differences of 2% on one thread", lines, targets

    def chain(self) -> Result:
        stores: dict[str, places.Place] = {
            "AWS-like": partial(places.like_aws, 10**9),
            "MinIO": places.minio,
            **({"MinIO at 1 Gbit/s": places.capped} if places.in_own_namespace() else {}),
        }
        lines, targets = (
            [["from", "changed", "`longest_chain`", "differences", "whole, s", "last, s", "ratio"]],
            [],
        )
        cases = [("usual", "2%", None), ("dense", "19%", None), ("usual", "2%", LONG_CHAIN)]
        for (name, place), (other, changed, longest) in itertools.product(stores.items(), cases):
            weights = partial(weights_at, self.trained, other=other)
            with place() as variables, mock.patch.dict(os.environ, variables):
                last = save_chain(ROOT, weights, longest)
                whole, chained = seconds_to_restore(ROOT, weights, [0, last], ROUNDS)
            figures = [str(last), f"{whole:.3f}", f"{chained:.3f}", f"{chained / whole:.2f}"]
            lines.append([name, changed, str(longest or "default"), *figures])
            if not longest:
                targets.append(Target(f"{name}, at {changed}, to whole", chained / whole, 1.5, at_most=True))
        return "A cold restore of a chain's last step", lines, targets

    def link(self) -> Result:
        def run(steps: int, **options: Any) -> list[float]:
            with places.capped() as variables, mock.patch.dict(os.environ, variables):
                return seconds_to_follower(self.pretrained, self.trained, options, steps if SCALE >= 1 else 2)

        # So many steps take in a fair share of the whole saves with which chains end.
        runs = {
            "whole": run(3),
            "incremental": run(40, incremental=True),
            f"`longest_chain={LONG_CHAIN}`": run(2 * LONG_CHAIN, incremental=True, longest_chain=LONG_CHAIN),
        }
        lines = [["saves", "median, s", "least, s", "greatest, s", "mean, s"]]
        for name, times in runs.items():
            lines.append(
                [name, *(f"{of(times):.3f}" for of in (statistics.median, min, max, statistics.mean))]
            )
        ratio = statistics.median(runs["incremental"]) / statistics.median(runs["whole"])
        return (
            "From a save on 2 ranks to a follower, at 1 Gbit/s",
            lines,
            [Target("the median, to whole saves", ratio, 0.1, at_most=True)],
        )


def tables(parts: Parts, names: list[str]) -> Iterator[str]:
    for name in names:
        if name == "link" and not places.in_own_namespace():
            print("The link is left out, since a network namespace cannot be made.", file=sys.stderr)
            continue
        title, lines, targets = getattr(parts, name)()
        yield f"### {title}\n\n{report.grid(lines)}\n{report.targets_table([Table(title, [], targets)])}"


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    # Whatever needs the network comes first.
    chosen = Parts(Path(sys.argv[1]))
    s3_server.setup("program", "minio")
    places.enter_own_namespace()
    print(f"Measured on {places.choose_scratch(SCALE)}\n", flush=True)
    s3_server.isolate(os.environ)
    torch.set_num_threads(1)
    for text in tables(chosen, sys.argv[2:] or ["lora", "sizes", "speed", "chain", "link"]):
        print(text, flush=True)
