"""A rank's outline: what it held at a save, and what the entries alone cannot tell about each thing.

docs/values.md lists the fields of a note. Ranks with equal outlines store one between them.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import DamagedError

Note = Mapping[str, Any]

_FIELDS = {
    "keys": str,
    "length": int,
    "empty": str,
    "class": str,
    "attributes": dict,
    "object": str,
    "same_as": str,
    "memory": list,
    "strides": list,
    "placements": list,
    "mesh": list,
    "parameter": bool,
    "requires_grad": bool,
    "varies": str,
    "position": list,
    "parameters": list,
}


@dataclass(frozen=True)
class Outline:
    #: By the name of an entry, a container or an object.
    notes: dict[str, Note]
    #: The names that these ranks held and some other rank did not.
    own: frozenset[str]
    #: The ranks that it describes, or none if it describes them all.
    ranks: list[int]

    def encode(self) -> bytes:
        fields = {"notes": self.notes, "own": sorted(self.own), "ranks": self.ranks}
        return json.dumps(fields, separators=(",", ":")).encode() if any(fields.values()) else b""

    @staticmethod
    def decode(data: bytes | bytearray, where: str) -> "Outline":
        try:
            fields = json.loads(data) if data else {"notes": {}, "own": [], "ranks": []}
            for note in fields["notes"].values():
                if any(type(value) is not _FIELDS.get(key, type(value)) for key, value in note.items()):
                    raise TypeError(f"the note {note} has a field of the wrong type")
            return Outline(fields["notes"], frozenset(fields["own"]), list(map(int, fields["ranks"])))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise DamagedError(f"{where} is not well-formed: {error!r}") from error


class Outlines:
    """Every rank's outline, as `rank` sees them. A rank of None stands for another world size."""

    def __init__(self, outlines: list[Outline], rank: int | None) -> None:
        self._all = sorted(outlines, key=lambda outline: outline.ranks)
        self._partial = frozenset().union(*(outline.own for outline in outlines))
        mine = (each for each in outlines if rank is not None and (rank in each.ranks or not each.ranks))
        self._mine = next(mine, None)
        #: Whether it is known what this very rank held.
        self.exact = self._mine is not None

    def __bool__(self) -> bool:
        return bool(self._all)

    def is_partial(self, name: str) -> bool:
        """Whether only some of the ranks held it."""
        return name in self._partial

    def is_mine(self, name: str) -> bool:
        """Whether this rank is known to have held it."""
        return self._mine is not None and (name not in self._partial or name in self._mine.own)

    def note(self, name: str) -> Note:
        """This rank's note on something that it held, or else that of the lowest rank that held it."""
        if self._mine and (name not in self._partial or name in self._mine.own):
            return self._mine.notes.get(name, {})
        if name in self._partial:
            return next(each.notes.get(name, {}) for each in self._all if name in each.own)
        return next((each.notes[name] for each in self._all if name in each.notes), {})
