"""A place that holds checkpoints: an s3:// prefix or a directory."""

import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from . import values
from ._native import (
    LATEST,
    Owner,
    Struct,
    address,
    call,
    callback,
    choice,
    ffi,
    lib,
    string,
    text,
    while_waiting,
)
from .checkpoint import Checkpoint
from .errors import Error, InvalidError
from .follower import Follower
from .job import Confirmation, Job, announce, log, log_warnings
from .options import Collective, IfExists, Policy, ReportCallback, S3Options
from .preparation import Preparation, Prepare
from .records import Item, Report
from .state import State

#: A step, the name of a checkpoint, or None for the latest.
Which = int | str | None


def new_run_id() -> str:
    """Made on one rank and handed to the others, afresh for every Root."""
    identifier = ffi.new("char[33]")
    call(lib.s3ckpt_new_run_id, identifier)
    return text(identifier)


def _step_and_name(which: Which) -> tuple[int, str | None]:
    if which is None or isinstance(which, str):
        return LATEST, which
    if not hasattr(which, "__index__") or not 0 <= operator.index(which) < 2**63:
        raise InvalidError(f"a checkpoint is given by a step, from 0 up, or by a name, not by {which!r}")
    return operator.index(which), None


def _save_options(
    metadata: Mapping[str, Any] | None, if_exists: IfExists, deadline: float | None, **others: Any
) -> Struct:
    if metadata and not all(type(key) is str and not key.startswith("$") for key in metadata):
        raise InvalidError(f'the keys of metadata are strings that do not start with "$": {list(metadata)}')
    return Struct(
        "save_options",
        metadata=values.encode(dict(metadata), "metadata").decode() if metadata else None,
        if_exists=choice(
            "if_exists", if_exists, refuse=lib.S3CKPT_REFUSE, skip=lib.S3CKPT_SKIP, replace=lib.S3CKPT_REPLACE
        ),
        deadline_seconds=deadline,
        **others,
    )


def _collective(collective: Collective) -> Struct:
    def broadcast(_user: Any, data: Any, size: int, from_rank: int) -> int:
        collective.broadcast(memoryview(ffi.buffer(data, size)), from_rank)
        return 0

    def all_gather(_user: Any, mine: Any, everyone: Any, size: int) -> int:
        total = size * collective.size
        collective.all_gather(memoryview(ffi.buffer(mine, size)), memoryview(ffi.buffer(everyone, total)))
        return 0

    return Struct(
        "collective",
        broadcast=callback("int(void *, void *, size_t, int)", broadcast, -1),
        all_gather=callback("int(void *, void *, void *, size_t)", all_gather, -1),
    )


class _Open:
    """What must be wound up. It is apart from Root, so that a finalizer can hold it."""

    def __init__(self) -> None:
        self.handle: Any = None
        self.options: Struct | None = None
        self.owner = Owner("this root was opened before a fork; open another in the child")
        self.jobs: list[Job] = []
        self.checkpoints: list[Checkpoint | Follower] = []

    def adopt(self, opened: Checkpoint | Follower) -> None:
        self.checkpoints = [*(each for each in self.checkpoints if not each.closed), opened]

    def log_warnings(self) -> None:
        if self.handle is not None:
            log_warnings(self.handle)

    def log_news(self) -> None:
        self.log_warnings()
        for job in self.jobs:
            job.log_progress()

    def reap(self) -> None:
        self.log_warnings()
        # A report's callback may start another save, so the list can change meanwhile.
        ended = [job for job in tuple(self.jobs) if job.done()]
        self.jobs[:] = [job for job in self.jobs if job not in ended]

    def close(self) -> None:
        self.log_warnings()
        handle, self.handle = self.handle, None
        if handle is None or self.owner.inherited:
            return
        for checkpoint in self.checkpoints:
            checkpoint.close()
        try:
            call(lib.s3ckpt_close, handle)
        finally:
            self.reap()

    def abandon(self) -> None:
        # A collection may run during a save's confirmation, on the very thread that closing waits for.
        if isinstance(threading.current_thread(), threading._DummyThread):
            threading.Thread(target=self.abandon, daemon=False).start()
            return
        try:
            self.close()
        except Error as error:
            log.error("%s", error)


