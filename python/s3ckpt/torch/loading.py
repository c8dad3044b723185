"""Runs load_state_dict so that optimizers end up with exactly what they are given.

PyTorch's loader casts state to its parameter's dtype, turns strings into the text of a generator, fails on
some other iterables, and replaces the parameter groups with deep copies. Hooks undo that, for every optimizer
that the object being loaded holds, before any code of a subclass or a wrapper sees the result.
"""

import collections
import contextlib
import types
from collections.abc import Iterable, Iterator
from numbers import Number
from typing import Any, TypeVar

import torch

_Found = TypeVar("_Found")

_DEPTH = 4
_WIDTH = 1000


def held_by(holder: Any, kind: type[_Found]) -> list[_Found]:
    """The instances of `kind` among an object and its attributes, a few levels down."""
    found, level = {}, [holder]
    for _ in range(_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, kind):
                found[id(value)] = value
            if isinstance(value, dict | list | tuple):
                below += (
                    (value.values() if isinstance(value, dict) else value) if len(value) <= _WIDTH else ()
                )
            elif not isinstance(value, torch.Tensor | torch.nn.Module | type | types.ModuleType):
                below += getattr(value, "__dict__", {}).values()
        level = list({id(value): value for value in below}.values())
    return list(found.values())


def _survivable(value: Any) -> Any:
    """The value without the iterables that PyTorch's loader would fail to rebuild."""
    if isinstance(value, dict):
        return {key: _survivable(item) for key, item in value.items()}
    if type(value) in (list, tuple, collections.deque):
        return type(value)(map(_survivable, value))
    return None if isinstance(value, Iterable) and not isinstance(value, torch.Tensor | str) else value


def _exact(given: Any, loaded: Any) -> Any:
    """What was given, on the devices that the loader chose. A number that it converted stays so."""
    if isinstance(given, torch.Tensor):
        moved = isinstance(loaded, torch.Tensor) and loaded.device != given.device
        return given.to(loaded.device) if moved else given
    if isinstance(given, dict) and isinstance(loaded, dict):
        for key in given.keys() & loaded.keys():
            given[key] = _exact(given[key], loaded[key])
    elif isinstance(given, list | tuple | collections.deque) and type(loaded) is type(given):
        items = list(map(_exact, given, loaded))
        if any(item is not old for item, old in zip(items, given, strict=False)):
            limit = [given.maxlen] if isinstance(given, collections.deque) else []
            return type(given)(items, *limit)
    return given if isinstance(given, Iterable) or loaded is None else loaded


def put_back(optimizer: Any, given: dict[str, Any]) -> None:
    """Undoes what a loader did to the state and the settings that are still there."""
    for group, packed in zip(optimizer.param_groups, given["param_groups"], strict=True):
        for key, value in packed.items():
            if key != "params" and key in group and isinstance(value, Iterable):
                group[key] = value
        for tensor, number in zip(group["params"], packed["params"], strict=True):
            state, loaded = given["state"].get(number), optimizer.state.get(tensor)
            if isinstance(state, dict) and isinstance(loaded, dict):
                loaded.update(
                    {key: _exact(value, loaded[key]) for key, value in state.items() if key in loaded}
                )
            elif loaded is not None:
                optimizer.state[tensor] = _exact(state, loaded)


def settings_of(optimizer: Any) -> list[dict[str, Any]]:
    """Copies of the numbers in each parameter group, which is what a scheduler sets."""
    return [
        {
            key: value.detach().clone() if isinstance(value, torch.Tensor) else value
            for key, value in group.items()
            if isinstance(value, Number | tuple) or (type(value) is torch.Tensor and value.numel() == 1)
        }
        for group in optimizer.param_groups
    ]


def reset_settings(optimizer: Any, settings: list[dict[str, Any]]) -> None:
    """Undoes the work of a scheduler whose loader sets the rates, perhaps to those of another step."""
    for group, saved in zip(optimizer.param_groups, settings, strict=False):
        for key, value in saved.items():
            if isinstance(value, torch.Tensor) and isinstance(group.get(key), torch.Tensor):
                group[key].detach().copy_(value)
            else:
                group[key] = value


class _Hooks:
    def __init__(self) -> None:
        self._given: dict[str, Any] = {}
        self._groups: list[dict[str, Any]] = []
        self._state: Any = None

    def before(self, optimizer: Any, given: dict[str, Any]) -> dict[str, Any]:
        self._given, self._groups, self._state = given, optimizer.param_groups, optimizer.state
        numbers = {number for group in given["param_groups"] for number in group["params"]}
        state = {
            key: _survivable(value) if key in numbers else value for key, value in given["state"].items()
        }
        return given | {"state": state}

    def after(self, optimizer: Any) -> None:
        put_back(optimizer, self._given)
        # Wrappers and users hold on to the groups and the state, so these stay the same objects.
        for old, new in zip(self._groups, optimizer.param_groups, strict=True):
            if old is not new:
                old.clear()
                old.update(new)
        if self._state is not optimizer.state:
            self._state.clear()
            self._state.update(optimizer.state)
        vars(optimizer).update(param_groups=self._groups, state=self._state)


@contextlib.contextmanager
def exact_optimizers(holder: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for optimizer in held_by(holder, torch.optim.Optimizer):
            # A wrapper may skip Optimizer.__init__, and then has no hooks.
            if "_optimizer_load_state_dict_pre_hooks" in vars(optimizer):
                hooks = _Hooks()
                stack.enter_context(optimizer.register_load_state_dict_pre_hook(hooks.before))
                stack.enter_context(optimizer.register_load_state_dict_post_hook(hooks.after, prepend=True))
        yield
