"""What the adapters in s3ckpt.frameworks build on, and where a state's walk meets them."""

import abc
import importlib
import sys
from collections.abc import Mapping
from typing import Any

from ..paths import Path
from .items import Item
from .modules import Describe, Slot

#: The adapters of frameworks whose objects may stand in a state as they are, by the framework's module.
_ADAPTERS = {"deepspeed": "deepspeed", "megatron.core.dist_checkpointing.mapping": "megatron"}


class Adapted(abc.ABC):
    """A value that makes its own item."""

    @abc.abstractmethod
    def item(self, path: Path, describe: Describe, slots: Mapping[int, list[Slot]]) -> Item:
        """`slots` has the parameters of the state's modules, but is complete only once the walk is over.

        The item's `plan` returns this object, so that nothing takes its place in the user's state.
        """


def expanded(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """The state with each framework's object replaced by what it stands for, which may be several keys."""
    result = dict(state)
    for framework, adapter in _ADAPTERS.items():
        if framework in sys.modules:
            importlib.import_module(f"..frameworks.{adapter}", __package__).expand(result, state)
    return result
