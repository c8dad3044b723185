"""Saves and restores plain files, as `s3ckpt save` and `s3ckpt restore` do."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .options import IfExists, RootOptions
from .records import Info, Report
from .root import Root, Which
from .series import open_series

if TYPE_CHECKING:
    from typing_extensions import Unpack


def save_folder(
    folder: str | os.PathLike[str],
    root: str | os.PathLike[str],
    step: int | str,
    *,
    metrics: Mapping[str, Any] | None = None,
    if_exists: IfExists = "refuse",
    rewind: bool = False,
    **options: "Unpack[RootOptions]",
) -> Report:
    """Saves a folder or one file as `step`, or under a name if that is a string. It returns at the commit."""
    number, name = (None, step) if isinstance(step, str) else (step, None)
    with Root(root, **options) as opened:
        return opened.save_path(
            number, folder, name=name, metadata=metrics, if_exists=if_exists, rewind=rewind, blocking=True
        ).wait()


def restore_folder(
    root: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    step: Which = None,
    *,
    overwrite: bool = False,
    **options: "Unpack[RootOptions]",
) -> Info:
    """Writes a step, a named checkpoint or the latest into `folder`, and tells which it was."""
    with open_series(root, step, options) as opened, opened.open(step) as checkpoint:
        checkpoint.export(folder, overwrite=overwrite)
        return checkpoint.info
