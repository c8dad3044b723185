"""One plan of a restore: what to read, what does not fit, and what to do once the bytes have arrived."""

import contextlib
import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..errors import MismatchError
from ..job import log
from ..paths import Key, Path, join
from ..records import Entry
from ..state import Flags, State
from . import containers, memory
from .parts import Part, TensorPart, add_parts
from .pieces import Box, Pieces
from .saved import Node, Saved
from .tensors import DTYPE_NAMES, is_addressable, torch_dtype


class Hold(enum.IntEnum):
    """How firmly a live tensor keeps its memory, when another tensor that shares it needs other values."""

    #: It came from a state_dict, whose owner takes a new tensor in its place.
    INTERNAL = 0
    #: It is in one of the user's containers, which can take a new tensor in its place.
    LOOSE = 1
    #: It is a parameter, a buffer or a Shard, and nothing can take its place.
    FIXED = 2


class Phase(enum.IntEnum):
    """The order of the work after the read. An optimizer needs its module's final parameters."""

    COPIES = 0
    MODULES = 1
    OPTIMIZERS = 2
    OTHERS = 3
    #: Data, random generators and an optimizer's settings come last, since any loader may change them.
    DATA = 4
    CHECKS = 5


class Claim(NamedTuple):
    """A box of live memory that the plan fills from a saved tensor."""

    path: Path
    hold: Hold
    node: Node
    box: Box


class Place(NamedTuple):
    """How tensors are made, where the live state has none to fill."""

    device: torch.device
    #: The parameter, if they are its optimizer state.
    like: Any = None
    #: Whether tensors that were one at the save become one again. Data of the user's own gets copies.
    linked: bool = False
    #: The addresses of the parameters of the modules inside the object whose state this is.
    parameters: frozenset[int] = frozenset()


@dataclass
class Findings:
    """What a first plan showed, for the second to act on."""

    #: The saved names that no rank used.
    unused: frozenset[str]
    #: Live tensors that share memory with another, and must give way to new ones.
    displaced: set[Path] = field(default_factory=set)


