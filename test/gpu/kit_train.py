"""Under torchrun: trains a transformer, saves it in every way, compares the bytes, and writes the results.

It exits with 1 if bytes differ or a part fails. Figures that miss their targets are only reported.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

import s3ckpt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from kit_model import Float8Linear, Training, Transformer, shard, width_for
from s3ckpt.torch import Checkpointer, StorageReader, StorageWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

MODES = {"at once": {}, "overlap": {"overlap": True}, "snapshot": {"gpu_snapshot": True}}
#: The paths that need a GPU, with the packages that each needs.
FRAMEWORKS = {
    "lightning-parallel": ["lightning"],
    "lightning-fsdp": ["lightning"],
    "lightning-deepspeed": ["lightning", "deepspeed"],
    "trainer-fsdp": ["accelerate"],
    "trainer-deepspeed": ["accelerate", "deepspeed"],
}


class SkippedError(Exception):
    pass


def need(*packages):
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise SkippedError(f"{' and '.join(missing)} not installed")


def highest(number):
    """Of all ranks, over gloo."""
    value = torch.tensor(float(number), dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def is_same(found, expected):
    differs = len(found) != len(expected) or not all(map(torch.equal, found, expected))
    return not highest(differs)


def milliseconds(seconds):
    return round(1e3 * seconds, 2)


class Kit:
    def __init__(self, options):
        self.options, self.world = options, int(os.environ["WORLD_SIZE"])
        self.real = not options.simulated
        self.device = (
            torch.device("cuda", int(os.environ["LOCAL_RANK"])) if self.real else torch.device("cpu")
        )
        if self.real:
            torch.cuda.set_device(self.device)
            self.busy, self.synchronize = contextlib.nullcontext, torch.cuda.synchronize
        else:
            from kit_simulated import SimulatedGpu

            gpu = SimulatedGpu()
            self.busy, self.synchronize = gpu.busy, lambda: gpu.synchronize(gpu.current)
        dist.init_process_group("cpu:gloo,cuda:nccl" if self.real else "gloo", timeout=timedelta(seconds=120))
        self.dcp_group = dist.new_group(backend="gloo")
        self.rounds = 3 if self.real else 2

    def model(self, mib, layers=2, **kind):
        torch.manual_seed(0)
        width = width_for(mib << 20, layers) if self.real else 128
        with self.device:
            return Transformer(width, layers if self.real else 1, **kind)

    def training(self, model, **adamw):
        return Training(model, self.device, 8192 if self.real else 8, **adamw)

    @functools.cached_property
    def main(self):
        mib = self.options.mib or min(2048 * self.world, 4096)
        return self.training(shard(self.model(mib, layers=32), self.device))

    def checkpointer(self, name, **options):
        return Checkpointer(f"{self.options.root}/{name.replace(' ', '-')}", keep=1, timeout=120, **options)

    def seconds(self, *actions):
        """Until the GPU is idle again, on the slowest rank."""
        self.synchronize()
        highest(0)  # The ranks start together.
        start = time.perf_counter()
        for action in actions:
            action()
        self.synchronize()
        return highest(time.perf_counter() - start)

    def plain_step(self):
        return statistics.median(self.seconds(self.main.step) for _ in range(9 if self.real else 2))

    def stalls(self, save, done, step=None):
        """A stall is what a save adds to the step after it. Steps go on until the save has ended everywhere.

        It also returns the bytes that the last save must hold.
        """
        plain, stalls, later = self.plain_step(), [], []
        for number in range(self.rounds):
            expected = self.main.held()
            with self.busy():
                stalls.append(self.seconds(functools.partial(save, number), step or self.main.step) - plain)
            while highest(not done()):
                later.append(self.seconds(self.main.step))
        return expected, {
            "plain_step_ms": milliseconds(plain),
            "first_stall_ms": milliseconds(stalls[0]),
            "later_stall_ms": milliseconds(statistics.median(stalls[1:])),
            "steps_during_uploads": len(later),
            "median_step_during_uploads_ms": milliseconds(statistics.median(later or [plain])),
            "longest_step_during_uploads_ms": milliseconds(max(later or [plain])),
        }

    def pinned_rate(self, size):
        source = torch.empty(size, dtype=torch.uint8, device=self.device)
        target = torch.empty(size, dtype=torch.uint8, pin_memory=self.real)
        return size / min(self.seconds(lambda: target.copy_(source, non_blocking=True)) for _ in range(3))

    def time_checkpointer(self, mode):
        training, jobs = self.main, []
        with self.checkpointer(mode, **MODES[mode]) as checkpoints:
            checkpoints.resume(training.state)
            self.plain_step()  # A trainer does not save at once, so the buffers have time to be pinned.
            expected, figures = self.stalls(
                lambda step: jobs.append(checkpoints.save(step, training.state)), lambda: jobs[-1].done()
            )
            reports = [job.wait() for job in jobs]
            checkpoints.restore(training.state)
            assert is_same(training.held(), expected), "the restored bytes differ"
            if dist.get_rank() == 0:
                checkpoints.remove(reports[-1].step)
        report = reports[-1]
        assert bool(report.overlapped_bytes) == (mode == "overlap"), report
        assert bool(report.spare_bytes) == (mode == "snapshot"), report
        figures |= {"rank_bytes": report.bytes, "overlapped_bytes": report.overlapped_bytes}
        if mode == "at once":
            rate = report.bytes / highest(min(each.copy_seconds for each in reports[1:]))
            pinned = self.pinned_rate(report.bytes)
            figures |= {"copy_gb_per_s": round(rate / 1e9, 2), "pinned_copy_gb_per_s": round(pinned / 1e9, 2)}
        return figures

    def dcp_state(self):
        return dict(
            zip(("model", "optimizer"), get_state_dict(self.main.model, self.main.optimizer), strict=True)
        )

    def time_dcp(self, kind):
        """DCP at its best stages in the background into pinned memory that it keeps, and writes to a disk."""
        in_process = kind == "process"
        stager = DefaultStager(StagingOptions(self.real, in_process, True, self.real))
        folder, responses = [tempfile.mkdtemp() if dist.get_rank() == 0 else None], []
        dist.broadcast_object_list(folder, group=self.dcp_group)
        options = {"async_stager": stager, "process_group": self.dcp_group}
        options["async_checkpointer_type"] = AsyncCheckpointerType(kind)

        def save(_step):
            writer = dcp.FileSystemWriter(folder[0], overwrite=True, sync_files=False)
            responses.append(dcp.async_save(self.dcp_state(), storage_writer=writer, **options))

        try:
            _, figures = self.stalls(
                save,
                lambda: responses[-1].upload_completion.done(),
                lambda: self.main.step(responses[-1].staging_completion.result),
            )
            for response in responses:
                response.upload_completion.result()
        finally:
            stager.close()
            shutil.rmtree(folder[0], ignore_errors=True)
        return figures

    def time_our_dcp_writer(self):
        root, futures = f"{self.options.root}/dcp", []

        def save(step):
            writer = StorageWriter(root, step, keep=1, timeout=120)
            futures.append(
                dcp.async_save(self.dcp_state(), storage_writer=writer, process_group=self.dcp_group)
            )

        expected, figures = self.stalls(save, lambda: futures[-1].done())
        for future in futures:
            future.result()
        dcp.load(self.dcp_state(), storage_reader=StorageReader(root), process_group=self.dcp_group)
        assert is_same(self.main.held(), expected), "the restored bytes differ"
        return figures

    def survives(self, name, training, prepare, overwrite, mode="sharded", **options):
        """Whether a save holds the old bytes, though `overwrite` follows it at once. And its report."""
        with self.checkpointer(name, **options) as checkpoints:
            prepare()
            expected = training.held()
            with self.busy():
                job = checkpoints.save(1, training.state, mode=mode)
                overwrite()
            report = job.wait()
            assert not is_same(training.held(), expected), "nothing was overwritten"
            checkpoints.restore(training.state, mode=mode)
        return is_same(training.held(), expected), report

    def race(self, name, model, passes):
        training = self.training(shard(model, self.device))
        overwrite = training.step if passes else training.optimizer.step
        return self.survives(
            name, training, lambda: [training.step() for _ in range(2)], overwrite, overlap=True
        )

    def check_race(self, name, model, passes=True):
        right, report = self.race(name, model, passes)
        assert right and report.overlapped_bytes, f"wrong bytes, or none overlapped: {report}"
        return {"overlapped_bytes": report.overlapped_bytes}

    def check_control(self):
        """On a GPU the copy may win this race by chance. Then the check above has shown little."""
        with mock.patch.object(s3ckpt.Root, "fence"):
            right, _ = self.race("control", self.model(512 * self.world), passes=False)
        assert self.real or not right, "the bytes are right without a fence"
        return {"wrong_without_the_fence": not right}

    def check_torchao(self):
        need("torchao")
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        emulate = not self.real or torch.cuda.get_device_capability() < (8, 9)
        model = self.model(128)
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=self.real, emulate=emulate)
        convert_to_float8_training(model.layers, config=config)
        return self.check_race("torchao", model)

    def check_graph(self):
        """A replay runs no hook. The simulator's stand-in is a step that passes none."""
        training = self.training(self.model(256), capturable=True)
        graph = torch.cuda.CUDAGraph() if self.real else None

        def capture():
            with torch.cuda.stream(torch.cuda.Stream()) if graph else contextlib.nullcontext():
                self.synchronize()
                for _ in range(3):
                    training.step()
                self.synchronize()
            if graph:
                training.optimizer.zero_grad()
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    training.step()
                graph.replay()

        replay = (
            graph.replay if graph else lambda: [each.data.add_(1) for each in training.model.parameters()]
        )
        right, report = self.survives("graph", training, capture, replay, "local", overlap=True)
        assert right and not report.overlapped_bytes, f"wrong bytes, or some overlapped: {report}"
        return {}

    def check_replicas(self):
        if self.world == 1:
            raise SkippedError("it needs two GPUs")
        training = self.training(self.model(768))
        with self.checkpointer("replicas") as checkpoints:
            expected = training.held()
            checkpoints.save(1, training.state).wait()
            for parameter in training.model.parameters():
                parameter.detach().zero_()
            seconds = self.seconds(lambda: checkpoints.restore(training.state))
        assert is_same(training.held(), expected), "the restored bytes differ"
        return {"restore_ms": milliseconds(seconds), "bytes": sum(map(len, expected))}

    def parts(self):
        yield "overlap against a step", lambda: self.check_race("race", self.model(512 * self.world), False)
        yield "control without a fence", self.check_control
        for mode in MODES:
            yield mode, functools.partial(self.time_checkpointer, mode)
        yield "DCP in a thread", functools.partial(self.time_dcp, "thread")
        yield "fp8", lambda: self.check_race("fp8", self.model(128, linear=Float8Linear))
        yield "replicas", self.check_replicas
        yield "DCP with our writer", self.time_our_dcp_writer
        if self.real or self.options.everything:
            yield "DCP in a process", functools.partial(self.time_dcp, "process")
            yield "torchao's fp8", self.check_torchao
        yield "CUDA graph", self.check_graph  # A capture that fails leaves CUDA unusable, so it comes last.


