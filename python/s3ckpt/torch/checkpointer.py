"""Checkpointer, the one object that a training loop needs."""

import glob
import os
import signal
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import torch

from .._native import Owner
from ..errors import Error, InvalidError, NotFoundError
from ..job import Job, log
from ..options import IfExists, Policy, RootOptions
from ..records import Item, Report
from ..root import Root, Which
from . import forecast
from .attempt import Attempt
from .fence import Fence, release
from .files import Files
from .following import Follower
from .ranks import Ranks
from .reading import read_tree
from .restoring import Restore, Restored
from .saved import Rename
from .saving import Describer, without_collection
from .snapshot import Snapshot
from .survey import Survey
from .tensors import DTYPE_NAMES, as_numbers

if TYPE_CHECKING:
    from typing_extensions import Unpack

Mode = Literal["sharded", "local", "full"]


class RestoreOptions(TypedDict, total=False):
    mode: Mode
    strict: bool
    rename: Rename | None
    cast: bool
    rewind: bool
    fallback: bool
    rank0_only: bool
    device: torch.device | str | None
    allow_pickle: bool | None


class NoSave:
    """What `save` returns on a rank outside the group."""

    report: Report | None = None

    def done(self) -> bool:
        return True

    def wait(self, timeout: float | None = None) -> None:
        return None

    def cancel(self) -> None:
        return None


