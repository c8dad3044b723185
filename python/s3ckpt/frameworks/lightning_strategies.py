"""Makes Lightning's sharded strategies use s3ckpt's CheckpointIO.

They accept a plug-in, ignore it, and write files of their own. Nothing tells the plug-in so, and nothing lets
it step in. Importing this module therefore wraps their methods, which still serve any other plug-in.
"""

import abc
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.fabric.plugins import CheckpointIO
from lightning.fabric.strategies.deepspeed import DeepSpeedStrategy as FabricDeepSpeedStrategy
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from ..errors import InvalidError, UnsupportedError

_SHARDED = (DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy)
_LIVE_KEYS = re.compile(
    r"model|state_dict|optimizer(_[0-9]+|_states)?|masters|scheduler|loss_scaler|deepspeed"
)


class ShardedIO(CheckpointIO):
    """What the strategies need of the plug-in. Every rank calls these."""

    @abc.abstractmethod
    def save_shards(
        self, state: dict[str, Any], path: str | Path, storage_options: Any, *, wait: bool
    ) -> None: ...

    @abc.abstractmethod
    def has(self, path: str | Path) -> bool:
        """False for a checkpoint that Lightning itself wrote to the disk."""

    @abc.abstractmethod
    def load_shards(
        self, state: dict[str, Any], path: str | Path, *, strict: bool, weights_only: bool | None
    ) -> dict[str, Any]:
        """Fills `state` in place, and returns the rest of Lightning's checkpoint."""


def is_live(key: object) -> bool:
    """Whether a checkpoint's key belongs to the model or an optimizer, which are restored in place."""
    return _LIVE_KEYS.fullmatch(str(key)) is not None


def _live_state(strategy: Any, *, optimizers: bool) -> dict[str, Any]:
    if isinstance(strategy, DeepSpeedStrategy):
        return {"model": strategy.deepspeed_engine}
    numbered = enumerate(strategy.optimizers if optimizers else ())
    return {"model": strategy.model} | {f"optimizer_{i}" if i else "optimizer": each for i, each in numbered}


def _nothing(_original: Any, _strategy: Any, *_optimizer: Any) -> dict[str, Any]:
    """Stands for a state dict, which Lightning would gather or copy first."""
    return {}


def _save(
    _original: Any, strategy: Any, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
) -> None:
    rest = dict(checkpoint)
    weights, optimizers = rest.pop("state_dict", None), rest.pop("optimizer_states", None)
    if weights != {} or any(optimizers or ()):
        raise UnsupportedError(
            "a hook has changed the checkpoint's state_dict or optimizer_states, but with a sharded strategy "
            "s3ckpt saves these from the model and the optimizers. Keep that state under a key of its own"
        )
    if taken := [key for key in rest if is_live(key)]:
        raise InvalidError(f"a hook has added the key {taken[0]}, which s3ckpt uses. Choose another")
    path = strategy.broadcast(filepath)
    # Nothing would wait for a save after the run, or for the one before Slurm requeues the job.
    is_running = strategy.lightning_module.trainer.state.status == TrainerStatus.RUNNING
    strategy._checkpoint_io.save_shards(
        rest | _live_state(strategy, optimizers=optimizers is not None),
        path,
        storage_options,
        wait=not is_running or os.path.basename(path).startswith("hpc_ckpt"),
    )


def _load(original: Any, strategy: Any, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
    path, module = strategy.broadcast(checkpoint_path), strategy.lightning_module
    if not strategy.broadcast(strategy._checkpoint_io.has(path)):
        return original(strategy, checkpoint_path, weights_only)
    state = _live_state(strategy, optimizers=module.trainer.state.fn == TrainerFn.FITTING)
    return strategy._checkpoint_io.load_shards(
        state, path, strict=module.strict_loading, weights_only=weights_only
    )


def _teardown(original: Any, strategy: Any) -> None:
    try:
        strategy._checkpoint_io.teardown()
    finally:
        original(strategy)


def _wrap(kind: type, name: str, ours: Callable[..., Any]) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(strategy: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(strategy._checkpoint_io, ShardedIO):
            return ours(original, strategy, *arguments, **keywords)
        return original(strategy, *arguments, **keywords)

    setattr(kind, name, method)


def _check(strategy: Any) -> None:
    """Refuses what would leave the root empty, or the checkpoint incomplete."""
    io = strategy._checkpoint_io
    if isinstance(getattr(io, "checkpoint_io", None), ShardedIO):
        raise InvalidError(
            f"{type(strategy).__name__} would ignore {type(io).__name__}. Pass s3ckpt's plug-in alone"
        )
    if isinstance(io, ShardedIO) and getattr(strategy, "load_full_weights", False):
        raise InvalidError("s3ckpt restores each rank's shards. Leave out load_full_weights")


def _connect(strategy: Any, model: Any, original: Any = Strategy.connect) -> None:
    if isinstance(strategy, _SHARDED):
        _check(strategy)
    original(strategy, model)


def _refuse_fabric(_original: Any, _strategy: Any) -> None:
    """Fabric's other sharded strategies refuse every plug-in by themselves."""
    raise InvalidError(
        "Fabric's DeepSpeedStrategy would ignore the plug-in. Give a Checkpointer the engine, as in "
        '{"model": fabric.strategy.model}'
    )


_wrap(FabricDeepSpeedStrategy, "setup_environment", _refuse_fabric)
Strategy.connect = _connect  # type: ignore[method-assign,assignment]
for _kind in _SHARDED:
    _wrap(_kind, "lightning_module_state_dict", _nothing)
    _wrap(_kind, "optimizer_state", _nothing)
    _wrap(_kind, "save_checkpoint", _save)
    _wrap(_kind, "load_checkpoint", _load)
    _wrap(_kind, "teardown", _teardown)
