"""Keeps GPU memory still until a save has copied it."""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._native import Owner
from ..root import Root


class Fence:
    def __init__(self, root: Root, before_steps: bool) -> None:
        self._root = root
        self._gpus: set[int] = set()
        self._due = False
        self._owner = Owner("this fence was made before a fork")
        self._hook: Any = None
        if before_steps:
            # The hook is for every optimizer, since the one that will step may not be in the state.
            reference = weakref.WeakMethod(self.set)
            self._hook = register_optimizer_step_pre_hook(lambda *_: (reference() or (lambda: None))())
            weakref.finalize(self, self._hook.remove)

    def stream(self, gpus: set[int]) -> int:
        """Tells the library the current stream of each GPU seen so far, and returns one of them."""
        self._gpus |= gpus
        stream = 0
        for index in self._gpus:
            stream = torch.cuda.current_stream(index).cuda_stream
            self._root.use_stream(index, stream)
        return stream

    def expect(self) -> None:
        self._due = True

    def set(self) -> None:
        # An optimizer that steps in a forked child cannot change the memory that the parent saves.
        if self._due and not self._owner.inherited:
            self._root.fence(self.stream(set()))
            self._due = False

    def close(self) -> None:
        self._due = False
        if self._hook is not None:
            self._hook.remove()
