"""Records what the items of one save say about themselves, and does as little else as it can.

A Description is made from this record alone. So where two saves have equal signatures, and their tensors
share memory alike, the first one's description serves the second.
"""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .. import values
from ..paths import Key, Path, join
from ..records import Kind
from ..state import Flags
from . import containers, subclasses
from .making import tensor_note
from .parts import CONTAINERS
from .pieces import Pieces, is_dtensor
from .tensors import ORDINARY

#: The size up to which the library keeps each rank's copy of a tensor that differs.
SMALL_BYTES = 64 << 10

#: All that a description asks of any tensor, of its own memory but for the address, and of a DTensor.
_ROLE = [type, operator.attrgetter("requires_grad"), operator.attrgetter("is_leaf")]
_MEMORY = [
    *map(operator.attrgetter, ("dtype", "shape", "device")),
    *(torch.Tensor.stride, torch.Tensor.is_conj, torch.Tensor.is_neg),
]
_SPREAD = [operator.attrgetter(f"_spec.{field}") for field in ("placements", "mesh", "tensor_meta")]


def _columns(tensors: list[Any], questions: list[Any]) -> list[list[Any]]:
    """Asking all tensors one question at a time runs no Python for each."""
    return [list(map(question, tensors)) for question in questions]


def _spreads(tensors: list[Any]) -> list[list[Any]]:
    """Placements of different classes may count as equal, and yet cut a tensor differently."""
    columns = _columns(tensors, _SPREAD)
    return [*columns, list(map(type, itertools.chain.from_iterable(columns[0])))]


class Context(NamedTuple):
    """What the items around an entry say about it."""

    per_rank: bool = False
    #: It is inside a Scoped, so its name already tells which ranks hold it.
    scoped: bool = False


class Blob(NamedTuple):
    kind: Kind
    #: Where its bytes are in the writer's `blobs`.
    number: int


#: A branch has its form in the place of content. A common tensor has not been taken apart yet.
Content = str | Blob | torch.Tensor | Pieces | subclasses.Parts


