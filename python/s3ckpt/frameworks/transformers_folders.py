"""Uploads the folders that Hugging Face's Trainer writes. See docs/frameworks/transformers.md."""

import contextlib
import dataclasses
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..errors import InvalidError, NotFoundError
from ..options import Policy, RootOptions
from ..records import Info
from ..root import Root

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Result = TypeVar("_Result")

#: How long a network file system may take to show one node what another has written.
_SHARING_SECONDS = 90.0
#: A metric by which the checkpoint that the Trainer holds to be the best ranks highest.
BEST = "best_at_step"


def _gather(mine: _Result) -> list[_Result]:
    if not (dist.is_available() and dist.is_initialized()):
        return [mine]
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return everyone


def _on_first(args: TrainingArguments, work: Callable[[], _Result]) -> _Result:
    """Runs on process 0. Every process gets the result, or raises the failure."""
    outcome: Any = None
    if args.process_index == 0:
        try:
            outcome = work()
        except Exception as failure:
            outcome = failure
    first: _Result = _gather(outcome)[0]
    if isinstance(first, Exception):
        raise outcome or first
    return first


def _files(folder: Path) -> set[tuple[str, int]]:
    return {
        (str(file.relative_to(folder)), file.stat().st_size) for file in folder.rglob("*") if file.is_file()
    }


def _check_shared(args: TrainingArguments, folder: Path, seconds: float) -> None:
    """Waits until every process has written its files, and process 0 sees them all."""
    _gather(None)
    views = _gather(_files(folder) if args.local_process_index == 0 else set())

    def compare() -> None:
        deadline = time.monotonic() + seconds
        # A node may still see another's file at an old size, but it sees its own whole.
        sizes = dict(sorted(set().union(*views)))
        while unseen := sorted(set(sizes.items()) - _files(folder)):
            if time.monotonic() > deadline:
                raise InvalidError(
                    f"process 0 cannot see {folder / unseen[0][0]}, which another node wrote, so an upload "
                    "would be incomplete. Put output_dir on a disk that all nodes share"
                )
            time.sleep(0.2)

    _on_first(args, compare)


class CheckpointCallback(TrainerCallback):
    """Uploads each checkpoint that the Trainer writes as that step of `root`. The keywords are Root's."""

    def __init__(self, root: str | os.PathLike[str], **options: "Unpack[RootOptions]") -> None:
        self._url = root
        self._options = options
        self._seconds = min(options.get("timeout") or _SHARING_SECONDS, _SHARING_SECONDS)
        self._root: Root | None = None
        self._fetched: int | None = None
        self._uploaded = -1
        self._at_start: dict[int, int] = {}

    def fetch(self, args: TrainingArguments) -> str | None:
        """Puts the latest checkpoint into output_dir, and returns the folder, or None if there is none.

        Every process calls it, once the Trainer exists, and passes the result as `resume_from_checkpoint`.
        """
        self._check_disk(args)
        self._fetched = _on_first(args, lambda: self._download_latest(args))
        return None if self._fetched is None else str(_folder(args, self._fetched))

    def _download_latest(self, args: TrainingArguments) -> int | None:
        with Root(self._url, **self._options) as root:
            try:
                step = _download(root, None, args).step
            except NotFoundError:
                return None
            assert step is not None
            if args.load_best_model_at_end:
                state = json.loads((_folder(args, step) / "trainer_state.json").read_bytes())
                # Its `best_global_step` may be one that was evaluated and never saved.
                best = (state.get("best_model_checkpoint") or "").rpartition("checkpoint-")[2]
                if best.isdecimal() and int(best) != step:
                    with contextlib.suppress(NotFoundError):  # The Trainer warns of that itself.
                        _download(root, int(best), args)
            return step

    def _check_disk(self, args: TrainingArguments) -> None:
        if args.world_size == 1:
            return
        probe = Path(args.output_dir or ".", f".s3ckpt-{_on_first(args, uuid.uuid4)}")
        probe.mkdir(parents=True, exist_ok=True)
        (probe / str(args.process_index)).touch()
        try:
            _check_shared(args, probe, self._seconds)
        finally:
            shutil.rmtree(probe, ignore_errors=True)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._check_disk(args)
        self._uploaded, self._at_start = -1, _written(args)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._send(args, state, state.global_step)

    def _send(self, args: TrainingArguments, state: TrainerState, step: int) -> None:
        _check_shared(args, _folder(args, step), self._seconds)
        _on_first(args, lambda: self._upload(args, state, step))
        self._uploaded = step

    def _upload(self, args: TrainingArguments, state: TrainerState, step: int) -> None:
        """The files have been read when it returns, so the Trainer may delete them."""
        options, metrics = self._options.copy(), {}
        if args.metric_for_best_model:
            metrics[BEST] = step if state.best_global_step == step else -1
            options["keep"] = keeping_best(options.get("keep"))
        self._root = self._root or Root(self._url, **options)
        self._root.save_path(
            step,
            _folder(args, step),
            metadata=metrics,
            if_exists="skip" if step == self._fetched else "refuse",
        )

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # What the Trainer saves on SIGTERM, it announces to no callback.
        if getattr(args, "enable_jit_checkpoint", False):
            _gather(None)
            step = _on_first(args, lambda: self._newest_written(args))
            if step > self._uploaded:
                self._send(args, state, step)
        _on_first(args, self.close)

    def _newest_written(self, args: TrainingArguments) -> int:
        return max(
            (step for step, at in _written(args).items() if self._at_start.get(step) != at), default=-1
        )

    def close(self) -> None:
        """Waits for uploads in flight and raises a failure not yet reported, as the end of training does."""
        root, self._root = self._root, None
        if root is not None:
            root.close()


def keeping_best(keep: int | Policy | None) -> Policy | None:
    policy = Policy(keep=keep) if isinstance(keep, int) else keep
    if policy is None or policy.keep_best:
        return policy
    return dataclasses.replace(policy, keep_best=1, metric=BEST, maximize=True)


def _folder(args: TrainingArguments, step: int | None) -> Path:
    return Path(args.output_dir or ".", f"checkpoint-{step}")


def _written(args: TrainingArguments) -> dict[int, int]:
    """When each whole checkpoint in output_dir was written, by its step."""
    return {
        int(number): file.stat().st_mtime_ns
        for file in Path(args.output_dir or ".").glob("checkpoint-*/trainer_state.json")
        if (number := file.parent.name.removeprefix("checkpoint-")).isdecimal()
        and not file.with_name("checkpoint-is-incomplete.txt").exists()
    }


def _download(root: Root, step: int | None, args: TrainingArguments) -> Info:
    """A folder of that name may be one that a crash cut short, so it is replaced, and only by a whole one."""
    with root.open(step) as checkpoint:
        folder = _folder(args, checkpoint.info.step)
        partial = folder.with_name(f".s3ckpt-{checkpoint.info.save_id}")
        checkpoint.export(partial, overwrite=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
        partial.rename(folder)
        return checkpoint.info
