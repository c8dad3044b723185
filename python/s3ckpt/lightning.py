"""A CheckpointIO for Lightning. docs/integrations.md is the manual."""

import contextlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.plugins import CheckpointIO as _CheckpointIO

from .errors import DamagedError, DeniedError, InvalidError, NotFoundError
from .job import log
from .options import RootOptions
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


class CheckpointIO(_CheckpointIO):
    """Keeps Lightning's checkpoints under `root`, by their file names. The keywords are Checkpointer's."""

    def __init__(
        self, root: str | os.PathLike[str], *, allow_pickle: bool = False, **options: "Unpack[RootOptions]"
    ) -> None:
        self._root = os.fspath(root)
        self._allow_pickle = allow_pickle
        self._options = options
        #: The path that each checkpoint of this process was saved from.
        self._paths: dict[int | str, str] = {}
        #: The step that was loaded, until the first step after it is saved.
        self._resumed_at: int | None = None
        self._resumed = False

    # Nothing stays open between calls, since Lightning pickles and forks its plug-ins.
    def _open(self) -> Checkpointer:
        return Checkpointer(self._root, distributed=False, allow_pickle=self._allow_pickle, **self._options)

    def latest(self) -> str | None:
        """The `ckpt_path` to resume from: the last commit that has optimizer state, or None without any."""
        with Root(self._root, **self._options) as root:
            named = [item for item in root.list(quick=True) if not item.name_template]
            if damaged := next((item for item in named if item.state == "damaged"), None):
                raise DamagedError(f"{damaged.name} may be the latest: {damaged.reason}. Remove it to go on")
            found = [(item.committed, item.name) for item in named if item.metadata.get("resumable")]
            with contextlib.suppress(NotFoundError), root.open() as last:
                if last.info.metadata.get("resumable"):
                    found.append((last.info.committed, f"step={last.info.step}.ckpt"))
        return f"{self._root.rstrip('/')}/{max(found)[1]}" if found else None

    def _abandons_steps(self) -> bool:
        if self._resumed_at is None:
            return False
        with (
            Root(self._root, **self._options) as root,
            contextlib.suppress(NotFoundError),
            root.open() as last,
        ):
            return (last.info.step or 0) > self._resumed_at
        return False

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
        own = isinstance(which, str) or self._resumed or which in self._paths
        with self._open() as checkpoints:
            report = checkpoints.save(
                which if step is None else step,
                checkpoint,
                name=which if isinstance(which, str) else None,
                metrics={"resumable": "optimizer_states" in checkpoint},
                if_exists="replace" if own else "refuse",
                rewind=isinstance(which, int) and self._abandons_steps(),
                blocking=True,
            ).wait()
        assert report is not None
        self._paths[which] = path
        if isinstance(which, int):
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
            with self._open() as checkpoints:
                loaded = checkpoints.read(
                    _which(path), device=device, allow_pickle=True if weights_only is False else None
                )
            self._resumed, self._resumed_at = True, loaded.get("global_step")
        return loaded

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
