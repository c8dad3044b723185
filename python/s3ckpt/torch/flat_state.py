"""The optimizer state of FSDP1's flat tensors, under the names of the parameters that went into them."""

import functools
from typing import Any

import torch

from ..paths import Key, Path
from . import compare, creating
from .items import Container, Tensor
from .modules import Slot
from .pieces import Pieces, pieces_of
from .reader import Phase, Reader
from .saved import Node
from .tensors import torch_dtype
from .writer import Writer


def _pieces(slot: Slot, tensor: torch.Tensor, where: str) -> Pieces:
    if slot.slice and tuple(tensor.shape) == (slot.slice.flat_length,):
        return slot.slice.cut(tensor, where)
    return pieces_of(tensor, where)


def save(writer: Writer, slot: Slot, state: Container, path: Path) -> None:
    for key, child in state.children.items():
        if isinstance(child, Tensor):
            # Parameters that share one `step` here must not share it in an optimizer that counts for each.
            tensor = child.value if child.value.ndim else child.value.clone()
            writer.tensor((*path, key), None, _pieces(slot, tensor, str(key)))
        else:
            child.save(writer, (*path, key))


def plan(
    reader: Reader, flat: torch.Tensor, slots: list[Slot], saved: list[tuple[Slot, Node | None]], live: Any
) -> dict[Key, Any]:
    """Joins the saved state of the parameters into that of their flat tensor."""
    length = slots[0].slice.flat_length if slots[0].slice else 0
    if not length:
        # FSDP1 never gives this rank a gradient for it, so its `step` would fall behind.
        return {}
    found: dict[Key, list[tuple[Slot, Node]]] = {}
    for slot, node in saved:
        for key, child in reader.children(node).items():
            found.setdefault(key, []).append((slot, child))
    state = {}
    for key, pairs in found.items():
        # Only a parameter that has dimensions tells state for each element from one number for all.
        slot, first = max(pairs, key=lambda pair: bool(pair[0].shape))
        if (
            first.is_tensor
            and first.entry
            and key != "step"
            and reader.saved.shape(first.entry) == slot.shape
        ):
            dtype, own = torch_dtype(first.entry.dtype, first.name), live.get(key)
            fits = isinstance(own, torch.Tensor) and (own.shape, own.dtype) == ((length,), dtype)
            state[key] = (
                own
                if fits and len(pairs) == len(slots)
                else torch.zeros(length, dtype=dtype, device=flat.device)
            )
            for slot, node in pairs:
                reader.fill(_pieces(slot, state[key], node.name), node, node.origin)
        else:
            copies = [creating.create(reader, node, node.origin) for _, node in pairs]
            state[key] = copies[0]
            reader.later(
                first.origin, functools.partial(_warn_unless_equal, reader, copies, first), Phase.CHECKS
            )
    return state


def _warn_unless_equal(reader: Reader, copies: list[Any], node: Node) -> None:
    if not all(compare.equal(copy, copies[0]) for copy in copies[1:]):
        what = "differs from that of other parameters in its flat parameter, which now share it"
        reader.warnings[what].append(node.name)
