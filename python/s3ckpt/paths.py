"""Paths of keys, and the entry names that spell them, such as `optimizer/param_groups/#0/lr`."""

import re
from collections.abc import Iterable

Key = str | int
Path = tuple[Key, ...]

#: The first key of s3ckpt's own entries, which exports leave out.
RESERVED = ".s3ckpt"

_ESCAPES = {"%25": "%", "%2F": "/", "%00": "\0", "%23": "#"}


def _spell(key: Key) -> str:
    if isinstance(key, int):
        return f"#{key:d}"
    spelled = key.replace("%", "%25").replace("/", "%2F").replace("\0", "%00")
    return f"%23{spelled[1:]}" if spelled.startswith("#") else spelled


def _parse(part: str) -> Key:
    if re.fullmatch(r"#(0|-?[1-9][0-9]*)", part):
        return int(part[1:])
    return re.sub("|".join(_ESCAPES), lambda match: _ESCAPES[match[0]], part)


def join(path: Iterable[Key]) -> str:
    return "/".join(map(_spell, path))


def split(name: str) -> Path:
    return tuple(map(_parse, name.split("/")))


def order(key: Key) -> tuple[bool, Key]:
    """A sort key that can compare ints with strings."""
    return isinstance(key, str), key
