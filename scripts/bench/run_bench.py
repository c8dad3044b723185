"""Runs sections of the benchmark, prints their tables, and keeps them in the build folder for publish.py."""

import argparse
import os
import signal
import tempfile
from pathlib import Path

import places
import report
import s3_server
from contestants import Contestants
from sections import NAMES, Sections


def measure(arguments: argparse.Namespace, kept: Path) -> None:
    # Whatever needs the network comes first.
    trained = s3_server.setup("trained")
    for program in ("minio", "s5cmd"):
        s3_server.setup("program", program)
    places.enter_own_namespace()
    s3_server.isolate(os.environ)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    where = places.choose_scratch(arguments.scale)
    print(f"{where}\nMedians, with the least and greatest of the runs.\n", flush=True)

    everything = []
    for name in arguments.sections or NAMES:
        tables = []
        with tempfile.TemporaryDirectory(prefix="s3ckpt-bench-") as scratch:
            contestants = Contestants(arguments.build, trained, Path(scratch), arguments.scale)
            for table in getattr(Sections(contestants, arguments.rounds), name)():
                print(report.figures_table(table), flush=True)
                tables.append(table)
        if arguments.scale >= 1:
            (kept / f"{name}.md").write_text(report.section(where, tables))
        everything += tables
    print(report.targets_table(everything))
    if arguments.scale < 1:
        print("At this scale the figures show only that the benchmark runs, and they are not kept.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--scale", type=float, default=1, help="of every size; 0.05 for a quick trial")
    parser.add_argument("--rounds", type=int, help="runs of each contestant; by default 3 to 31")
    parser.add_argument("sections", nargs="*", help=f"by default all of: {' '.join(NAMES)}")
    arguments = parser.parse_args()
    kept = arguments.build / "bench/figures"
    kept.mkdir(parents=True, exist_ok=True)
    if unknown := set(arguments.sections) - set(NAMES):
        parser.error(f"no section {', '.join(sorted(unknown))}; there are {', '.join(NAMES)}")
    measure(arguments, kept)


if __name__ == "__main__":
    main()
