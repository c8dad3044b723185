"""Keeps GPU memory still until a save has copied it."""

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._native import Owner
from ..job import Job
from ..root import Root
from .overlap import Steps, Watch


def _hook(method: Callable[[Any], None]) -> Any:
    """It does not keep the method's object alive, and torch.compile leaves it out of a step's graph."""
    reference = weakref.WeakMethod(method)

    def hook(optimizer: Any, *_: object) -> None:
        if bound := reference():
            bound(optimizer)

    return torch._disable_dynamo(hook)  # type: ignore[attr-defined]


class Fence:
    def __init__(self, root: Root, before_steps: bool) -> None:
        self._root = root
        self._gpus: set[int] = set()
        self._owner = Owner("this fence was made before a fork")
        self._steps = Steps()
        #: The saves whose copies may be under way, and the streams that wait for them all.
        self._watches: list[Watch] = []
        self._fenced: set[tuple[int, ...]] = set()
        self._hooks: list[Any] = []
        if before_steps:
            # The hooks are for every optimizer, since the one that will step may not be in the state.
            self._hooks.append(register_optimizer_step_pre_hook(_hook(self._before_step)))
            self._hooks.append(register_optimizer_step_post_hook(_hook(self._steps.after)))
            for hook in self._hooks:
                weakref.finalize(self, hook.remove)

    def stream(self, gpus: set[int]) -> int:
        """Tells the library the current stream of each GPU seen so far, and returns one of them."""
        self._gpus |= gpus
        stream = 0
        for index in self._gpus:
            stream = torch.cuda.current_stream(index).cuda_stream
            self._root.use_stream(index, stream)
        return stream

    def watch(self) -> Watch | None:
        """Says which memory a save may copy late. Without overlap there is none."""
        return self._steps.watch() if self._hooks else None

    def expect(self, watch: Watch) -> None:
        self._watches.append(watch)
        self._fenced.clear()

    def _is_due(self) -> bool:
        # An optimizer that steps in a forked child cannot change the memory that the parent saves.
        if not self._watches or self._owner.inherited:
            return False
        for watch in self._watches:
            watch.end()
        return True

    def set(self) -> None:
        """Makes the current streams wait. An optimizer may step on other streams than the last one did."""
        if self._is_due():
            streams = tuple(torch.cuda.current_stream(index).cuda_stream for index in self._gpus)
            if streams not in self._fenced:
                self._root.fence(self.stream(set()))
                self._fenced.add(streams)
            if self._root.captured():
                self._watches.clear()

    def excuse(self) -> None:
        """Call it before the library itself writes to the state."""
        self.set()
        self._steps.excuse()

    def _before_step(self, optimizer: Any) -> None:
        if self._owner.inherited:
            return
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        self._steps.before(optimizer, capturing)
        if not capturing:
            self.set()
        elif self._is_due():
            # A graph may be replayed on any stream, so the host waits.
            while not self._root.captured():
                time.sleep(0.001)

    def close(self) -> None:
        self._watches.clear()
        for hook in self._hooks:
            hook.remove()


@torch.no_grad()
def release(job: Job, early: list[torch.Tensor], late: list[torch.UntypedStorage]) -> None:
    """Lets PyTorch reuse the GPU memory that only the save held, such as what a state_dict made.

    The current stream already waits for the copies of `early`, and the allocator now waits for that stream.
    """
    streams: dict[int, Any] = {}
    for tensor in early:
        if (index := tensor.get_device()) not in streams:
            streams[index] = torch.cuda.current_stream(index)
        tensor.record_stream(streams[index])
    job.hold_only(late)