class Reader:
    """Items plan their restore with it. Nothing live changes until the plan is carried out."""

    def __init__(
        self,
        saved: Saved,
        device: torch.device,
        *,
        strict: bool = True,
        cast: bool = False,
        meshes: Sequence[Any] | None = None,
        findings: Findings | None = None,
        world_size: int = 1,
    ) -> None:
        """Without `meshes`, it reads the whole checkpoint into whole tensors, and not this rank's share."""
        self.saved = saved
        self.strict = strict
        self.cast = cast
        self.meshes = meshes
        self.findings = findings
        self.world_size = world_size
        self.place = Place(device)
        self.parts: list[Part] = []
        self.claims: list[Claim] = []
        #: Whether a second plan, with findings, could do better than this one.
        self.wants_findings = False
        self.missing: list[str] = []
        #: Missing, and allowed to be.
        self.tolerated: list[str] = []
        #: Missing because they were saved per rank, on another world size.
        self.foreign: set[str] = set()
        #: Each fails the restore.
        self.problems: list[str] = []
        #: Names by what is to be said of them, once the restore has succeeded.
        self.warnings: dict[str, list[str]] = defaultdict(list)
        #: On the saved world size, what is hidden from this rank is for the rank that held it to use.
        self.used: set[str] = set(saved.hidden if saved.rank is None else ())
        #: The names that some rank must use, each with whether it lies in a module.
        self.expected: dict[str, bool] = {}
        #: Those of them that are this rank's own copies of per-rank entries.
        self.own_copies: set[str] = set()
        #: By id, what the first name of each live container or object is to hold.
        self.seen: dict[int, Any] = {}
        #: By id, the path of each object that is to be loaded, the object, and the state that it gets.
        self.given: dict[int, tuple[Path, Any, Any]] = {}
        #: Steps that need the whole plan, which run once every item has been planned.
        self.closing: list[Callable[[], object]] = []
        #: The tensors of the plan, by the memory that they had at the save.
        self.twins: dict[str, torch.Tensor] = {}
        #: By its live path, what was saved for each entry of a module. Modules are planned first.
        self.weights: dict[Path, Node] = {}
        self.loads: list[tuple[Phase, Path, Callable[[], object]]] = []
        self._targets: set[tuple[Any, ...]] = set()

    def has(self, node: Node | None, path: Path) -> bool:
        """Whether there is something for `path`, which is otherwise noted as missing."""
        if node is not None and not node.foreign:
            return True
        self.missing.append(join(path))
        if node is not None:
            self.foreign.add(join(path))
            self.use(node)
        return False

    def use(self, node: Node) -> None:
        if node.children:
            self.used.update(entry.name for entry in node.entries())
        elif node.entry:
            self.used.add(node.entry.name)

    def expect(self, node: Node | None, *, in_module: bool = False) -> None:
        """In a strict restore, some rank must use everything under this node."""
        for entry in node.entries() if node else ():
            self.expected[entry.name] = in_module or self.expected.get(entry.name, False)
            if entry.per_rank and self.saved.rank is not None:
                self.own_copies.add(entry.name)

    def is_unused(self, node: Node) -> bool:
        """Whether no rank has a place for it. Only the second plan can know, so the first asks for one."""
        self.wants_findings = True
        return self.findings is not None and all(e.name in self.findings.unused for e in node.entries())

    def is_displaced(self, path: Path) -> bool:
        return self.findings is not None and path in self.findings.displaced

    def inexact(self, path: Path, what: str, remedy: str) -> None:
        """Something cannot come back as it was. That fails a strict restore, and any other warns."""
        if self.strict:
            self.problems.append(f"{join(path)} {what}. {remedy}, or pass strict=False")
        else:
            self.warnings[what].append(join(path))

    def later(self, path: Path, load: Callable[[], object], phase: Phase = Phase.OTHERS) -> None:
        self.loads.append((phase, path, load))

    @contextlib.contextmanager
    def placing(self, **changes: Any) -> Iterator[None]:
        before, self.place = self.place, self.place._replace(**changes)
        try:
            yield
        finally:
            self.place = before

    def value(self, node: Node) -> Any:
        """The plain data that a node without children holds."""
        if node.decoded:
            return node.decoded[0]
        assert node.entry is not None
        self._note_source(node.entry)
        return self.saved.value(node.entry)

    def is_value(self, node: Node) -> bool:
        is_stored = node.entry is not None and node.entry.kind != "tensor" and not node.children
        return bool(node.decoded) or (is_stored and not node.foreign)

    def kind(self, node: Node) -> str | None:
        """ "dict", "list" or "tuple", or None if what was saved is no container."""
        if self.is_value(node):
            return containers.kind_of(self.value(node))
        return None if node.is_tensor or node.subclass else node.container or "dict"

    def children(self, node: Node | None) -> dict[Key, Node]:
        """Looks inside a stored value too, since a dict that holds a tensor now may not have then."""
        if node is None or node.subclass:
            return {}
        if not self.is_value(node):
            return node.children
        value = self.value(node)
        if not containers.kind_of(value):
            return {}
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        keyed = {containers.key_for(key, node.origin, self.saved.allow_pickle): item for key, item in pairs}
        return {key: Node((*node.origin, key), foreign=False, decoded=[item]) for key, item in keyed.items()}

    def children_like(self, node: Node | None, keys: Iterable[Any]) -> dict[Key, Node]:
        """Where DCP has made a string of one of these keys, the child goes under the key itself."""
        spelled = {str(key): key for key in keys} if self.saved.dcp else {}
        return {spelled.get(str(key), key): child for key, child in self.children(node).items()}

    def misfit(self, pieces: Pieces, node: Node, cast: bool = False) -> str:
        """Why the saved node cannot be read into these pieces, or an empty string if it can."""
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

    def fill(
        self, pieces: Pieces, node: Node, path: Path, hold: Hold | None = None, *, cast: bool = False
    ) -> None:
        """Reads a saved tensor into memory. `hold` is given for live memory, which others may share."""
        self.use(node)
        problem = self.misfit(pieces, node, cast)
        if problem or node.entry is None:
            self.problems.append(f"{join(path)} {problem}")
            return
        if not node.entry.per_rank:
            boxes = pieces.boxes
        elif len(pieces.boxes) == 1:
            boxes = [Box(pieces.boxes[0].tensor, (0,) * len(node.entry.shape))]
        else:
            boxes = []
            self._fill_from_joined(pieces, node.entry, path)
        for box in boxes:
            self.read(node.entry, box)
            if hold is not None:
                self.claims.append(Claim(path, hold, node, box))

    def _fill_from_joined(self, pieces: Pieces, entry: Entry, path: Path) -> None:
        """A rank's own copy of a shard of several boxes holds their elements one box after another."""
        joined = torch.empty(entry.shape, dtype=torch_dtype(entry.dtype, join(path)), device="cpu")
        self.read(entry, Box(joined, (0,)))
        runs = joined.split([box.tensor.numel() for box in pieces.boxes]) if pieces.boxes else ()
        for box, run in zip(pieces.boxes, runs, strict=True):
            self.later(path, functools.partial(box.tensor.copy_, run.view(box.tensor.shape)), Phase.COPIES)

    def read(self, entry: Entry, box: Box) -> None:
        """Fills a box of a saved tensor, converting its dtype if need be."""
        target = box.tensor
        self._note_source(entry)
        # Tied weights are one piece of memory, which is filled once.
        if not target.numel() or (view := memory.view_of(target)) in self._targets:
            return
        self._targets.add(view)
        if DTYPE_NAMES[target.dtype] != entry.dtype or not is_addressable(target):
            target = torch.empty(target.shape, dtype=torch_dtype(entry.dtype, entry.name), device="cpu")
            self.later((entry.name,), functools.partial(box.tensor.copy_, target), Phase.COPIES)
        flags = Flags.PER_RANK if entry.per_rank else Flags.NONE
        # A restore on the saved world size gives each rank its own copy unasked.
        source = self.saved.source.get(entry.name)
        named = None if self.meshes is not None and source == self.saved.rank else source
        self.parts.append(TensorPart(entry.name, flags, target, entry.shape, box.offset, named))

    def _note_source(self, entry: Entry) -> None:
        self.used.add(entry.name)
        if self.saved.rank is None and (entry.differs or entry.name in self.saved.source):
            self.warnings["differed between the ranks that saved, and now has the lowest rank's"].append(
                entry.name
            )

    def warn(self) -> None:
        if self.saved.rank is None:
            self.warnings["was held by only some ranks, and the lowest rank's counts"] += self.saved.hidden
        for what, names in self.warnings.items():
            if names:
                log.warning(
                    "in %s, each of these %s: %s", self.saved.info.name, what, ", ".join(dict.fromkeys(names))
                )

    def release(self) -> None:
        """Lets go of the plan's tensors now. Its steps refer back to it, so they would outlive it."""
        for held in (self.parts, self.claims, self.loads, self.closing, self.seen, self.given, self.twins):
            held.clear()

    def fetch(self, stream: int = 0) -> None:
        """Carries the plan out on this rank alone."""
        if self.problems:
            raise MismatchError("\n  ".join([f"cannot read {self.saved.info.name}:", *self.problems]))
        if self.parts:
            state = State()
            add_parts(state, self.parts, None, "read")
            self.saved.checkpoint.read(state, stream)
        with torch.no_grad():
            for _, _, load in self.loads:
                load()
