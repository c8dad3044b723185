"""Tries a module's load_state_dict on stand-ins, to learn whether it resizes or renames entries."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch


class Outcome(NamedTuple):
    missing: set[str]
    unexpected: set[str]
    #: The module's state_dict after the load. Only the shapes and dtypes mean anything.
    state: dict[str, Any]


def _stand_in(tensor: Any, real: bool) -> Any:
    if not isinstance(tensor, torch.Tensor):
        return tensor
    if torch.nn.parameter.is_lazy(tensor):
        return type(tensor)(requires_grad=False, device="cpu", dtype=tensor.dtype)  # type: ignore[call-arg]
    blank = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu" if real else "meta")
    return torch.nn.Parameter(blank, False) if isinstance(tensor, torch.nn.Parameter) else blank


@contextlib.contextmanager
def _stand_ins(module: torch.nn.Module, is_involved: Callable[[str], bool]) -> Iterator[None]:
    """The modules themselves stay, since hooks refer to them. Their attributes are swapped for copies."""
    before = [(prefix, submodule, dict(vars(submodule))) for prefix, submodule in module.named_modules()]
    try:
        for prefix, submodule, attributes in before:
            real, fields = is_involved(prefix), vars(submodule)
            for name, value in attributes.items():
                fields[name] = (
                    copy.copy(value) if isinstance(value, dict | list | set) else _stand_in(value, real)
                )
            for tensors in (submodule._parameters, submodule._buffers):
                tensors.update({name: _stand_in(tensor, real) for name, tensor in tensors.items()})
            # Hooks that run after the load, such as FSDP2's, would take the stand-ins for the new parameters.
            submodule._load_state_dict_post_hooks.clear()
        yield
    finally:
        for _, submodule, attributes in before:
            vars(submodule).clear()
            vars(submodule).update(attributes)


def rehearse(
    module: torch.nn.Module, state: dict[str, Any], is_involved: Callable[[str], bool]
) -> Outcome | None:
    """None if the module refuses the state. Only submodules whose prefix `is_involved` get memory."""
    try:
        with _stand_ins(module, is_involved), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            keys = module.load_state_dict(state, strict=False)
            return Outcome(set(keys.missing_keys), set(keys.unexpected_keys), module.state_dict())
    except Exception:  # The mismatch that led here is then reported as it is.
        return None