def run_framework(options, kind, seconds):
    """Each needs a launch of its own."""
    need("transformers", *FRAMEWORKS[kind])
    if options.simulated and not (options.everything and kind == "lightning-parallel"):
        raise SkippedError("it needs a GPU")
    script, ranks = (
        Path(__file__).resolve().with_name("resume_frameworks.py"),
        min(2, int(os.environ["WORLD_SIZE"])),
    )
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC")}
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "timeout",
            f"{seconds:.0f}",
            sys.executable,
            *launch,
            script,
            f"{options.root}/{kind}",
            kind,
        ]
        ended = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, check=False
        )
    if ended.returncode == 124:
        raise SkippedError("time ran out; raise --seconds")
    assert ended.returncode == 0, ended.stderr[-4000:]
    return {}


def verdicts(parts):
    ours = [parts[name] for name in MODES if "later_stall_ms" in parts.get(name, ())]
    theirs = [each for name, each in parts.items() if name.startswith("DCP in") and "later_stall_ms" in each]
    found = {}
    if "copy_gb_per_s" in (figures := parts.get("at once", {})):
        share = figures["copy_gb_per_s"] / max(figures["pinned_copy_gb_per_s"], 0.01)
        found["share of a pinned copy's rate"] = {"value": round(share, 3), "at_least": 0.95}
    if ours and theirs:
        best, rival = (min(each["later_stall_ms"] for each in side) for side in (ours, theirs))
        found["share of DCP's least stall"] = {"value": round(best / max(rival, 0.01), 3), "at_most": 0.2}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("result", type=Path)
    parser.add_argument("--simulated", action="store_true", help="the CPU and the simulated driver")
    parser.add_argument("--everything", action="store_true", help="on the simulator, the slow parts too")
    parser.add_argument(
        "--mib", type=int, help="the size of all ranks' state; by default 2 GiB each, up to 4"
    )
    parser.add_argument("--seconds", type=float, default=270, help="start no part after this long")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    end, kit, parts = time.monotonic() + options.seconds, Kit(options), {}
    leads = dist.get_rank() == 0
    device = torch.cuda.get_device_name() if kit.real else "the simulator, on which times mean nothing"
    result = {
        "device": device,
        "simulated": options.simulated,
        "ranks": kit.world,
        "torch": torch.__version__,
    }

    def run(name, part, is_late):
        try:
            if is_late:
                raise SkippedError("time ran out; raise --seconds")
            parts[name] = {"outcome": "passed", **part()}
        except SkippedError as reason:
            parts[name] = {"outcome": "SKIPPED", "reason": str(reason)}
        except Exception:
            parts[name] = {"outcome": "FAILED", "reason": traceback.format_exc()}
            traceback.print_exc()
        if leads:
            print(f"{name}: {json.dumps(parts[name])}", flush=True)
            text = json.dumps(result | {"targets": verdicts(parts), "parts": parts}, indent=2)
            options.result.write_text(f"{text}\n")

    for name, part in kit.parts():
        run(name, part, highest(time.monotonic() > end))
    dist.destroy_process_group()
    for kind in FRAMEWORKS if leads else ():
        left = end - time.monotonic()
        run(kind, functools.partial(run_framework, options, kind, left + 20), left < 10)
    sys.exit(any(each["outcome"] == "FAILED" for each in parts.values()))


if __name__ == "__main__":
    main()
