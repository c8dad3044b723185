"""All that an Accelerator has prepared or registered, as a state. See docs/frameworks/accelerate.md."""

import random
from collections.abc import Iterable
from typing import Any

import numpy
import torch
from accelerate import Accelerator
from accelerate.data_loader import SeedableRandomSampler
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import DistributedType

from ..errors import InvalidError, UnsupportedError
from ..torch import PerRank
from . import check_version


def unwrapped(prepared: Any) -> Any:
    """The optimizer or scheduler inside Accelerate's wrapper."""
    if isinstance(prepared, AcceleratedOptimizer):
        return unwrapped(prepared.optimizer)
    return unwrapped(prepared.scheduler) if isinstance(prepared, AcceleratedScheduler) else prepared


def refuse_unknown(accelerator: Accelerator) -> None:
    if accelerator.distributed_type in (DistributedType.MEGATRON_LM, DistributedType.XLA):
        raise UnsupportedError(
            f"s3ckpt cannot place the state of Accelerate's {accelerator.distributed_type.value} mode. "
            "Let it write a folder, and upload that"
        )


class _Process:
    """The random generators of this process."""

    def __init__(self, device: torch.device) -> None:
        self._device = None if device.type == "cpu" else device

    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "numpy": numpy.random.get_state(), "cpu": torch.get_rng_state()}
        if self._device:
            state["device"] = torch.get_device_module(self._device).get_rng_state(self._device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        numpy.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if self._device:
            torch.get_device_module(self._device).set_rng_state(state["device"], self._device)


class _Progress:
    """The count of accumulated batches, and what fixes the order of each loader's epoch."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    def _seedable(self, loader: Any) -> Any:
        sampler = loader.get_sampler()
        return sampler if isinstance(sampler, SeedableRandomSampler) else None

    def state_dict(self) -> dict[str, Any]:
        loaders = self._accelerator._dataloaders
        seeds = [getattr(self._seedable(loader), "initial_seed", None) for loader in loaders]
        return {
            "step": self._accelerator.step,
            "epochs": [each.iteration for each in loaders],
            "seeds": seeds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._accelerator.step = state["step"]
        for loader, epoch, seed in zip(
            self._accelerator._dataloaders, state["epochs"], state["seeds"], strict=False
        ):
            loader.set_epoch(epoch)
            if (sampler := self._seedable(loader)) is not None and seed is not None:
                sampler.initial_seed = seed


def _numbered(name: str, values: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}_{index}" if index else name: value for index, value in enumerate(values)}


def state_of(accelerator: Accelerator) -> dict[str, Any]:
    """What `save_state` would save, for a Checkpointer. All of it is restored in place."""
    check_version("accelerate")
    refuse_unknown(accelerator)
    if not accelerator._models:
        raise InvalidError("the Accelerator holds no model. Call state_of after prepare")
    schedulers = [unwrapped(each) for each in accelerator._schedulers]
    loaders = [each for each in accelerator._dataloaders if getattr(each, "use_stateful_dataloader", False)]
    return {
        **_numbered("model", accelerator._models),
        **_numbered("optimizer", map(unwrapped, accelerator._optimizers)),
        **_numbered("scheduler", schedulers),
        **_numbered("scaler", filter(None, [accelerator.scaler])),
        **_numbered("loader", (PerRank(each, optional=True) for each in loaders)),
        **_numbered("registered", map(unwrapped, accelerator._custom_objects)),
        "random": PerRank(_Process(accelerator.device), optional=True),
        "accelerator": _Progress(accelerator),
    }
