"""What is measured against what, and the targets. Each section can run alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import places
from contest import Settings, Table, Target, contest
from contestants import Contestants, Run, in_python

NAMES = (
    "minio",
    "memory",
    "tls",
    "discard",
    "capped",
    "aws",
    "aws_stalls",
    "aws_connector",
    "connector",
    "s3fs",
    "streamer",
    "s5cmd",
    "codec",
    "directory",
)
OURS, CURL, LEAN_CURL = "s3ckpt", "bare libcurl", "libcurl, no CA bundle"
STATES = {"bf16": "bf16 weights", "adam": "Adam state"}
COMPRESSION = {"auto": OURS, "on": f"{OURS}, compression on", "off": f"{OURS}, compression off"}
COPIES = ("memcpy of each tensor", "memcpy of all at once")


def size_of(file: Path) -> str:
    return f"{file.stat().st_size / 1e9:.2f} GB"


def judge_auto(table: Table) -> None:
    auto, on, off = (row["save"] for row in table.rows[:3])
    what = "save with `auto` against the better of `on` and `off`"
    table.targets.append(Target(what, auto / max(on, off), 0.97))


def from_torch(file: Path, both: bool, peer: str, *settings: tuple[int, int]) -> Run | Settings:
    if not settings:
        return in_python("checkpoint", file, both, peer)
    return {f"{n} × {mib} MiB": in_python("checkpoint", file, both, peer, n, mib) for n, mib in settings}


@dataclass(frozen=True)
class Sections:
    of: Contestants
    rounds_wanted: int | None

    def rounds(self, usual: int) -> int:
        return self.rounds_wanted or usual

    def _from_c(
        self, title: str, place: places.Place, file: Path, threads: list[int], rounds: int, both: bool = True
    ) -> Table:
        contestants: dict[str, Run | Settings] = {
            **{label: self.of.library(file, both, setting) for setting, label in COMPRESSION.items()},
            CURL: {f"{n} threads": self.of.curl(file, both, n) for n in threads},
        }
        table = contest(f"{title}, {size_of(file)} from C", place, contestants, self.rounds(rounds))
        judge_auto(table)
        return table

    def minio(self) -> Iterator[Table]:
        table = self._from_c("MinIO", places.minio, self.of.state("adam", 1), [4, 8, 16], 15)
        table.faster(OURS, CURL, save=0.9, restore=0.9)
        table.thriftier(OURS, CURL, save=1.3, restore=1.3)
        yield table

    def memory(self) -> Iterator[Table]:
        file, budget = self.of.state("adam", 1), 256 << 20
        contestants: dict[str, Run | Settings] = {
            f"{OURS}, {copies} × {size_of(file)}": self.of.memory(file, copies, budget) for copies in (1, 10)
        }
        table = contest(
            "Asynchronous saves with a 256 MiB budget", places.discarding, contestants, self.rounds(3)
        )
        small, large = (row["memory"] for row in table.rows)
        table.targets.append(Target("extra memory for ten times the state", large / small, 1.1, at_most=True))
        yield table

    def tls(self) -> Iterator[Table]:
        yield self._from_c("MinIO over TLS", places.tls, self.of.state("adam", 1), [4, 8], 9)

    def discard(self) -> Iterator[Table]:
        yield self._from_c(
            "Discarding server", places.discarding, self.of.state("adam", 1), [2, 4, 8], 21, both=False
        )

    def capped(self) -> Iterator[Table]:
        if not places.in_own_namespace():
            print("The capped link is left out: this user may not make a network namespace.\n")
            return
        for state, bound in (("bf16", 1.4), ("adam", 1.15)):
            title = f"MinIO at 1 Gbit/s, {STATES[state]}"
            table = self._from_c(title, places.capped, self.of.state(state, 0.35), [4], 3)
            for phase in ("save", "restore"):
                ratio = table.rows[0][phase] * 1e9 / places.LINK_BYTES_PER_SECOND
                table.targets.append(Target(f"{phase} against the link's rate", ratio, bound))
            yield table

    def aws(self) -> Iterator[Table]:
        file = self.of.state("adam", 1.5)
        contestants: dict[str, Run | Settings] = {
            **{label: self.of.library(file, True, setting) for setting, label in COMPRESSION.items()},
            CURL: {f"{n} threads": self.of.curl(file, True, n) for n in (8, 16, 32)},
            LEAN_CURL: {f"{n} threads": self.of.curl_without_bundle(file, n) for n in (16, 32, 64)},
        }
        place = partial(places.like_aws, file.stat().st_size)
        table = contest(f"AWS-like, {size_of(file)} from C", place, contestants, self.rounds(5))
        judge_auto(table)
        for peer in (CURL, LEAN_CURL):
            table.faster(OURS, peer, save=0.9, restore=0.9)
        yield table

    def aws_stalls(self) -> Iterator[Table]:
        file, rounds = self.of.state("adam", 1.5), self.rounds(9)
        contestants: dict[str, Run | Settings] = {
            OURS: self.of.library(file, True, "auto"),
            f"{LEAN_CURL} (32 threads)": self.of.curl_without_bundle(file, 32),
        }
        title = f"AWS-like with stalls, {size_of(file)} from C"
        table = contest(title, places.stalling(file.stat().st_size, rounds), contestants, rounds)
        for row in table.rows:
            row.by_total_time = True
        table.faster(OURS, LEAN_CURL, save=1.5, restore=1.5)
        yield table

    def aws_connector(self) -> Iterator[Table]:
        file, peer = self.of.state("adam", 1.5), "s3torchconnector"
        contestants = {
            OURS: from_torch(file, True, "ours"),
            peer: from_torch(file, True, "connector", (1, 16), (4, 8), (8, 16), (4, 64)),
        }
        place = partial(places.like_aws, file.stat().st_size)
        table = contest(f"AWS-like, {size_of(file)} from PyTorch", place, contestants, self.rounds(3))
        table.faster(OURS, peer, save=3, restore=3)
        yield table

    def streamer(self) -> Iterator[Table]:
        peer = "Run:ai model streamer"
        cases: list[tuple[str, places.Place, Path, float]] = [
            ("MinIO", places.minio, self.of.state("adam", 1), 1.0)
        ]
        if places.in_own_namespace():
            cases += [("MinIO at 1 Gbit/s, bf16 weights", places.capped, self.of.state("bf16", 0.35), 1.4)]
        for title, place, file, bound in cases:
            contestants: dict[str, Run | Settings] = {
                OURS: from_torch(file, True, "ours"),
                peer: {
                    f"{n} × {mib} MiB{', copied' * bool(buffer)}": in_python("streamer", file, n, mib, buffer)
                    for n, mib, buffer in ((8, 8, 0), (2, 16, 0), (2, 16, 256))
                },
            }
            table = contest(f"{title}, {size_of(file)} into memory", place, contestants, self.rounds(3))
            table.faster(OURS, peer, restore=bound)
            yield table

    def connector(self) -> Iterator[Table]:
        file, peer = self.of.state("adam", 1), "s3torchconnector"
        for title, place, both in (
            ("Discarding server", places.discarding, False),
            ("MinIO", places.minio, True),
        ):
            contestants = {
                OURS: from_torch(file, both, "ours"),
                peer: from_torch(file, both, "connector", (1, 8), (2, 16), (8, 8), (4, 64)),
            }
            table = contest(f"{title}, {size_of(file)} from PyTorch", place, contestants, self.rounds(3))
            table.faster(OURS, peer, **({"save": 1, "restore": 2} if both else {"save": 2}))
            table.thriftier(OURS, peer, **({"save": 0.5, "restore": 0.5} if both else {"save": 0.5}))
            yield table

    def s3fs(self) -> Iterator[Table]:
        file, peer = self.of.state("adam", 0.5), "DCP with s3fs"
        contestants = {
            OURS: from_torch(file, True, "ours"),
            peer: from_torch(file, True, "s3fs", (1, 50), (4, 16), (8, 8)),
            "torch.save with boto3": from_torch(file, True, "torch_save", (4, 32), (10, 8)),
        }
        table = contest(f"MinIO, {size_of(file)} from PyTorch", places.minio, contestants, self.rounds(3))
        table.faster(OURS, peer, save=2, restore=6)
        yield table

    def s5cmd(self) -> Iterator[Table]:
        file = self.of.state("adam", 1)
        for where, into, synced in (
            ("", self.of.scratch, False),
            (", restored to disk", self.of.build.resolve(), False),
            (", restored to disk and synced", self.of.build.resolve(), True),
        ):
            contestants: dict[str, Run | Settings] = {
                OURS: self.of.command(file, into, synced),
                "s5cmd": {
                    f"{n} × {mib} MiB": self.of.s5cmd(file, into, synced, n, mib)
                    for n, mib in ((5, 50), (8, 16), (16, 64))
                },
            }
            table = contest(
                f"MinIO, a file of {size_of(file)}{where}", places.minio, contestants, self.rounds(5)
            )
            table.faster(OURS, "s5cmd", save=1.25, restore=1.25)
            yield table

    def codec(self) -> Iterator[Table]:
        fastest, *others = self.of.codec_paths()
        for state, most_stored in (("bf16", 0.675), ("adam", 0.84)):
            file = self.of.state(state, 0.5)
            contestants: dict[str, Run | Settings] = {
                OURS: {fastest: self.of.program("codec_speed", file, fastest)},
                **{f"{OURS}, {path}": self.of.program("codec_speed", file, path) for path in others},
                f"{OURS}, `compatible`": self.of.program("codec_speed", file, "compatible"),
                **{copy: self.of.program("codec_speed", file, copy) for copy in COPIES},
                "ZipNN": in_python("zipnn", file),
            }
            title = f"Codec on one thread, {size_of(file)} of {STATES[state]}"
            table = contest(title, places.nowhere, contestants, self.rounds(15))
            table.faster(OURS, "ZipNN", save=4, restore=3)
            for copy in COPIES:
                table.faster(OURS, copy, save=0.8, restore=1)
            stored = table.rows[0]["stored"] / 100
            table.targets.append(Target("size against the raw bytes", stored, most_stored, at_most=True))
            yield table

    def directory(self) -> Iterator[Table]:
        for state, name in STATES.items():
            file = self.of.state(state, 1)
            contestants: dict[str, Run | Settings] = {
                label: self.of.in_directory(file, setting) for setting, label in COMPRESSION.items()
            }
            title = f"A directory in RAM, {size_of(file)} of {name}"
            table = contest(title, places.nowhere, contestants, self.rounds(31))
            judge_auto(table)
            table.thriftier(COMPRESSION["on"], COMPRESSION["off"], save=1.05, restore=1.25)
            yield table
