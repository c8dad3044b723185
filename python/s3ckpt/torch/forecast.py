"""Estimates the staging memory that a later save will need, without asking any object for its state again."""

import contextlib
from typing import Any

import torch

from ..errors import NoMemoryError
from ..paths import join
from ..root import Root
from ..state import State
from .pieces import local_of
from .ranks import Ranks
from .survey import Survey
from .tensors import add_box, is_addressable


def _moments(optimizer: Any, group: dict[str, Any]) -> int:
    """How many tensors like a parameter its first step is likely to make."""
    if "betas" in group:
        return 2 + bool(group.get("amsgrad"))
    return int(bool(group.get("momentum")) or not isinstance(optimizer, torch.optim.SGD))


def _bytes(tensor: Any) -> int:
    local = local_of(tensor)
    return local.numel() * local.element_size() if isinstance(local, torch.Tensor) else 0


def reserve_ahead(root: Root, ranks: Ranks, survey: Survey | None, *, shared: bool = True) -> None:
    """A collective, which a rank whose survey has failed joins too.

    It counts the state that optimizers will create, and if the upload is `shared`, only this replica's share.
    """
    if survey is None:
        ranks.replicas("forecast", [])
        return
    boxes = {f"{join(path)} {box.offset} {tuple(box.tensor.shape)}": box.tensor for path, box in survey.boxes}
    counts = [count if shared else 1 for _, count in ranks.replicas("forecast", list(boxes))]
    shares = {
        tensor.data_ptr(): (tensor, count) for tensor, count in zip(boxes.values(), counts, strict=True)
    }
    total = sum(tensor.nbytes // count for tensor, count in shares.values())
    for optimizer in (each.optimizer for each in survey.optimizers):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if not torch.nn.parameter.is_lazy(parameter):
                    total += _state_bytes(optimizer, group, parameter, shares)
    tensors = [tensor for tensor, _ in shares.values() if tensor.numel() and is_addressable(tensor)]
    if tensors:
        # One element tells the library whether the buffers serve a GPU, and which.
        sample = max(tensors, key=lambda tensor: (tensor.is_cuda, tensor.nbytes)).as_strided((1,), (1,))
        state = State()
        add_box(state, "sample", sample, (1,), (0,))
        with contextlib.suppress(NoMemoryError):  # A run that resumes may never save.
            root.reserve(state, more_bytes=total, wait=False)


def _state_bytes(optimizer: Any, group: Any, parameter: Any, shares: dict[int, tuple[Any, int]]) -> int:
    state, local = getattr(optimizer, "state", {}).get(parameter), local_of(parameter)
    if isinstance(state, dict) and state:
        size = sum(map(_bytes, state.values()))
    else:
        size = _moments(optimizer, group) * _bytes(local) * parameter.requires_grad
    is_dense = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout is torch.strided
    return int(size // shares.get(local.data_ptr() if is_dense else 0, (None, 1))[1])
