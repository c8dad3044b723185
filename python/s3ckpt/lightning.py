"""A CheckpointIO for Lightning. docs/integrations.md is the manual."""

import contextlib
import os
import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.plugins import CheckpointIO as _CheckpointIO

from .errors import DamagedError, DeniedError, ExistsError, InvalidError, NotFoundError
from .job import log
from .options import RootOptions
from .records import Info
from .root import Root
from .torch import Checkpointer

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


def _is_scratch(path: str | Path) -> bool:
    """The Tuner saves, loads and removes a hidden checkpoint, which is no state of the run."""
    return os.path.basename(path).startswith(".")


def _is_ranked(checkpoint: dict[str, Any], path: str) -> bool:
    """Whether a ModelCheckpoint saves it as one of the best by some metric."""
    states = (state for state in checkpoint.get("callbacks", {}).values() if isinstance(state, dict))
    return any(state.get("monitor") and path in state.get("best_k_models", ()) for state in states)


class CheckpointIO(_CheckpointIO):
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
        self._rewind = rewind
        self._root = os.fspath(root)
        self._allow_pickle = allow_pickle
        self._options = options
        #: The path that each checkpoint of this process was saved from.
        self._paths: dict[int | str, str] = {}
        #: The step that was resumed from, and whether a step has been saved since.
        self._resumed_at: int | None = None
        self._went_on = False

    # Nothing stays open between calls, since Lightning pickles and forks its plug-ins.
    def _open(self) -> Checkpointer:
        return Checkpointer(self._root, distributed=False, allow_pickle=self._allow_pickle, **self._options)

    def latest(self) -> str | None:
        """The `ckpt_path` to resume from: the last commit that has optimizer state, or None without any."""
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
        if storage_options is not None:
            raise InvalidError("storage_options is not used. Give settings to s3ckpt's CheckpointIO instead")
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
        with self._open() as checkpoints:
            try:
                report = checkpoints.save(
                    which if step is None else step,
                    checkpoint,
                    name=which if isinstance(which, str) else None,
                    metrics={
                        "resumable": "optimizer_states" in checkpoint and not _is_scratch(path),
                        "folder": folder,
                    },
                    if_exists="replace" if own else "refuse",
                    rewind=goes_on and self._abandons_steps(),
                    blocking=True,
                ).wait()
            except ExistsError as refusal:
                raise ExistsError(
                    f"{self._root} already has step {step}. Resume with ckpt_path=io.latest(), or from an "
                    "earlier step with CheckpointIO(..., rewind=True), or choose another root"
                ) from refusal
        assert report is not None
        self._paths[which] = path
        if goes_on:
            self._went_on = True
        elif isinstance(which, int):
            self._resumed_at = None
        self._leave_note(path, report.name)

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
            which = _which(os.path.realpath(path) if _is_note(path) else path)
            with self._open() as checkpoints:
                loaded = checkpoints.read(
                    which, device=device, allow_pickle=True if weights_only is False else None
                )
            if not _is_scratch(path):
                resumes = self._rewind or self._is_latest(which)
                self._resumed_at, self._went_on = loaded.get("global_step") if resumes else None, False
        return loaded

    def _is_latest(self, which: int | str) -> bool:
        with contextlib.suppress(DamagedError):
            return which == _which(self.latest() or "")
        return False

    def remove_checkpoint(self, path: str | Path) -> None:
        """A pinned checkpoint stays."""
        which = _which(path)
        with self._open() as checkpoints:
            try:
                checkpoints.remove(which)
            except NotFoundError:
                pass
            except DeniedError as refusal:
                log.warning("%s", refusal)
        self._paths.pop(which, None)
        if _is_note(path):
            os.unlink(path)
