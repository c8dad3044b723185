"""Opens a root for reading when the caller need not know how its checkpoints are named."""

import os

from .errors import InvalidError
from .options import RootOptions
from .root import Root, Which


def open_series(url: str | os.PathLike[str], which: Which, options: RootOptions) -> Root:
    """Without a template or a name it takes the root's only series, as the command does."""
    if options.get("template") is None and not isinstance(which, str):
        with Root(url, **options) as root:
            templates = root.series()
        if len(templates) > 1:
            raise InvalidError(f"{url} holds several series. Pass one as template: {', '.join(templates)}")
        options = {**options, "template": next(iter(templates), None)}
    return Root(url, **options)
