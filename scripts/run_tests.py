"""Runs test suites side by side, against one local S3 server, and ends with one line of totals.

A suite that crashes, hangs, reports nothing or exits with an error counts as at least one failure.
"""

import argparse
import concurrent.futures
import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import s3_server

CMOCKA_RESULT = re.compile(r"^(success|failure|skip|error):", re.MULTILINE)
CMOCKA_OUTCOMES = {"success": "passed", "skip": "skipped", "failure": "failed", "error": "failed"}


@dataclass
class Suite:
    name: str
    command: list[str]
    pytest: bool


def junit_counts(report: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    with contextlib.suppress(OSError, ElementTree.ParseError):
        for case in ElementTree.parse(report).iter("testcase"):
            tags = {child.tag for child in case}
            counts[
                "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
            ] += 1
    return counts


def totals(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))


def end_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


class Runner:
    def __init__(self, logs: Path, seconds: float, server: s3_server.Server) -> None:
        self.logs, self.seconds = logs, seconds
        self.stopping = threading.Event()
        self.variables = server.env | {
            "S3CKPT_TEST_S3": f"s3://{s3_server.BUCKET}",
            "S3CKPT_TEST_S3_KIND": server.kind,
            "CMOCKA_MESSAGE_OUTPUT": "subunit",
            "UBSAN_OPTIONS": os.environ.get("UBSAN_OPTIONS", "print_stacktrace=1"),
        }

    def execute(self, command: list[str], variables: dict[str, str], log: Path) -> str | None:
        """Returns what went wrong, if anything did. Whatever the command left running is ended."""
        deadline = time.monotonic() + self.seconds
        with log.open("wb") as output:
            process = s3_server.spawn(
                command,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            while time.monotonic() < deadline and not self.stopping.is_set():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = process.wait(0.2)
                    if status < 0:
                        return f"killed by signal {-status}"
                    return f"exit status {status}" if status else None
            return f"still running after {self.seconds:g} s"
        finally:
            end_group(process.pid)
            process.wait()

    def run(self, suite: Suite) -> Counter[str]:
        log = self.logs / (suite.name.replace("/", "-") + ".log")
        report = log.with_suffix(".xml")
        report.unlink(missing_ok=True)
        began = time.monotonic()
        command = [*suite.command, f"--junitxml={report}"] if suite.pytest else suite.command
        # Its own, so that two pytests do not tidy up each other's folders, and a killed suite leaves nothing.
        with tempfile.TemporaryDirectory(prefix="s3ckpt-", ignore_cleanup_errors=True) as scratch:
            trouble = self.execute(
                command, {"TMPDIR": scratch} | ({} if suite.pytest else self.variables), log
            )
        output = log.read_text(errors="replace")
        if suite.pytest:
            counts = junit_counts(report)
        else:
            counts = Counter(CMOCKA_OUTCOMES[word] for word in CMOCKA_RESULT.findall(output))
        if not counts and not trouble:
            trouble = "reported no tests"
        if trouble and not counts["failed"]:
            counts["failed"] = 1
        lines = [f"{suite.name:<36} {time.monotonic() - began:6.1f} s  {totals(counts)}"]
        if counts["failed"]:
            lines += [
                f"---- {shlex.join(suite.command)}: {trouble}; the end of {log}:",
                output[-12000:],
                "----",
            ]
        else:
            lines += [f"    {line}" for line in output.splitlines() if line.startswith(("SKIPPED", "skip:"))]
        if not self.stopping.is_set():
            print("\n".join(lines), flush=True)
        return counts


def without_aslr() -> list[str]:
    """Sanitizers before gcc 14 fail to start under the wider address randomisation of newer kernels."""
    prefix = ["setarch", "--addr-no-randomize"]
    return (
        prefix if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0 else []
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each suite")
    parser.add_argument("--pytest", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"))
    parser.add_argument("--skip", action="append", default=[], metavar="NAME", help="a suite that cannot run")
    parser.add_argument("cmocka", nargs="*", help="C test programs")
    arguments = parser.parse_args()

    suites = [Suite(name, shlex.split(command), pytest=True) for name, command in arguments.pytest]
    prefix = without_aslr()
    suites += [Suite(program, [*prefix, program], pytest=False) for program in arguments.cmocka]
    if not suites and not arguments.skip:
        parser.error("there is no suite to run")
    arguments.logs.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        s3_server.Server(s3_server.best_kind()) as server,
        concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool,
    ):
        s3_server.isolate(os.environ)
        runner = Runner(arguments.logs.resolve(), arguments.timeout, server)
        try:
            counts = sum(pool.map(runner.run, suites), Counter[str]())
        except KeyboardInterrupt:
            runner.stopping.set()
            return 130
    for name in arguments.skip:
        print(f"{name}: skipped, since it needs micromamba, mamba or conda")
        counts["skipped"] += 1
    if server.kind == "moto":
        print(s3_server.MOTO_NOTICE)
    print(totals(counts))
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
