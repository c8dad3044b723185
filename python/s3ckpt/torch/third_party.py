"""The few objects of other packages whose state_dict or load_state_dict does not do what its name says."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..errors import UnsupportedError
from ..paths import Path, join
from .tensors import is_instance


def is_engine(value: object) -> bool:
    return is_instance(value, "DeepSpeedEngine", "deepspeed.runtime.engine")


def refuse_engines(modules: Iterable[torch.nn.Module], path: Path) -> None:
    """An engine stands for several keys beside its own, which only the top of a state has room for."""
    if any(map(is_engine, modules)):
        raise UnsupportedError(
            f"{join(path)} holds a DeepSpeed engine. Give the engine a key of its own at the top of the state"
        )


def refuse_placeholders(tensors: Mapping[Any, Any], path: Path) -> None:
    """DeepSpeed ZeRO-3 leaves empty tensors in a model, and keeps the real ones elsewhere.

    Its marks are lost in a state_dict, where only a weight with no elements gives it away.
    """
    for key, tensor in tensors.items():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested:
            continue
        if hasattr(tensor, "ds_id") or (tensor.shape == (0,) and str(key).rpartition(".")[2] == "weight"):
            raise UnsupportedError(
                f"{join((*path, str(key)))} is a placeholder for data that lies elsewhere, as under "
                "DeepSpeed ZeRO-3. Put the engine itself in the state"
            )


def load_quantization(module: torch.nn.Module, state: dict[str, Any]) -> None:
    """Takes from `state` the scales of bitsandbytes' 4-bit weights, which it saves but cannot load."""
    for prefix, submodule in module.named_modules(remove_duplicate=False):
        weight: Any = dict(submodule._parameters.items()).get("weight")
        if not is_instance(weight, "Params4bit", "bitsandbytes.nn") or weight.quant_state is None:
            continue
        start = f"{prefix}.weight.".lstrip(".").replace("_checkpoint_wrapped_module.", "")
        fields = {key.removeprefix(start): state.pop(key) for key in list(state) if key.startswith(start)}
        if fields:
            vars(weight.quant_state).update(vars(type(weight.quant_state).from_dict(fields, weight.device)))


class Partitioned:
    """PyTorch's ZeroRedundancyOptimizer, as an optimizer that has state only for this rank's parameters.

    Its own state_dict needs all the state gathered on one rank first.
    """

    def __init__(self, optimizer: Any, path: Path) -> None:
        if optimizer._overlap_with_ddp:
            raise UnsupportedError(
                f"{join(path)} uses overlap_with_ddp, whose state s3ckpt cannot load. Turn it off"
            )
        self._outer, self._inner = optimizer, optimizer.optim
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        self._numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self.owned = {id(tensor) for group in self._inner.param_groups for tensor in group["params"]}

    @staticmethod
    def fits(optimizer: object) -> bool:
        return is_instance(optimizer, "ZeroRedundancyOptimizer", "torch.distributed.optim")

    def state_dict(self) -> dict[str, Any]:
        state = {self._numbers.get(id(key), key): value for key, value in self._inner.state.items()}
        return torch.optim.Optimizer.state_dict(self._outer) | {"state": state}

    def load_state_dict(self, packed: dict[str, Any]) -> None:
        groups = [
            saved | {"params": [self._numbers[id(tensor)] for tensor in live["params"]]}
            for saved, live in zip(packed["param_groups"], self._inner.param_groups, strict=True)
        ]
        self._inner.load_state_dict({"state": packed["state"], "param_groups": groups})
        torch.optim.Optimizer.load_state_dict(self._outer, packed | {"state": {}})