class Root:
    """The C library's root, without PyTorch. s3ckpt.h has the contract of each call and option.

    With several ranks, give `collective`, or `rank`, `world_size` and `run_id`. A root that is collected, or
    still open when Python exits, waits for its saves and logs their failure. In a forked child, `close` does
    nothing and the other methods raise InvalidError.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        keep: int | Policy | None = None,
        template: str | None = None,
        s3: S3Options | None = None,
        timeout: float | None = None,
        memory_budget: int | None = None,
        part_size: int | None = None,
        connections: int | None = None,
        threads: int | None = None,
        compression: Literal["auto", "on", "off", "compatible"] = "auto",
        differing_replicas: Literal["fail", "first"] = "fail",
        incremental: bool = False,
        longest_chain: int | None = None,
        on_report: ReportCallback | None = None,
        collective: Collective | None = None,
        rank: int = 0,
        world_size: int = 1,
        coordinator: int = 0,
        run_id: str | None = None,
    ) -> None:
        if keep == 0:
            raise InvalidError("keep is at least 1. To keep every checkpoint, leave it out")
        if on_report is not None and not callable(on_report):
            raise InvalidError(f"on_report is a function that takes a dict, not {on_report!r}")
        self.url = os.fspath(url)
        self._on_report = on_report
        self._open = _Open()
        self.rank, self.world_size = (collective.rank, collective.size) if collective else (rank, world_size)
        options = Struct(
            "options",
            name_template=template,
            keep=None if isinstance(keep, Policy) else keep,
            policy=keep.to_c() if isinstance(keep, Policy) else None,
            s3=s3.to_c() if s3 else None,
            rank=self.rank,
            world_size=self.world_size,
            coordinator=coordinator,
            collective=_collective(collective) if collective else None,
            run_id=run_id,
            timeout_seconds=timeout,
            memory_budget=memory_budget,
            part_size=part_size,
            connections=connections,
            threads=threads,
            compression=choice(
                "compression",
                compression,
                auto=lib.S3CKPT_COMPRESS_AUTO,
                on=lib.S3CKPT_COMPRESS_ON,
                off=lib.S3CKPT_COMPRESS_OFF,
                compatible=lib.S3CKPT_COMPRESS_COMPATIBLE,
            ),
            incremental=incremental,
            longest_chain=longest_chain,
            interrupted=while_waiting(self._open.log_news),
            differing_replicas=choice(
                "differing_replicas",
                differing_replicas,
                fail=lib.S3CKPT_REPLICAS_FAIL,
                first=lib.S3CKPT_REPLICAS_FIRST,
            ),
        )
        opened = ffi.new("s3ckpt_root **")
        call(lib.s3ckpt_open, opened, string(url), options.pointer)
        self._open.handle, self._open.options = opened[0], options
        self._owner = self._open.owner
        weakref.finalize(self, self._open.abandon)

    def _call(self, function: Any, *arguments: Any) -> None:
        with self._owner.lock:
            try:
                call(function, self._handle, *arguments)
            finally:
                self._open.reap()

    @property
    def _handle(self) -> Any:
        if self._open.handle is None:
            raise InvalidError(f"{self.url} has been closed")
        return self._open.handle

    def close(self) -> None:
        """Waits for saves in flight, and raises a failure not yet reported."""
        if not self._owner.inherited:
            with self._owner.lock:
                self._open.close()

    def relaunch(self, run_id: str) -> None:
        """Acts as closing and opening with this new run id would, but keeps the connections and buffers."""
        self._call(lib.s3ckpt_relaunch, string(run_id))

    def __enter__(self) -> "Root":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(
        self,
        start: Callable[[Any, Any, Any], int],
        owners: list[object],
        confirmation: Confirmation | None = None,
    ) -> Job:
        """A save that has started must hold its memory, even when the call reports an earlier failure."""
        started = ffi.new("s3ckpt_job **")
        with self._owner.lock:
            try:
                call(start, self._handle, started)
            finally:
                if started[0]:
                    job = Job(started[0], list(owners), self._on_report, confirmation)
                    self._open.jobs.append(job)
                    self._open.reap()
        return job

    def save(
        self,
        step: int | None,
        state: State,
        *,
        name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        if_exists: IfExists = "refuse",
        blocking: bool = False,
        rewind: bool = False,
        urgent: bool = False,
        upload_only: bool = False,
        receipts: Sequence[str] = (),
        deadline: float | None = None,
        stream: int = 0,
        spare: tuple[int, int] | None = None,
        confirm: Callable[[], object] | None = None,
    ) -> Job:
        """Starts a save. Host memory is captured when it returns, and GPU memory at the fence.

        It raises the failure of an earlier save that no call has reported. This save has then still started.
        `spare` is the address and the size of GPU memory for a snapshot.
        `confirm` runs on another thread once the state has been read, and fails the save if it raises.
        """
        confirmation = Confirmation(confirm) if confirm else None
        try:
            number = _step_and_name(step)[0]
            options = _save_options(
                metadata,
                if_exists,
                deadline,
                name=name,
                blocking=blocking,
                rewind=rewind,
                urgent=urgent,
                upload_only=upload_only,
                receipts=list(receipts) or None,
                receipt_count=len(receipts),
                spare=address(spare[0]) if spare else None,
                spare_size=spare[1] if spare else None,
                **(confirmation.options if confirmation else {}),
            )
        except Exception as error:
            self.fail_save(step, error, name=name)
            raise
        return self._start(
            lambda root, job, error: lib.s3ckpt_save(
                root, number, state.handle, address(stream), options.pointer, job, error
            ),
            state.owners,
            confirmation,
        )

    def fail_save(self, step: int | None, reason: BaseException, *, name: str | None = None) -> None:
        """Takes this rank's turn in a save that it cannot make, so that the other ranks fail at once."""
        state = State()
        state.fail(reason)
        try:
            number, options = _step_and_name(step)[0], Struct("save_options", name=name)
        except InvalidError:
            number, options = LATEST, Struct("save_options")
        try:
            self._call(lib.s3ckpt_save, number, state.handle, ffi.NULL, options.pointer, ffi.NULL)
        except InvalidError:
            pass
        except Error as earlier:
            log.error("%s", earlier)

    def save_path(
        self,
        step: int | None,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        if_exists: IfExists = "refuse",
        blocking: bool = False,
        rewind: bool = False,
        urgent: bool = False,
        deadline: float | None = None,
    ) -> Job:
        """Saves a file or folder, which may be deleted once this returns."""
        try:
            number, source = _step_and_name(step)[0], string(path)
            options = _save_options(
                metadata, if_exists, deadline, name=name, blocking=blocking, rewind=rewind, urgent=urgent
            )
        except Exception as error:
            self.fail_save(step, error, name=name)
            raise
        return self._start(
            lambda root, job, error: lib.s3ckpt_import(root, number, source, options.pointer, job, error), []
        )

    def fence(self, stream: int = 0) -> None:
        """Work queued on `stream` after this may change the GPU memory that is being saved."""
        self._call(lib.s3ckpt_fence, address(stream))

    def captured(self) -> bool:
        """Whether every save in flight has finished reading its state."""
        self._owner.check()
        return all(job.captured() for job in self._open.jobs)

    def use_stream(self, device: int, stream: int) -> None:
        self._call(lib.s3ckpt_use_stream, device, address(stream))

    def reserve(self, state: State, *, more_bytes: int = 0, wait: bool = True) -> None:
        self._call(lib.s3ckpt_reserve_ahead, state.handle, more_bytes)
        if wait:
            self._call(lib.s3ckpt_reserve, state.handle)

    def spare_size(self, state: State, device: int) -> int:
        size = ffi.new("uint64_t *")
        self._call(lib.s3ckpt_spare_size, state.handle, device, size)
        return int(size[0])

    def flush(self) -> None:
        """Waits for every save in flight, and raises a failure not yet reported."""
        self._call(lib.s3ckpt_flush)

    def settle(self) -> None:
        """Waits for every save in flight, and leaves their failures for a later call to report."""
        self._owner.check()
        for job in tuple(self._open.jobs):
            while not job.done():
                time.sleep(0.005)

    def any_rank(self, signalled: bool) -> bool:
        """Every rank calls it. True on all if `signalled` is on one."""
        result = ffi.new("bool *")
        self._call(lib.s3ckpt_any_rank, signalled, result)
        return bool(result[0])

    def restore(
        self,
        which: Which,
        prepare: Prepare,
        *,
        rewind: bool = False,
        fallback: bool = False,
        stream: int = 0,
    ) -> Report:
        """Every rank calls it. For each checkpoint tried, `prepare` adds the memory to fill to the state."""
        preparation = Preparation(prepare, self._owner, self.rank)
        step, name = _step_and_name(which)
        options = Struct(
            "restore_options", name=name, rewind=rewind, fallback=fallback, prepare=preparation.callback
        )
        with self._owner.lock:
            try:
                self._call(lib.s3ckpt_restore, step, ffi.NULL, address(stream), options.pointer, ffi.NULL)
            except Error as error:
                preparation.raise_own(error)
                raise
            report = Report.from_c(lib.s3ckpt_restore_report(self._handle))
        announce("restore", report, self._on_report)
        return report

    def open(self, which: Which = None) -> Checkpoint:
        """Opens a checkpoint on this rank alone. Closing the root closes it too."""
        step, name = _step_and_name(which)
        opened = ffi.new("s3ckpt_checkpoint **")
        with self._owner.lock:
            call(lib.s3ckpt_checkpoint_open, opened, self._handle, step, string(name))
            checkpoint = Checkpoint(opened[0], self._owner)
            self._open.adopt(checkpoint)
        return checkpoint

    def follow(
        self,
        prepare: Prepare | None = None,
        *,
        prefix: str | None = None,
        poll: float = 1.0,
        mirror_folder: str | os.PathLike[str] | None = None,
    ) -> Follower:
        """Follows the run, for what `prepare` describes and the tensors whose names start with `prefix`."""
        preparation = Preparation(prepare, self._owner, self.rank) if prepare else None
        with self._owner.lock:
            follower = Follower(
                self._handle,
                self._owner,
                preparation,
                self._on_report,
                poll,
                prefix=prefix,
                mirror_folder=mirror_folder,
            )
            self._open.adopt(follower)
        return follower

    def _listing(self, function: Any, *arguments: Any) -> list[Item]:
        made = ffi.new("s3ckpt_listing **")
        try:
            self._call(function, *arguments, made)
            for warning in text(lib.s3ckpt_listing_warnings(made[0])).splitlines():
                log.warning("%s", warning)
            count = lib.s3ckpt_listing_count(made[0])
            return [Item.from_c(lib.s3ckpt_listing_item(made[0], index)) for index in range(count)]
        finally:
            if made[0]:
                lib.s3ckpt_listing_free(made[0])

    def prune(
        self, keep: int | Policy | Literal["recorded"] | None = None, *, dry_run: bool = False
    ) -> list[Item]:
        """Applies this policy, the root's own, or the one that the series' saves recorded.

        Each item says whether it was deleted, and why.
        """
        if isinstance(keep, str):
            return self._listing(lib.s3ckpt_prune_as_recorded, choice("keep", keep, recorded=0), dry_run)
        policy = (Policy(keep=keep) if isinstance(keep, int) else keep).to_c() if keep is not None else None
        return self._listing(lib.s3ckpt_prune, policy.pointer if policy else ffi.NULL, dry_run)

    def _act_on(self, function: Any, which: int | str) -> None:
        step, name = _step_and_name(which)
        self._call(function, step, string(name))

    def pin(self, which: int | str) -> None:
        self._act_on(lib.s3ckpt_pin, which)

    def unpin(self, which: int | str) -> None:
        self._act_on(lib.s3ckpt_unpin, which)

    def remove(self, which: int | str) -> None:
        self._act_on(lib.s3ckpt_remove, which)

    def series(self) -> Sequence[str]:
        """The template of every series in the root, in order."""
        found = []
        visit = callback("void(void *, char *)", lambda _user, template: found.append(text(template)))
        self._call(lib.s3ckpt_find_series, visit, ffi.NULL)
        return found

    def list(self, *, quick: bool = False) -> Sequence[Item]:
        """Every checkpoint, oldest first. With `quick`, objects are not checked for presence."""
        return self._listing(lib.s3ckpt_list, quick)
