"""The files that go with a checkpoint, such as a model's config and its tokenizer."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from ..errors import InvalidError

_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Pretrained(Protocol):
    def save_pretrained(self, folder: Any, /) -> object: ...


_Source = Mapping[str, bytes | str | os.PathLike[str]] | str | os.PathLike[str] | Pretrained
Files = _Source | Sequence[_Source]


def read_files(files: Files | None) -> dict[str, bytes]:
    """Contents by relative path."""
    if files is None:
        return {}
    if isinstance(files, Mapping):
        return {name: _contents(name, source) for name, source in files.items()}
    if isinstance(files, str | os.PathLike):
        path = Path(files)
        if not path.is_dir():
            return {path.name: path.read_bytes()}
        return {
            str(file.relative_to(path)): file.read_bytes()
            for file in sorted(path.rglob("*"))
            if file.is_file()
        }
    if isinstance(files, Sequence):
        return {name: data for source in files for name, data in read_files(source).items()}
    if not hasattr(files, "save_pretrained"):
        raise InvalidError(
            "files is a dict of contents by name, a file, a folder, an object with save_pretrained, or a "
            f"list of these, not a {type(files).__name__}"
        )
    with tempfile.TemporaryDirectory() as folder:
        files.save_pretrained(folder)
        return read_files(folder)


def _contents(name: str, source: object) -> bytes:
    if isinstance(source, os.PathLike):
        return Path(source).read_bytes()
    if isinstance(source, str):
        return source.encode()
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    raise InvalidError(f"files[{name!r}] is bytes, text or a pathlib.Path, not a {type(source).__name__}")


def model_config(module: torch.nn.Module) -> dict[str, bytes]:
    """The config.json of a Hugging Face model, inside any wrappers."""
    config = vars(module).get("config")
    if config is not None and hasattr(config, "to_json_string"):
        return {"config.json": config.to_json_string().encode()}
    inner = next((module._modules[name] for name in _WRAPPED if name in module._modules), None)
    return model_config(inner) if inner is not None else {}
