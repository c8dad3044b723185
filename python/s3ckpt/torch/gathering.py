"""The steps from a user's state to the library's, for a save and for a restore.

They hold collectives, which a rank joins even after it has failed, so that the others are never left waiting.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from ..checkpoint import Checkpoint
from ..errors import InvalidError, MismatchError
from ..paths import Path, join
from ..state import State
from .files import Files, model_config, read_files
from .parts import Part, add_parts
from .ranks import Ranks
from .reader import Reader, combined_usage
from .saved import Rename, Saved
from .survey import Survey
from .writer import Writer

_Result = TypeVar("_Result")


class _Attempt:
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


def _check_mode(mode: str) -> None:
    if mode not in ("sharded", "local", "full"):
        raise InvalidError(f'mode is "sharded", "local" or "full", not {mode!r}')


def _number_groups(each_rank: list[bytes]) -> dict[str, int]:
    """Lines up the parameter groups that ranks have under one name, as those of one optimizer."""
    numbers: dict[str, int] = {}
    counts: dict[str, int] = defaultdict(int)
    for identities in dict.fromkeys(each_rank):
        for identity in json.loads(identities):
            if identity not in numbers:
                optimizer = identity.rpartition("/")[0]
                numbers[identity] = counts[optimizer]
                counts[optimizer] += 1
    return numbers


def state_to_save(
    ranks: Ranks,
    state: Mapping[Any, Any],
    files: Files | None,
    mode: str,
    *,
    overlap: bool,
    allow_pickle: bool,
) -> tuple[State, set[int]]:
    """A collective. Returns the library's state, and the GPUs that hold any of it."""

    def write(survey: Survey) -> list[Part]:
        writer = Writer(numbers, local=mode == "local", overlap=overlap, allow_pickle=allow_pickle)
        survey.root.save(writer, ())
        model = survey.modules.get(("model",))
        for name, data in ((model_config(model.module) if model else {}) | read_files(files)).items():
            writer.file(name, data)
        return writer.finish()

    attempt = _Attempt()
    attempt.run(_check_mode, mode)
    survey = attempt.run(Survey, state)
    groups = attempt.run(
        lambda found: [i for each in found.optimizers for i in each.group_identities()], survey
    )
    numbers = ranks.derive("groups", json.dumps(groups or []).encode(), _number_groups)
    described = State()
    add_parts(described, attempt.run(write, survey) or [], ranks, "save")
    attempt.check()
    return described, survey.gpus if survey else set()


class Restore:
    """One call to restore. `prepare` is a collective, and may be called again for an older checkpoint."""

    def __init__(
        self,
        ranks: Ranks,
        state: Mapping[Any, Any],
        *,
        mode: str,
        device: torch.device,
        strict: bool,
        cast: bool,
        rename: Rename | None,
        allow_pickle: bool,
    ) -> None:
        self.reader: Reader | None = None
        #: Whether there was a checkpoint to look at.
        self.found = False
        self._ranks = ranks
        self._mode = mode
        self._reading: dict[str, Any] = {"device": device, "strict": strict, "cast": cast}
        self._rename = rename
        self._allow_pickle = allow_pickle
        self._start = _Attempt()
        self._start.run(_check_mode, mode)
        self._survey = self._start.run(Survey, state)
        self.gpus = self._survey.gpus if self._survey else set()

    def check_state(self) -> None:
        self._start.check()

    def prepare(self, checkpoint: Checkpoint, described: State) -> None:
        self.found, self.reader = True, None
        attempt = _Attempt(self._start.failure)
        reader = attempt.run(self._plan, checkpoint, self._survey)
        usage = combined_usage(self._ranks, reader.usage() if reader else b"")
        if reader:
            reader.note_usage(usage)
            attempt.run(reader.check)
        add_parts(described, reader.parts if reader and not attempt.failure else [], self._ranks, "restore")
        attempt.check()
        self.reader = reader

    def _plan(self, checkpoint: Checkpoint, survey: Survey) -> Reader:
        def wanted(path: Path) -> bool:
            return path[0] in survey.root.children

        info, size = checkpoint.info, self._ranks.size
        rank = self._ranks.rank if info.world_size == size else None
        saved = Saved(checkpoint, rank, wanted, self._rename, self._allow_pickle)
        if saved.local and (rank is None or self._mode == "full"):
            raise MismatchError(
                f'{info.name} was saved with mode="local" by {info.world_size} ranks, so it restores only '
                f"as it was, on as many, and not in {self._mode} mode on {size}. To move it, restore it "
                'there and save it with mode="sharded"'
            )
        if self._mode == "full" and survey.sharded:
            raise InvalidError(
                f'mode="full" restores whole tensors, but {join(survey.sharded[0])} is sharded. Give an '
                "unsharded object, or None to get a dict of whole tensors"
            )
        reader = Reader(saved, **self._reading)
        survey.root.plan(reader, saved.root, ())
        return reader