class Writer:
    def __init__(self, *, local: bool, allow_pickle: bool) -> None:
        self.local = local
        self.allow_pickle = allow_pickle
        #: Whether the first release would misread an entry.
        self.needs_feature = False
        #: For each name that this rank holds: its path, context and flags, which of `parameters` it is
        #: optimizer state of, where its part of `memory` ends, and whatever else tells its content apart.
        #: For a common tensor, that starts with whether it is to be detached.
        self.things: list[tuple[Path, Context, Flags, int, int, Any]] = []
        self.contents: list[Content] = []
        self.parameters: list[Any] = [None]
        #: The files and markers, which take no part in the census.
        self.extras: list[tuple[str, Flags, Blob]] = []
        self.notes: dict[str, Any] = {}
        #: What may change while the description holds: the tensors that have the elements, and bytes.
        self.memory: list[torch.Tensor] = []
        self.blobs: list[bytes] = []
        self._dtensors: list[Any] = []
        self._context = Context(per_rank=local)
        self._beside = 0
        self._objects: dict[int, str] = {}

    def signature(self) -> list[Any] | None:
        """It refers to no tensor. It is None if one has no strides or no storage."""
        parameters = self.parameters[1:]
        spread = {kind for kind, one in {type(each): each for each in parameters}.items() if is_dtensor(one)}
        try:
            sizes = map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, self.memory))
            return [
                (self.local, self.allow_pickle, self.needs_feature, self.things, self.extras, self.notes),
                (_columns(self.memory, _ROLE + _MEMORY), list(map(bool, sizes))),
                (_columns(self._dtensors, _ROLE), _spreads(self._dtensors)),
                list(map(type, parameters)),
                _columns([each for each in parameters if type(each) not in spread], _MEMORY),
                _spreads([each for each in parameters if type(each) in spread]),
            ]
        except RuntimeError:
            return None

    @contextlib.contextmanager
    def within(self, **changes: bool) -> Iterator[None]:
        """Sets fields of the context for the entries that are added inside the block."""
        before, self._context = self._context, self._context._replace(**changes)
        try:
            yield
        finally:
            self._context = before

    def beside(self, parameter: torch.Tensor | None) -> None:
        """Says whose optimizer state the next tensors are, if anyone's."""
        self._beside = 0 if parameter is None else len(self.parameters)
        if parameter is not None:
            self.parameters.append(parameter)

    def note(self, name: str, fields: Mapping[str, Any]) -> None:
        if fields:
            self.notes.setdefault(name, {}).update(fields)

    def _add(self, path: Path, content: Content, look: Any, flags: Flags = Flags.NONE) -> None:
        self.things.append((path, self._context, flags, self._beside, len(self.memory), look))
        self.contents.append(content)

    def _blob(self, data: bytes, kind: Kind) -> Blob:
        self.blobs.append(data)
        return Blob(kind, len(self.blobs) - 1)

    def value(self, path: Path, value: object) -> None:
        if type(value) is bytes:
            blob = self._blob(value, "blob")
        else:
            blob = self._blob(values.encode(value, join(path), allow_pickle=self.allow_pickle), "value")
        self._add(path, blob, blob)

    def branch(self, path: Path, marker: str | None = None) -> None:
        """Adds a name with others under it. `marker` says that it is a list, a tuple or an empty dict."""
        form = "sequence" if marker in ("list", "tuple") else "branch"
        self._add(path, form, form)
        if marker:
            flags = Flags.PER_RANK if self._context.per_rank else Flags.MAY_DIFFER
            self.extras.append((CONTAINERS + join(path), flags, self._blob(values.encode(marker), "value")))

    def container(self, path: Path, container: Any, keys: list[Key]) -> None:
        kind = containers.kind_of(container)
        self.branch(path, kind if kind != "dict" or not keys else None)
        if type(container) is not dict or len(keys) > 1:
            self.note(join(path), containers.note_of(container, keys, join(path)))

    def object(self, path: Path, value: object) -> None:
        """Notes that what is at `path` came from an object's state_dict, and is no data of the user's."""
        name = join(path)
        if not self._context.scoped:
            self.note(name, {"object": values.class_name(type(value))})
        if (first := self._objects.setdefault(id(value), name)) != name:
            self.note(name, {"same_as": first})

    def file(self, name: str, data: bytes) -> None:
        self.extras.append((name, Flags.MAY_DIFFER, self._blob(data, "file")))

    def tensor(
        self, path: Path, value: Any, pieces: Pieces | None, flags: Flags = Flags.NONE, detach: bool = False
    ) -> None:
        """`value` is the live tensor, or None if the pieces alone describe it. A common one needs none."""
        if pieces is not None:
            self.note(join(path), tensor_note(value, self.parameters[self._beside]))
            self._add(path, pieces, self._hold(pieces), flags)
        elif type(value) in ORDINARY:
            self.memory.append(value)
            self._add(path, value, (detach,), flags)
        else:
            self.memory.append(value._local_tensor)
            self._dtensors.append(value)
            self._add(path, value, (detach, getattr(value, "_is_param", False)), flags)

    def _hold(self, pieces: Pieces) -> tuple[Any, ...]:
        self.memory += [box.tensor for box in pieces.boxes]
        return (
            pieces.shape,
            pieces.dtype,
            pieces.sharded,
            pieces.unplaced,
            [box.offset for box in pieces.boxes],
        )

    def subclass(self, path: Path, value: torch.Tensor, parts: subclasses.Parts, flags: Flags) -> None:
        self.note(join(path), tensor_note(value, self.parameters[self._beside]))
        self.needs_feature |= not parts.transparent
        self.memory += parts.local.values()
        placed = parts.placed and [(leaf, self._hold(pieces)) for leaf, pieces in parts.placed.items()]
        recipes = [parts.stored(per_rank, self.allow_pickle) for per_rank in (False, True)]
        self._add(path, parts, (list(parts.local), placed, recipes), flags)
