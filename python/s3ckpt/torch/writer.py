"""Collects the entries of one save."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import values
from ..errors import UnsupportedError
from ..paths import Path, join
from ..state import Flags
from .parts import CONTAINERS, LAYOUTS, MODE, BytesPart, Part, TensorPart
from .pieces import Pieces
from .tensors import addressable


class Writer:
    def __init__(
        self, group_numbers: Mapping[str, int], *, local: bool, overlap: bool, allow_pickle: bool
    ) -> None:
        #: The index of each parameter group of an optimizer, among those of all ranks.
        self.group_numbers = group_numbers
        self._per_rank = local
        self._local = local
        self._overlap = overlap
        self._allow_pickle = allow_pickle
        self._parts: list[Part] = []
        self._layouts: dict[str, Any] = {}

    @contextlib.contextmanager
    def per_rank(self) -> Iterator[None]:
        before, self._per_rank = self._per_rank, True
        try:
            yield
        finally:
            self._per_rank = before

    def _value(self, name: str, value: object) -> None:
        flags = Flags.PER_RANK if self._per_rank else Flags.MAY_DIFFER
        if type(value) is bytes:
            self._parts.append(BytesPart(name, flags, value, "blob"))
        else:
            encoded = values.encode(value, name, allow_pickle=self._allow_pickle)
            self._parts.append(BytesPart(name, flags, encoded, "value"))

    def value(self, path: Path, value: object) -> None:
        self._value(join(path), value)

    def container(self, path: Path, kind: str) -> None:
        """Records what the names of the entries cannot tell: a list, a tuple or an empty dict."""
        self._value(CONTAINERS + join(path), kind)

    def file(self, name: str, data: bytes) -> None:
        self._parts.append(BytesPart(name, Flags.MAY_DIFFER, data, "file"))

    def tensor(self, path: Path, pieces: Pieces, flags: Flags) -> None:
        name = join(path)
        if not self._overlap:
            flags &= ~Flags.CAPTURE_NOW
        if self._per_rank:
            self._own_copy(name, pieces, flags & Flags.CAPTURE_NOW | Flags.PER_RANK)
        elif pieces.unplaced:
            raise UnsupportedError(f'{name} {pieces.unplaced}, or save with mode="local"')
        else:
            for box in pieces.boxes:
                self._parts.append(TensorPart(name, flags, addressable(box.tensor), pieces.shape, box.offset))

    def _own_copy(self, name: str, pieces: Pieces, flags: Flags) -> None:
        if pieces.sharded:
            self._layouts[name] = pieces.layout()
        held = [addressable(box.tensor) for box in pieces.boxes]
        if len(held) == 1:
            tensor = held[0]
        elif held:
            tensor = torch.cat([box.reshape(-1) for box in held])
        else:
            tensor = torch.empty(0, dtype=pieces.dtype, device="cpu")
        self._parts.append(TensorPart(name, flags, tensor, tuple(tensor.shape), (0,) * tensor.ndim))

    def finish(self) -> list[Part]:
        if self._layouts:
            self._parts.append(BytesPart(LAYOUTS, Flags.PER_RANK, values.encode(self._layouts), "value"))
        if self._local:
            self._parts.append(BytesPart(MODE, Flags.NONE, values.encode("local"), "value"))
        return self._parts
