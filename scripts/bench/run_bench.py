"""Runs sections of the benchmark and keeps their figures, or writes the kept ones into the documentation."""

import argparse
import dataclasses
import json
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Any

import places
import report
import s3_server
from contest import Row, Table, Target
from contestants import Contestants
from sections import NAMES, Sections

RAM_DISK = Path("/dev/shm")
SCRATCH_BYTES = 8e9
GENERATED = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.DOTALL)


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor = model[1] if model else os.uname().machine
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {processor} with {memory:.0f} GiB, shared by client and server"


def measure(arguments: argparse.Namespace, kept: Path) -> None:
    # Whatever needs the network comes first.
    trained = s3_server.setup("trained")
    for program in ("minio", "s5cmd"):
        s3_server.setup("program", program)
    places.enter_own_namespace()
    s3_server.isolate(os.environ)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    in_ram = RAM_DISK.is_dir() and shutil.disk_usage(RAM_DISK).free > SCRATCH_BYTES * arguments.scale
    if in_ram:
        tempfile.tempdir = str(RAM_DISK)
    where = f"{machine()}. Files and MinIO's data are on {'a RAM disk' if in_ram else 'disk'}."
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
            result = {"machine": where, "tables": [dataclasses.asdict(table) for table in tables]}
            (kept / f"{name}.json").write_text(json.dumps(result))
        everything += tables
    print(report.targets_table(everything))
    if arguments.scale < 1:
        print("At this scale the figures show only that the benchmark runs, and they are not kept.")


def table_from(fields: dict[str, Any]) -> Table:
    return Table(
        fields["title"], [Row(**x) for x in fields["rows"]], [Target(**x) for x in fields["targets"]]
    )


def write_page(page: Path, kept: Path, added: list[str]) -> None:
    """The `added` sections are programs of their own, whose output was kept as it is."""
    if missing := [name for name in (*NAMES, *added) if not any(kept.glob(f"{name}.*"))]:
        raise SystemExit(f'some figures are missing. First run: make bench ONLY="{" ".join(missing)}"')
    results = [json.loads((kept / f"{name}.json").read_text()) for name in NAMES]
    tables = [table_from(table) for result in results for table in result["tables"]]
    picture = page.with_suffix(".svg")
    picture.write_text(report.chart(tables))
    blocks = [f"Measured on {where}\n" for where in dict.fromkeys(result["machine"] for result in results)]
    blocks += [f"![Rates of s3ckpt and its peers]({picture.name})\n", "### Targets\n"]
    blocks += [report.targets_table(tables), *map(report.figures_table, tables)]
    blocks += [(kept / f"{name}.md").read_text().strip() + "\n" for name in added]
    page.write_text(GENERATED.sub(lambda _: "\n".join(blocks), page.read_text()))
    print(f"wrote {page} and {picture}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--scale", type=float, default=1, help="of every size; 0.05 for a quick trial")
    parser.add_argument("--rounds", type=int, help="runs of each contestant; by default 3 to 15")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="measure nothing, and fill in this page")
    parser.add_argument("sections", nargs="*", help=f"by default all of: {' '.join(NAMES)}")
    arguments = parser.parse_args()
    kept = arguments.build / "bench/figures"
    kept.mkdir(parents=True, exist_ok=True)
    if arguments.write:
        write_page(arguments.write, kept, arguments.sections)
    elif unknown := set(arguments.sections) - set(NAMES):
        parser.error(f"no section {', '.join(sorted(unknown))}; there are {', '.join(NAMES)}")
    else:
        measure(arguments, kept)


if __name__ == "__main__":
    main()
