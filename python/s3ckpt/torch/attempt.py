"""Lets a rank that has failed still join the collectives of a save or a restore, so that no other waits."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..errors import InvalidError

_Result = TypeVar("_Result")


class Attempt:
    """Runs steps until one fails, and keeps the failure for later."""

    def __init__(self, failure: Exception | None = None) -> None:
        self.failure = failure

    def run(self, step: Callable[..., _Result], *arguments: Any) -> _Result | None:
        if self.failure is None:
            try:
                with torch.no_grad():
                    return step(*arguments)
            except Exception as failure:
                self.failure = failure
        return None

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure


def check_mode(mode: str) -> None:
    if mode not in ("sharded", "local", "full"):
        raise InvalidError(f'mode is "sharded", "local" or "full", not {mode!r}')
