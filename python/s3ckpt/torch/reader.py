"""Plans one restore: what to read, what does not fit, and what to do once the bytes have arrived."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import MismatchError
from ..job import log
from ..paths import Key, Path, join, order
from ..records import Entry, Info, Report
from ..state import Flags
from .parts import Part, TensorPart
from .pieces import Box, Pieces
from .ranks import Ranks
from .saved import Node, Saved
from .tensors import DTYPE_NAMES, is_addressable, torch_dtype


@dataclass(frozen=True)
class Restored:
    info: Info
    report: Report
    #: In this rank's state, and left as they were, since the checkpoint has nothing for them.
    missing: tuple[str, ...]
    #: In the checkpoint, and in the state of no rank.
    unused: tuple[str, ...]

    @property
    def step(self) -> int | None:
        return self.info.step


class Reader:
    """Nothing live changes while it plans. Tensors that it creates are on `device`."""

    def __init__(
        self, saved: Saved, device: torch.device, *, strict: bool = True, cast: bool = False
    ) -> None:
        self.saved = saved
        self.strict = strict
        self.parts: list[Part] = []
        self.missing: list[str] = []
        #: Missing, and allowed to be.
        self.tolerated: list[str] = []
        self.problems: list[str] = []
        self.unused: list[str] = []
        self._device = device
        self._cast = cast
        self.foreign: set[str] = set()
        self._used: set[str] = set()
        self._claimed: set[str] = set()
        self._unexpected: list[str] = []
        self._targets: set[tuple[Any, ...]] = set()
        self._copies: list[Callable[[], object]] = []
        self._loads: list[Callable[[], object]] = []

    def has(self, node: Node | None, path: Path) -> bool:
        """Whether there is something for `path`, which is otherwise noted as missing."""
        if node is not None and not node.foreign:
            return True
        self.missing.append(join(path))
        if node is not None:
            self.foreign.add(join(path))
            self._used.update(entry.name for entry in node.entries())
        return False

    def children(self, node: Node | None) -> dict[Key, Node]:
        """Looks inside a stored value too, since a dict that holds a tensor now may not have then."""
        if node is None:
            return {}
        if (
            node.children
            or node.container
            or node.is_tensor
            or node.foreign
            or not (node.entry or node.decoded)
        ):
            return node.children
        value = self.create(node, node.origin)
        pairs = (
            value.items()
            if isinstance(value, dict)
            else enumerate(value if type(value) in (list, tuple) else ())
        )
        return {key: Node((*node.origin, key), foreign=False, decoded=[item]) for key, item in pairs}

    def children_like(self, node: Node | None, keys: Iterable[Any]) -> dict[Key, Node]:
        """Where DCP has made a string of one of these keys, the child goes under the key itself."""
        spelled = {str(key): key for key in keys} if self.saved.dcp else {}
        return {spelled.get(str(key), key): child for key, child in self.children(node).items()}

    def claim(self, node: Node | None) -> None:
        """In a strict restore, some rank must use everything under this node."""
        self._claimed.update(entry.name for entry in (node.entries() if node else ()))

    def later(self, load: Callable[[], object]) -> None:
        self._loads.append(load)

    def create(self, node: Node, path: Path) -> Any:
        """What was saved, made anew. Its tensors are filled by the read."""
        if node.decoded:
            return node.decoded[0]
        if node.entry is None or node.children:
            keys = [
                key for key in sorted(node.children, key=order) if self.has(node.children[key], (*path, key))
            ]
            items = {key: self.create(node.children[key], (*path, key)) for key in keys}
            sequence = {"list": list, "tuple": tuple}.get(str(node.container))
            return sequence(items.values()) if sequence else items
        self._used.add(node.entry.name)
        if node.entry.kind != "tensor":
            return self.saved.value(node.entry)
        dtype = torch_dtype(node.entry.dtype, node.entry.name)
        tensor = torch.empty(node.entry.shape, dtype=dtype, device=self._device)
        self.read(node.entry, Box(tensor, (0,) * tensor.ndim))
        return tensor

    def fill(self, pieces: Pieces, node: Node, path: Path, *, cast: bool = False) -> None:
        """Reads a saved tensor into live memory."""
        self._used.update(entry.name for entry in node.entries())
        problem = self._misfit(pieces, node, cast or self._cast)
        if problem or node.entry is None:
            self.problems.append(f"{join(path)} {problem}")
        elif not node.entry.per_rank:
            for box in pieces.boxes:
                self.read(node.entry, box)
        elif len(pieces.boxes) == 1:
            self.read(node.entry, Box(pieces.boxes[0].tensor, (0,) * len(node.entry.shape)))
        elif pieces.boxes:
            joined = torch.empty(
                node.entry.shape, dtype=torch_dtype(node.entry.dtype, join(path)), device="cpu"
            )
            self.read(node.entry, Box(joined, (0,)))
            runs = joined.split([box.tensor.numel() for box in pieces.boxes])
            for box, run in zip(pieces.boxes, runs, strict=True):
                self._copies.append(functools.partial(box.tensor.copy_, run.view(box.tensor.shape)))

    def is_alike(self, pieces: Pieces, node: Node) -> bool:
        return not self._misfit(pieces, node, self._cast)

    def _misfit(self, pieces: Pieces, node: Node, cast: bool) -> str:
        if node.entry is None or not node.is_tensor:
            return "is a tensor, but was not saved as one"
        if self.saved.shape(node.entry) != pieces.shape:
            return f"has the shape {pieces.shape}, but was saved with {self.saved.shape(node.entry)}"
        if node.entry.dtype != DTYPE_NAMES[pieces.dtype] and not cast:
            return (
                f"is {DTYPE_NAMES[pieces.dtype]}, but was saved as {node.entry.dtype}; cast=True converts it"
            )
        if node.entry.per_rank and self.saved.layout(node.entry) != pieces.layout():
            return 'was saved per rank, and is sharded differently now; only mode="sharded" can reshard'
        if pieces.unplaced and not node.entry.per_rank:
            return pieces.unplaced
        return ""

    def read(self, entry: Entry, box: Box) -> None:
        """Fills a box of a saved tensor, converting its dtype if need be."""
        target = box.tensor
        # Tied weights are one piece of memory, which must not be filled from two entries.
        memory = (target.device, target.data_ptr(), target.shape, target.stride(), target.dtype)
        if memory in self._targets or not target.numel():
            return
        self._targets.add(memory)
        if DTYPE_NAMES[target.dtype] != entry.dtype or not is_addressable(target):
            target = torch.empty(target.shape, dtype=torch_dtype(entry.dtype, entry.name), device="cpu")
            self._copies.append(functools.partial(box.tensor.copy_, target))
        flags = Flags.PER_RANK if entry.per_rank else Flags.NONE
        self.parts.append(TensorPart(entry.name, flags, target, entry.shape, box.offset))

    def usage(self) -> bytes:
        """A byte for each name in the checkpoint: 1 if this rank uses it, plus 2 if it claims it."""
        return bytes((name in self._used) + 2 * (name in self._claimed) for name in self.saved.names)

    def note_usage(self, of_all_ranks: bytes) -> None:
        pairs = list(zip(self.saved.names, of_all_ranks, strict=False))
        self.unused = [name for name, usage in pairs if not usage & 1]
        self._unexpected = [name for name, usage in pairs if usage == 2]

    def check(self) -> None:
        """Raises one error for all that does not fit."""
        lines = list(self.problems)
        if self.strict:
            lines += _listed("missing from it", [name for name in self.missing if name not in self.foreign])
            lines += _listed("in it, but not in the module", self._unexpected)
            if lines != self.problems:
                lines.append("Pass rename={old: new} for keys that have moved, or strict=False to go without")
            if foreign := [name for name in self.missing if name in self.foreign]:
                lines += _listed(f"saved for each of {self.saved.info.world_size} ranks", foreign)
                lines.append(
                    "On another world size, mark these PerRank(..., optional=True) or pass strict=False. "
                    "read(step, keys, rank=N) gives any old rank's copy"
                )
        if lines:
            error = MismatchError("\n  ".join([f"the state does not fit {self.saved.info.name}:", *lines]))
            error.missing, error.unused = tuple(self.missing), tuple(self.unused)
            raise error

    def finish(self) -> None:
        """Once the read has succeeded."""
        with torch.no_grad():
            for copy in self._copies:
                copy()
        for load in self._loads:
            load()
        name = self.saved.info.name
        if left := self.missing + self.tolerated:
            log.warning("%s has nothing on this world size for %s, left unchanged", name, ", ".join(left))
        if self._unexpected:
            log.warning("%s holds %s, which no module took", name, ", ".join(self._unexpected))


def _listed(heading: str, names: Sequence[str]) -> list[str]:
    return [f"{heading}: {', '.join(names)}"] if names else []


def combined_usage(ranks: Ranks, mine: bytes) -> bytes:
    """A collective: the bitwise or of every rank's Reader.usage."""

    def combine(each: list[bytes]) -> bytes:
        bits = functools.reduce(operator.or_, (int.from_bytes(usage, "little") for usage in each))
        return bits.to_bytes(max(map(len, each)), "little")

    return ranks.derive("usage", mine, combine)
