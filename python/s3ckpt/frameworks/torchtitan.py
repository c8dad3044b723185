"""A checkpoint manager that torchtitan's config selects. docs/frameworks/torchtitan.md is the manual."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torchtitan.components import checkpointer as titan

from ..errors import InvalidError, NotFoundError
from ..job import Job, log
from ..paths import Path
from ..torch import Checkpointer
from ..torch.adapting import Adapted
from ..torch.items import Item
from ..torch.modules import Describe, Slot, View
from ..torch.reader import Hold, Phase, Reader
from ..torch.saved import Node
from ..torch.writer import Writer
from . import check_version

_TEMPLATE = "step-{step}"


class _ByName(Adapted, Item):
    """A container of optimizers. Its keys name parameters, so each stage of any pipeline takes its own."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._children: dict[str, Item] = {}

    def item(self, path: Path, describe: Describe, slots: Mapping[int, list[Slot]]) -> Item:
        state = self._container.state_dict()
        self._children = {key: describe(value, (*path, key), Hold.FIXED) for key, value in state.items()}
        return self

    def save(self, writer: Writer, path: Path) -> None:
        writer.branch(path)
        with writer.within(scoped=True):
            for key, child in self._children.items():
                child.save(writer, (*path, key))

    def plan(self, reader: Reader, node: Node | None, path: Path) -> Any:
        if reader.has(node, path):
            saved = reader.children(node)
            state = {
                key: child.plan(reader, saved.get(key), (*path, key)) for key, child in self._children.items()
            }
            reader.later(path, functools.partial(self._container.load_state_dict, state), Phase.OPTIMIZERS)
        return self


def _adapted(states: Mapping[str, Any]) -> dict[str, Any]:
    def adapt(key: str, value: Any) -> Any:
        if key == titan.MODEL:
            return View(torch.nn.ModuleList(value.model), rename=functools.partial(re.sub, r"^[0-9]+\.", ""))
        return _ByName(value) if key in (titan.OPTIMIZER, titan.EMA) else value

    return {key: adapt(key, value) for key, value in states.items()}


class CheckpointManager(titan.CheckpointManager):  # type: ignore[misc]
    """Keeps the checkpoints under `folder`, which may be an s3:// prefix."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(titan.CheckpointManager.Config):  # type: ignore[misc]
        async_mode: str = "async"
        """"disabled" waits for each commit. With "async_with_pinned_mem" the copy overlaps a step."""

        options: dict[str, Any] = dataclasses.field(default_factory=dict)
        """Further keywords for s3ckpt's Checkpointer, such as `memory_budget`."""

    folder: str
    save_future: Job | None

    def __init__(self, config: Any, **parts: Any) -> None:
        check_version("torchtitan")
        if config.last_save_in_hf:
            raise InvalidError(
                "s3ckpt writes no last_save_in_hf. Turn it off, and convert the final model afterwards"
            )
        # The base class then starts no thread and no process group.
        super().__init__(dataclasses.replace(config, async_mode="disabled", keep_latest_k=0), **parts)
        self._blocking = config.async_mode == "disabled"
        self._options: dict[str, Any] = {"keep": config.keep_latest_k or None, "template": _TEMPLATE}
        self._options |= config.options
        self._rewinds = False
        self._to_pin: int | None = None
        #: For `list`, `export` and the rest.
        self.checkpointer = Checkpointer(
            self.folder, overlap=config.async_mode == "async_with_pinned_mem", **self._options
        )

    def _restore(self, checkpoints: Checkpointer, step: int | None, *, model_only: bool) -> None:
        states = self._states_to_load(model_only)
        checkpoints.restore(_adapted(states), step, cast=model_only)
        if titan.EMA in self.states and titan.EMA not in states:
            self.states[titan.EMA].load_state_dict({})  # It starts again from the weights.

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        try:
            found = self.checkpointer.restore({}, None if step == -1 else step)
        except NotFoundError:
            if self._has_titans_own(step):
                self._rewinds = step != -1
                return bool(super().load(step))
            if step != -1:
                raise
            return self._load_initial()
        assert found is not None
        self._restore(self.checkpointer, found.step, model_only=found.step == 0)  # Step 0 is a seed.
        self._rewinds, self._to_pin = step != -1, None if self.load_only else found.step
        log.info("resumed from %s in %s", found.info.name, self.folder)
        return True

    def _has_titans_own(self, step: int) -> bool:
        """Whether torchtitan's own manager left that step, or with -1 any, in a folder on the disk."""
        if "://" in self.folder:
            return False
        step = self._find_load_step() if step == -1 else step
        return bool(self._is_resumable_checkpoint(self._create_checkpoint_id(step)))

    def _load_initial(self) -> bool:
        """An s3:// path is s3ckpt's. torchtitan loads any other, from DCP's or Hugging Face's files."""
        path = (self.initial_load_path or "").rstrip("/")
        if not path.startswith("s3://"):
            folder, self.folder = self.folder, ""
            try:
                return bool(super().load())
            finally:
                self.folder = folder
        root, _, last = path.rpartition("/")
        step = self._parse_step(last)
        with Checkpointer(path if step is None else root, **self._options) as initial:
            self._restore(initial, step, model_only=self.initial_load_model_only)
        return True

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._should_save(curr_step, last_step):
            return False
        self._pin()
        state = _adapted(self.states)
        if last_step and self.last_save_model_only:
            weights = self.states[titan.MODEL].state_dict().items()
            state = {titan.MODEL: {name: self._exported(value) for name, value in weights}}
        rewind, self._rewinds = self._rewinds, False
        job = self.checkpointer.save(curr_step, state, rewind=rewind, blocking=self._blocking or last_step)
        assert isinstance(job, Job)
        self.save_future, self._to_pin = job, curr_step
        return True

    def _exported(self, value: Any) -> Any:
        return value.to(self.export_dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    def _pin(self) -> None:
        """A checkpoint can be pinned once it has committed, and must be before later ones push it out."""
        step, self._to_pin = self._to_pin, None
        if step is not None and self._is_purge_exempt(step):
            self.maybe_wait_for_saving()
            if torch.distributed.get_rank() == 0:
                self.checkpointer.pin(step)

    def _maybe_wait_for_staging(self) -> None:
        self.checkpointer.fence()

    def _wait_for_saving(self) -> None:
        self.save_future = None
        self.checkpointer.wait()

    def close(self) -> None:
        if hasattr(self, "checkpointer"):
            with self.checkpointer:
                self._pin()
