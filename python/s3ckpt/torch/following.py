"""Keeps a state, or an inference engine, at a run's latest checkpoint."""

import os
from collections.abc import Callable, Iterator

import torch

from ..checkpoint import Checkpoint
from ..errors import Error, InvalidError
from ..paths import join, split
from ..records import Entry, Info, Report
from ..root import Root
from ..state import State
from .restoring import Restore, Restored
from .tensors import add_box, torch_dtype


class Follower:
    """Comes from Checkpointer.follow. Iterating fetches and applies each checkpoint, and gives its step."""

    def __init__(
        self,
        root: Root | None,
        begin: Callable[[], Restore] | None,
        stream_for: Callable[[Restore], int],
        *,
        key: str | None,
        poll: float,
        timeout: float | None,
        mirror_folder: str | os.PathLike[str] | None,
    ) -> None:
        #: The result of the last `apply`.
        self.restored: Restored | None = None
        self._stream_for, self._timeout = stream_for, timeout
        self._prefix = None if key is None else f"{join([key])}/" if key else ""
        self._changed: dict[str, Entry] = {}
        planned: list[Restore] = []
        self._planned = planned

        def prepare(checkpoint: Checkpoint, described: State) -> None:
            assert begin is not None
            planned[:] = [begin()]
            planned[0].prepare(checkpoint, described)

        self._follower = root and root.follow(
            prepare if begin else None, prefix=self._prefix, poll=poll, mirror_folder=mirror_folder
        )

    def close(self) -> None:
        """Frees the follower's copy of the checkpoint. On another thread, this ends a `fetch` or a loop."""
        if self._follower:
            self._follower.close()
        self._planned.clear()

    def __enter__(self) -> "Follower":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_follower"):
            self.close()

    def __iter__(self) -> Iterator[int]:
        while (step := self.fetch(self._timeout)) is not None:
            self.apply()
            yield step

    def fetch(self, timeout: float | None = None) -> int | None:
        """Waits for a new checkpoint, fetches it and returns its step, or None after `timeout` seconds.

        The state is not changed, so a server may go on using it on other threads.
        """
        if not self._follower or (checkpoint := self._follower.fetch(timeout)) is None:
            return None
        if self._prefix is not None:
            self._changed = {
                entry.name: entry
                for entry in checkpoint.entries()
                if entry.name.startswith(self._prefix) and entry.kind == "tensor" and not entry.per_rank
                if entry.name in self._changed or self._follower.has_changed(entry.name)
            }
        return checkpoint.info.step

    @property
    def _checkpoint(self) -> Checkpoint:
        if not self._follower or self._follower.checkpoint is None:
            raise InvalidError("the follower holds no checkpoint; fetch one first")
        return self._follower.checkpoint

    @property
    def info(self) -> Info:
        """Describes the checkpoint that was fetched last."""
        return self._checkpoint.info

    @property
    def report(self) -> Report:
        """`stored_bytes` counts what the last fetch received."""
        assert self._checkpoint and self._follower
        return self._follower.report

    def apply(self) -> None:
        """Makes the state equal to the checkpoint that was fetched. It makes no request."""
        if not self._follower or not self._checkpoint or not self._planned:
            return
        restore = self._planned.pop()
        try:
            report = self._follower.apply(self._stream_for(restore))
        except Error as error:
            restore.explain(error)
            raise
        self.restored = restore.finish(report)

    def changed(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each tensor under `key` that has changed since this last ran to its end.

        Each is whole, on the CPU, and has its name in the model's state dict. It makes no request.
        """
        if self._prefix is None:
            raise InvalidError('changed() needs a key, as in follow(state, key="model")')
        return self._read_changed(self._prefix)

    def _read_changed(self, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
        changed = self._changed  # A fetch makes a new dict, so what it finds meanwhile is not cleared below.
        for name, entry in list(changed.items()):
            state = State()
            tensor = torch.empty(entry.shape, dtype=torch_dtype(entry.dtype, name), device="cpu")
            add_box(state, name, tensor, entry.shape, (0,) * tensor.ndim)
            self._checkpoint.read(state)
            yield ".".join(map(str, split(name.removeprefix(prefix)))), tensor
        changed.clear()
