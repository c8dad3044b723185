"""Copies a state for dcp.async_save into pinned host memory that one save leaves for the next.

The copies from a GPU are queued on its current stream. So the caller goes on at once, its later kernels wait,
and whatever reads the staged state must call `wait` first.
"""

import copy
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import staging

from ...job import log
from .. import memory
from ..tensors import ORDINARY, is_addressable, is_wrapper, needs_pickle

_ALIGNMENT = 256
_PORTABLE = 1


class _Slab:
    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        #: It is set while a staged tensor lives.
        self.lent = False
        self.events: list[Any] = []
        self._address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self.memory)))
        self._driver: Any = None
        self._pin_tried = False
        for advice in (mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE):
            try:
                self.memory.madvise(advice)
            except OSError:
                continue

    def pin(self) -> None:
        """It asks the driver, since PyTorch would blame a failure in CUDA's runtime on its next kernel."""
        if not self._pin_tried:
            self._pin_tried, driver = True, ctypes.CDLL("libcuda.so.1")
            result = driver.cuMemHostRegister_v2(self._address, ctypes.c_size_t(len(self.memory)), _PORTABLE)
            if result:
                log.warning(
                    "the staging memory could not be pinned, so saves will block: CUDA error %d", result
                )
            else:
                self._driver = driver

    def wait(self) -> None:
        for event in self.events:
            event.synchronize()

    def unpin(self) -> bool:
        """Memory that is still registered must stay mapped."""
        self.wait()
        return not (self._driver and self._driver.cuMemHostUnregister(self._address))


#: DCP's users make a new writer for each save, so the process keeps the memory.
_slabs: list[_Slab] = []
_lock = threading.Lock()
#: A forked child has none of their memory, so it may neither use nor unmap them.
_inherited: list[_Slab] = []


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_slabs)
    _slabs.clear()


os.register_at_fork(after_in_child=_after_fork)


def free() -> None:
    """Frees the memory that no save is using."""
    with _lock:
        _slabs[:] = [slab for slab in _slabs if slab.lent or not slab.unpin()]


def _take(size: int) -> _Slab:
    with _lock:
        slab = next((each for each in _slabs if not each.lent and len(each.memory) >= size), None)
        if slab:
            slab.lent = True
    free()
    if slab is None:
        slab = _Slab(size)
        slab.lent = True
        with _lock:
            _slabs.append(slab)
    slab.wait()
    return slab


def wait() -> None:
    for slab in list(_slabs):
        slab.wait()


class _Staged(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """This is how it reaches a process that saves it."""
        wait()
        return dict, (dict(self),)


def _is_dense(tensor: Any) -> bool:
    return (
        type(tensor) in ORDINARY and not needs_pickle(tensor) and is_addressable(tensor) and tensor.nbytes > 0
    )


def _mapped(value: Any, dense: Callable[[torch.Tensor], Any], other: Callable[[Any], Any]) -> Any:
    """A tree like `value`, in which the functions have replaced its plain tensors and its other leaves."""
    if _is_dense(value):
        return dense(value)
    if is_wrapper(value):
        value = value.detach() if value.requires_grad else value
        names, context = value.__tensor_flatten__()
        inner = {name: getattr(value, name) for name in names}
        inner |= {name: _mapped(each, dense, other) for name, each in inner.items() if torch.is_tensor(each)}
        return type(value).__tensor_unflatten__(inner, context, value.shape, value.stride())
    if isinstance(value, dict):
        made = copy.copy(value)
        for key, item in value.items():
            made[key] = _mapped(item, dense, other)
        return made
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, dense, other) for item in value)
    return other(value)


def _copy_of(value: Any) -> Any:
    if type(value) in ORDINARY:
        return value if value.is_meta else value.detach().to("cpu", copy=True)
    if not isinstance(value, torch.Tensor | Mapping):
        return copy.deepcopy(value)
    # Only DCP knows how to stage its ShardedTensor.
    if not hasattr(staging, "DefaultStager"):
        return copy.deepcopy(staging.BlockingAsyncStager().stage({"value": value}))["value"]
    stager: Any = staging.DefaultStager(staging.StagingOptions(False, False, False, False))
    return stager.stage({"value": value})["value"]


def stage(state: Mapping[str, Any]) -> dict[str, Any]:
    # Tied weights stay one tensor, and so are stored once.
    tensors: dict[Any, torch.Tensor] = {}
    _mapped(
        dict(state), lambda tensor: tensors.setdefault(memory.view_of(tensor), tensor), lambda other: other
    )
    with torch.no_grad():
        copies = dict(zip(tensors, _copies(list(tensors.values())), strict=True))
    return _Staged(_mapped(dict(state), lambda tensor: copies[memory.view_of(tensor)], _copy_of))


def _copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if not tensors:
        return []
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    gpus = {tensor.get_device() for tensor in tensors if tensor.is_cuda}
    slab, at, copies = _take(sum(sizes)), 0, []
    # Every storage holds this object, so the slab is idle once they are all gone.
    loan = (ctypes.c_char * len(slab.memory)).from_buffer(slab.memory)
    weakref.finalize(loan, setattr, slab, "lent", False)
    events = {gpu: torch.cuda.Event(blocking=True) for gpu in gpus}
    if gpus:
        torch.cuda.current_stream(min(gpus)).query()  # This gives the thread a context.
        slab.pin()
    try:
        for tensor, size in zip(tensors, sizes, strict=True):
            target = torch.frombuffer(loan, dtype=torch.uint8, count=tensor.nbytes, offset=at)
            copies.append(target.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True))
            at += size
    finally:
        for gpu, event in events.items():
            event.record(torch.cuda.current_stream(gpu))
        slab.events = list(events.values())
    return copies
