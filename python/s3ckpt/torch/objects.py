"""Objects that give their state and take it back, such as schedulers and data loaders."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import MismatchError
from ..paths import Path, join
from . import compare, creating, loading
from .items import Item
from .reader import Phase, Reader
from .saved import Node
from .writer import Writer


def is_first_visit(reader: Reader, value: object, node: Node, path: Path) -> bool:
    """An object that is in the state twice is loaded once, so the two must have been saved alike."""
    if id(value) not in reader.seen:
        reader.seen[id(value)] = node
        return True
    first = reader.seen[id(value)]
    reader.use(node)
    ours, theirs = (reader.saved.note(each).get("same_as", each.name) for each in (first, node))
    if ours != theirs and not compare.equal(*creating.peek(reader.saved, [first, node])):
        what = f"is the same object as {first.name}, but the two were saved with different states"
        reader.inexact(path, what, "Give each its own")
    return False


def check_class(reader: Reader, value: object, node: Node, path: Path) -> None:
    """Another class may read the same state in another way. One that has only moved is taken for the same."""
    saved = reader.saved.note(node).get("object", "").partition(":")[2].rpartition(".")[2]
    if saved and saved != type(value).__name__:
        reader.warnings[f"was saved by the class {saved}, and restored into {type(value).__name__}"].append(
            join(path)
        )


def report_changes(reader: Reader, path: Path, changed: Iterable[Path], *, lenient: bool = False) -> None:
    """For what differs between the state that an object was given and the state that it then shows."""
    names = [join((*path, *below)) for below in changed]
    if names and reader.strict and not lenient:
        raise MismatchError(
            f"its load_state_dict did not take {', '.join(names)} as saved. Build it as it was at the save, "
            "mend that method, or pass strict=False to go on with what it took"
        )
    reader.warnings["was not taken as saved by its load_state_dict"] += names


def check_taken(reader: Reader, path: Path, given: Any, before: Any, after: Any) -> None:
    """Compares an object's state after a load with what it was given, and with its state before."""
    changed = [*compare.differences(given, after), *compare.leftovers(given, before, after)]
    if not changed:
        return
    # Plain data that is neither as saved nor as it was before moves by itself, as a clock does.
    moving = {*compare.differences(before, after)} - {*compare.differences(given, after, lambda *_: True)}
    is_resized = reader.saved.info.world_size != reader.world_size
    report_changes(reader, path, [each for each in changed if each not in moving], lenient=is_resized)
    report_changes(reader, path, [each for each in changed if each in moving], lenient=True)


@dataclass
class Stateful(Item):
    value: Any
    state: Item
    #: Returns its state, and takes it back.
    give: Callable[[], Any]
    load: Callable[[Any], object]

    def save(self, writer: Writer, path: Path) -> None:
        writer.object(path, self.value)
        self.state.save(writer, path)

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if reader.has(node, path) and node and is_first_visit(reader, self.value, node, path):
            modules = loading.held_by(self.value, torch.nn.Module)
            parameters = (each for module in modules for each in module.parameters())
            addresses = frozenset(each.data_ptr() for each in parameters if type(each) is torch.nn.Parameter)
            with reader.placing(linked=True, parameters=addresses):
                state = self.state.plan(reader, node, path)
            check_class(reader, self.value, node, path)
            reader.given[id(self.value)] = path, self.value, state
            self._load_later(reader, path, state)
        return self.value

    def _load_later(self, reader: Reader, path: Path, state: Any) -> None:
        """It is asked for its state once all is loaded, since another object's loader may change it.

        That happens even if the load fails, since other ranks may be in that collective.
        """
        is_trusted = any(map(_loads_when_iterated, loading.held_by(self.value, object)))
        given = before = None

        def load() -> None:
            nonlocal given, before
            if not is_trusted:
                given = compare.snapshot(state, compare.digest)
                before = compare.snapshot(getattr(self.state, "value", None))
            with loading.exact_optimizers(self.value):
                self.load(state)

        phases = {torch.optim.Optimizer: Phase.OPTIMIZERS, torch.Generator: Phase.DATA, object: Phase.OTHERS}
        reader.later(
            path, load, next(phase for kind, phase in phases.items() if isinstance(self.value, kind))
        )
        if not is_trusted:
            reader.later(path, lambda: check_taken(reader, path, given, before, self.give()), Phase.CHECKS)


def _loads_when_iterated(value: object) -> bool:
    """A loader, sampler or dataset keeps its state for its next iteration, which asking would start."""
    is_source = isinstance(value, Iterable) and hasattr(type(value), "load_state_dict")
    return is_source and not isinstance(value, torch.nn.Module | torch.optim.Optimizer)
