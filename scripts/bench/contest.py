"""Running contestants side by side, and judging their figures against targets."""

import random
import statistics
import sys
from dataclasses import dataclass, field

from contestants import Figures, Run
from places import Place

# The settings to try of one contestant, by name.
Settings = dict[str, Run]
PHASES = ("save", "restore")


@dataclass
class Row:
    name: str
    samples: dict[str, list[float]] = field(default_factory=dict)
    by_total_time: bool = False  # A median would hide a stall that hits under half of the runs.

    def __getitem__(self, figure: str) -> float:
        if self.by_total_time and figure in PHASES:
            return statistics.harmonic_mean(self.samples[figure])
        return statistics.median(self.samples[figure])

    def add(self, figures: Figures) -> None:
        for figure, value in figures.items():
            self.samples.setdefault(figure, []).append(value)


@dataclass
class Target:
    what: str
    ratio: float
    bound: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.ratio <= self.bound if self.at_most else self.ratio >= self.bound


@dataclass
class Table:
    title: str
    rows: list[Row] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)

    def best(self, contestant: str, phase: str) -> Row:
        """Its fastest setting for this phase."""
        rows = [row for row in self.rows if row.name.partition(" (")[0] == contestant]
        return max(rows, key=lambda row: row[phase] if phase in row.samples else 0)

    def faster(self, ours: str, peer: str, **bounds: float) -> None:
        for phase, bound in bounds.items():
            ratio = self.best(ours, phase)[phase] / self.best(peer, phase)[phase]
            self.targets.append(Target(f"{phase} against {peer}", ratio, bound))

    def thriftier(self, ours: str, peer: str, **bounds: float) -> None:
        for phase, bound in bounds.items():
            ratio = self.best(ours, phase)[f"{phase}_cpu"] / self.best(peer, phase)[f"{phase}_cpu"]
            self.targets.append(Target(f"{phase} CPU against {peer}", ratio, bound, at_most=True))


def turns(entries: list[tuple[Row, Run]], number: int) -> list[tuple[Row, Run]]:
    """Gives each pair of rounds a new order, which its second round reverses.

    A server's speed drifts, and a run gains from memory that the one before it has just freed.
    """
    order = random.Random(number // 2).sample(entries, len(entries))
    return order[::-1] if number % 2 else order


def contest(
    title: str, place: Place | list[Place], contestants: dict[str, Run | Settings], rounds: int
) -> Table:
    """Every setting runs once. Only a contestant's fastest to save and to restore run again.

    A list has a place for each round.
    """
    entries: list[tuple[Row, Run]] = []
    for name, settings in contestants.items():
        if isinstance(settings, dict):
            entries += [(Row(f"{name} ({setting})"), run) for setting, run in settings.items()]
        else:
            entries.append((Row(name), settings))

    table = Table(title, [row for row, _ in entries])
    for number in range(rounds):
        for row, run in turns(entries, number):
            if sys.stderr.isatty():
                print(
                    f"\r\033[Kround {number + 1} of {rounds}: {row.name}", end="", file=sys.stderr, flush=True
                )
            with (place[number] if isinstance(place, list) else place)() as variables:
                row.add(run(variables))
        phases = [phase for phase in PHASES if phase in entries[0][0].samples]
        winners = {
            table.best(name.partition(" (")[0], phase).name for name in contestants for phase in phases
        }
        if number == 0:
            entries = [(row, run) for row, run in entries if row.name in winners]
            table.rows = [row for row, _ in entries]
    if sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr)
    return table
