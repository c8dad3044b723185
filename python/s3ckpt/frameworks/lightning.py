"""A CheckpointIO for Lightning. docs/frameworks/lightning.md is the manual."""

import contextlib
import functools
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..errors import DamagedError, DeniedError, ExistsError, InvalidError, NotFoundError
from ..job import Job, log
from ..options import RootOptions
from ..paths import RESERVED, split
from ..records import Info
from ..root import Root
from ..torch import Checkpointer
from . import check_version, lightning_strategies

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DEFAULT_FILE = re.compile(r"(?:epoch=[0-9]+-)?step=([0-9]+)\.ckpt")
_NOTE = b"This checkpoint is in s3ckpt, at "


def _which(path: str | Path) -> int | str:
    """Lightning's default file names are steps. Any other is a named checkpoint."""
    name = os.path.basename(path)
    return int(match[1]) if (match := _DEFAULT_FILE.fullmatch(name)) else name.lstrip(".")


def _is_note(path: str | Path) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(len(_NOTE)) == _NOTE
    return False


def _stored_as(path: str | Path) -> int | str:
    return _which(os.path.realpath(path) if _is_note(path) else path)


def _is_scratch(path: str | Path) -> bool:
    """The Tuner saves, loads and removes a hidden checkpoint, which is no state of the run."""
    return os.path.basename(path).startswith(".")


def _is_ranked(checkpoint: dict[str, Any], path: str) -> bool:
    """Whether a ModelCheckpoint saves it as one of the best by some metric."""
    states = (state for state in checkpoint.get("callbacks", {}).values() if isinstance(state, dict))
    return any(state.get("monitor") and path in state.get("best_k_models", ()) for state in states)