class Checkpointer:
    """Saves and restores training state under `root`, an s3:// prefix or a directory.

    Every rank of `group`, by default the whole job, creates it and calls `save`, `reserve`, `restore`,
    `resume`, `follow` and `preempted` in the same order. The other methods involve only the rank that calls
    them. On a rank outside the group, all of them do nothing.

    coordinator: the global rank that commits and prunes; by default the group's first.
    distributed: False makes this rank work alone, even inside a process group.
    overlap: copy from the GPU during the next forward and backward pass, until an optimizer steps.
    gpu_snapshot: copy into spare GPU memory first, of at most so many bytes. This replaces `overlap`.
    preempt_on: signals to catch until `close`, for `preempted`.
    allow_pickle: pickle what is not plain data, and load such pickles, which can run any code.
    options: `keep`, `template`, `s3`, `timeout` and the other settings of s3ckpt.Root.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
        coordinator: int | None = None,
        distributed: bool = True,
        overlap: bool = False,
        gpu_snapshot: bool | int = False,
        preempt_on: Iterable[signal.Signals] = (),
        allow_pickle: bool = False,
        **options: "Unpack[RootOptions]",
    ) -> None:
        #: The last restore or resume that succeeded.
        self.restored: Restored | None = None
        self._allow_pickle = allow_pickle
        self._has_template = options.get("template") is not None
        self._snapshot = Snapshot(gpu_snapshot)
        self._signalled = False
        self._handlers: dict[signal.Signals, Any] = {}
        self._root: Root | None = None
        self._owner = Owner("this Checkpointer was made before a fork; make another in the child")
        self._ranks = ranks = Ranks(group, coordinator, distributed, options.get("timeout"))
        self._describer = Describer(ranks)
        if ranks.member:
            collective = ranks if ranks.size > 1 else None
            self._root = Root(root, collective=collective, coordinator=ranks.coordinator, **options)
            self._fence = Fence(self._root, before_steps=overlap and not gpu_snapshot)
            self._handlers = {number: signal.signal(number, self._note_signal) for number in preempt_on}

    def close(self) -> None:
        """Waits for saves in flight, and raises a failure that no call has reported yet."""
        if self._root is None:
            return
        try:
            self._root.close()
        finally:
            self._fence.close()
            self._describer.forget()
            self._snapshot.close()
            while self._handlers:
                number, handler = self._handlers.popitem()
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @without_collection()
    def save(
        self,
        step: int | str,
        state: Mapping[Any, Any],
        *,
        name: str | None = None,
        mode: Mode = "sharded",
        files: Files | None = None,
        metrics: Mapping[str, Any] | None = None,
        blocking: bool = False,
        if_exists: IfExists = "refuse",
        rewind: bool = False,
        urgent: bool = False,
        deadline: float | None = None,
        allow_pickle: bool | None = None,
    ) -> Job | NoSave:
        """Starts a save, after which training may go on at once. A string for `step` names the checkpoint.

        A failure is raised by the job's `wait`, or else by the next save, which has then still started, or by
        `close`.
        """
        self._owner.check()  # Gathering the state may run collectives on the parent's connections.
        if self._root is None:
            return NoSave()
        number, name = (None, step) if isinstance(step, str) else (step, name)
        try:
            watch = None if blocking else self._fence.watch()
            described = self._describer.describe(
                state,
                files,
                mode,
                allow_pickle=self._may_pickle(allow_pickle),
                may_wait=watch.may_wait if watch else None,
            )
            metadata = as_numbers(metrics)
            stream = self._fence.stream(described.gpus)
            spare = None if blocking else self._snapshot.lend(self._root, described)
        except Exception as error:
            self._root.fail_save(number, error, name=name)
            raise
        if watch and described.late:
            self._fence.expect(watch)
        job = self._root.save(
            number,
            described.state,
            name=name,
            metadata=metadata,
            if_exists=if_exists,
            blocking=blocking,
            rewind=rewind,
            urgent=urgent,
            deadline=deadline,
            stream=stream,
            spare=spare,
            confirm=watch.confirm if watch and described.late else None,
        )
        release(job, described.early, described.late)
        return job

    def reserve(self, state: Mapping[Any, Any], *, mode: Mode = "sharded") -> None:
        """Maps and pins the buffers that saving `state` will need once its optimizers have stepped."""
        self._owner.check()
        if self._root is not None:
            survey = Attempt().run(Survey, state, self._allow_pickle)
            forecast.reserve_ahead(self._root, self._ranks, survey, shared=mode != "local")
            described = self._describer.describe(state, None, mode, allow_pickle=self._allow_pickle)
            self._root.reserve(described.state)

    def fence(self) -> None:
        """With `overlap`: call it before changing parameters or optimizer state other than by a step."""
        self._owner.check()
        if self._root is not None:
            self._fence.set()

    def wait(self) -> None:
        """Waits for every save in flight, and raises a failure that no call has reported yet."""
        if self._root is not None:
            self._root.flush()

    def preempted(self, signalled: bool = False) -> bool:
        """True on every rank once any has caught a signal of `preempt_on`, or passes `signalled`."""
        return self._root is not None and self._root.any_rank(signalled or self._signalled)

    def _note_signal(self, _number: int, _frame: object) -> None:
        self._signalled = True

    def restore(
        self, state: MutableMapping[Any, Any], step: Which = None, **options: "Unpack[RestoreOptions]"
    ) -> Restored | None:
        """Fills `state` in place from a step, a name or the latest. It returns None only outside the group.

        strict: False leaves missing keys as they are, where the default raises before anything has changed.
        rename: new names by old, such as {"model/fc": "model/head"}, or a function from old to new.
        cast: convert tensors that were saved in another dtype.
        rewind: abandon the later steps. fallback: if the checkpoint is damaged, take an older one.
        mode: "full" restores whole tensors; then `rank0_only` leaves all but the coordinator alone.
        device: for tensors that are created in the place of plain values, such as None.
        """
        return self._restore(state, step, absent_is_error=True, **options)

    def resume(self, state: MutableMapping[Any, Any], **options: "Unpack[RestoreOptions]") -> int | None:
        """Restores the latest checkpoint and returns its step, or None if there is none. See `restore`.

        Either way, it starts to prepare the first save's buffers in the background.
        """
        restored = self._restore(state, None, absent_is_error=False, **options)
        return restored.step if restored else None

    def _restore(
        self,
        state: Mapping[Any, Any],
        step: Which,
        *,
        absent_is_error: bool,
        mode: Mode = "sharded",
        strict: bool = True,
        rename: Rename | None = None,
        cast: bool = False,
        rewind: bool = False,
        fallback: bool = False,
        rank0_only: bool = False,
        device: torch.device | str | None = None,
        allow_pickle: bool | None = None,
    ) -> Restored | None:
        self._owner.check()
        if self._root is None:
            return None
        if rank0_only and mode != "full":
            raise InvalidError('rank0_only goes with mode="full"')
        target = _target(device, mode)
        restore = Restore(
            self._ranks,
            {} if rank0_only and not self._coordinates else state,
            mode=mode,
            device=target,
            strict=strict,
            cast=cast,
            rename=rename,
            allow_pickle=self._may_pickle(allow_pickle),
        )
        try:
            stream = self._stream_to_restore(restore, target)
            report = self._root.restore(
                step, restore.prepare, rewind=rewind, fallback=fallback, stream=stream
            )
        except Error as error:
            if absent_is_error or restore.found or not isinstance(error, NotFoundError):
                restore.explain(error)
                raise
            restore.reserve_ahead(self._root)
            restore.check_state()
            if self._coordinates and not self._has_template:
                _warn_of_other_series(self._root)
            return None
        self.restored = restore.finish(report)
        if not absent_is_error:
            restore.reserve_ahead(self._root)
        return self.restored

    def follow(
        self,
        state: MutableMapping[Any, Any] | None = None,
        *,
        key: str | None = None,
        poll: float = 1.0,
        timeout: float | None = None,
        mirror_folder: str | os.PathLike[str] | None = None,
        mode: Mode = "sharded",
        strict: bool = True,
        rename: Rename | None = None,
        cast: bool = False,
        device: torch.device | str | None = None,
    ) -> Follower:
        """Iterating the result fills `state` from each new latest checkpoint, and gives its step.

        key: the model whose tensors the result's `changed` yields. Without a state it is "model".
        poll: the seconds between looks. timeout: the loop ends once nothing has come for so many seconds.
        mirror_folder: keep the follower's copy of what it reads in files here, and not in memory.
        The other options are those of `restore`.
        """
        self._owner.check()
        target = _target(device, mode)

        def begin() -> Restore:
            options: dict[str, Any] = {"strict": strict, "cast": cast, "rename": rename}
            return Restore(
                self._ranks,
                {} if state is None else state,
                mode=mode,
                device=target,
                allow_pickle=self._allow_pickle,
                **options,
            )

        return Follower(
            self._root,
            None if state is None else begin,
            lambda restore: self._stream_to_restore(restore, target),
            key="model" if state is None and key is None else key,
            poll=poll,
            timeout=timeout,
            mirror_folder=mirror_folder,
        )

    def _stream_to_restore(self, restore: Restore, target: torch.device) -> int:
        self._fence.excuse()
        return self._fence.stream(restore.gpus | _gpus(target))

    def read(
        self,
        step: Which = None,
        keys: Iterable[str] | str | None = None,
        *,
        rank: int | None = None,
        device: torch.device | str = "cpu",
        allow_pickle: bool | None = None,
    ) -> dict[Any, Any]:
        """Returns the saved tree with whole tensors, or by key the parts at `keys`, such as "model/fc.bias".

        Per-rank entries are those of `rank`; by default this one's, if the world size is the same.
        """
        if self._root is None:
            return {}
        self._root.settle()
        with self._root.open(step) as checkpoint:
            if rank is None and checkpoint.info.world_size == self._ranks.size:
                rank = self._ranks.rank
            return read_tree(
                checkpoint,
                [keys] if isinstance(keys, str) else keys,
                rank=rank,
                device=_device(device),
                stream=self._fence.stream(_gpus(_device(device))),
                allow_pickle=self._may_pickle(allow_pickle),
            )

    def export(
        self,
        destination: str | os.PathLike[str],
        step: Which = None,
        *,
        key: str = "model",
        dtype: torch.dtype | None = None,
        overwrite: bool = False,
        max_shard_bytes: int | None = None,
    ) -> None:
        """Writes a saved model and its files to a folder or an s3:// prefix, for `from_pretrained`.

        Only the coordinator does so. The other ranks need not call it, and do not wait.
        """
        if self._root is None or not self._coordinates:
            return
        self._root.settle()
        with self._root.open(step) as checkpoint:
            if any(entry.per_rank for entry in checkpoint.entries() if entry.name.startswith(f"{key}/")):
                raise InvalidError(
                    f'{checkpoint.info.name} holds {key} per rank. Save it with mode="sharded"'
                )
            checkpoint.export(
                destination,
                select=[f"{glob.escape(key)}/*"],
                strip_prefix=f"{key}/",
                dtype=None if dtype is None else DTYPE_NAMES.get(dtype, str(dtype)),
                overwrite=overwrite,
                max_shard_bytes=max_shard_bytes,
            )

    def list(self) -> Sequence[Item]:
        """Every checkpoint in the root, oldest first, with its step, state, sizes and metrics."""
        return self._root.list() if self._root else []

    def prune(
        self, keep: int | Policy | Literal["recorded"] | None = None, *, dry_run: bool = False
    ) -> Sequence[Item]:
        """Applies this policy, its own, or the recorded one. Each item says if it was deleted, and why."""
        return self._root.prune(keep, dry_run=dry_run) if self._root else []

    def pin(self, step: int | str) -> None:
        """Keeps a checkpoint from being pruned or removed. It first waits for saves in flight."""
        if self._root is not None:
            self._root.settle()
            self._root.pin(step)

    def unpin(self, step: int | str) -> None:
        if self._root is not None:
            self._root.unpin(step)

    def remove(self, step: int | str) -> None:
        if self._root is not None:
            self._root.remove(step)

    @property
    def _coordinates(self) -> bool:
        return self._ranks.rank == self._ranks.coordinator

    def _may_pickle(self, for_this_call: bool | None) -> bool:
        return self._allow_pickle if for_this_call is None else for_this_call


def _warn_of_other_series(root: Root) -> None:
    if others := [template for template in root.series() if template != "{step}steps"]:
        log.warning(
            "starting afresh, though %s holds %s; pass that as template to resume it", root.url, others[0]
        )


def _device(device: torch.device | str) -> torch.device:
    found = torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if found == torch.device("cuda") else found


def _target(device: torch.device | str | None, mode: Mode) -> torch.device:
    return _device(device or ("cuda" if mode == "full" and torch.cuda.is_available() else "cpu"))


def _gpus(device: torch.device) -> set[int]:
    return {device.index} if device.type == "cuda" else set()
