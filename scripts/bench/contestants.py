"""One run of each contestant: it is given the server's variables, and returns its figures.

`save` and `restore` are raw GB/s, `save_cpu` and `restore_cpu` CPU-seconds per GB, `save_cycles` and
`restore_cycles` cycles a raw byte, `stored` a percentage of the raw size, and `memory` MiB.
"""

import functools
import json
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from filecmp import cmp
from pathlib import Path

from places import ONE_CERTIFICATE, Variables
from s3_server import BUCKET, setup

Figures = dict[str, float]
Run = Callable[[Variables], Figures]
ROOT = f"s3://{BUCKET}/run"
# A virtual machine may hand free memory back to its host within seconds, and is then slow to touch it again.
# Without a pause, a command whose save used much memory would restore into pages that are still quick.
SETTLE_SECONDS = 4


def _in_child(variables: Variables, action: str, *arguments: object) -> Figures:
    import python_peers

    os.environ.update(variables)
    figures: Figures = getattr(python_peers, action)(*arguments)
    return figures


def in_python(action: str, *arguments: object) -> Run:
    """Calls python_peers.ACTION in a new process, forked from one that has only imported PyTorch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["python_peers"])

    def run(variables: Variables) -> Figures:
        with ProcessPoolExecutor(1, context) as child:
            return child.submit(_in_child, variables, action, *arguments).result()

    return run


def timed_command(phase: str, size: int, command: list[object], variables: Variables) -> Figures:
    before, began = os.times(), time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)
    seconds, after = time.perf_counter() - began, os.times()
    assert done.returncode == 0, done.stderr
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return {phase: size / 1e9 / seconds, f"{phase}_cpu": cpu / size * 1e9}


def copy_file(file: Path, into: Path, up: list[object], down: list[object], variables: Variables) -> Figures:
    """`down` is given the name of a new folder in `into`, where it must leave a copy of the file."""
    size = file.stat().st_size
    with tempfile.TemporaryDirectory(dir=into) as folder:
        figures = timed_command("save", size, up, variables)
        time.sleep(SETTLE_SECONDS * min(size / 1e9, 1))
        figures |= timed_command("restore", size, [*down, f"{folder}/back/"], variables)
        assert cmp(file, Path(folder, "back", file.name), shallow=False), "the restored file differs"
    return figures


@dataclass(frozen=True)
class Contestants:
    build: Path
    trained: Path
    scratch: Path
    scale: float

    def state(self, name: str, gigabytes: float) -> Path:
        """A safetensors file of the tensors of the trained state `name` that fit in this size, in order."""
        path = self.scratch / f"{name}-{gigabytes}.safetensors"
        if path.exists():
            return path
        with (self.trained / f"{name}.safetensors").open("rb") as whole, path.open("wb") as part:
            header = json.loads(whole.read(int.from_bytes(whole.read(8), "little")))
            limit = gigabytes * 1e9 * self.scale
            kept = {k: v for k, v in header.items() if k != "__metadata__" and v["data_offsets"][1] <= limit}
            text = json.dumps(kept).encode()
            text += b" " * (-len(text) % 8)
            part.write(len(text).to_bytes(8, "little") + text)
            part.write(whole.read(max(tensor["data_offsets"][1] for tensor in kept.values())))
        return path

    def program(self, name: str, *arguments: object) -> Run:
        def run(variables: Variables) -> Figures:
            command = [str(self.build / "bench" / name), *map(str, arguments)]
            lines = subprocess.check_output(command, env=os.environ | variables, text=True).splitlines()
            return {figure: float(value) for figure, value in map(str.split, lines)}

        return run

    def curl(self, file: Path, both: bool, threads: int) -> Run:
        return self.program("bare_curl", file, "both" if both else "save", threads)

    def curl_without_bundle(self, file: Path, threads: int) -> Run:
        """Trusts only the AWS-like server's certificate, since each handle parses all that it trusts."""
        run = self.curl(file, True, threads)
        return lambda variables: run(variables | {"AWS_CA_BUNDLE": variables[ONE_CERTIFICATE]})

    def library(self, file: Path, both: bool, compression: str) -> Run:
        return self.program("save_restore", file, ROOT, "both" if both else "save", compression)

    def in_directory(self, file: Path, compression: str) -> Run:
        def run(variables: Variables) -> Figures:
            with tempfile.TemporaryDirectory(dir=self.scratch) as root:
                return self.program("save_restore", file, root, "both", compression)(variables)

        return run

    def codec_paths(self) -> list[str]:
        """The codec's paths that this processor can run, fastest first."""
        return subprocess.check_output([self.build / "bench/codec_speed"], text=True).splitlines()

    def memory(self, file: Path, copies: int, budget: int) -> Run:
        return self.program("save_restore", file, ROOT, "memory", copies, budget)

    def command(self, file: Path, into: Path, synced: bool) -> Run:
        tool = self.build / "bin/s3ckpt"
        return functools.partial(
            copy_file,
            file,
            into,
            [tool, "save", file, ROOT, "--step", 1],
            [tool, "restore", *([] if synced else ["--no-sync"]), ROOT],
        )

    def s5cmd(self, file: Path, into: Path, synced: bool, threads: int, part_mib: int) -> Run:
        program = setup("program", "s5cmd")

        def run(variables: Variables) -> Figures:
            copy: list[object] = [program, "--endpoint-url", variables["AWS_ENDPOINT_URL"], "cp"]
            copy += ["--concurrency", threads, "--part-size", part_mib]
            url = f"{ROOT}/{file.name}"
            # The last argument is the folder.
            then_sync = ["bash", "-c", '"$@" && sync --data "${@: -1}"/*', "bash"] if synced else []
            return copy_file(file, into, [*copy, file, url], [*then_sync, *copy, url], variables)

        return run