class CheckpointIO(lightning_strategies.ShardedIO):
    """Keeps Lightning's checkpoints under `root`, by their file names.

    rewind: resuming from an earlier checkpoint abandons the later steps. Other keywords are Checkpointer's.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        rewind: bool = False,
        allow_pickle: bool = False,
        **options: "Unpack[RootOptions]",
    ) -> None:
        check_version("lightning")
        self._rewind = rewind
        self._root = os.fspath(root)
        self._allow_pickle = allow_pickle
        self._options = options
        #: The path that each checkpoint of this process was saved from.
        self._paths: dict[int | str, str] = {}
        #: The step that was resumed from, and whether a step has been saved since.
        self._resumed_at: int | None = None
        self._went_on = False
        #: What is open, by process id and by whether all ranks take part.
        self._opened: dict[tuple[int, bool], Checkpointer] = {}
        #: The save in the background, and what is to be done once it has committed.
        self._job: tuple[int | None, Job] | None = None
        self._afterwards: list[Callable[[], None]] = []

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles its plug-ins for the processes that it spawns."""
        return vars(self) | {"_opened": {}, "_job": None, "_afterwards": []}

    def _open(self, *, sharded: bool = False) -> Checkpointer:
        if (key := (os.getpid(), sharded)) not in self._opened:
            self._opened[key] = Checkpointer(
                self._root, distributed=sharded, allow_pickle=self._allow_pickle, **self._options
            )
        return self._opened[key]

    def _settle(self) -> None:
        job, afterwards = self._job, self._afterwards
        self._job, self._afterwards = None, []
        if job is not None:
            with self._explaining(job[0]):
                job[1].wait()
        for step in afterwards:
            step()

    @contextlib.contextmanager
    def _explaining(self, step: int | None) -> Iterator[None]:
        try:
            yield
        except ExistsError as refusal:
            raise ExistsError(
                f"{self._root} already has step {step}. Resume with ckpt_path=io.latest(), or from an "
                "earlier step with CheckpointIO(..., rewind=True), or choose another root"
            ) from refusal

    def teardown(self) -> None:
        """Waits for the save in the background. Lightning calls it at the end of a run."""
        with contextlib.ExitStack() as closing:
            closing.callback(self._opened.clear)
            for each in self._opened.values():
                closing.callback(each.close)
            self._settle()

    def latest(self) -> str | None:
        """The `ckpt_path` to resume from: the last commit that has optimizer state, or None without any."""
        self._settle()
        with Root(self._root, **self._options) as root:
            items = root.list(quick=True)
            named = [item for item in items if not item.name_template]
            if damaged := next((item for item in named if item.state == "damaged"), None):
                raise DamagedError(f"{damaged.name} may be the latest: {damaged.reason}. Remove it to go on")
            found = [(item.committed, item.name) for item in named if item.metadata.get("resumable")]
            with contextlib.suppress(NotFoundError), root.open() as last:
                top = last.info
                steps = [item for item in items if item.name_template == top.name_template]
                found += [
                    (info.committed, f"step={info.step}.ckpt")
                    for info in ([top] if top.metadata.get("resumable") else steps)
                    if info.metadata.get("resumable") and (info.step or 0) <= (top.step or 0)
                ]
        return f"{self._root.rstrip('/')}/{max(found)[1]}" if found else None

    def _stored(self, which: str | None) -> Info | None:
        with (
            Root(self._root, **self._options) as root,
            contextlib.suppress(NotFoundError),
            root.open(which) as checkpoint,
        ):
            return checkpoint.info
        return None

    def _abandons_steps(self) -> bool:
        last = None if self._went_on else self._stored(None)
        return last is not None and (last.step or 0) > (self._resumed_at or 0)

    def _check_ranking(self, name: str, folder: int) -> None:
        """In another folder, ModelCheckpoint forgets its scores and takes the next one for the best."""
        stored = self._stored(name)
        if stored and stored.metadata.get("folder", folder) != folder:
            raise ExistsError(
                f"{name} in {self._root} is the best of a run in another folder, and may be better than this "
                "one. Give ModelCheckpoint that run's dirpath, or another filename"
            )

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        """It returns at the commit, since Lightning removes the previous checkpoint right afterwards."""
        self._save(checkpoint, path, storage_options, sharded=False)
        self._settle()

    def save_shards(
        self, state: dict[str, Any], path: str | Path, storage_options: Any, *, wait: bool
    ) -> None:
        self._save(state, path, storage_options, sharded=True, blocking=wait)
        if wait:
            self._settle()

    def _save(
        self,
        checkpoint: dict[str, Any],
        path: str | Path,
        storage_options: Any,
        *,
        sharded: bool,
        blocking: bool = True,
    ) -> None:
        if storage_options is not None:
            raise InvalidError("storage_options is not used. Give settings to s3ckpt's CheckpointIO instead")
        self._settle()
        which, path = _which(path), os.fspath(path)
        if self._paths.get(which, path) != path:
            raise InvalidError(
                f"{path} and {self._paths[which]} would be one checkpoint in {self._root}, which goes by "
                "file names. Give each ModelCheckpoint a filename of its own"
            )
        step = which if isinstance(which, int) else checkpoint.get("global_step")
        folder = zlib.crc32(os.fsencode(os.path.dirname(path)))
        if isinstance(which, str) and _is_ranked(checkpoint, path):
            self._check_ranking(which, folder)
        # A load may have been only for a look, and then a fresh run begins below its step.
        goes_on = isinstance(which, int) and self._resumed_at is not None and which >= self._resumed_at
        own = isinstance(which, str) or goes_on or which in self._paths
        is_whole = "optimizer_states" in checkpoint or (sharded and "lr_schedulers" in checkpoint)
        with self._explaining(step):
            job = self._open(sharded=sharded).save(
                which if step is None else step,
                checkpoint,
                name=which if isinstance(which, str) else None,
                metrics={"resumable": is_whole and not _is_scratch(path), "folder": folder},
                if_exists="replace" if own else "refuse",
                rewind=goes_on and self._abandons_steps(),
                blocking=blocking,
            )
        assert isinstance(job, Job)
        self._job = step, job
        if blocking:
            self._settle()
        self._paths[which] = path
        if goes_on:
            self._went_on = True
        elif isinstance(which, int):
            self._resumed_at = None
        # A name must look taken at once. The note of a step that never commits would turn it into a name.
        if isinstance(which, str):
            self._leave_note(path, which)
        else:
            self._afterwards.append(lambda: self._leave_note(path, job.wait().name))

    def _leave_note(self, path: str, name: str) -> None:
        """ModelCheckpoint looks on disk for the names that are taken, so that two never share a file."""
        if "://" not in path:
            with contextlib.suppress(OSError):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_bytes(_NOTE + os.fsencode(f"{self._root.rstrip('/')}/{name}\n"))

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """A file that Lightning wrote without this plug-in is loaded from disk, so a run can move over."""
        if os.path.isfile(path) and not _is_note(path):
            trusted = weights_only is False or self._allow_pickle
            loaded: dict[str, Any] = torch.load(path, map_location or "cpu", weights_only=not trusted)
        else:
            device = map_location if isinstance(map_location, str | torch.device) else "cpu"
            self._settle()
            loaded = self._open().read(
                _stored_as(path), device=device, allow_pickle=True if weights_only is False else None
            )
            self._note_load(path, loaded)
            if "state_dict" not in loaded and "model" in loaded:
                loaded["state_dict"] = loaded.pop("model")
        return loaded

    def has(self, path: str | Path) -> bool:
        return _is_note(path) or not os.path.exists(path)

    def load_shards(
        self, state: dict[str, Any], path: str | Path, *, strict: bool, weights_only: bool | None
    ) -> dict[str, Any]:
        self._settle()
        checkpoints, which = self._open(sharded=True), _stored_as(path)
        with Root(self._root, **self._options) as root, root.open(which) as checkpoint:
            tops = {split(entry.name)[0] for entry in checkpoint.entries() if entry.kind != "file"}
        rest = {key: None for key in tops - {RESERVED} if not lightning_strategies.is_live(key)}
        whole = rest | state
        checkpoints.restore(
            whole,
            which,
            strict=strict,
            rename={"state_dict": "model", "optimizer_0": "optimizer"},  # As Lightning's own files have them.
            allow_pickle=True if weights_only is False else None,
        )
        loaded = {str(key): whole[key] for key in rest}
        self._note_load(path, loaded)
        return loaded

    def _note_load(self, path: str | Path, loaded: dict[str, Any]) -> None:
        if not _is_scratch(path):
            resumes = self._rewind or self._is_latest(_stored_as(path))
            self._resumed_at, self._went_on = loaded.get("global_step") if resumes else None, False

    def _is_latest(self, which: int | str) -> bool:
        with contextlib.suppress(DamagedError):
            return which == _which(self.latest() or "")
        return False

    def remove_checkpoint(self, path: str | Path) -> None:
        """A pinned checkpoint stays. So does any other, until the save in the background has committed."""
        self._afterwards.append(functools.partial(self._remove, path))
        if self._job is None:
            self._settle()

    def _remove(self, path: str | Path) -> None:
        try:
            self._open().remove(_which(path))
        except NotFoundError:
            pass
        except DeniedError as refusal:
            log.warning("%s", refusal)
        self._paths.pop(_which(path), None)
        if _is_note(path):
            os.unlink(path)
