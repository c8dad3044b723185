#!/usr/bin/env python3
"""Tests and measures s3ckpt on this machine's GPUs, with no network, and writes one result file.

  run                      test, bench and train, in under eight minutes
  run test [PROGRAM...]    races kernels against saves and restores, and compares bytes
  run bench [MIB]          the snapshot's rate against one pinned copy, and the time lost to a save
  run train [OPTION...]    a transformer under torchrun on every GPU, beside DCP

It exits with 1 if anything failed, and with 3 if nothing failed but something was skipped.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KIT = Path(__file__).resolve().parent
PYTHON = os.environ.get("PYTHON", sys.executable)
PROGRAMS = ["test_transfer", "test_gpu_race", "test_gpu_ranks"]
FAILED, SKIPPED = 1, 3
#: When all stages run, each must end within this share of the whole time.
ENDS = {"test": 0.33, "bench": 0.42, "train": 1}
#: A program that is told to end has this long to end its own children.
GRACE_SECONDS = 10
FIND_NCCL = """
import pathlib, sys
places = [pathlib.Path(path, inner) for path in sys.path for inner in ("nvidia/nccl/lib", "torch/lib")]
found = (place / "libnccl.so.2" for place in [*places, pathlib.Path(sys.prefix, "lib")])
print(next((path.resolve() for path in found if path.exists()), ""))
"""


def ahead(env, name, folder):
    """The environment, with a folder at the front of a search path."""
    return env | {name: os.pathsep.join(filter(None, [str(folder), env.get(name)]))}


def ask_python(code, env):
    """What the code prints, or None if it fails."""
    done = subprocess.run([PYTHON, "-c", code], env=env, capture_output=True, text=True, check=False)
    return None if done.returncode else done.stdout.strip()


def failure(reason):
    return {"outcome": "FAILED", "reason": reason}


class Kit:
    def __init__(self, simulated, scratch):
        self.simulated, self.scratch = simulated, scratch
        self.parts, self.training, self.end = {}, {}, time.monotonic() + 60
        env = os.environ | {"S3CKPT_TEST_GPU": "real", "TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": "1"}
        env = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"} | env
        if simulated:
            env = ahead({"CUDA_SIM_DEVICES": "8"} | env, "LD_LIBRARY_PATH", KIT / "simulator")
        self.python_env = ahead(env, "PYTHONPATH", KIT / "python")
        if ask_python("import _cffi_backend", env) is None:
            self.python_env = ahead(self.python_env, "PYTHONPATH", KIT / "cffi")
        # pip keeps NCCL off the loader's path.
        nccl = ask_python(FIND_NCCL, ahead(env, "PYTHONPATH", KIT / "simulator") if simulated else env)
        self.c_env = {"S3CKPT_TEST_NCCL": nccl or "libnccl.so.2"} | ahead(env, "LD_LIBRARY_PATH", KIT / "lib")
        self.driver = self.run([KIT / "bin/gpu_bench", "--describe"], self.c_env)[1].strip()
        found = re.search(r"(\d+) GPUs?, the first", self.driver)
        self.gpus = int(found[1]) if found else 0

    def run(self, command, env):
        """Returns why the command failed, or None, and its output, which is also shown as it comes."""
        with tempfile.NamedTemporaryFile(dir=self.scratch) as log, open(log.name, errors="replace") as reader:
            process = subprocess.Popen(command, env=env, cwd=self.scratch, stdout=log, stderr=log)
            try:
                while process.poll() is None and time.monotonic() < self.end - GRACE_SECONDS:
                    time.sleep(0.05)
                    print(reader.read(), end="", flush=True)
                late = process.poll() is None
            finally:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
                process.kill()
            print(reader.read(), end="", flush=True)
            reader.seek(0)
            why = f"it exited with {process.returncode}" if process.wait() else None
            return "time ran out; raise --seconds" if late else why, reader.read()

    def record(self, name, why, output, **figures):
        self.parts[name] = failure(f"{why}\n{output[-4000:]}") if why else {"outcome": "passed", **figures}

    @contextlib.contextmanager
    def store(self, env, *server_options):
        """A root, and the environment that reaches it: the user's bucket, or a server of the kit's own."""
        if bucket := env.get("S3CKPT_TEST_S3"):
            yield f"{bucket.rstrip('/')}/gpu-kit-{time.time_ns()}", env
            return
        command = [PYTHON, KIT / "python/fast_server.py", *server_options]
        with subprocess.Popen(command, env=self.python_env, stdout=subprocess.PIPE, text=True) as server:
            try:
                endpoint = server.stdout.readline().strip()
                if not endpoint:
                    sys.exit("the kit's S3 server did not start")
                own = {name: value for name, value in env.items() if not name.startswith("AWS_")}
                own |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "gpu-kit")
                own |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
                own |= dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1")
                own |= {
                    "AWS_ENDPOINT_URL": endpoint,
                    "AWS_REGION": "us-east-1",
                    "AWS_EC2_METADATA_DISABLED": "true",
                }
                yield "s3://gpu-kit/run", own
            finally:
                server.kill()

    def test(self, *programs):
        for program in programs or PROGRAMS:
            if program not in PROGRAMS:
                sys.exit(f"{program} is none of {', '.join(PROGRAMS)}")
            why, output = self.run([KIT / "bin" / program], self.c_env)
            self.record(program, why, output, tests=output.count("[       OK ]"))
            for reason, name in re.findall(r"^skipping: (.*)\n\[  SKIPPED \] (\w+)$", output, re.M):
                self.parts[f"{program}: {name}"] = {"outcome": "SKIPPED", "reason": reason}

    def bench(self, mib=None):
        with self.store(self.c_env, "--discard") as (root, env):
            why, output = self.run(
                [KIT / "bin/gpu_bench", root, mib or ("16" if self.simulated else "2048")], env
            )
        self.record("gpu_bench", why, output, figures=output.splitlines())

    def train(self, *options):
        result = self.scratch / "train.json"
        # The script starts no part after its time, but needs some more to start and to end its last.
        seconds = f"--seconds={max(self.end - time.monotonic() - 75, 0):.0f}"
        options = [seconds, *["--simulated"] * self.simulated, *options]
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launch += [f"--nproc-per-node={2 if self.simulated else self.gpus}"]
        with self.store(self.python_env) as (root, env):
            why, output = self.run(
                [PYTHON, *launch, KIT / "python/kit_train.py", root, result, *options], env
            )
        self.record("train", why, output)
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            self.training = json.loads(result.read_text())
            self.parts |= {f"train: {name}": part for name, part in self.training.pop("parts").items()}


def summarise(parts):
    """Shows all that did not pass, and returns the exit status."""
    outcomes = [part["outcome"] for part in parts.values()]
    print()
    for name, part in parts.items():
        if part["outcome"] != "passed":
            lines = part["reason"].strip().splitlines() or [""]
            print(f"*** {part['outcome']}: {name}: {lines[-1] if 'Traceback' in lines[0] else lines[0]}")
    print(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in ("passed", "FAILED", "SKIPPED")))
    return FAILED if "FAILED" in outcomes else SKIPPED if "SKIPPED" in outcomes else 0


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--simulated", action="store_true", help="use the kit's simulated driver and NCCL")
    parser.add_argument("--result", type=Path, default="gpu-kit-result.json", help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=470, help="end by then; default: %(default)s")
    parser.add_argument("stage", nargs="?", choices=list(ENDS))
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options, start = parser.parse_args(), time.monotonic()
    if options.stage == "bench" and len(options.arguments) > 1:
        parser.error(f"too many arguments for {options.stage}; give options before it")
    if not os.access(options.result.resolve().parent, os.W_OK):
        parser.error(f"{options.result} cannot be written; give --result")
    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as scratch:
        kit = Kit(options.simulated, Path(scratch))
        if not kit.gpus:
            has_gpu = Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
            if kit.driver.startswith("skipped: ") and not has_gpu and not options.simulated:
                return 0
            kit.parts["driver"] = failure(kit.driver)
        for stage, share in ({options.stage: 1} if options.stage else ENDS).items() if kit.gpus else ():
            kit.end = start + share * options.seconds
            getattr(kit, stage)(*options.arguments)
    result = {
        "driver": kit.driver,
        "simulated": options.simulated,
        "seconds": round(time.monotonic() - start),
    }
    options.result.write_text(json.dumps(result | kit.training | {"parts": kit.parts}, indent=2) + "\n")
    status = summarise(kit.parts)
    print(
        f"The result is in {options.result}."
        + " Its times mean nothing, on the simulator." * options.simulated
    )
    return status


if __name__ == "__main__":
    sys.exit(main())
