"""Paths of keys, and the entry names that spell them, such as `optimizer/param_groups/#0/lr`."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Coded:
    """A dict key that is neither an int nor a non-empty string, such as a tuple, as its tagged JSON."""

    text: str

    def __str__(self) -> str:
        return self.text


Key = str | int | Coded
Path = tuple[Key, ...]

#: The first key of s3ckpt's own entries, which exports leave out.
RESERVED = ".s3ckpt"

_CACHED_KEYS = 1 << 14
_ESCAPES = {"%25": "%", "%2F": "/", "%00": "\0", "%23": "#"}


# A state repeats a few keys very often.
@functools.lru_cache(_CACHED_KEYS, typed=True)
def _spell(key: Key) -> str:
    if type(key) is str and key.isidentifier():
        return key
    if isinstance(key, int):
        return f"#{key:d}"
    if isinstance(key, Coded):
        return f"#={_spell(key.text)}"
    spelled = key.replace("%", "%25").replace("/", "%2F").replace("\0", "%00")
    return f"%23{spelled[1:]}" if spelled.startswith("#") else spelled


@functools.lru_cache(_CACHED_KEYS)
def _parse(part: str) -> Key:
    if "#" not in part and "%" not in part:
        return part
    if re.fullmatch(r"#(0|-?[1-9][0-9]*)", part):
        return int(part[1:])
    if part.startswith("#="):
        return Coded(str(_parse(part[2:])))
    return re.sub("|".join(_ESCAPES), lambda match: _ESCAPES[match[0]], part)


def join(path: Iterable[Key]) -> str:
    return "/".join(map(_spell, path))


def split(name: str) -> Path:
    return tuple(map(_parse, name.split("/")))


def has_coded_key(name: str) -> bool:
    return name.startswith("#=") or "/#=" in name


def order(key: Key) -> tuple[int, int | str]:
    """A sort key that puts ints first, then strings, then the other keys."""
    return (2, key.text) if isinstance(key, Coded) else (isinstance(key, str), key)
