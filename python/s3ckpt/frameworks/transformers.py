"""Sharded saves for Hugging Face's Trainer and its subclasses. docs/frameworks/transformers.md is the manual.

The Trainer still writes and reads its small files, such as trainer_state.json, in a temporary folder of each
process. The model, the optimizer and the scheduler go from memory to the store, and back.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import Trainer

from ..errors import DamagedError, InvalidError, UnsupportedError
from ..options import RootOptions
from ..torch import Checkpointer, PerRank
from ..torch.files import read_files
from ..torch.tensors import is_instance
from . import check_version
from .accelerate import refuse_unknown, unwrapped
from .transformers_folders import BEST, keeping_best

if TYPE_CHECKING:
    from typing_extensions import Unpack

_STATE_FILE = "trainer_state.json"


class _Below(Trainer):
    """Comes between a subclass, such as TRL's, and the Trainer, so that the subclass's own files are kept."""

    _s3ckpt: "TrainerCheckpoints"

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        if self._s3ckpt._is_temporary(output_dir):
            os.makedirs(output_dir, exist_ok=True)
        else:
            super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._s3ckpt._is_temporary(output_dir):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._s3ckpt._is_temporary(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._s3ckpt._is_temporary(checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _prepare_for_training(
        self, max_steps: Any, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        folder = resume_from_checkpoint
        is_ours = self._s3ckpt._is_temporary(folder)
        prepare: Any = super()._prepare_for_training
        prepared = prepare(max_steps, train_dataloader, None if is_ours else folder)
        self._s3ckpt._begin(resumes=is_ours)
        if is_ours:
            self._load_optimizer_and_scheduler(folder)
            self._load_scaler(folder)
        return prepared

    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        best = self._s3ckpt._end()
        finalize: Any = super()._finalize_training
        output = finalize(*arguments, **keywords)
        self.state.best_model_checkpoint = best or self.state.best_model_checkpoint
        return output


class _Above(Trainer):
    """Its methods run before those of a subclass."""

    _s3ckpt: "TrainerCheckpoints"

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if trial is not None:
            raise UnsupportedError("the trials of a hyperparameter search cannot share one root")
        with self._s3ckpt._saving():
            super()._save_checkpoint(model, trial)

    def _get_output_dir(self, trial: Any) -> str:
        return self._s3ckpt._writing_to or super()._get_output_dir(trial)


def _adapted(kind: type) -> type:
    """Python orders its classes as _Above, `kind`, _Below, Trainer."""
    bases = (_Above, _Below) if kind is Trainer else (_Above, kind, _Below)
    return type(kind.__name__, bases, {"__module__": kind.__module__})


def _check(trainer: Trainer) -> None:
    check_version("transformers")
    names = (name for kind in (_Below, _Above) for name, value in vars(kind).items() if callable(value))
    if lacking := [name for name in names if not hasattr(Trainer, name)]:
        raise UnsupportedError(
            f"this release's Trainer has no {lacking[0]}, which s3ckpt builds on. Use CheckpointCallback"
        )
    if isinstance(trainer, _Below):
        raise InvalidError("this Trainer already has its TrainerCheckpoints")
    refuse_unknown(trainer.accelerator)
    if trainer.args.save_strategy == "no":
        raise InvalidError('with save_strategy="no" nothing would be stored. Choose "steps" or "epoch"')
    if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
        raise InvalidError('there is no folder to push at each save. Pass hub_strategy="end"')


class TrainerCheckpoints:
    """Makes `trainer` keep its checkpoints under `root`. Every process creates it, and calls `fetch`.

    whole_model: store a PEFT model's frozen base too. Other keywords are Checkpointer's, and `keep` is by
    default the Trainer's `save_total_limit`.
    """

    def __init__(
        self,
        trainer: Trainer,
        root: str | os.PathLike[str],
        *,
        whole_model: bool = False,
        allow_pickle: bool = False,
        **options: "Unpack[RootOptions]",
    ) -> None:
        _check(trainer)
        options.setdefault("keep", trainer.args.save_total_limit or None)
        if trainer.args.metric_for_best_model:
            options["keep"] = keeping_best(options["keep"])
        #: For `list`, `export`, `pin` and the rest.
        self.checkpointer = Checkpointer(root, allow_pickle=allow_pickle, **options)
        self._url = os.fspath(root).rstrip("/")
        self._trainer = trainer
        self._whole_model = whole_model
        self._temporary = tempfile.TemporaryDirectory(prefix="s3ckpt-")
        self._writing_to: str | None = None
        self._model: Any = None
        self._files: dict[str, bytes] = {}
        #: The step that `fetch` found, that this run last had, and that was saved as the best.
        self._fetched: int | None = None
        self._last: int | None = None
        self._best: int | None = None
        self._rewind = False
        trainer._s3ckpt = self  # type: ignore[attr-defined]
        trainer.__class__ = _adapted(type(trainer))

    def fetch(self, step: int | None = None, *, rewind: bool = False) -> str | None:
        """Returns the `resume_from_checkpoint` for that step or the latest, or None if there is none.

        rewind: resuming abandons the later steps.
        """
        state: dict[str, Any] = {"trainer": None, "random": PerRank(None, optional=True)}
        if step is not None:
            self.checkpointer.restore(state, step)
        elif (step := self.checkpointer.resume(state)) is None:
            return None
        self._fetched, self._rewind = step, rewind
        folder = Path(tempfile.mkdtemp(dir=self._temporary.name), f"checkpoint-{step}")
        for name, data in (state["trainer"]["files"] | (state["random"].value or {})).items():
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise DamagedError(f"step {step} names the file {name}, which lies outside its folder")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        self._best = state["trainer"]["best"]
        return str(folder)

    def close(self) -> None:
        """Waits for saves in flight, as the end of training does."""
        self.checkpointer.close()
        self._temporary.cleanup()

    def _is_temporary(self, folder: Any) -> bool:
        return bool(folder) and Path(folder).is_relative_to(self._temporary.name)

    def _state(self, *, whole: bool = True) -> dict[str, Any]:
        trainer = self._trainer
        rest = {"optimizer": unwrapped(trainer.optimizer), "scheduler": unwrapped(trainer.lr_scheduler)}
        return {"model": self._model, **(rest if whole else {})}

    def _begin(self, *, resumes: bool) -> None:
        trainer = self._trainer
        self._model, self._last = trainer.model_wrapped, self._fetched if resumes else None
        bare = trainer.accelerator.unwrap_model(self._model, keep_torch_compile=False)
        if is_instance(bare, "PeftModel", "peft") and not self._whole_model:
            from .peft import adapter_of

            self._model = adapter_of(self._model)
        if trainer.is_world_process_zero():
            tokenizers = trainer.processing_class, getattr(trainer.data_collator, "tokenizer", None)
            self._files = read_files(next((each for each in tokenizers if each is not None), None))
            if generation := getattr(trainer.model, "generation_config", None):
                self._files["generation_config.json"] = generation.to_json_string().encode()
        if resumes:
            self.checkpointer.restore(self._state(), self._fetched, rewind=self._rewind)
        else:
            self._best = None

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        trainer, step = self._trainer, self._trainer.state.global_step
        if self._model is None:
            raise UnsupportedError(
                f"{type(trainer).__name__} saves outside the Trainer's own loop. Use CheckpointCallback"
            )
        with tempfile.TemporaryDirectory(dir=self._temporary.name) as self._writing_to:
            try:
                yield
                files = read_files(Path(self._writing_to, f"checkpoint-{step}"))
            finally:
                self._writing_to = None
        # Until then, the best of a run that has moved over is a folder on the disk, which the Trainer loads.
        if trainer.state.best_global_step == step:
            self._best, trainer.state.best_model_checkpoint = step, None
        own = {name: files.pop(name) for name in list(files) if name.startswith("rng_state")}
        state = self._state(whole=not trainer.args.save_only_model) | {"random": PerRank(own)}
        if trainer.is_world_process_zero():
            progress = json.loads(files[_STATE_FILE])
            progress["best_model_checkpoint"] = trainer.state.best_model_checkpoint
            state["trainer"] = {
                "files": files | {_STATE_FILE: json.dumps(progress).encode()},
                "best": self._best,
            }
        self.checkpointer.save(
            step,
            state,
            files=self._files,
            metrics={BEST: step if self._best == step else -1}
            if trainer.args.metric_for_best_model
            else None,
            if_exists="replace" if step == self._last else "refuse",
        )
        self._last = step

    def _end(self) -> str | None:
        """Returns where the best checkpoint is."""
        self.checkpointer.wait()
        if self._best is None:
            return None
        if self._trainer.args.load_best_model_at_end:
            self.checkpointer.restore(self._state(whole=False), self._best)
        stored = (item for item in self.checkpointer.list() if item.step == self._best)
        return next((f"{self._url}/{item.name}" for item in stored), None)
