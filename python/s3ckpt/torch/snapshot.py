"""The GPU memory into which a save copies the state first, so that the trainer need not wait for the bus."""

import contextlib

import torch

from ..errors import InvalidError
from ..job import log
from ..root import Root
from .description import Described

#: Unless it is given a size, it leaves this share of the GPU's memory free.
_HEADROOM = 0.05


class Snapshot:
    """It keeps its memory between saves, so that the trainer's peak does not depend on them."""

    def __init__(self, limit: bool | int) -> None:
        if not isinstance(limit, int) or limit < 0:
            raise InvalidError(f"gpu_snapshot is True, False or a number of bytes, not {limit!r}")
        self.enabled = bool(limit)
        self._limit = None if limit is True else limit
        self._wanted = (0, 0)
        self._buffer: torch.Tensor | None = None

    def lend(self, root: Root, described: Described) -> tuple[int, int] | None:
        """The address and the size of the memory, which joins what the save holds."""
        if not (self.enabled and described.gpus):
            return None
        wanted = max((root.spare_size(described.state, gpu), gpu) for gpu in described.gpus)
        if wanted[1] != self._wanted[1]:
            self._buffer, self._wanted = None, (0, wanted[1])
        if wanted[0] > self._wanted[0]:
            self._grow(*wanted)
            self._wanted = wanted
        if self._buffer is None:
            return None
        described.state.owners.append(self._buffer)
        described.late.append(self._buffer.untyped_storage())
        return self._buffer.data_ptr(), self._buffer.nbytes

    def _size(self) -> int:
        return 0 if self._buffer is None else self._buffer.nbytes

    def _grow(self, wanted: int, gpu: int) -> None:
        """It gives up its memory only for more, since what PyTorch gets back does not count as free."""
        free, total = torch.cuda.mem_get_info(gpu)
        size = min(wanted, self._limit or free - int(_HEADROOM * total))
        if size > self._size():
            self._buffer = None
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                self._buffer = torch.empty(size, dtype=torch.uint8, device=f"cuda:{gpu}")
        if self._size() < min(wanted, self._limit or wanted):
            text = "GPU %d has room for %.1f of the snapshot's %.1f MB, so each save waits for the rest"
            log.warning(text, gpu, self._size() / 1e6, wanted / 1e6)

    def close(self) -> None:
        self._buffer = None
