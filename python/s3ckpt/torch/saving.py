"""The steps from a user's state to the library's, for a save."""

import contextlib
import gc
import json
from collections.abc import Iterator, Mapping
from typing import Any

from .attempt import Attempt, check_mode
from .description import Described, Description, MayWait
from .entries import Entries
from .files import Files, model_config, read_files
from .ownership import Agreement
from .parts import with_replicas
from .ranks import Ranks
from .survey import Survey
from .writer import Writer


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A save's many short-lived objects would bring on a full collection, which takes tenths of a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Describer:
    """Walks the whole state for every save, and works out its entries again only if the walk differs."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._last: Description | None = None

    def forget(self) -> None:
        self._last = None

    def describe(
        self,
        state: Mapping[Any, Any],
        files: Files | None,
        mode: str,
        *,
        allow_pickle: bool,
        may_wait: MayWait | None = None,
    ) -> Described:
        """A collective."""
        attempt, writer = Attempt(), Writer(local=mode == "local", allow_pickle=allow_pickle)
        attempt.run(check_mode, mode)
        survey = attempt.run(Survey, state, allow_pickle, True)
        introduction = json.dumps(attempt.run(_introduce, survey) or [[], []]).encode()
        agreed = self._ranks.derive("optimizers", introduction, Agreement.of)
        attempt.run(_write, writer, survey, agreed, files)
        # One rank's entries depend on what the others hold, so all use their last descriptions or none does.
        last, self._last = self._last, None
        if not self._ranks.all(bool(last and attempt.run(last.fits, writer))):
            last = self._describe_anew(writer, attempt)
        attempt.check()
        assert last is not None
        self._last = last
        return last.of(writer, may_wait)

    def _describe_anew(self, writer: Writer, attempt: Attempt) -> Description | None:
        entries = attempt.run(Entries, writer)
        census = self._ranks.census(*(attempt.run(Entries.facts, entries) or ([], "")))
        parts = with_replicas(attempt.run(Entries.finish, entries, census) or [], self._ranks, "save")
        return attempt.run(Description, writer, parts)


def _introduce(survey: Survey) -> list[list[str]]:
    groups = [identity for each in survey.optimizers for identity in each.group_identities]
    return [groups, [name for each in survey.optimizers for name in each.updated_loans()]]


def _write(writer: Writer, survey: Survey, agreed: Agreement, files: Files | None) -> None:
    for optimizer in survey.optimizers:
        optimizer.agreed = agreed
    survey.root.save(writer, ())
    model = survey.modules.get(("model",))
    described = (model.view.files or model_config(model.module)) if model else {}
    for name, data in {**described, **read_files(files)}.items():
        writer.file(name, data)
