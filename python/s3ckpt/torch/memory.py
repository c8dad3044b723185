"""Which tensors share memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch


def view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """It is equal for two tensors that are the same elements in the same order."""
    strides = None if tensor.is_contiguous() else strides_of(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, strides


def strides_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides, with 0 for a dimension of one element, whose stride means nothing."""
    return tuple(step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def length(tensor: torch.Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def may_repeat(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and may_repeat_elements(tensor.shape, tensor.stride())


def may_repeat_elements(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two indices may name one element, as after `expand` or `unfold`."""
    reach = 1
    for step, size in sorted((step, size) for size, step in zip(shape, strides, strict=True) if size > 1):
        if step < reach:
            return 0 not in shape
        reach += step * (size - 1)
    return False


def clusters(tensors: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """The indices of each run of two or more tensors whose address ranges intersect, lowest address first."""
    starts = sorted((t.get_device(), t.data_ptr(), index) for index, t in enumerate(tensors) if t.numel())
    run: list[int] = []
    end = (0, 0)
    for device, start, index in starts:
        stop = (device, start + length(tensors[index]))
        if run and (device, start) < end:
            run.append(index)
            end = max(end, stop)
            continue
        if len(run) > 1:
            yield run
        run, end = [index], stop
    if len(run) > 1:
        yield run


def sharing(addresses: Sequence[int], lengths: Sequence[int]) -> dict[int, tuple[int, int]]:
    """For each range that starts inside another: the index of their run's first, and the distance to it."""
    found, first, end = {}, 0, 0
    for index in sorted(range(len(addresses)), key=addresses.__getitem__):
        start = addresses[index]
        if start < end:
            found[index] = first, start - addresses[first]
            end = max(end, start + lengths[index])
        else:
            first, end = index, start + lengths[index]
    return found


def _scratch(first: torch.Tensor, second: torch.Tensor) -> list[torch.Tensor]:
    """Views of new, zeroed host memory that lie as the two tensors do. Their last dimension counts bytes."""
    start = min(first.data_ptr(), second.data_ptr())
    size = max(tensor.data_ptr() + length(tensor) for tensor in (first, second)) - start
    memory = torch.zeros(size, dtype=torch.uint8, device="cpu")
    return [
        memory.as_strided(
            (*tensor.shape, tensor.element_size()),
            (*(step * tensor.element_size() for step in tensor.stride()), 1),
            tensor.data_ptr() - start,
        )
        for tensor in (first, second)
    ]


def ranges_intersect(first: torch.Tensor, second: torch.Tensor) -> bool:
    low, high = sorted((first, second), key=torch.Tensor.data_ptr)
    return high.data_ptr() < low.data_ptr() + length(low)


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For two tensors whose ranges intersect. Two columns of a matrix, for example, share no element."""
    if first.data_ptr() == second.data_ptr() or (first.is_contiguous() and second.is_contiguous()):
        return True
    ours, theirs = _scratch(first, second)
    ours.fill_(1)
    return bool(theirs.any())


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in row-major order, with one more dimension for their bytes."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = torch.empty_like(flat, memory_format=torch.contiguous_format).copy_(flat)
    return flat.view(torch.uint8).view(*tensor.shape, tensor.element_size())


def can_hold_both(targets: Sequence[torch.Tensor], contents: Sequence[torch.Tensor]) -> bool:
    """Whether two overlapping targets would each still have its contents, once both were filled."""
    views = _scratch(*targets)
    wanted = [as_bytes(value.to(target.dtype)) for target, value in zip(targets, contents, strict=True)]
    for view, value in zip(views, wanted, strict=True):
        view.copy_(value)
    return torch.equal(views[0], wanted[0])


def can_hold(target: torch.Tensor, contents: torch.Tensor) -> bool:
    """Whether the contents are equal at all the indices that name one element of the target."""
    elements = length(target) // target.element_size()
    places = torch.arange(elements, device="cpu").as_strided(target.shape, target.stride())
    wanted = as_bytes(contents.to(target.dtype))
    held = wanted.new_empty(elements, target.element_size())
    held[places] = wanted
    return torch.equal(held[places], wanted)
